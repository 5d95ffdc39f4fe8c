//! Arguments and results as postcard bytes.

use postcard::de_flavors::{Flavor, Slice};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// How much stack decoding may take. Only deeply nested values come near it.
const MAX_STACK_BYTES: usize = 128 << 10;

struct Append<'a>(&'a mut Vec<u8>);

impl postcard::ser_flavors::Flavor for Append<'_> {
    type Output = ();

    #[inline]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.0.push(byte);
        Ok(())
    }

    #[inline]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        // Most are integers of a few bytes, for which a call to copy costs more than a loop.
        if bytes.len() <= 4 {
            bytes.iter().for_each(|&byte| self.0.push(byte));
        } else {
            self.0.extend_from_slice(bytes);
        }
        Ok(())
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}

/// Replaces `message` with `header` and `value`, and returns whether the value could be encoded.
#[inline]
pub(super) fn encode<T: Serialize + ?Sized>(
    message: &mut Vec<u8>,
    header: [u8; 8],
    value: &T,
) -> bool {
    message.clear();
    message.extend_from_slice(&header);
    postcard::serialize_with_flavor(value, Append(message)).is_ok()
}

/// Input that runs dry when the stack gets deep. Each level of nesting reads a tag or a length,
/// so this stops a recursive type before it overflows the stack.
struct Shallow<'a> {
    bytes: Slice<'a>,
    stack_start: usize,
}

#[inline(always)]
fn stack_position() -> usize {
    let marker = 0_u8;
    (&raw const marker).addr()
}

impl<'a> Flavor<'a> for Shallow<'a> {
    type Remainder = &'a [u8];
    type Source = &'a [u8];

    #[inline]
    fn pop(&mut self) -> postcard::Result<u8> {
        if stack_position().abs_diff(self.stack_start) > MAX_STACK_BYTES {
            return Err(postcard::Error::DeserializeBadEncoding);
        }
        self.bytes.pop()
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        self.bytes.size_hint()
    }

    #[inline]
    fn try_take_n(&mut self, count: usize) -> postcard::Result<&'a [u8]> {
        self.bytes.try_take_n(count)
    }

    fn finalize(self) -> postcard::Result<&'a [u8]> {
        self.bytes.finalize()
    }
}

/// The value that is exactly `bytes`.
#[inline(always)]
pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let input = Shallow { bytes: Slice::new(bytes), stack_start: stack_position() };
    let mut decoder = postcard::Deserializer::from_flavor(input);
    let value = T::deserialize(&mut decoder).ok()?;
    decoder.finalize().ok()?.is_empty().then_some(value)
}
