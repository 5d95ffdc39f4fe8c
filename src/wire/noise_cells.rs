//! The cells that carry a Noise message, after a join or a welcome.

use super::cell::Cell;
use super::control::{FIRST_AT, NOISE};
use super::framing::Framing;

/// Each has a count in byte 6, and then up to this many bytes of the message.
const BYTES_PER_CELL: usize = 44;
/// The longest message today takes three, and a later one can have a payload.
const MAX_CELLS: usize = 4;

/// The sealed cells for `message`.
pub(crate) fn cells_of_noise(message: &[u8]) -> impl Iterator<Item = Cell> {
    debug_assert!(message.len() <= MAX_CELLS * BYTES_PER_CELL);
    message.chunks(BYTES_PER_CELL).map(|part| {
        let mut cell = Cell::control(NOISE, part.len() as u8);
        cell.0[FIRST_AT..][..part.len()].copy_from_slice(part);
        cell.sealed(Framing::data_header(0))
    })
}

/// The message in `cells`, if they are such cells and no others.
pub(crate) fn noise_in(cells: &[Cell]) -> Option<Vec<u8>> {
    if !(1..=MAX_CELLS).contains(&cells.len()) {
        return None;
    }
    Some(cells.iter().map(part_of_noise).collect::<Option<Vec<_>>>()?.concat())
}

pub(super) fn part_of_noise(cell: &Cell) -> Option<&[u8]> {
    let (NOISE, count) = cell.control_fields()? else { return None };
    cell.0[FIRST_AT..][..BYTES_PER_CELL].get(..count.into())
}
