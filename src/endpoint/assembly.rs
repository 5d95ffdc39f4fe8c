//! Putting long messages back together, within limits.

use crate::cell::{Cell, PAYLOAD_BYTES};

/// Why a message was thrown away as it arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Discard {
    TooLarge,
    Overloaded,
}

/// The part of a message that one lane has delivered so far.
#[derive(Default)]
pub(super) struct Assembly {
    bytes: Vec<u8>,
    discard: Option<Discard>,
}

impl Assembly {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.bytes.is_empty() && self.discard.is_none()
    }
}

/// The memory that all of an endpoint's assemblies share.
pub(super) struct Workshop {
    pub max_message_bytes: usize,
    pub max_total_bytes: usize,
    total_bytes: usize,
    /// The last buffer used, kept because fresh pages cost more than the copy.
    spare: Vec<u8>,
}

impl Workshop {
    pub fn new(max_message_bytes: usize, max_total_bytes: usize) -> Self {
        Self { max_message_bytes, max_total_bytes, total_bytes: 0, spare: Vec::new() }
    }

    /// Adds `cells` to `assembly` up to the end of a message. Returns how many it took, and the
    /// message if it is whole. Give that back with [`Self::recycle`].
    pub fn feed(
        &mut self,
        assembly: &mut Assembly,
        cells: &[Cell],
    ) -> (usize, Option<Result<Vec<u8>, Discard>>) {
        let full = cells.iter().take_while(|cell| cell.is_continued()).count();
        let last = cells.get(full);
        let tail = last.map_or(&[][..], Cell::payload);
        let added = full * PAYLOAD_BYTES + tail.len();
        // Only the bytes in use are charged, so just one unfinished message may have the spare.
        if assembly.is_idle() && self.total_bytes == 0 {
            assembly.bytes = std::mem::take(&mut self.spare);
        }
        if assembly.discard.is_none() {
            if assembly.bytes.len() + added > self.max_message_bytes {
                self.discard(assembly, Discard::TooLarge);
            } else if self.total_bytes + added > self.max_total_bytes {
                self.discard(assembly, Discard::Overloaded);
            } else {
                self.total_bytes += added;
                assembly.bytes.reserve(added);
                assembly.bytes.extend(cells[..full].iter().flat_map(Cell::padded_payload));
                assembly.bytes.extend_from_slice(tail);
            }
        }
        let whole = last.map(|_| {
            let Assembly { bytes, discard } = std::mem::take(assembly);
            discard.map_or(Ok(bytes), Err)
        });
        (full + usize::from(last.is_some()), whole)
    }

    pub fn discard(&mut self, assembly: &mut Assembly, why: Discard) {
        self.recycle(std::mem::take(&mut assembly.bytes));
        assembly.discard = Some(why);
    }

    pub fn recycle(&mut self, mut bytes: Vec<u8>) {
        self.total_bytes -= bytes.len();
        if bytes.capacity() > self.spare.capacity() {
            bytes.clear();
            self.spare = bytes;
        }
    }
}
