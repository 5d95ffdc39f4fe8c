//! Remote procedure calls with serde types, built on the endpoint's public API.
//!
//! The clients and servers of this module are *polled*: they run while the program polls its
//! endpoint, and need no async runtime. **For a tokio program, use the module `aio`** (feature
//! `tokio`). The two kinds can call each other.
//!
//! ```
//! use amcell::Endpoint;
//! use amcell::rpc::{Caller, Rpc, service};
//!
//! service! {
//!     trait Calculator for CalculatorClient {
//!         fn add(a: u64, b: u64) -> u64;
//!     }
//! }
//!
//! struct Adder;
//!
//! impl Calculator for Adder {
//!     fn add(&mut self, _: &mut Caller, a: u64, b: u64) -> u64 {
//!         a + b
//!     }
//! }
//!
//! let mut builder = Endpoint::builder();
//! let rpc = Rpc::install(&mut builder);
//! Adder.serve(&mut builder);
//! let mut endpoint = builder.bind("127.0.0.1:0")?;
//!
//! let calculator = CalculatorClient::new(rpc, endpoint.connect(endpoint.local_addr())?);
//! assert_eq!(calculator.add(2, 3).call(&mut endpoint)?, 5);
//! # Ok::<(), amcell::rpc::Error>(())
//! ```
//!
//! [`service!`] declares a service. Its client makes [`Call`]s, which can block, return a
//! [`Ticket`], or go through a [`Handle`] from another thread. A procedure runs at most once per
//! call, and can answer later through a [`Responder`] or a [`Sink`]. An [`Interceptor`] runs around
//! every call.

#[cfg(feature = "tokio")]
pub mod aio;
mod answer;
mod client;
mod codec;
mod error;
mod inbox;
mod intercept;
mod list;
mod mailbox;
mod metadata;
#[cfg(feature = "metrics")]
mod metrics;
mod procedure;
mod server;
mod trace;
#[cfg(feature = "tokio")]
mod turns;
mod window;
mod wire;

use std::sync::atomic::Ordering;
use std::time::Duration;

pub use client::{Call, Handle, Promise, Stream, StreamCall, Ticket, wait_all, wait_any};
pub use codec::Encoding;
pub use error::{Error, Refusal, Result};
pub use intercept::{CallInfo, Interceptor};
pub use metadata::Metadata;
#[cfg(feature = "metrics")]
pub use metrics::Metrics;
pub use server::{Caller, Responder, Sink};
#[cfg(feature = "tracing")]
pub use trace::Tracing;

#[doc(inline)]
pub use crate::__rpc_service as service;
use crate::{Builder, Context, Endpoint, Peer, State};

/// What the code from `service!`, and the `amcell` command, need. It is no part of the API.
#[doc(hidden)]
pub mod __macros {
    pub use serde::de::SeqAccess;
    pub use serde::ser::SerializeTuple;

    pub use super::answer::Answer;
    pub use super::codec::{ArgumentReader, Arguments, Kind};
    pub use super::list::{LIST, Listed};
    pub use super::procedure::Procedure;
    pub use super::server::Later;
}

/// The RPC layer of one endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rpc {
    calls: State<client::Calls>,
    pending: State<server::Pending>,
}

impl Rpc {
    /// Adds the layer to an endpoint, or finds it if it is there.
    pub fn install(builder: &mut Builder) -> Self {
        match builder.find_state().zip(builder.find_state()) {
            Some((calls, pending)) => Self { calls, pending },
            None => Self { calls: client::install(builder), pending: server::install(builder) },
        }
    }

    /// Sets how many responders and sinks the services may hold for one connection: 16,384 by default.
    /// Its further calls fail with [`Error::Busy`]. When all connections together have 16 times as many,
    /// each can still have an equal part of this number.
    ///
    /// # Errors
    /// If the context is another endpoint's.
    pub fn set_max_pending(self, context: &mut Context, calls: usize) -> Result<()> {
        context.state(self.pending)?.load.max_calls.store(calls, Ordering::SeqCst);
        Ok(())
    }

    /// Sets how many bytes of answers may wait to be sent on one connection: 256 MiB by default. Its
    /// further calls that would be answered later fail with [`Error::Busy`]. When all connections
    /// together have four times as many, each can still have an equal part of a quarter of this.
    ///
    /// # Errors
    /// If the context is another endpoint's.
    pub fn set_max_pending_bytes(self, context: &mut Context, bytes: usize) -> Result<()> {
        context.state(self.pending)?.load.max_bytes.store(bytes, Ordering::SeqCst);
        Ok(())
    }

    /// A way to read the calls and the bytes that count against those two limits, over all connections. It
    /// is for amcell's own tests.
    #[doc(hidden)]
    pub fn gauge(self, context: &Context) -> impl Fn() -> [usize; 2] + Send + use<> {
        let load = std::sync::Arc::clone(&context[self.pending].load);
        move || load.calls_and_bytes()
    }

    /// Has `interceptor` see each call that this endpoint makes from now on.
    ///
    /// # Errors
    /// If the context is another endpoint's.
    pub fn intercept_outgoing(
        self,
        context: &mut Context,
        interceptor: impl Interceptor,
    ) -> Result<()> {
        context.state_mut(self.calls)?.interceptors.add(interceptor);
        Ok(())
    }

    /// Has `interceptor` see each call that this endpoint serves from now on.
    ///
    /// # Errors
    /// If the context is another endpoint's.
    pub fn intercept_incoming(
        self,
        context: &mut Context,
        interceptor: impl Interceptor,
    ) -> Result<()> {
        context.state_mut(self.pending)?.intercept(interceptor);
        Ok(())
    }

    /// A call that every endpoint with this layer answers when it polls, past all interceptors. It fails with
    /// [`Error::Draining`] if the peer is shutting down. It is for `amcell ping`.
    #[doc(hidden)]
    pub fn ping(self, peer: Peer) -> Call<(), ()> {
        Call::ping(self, peer)
    }

    /// Shuts the server down: from now on it refuses calls with [`Error::Draining`], which is safe to
    /// retry. It polls until those under way have been answered, and then closes all connections. A client that has
    /// stopped [does not hold that up](Endpoint::start_leaving).
    ///
    /// # Errors
    /// [`Error::NotDrained`] if calls were still under way after `grace`. They have then been ended
    /// with [`Error::Failed`]. Otherwise as for [`Endpoint::close_all`].
    pub fn drain(self, endpoint: &mut Endpoint, grace: Duration) -> Result<()> {
        endpoint.state_mut(self.pending)?.start_draining();
        let began_at = endpoint.now();
        let wait = endpoint.wait().keep_returned().timeout(grace);
        let drained = wait.until(|context| context[self.pending].is_drained());
        let calls = endpoint.with_state(self.pending, server::Pending::cut_all_short)?;
        let left = grace.saturating_sub(endpoint.now() - began_at);
        let closed = endpoint.start_leaving(left).wait(endpoint);
        match drained {
            _ if calls > 0 => Err(Error::NotDrained { calls }),
            Ok(_) | Err(crate::Error::TimedOut) => Ok(closed?),
            Err(error) => Err(error.into()),
        }
    }
}

/// Whether the endpoint's RPC layer, if it has one, has posted all its calls and answers.
fn has_posted_all(context: &Context) -> bool {
    context.find_state().is_none_or(|key| client::Calls::has_posted_all(&context[key]))
        && context.find_state().is_none_or(|key| server::Pending::has_posted_all(&context[key]))
}
