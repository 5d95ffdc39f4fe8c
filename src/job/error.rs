//! The errors of a job.

use crate::Cause;

/// A result whose error is a job's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What can go wrong in a job. After a failed collective, all later ones of that team fail too.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The job could not be joined. The text says why, and what to set.
    #[error("cannot join the job: {0}")]
    Join(String),
    /// The endpoint is not the one that joined the job, or the team has been released.
    #[error("this endpoint has no such job or team; use the one from `Job::join`")]
    NotJoined,
    /// Ranks called different collectives, or gave different roots, types, sizes or operations. The text
    /// says how.
    #[error("ranks disagree: {0}")]
    Mismatch(String),
    /// A rank that the call depends on has gone.
    #[error("rank {rank} has gone: {cause}")]
    #[non_exhaustive]
    RankLost {
        /// Its rank in the job.
        rank: usize,
        /// Why its connection ended.
        cause: Cause,
    },
    /// The collective failed at another rank. The text is that rank's error.
    #[error("the team has failed: {0}")]
    Aborted(String),
    /// A rank was named that the team does not have.
    #[error("there is no rank {rank} among {size}")]
    #[non_exhaustive]
    NoSuchRank {
        /// The rank named.
        rank: usize,
        /// The team's size.
        size: usize,
    },
    /// The endpoint failed.
    #[error(transparent)]
    Endpoint(crate::Error),
    /// The wait cannot end, as every other rank is in `finish` and nothing is on its way.
    #[error("nothing can end this wait, as every other rank is in `finish`")]
    Stranded,
    /// This rank has 1,048,576 sends and receives under way.
    #[error("1,048,576 sends and receives are under way; wait for some of them")]
    TooManyPending,
    /// A barrier, `quiesce` or `finish` has found that an earlier access of this rank has failed. For
    /// global memory this holds a [`splitc::Error`](crate::splitc::Error), unless that is kept for the
    /// `sync` of a handle with its own counter.
    #[error("an earlier access has failed: {0}")]
    Access(Box<dyn std::error::Error + Send + Sync>),
    /// A rank has come to `finish` without receiving a tagged message.
    #[error(
        "rank {from} sent rank {to} a message with tag {tag}, which was not received before `finish`"
    )]
    #[non_exhaustive]
    Unreceived {
        /// The sender's rank in the job.
        from: usize,
        /// The job rank that it was sent to.
        to: usize,
        /// The tag that it was sent with.
        tag: u32,
    },
}

impl Error {
    pub(super) fn panicked() -> Self {
        Self::Aborted("a reduction has panicked".into())
    }

    /// The job's error for an endpoint's, from a call that names the peer of job rank `rank`: a
    /// connection that has ended becomes [`RankLost`](Self::RankLost). It is for layers on a job.
    pub fn of_sending(rank: usize, error: crate::Error) -> Self {
        match error {
            crate::Error::Disconnected { cause, .. } => Self::RankLost { rank, cause },
            other => other.into(),
        }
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
