//! The AAL3/4 CRC-10, which covers the first 374 bits after the header and fills the last 10.

use crc::{CRC_10_ATM, Crc, Table};

use super::{
    Body, Cell, FLOW, HEADER_BYTES, HeaderBytes, Kind, PAYLOAD_BYTES, SEQUENCE_MASK, TRAILER,
};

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

/// Copies cells as they go on the wire, in one pass: with `header`, numbered from `sequence` on,
/// and with their CRC-10s. The numbers are ORed in, so a lone cell can keep its own with 0.
#[inline(always)]
pub(crate) fn copy_sealed(to: &mut [Cell], from: &[Cell], header: HeaderBytes, sequence: u16) {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    if let Some(width) = super::clmul::Width::best_for(from.len()) {
        return width.copy_sealed(to, from, header, sequence);
    }
    copy_by_table(to, from, header, sequence);
}

/// As [`copy_sealed`], without the headers and the CRC-10s.
#[inline(always)]
fn copy_numbered(to: &mut [Cell], from: &[Cell], sequence: u16) {
    to.copy_from_slice(from);
    for (index, (cell, source)) in to.iter_mut().zip(from).enumerate() {
        let flow = source.flow() | sequence.wrapping_add(index as u16) & SEQUENCE_MASK;
        cell.put(FLOW, flow.to_be_bytes());
    }
}

/// As [`copy_sealed`], for cells of a long message that are made from their `payloads` in the same
/// pass. The message goes on after each.
#[inline(always)]
pub(crate) fn seal_continued(
    to: &mut [Cell],
    payloads: &[[u8; PAYLOAD_BYTES]],
    (kind, handler): (Kind, u32),
    header: HeaderBytes,
    sequence: u16,
) {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    if let Some(width) = super::clmul::Width::best_for(payloads.len()) {
        let blank = Cell::full(kind, handler, &[0; PAYLOAD_BYTES], false);
        return width.seal_continued(to, payloads, &blank, header, sequence);
    }
    for (index, (cell, payload)) in to.iter_mut().zip(payloads).enumerate() {
        let unsealed = Cell::full(kind, handler, payload, false);
        cell.seal_from(&unsealed, header, sequence.wrapping_add(index as u16));
    }
}

/// As [`copy_sealed`], for two cells with headers of their own. Only the `second` is numbered.
#[inline(always)]
pub(crate) fn seal_pair(
    to: &mut [Cell; 2],
    from: [&Cell; 2],
    headers: [HeaderBytes; 2],
    second: u16,
) {
    #[cfg(target_arch = "x86_64")]
    if super::clmul::seal_pair(to, from, headers, second) {
        return;
    }
    to[0].seal_from(from[0], headers[0], 0);
    to[1].seal_from(from[1], headers[1], second);
}

/// As [`copy_sealed`], for cells that are made from `bodies` and the 6 bits of each of `lengths`.
#[inline(always)]
pub(crate) fn seal_bodies(to: &mut [Cell], bodies: &[Body], lengths: &[u8], header: HeaderBytes) {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    if let Some(width) = super::clmul::Width::best_for(bodies.len()) {
        return width.seal_bodies(to, bodies, lengths, header);
    }
    seal_bodies_by_table(to, bodies, lengths, header);
}

/// Undoes [`seal_bodies`], and returns whether every CRC-10 is right.
#[inline(always)]
pub(crate) fn open_bodies(cells: &[Cell], bodies: &mut [Body], lengths: &mut [u8]) -> bool {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    if let Some(width) = super::clmul::Width::best_for(cells.len()) {
        return width.open_bodies(cells, bodies, lengths);
    }
    open_bodies_by_table(cells, bodies, lengths)
}

#[inline(never)]
fn open_bodies_by_table(cells: &[Cell], bodies: &mut [Body], lengths: &mut [u8]) -> bool {
    for ((cell, body), length) in cells.iter().zip(bodies).zip(lengths) {
        *body = cell.body();
        *length = cell.length_indicator();
    }
    check_by_table(cells)
}

#[inline(always)]
pub(crate) fn have_valid_crcs(cells: &[Cell]) -> bool {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    if let Some(width) = super::clmul::Width::best_for(cells.len()) {
        return width.check(cells);
    }
    check_by_table(cells)
}

#[inline(never)]
fn copy_by_table(to: &mut [Cell], from: &[Cell], header: HeaderBytes, sequence: u16) {
    copy_numbered(to, from, sequence);
    for cell in to {
        cell.put(0, header);
        let trailer = u16::from_be_bytes(cell.field(TRAILER)) ^ remainder(&cell.0[HEADER_BYTES..]);
        cell.put(TRAILER, trailer.to_be_bytes());
    }
}

#[inline(never)]
fn seal_bodies_by_table(to: &mut [Cell], bodies: &[Body], lengths: &[u8], header: HeaderBytes) {
    for ((cell, body), &length) in to.iter_mut().zip(bodies).zip(lengths) {
        let mut unsealed = *cell;
        unsealed.set_body(body, length);
        copy_by_table(std::slice::from_mut(cell), &[unsealed], header, 0);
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
        copy: impl Fn(&mut [Cell], &[Cell], HeaderBytes, u16),
        check: impl Fn(&[Cell]) -> bool,
    ) {
        let mut rng = fastrand::Rng::with_seed(10);
        let plain = Crc::<u16>::new(&CRC_10_ATM);
        for count in (least..40).cycle().take(2000) {
            let [mut from, mut cells] = [(); 2].map(|()| vec![Cell([0; 53]); count]);
            rng.fill(bytemuck::cast_slice_mut(&mut from));
            from.iter_mut().for_each(|cell| cell.set_flow(cell.kind(), 0));
            let sequence = (rng.u16(..4) << 14).wrapping_sub(rng.u16(..100));
            copy(&mut cells, &from, [1, 2, 3, 4, 5], sequence);
            assert!(check(&cells));
            for (index, (mut cell, mut expected)) in cells.iter().copied().zip(from).enumerate() {
                assert_eq!(plain.checksum(&cell.0[HEADER_BYTES..]), 0);
                expected.put(0, [1, 2, 3, 4, 5]);
                expected.set_flow(expected.kind(), sequence.wrapping_add(index as u16));
                [&mut cell, &mut expected].into_iter().for_each(Cell::clear_crc);
                assert_eq!(cell.0, expected.0);
            }
            cells[rng.usize(..count)].0[rng.usize(HEADER_BYTES..53)] ^= 1 << rng.u8(..8);
            assert!(!check(&cells));
        }
    }

    #[test]
    fn cells_that_are_sealed_from_their_payloads_are_those_that_would_be_copied() {
        let mut rng = fastrand::Rng::with_seed(11);
        for count in (0..40).cycle().take(2000) {
            let mut payloads = vec![[0; PAYLOAD_BYTES]; count];
            rng.fill(payloads.as_flattened_mut());
            let (kind, handler) = ([Kind::Request, Kind::Reply][rng.usize(..2)], rng.u32(..));
            let sequence = (rng.u16(..4) << 14).wrapping_sub(rng.u16(..50));
            let [mut sealed, mut copied] = [(); 2].map(|()| vec![Cell([0xFF; 53]); count]);
            seal_continued(&mut sealed, &payloads, (kind, handler), [1, 2, 3, 4, 5], sequence);
            let cells = payloads.iter().map(|payload| Cell::full(kind, handler, payload, false));
            copy_by_table(&mut copied, &Vec::from_iter(cells), [1, 2, 3, 4, 5], sequence);
            assert!(sealed == copied);
        }
    }

    #[test]
    fn cells_that_are_made_from_bodies_are_those_of_the_table() {
        let mut rng = fastrand::Rng::with_seed(12);
        for count in 0..40 {
            let bodies = vec![[0; _]; count].into_iter().map(|it: Body| it.map(|_| rng.u8(..)));
            let bodies = Vec::from_iter(bodies);
            let lengths = Vec::from_iter((0..count).map(|_| rng.u8(..64)));
            let [mut cells, mut expected] = [0, 1].map(|byte| vec![Cell([byte; 53]); count]);
            seal_bodies(&mut cells, &bodies, &lengths, [7; 5]);
            seal_bodies_by_table(&mut expected, &bodies, &lengths, [7; 5]);
            assert!(cells == expected && check_by_table(&cells));
            for open in [open_bodies, open_bodies_by_table] {
                let (mut opened, mut their_lengths) = (vec![[0; _]; count], vec![0; count]);
                assert!(open(&cells, &mut opened, &mut their_lengths));
                assert!(opened == bodies && their_lengths == lengths);
                for damaged in 0..count {
                    let mut cells = cells.clone();
                    cells[damaged].0[rng.usize(HEADER_BYTES..53)] ^= 1 << rng.u8(..8);
                    assert!(!open(&cells, &mut opened, &mut their_lengths));
                }
            }
        }
    }

    /// Were the kernel not chosen, the other tests would pass on the table alone.
    #[test]
    #[cfg(target_arch = "aarch64")]
    fn a_cpu_with_pmull_gets_the_vector_kernel() {
        let is_chosen = crate::wire::cell::clmul::Width::best_for(1).is_some();
        assert_eq!(is_chosen, std::arch::is_aarch64_feature_detected!("pmull"));
    }

    #[test]
    fn every_path_agrees_with_the_crc_crate_for_any_number_of_cells() {
        agrees_with_the_crc_crate(1, copy_by_table, check_by_table);
        agrees_with_the_crc_crate(1, copy_sealed, have_valid_crcs);
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        for least in [1, 2, 4] {
            if let Some(width) = crate::wire::cell::clmul::Width::best_for(least) {
                let copy = |to: &mut _, from: &_, header, first| {
                    width.copy_sealed(to, from, header, first)
                };
                agrees_with_the_crc_crate(least, copy, |cells| width.check(cells));
            }
        }
    }
}
