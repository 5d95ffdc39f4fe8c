//! The buffer that a value is encoded into.

use super::Encoded;

const SHORT_BYTES: usize = 48;

/// A header and a value: on the stack if they are not much more than a cell, and else on the heap.
pub(in crate::rpc) struct Message {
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

    /// Leaves only `room` bytes, which are to be filled in later.
    #[inline(always)]
    pub(super) fn clear(&mut self, room: usize) {
        debug_assert!(room <= SHORT_BYTES);
        self.length = room;
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        self.short.get(..self.length).unwrap_or(&self.long)
    }

    pub fn into_vec(self) -> Vec<u8> {
        self.short.get(..self.length).map_or(self.long, <[u8]>::to_vec)
    }

    #[inline]
    pub fn into_encoded(self) -> Encoded {
        match self.short.get(..self.length) {
            Some(short) => short.into(),
            None => self.long.into(),
        }
    }

    /// Fills in a word of the room.
    #[inline(always)]
    pub(super) fn put(&mut self, at: usize, word: u32) {
        self.bytes_mut()[at..at + 4].copy_from_slice(&word.to_be_bytes());
    }

    /// Fills in the first word, and returns the whole message.
    #[inline(always)]
    pub fn numbered(&mut self, number: u32) -> &[u8] {
        let bytes = self.bytes_mut();
        // The copy into a cell loads eight bytes at once, and would stall if two stores had written them.
        let second = u32::from_be_bytes(bytes[4..8].try_into().expect("that is four bytes"));
        bytes[..8].copy_from_slice(&(u64::from(number) << 32 | u64::from(second)).to_be_bytes());
        bytes
    }

    #[inline(always)]
    fn bytes_mut(&mut self) -> &mut [u8] {
        self.short.get_mut(..self.length).unwrap_or(&mut self.long)
    }

    #[inline(never)]
    pub(super) fn extend(&mut self, bytes: &[u8]) {
        if let Some(room) = self.short.get_mut(self.length..self.length + bytes.len()) {
            room.copy_from_slice(bytes);
            self.length += bytes.len();
            return;
        }
        if let Some(written) = self.short.get(..self.length) {
            written.clone_into(&mut self.long);
            self.length = SHORT_BYTES + 1;
        }
        // Room to spare keeps a field that follows a long one from moving it.
        self.long.reserve(bytes.len() + 256);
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
        // Most are integers of a few bytes, for which a call to copy costs more than four stores.
        let length = self.length;
        let room = self.short.get_mut(self.length..);
        match (bytes.len(), room.and_then(<[u8]>::first_chunk_mut::<4>)) {
            (count @ 1..=4, Some(room)) => {
                for at in [0, count / 3, count * 2 / 3, count - 1] {
                    room[at] = bytes[at];
                }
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

impl std::io::Write for Message {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.extend(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// Takes the place of a message when only a value's fingerprint is wanted.
pub(super) struct Discard;

impl postcard::ser_flavors::Flavor for Discard {
    type Output = ();

    #[inline(always)]
    fn try_push(&mut self, _: u8) -> postcard::Result<()> {
        Ok(())
    }

    #[inline(always)]
    fn try_extend(&mut self, _: &[u8]) -> postcard::Result<()> {
        Ok(())
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}
