//! An encoded value on its way between threads.

use std::ops::Deref;

use bytes::Bytes;

const SHORT_BYTES: usize = 46;

/// A short one needs no allocation, and clones of a long one share it.
#[derive(Clone)]
pub(in crate::rpc) enum Encoded {
    Short(u8, [u8; SHORT_BYTES]),
    Long(Bytes),
}

impl Default for Encoded {
    fn default() -> Self {
        Self::Short(0, [0; _])
    }
}

impl From<&[u8]> for Encoded {
    #[inline]
    fn from(bytes: &[u8]) -> Self {
        let mut short = [0; SHORT_BYTES];
        let Some(room) = short.get_mut(..bytes.len()) else { return bytes.to_vec().into() };
        room.copy_from_slice(bytes);
        Self::Short(bytes.len() as u8, short)
    }
}

impl From<Vec<u8>> for Encoded {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Long(bytes.into())
    }
}

impl Deref for Encoded {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Short(length, bytes) => &bytes[..usize::from(*length)],
            Self::Long(bytes) => bytes,
        }
    }
}
