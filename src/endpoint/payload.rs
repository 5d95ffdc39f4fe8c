//! Messages that are sent from several slices, or from a buffer that is given up or shared.

use crate::pool::Pool;
use crate::proto::Messages;
use crate::wire::cell::{Kind, PAYLOAD_BYTES};
use crate::wire::push_message;

/// The bytes of a message, for [`request_from`](crate::Endpoint::request_from) and its like.
///
/// | type | what is sent |
/// |---|---|
/// | `[&[u8]; N]`, `&[&[u8]]` | the slices end to end, such as a header and a body |
/// | `Vec<u8>` | the buffer itself, with no copy |
/// | `&mut Vec<u8>` | the same, and a used buffer is left in its place, empty, to fill next |
/// | [`bytes::Bytes`] | the buffer itself, so that its clones can go to many peers, or go again, with no copy |
/// | [`&Borrowed`](crate::Borrowed) | a slice of the program's own, with no copy |
///
/// A call that fails leaves a `&mut Vec<u8>` as it was. A `Bytes` is dropped by a poll, soon after its
/// message has been confirmed.
pub trait Payload: sealed::Sealed {}

impl<T: sealed::Sealed> Payload for T {}

mod sealed {
    use crate::pool::Buffer;

    pub trait Sealed {
        fn parts(&self) -> impl Iterator<Item = &[u8]>;

        #[inline]
        fn length(&self) -> usize {
            self.parts().fold(0, |sum, part| sum.saturating_add(part.len()))
        }

        /// All the bytes in one buffer. `spare` gives an empty one that has room for them.
        #[inline]
        fn into_buffer(self, spare: impl FnOnce() -> Vec<u8>) -> Buffer
        where
            Self: Sized,
        {
            let mut buffer = spare();
            self.parts().for_each(|part| buffer.extend_from_slice(part));
            Buffer::Owned(buffer)
        }

        /// Called in place of [`Self::into_buffer`] when the bytes have been copied.
        fn on_copied(&mut self) {}
    }

    impl<const N: usize> Sealed for [&[u8]; N] {
        #[inline]
        fn parts(&self) -> impl Iterator<Item = &[u8]> {
            self.iter().copied()
        }
    }

    impl Sealed for &[&[u8]] {
        #[inline]
        fn parts(&self) -> impl Iterator<Item = &[u8]> {
            self.iter().copied()
        }
    }

    impl Sealed for Vec<u8> {
        #[inline]
        fn parts(&self) -> impl Iterator<Item = &[u8]> {
            [&self[..]].into_iter()
        }

        #[inline]
        fn into_buffer(self, _: impl FnOnce() -> Vec<u8>) -> Buffer {
            Buffer::Owned(self)
        }
    }

    impl Sealed for bytes::Bytes {
        #[inline]
        fn parts(&self) -> impl Iterator<Item = &[u8]> {
            [&self[..]].into_iter()
        }

        #[inline]
        fn into_buffer(self, _: impl FnOnce() -> Vec<u8>) -> Buffer {
            Buffer::Shared(self)
        }
    }

    impl Sealed for &crate::Borrowed<'_> {
        #[inline]
        fn parts(&self) -> impl Iterator<Item = &[u8]> {
            [self.bytes()].into_iter()
        }

        #[inline]
        fn into_buffer(self, _: impl FnOnce() -> Vec<u8>) -> Buffer {
            Buffer::Borrowed(self.source())
        }
    }

    impl Sealed for &mut Vec<u8> {
        #[inline]
        fn parts(&self) -> impl Iterator<Item = &[u8]> {
            [&self[..]].into_iter()
        }

        #[inline]
        fn into_buffer(self, spare: impl FnOnce() -> Vec<u8>) -> Buffer {
            Buffer::Owned(std::mem::replace(self, spare()))
        }

        fn on_copied(&mut self) {
            self.clear();
        }
    }
}

/// Adds a message to `messages`, in whichever form suits its length.
#[inline]
pub(super) fn push_payload(
    messages: &mut Messages,
    (kind, handler): (Kind, u32),
    mut payload: impl Payload,
    pool: &Pool,
) {
    let length = payload.length();
    if length > Messages::MAX_SHORT_BYTES {
        return messages.push_long(kind, handler, payload.into_buffer(|| pool.take(length)), pool);
    }
    if let Some(only) = payload.parts().find(|part| part.len() == length) {
        push_message(&mut messages.cells, kind, handler, only);
    } else if length <= PAYLOAD_BYTES {
        push_message(&mut messages.cells, kind, handler, join(&payload, &mut [0; PAYLOAD_BYTES]));
    } else {
        let room = &mut [0; Messages::MAX_SHORT_BYTES];
        push_message(&mut messages.cells, kind, handler, join(&payload, room));
    }
    payload.on_copied();
}

#[inline(always)]
fn join<'a>(payload: &impl Payload, room: &'a mut [u8]) -> &'a [u8] {
    let mut end = 0;
    for part in payload.parts() {
        room[end..][..part.len()].copy_from_slice(part);
        end += part.len();
    }
    &room[..end]
}
