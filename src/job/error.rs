//! The errors of a job.

use std::fmt;

use crate::Cause;

/// A result whose error is a job's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What can go wrong in a job. After a failed collective, all later ones of that team fail too.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// The job could not be joined. The text says why, and what to set.
    Join(String),
    /// The endpoint is not the one that joined the job, or the team has been released.
    NotJoined,
    /// Ranks called different collectives, or gave different roots or sizes. The text says how.
    Mismatch(String),
    /// A rank that the call depends on has gone.
    #[non_exhaustive]
    RankLost {
        /// Its rank in the job.
        rank: usize,
        /// Why its connection ended.
        cause: Cause,
    },
    /// The collective failed at another rank. The text is that rank's error.
    Aborted(String),
    /// A rank was named that the team does not have.
    #[non_exhaustive]
    NoSuchRank {
        /// The rank named.
        rank: usize,
        /// The team's size.
        size: usize,
    },
    /// The endpoint failed.
    Endpoint(crate::Error),
}

impl Error {
    /// The job's error for an endpoint's, from a call that names the peer of job rank `rank`: a
    /// connection that has ended becomes [`RankLost`](Self::RankLost). It is for layers on a job.
    pub fn of_sending(rank: usize, error: crate::Error) -> Self {
        match error {
            crate::Error::Disconnected { cause, .. } => Self::RankLost { rank, cause },
            other => other.into(),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Join(why) => write!(f, "cannot join the job: {why}"),
            Self::NotJoined => {
                f.write_str("this endpoint has no such job or team; use the one from `Job::join`")
            }
            Self::Mismatch(how) => write!(f, "ranks disagree: {how}"),
            Self::RankLost { rank, cause } => write!(f, "rank {rank} has gone: {cause}"),
            Self::Aborted(why) => write!(f, "the team has failed: {why}"),
            Self::NoSuchRank { rank, size } => write!(f, "there is no rank {rank} among {size}"),
            Self::Endpoint(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        if let Self::Endpoint(error) = self { error.source() } else { None }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        crate::Error::from(error).into()
    }
}

impl From<crate::Error> for Error {
    fn from(error: crate::Error) -> Self {
        match error {
            crate::Error::StateUnavailable => Self::NotJoined,
            other => Self::Endpoint(other),
        }
    }
}
