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

/// Makes each cell's CRC-10 right.
#[inline(always)]
pub(crate) fn fill_crcs(cells: &mut [Cell]) {
    #[cfg(target_arch = "x86_64")]
    if let Some(width) = super::clmul::Width::best_for(cells.len()) {
        return width.fill(cells);
    }
    fill_by_table(cells);
}

#[inline(always)]
pub(crate) fn have_valid_crcs(cells: &[Cell]) -> bool {
    #[cfg(target_arch = "x86_64")]
    if let Some(width) = super::clmul::Width::best_for(cells.len()) {
        return width.check(cells);
    }
    check_by_table(cells)
}

#[inline(never)]
fn fill_by_table(cells: &mut [Cell]) {
    for cell in cells {
        let trailer = u16::from_be_bytes(cell.field(TRAILER)) ^ remainder(&cell.0[HEADER_BYTES..]);
        cell.put(TRAILER, trailer.to_be_bytes());
    }
}

#[inline(never)]
fn check_by_table(cells: &[Cell]) -> bool {
    cells.iter().all(|cell| remainder(&cell.0[HEADER_BYTES..]) == 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn agrees_with_the_crc_crate(
        least: usize,
        fill: impl Fn(&mut [Cell]),
        check: impl Fn(&[Cell]) -> bool,
    ) {
        let mut rng = fastrand::Rng::with_seed(10);
        let plain = Crc::<u16>::new(&CRC_10_ATM);
        for count in (least..40).cycle().take(2000) {
            let mut cells = vec![Cell([0; 53]); count];
            rng.fill(bytemuck::cast_slice_mut(&mut cells));
            let mut before = cells.clone();
            fill(&mut cells);
            assert!(cells.iter().all(|cell| plain.checksum(&cell.0[HEADER_BYTES..]) == 0));
            assert!(check(&cells));
            let mut after = cells.clone();
            before.iter_mut().chain(&mut after).for_each(Cell::clear_crc);
            assert!(before == after, "only the CRC-10 changes");
            cells[rng.usize(..count)].0[rng.usize(HEADER_BYTES..53)] ^= 1 << rng.u8(..8);
            assert!(!check(&cells));
        }
    }

    #[test]
    fn every_path_agrees_with_the_crc_crate_for_any_number_of_cells() {
        agrees_with_the_crc_crate(1, fill_by_table, check_by_table);
        agrees_with_the_crc_crate(1, fill_crcs, have_valid_crcs);
        #[cfg(target_arch = "x86_64")]
        for least in [1, 2, 4] {
            if let Some(width) = crate::cell::clmul::Width::best_for(least) {
                agrees_with_the_crc_crate(least, |c| width.fill(c), |c| width.check(c));
            }
        }
    }
}
