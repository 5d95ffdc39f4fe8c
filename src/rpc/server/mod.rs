//! Serving calls: admitting them, running polled procedures, and answering later.

mod admit;
mod answering;
mod caller;
mod load;
mod pending;
mod responder;
mod serve;
mod service;
mod token;

#[cfg(feature = "tokio")]
pub(super) use admit::{Admitted, reply};
pub use caller::Caller;
#[cfg(feature = "tokio")]
pub(super) use load::{DEFAULT_MAX_BYTES, DEFAULT_MAX_CALLS};
pub(super) use pending::Pending;
pub use responder::{Responder, Sink};
pub use serve::Later;
#[cfg(feature = "tokio")]
pub(super) use serve::PolledService;
pub(super) use serve::install;
#[cfg(feature = "tokio")]
pub(super) use token::{ReplyHandle, Token};
