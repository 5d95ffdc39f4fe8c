//! Which bits of a datagram are encrypted, and laying them end to end for one pass of the cipher.
//!
//! Between its header and its CRC-10 a cell has 46 bytes and 6 bits, and a cipher takes whole bytes.
//! So 6 bits stay readable, as associated data. They are the low ones of the sequence number, which
//! tell least: those change places with the length indicator.

use std::cell::RefCell;

use super::cell::{Body, Cell, HEADER_BYTES, Kind, PAYLOAD_BYTES, SEQUENCE_MASK, open_bodies};
use super::control::TAG_AT;
use super::format::MAX_CARRIED_CELLS;

/// The link cell's bytes from its header to its tag, and one for its length indicator.
const LINK_BYTES: usize = TAG_AT - HEADER_BYTES + 1;

/// Cells as a cipher takes them.
pub(crate) struct Packed<'a> {
    pub hidden: &'a mut [Body],
    /// A byte with the readable bits of each.
    pub bits: &'a mut [u8],
}

impl Packed<'_> {
    /// Fills it with `cells`, which are numbered from `sequence` on. The numbers are ORed in.
    #[inline(always)]
    pub fn fill(&mut self, cells: &[Cell], sequence: u16) {
        self.fill_with(cells, sequence, |cell, body| {
            *body = cell.body();
            (cell.flow(), cell.length_indicator())
        });
    }

    /// As [`Self::fill`], with cells of a long message that goes on after each of these `payloads`.
    #[inline(always)]
    pub fn fill_continued(
        &mut self,
        payloads: &[[u8; PAYLOAD_BYTES]],
        (kind, handler): (Kind, u32),
        sequence: u16,
    ) {
        let blank = Cell::full(kind, handler, &[0; PAYLOAD_BYTES], false);
        self.fill_with(payloads, sequence, |payload, body| {
            body[2..6].copy_from_slice(&handler.to_be_bytes());
            body[6..].copy_from_slice(payload);
            (blank.flow(), blank.length_indicator())
        });
    }

    /// `write` makes a body but for its flow control, and returns that and the length indicator.
    #[inline(always)]
    fn fill_with<T>(
        &mut self,
        items: &[T],
        mut sequence: u16,
        write: impl Fn(&T, &mut Body) -> (u16, u8),
    ) {
        debug_assert!(items.len() == self.hidden.len() && items.len() == self.bits.len());
        for ((item, body), bits) in items.iter().zip(&mut *self.hidden).zip(&mut *self.bits) {
            let (flow, length_indicator) = write(item, body);
            let flow = flow | sequence & SEQUENCE_MASK;
            body[..2].copy_from_slice(&(flow & !0x3F | u16::from(length_indicator)).to_be_bytes());
            *bits = flow as u8 & 0x3F;
            sequence = sequence.wrapping_add(1);
        }
    }
}

/// A datagram's associated data: its link cell's fields, and then the readable bits of each cell.
pub(crate) struct Readable([u8; LINK_BYTES + MAX_CARRIED_CELLS]);

impl Readable {
    #[inline(always)]
    pub fn new(link_cell: &Cell) -> Self {
        let mut bytes = [0; _];
        bytes[..LINK_BYTES - 1].copy_from_slice(&link_cell.0[HEADER_BYTES..TAG_AT]);
        bytes[LINK_BYTES - 1] = link_cell.length_indicator();
        Self(bytes)
    }

    /// The place for the bits of so many `cells`.
    #[inline(always)]
    pub fn bits(&mut self, cells: usize) -> &mut [u8] {
        &mut self.0[LINK_BYTES..][..cells]
    }

    #[inline(always)]
    pub fn bytes(&self, cells: usize) -> &[u8] {
        &self.0[..LINK_BYTES + cells]
    }
}

#[repr(align(64))]
struct Bodies([Body; MAX_CARRIED_CELLS]);

thread_local! {
    /// Packing cells within their own memory would take twice as long as the cipher, and a buffer on
    /// the stack would have to be cleared for each datagram.
    static HIDDEN: RefCell<Bodies> = const { RefCell::new(Bodies([[0; _]; _])) };
}

/// Has `cipher` decrypt the hidden bytes of up to [`MAX_CARRIED_CELLS`] that follow `link_cell`, given
/// the associated data, and puts them back without CRC-10s. If one of those is wrong, or `cipher` returns
/// false, so does this, and the cells stay as they are.
#[inline(always)]
pub(crate) fn decrypt_cells(
    link_cell: &Cell,
    cells: &mut [Cell],
    cipher: impl FnOnce(&mut [u8], &[u8]) -> bool,
) -> bool {
    HIDDEN.with_borrow_mut(|Bodies(hidden)| {
        let hidden = &mut hidden[..cells.len()];
        let mut readable = Readable::new(link_cell);
        if !open_bodies(cells, hidden, readable.bits(cells.len()))
            || !cipher(hidden.as_flattened_mut(), readable.bytes(cells.len()))
        {
            return false;
        }
        let all_bits = readable.bits(cells.len());
        for ((cell, body), &mut bits) in cells.iter_mut().zip(&*hidden).zip(all_bits) {
            let (byte, length_indicator) = exchanged(body[1], bits);
            cell.set_body(body, length_indicator);
            cell.0[HEADER_BYTES + 1] = byte;
        }
        true
    })
}

/// Has the low 6 bits of `byte` change places with `bits`.
#[inline(always)]
fn exchanged(byte: u8, bits: u8) -> (u8, u8) {
    (byte & 0xC0 | bits, byte & 0x3F)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bit_but_the_checksums_is_hidden_or_readable_and_comes_back() {
        let (mut rng, link_cell) = (fastrand::Rng::with_seed(1), Cell([7; 53]));
        for count in 0..=MAX_CARRIED_CELLS {
            let mut cells = vec![Cell([0; 53]); count];
            rng.fill(bytemuck::cast_slice_mut(&mut cells));
            cells.iter_mut().for_each(|cell| (cell.put(0, [1; 5]), cell.clear_crc()).1);
            let (first, mut sent) = (rng.u16(..), cells.clone());
            for (index, (cell, numbered)) in (0..).zip(cells.iter_mut().zip(&mut sent)) {
                cell.set_flow(cell.kind(), 0);
                numbered.set_flow(cell.kind(), first.wrapping_add(index));
            }
            let flip = |hidden: &mut [u8]| hidden.iter_mut().for_each(|byte| *byte ^= 0xA5);
            let (mut hidden, mut bits) = (vec![[0; _]; count], vec![0; count]);
            Packed { hidden: &mut hidden, bits: &mut bits }.fill(&cells, first);
            flip(hidden.as_flattened_mut());
            crate::wire::cell::seal_bodies(&mut cells, &hidden, &bits, [1; 5]);
            assert!(decrypt_cells(&link_cell, &mut cells, |hidden, readable| {
                flip(hidden);
                readable[LINK_BYTES..] == bits
            }));
            assert!(cells == sent);
            let low_bits = sent.iter().map(|cell| cell.sequence() as u8 & 0x3F);
            assert!(low_bits.eq(bits));
        }
    }
}
