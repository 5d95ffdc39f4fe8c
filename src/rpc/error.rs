//! Why a call failed.

use std::fmt;

use crate::{Cause, Failure, Outcome, Returned};

/// A result whose error is a failed call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call gave no result. An application's own errors are not here: they are part of the
/// procedure's result type.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// The peer has no such procedure.
    UnknownProcedure,
    /// The server could not decode the arguments, so the procedure did not run.
    BadArguments,
    /// The result could not be encoded by the server, or decoded here.
    BadResult,
    /// The procedure panicked.
    Panicked,
    /// The procedure dropped its [`Responder`](super::Responder) or [`Sink`](super::Sink)
    /// without finishing.
    Abandoned,
    /// Too many calls are pending, here or on the server. The procedure did not run.
    Busy,
    /// The call's timeout passed. The procedure may have run.
    TimedOut,
    /// The call was cancelled. The procedure may have run.
    Cancelled,
    /// The arguments are longer than a message may be, so the procedure did not run.
    ArgumentsTooLarge,
    /// The result is longer than a message may be.
    ResultTooLarge,
    /// The connection ended.
    #[non_exhaustive]
    PeerLost {
        /// Why it ended.
        cause: Cause,
        /// Whether the procedure may have run.
        outcome: Outcome,
    },
    /// The endpoint behind a [`Handle`](super::Handle) has stopped.
    Stopped,
    /// The endpoint is not the client's, or could not send the call or wait for it.
    Endpoint(crate::Error),
}

impl Error {
    /// Whether the procedure surely did not run, so that calling again cannot repeat its effect.
    pub fn is_safe_to_retry(&self) -> bool {
        match self {
            Self::UnknownProcedure | Self::BadArguments | Self::ArgumentsTooLarge | Self::Busy => {
                true
            }
            Self::PeerLost { outcome, .. } => *outcome == Outcome::NotRun,
            _ => false,
        }
    }

    pub(super) fn of_returned(returned: &Returned) -> Self {
        match returned.failure() {
            Failure::UnknownHandler => Self::UnknownProcedure,
            Failure::WrongSize => Self::BadArguments,
            Failure::Panicked => Self::Panicked,
            Failure::Overloaded => Self::Busy,
            Failure::ReplyTooLarge { .. } => Self::ResultTooLarge,
            Failure::Disconnected(cause) => Self::PeerLost { cause, outcome: returned.outcome() },
            Failure::TooLarge { .. } => Self::ArgumentsTooLarge,
            _ => Self::BadResult,
        }
    }

    /// For an error that kept a call from being sent.
    pub(super) fn of_unsent(error: crate::Error) -> Self {
        match error {
            crate::Error::Disconnected { cause, .. } => {
                Self::PeerLost { cause, outcome: Outcome::NotRun }
            }
            crate::Error::Full => Self::Busy,
            crate::Error::TooLarge { .. } => Self::ArgumentsTooLarge,
            crate::Error::TimedOut => Self::TimedOut,
            other => Self::Endpoint(other),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::UnknownProcedure => {
                "the peer has no such procedure; does it serve this service, under this name?"
            }
            Self::BadArguments => {
                "the arguments could not be encoded or decoded; do both sides have the same types?"
            }
            Self::BadResult => {
                "the result could not be encoded or decoded; do both sides have the same types?"
            }
            Self::Panicked => "the procedure panicked",
            Self::Abandoned => "the procedure was dropped without an answer",
            Self::Busy => "too many calls are pending; try again later",
            Self::TimedOut => "the call timed out",
            Self::Cancelled => "the call was cancelled",
            Self::ArgumentsTooLarge => {
                "the arguments are too large; raise `max_message_bytes` on both sides"
            }
            Self::ResultTooLarge => {
                "the result is too large; raise `max_message_bytes` on both sides"
            }
            Self::PeerLost { cause, outcome } => {
                return write!(f, "the peer was lost ({outcome}): {cause}");
            }
            Self::Stopped => "the endpoint's thread has stopped",
            Self::Endpoint(error) => return error.fmt(f),
        })
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        if let Self::Endpoint(error) = self { error.source() } else { None }
    }
}

impl From<crate::Error> for Error {
    fn from(error: crate::Error) -> Self {
        Self::Endpoint(error)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Endpoint(error.into())
    }
}
