//! The errors of global memory.

use std::fmt;

/// A result whose error is global memory's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What can go wrong with global memory. An access that is refused changes nothing.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// The access goes past the end of its rank's part of the region, or there is no such rank.
    /// The text says how.
    OutOfRange(String),
    /// The region has been freed, or was never allocated.
    Freed,
    /// The region holds another type than the pointer's.
    WrongType,
    /// The pointer must be to this rank's own memory.
    NotLocal,
    /// The arguments of a call do not go together. The text says how.
    InvalidArgument(String),
    /// A rank could not get the memory.
    CannotAllocate,
    /// The element type is empty, over 64 KiB, or aligned to more than 16 bytes.
    UnsuitableElement,
    /// A lock was taken by its holder, or released by a rank that does not hold it.
    LockMisused,
    /// A rank was lost, a collective failed, or the endpoint did.
    Job(crate::job::Error),
}

impl Error {
    /// For an error in sending to `rank`.
    #[cold]
    pub(super) fn of_sending(rank: usize, error: crate::Error) -> Self {
        crate::job::Error::of_sending(rank, error).into()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OutOfRange(how) => return write!(f, "out of range: {how}"),
            Self::Freed => "the region has been freed, or was never allocated",
            Self::WrongType => "the region holds another type than the pointer's",
            Self::NotLocal => "the pointer must be to this rank's own memory",
            Self::InvalidArgument(how) => how,
            Self::CannotAllocate => "a rank is out of memory",
            Self::UnsuitableElement => {
                "an element must have 1 to 65,536 bytes, and be aligned to at most 16"
            }
            Self::LockMisused => {
                "a lock was taken by its holder, or released by a rank that does not hold it"
            }
            Self::Job(error) => return error.fmt(f),
        })
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        if let Self::Job(error) = self { error.source() } else { None }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        crate::Error::from(error).into()
    }
}

impl From<crate::job::Error> for Error {
    fn from(error: crate::job::Error) -> Self {
        Self::Job(error)
    }
}

impl From<crate::Error> for Error {
    fn from(error: crate::Error) -> Self {
        Self::Job(error.into())
    }
}

/// Why the owner refuses an access, as it goes on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    OutOfRange = 0,
    Freed = 1,
    WrongType = 2,
}

impl Refusal {
    pub fn from_code(code: u8) -> Self {
        [Self::OutOfRange, Self::Freed].get(usize::from(code)).copied().unwrap_or(Self::WrongType)
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::OutOfRange => Self::OutOfRange("the owner refused the access".into()),
            Refusal::Freed => Self::Freed,
            Refusal::WrongType => Self::WrongType,
        }
    }
}
