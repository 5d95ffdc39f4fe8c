//! Messages on their way into a send lane.
//!
//! A short message is cut into cells at once. A long one stays as its bytes, and each of its cells
//! is made only as it is sent, so the lane's copy can be the program's own buffer.

use crate::account::{Account, Charge};
use crate::pool::{Buffer, Pool};
use crate::wire::cell::{Cell, Kind, PAYLOAD_BYTES};
use crate::wire::{Fragment, Piece, cells_for};

/// A message that is kept as bytes. Its buffer goes to the pool when it is dropped.
pub(super) struct LongMessage {
    kind: Kind,
    handler: u32,
    bytes: Buffer,
    length: usize,
    pool: Pool,
    charge: Option<Charge>,
}

impl LongMessage {
    #[inline]
    pub fn cells(&self) -> usize {
        cells_for(self.length)
    }

    pub fn is_borrowed(&self) -> bool {
        !matches!(self.bytes, Buffer::Owned(_))
    }

    #[inline(always)]
    pub fn read<R>(&self, body: impl FnOnce(Piece<'_>) -> R) -> R {
        self.bytes.read(|bytes| body(self.piece(bytes)))
    }

    #[inline(always)]
    fn piece<'a>(&self, bytes: &'a [u8]) -> Piece<'a> {
        Piece::Fragment(Fragment { kind: self.kind, handler: self.handler, bytes, is_last: true })
    }
}

impl Drop for LongMessage {
    fn drop(&mut self) {
        self.pool.retire(std::mem::replace(&mut self.bytes, Buffer::Owned(Vec::new())));
    }
}

/// Messages for one lane, in order.
#[derive(Default)]
pub(crate) struct Messages {
    /// The cells of the short ones.
    pub cells: Vec<Cell>,
    /// Each long one, with how many of those cells come before it.
    pub(super) long: Vec<(usize, LongMessage)>,
    pub(super) long_cells: usize,
}

impl Messages {
    /// Up to this length, cells cost less than a buffer from the pool.
    pub const MAX_SHORT_BYTES: usize = 10 * PAYLOAD_BYTES;

    /// How many cells they take in the lane.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.cells.len() + self.long_cells
    }

    /// The cell, if they are just one message of one cell.
    #[inline(always)]
    pub fn only_cell(&self) -> Option<&Cell> {
        if let ([cell], 0) = (&self.cells[..], self.long_cells) { Some(cell) } else { None }
    }

    /// All of them, if they are in one buffer that needs no lock.
    #[inline]
    pub fn only_piece(&self) -> Option<Piece<'_>> {
        match (&self.cells[..], &self.long[..]) {
            ([], [(_, long)]) => match &long.bytes {
                Buffer::Owned(bytes) => Some(long.piece(bytes)),
                Buffer::Shared(bytes) => Some(long.piece(bytes)),
                Buffer::Borrowed(_) => None,
            },
            (cells @ [_, ..], []) => Some(Piece::Cells(cells)),
            _ => None,
        }
    }

    #[inline]
    pub fn push_long(&mut self, kind: Kind, handler: u32, bytes: Buffer, pool: &Pool) {
        let length = bytes.read(<[u8]>::len);
        self.long_cells += cells_for(length);
        self.long.push((
            self.cells.len(),
            LongMessage { kind, handler, bytes, length, pool: pool.clone(), charge: None },
        ));
    }

    /// How many cells the long ones take.
    #[inline(always)]
    pub fn long_cells(&self) -> usize {
        self.long_cells
    }

    /// Has the long ones count against `account` for as long as they are kept.
    pub fn charge(&mut self, account: &Account) {
        for (_, message) in &mut self.long {
            message.charge = Some(account.charge(message.length));
        }
    }

    /// Takes back the last message, which was added when the [length](Self::len) was `before`.
    #[cold]
    pub fn take_back(&mut self, before: usize) {
        if self.len() > before
            && let Some((_, long)) = self.long.pop_if(|(after, _)| *after == self.cells.len())
        {
            self.long_cells -= long.cells();
        }
        self.cells.truncate(before - self.long_cells);
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        self.cells.clear();
        if self.long_cells > 0 {
            self.long.clear();
            self.long_cells = 0;
        }
    }
}

#[cfg(test)]
impl From<Vec<Cell>> for Messages {
    fn from(cells: Vec<Cell>) -> Self {
        Self { cells, ..Self::default() }
    }
}
