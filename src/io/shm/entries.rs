//! Datagrams and [records](crate::record) as the entries of a ring. `docs/wire-format.md` has the
//! layout.

use std::sync::atomic::{AtomicU64, Ordering};

use super::blocks::{BLOCK_BYTES, block_in};
use super::ring::{Corrupt, Entry, Reader, Ring, Writer};
use crate::mapping::Mapping;
use crate::record::{Content, Label, Record, SharedBytes, copy_into_shared};
use crate::wire::cell::{CELL_BYTES, Cell, HEADER_BYTES, Kind, PAYLOAD_BYTES};
use crate::wire::{Ack, Acks, Fragment, PerLane, Piece};

// What an entry holds.
const DATAGRAM: u8 = 1;
/// The connection and the channel of the records that follow.
const ADDRESS: u8 = 2;
/// A record of one cell, which fills one slot.
const CELL: u8 = 3;
const CELLS: u8 = 4;
const FRAGMENT: u8 = 5;

/// An entry's bytes begin after this many words, the ring's own included.
const HEAD_WORDS: usize = 3;
/// Records leave room for the datagrams that probe a neighbour, or say farewell to it.
const SLOTS_FOR_DATAGRAMS: usize = 8;
/// A whole number of both payloads and cache lines, so that each copy is aligned like the first.
const USED_BLOCK_BYTES: usize = BLOCK_BYTES - BLOCK_BYTES % (8 * PAYLOAD_BYTES);
const NO_BLOCK: u8 = u8::MAX;

#[derive(Clone, Copy)]
struct Tag {
    kind: u8,
    /// Where the bytes are, if not in the entry.
    block: u8,
    length: u16,
    number: u16,
}

impl Tag {
    #[inline(always)]
    fn encode(self) -> u64 {
        let Self { kind, block, length, number } = self;
        u64::from(kind) | u64::from(block) << 8 | u64::from(length) << 16 | u64::from(number) << 32
    }

    #[inline(always)]
    fn decode(tag: u64) -> Self {
        let kind = tag as u8;
        let block = (tag >> 8) as u8;
        Self { kind, block, length: (tag >> 16) as u16, number: (tag >> 32) as u16 }
    }
}

#[inline(always)]
fn encode_acks(acks: Acks) -> u64 {
    let half = |ack: Ack| u64::from(ack.received as u16) | u64::from(ack.credit.min(0xFFFF)) << 16;
    half(acks.requests) | half(acks.replies) << 32
}

#[inline(always)]
fn decode_acks(word: u64) -> Acks {
    let half = |half: u32| Ack { received: half & 0xFFFF, credit: half >> 16 };
    PerLane { requests: half(word as u32), replies: half((word >> 32) as u32) }
}

/// The most bytes that an entry holds by itself.
#[inline]
pub(super) fn max_inline_bytes(ring: Ring<'_>) -> usize {
    8 * (ring.max_entry_words() - HEAD_WORDS)
}

pub(super) struct Encoder {
    pub writer: Writer,
    /// The last [`ADDRESS`] written.
    address: Option<(u64, u32)>,
}

/// Each of these fails if the ring has no room.
impl Encoder {
    pub fn new() -> Self {
        Self { writer: Writer::new(), address: None }
    }

    pub fn datagram(&mut self, ring: Ring<'_>, cells: &[Cell]) -> Option<()> {
        let bytes: &[u8] = bytemuck::cast_slice(cells);
        let tag = Tag { kind: DATAGRAM, block: NO_BLOCK, length: bytes.len() as u16, number: 0 };
        let entry = (tag.encode(), HEAD_WORDS + bytes.len().div_ceil(8));
        let fill = |words: &[AtomicU64]| copy_into_shared(&words[HEAD_WORDS - 1..], bytes);
        (bytes.len() <= max_inline_bytes(ring) && self.writer.write(ring, entry, 0, fill))
            .then_some(())
    }

    #[inline(always)]
    fn address(&mut self, ring: Ring<'_>, label: &Label) -> Option<()> {
        let address = (label.connection, label.channel);
        if self.address == Some(address) { Some(()) } else { self.change_address(ring, address) }
    }

    #[inline(never)]
    fn change_address(&mut self, ring: Ring<'_>, address: (u64, u32)) -> Option<()> {
        let fill = |words: &[AtomicU64]| {
            words[0].store(address.0, Ordering::Relaxed);
            words[1].store(address.1.into(), Ordering::Relaxed);
        };
        let is_written = self.writer.write(ring, (ADDRESS.into(), 3), SLOTS_FOR_DATAGRAMS, fill);
        is_written.then(|| self.address = Some(address))
    }

    #[inline(always)]
    pub fn cell(&mut self, ring: Ring<'_>, label: &Label, cell: &Cell) -> Option<()> {
        self.address(ring, label)?;
        let tag = Tag { kind: CELL, block: NO_BLOCK, length: 0, number: label.number };
        let fill = |words: &[AtomicU64]| {
            words[0].store(encode_acks(label.acks), Ordering::Relaxed);
            for (index, word) in words[1..7].iter().enumerate() {
                let bytes = cell.field(HEADER_BYTES + 8 * index);
                word.store(u64::from_ne_bytes(bytes), Ordering::Relaxed);
            }
        };
        self.writer.write(ring, (tag.encode(), 8), SLOTS_FOR_DATAGRAMS, fill).then_some(())
    }

    /// Writes as much of `piece` as fits `block`, or the entry itself if there is none. Returns how
    /// many cells that is.
    pub fn piece(
        &mut self,
        ring: Ring<'_>,
        label: &Label,
        piece: Piece<'_>,
        block: Option<(u8, &[AtomicU64])>,
    ) -> Option<usize> {
        self.address(ring, label)?;
        let room = if block.is_some() { USED_BLOCK_BYTES } else { max_inline_bytes(ring) };
        let each = if let Piece::Cells(_) = piece { CELL_BYTES } else { PAYLOAD_BYTES };
        let piece = piece.slice(0..piece.cells().min(room / each));
        let (kind, detail) = match piece {
            Piece::Cells(_) => (CELLS, 0),
            Piece::Fragment(Fragment { kind, handler, is_last, .. }) => {
                (FRAGMENT, u64::from(handler) | (kind as u64) << 32 | u64::from(is_last) << 33)
            }
        };
        let bytes = piece.bytes();
        let number = label.number;
        let (index, inline) = block.map_or((NO_BLOCK, bytes.len()), |(index, _)| (index, 0));
        let tag = Tag { kind, block: index, length: bytes.len() as u16, number };
        let fill = |words: &[AtomicU64]| {
            copy_into_shared(block.map_or(&words[HEAD_WORDS - 1..], |(_, words)| words), bytes);
            words[0].store(encode_acks(label.acks), Ordering::Relaxed);
            words[1].store(detail, Ordering::Relaxed);
        };
        let entry = (tag.encode(), HEAD_WORDS + inline.div_ceil(8));
        self.writer.write(ring, entry, SLOTS_FOR_DATAGRAMS, fill).then(|| piece.cells())
    }
}

#[derive(Default)]
pub(super) struct Decoder {
    pub reader: Reader,
    address: (u64, u32),
}

pub(super) enum Decoded<'a> {
    Datagram(&'a mut [Cell]),
    Record(Record<'a>),
}

impl Decoder {
    /// The next datagram or record, as yet unchecked.
    #[inline(always)]
    pub fn next(&mut self, ring: Ring<'_>) -> Result<Option<Entry>, Corrupt> {
        // A neighbour that writes nothing but addresses must not keep us here.
        for _ in 0..2 {
            let entry = self.reader.read(ring)?;
            let Some(address) = entry.filter(|entry| entry.tag as u8 == ADDRESS) else {
                return Ok(entry);
            };
            let word = |index: usize| address.words(ring)[index].load(Ordering::Relaxed);
            self.address = (word(0), word(1) as u32);
            self.reader.release(ring);
        }
        Ok(None)
    }

    /// What `entry` holds. Cells are copied to `buffer`, which must be as large as a block.
    #[inline(always)]
    pub fn decode<'a>(
        &self,
        entry: Entry,
        (ring, blocks): (Ring<'a>, Option<&'a Mapping>),
        buffer: &'a mut [Cell],
    ) -> Result<Decoded<'a>, Corrupt> {
        let Tag { kind, block, length, number } = Tag::decode(entry.tag);
        let words = entry.words(ring);
        let (connection, channel) = self.address;
        let acks = decode_acks(words[0].load(Ordering::Relaxed));
        let record = |content| {
            Ok(Decoded::Record(Record {
                label: Label { connection, channel, number, acks },
                content,
            }))
        };
        if kind == CELL {
            for (index, word) in words[1..7].iter().enumerate() {
                buffer[0].put(HEADER_BYTES + 8 * index, word.load(Ordering::Relaxed).to_ne_bytes());
            }
            return record(Content::Cells(&buffer[..1]));
        }
        let place = match block {
            NO_BLOCK => Some(&words[HEAD_WORDS - 1..]),
            _ => blocks.and_then(|blocks| block_in(blocks, block)),
        };
        let bytes = place.and_then(|it| SharedBytes::new(it, length.into())).ok_or(Corrupt)?;
        if kind == FRAGMENT {
            let detail = words[1].load(Ordering::Relaxed);
            let kind = if detail >> 32 & 1 == 0 { Kind::Request } else { Kind::Reply };
            let handler = detail as u32;
            let is_last = detail >> 33 & 1 == 1;
            return record(Content::Fragment(Fragment { kind, handler, bytes, is_last }));
        }
        let cells = &mut buffer[..bytes.len() / CELL_BYTES];
        if size_of_val(cells) != bytes.len() {
            return Err(Corrupt);
        }
        bytes.copy_to(bytemuck::cast_slice_mut(cells));
        match kind {
            CELLS => record(Content::Cells(cells)),
            DATAGRAM if !cells.is_empty() => Ok(Decoded::Datagram(cells)),
            _ => Err(Corrupt),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::blocks::{self, Blocks};
    use super::*;

    #[test]
    fn no_word_that_the_peer_writes_moves_us_out_of_bounds() {
        let memory = Vec::from_iter((0..512).map(|_| AtomicU64::new(0)));
        let (ring, mut rng) = (Ring::new(&memory), fastrand::Rng::with_seed(2));
        let blocks = blocks::open(Blocks::new(false).unwrap().0);
        let (mut encoder, mut decoder, blocks) =
            (Encoder::new(), Decoder::default(), blocks.unwrap());
        let (mut buffer, mut outcomes) = (bytemuck::zeroed_vec(crate::io::READ_CELLS), [0; 5]);
        for _ in 0..20_000 {
            for word in memory.iter().step_by(8) {
                let (kind, block) = (rng.u8(..7), if rng.bool() { NO_BLOCK } else { rng.u8(..70) });
                let length = (rng.u16(..1200) >> rng.u8(..11)) * [53, 1][rng.usize(..2)];
                let tag = Tag { kind, block, length, number: 0 }.encode();
                let slots = rng.u64(..256) >> rng.u8(..8);
                word.store(tag << 16 | slots << 8 | rng.u64(..4), Ordering::Relaxed);
            }
            memory[0].store(rng.u64(..) >> rng.u8(..64), Ordering::Relaxed);
            let Ok(Some(entry)) = decoder.next(ring) else { continue };
            outcomes[match decoder.decode(entry, (ring, Some(&blocks)), &mut buffer) {
                Err(Corrupt) => 0,
                Ok(Decoded::Datagram(_)) => 1,
                Ok(Decoded::Record(Record { content: Content::Cells(_), .. })) => 2,
                Ok(Decoded::Record(Record { content: Content::Fragment(it), .. })) => {
                    it.bytes.copy_to(&mut vec![0; it.bytes.len()]);
                    3
                }
            }] += 1;
            outcomes[4] +=
                usize::from(encoder.datagram(ring, &buffer[..rng.usize(1..30)]).is_some());
            let unwritten = encoder.writer.position() + 1;
            assert!(!encoder.writer.is_read(ring, unwritten));
        }
        assert!(outcomes.iter().all(|&count| count > 50), "{outcomes:?}");
    }
}
