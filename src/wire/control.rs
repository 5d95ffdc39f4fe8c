//! The layout that control cells have in common.

use super::cell::Cell;

// The type of a control cell, in the low three bits of its code.
pub(super) const LINK: u8 = 0;
pub(super) const HELLO: u8 = 1;
pub(super) const CHALLENGE: u8 = 2;
pub(super) const JOIN: u8 = 3;
pub(super) const WELCOME: u8 = 4;
pub(super) const REFUSAL: u8 = 5;
pub(super) const RESET: u8 = 6;

// The whole codes of type 7, whose cells follow a link cell. A bare link has only the first.
pub(super) const BARE_STATUS: u8 = 7;
pub(super) const STATUS: u8 = 1 << 3 | 7;
pub(super) const MORE_RANGES: u8 = 2 << 3 | 7;
pub(super) const PATH_CHALLENGE: u8 = 3 << 3 | 7;
pub(super) const PATH_RESPONSE: u8 = 4 << 3 | 7;
pub(super) const PADDING: u8 = 5 << 3 | 7;
pub(super) const SIZE_ACK: u8 = 6 << 3 | 7;
/// This one follows a join or a welcome.
pub(super) const NOISE: u8 = 7 << 3 | 7;

// Where the four fields of a link or set-up cell start.
pub(super) const FIRST_AT: usize = 7;
pub(super) const SECOND_AT: usize = 15;
pub(super) const THIRD_AT: usize = 23;
pub(super) const TAG_AT: usize = 35;

/// The last field of a link or set-up cell, which shows who sent it.
pub(crate) type Tag = [u8; 16];

#[inline]
pub(super) fn word(cell: &Cell, at: usize) -> u64 {
    u64::from_be_bytes(cell.field(at))
}

#[inline]
pub(crate) fn tag(cell: &Cell) -> Tag {
    cell.field(TAG_AT)
}

#[inline]
pub(crate) fn set_tag(cell: &mut Cell, tag: Tag) {
    cell.put(TAG_AT, tag);
}
