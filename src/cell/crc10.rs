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

/// Calls `found` with the index and remainder of each cell.
#[inline]
fn for_each_remainder(cells: &[Cell], mut found: impl FnMut(usize, u16)) {
    for (index, cell) in cells.iter().enumerate() {
        found(index, remainder(&cell.0[HEADER_BYTES..]));
    }
}

/// Makes each cell's CRC-10 right.
pub(crate) fn fill_crcs(cells: &mut [Cell]) {
    for cell in cells {
        let crc = u16::from_be_bytes(cell.field(TRAILER)) ^ remainder(&cell.0[HEADER_BYTES..]);
        cell.put(TRAILER, crc.to_be_bytes());
    }
}

pub(crate) fn count_bad_crcs(cells: &[Cell]) -> usize {
    let mut bad = 0;
    for_each_remainder(cells, |_, remainder| bad += usize::from(remainder != 0));
    bad
}
