//! The AAL3/4 CRC-10, which covers the first 374 bits after the header and fills the last 10.

use crc::{CRC_10_ATM, Crc, Table};

use super::{Cell, HEADER_BYTES, TRAILER};

static CRC: Crc<u16, Table<16>> = Crc::<u16, Table<16>>::new(&CRC_10_ATM);

/// x^10 + x^9 + x^5 + x^4 + x + 1.
pub(super) const POLYNOMIAL: u16 = 0x633;

/// The CRC-10 that belongs in the last 10 bits of `body`, the 48 bytes after a header.
///
/// What those 10 bits hold now makes no difference.
pub fn crc10(body: &[u8; 48]) -> u16 {
    remainder(body) ^ u16::from_be_bytes([body[46] & 3, body[47]])
}

/// `body` modulo the polynomial: zero for a valid cell.
fn remainder(body: &[u8]) -> u16 {
    // A CRC is the remainder of its input times x^10, so take that factor out again.
    UNSHIFT[usize::from(CRC.checksum(body)) & 0x3FF]
}

/// Each 10-bit value divided by x^10, modulo the polynomial.
static UNSHIFT: [u16; 1024] = {
    let mut table = [0; 1024];
    let mut index = 0;
    while index < table.len() {
        let mut value = index as u16;
        let mut bit = 0;
        while bit < 10 {
            value = (value ^ ((value & 1) * POLYNOMIAL)) >> 1;
            bit += 1;
        }
        table[index] = value;
        index += 1;
    }
    table
};

/// How many cells are taken at once: enough for a datagram.
const BATCH: usize = 32;

/// The remainders of up to `N` cells, followed by zeros.
#[inline(always)]
fn remainders<const N: usize>(cells: &[Cell]) -> [u16; N] {
    let mut remainders = [0; N];
    #[cfg(target_arch = "x86_64")]
    if super::clmul::remainders(cells, &mut remainders) {
        return remainders;
    }
    portable_remainders(cells, &mut remainders);
    remainders
}

#[inline(never)]
fn portable_remainders(cells: &[Cell], remainders: &mut [u16]) {
    for (slot, cell) in remainders.iter_mut().zip(cells) {
        *slot = remainder(&cell.0[HEADER_BYTES..]);
    }
}

/// Makes each cell's CRC-10 right.
#[inline(always)]
pub(crate) fn fill_crcs(cells: &mut [Cell]) {
    if cells.len() == 2 {
        fill::<2>(cells)
    } else {
        cells.chunks_mut(BATCH).for_each(fill::<BATCH>)
    }
}

#[inline]
fn fill<const N: usize>(cells: &mut [Cell]) {
    let remainders = remainders::<N>(cells);
    for (cell, remainder) in cells.iter_mut().zip(remainders) {
        cell.put(TRAILER, (u16::from_be_bytes(cell.field(TRAILER)) ^ remainder).to_be_bytes());
    }
}

#[inline(always)]
pub(crate) fn have_valid_crcs(cells: &[Cell]) -> bool {
    let is_valid = |batch| {
        remainders::<BATCH>(batch).into_iter().fold(0, |any, remainder| any | remainder) == 0
    };
    if cells.len() == 2 { remainders(cells) == [0; 2] } else { cells.chunks(BATCH).all(is_valid) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fast_path_agrees_with_the_crc_crate_for_any_number_of_cells() {
        let mut rng = fastrand::Rng::with_seed(10);
        let plain = Crc::<u16>::new(&CRC_10_ATM);
        for count in (1..100).cycle().take(2000) {
            let mut cells = vec![Cell([0; 53]); count];
            rng.fill(bytemuck::cast_slice_mut(&mut cells));
            for (cell, fast) in cells.iter().zip(remainders::<BATCH>(&cells[..count.min(BATCH)])) {
                assert_eq!(fast, remainder(&cell.0[HEADER_BYTES..]));
            }
            fill_crcs(&mut cells);
            assert!(cells.iter().all(|cell| plain.checksum(&cell.0[HEADER_BYTES..]) == 0));
            assert!(have_valid_crcs(&cells));
            cells[rng.usize(..count)].0[rng.usize(HEADER_BYTES..53)] ^= 1 << rng.u8(..8);
            assert!(!have_valid_crcs(&cells));
        }
    }
}
