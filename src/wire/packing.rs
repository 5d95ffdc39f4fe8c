//! Which bits of a datagram are encrypted, and laying them end to end for one pass of the cipher.
//!
//! Between its header and its CRC-10 a cell has 46 bytes and 6 bits, and a cipher takes whole bytes.
//! So 6 bits stay readable, as associated data. They are the low ones of the sequence number, which
//! tell least: those change places with the length indicator.

use super::cell::{Cell, HEADER_BYTES};
use super::control::TAG_AT;
use super::format::{ETHERNET_CELLS, MAX_CARRIED_CELLS};

const HIDDEN_BYTES: usize = 46;
/// The byte that ends with the low bits of the sequence number.
const SEQUENCE_AT: usize = HEADER_BYTES + 1;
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

/// Brings up to [`MAX_CARRIED_CELLS`] that follow `link_cell` into the form `to`, from the other.
///
/// `cipher` is given their hidden bytes to change in place, and the associated data. If it returns
/// `None`, the cells stay as they were. Otherwise they are left with no CRC-10.
#[inline(always)]
pub(crate) fn convert<T>(
    link_cell: &Cell,
    cells: &mut [Cell],
    to: Form,
    cipher: impl FnOnce(&mut [u8], &[u8]) -> Option<T>,
) -> Option<T> {
    // A buffer beside the cells is several times as quick as moving them within their own memory,
    // but only if clearing it costs no more than they do.
    match cells.len() {
        ..=1 => convert_in(&mut [[0; _]; 1], link_cell, cells, to, cipher),
        2..=ETHERNET_CELLS => {
            convert_in(&mut [[0; _]; ETHERNET_CELLS], link_cell, cells, to, cipher)
        }
        _ => convert_in(&mut [[0; _]; MAX_CARRIED_CELLS], link_cell, cells, to, cipher),
    }
}

#[inline(always)]
fn convert_in<T>(
    hidden: &mut [[u8; HIDDEN_BYTES]],
    link_cell: &Cell,
    cells: &mut [Cell],
    to: Form,
    cipher: impl FnOnce(&mut [u8], &[u8]) -> Option<T>,
) -> Option<T> {
    // The link cell's fields, and then a byte with the readable bits of each cell.
    let readable = &mut [0; LINK_BYTES + MAX_CARRIED_CELLS][..LINK_BYTES + cells.len()];
    readable[..LINK_BYTES - 1].copy_from_slice(&link_cell.0[HEADER_BYTES..TAG_AT]);
    readable[LINK_BYTES - 1] = link_cell.length_indicator();
    let hidden = &mut hidden[..cells.len()];
    for ((cell, body), bits) in cells.iter().zip(&mut *hidden).zip(&mut readable[LINK_BYTES..]) {
        body.copy_from_slice(&cell.0[HEADER_BYTES..LENGTH_AT]);
        *bits = cell.length_indicator();
        if to == Form::Encrypted {
            (body[1], *bits) = exchanged(cell.0[SEQUENCE_AT], *bits);
        }
    }
    let outcome = cipher(hidden.as_flattened_mut(), readable)?;
    for ((cell, body), &(mut bits)) in cells.iter_mut().zip(&*hidden).zip(&readable[LINK_BYTES..]) {
        cell.0[HEADER_BYTES..LENGTH_AT].copy_from_slice(body);
        if to == Form::Plain {
            (cell.0[SEQUENCE_AT], bits) = exchanged(body[1], bits);
        }
        cell.put(LENGTH_AT, [bits << 2, 0]);
    }
    Some(outcome)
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
            cells.iter_mut().for_each(Cell::clear_crc);
            let sent = cells.clone();
            let mut parts = Vec::new();
            for to in [Form::Encrypted, Form::Plain] {
                convert(&link_cell, &mut cells, to, |hidden, readable| {
                    hidden.iter_mut().for_each(|byte| *byte ^= 0xA5);
                    parts.push(readable.to_vec());
                    Some(())
                });
            }
            assert!(cells == sent && parts[0] == parts[1]);
            let low_bits = sent.iter().map(|cell| cell.sequence() as u8 & 0x3F);
            assert!(low_bits.eq(parts[0][LINK_BYTES..].iter().copied()));
        }
    }
}
