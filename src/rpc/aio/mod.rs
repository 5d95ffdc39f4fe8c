//! Async clients and servers, on tokio. They need the feature `tokio`.
//!
//! ```
//! use amcell::rpc::aio::{self, Caller, Client, Server};
//!
//! aio::service! {
//!     trait Greeter for GreeterClient {
//!         async fn greet(name: String) -> String;
//!     }
//! }
//!
//! struct Polite;
//!
//! impl Greeter for Polite {
//!     async fn greet(&self, _: Caller, name: String) -> String {
//!         format!("Good day, {name}")
//!     }
//! }
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> amcell::rpc::Result<()> {
//! let server = Server::builder().serve(Polite.into_service()).bind("127.0.0.1:0").await?;
//! let greeter = GreeterClient::new(Client::connect(server.local_addr()).await?);
//! assert_eq!(greeter.greet("Ada".into()).await?, "Good day, Ada");
//! # Ok(())
//! # }
//! ```
//!
//! [`service!`] declares a service. A [`Server`] runs it, and a [`Client`] keeps a connection to
//! a server. Both run as tasks of the runtime that they were made in, which must have its I/O and time
//! drivers enabled. They also talk to the [polled](super) clients and servers, which are the choice
//! for a program without tokio.

mod attempts;
mod backoff;
mod call;
mod caller;
mod candidate;
mod client;
mod dialer;
mod dispatch;
mod driver;
mod health;
mod invocation;
mod layers;
mod link;
mod server;
mod service;
mod spinner;
mod status;
mod streaming;
mod target;
mod timer;
#[cfg(feature = "tower")]
pub mod tower;
mod work;

pub use call::Call;
pub use caller::Caller;
pub use client::{Client, ClientBuilder};
pub use dispatch::Service;
/// The trait of the `futures` crate, for the streams that procedures take and give.
pub use futures_core::Stream;
pub use server::{Server, ServerBuilder};
pub use status::{ClientState, PeerStatus};
pub use streaming::{Incoming, Streaming};

#[doc(inline)]
pub use crate::__aio_service as service;

/// What the code from `service!` needs. It is no part of the API.
#[doc(hidden)]
pub mod __macros {
    pub use super::call::Draft;
    pub use super::invocation::Invocation;
}

/// Stands for a wait with no end. Adding it to an `Instant` cannot overflow.
const YEARS: std::time::Duration = std::time::Duration::from_secs(1 << 28);

type BoxFuture<T> = std::pin::Pin<Box<dyn Future<Output = T> + Send>>;

/// The time by tokio's clock, which a test can pause and advance.
fn now() -> std::time::Instant {
    tokio::time::Instant::now().into_std()
}
