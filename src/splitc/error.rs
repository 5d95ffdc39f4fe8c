//! The errors of global memory.

/// A result whose error is global memory's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What can go wrong with global memory. An access that is refused changes nothing.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The access goes past the end of its rank's part of the region, or there is no such rank.
    /// The text says how.
    #[error("out of range: {0}")]
    OutOfRange(String),
    /// The region has been freed, or was never allocated.
    #[error("the region has been freed, or was never allocated")]
    Freed,
    /// The region holds another type than the pointer's.
    #[error("the region holds another type than the pointer's")]
    WrongType,
    /// The pointer must be to this rank's own memory.
    #[error("the pointer must be to this rank's own memory")]
    NotLocal,
    /// The arguments of a call do not go together. The text says how.
    #[error("{0}")]
    InvalidArgument(String),
    /// A rank could not get the memory.
    #[error("a rank is out of memory")]
    CannotAllocate,
    /// The element type is empty, over 256 KiB, or aligned to more than 16 bytes.
    #[error("an element must have 1 to 262,144 bytes, and be aligned to at most 16")]
    UnsuitableElement,
    /// A lock was taken by its holder, or released by a rank that does not hold it.
    #[error("a lock was taken by its holder, or released by a rank that does not hold it")]
    LockMisused,
    /// A rank was lost, a collective failed, or the endpoint did.
    #[error(transparent)]
    Job(crate::job::Error),
    /// This process is a child of `fork`, and the region is in memory that its parent shares with other
    /// ranks.
    #[error("a child of fork cannot use a mapped region that its parent shares with other ranks")]
    Forked,
}

/// An error of global memory that has come through a barrier is unwrapped.
impl From<crate::job::Error> for Error {
    fn from(error: crate::job::Error) -> Self {
        match error {
            crate::job::Error::Access(cause) => match cause.downcast() {
                Ok(own) => *own,
                Err(other) => Self::Job(crate::job::Error::Access(other)),
            },
            error => Self::Job(error),
        }
    }
}

impl Error {
    /// For an error in sending to `rank`.
    #[cold]
    pub(super) fn of_sending(rank: usize, error: crate::Error) -> Self {
        crate::job::Error::of_sending(rank, error).into()
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        crate::Error::from(error).into()
    }
}

impl From<crate::Error> for Error {
    fn from(error: crate::Error) -> Self {
        Self::Job(error.into())
    }
}

/// Why the owner refuses an access, as it goes on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Contiguous)]
#[repr(u8)]
pub(super) enum AccessRefusal {
    OutOfRange = 0,
    Freed = 1,
    WrongType = 2,
    NotAtomic = 3,
    /// A signal's values have not all arrived.
    Unsignalled = 4,
}

impl From<AccessRefusal> for Error {
    fn from(refusal: AccessRefusal) -> Self {
        match refusal {
            AccessRefusal::OutOfRange => Self::OutOfRange("the owner refused the access".into()),
            AccessRefusal::Freed => Self::Freed,
            AccessRefusal::WrongType => Self::WrongType,
            AccessRefusal::NotAtomic => Self::InvalidArgument(
                "atomics in a mapped region need elements of 1, 2, 4 or 8 bytes".into(),
            ),
            AccessRefusal::Unsignalled => Self::InvalidArgument(
                "the values were refused, so their signal was not raised".into(),
            ),
        }
    }
}
