//! The errors of an endpoint.

use std::io;
use std::net::SocketAddr;

use super::returned::Returned;
use crate::peer::{Cause, Peer};

/// A result whose error is an endpoint's [`Error`] unless it says otherwise.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What can go wrong with an endpoint. The endpoint stays usable after any of these.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system failed a call, or an address could not be resolved.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The builder's settings or handlers are not valid.
    #[error("{0}")]
    Config(String),
    /// A connection could not be made.
    #[error("cannot connect to {address}: {cause}")]
    #[non_exhaustive]
    Connect {
        /// The address that was called.
        address: SocketAddr,
        /// Why it failed.
        cause: Cause,
    },
    /// The connection has ended. Connect again for a new [`Peer`].
    #[error("disconnected: {cause}")]
    #[non_exhaustive]
    Disconnected {
        /// The connection.
        peer: Peer,
        /// Why it ended.
        cause: Cause,
    },
    /// The message is longer than this side or the peer allows, and was not sent.
    #[error(
        "a message of {bytes} bytes is over the limit of {limit}; raise `max_message_bytes` on both sides"
    )]
    #[non_exhaustive]
    TooLarge {
        /// Its length.
        bytes: usize,
        /// The lower of the two sides' limits.
        limit: usize,
    },
    /// The peer's window or post queue is full, and the request was not sent. Poll and try again.
    #[error("the queue to the peer is full; poll and try again")]
    Full,
    /// Earlier requests came back, and no [`on_returned`](crate::Builder::on_returned) handler
    /// took them. They are in the order sent.
    #[error("{}", describe(.0))]
    Returned(Vec<Returned>),
    /// So many returned requests are unread that this request was not sent: 1 MiB of this peer's,
    /// or 256 MiB of all peers'. That stops only requests for the same handlers.
    /// [`poll`](crate::Endpoint::poll) hands them over.
    #[error("too many returned requests are unread; call `poll`, or add an `on_returned` handler")]
    ReturnedUnread,
    /// The endpoint has been [taken](crate::SharedEndpoint::take) out of its `SharedEndpoint`.
    #[error("the endpoint is no longer shared")]
    Taken,
    /// A wait reached its timeout.
    #[error("timed out")]
    TimedOut,
    /// A state key or a layer's handle is another endpoint's, or its value is already borrowed by
    /// the running handler.
    #[error(
        "the state or layer belongs to another endpoint, or the running handler has it; each endpoint needs its own, as from `Rpc::install`"
    )]
    StateUnavailable,
}

/// The first of the `requests` in words, and how many more there are.
fn describe(requests: &[Returned]) -> String {
    match requests {
        [] => "requests were returned".into(),
        [only] => only.to_string(),
        [first, rest @ ..] => format!("{first} (and {} more came back)", rest.len()),
    }
}
