//! Arguments and results as postcard bytes.

use postcard::de_flavors::{Flavor, Slice};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::wire::HEADER_BYTES;

/// How much stack decoding may take. Only deeply nested values come near it.
const MAX_STACK_BYTES: usize = 128 << 10;

const SHORT_BYTES: usize = 48;
/// A message that is used again and again keeps no more memory than this.
const MAX_KEPT_BYTES: usize = 1 << 20;

/// A header and a value: on the stack if they are not much more than a cell, and else on the heap.
pub(super) struct Message {
    short: [u8; SHORT_BYTES],
    /// Past the end of `short`, once the message has moved.
    length: usize,
    long: Vec<u8>,
}

impl Message {
    #[inline(always)]
    pub fn new() -> Self {
        Self { short: [0; _], length: 0, long: Vec::new() }
    }

    /// Replaces the contents with `value` after room for a header, unless it cannot be encoded.
    #[inline(always)]
    pub fn encode<T: Serialize + ?Sized>(&mut self, value: &T) -> Option<()> {
        self.length = HEADER_BYTES;
        value.serialize(&mut postcard::Serializer { output: self }).ok()
    }

    #[inline(always)]
    pub fn with_header(&mut self, header: [u8; HEADER_BYTES]) -> &[u8] {
        let bytes = self.short.get_mut(..self.length).unwrap_or(&mut self.long);
        bytes[..HEADER_BYTES].copy_from_slice(&header);
        bytes
    }

    /// Gives back the memory of a very long value, once that has been sent.
    #[inline(always)]
    pub fn trim(&mut self) {
        if self.long.capacity() > MAX_KEPT_BYTES {
            *self = Self::new();
        }
    }

    #[inline(never)]
    fn extend(&mut self, bytes: &[u8]) {
        if let Some(room) = self.short.get_mut(self.length..self.length + bytes.len()) {
            room.copy_from_slice(bytes);
            self.length += bytes.len();
            return;
        }
        if let Some(written) = self.short.get(..self.length) {
            written.clone_into(&mut self.long);
            self.length = SHORT_BYTES + 1;
        }
        self.long.extend_from_slice(bytes);
    }
}

impl postcard::ser_flavors::Flavor for &mut Message {
    type Output = ();

    #[inline(always)]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        if let Some(slot) = self.short.get_mut(self.length) {
            *slot = byte;
            self.length += 1;
        } else if self.length > SHORT_BYTES {
            self.long.push(byte);
        } else {
            self.extend(&[byte]);
        }
        Ok(())
    }

    #[inline(always)]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        // Most are integers of a few bytes, for which a call to copy costs more than three stores.
        let (length, room) = (self.length, self.short.get_mut(self.length..));
        match (bytes.len(), room.and_then(<[u8]>::first_chunk_mut::<3>)) {
            (count @ 1..=3, Some(room)) => {
                room[0] = bytes[0];
                room[1] = bytes[count / 2];
                room[2] = bytes[count - 1];
                self.length = length + count;
            }
            _ => self.extend(bytes),
        }
        Ok(())
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}

/// `value` after room for a header.
pub(super) fn to_vec<T: Serialize + ?Sized>(value: &T) -> Option<Vec<u8>> {
    let mut message = Message::new();
    message.encode(value)?;
    Some(message.short.get(..message.length).map_or(message.long, <[u8]>::to_vec))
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

    #[inline(always)]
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_of_every_length_around_the_short_buffer_come_back() {
        for (text, numbers) in (0..80).flat_map(|text| (0..40).map(move |numbers| (text, numbers)))
        {
            let value = ("x".repeat(text), vec![u64::MAX >> numbers; numbers], true);
            assert_eq!(decode(&to_vec(&value).unwrap()[HEADER_BYTES..]), Some(value));
        }
    }
}
