//! Which bits of a datagram are encrypted, and laying them end to end for one pass of the cipher.
//!
//! Between its header and its CRC-10 a cell has 46 bytes and 6 bits, and a cipher takes whole bytes.
//! So 6 bits stay readable, as associated data. They are the low ones of the sequence number, which
//! tell least: those change places with the length indicator.

use super::cell::{CELL_BYTES, Cell, HEADER_BYTES, HeaderBytes};
use super::control::TAG_AT;
use super::format::MAX_CARRIED_CELLS;

const HIDDEN_BYTES: usize = 46;
/// The byte whose top 6 bits are the length indicator.
const LENGTH_AT: usize = HEADER_BYTES + HIDDEN_BYTES;
/// The link cell's bytes from its header to its tag, and one for its length indicator.
const LINK_BYTES: usize = TAG_AT - HEADER_BYTES + 1;

/// What a cell's bits are laid out for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    Plain,
    Encrypted,
}

/// The cells after a link cell, while their hidden bytes lie end to end in their own memory.
pub(crate) struct Packed<'a> {
    bytes: &'a mut [u8],
    /// The link cell's fields, and then a byte with the readable bits of each cell.
    readable: [u8; LINK_BYTES + MAX_CARRIED_CELLS],
}

impl<'a> Packed<'a> {
    /// Packs up to [`MAX_CARRIED_CELLS`] that are in `form`.
    #[inline(always)]
    pub fn new(link_cell: &Cell, cells: &'a mut [Cell], form: Form) -> Self {
        let mut readable = [0; _];
        readable[..LINK_BYTES - 1].copy_from_slice(&link_cell.0[HEADER_BYTES..TAG_AT]);
        readable[LINK_BYTES - 1] = link_cell.length_indicator();
        let (count, bytes) = (cells.len(), bytemuck::cast_slice_mut::<_, u8>(cells));
        for (index, bits) in readable[LINK_BYTES..][..count].iter_mut().enumerate() {
            // Two bytes too many are moved, which is quicker. The next cell's overwrite them.
            let mut body: [u8; 48] = read(bytes, index * CELL_BYTES + HEADER_BYTES);
            *bits = body[HIDDEN_BYTES] >> 2;
            bytes[index * HIDDEN_BYTES..][..48].copy_from_slice(&body);
            if form == Form::Plain {
                exchange(&mut body[1], bits);
                bytes[index * HIDDEN_BYTES + 1] = body[1];
            }
        }
        Self { bytes, readable }
    }

    /// The bytes to encrypt or decrypt in place, and the associated data.
    #[inline(always)]
    pub fn parts(&mut self) -> (&mut [u8], &[u8]) {
        let count = self.bytes.len() / CELL_BYTES;
        (&mut self.bytes[..count * HIDDEN_BYTES], &self.readable[..LINK_BYTES + count])
    }

    /// Makes cells in `form` of them again. They have `header`, and no CRC-10 yet.
    #[inline(always)]
    pub fn unpack(self, header: HeaderBytes, form: Form) {
        let Self { bytes, readable } = self;
        let count = bytes.len() / CELL_BYTES;
        for (index, mut bits) in readable[LINK_BYTES..][..count].iter().copied().enumerate().rev() {
            let mut body: [u8; 48] = read(bytes, index * HIDDEN_BYTES);
            let cell = &mut bytes[index * CELL_BYTES..][..CELL_BYTES];
            cell[..HEADER_BYTES].copy_from_slice(&header);
            cell[HEADER_BYTES..].copy_from_slice(&body);
            if form == Form::Plain {
                exchange(&mut body[1], &mut bits);
                cell[HEADER_BYTES + 1] = body[1];
            }
            cell[LENGTH_AT..].copy_from_slice(&[bits << 2, 0]);
        }
    }
}

#[inline(always)]
fn read<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytemuck::pod_read_unaligned(&bytes[at..at + N])
}

/// Has the low 6 bits of `byte` change places with `bits`.
#[inline(always)]
fn exchange(byte: &mut u8, bits: &mut u8) {
    (*byte, *bits) = (*byte & 0xC0 | *bits, *byte & 0x3F);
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
            let sent = cells.clone();
            let mut parts = Vec::new();
            for [from, to] in [[Form::Plain, Form::Encrypted], [Form::Encrypted, Form::Plain]] {
                let mut packed = Packed::new(&link_cell, &mut cells, from);
                let (hidden, readable) = packed.parts();
                hidden.iter_mut().for_each(|byte| *byte ^= 0xA5);
                parts.push(readable.to_vec());
                packed.unpack([1; 5], to);
            }
            assert!(cells == sent && parts[0] == parts[1]);
            let low_bits = sent.iter().map(|cell| cell.sequence() as u8 & 0x3F);
            assert!(low_bits.eq(parts[0][LINK_BYTES..].iter().copied()));
        }
    }
}
