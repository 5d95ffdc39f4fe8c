//! Which bits of a datagram are encrypted, and laying them end to end for one pass of the cipher.
//!
//! Between its header and its CRC-10 a cell has 46 bytes and 6 bits, and a cipher takes whole bytes.
//! So 6 bits stay readable, as associated data. They are the low ones of the sequence number, which
//! tell least: those change places with the length indicator.

use std::cell::RefCell;

use super::cell::{Body, Cell, HEADER_BYTES, HeaderBytes, seal_bodies};
use super::control::TAG_AT;
use super::format::MAX_CARRIED_CELLS;

/// The link cell's bytes from its header to its tag, and one for its length indicator.
const LINK_BYTES: usize = TAG_AT - HEADER_BYTES + 1;

/// A datagram as a cipher takes it.
#[repr(C, align(64))]
struct Packed {
    hidden: [Body; MAX_CARRIED_CELLS],
    /// The link cell's fields, and then a byte with the readable bits of each cell.
    readable: [u8; LINK_BYTES + MAX_CARRIED_CELLS],
}

thread_local! {
    /// Packing cells within their own memory would take twice as long as the cipher, and a buffer on
    /// the stack would have to be cleared for each datagram.
    static PACKED: RefCell<Packed> =
        const { RefCell::new(Packed { hidden: [[0; _]; _], readable: [0; _] }) };
}

/// Gives `work` the hidden and the readable parts of up to [`MAX_CARRIED_CELLS`] that follow
/// `link_cell`.
#[inline(always)]
fn with_packed<T>(
    link_cell: &Cell,
    cells: &mut [Cell],
    is_plain: bool,
    work: impl FnOnce(&mut [Cell], &mut [Body], &[u8]) -> T,
) -> T {
    PACKED.with_borrow_mut(|packed| {
        let hidden = &mut packed.hidden[..cells.len()];
        let readable = &mut packed.readable[..LINK_BYTES + cells.len()];
        readable[..LINK_BYTES - 1].copy_from_slice(&link_cell.0[HEADER_BYTES..TAG_AT]);
        readable[LINK_BYTES - 1] = link_cell.length_indicator();
        for ((cell, body), bits) in cells.iter().zip(&mut *hidden).zip(&mut readable[LINK_BYTES..])
        {
            (*body, *bits) = (cell.body(), cell.length_indicator());
            if is_plain {
                (body[1], *bits) = exchanged(cell.0[HEADER_BYTES + 1], *bits);
            }
        }
        work(cells, hidden, readable)
    })
}

/// Has `cipher` change the hidden bytes of `cells` in place, given the associated data, and seals
/// them with `header`.
#[inline(always)]
pub(crate) fn encrypt_cells<T>(
    link_cell: &Cell,
    cells: &mut [Cell],
    header: HeaderBytes,
    cipher: impl FnOnce(&mut [u8], &[u8]) -> T,
) -> T {
    with_packed(link_cell, cells, true, |cells, hidden, readable| {
        let tag = cipher(hidden.as_flattened_mut(), readable);
        seal_bodies(cells, hidden, &readable[LINK_BYTES..], header);
        tag
    })
}

/// Undoes [`encrypt_cells`], but for the CRC-10s. If `cipher` returns false, so does this, and the
/// cells stay as they are.
#[inline(always)]
pub(crate) fn decrypt_cells(
    link_cell: &Cell,
    cells: &mut [Cell],
    cipher: impl FnOnce(&mut [u8], &[u8]) -> bool,
) -> bool {
    with_packed(link_cell, cells, false, |cells, hidden, readable| {
        if !cipher(hidden.as_flattened_mut(), readable) {
            return false;
        }
        for ((cell, body), &bits) in cells.iter_mut().zip(&*hidden).zip(&readable[LINK_BYTES..]) {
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
            let sent = cells.clone();
            let mut parts = Vec::new();
            let mut cipher = |hidden: &mut [u8], readable: &[u8]| {
                hidden.iter_mut().for_each(|byte| *byte ^= 0xA5);
                parts.push(readable.to_vec());
                true
            };
            encrypt_cells(&link_cell, &mut cells, [1; 5], &mut cipher);
            assert!(decrypt_cells(&link_cell, &mut cells, &mut cipher));
            assert!(cells == sent && parts[0] == parts[1]);
            let low_bits = sent.iter().map(|cell| cell.sequence() as u8 & 0x3F);
            assert!(low_bits.eq(parts[0][LINK_BYTES..].iter().copied()));
        }
    }
}
