//! Requests that come back to their sender.

use std::fmt;

use super::args::{Args, RequestId};
use crate::peer::{Cause, Peer};

/// A request that was accepted for sending, and did not end with its answer handled.
#[derive(Clone, PartialEq, Eq)]
pub struct Returned {
    pub(super) peer: Peer,
    pub(super) handler: u32,
    pub(super) name: Option<&'static str>,
    pub(super) bytes: Vec<u8>,
    pub(super) failure: Failure,
    pub(super) outcome: Outcome,
}

/// The names of handlers that requests have lately gone to, for messages about those that return.
#[derive(Default)]
pub(super) struct Names([(u32, Option<&'static str>); 32]);

impl Names {
    #[inline]
    pub fn note<A: ?Sized>(&mut self, id: RequestId<A>) {
        self.0[id.number() as usize % self.0.len()] = (id.number(), id.name());
    }

    pub fn of(&self, handler: u32) -> Option<&'static str> {
        let (number, name) = self.0[handler as usize % self.0.len()];
        name.filter(|_| number == handler)
    }
}

/// Whether the handler of a [`Returned`] request ran.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    /// It did not, and never will, so sending the request again is safe.
    NotRun,
    /// It may have run, or may still, once.
    MayHaveRun,
    /// It ran, though perhaps not to its end.
    Ran,
}

/// Why a request was [`Returned`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Failure {
    /// The peer has no handler with the request's ID.
    UnknownHandler,
    /// The arguments do not have the size of the handler's type.
    WrongSize,
    /// The handler panicked.
    Panicked,
    /// The request is longer than the peer accepts.
    #[non_exhaustive]
    TooLarge {
        /// The peer's limit in bytes.
        limit: usize,
    },
    /// The peer had no [memory to spare](crate::Builder::max_reassembly_bytes) for the request.
    Overloaded,
    /// The reply was longer than one of the two sides allows, or has memory to spare for.
    #[non_exhaustive]
    ReplyTooLarge {
        /// The limit in bytes.
        limit: usize,
    },
    /// This endpoint has no handler with the reply's ID.
    UnknownReplyHandler,
    /// The reply does not have the size of its handler's type.
    WrongReplySize,
    /// The reply's handler panicked.
    ReplyHandlerPanicked,
    /// The connection ended before the answer came.
    Disconnected(Cause),
}

impl Failure {
    /// The outcome, where the failure alone tells it.
    pub(super) fn outcome(self) -> Outcome {
        match self {
            Self::UnknownHandler | Self::WrongSize | Self::TooLarge { .. } | Self::Overloaded => {
                Outcome::NotRun
            }
            Self::Disconnected(_) => Outcome::MayHaveRun,
            _ => Outcome::Ran,
        }
    }
}

impl Returned {
    /// The peer that the request was for.
    pub fn peer(&self) -> Peer {
        self.peer
    }

    /// The [number](RequestId::number) of the request's handler.
    pub fn handler(&self) -> u32 {
        self.handler
    }

    /// The request's arguments, as bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The request's arguments, if it was sent to `id`. For slices, use [`slice`](Self::slice).
    pub fn args<T: bytemuck::Pod>(&self, id: RequestId<T>) -> Option<T> {
        <T as Args>::read(&self.bytes, |value| value).filter(|_| id.number() == self.handler)
    }

    /// A copy of the request's arguments, if it was sent to `id`.
    pub fn slice<T: bytemuck::Pod>(&self, id: RequestId<[T]>) -> Option<Vec<T>> {
        (id.number() == self.handler).then(|| <[T] as Args>::read(&self.bytes, <[T]>::to_vec))?
    }

    /// Why the request came back.
    pub fn failure(&self) -> Failure {
        self.failure
    }

    /// Whether its handler ran.
    pub fn outcome(&self) -> Outcome {
        self.outcome
    }
}

impl fmt::Debug for Returned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Returned")
            .field("peer", &self.peer)
            .field("handler", &self.handler)
            .field("failure", &self.failure)
            .field("outcome", &self.outcome)
            .finish_non_exhaustive()
    }
}

impl fmt::Display for Returned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name {
            Some(name) => write!(f, "a request for {name:?}")?,
            None => write!(f, "a request for handler {:#010x}", self.handler)?,
        }
        write!(f, " failed ({}): {}", self.outcome, self.failure)
    }
}

impl std::error::Error for Returned {}

impl std::error::Error for Failure {}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotRun => "not run",
            Self::MayHaveRun => "may have run",
            Self::Ran => "ran",
        })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnknownHandler => f.write_str("the peer has no such handler"),
            Self::WrongSize => f.write_str("the peer's handler takes arguments of another size"),
            Self::Panicked => f.write_str("the peer's handler panicked"),
            Self::TooLarge { limit } => write!(f, "the peer accepts at most {limit} bytes"),
            Self::Overloaded => {
                f.write_str("the peer has no memory to spare for it; try again later")
            }
            Self::ReplyTooLarge { limit } => {
                write!(f, "its reply is over the limit of {limit} bytes")
            }
            Self::UnknownReplyHandler => {
                f.write_str("this endpoint has no handler for its reply; add one with `on_reply`")
            }
            Self::WrongReplySize => {
                f.write_str("the handler for its reply takes arguments of another size")
            }
            Self::ReplyHandlerPanicked => f.write_str("the handler for its reply panicked"),
            Self::Disconnected(cause) => cause.fmt(f),
        }
    }
}
