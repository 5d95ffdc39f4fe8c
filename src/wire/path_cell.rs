//! The cells with which a framed link tests a path. Each has a datagram to itself, on the first channel.

use super::cell::Cell;
use super::control::{FIRST_AT, PADDING, PATH_CHALLENGE, PATH_RESPONSE, SIZE_ACK, word};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PathCell {
    /// Asks whoever is at a new address to send this random number back (RFC 9000, section 8.2).
    Challenge(u64),
    Response(u64),
    /// A datagram of these alone tests whether its size gets through (RFC 8899, section 4.1).
    Padding,
    /// A datagram with this many cells of padding has arrived.
    SizeAck(u64),
}

impl PathCell {
    /// The cell, still without its header and checksums.
    pub fn encode(self) -> Cell {
        let (code, number) = match self {
            Self::Challenge(token) => (PATH_CHALLENGE, token),
            Self::Response(token) => (PATH_RESPONSE, token),
            Self::Padding => (PADDING, 0),
            Self::SizeAck(cells) => (SIZE_ACK, cells),
        };
        let mut cell = Cell::control(code, 0);
        cell.put(FIRST_AT, number.to_be_bytes());
        cell
    }

    pub fn decode(cell: &Cell) -> Option<Self> {
        let number = word(cell, FIRST_AT);
        Some(match cell.control_fields()?.0 {
            PATH_CHALLENGE => Self::Challenge(number),
            PATH_RESPONSE => Self::Response(number),
            PADDING => Self::Padding,
            SIZE_ACK => Self::SizeAck(number),
            _ => return None,
        })
    }
}
