//! The errors of an endpoint.

use std::net::SocketAddr;
use std::{fmt, io};

use super::returned::Returned;
use crate::peer::{Cause, Peer};

/// A result whose error is an endpoint's [`Error`] unless it says otherwise.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What can go wrong with an endpoint. The endpoint stays usable after any of these.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// The operating system failed a call, or an address could not be resolved.
    Io(io::Error),
    /// The builder's settings or handlers are not valid.
    Config(String),
    /// A connection could not be made.
    #[non_exhaustive]
    Connect {
        /// The address that was called.
        address: SocketAddr,
        /// Why it failed.
        cause: Cause,
    },
    /// The connection has ended. Connect again for a new [`Peer`].
    #[non_exhaustive]
    Disconnected {
        /// The connection.
        peer: Peer,
        /// Why it ended.
        cause: Cause,
    },
    /// The message is longer than this side or the peer allows, and was not sent.
    #[non_exhaustive]
    TooLarge {
        /// Its length.
        bytes: usize,
        /// The lower of the two sides' limits.
        limit: usize,
    },
    /// The peer's window or post queue is full, and the request was not sent. Poll and try again.
    Full,
    /// Earlier requests came back, and no [`on_returned`](crate::Builder::on_returned) handler
    /// took them. They are in the order sent.
    Returned(Vec<Returned>),
    /// So many returned requests are unread that this request was not sent.
    /// [`poll`](crate::Endpoint::poll) hands them over.
    ReturnedUnread,
    /// A wait reached its timeout.
    TimedOut,
    /// A state key or a layer's handle is another endpoint's, or its value is already borrowed by
    /// the running handler.
    StateUnavailable,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Io(error) => error.fmt(f),
            Self::Config(message) => f.write_str(message),
            Self::Connect { address, cause } => write!(f, "cannot connect to {address}: {cause}"),
            Self::Disconnected { cause, .. } => write!(f, "disconnected: {cause}"),
            Self::TooLarge { bytes, limit } => write!(
                f,
                "a message of {bytes} bytes is over the limit of {limit}; raise `max_message_bytes` on both sides"
            ),
            Self::Full => f.write_str("the queue to the peer is full; poll and try again"),
            Self::Returned(requests) => match requests.as_slice() {
                [] => f.write_str("requests were returned"),
                [only] => only.fmt(f),
                [first, rest @ ..] => write!(f, "{first} (and {} more came back)", rest.len()),
            },
            Self::ReturnedUnread => {
                f.write_str("too many returned requests are unread; call `poll`, or add an `on_returned` handler")
            }
            Self::TimedOut => f.write_str("timed out"),
            Self::StateUnavailable => {
                f.write_str("the state belongs to another endpoint, or the running handler has it")
            }
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        if let Self::Io(error) = self { error.source() } else { None }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}
