//! Why a call failed.

use crate::{Cause, Failure, Outcome, Returned};

/// A result whose error is a failed call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call gave no result. An application's own errors are not here: they are part of the
/// procedure's result type.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The peer has no such procedure.
    #[error(
        "the peer has no such procedure; does it serve this service, under this name and encoding, with amcell 0.3 or later?"
    )]
    UnknownProcedure,
    /// The procedure panicked.
    #[error("the procedure panicked")]
    Panicked,
    /// The procedure dropped its [`Responder`](super::Responder) or [`Sink`](super::Sink)
    /// without finishing.
    #[error("the procedure was dropped without an answer")]
    Abandoned,
    /// A limit on pending calls or their bytes has been reached, here or on the server. The
    /// procedure did not run.
    #[error("too many calls are pending; try again later")]
    Busy,
    /// The call's timeout passed. The procedure may have run.
    #[error("the call timed out")]
    TimedOut,
    /// The call was cancelled. The procedure may have run.
    #[error("the call was cancelled")]
    Cancelled,
    /// The arguments are longer than a message may be, so the procedure did not run.
    #[error("the arguments are too large; raise `max_message_bytes` on both sides")]
    ArgumentsTooLarge,
    /// The result is longer than a message may be.
    #[error("the result is too large; raise `max_message_bytes` on both sides")]
    ResultTooLarge,
    /// The connection ended.
    #[error("the peer was lost ({outcome}): {cause}")]
    #[non_exhaustive]
    PeerLost {
        /// Why it ended.
        cause: Cause,
        /// Whether the procedure may have run.
        outcome: Outcome,
    },
    /// The endpoint behind a [`Handle`](super::Handle) or an async client has stopped.
    #[error("the endpoint's thread or task has stopped")]
    Stopped,
    /// The endpoint is not the client's, or could not send the call or wait for it.
    #[error(transparent)]
    Endpoint(#[from] crate::Error),
    /// The arguments or the metadata could not be encoded or decoded, or the two sides' definitions
    /// differ in a way that would change them. The procedure did not run.
    #[error("invalid arguments: {reason}")]
    #[non_exhaustive]
    InvalidArguments {
        /// What is wrong, and in which type.
        reason: String,
    },
    /// The result or an item could not be encoded by the server, or decoded here as it was sent.
    #[error("invalid result: {reason}")]
    #[non_exhaustive]
    InvalidResult {
        /// What is wrong, and in which type.
        reason: String,
    },
    /// An [interceptor](super::Interceptor) or a tower layer, here or on the server, turned the
    /// call down. The procedure did not run.
    #[error("the call was refused: {reason}")]
    #[non_exhaustive]
    Refused {
        /// What sort of reason it is.
        kind: Refusal,
        /// The reason that the interceptor or the layer gave.
        reason: String,
    },
    /// The server is shutting down, and takes no new calls. The procedure did not run.
    #[error("the server is shutting down")]
    Draining,
    /// An async client has no connection to any of its addresses. The procedure did not run.
    #[error("no server is available: {reason}")]
    #[non_exhaustive]
    Unavailable {
        /// What the last attempts to connect met.
        reason: String,
        /// Whether waiting cannot help, as every attempt has met a wrong key, identity or setting.
        is_lasting: bool,
    },
    /// The call was ended while under way: by a tower layer, by an upload that broke, or by a
    /// server that shut down. The procedure may have run.
    #[error("the call failed: {reason}")]
    #[non_exhaustive]
    Failed {
        /// What ended it.
        reason: String,
    },
    /// A server's time to drain ran out. Only a drain returns this.
    #[error(
        "the time to drain ran out with calls still under way ({calls}); a stream that has no end must stop at `caller.draining()`"
    )]
    #[non_exhaustive]
    NotDrained {
        /// How many calls and streams were still under way.
        calls: usize,
    },
}

/// What sort of reason a call was [refused](Error::Refused) for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Refusal {
    /// Only the text says.
    #[default]
    Other = 0,
    /// There is too much to do. The same call may succeed later, or at another server.
    Overloaded = 1,
    /// The caller has not shown who it is, as with a missing or wrong token.
    Unauthenticated = 2,
    /// The caller is known, and may not do this.
    Forbidden = 3,
}

impl Refusal {
    pub(super) fn of_byte(byte: u8) -> Self {
        let all = [Self::Overloaded, Self::Unauthenticated, Self::Forbidden];
        all.into_iter().find(|&kind| kind as u8 == byte).unwrap_or_default()
    }
}

impl Error {
    /// Fails in a child of the process that had this count of `forks`. The thread or task that would make a
    /// call has stayed with the parent.
    #[inline]
    pub(super) fn check_process(forks: u64) -> Result<()> {
        if crate::fork::forks() == forks {
            return Ok(());
        }
        Err(Self::PeerLost { cause: Cause::Forked, outcome: Outcome::NotRun })
    }

    /// Whether the procedure surely did not run, so that calling again cannot repeat its effect.
    pub fn is_safe_to_retry(&self) -> bool {
        match self {
            Self::UnknownProcedure
            | Self::ArgumentsTooLarge
            | Self::Busy
            | Self::InvalidArguments { .. }
            | Self::Refused { .. }
            | Self::Draining
            | Self::Unavailable { .. } => true,
            Self::PeerLost { outcome, .. } => *outcome == Outcome::NotRun,
            _ => false,
        }
    }

    #[cold]
    pub(super) fn invalid_arguments(reason: impl ToString) -> Self {
        Self::InvalidArguments { reason: reason.to_string() }
    }

    #[cold]
    pub(super) fn invalid_result(reason: impl ToString) -> Self {
        Self::InvalidResult { reason: reason.to_string() }
    }

    pub(super) fn of_returned(returned: &Returned) -> Self {
        match returned.failure() {
            Failure::UnknownHandler => Self::UnknownProcedure,
            failure @ Failure::WrongSize => Self::invalid_arguments(failure),
            Failure::Panicked => Self::Panicked,
            Failure::Overloaded => Self::Busy,
            Failure::ReplyTooLarge { .. } => Self::ResultTooLarge,
            Failure::Disconnected(cause) => Self::PeerLost { cause, outcome: returned.outcome() },
            Failure::TooLarge { .. } => Self::ArgumentsTooLarge,
            other => Self::invalid_result(other),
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

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Endpoint(error.into())
    }
}
