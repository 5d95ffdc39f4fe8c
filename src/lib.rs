//! Active Messages over UDP.
//!
//! A message names a handler, and the handler runs when the receiver polls. Requests from one
//! peer run once each, in the order sent, or come back to their sender as an error.
//!
//! ```
//! use amcell::{Endpoint, ReplyId, RequestId};
//!
//! const SQUARE: RequestId<u64> = RequestId::named("square");
//! const SQUARED: ReplyId<u64> = ReplyId::named("squared");
//!
//! let mut builder = Endpoint::builder();
//! let sum = builder.state(0);
//! builder.on_request(SQUARE, |request, n| request.reply(SQUARED, n * n));
//! builder.on_reply_with(SQUARED, sum, |sum, _, square| *sum += square);
//! let mut endpoint = builder.bind("127.0.0.1:0")?;
//!
//! let peer = endpoint.connect(endpoint.local_addr())?;
//! for n in 1..=3 {
//!     endpoint.request(peer, SQUARE, n)?;
//! }
//! endpoint.wait_handled(peer)?;
//! assert_eq!(endpoint[sum], 14);
//! # Ok::<(), amcell::Error>(())
//! ```
//!
//! # A tour
//!
//! - [`Builder`] collects state, handlers and settings, and binds an [`Endpoint`], which sends,
//!   polls and waits. Handlers get a [`Context`], which cannot.
//! - A request that fails is [`Returned`], and a lost peer is an [`Event`].
//! - Traffic between hosts is [encrypted](Builder::encrypt). A shared [`Key`] or an [`Identity`]
//!   authenticates peers.
//! - [`rpc`], [`job`] and [`splitc`] are layers on that API: remote calls, parallel jobs with
//!   collectives, and global memory. They can share one endpoint.
//! - [`publish`] sends each message to many subscribers, of which none holds up the others.
//! - [`sim`] is a seeded faulty network for tests.
//! - [`cell`] is the 53-byte unit that everything travels in.

#[cfg(target_endian = "big")]
compile_error!("amcell needs a little-endian host, as plain data is sent as it lies in memory");

mod account;
mod borrowed;
mod counters;
mod endpoint;
mod fork;
mod io;
pub mod job;
mod key;
mod locator;
mod logging;
#[cfg(target_os = "linux")]
mod mapping;
mod peer;
mod pool;
mod proto;
pub mod publish;
mod random;
mod record;
mod resolve;
mod route;
pub mod rpc;
mod runtime;
pub mod sim;
pub mod splitc;
mod thread;
mod time;
#[doc(hidden)]
pub mod transfer;
mod unwind;
mod wire;

pub use borrowed::Borrowed;
/// The crate whose [`Pod`](bytemuck::Pod) says what is plain data.
pub use bytemuck;
pub use counters::{Counters, Drops};
pub use endpoint::{
    Args, Body, Builder, Clock, Closing, Context, Endpoint, EndpointGuard, Error, Event, Failure,
    Outcome, Payload, Reply, ReplyId, Request, RequestId, Result, Returned, SharedEndpoint, State,
    Wait, Waiter,
};
pub use key::{
    Clients, Identity, Key, ParseClientsError, ParseKeyError, ParsePublicKeyError, PublicKey,
};
pub use locator::Locator;
pub use peer::{Cause, Peer};
pub use runtime::Waiting;
#[doc(hidden)]
pub use runtime::give_way;
pub use thread::spawn_thread;
pub use wire::{cell, explain, explain_all};

/// Has the tests compile and run the samples in the manual.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($name:ident $path:literal,)*) => {$(
            #[doc = include_str!($path)]
            mod $name {}
        )*};
    }

    pages! {
        readme "../README.md",
        tutorial "../docs/tutorial.md",
        handlers "../docs/handlers.md",
        rpc "../docs/rpc.md",
        publish "../docs/publish.md",
        layers "../docs/layers.md",
        jobs "../docs/jobs.md",
        global_memory "../docs/global-memory.md",
    }

    #[cfg(target_os = "linux")]
    pages! {
        shared_pages "../docs/shared-pages.md",
    }

    #[cfg(all(feature = "tower", feature = "tracing"))]
    pages! {
        async_services "../docs/async.md",
    }

    #[cfg(all(feature = "tokio", feature = "metrics", feature = "msgpack"))]
    pages! {
        operations "../docs/operations.md",
    }

    #[cfg(feature = "xdp")]
    pages! {
        xdp "../docs/xdp.md",
    }

    #[cfg(all(feature = "encryption", feature = "tokio"))]
    pages! {
        security "../docs/security.md",
    }
}
