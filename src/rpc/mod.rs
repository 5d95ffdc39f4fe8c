//! Remote procedure calls with serde types, built on the endpoint's public API.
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
//! call, and can answer later through a [`Responder`] or a [`Sink`].

mod call;
mod calls;
mod codec;
mod entry;
mod error;
mod handle;
mod mailbox;
mod outbox;
mod pending;
mod responder;
mod service;
mod ticket;
mod wire;

pub use call::{Call, StreamCall};
pub use error::{Error, Result};
pub use handle::{Handle, Promise};
pub use responder::{Responder, Sink};
pub use service::Caller;
pub use ticket::{Stream, Ticket, wait_all, wait_any};

#[doc(inline)]
pub use crate::__rpc_service as service;
use crate::{Builder, State};

/// The RPC layer of one endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rpc {
    calls: State<calls::Calls>,
    pending: State<pending::Pending>,
}

impl Rpc {
    /// Adds the layer to an endpoint, or finds it if it is there.
    pub fn install(builder: &mut Builder) -> Self {
        match builder.find_state().zip(builder.find_state()) {
            Some((calls, pending)) => Self { calls, pending },
            None => Self { calls: calls::install(builder), pending: pending::install(builder) },
        }
    }

    /// Sets how many responders and sinks the services may hold for one peer: 16,384 by default,
    /// and 16 times as many for all peers. Further calls fail with [`Error::Busy`].
    ///
    /// # Errors
    /// If the context is another endpoint's.
    pub fn set_max_pending(self, context: &mut crate::Context, calls: usize) -> Result<()> {
        context.state_mut(self.pending)?.max_per_peer = calls;
        Ok(())
    }
}

/// Logs a line. If the program's logger panics, no call fails and no thread ends because of it.
#[cold]
fn log(level: log::Level, text: std::fmt::Arguments<'_>) {
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| log::log!(level, "{text}")));
}
