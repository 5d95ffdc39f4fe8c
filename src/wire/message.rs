//! Messages as runs of cells, and the receipts that stand in for replies.

use std::ops::Range;

use bytemuck::Zeroable;

use super::cell::{Cell, Kind, PAYLOAD_BYTES};

/// The handler ID that a name stands for: its 32-bit FNV-1a hash.
pub(crate) const fn handler_number(name: &str) -> u32 {
    let mut hash = 0x811C_9DC5_u32;
    let mut index = 0;
    while index < name.len() {
        hash = (hash ^ name.as_bytes()[index] as u32).wrapping_mul(0x0100_0193);
        index += 1;
    }
    hash
}

/// How many cells a message of `bytes` takes.
#[inline]
pub(crate) fn cells_for(bytes: usize) -> usize {
    bytes.div_ceil(PAYLOAD_BYTES).max(1)
}

/// Appends a message to `cells`, still without headers, sequence numbers and checksums.
#[inline(always)]
pub(crate) fn push_message(cells: &mut Vec<Cell>, kind: Kind, handler: u32, mut bytes: &[u8]) {
    if let Ok(full) = bytes.try_into() {
        return cells.push(Cell::full(kind, handler, full, true));
    } else if bytes.len() > PAYLOAD_BYTES {
        bytes = push_all_but_last(cells, kind, handler, bytes);
    }
    let last = cells.len();
    cells.push(Cell::zeroed());
    cells[last].fill_last(kind, handler, bytes);
}

#[inline(never)]
fn push_all_but_last<'a>(
    cells: &mut Vec<Cell>,
    kind: Kind,
    handler: u32,
    bytes: &'a [u8],
) -> &'a [u8] {
    let (parts, last) = bytes.split_at((cells_for(bytes.len()) - 1) * PAYLOAD_BYTES);
    cells.reserve(cells_for(bytes.len()));
    cells.extend(parts.as_chunks().0.iter().map(|part| Cell::full(kind, handler, part, false)));
    last
}

/// The payloads of consecutive cells of a long message, end to end.
#[derive(Clone, Copy)]
pub(crate) struct Fragment<Bytes> {
    pub kind: Kind,
    pub handler: u32,
    /// They fill every cell, unless they end the message.
    pub bytes: Bytes,
    pub is_last: bool,
}

impl<'a> Fragment<&'a [u8]> {
    #[inline]
    pub fn cells(self) -> usize {
        self.bytes.len().div_ceil(PAYLOAD_BYTES)
    }

    /// The fragment of the cells at these `places` in it.
    #[inline]
    pub fn slice(self, places: Range<usize>) -> Self {
        let [start, end] =
            [places.start, places.end].map(|place| self.bytes.len().min(place * PAYLOAD_BYTES));
        let is_last = self.is_last && start < end && end == self.bytes.len();
        Self { bytes: &self.bytes[start..end], is_last, ..self }
    }

    /// The payloads of the cells that are continued, and that of the message's last cell.
    #[inline]
    pub fn payloads(self) -> (&'a [[u8; PAYLOAD_BYTES]], Option<&'a [u8]>) {
        let continued = self.cells() - usize::from(self.is_last);
        let (full, last) = self.bytes.split_at(continued * PAYLOAD_BYTES);
        (full.as_chunks().0, self.is_last.then_some(last))
    }
}

/// Consecutive cells of a lane, in the form in which their sender keeps them.
#[derive(Clone, Copy)]
pub(crate) enum Piece<'a> {
    Cells(&'a [Cell]),
    Fragment(Fragment<&'a [u8]>),
}

impl<'a> Piece<'a> {
    /// Its memory: whole cells, or only their payloads.
    #[inline]
    #[cfg(target_os = "linux")]
    pub fn bytes(self) -> &'a [u8] {
        match self {
            Self::Cells(cells) => bytemuck::cast_slice(cells),
            Self::Fragment(fragment) => fragment.bytes,
        }
    }

    #[inline]
    pub fn cells(self) -> usize {
        match self {
            Self::Cells(cells) => cells.len(),
            Self::Fragment(fragment) => fragment.cells(),
        }
    }

    #[inline]
    pub fn slice(self, places: Range<usize>) -> Self {
        match self {
            Self::Cells(cells) => Self::Cells(&cells[places]),
            Self::Fragment(fragment) => Self::Fragment(fragment.slice(places)),
        }
    }
}

/// The answer to requests that get no reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Receipt {
    /// This many requests were handled.
    Handled(u32),
    UnknownHandler,
    WrongSize,
    Panicked,
    /// Over the receiver's limit, which this holds.
    TooLarge(u32),
    /// The receiver had no memory to spare for reassembly.
    Overloaded,
    /// The handler ran, and its reply was over this limit.
    ReplyTooLarge(u32),
}

impl Receipt {
    /// Appends the receipt to `cells`, as [`push_message`] does a message.
    #[inline(never)]
    pub fn push(self, cells: &mut Vec<Cell>) {
        let (code, number) = match self {
            Self::Handled(count) => (0, count),
            Self::UnknownHandler => (1, 0),
            Self::WrongSize => (2, 0),
            Self::Panicked => (3, 0),
            Self::TooLarge(limit) => (4, limit),
            Self::Overloaded => (5, 0),
            Self::ReplyTooLarge(limit) => (6, limit),
        };
        push_message(cells, Kind::Receipt, code, &number.to_be_bytes());
    }

    pub fn decode(cell: &Cell) -> Option<Self> {
        let number = u32::from_be_bytes(cell.payload().try_into().ok()?);
        Some(match cell.handler() {
            0 => Self::Handled(number),
            1 => Self::UnknownHandler,
            2 => Self::WrongSize,
            3 => Self::Panicked,
            4 => Self::TooLarge(number),
            5 => Self::Overloaded,
            6 => Self::ReplyTooLarge(number),
            _ => return None,
        })
    }
}
