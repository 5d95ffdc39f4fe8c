//! The two lanes of each direction, and how cells are numbered in them.

use std::ops::{Index, IndexMut, Range};

use super::cell::{Cell, Kind, SEQUENCE_MASK};
use super::format::{ETHERNET_CELLS, Format};

/// One of the two ordered streams of cells that go each way on a channel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Lane {
    #[default]
    Requests,
    /// Carries the answer to each request, which is a reply or a share of a receipt.
    Replies,
}

impl Lane {
    pub const BOTH: [Self; 2] = [Self::Requests, Self::Replies];

    /// The lane that `cell` travels in. A control cell has none.
    #[inline(always)]
    pub fn of(cell: &Cell) -> Option<Self> {
        Self::of_kind(cell.kind())
    }

    #[inline(always)]
    pub fn of_kind(kind: Kind) -> Option<Self> {
        match kind {
            Kind::Request => Some(Self::Requests),
            Kind::Reply | Kind::Receipt => Some(Self::Replies),
            Kind::Control => None,
        }
    }

    #[inline(always)]
    pub fn other(self) -> Self {
        match self {
            Self::Requests => Self::Replies,
            Self::Replies => Self::Requests,
        }
    }
}

/// A value for each lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PerLane<T> {
    pub requests: T,
    pub replies: T,
}

impl<T> PerLane<T> {
    #[inline(always)]
    pub fn from_fn(mut make: impl FnMut(Lane) -> T) -> Self {
        Self { requests: make(Lane::Requests), replies: make(Lane::Replies) }
    }

    #[inline(always)]
    pub fn any(&self, holds: impl Fn(&T) -> bool) -> bool {
        holds(&self.requests) || holds(&self.replies)
    }

    #[inline(always)]
    pub fn all(&self, holds: impl Fn(&T) -> bool) -> bool {
        holds(&self.requests) && holds(&self.replies)
    }

    #[inline(always)]
    pub fn for_each(&mut self, mut change: impl FnMut(&mut T)) {
        change(&mut self.requests);
        change(&mut self.replies);
    }
}

impl<T> Index<Lane> for PerLane<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, lane: Lane) -> &T {
        match lane {
            Lane::Requests => &self.requests,
            Lane::Replies => &self.replies,
        }
    }
}

impl<T> IndexMut<Lane> for PerLane<T> {
    #[inline(always)]
    fn index_mut(&mut self, lane: Lane) -> &mut T {
        match lane {
            Lane::Requests => &mut self.requests,
            Lane::Replies => &mut self.replies,
        }
    }
}

/// The high bits that a link cell gives the cells of one lane in a datagram. Their numbers lie within
/// 2^14 from the base, which is a multiple of 2^13.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Base(pub(super) u16);

impl Base {
    const SHIFT: u32 = 13;

    /// The highest base for the cell `number`.
    #[inline(always)]
    pub fn of(number: u64) -> Self {
        Self((number >> Self::SHIFT) as u16 & 0xFFF)
    }

    /// The numbers of the cells that can have the same base as the cell `number`.
    #[inline(always)]
    pub fn reach(number: u64) -> Range<u64> {
        let start = number >> Self::SHIFT << Self::SHIFT;
        start..start + u64::from(SEQUENCE_MASK) + 1
    }

    /// The lowest number that it stands for.
    #[inline(always)]
    pub(super) fn first(self) -> u32 {
        u32::from(self.0) << Self::SHIFT
    }

    /// The number of `cell` less `expected`, in the bits that `format` has for it.
    #[inline(always)]
    pub fn ahead(self, cell: &Cell, expected: u64, format: &Format) -> u32 {
        let above = cell.sequence().wrapping_sub(self.first() as u16) & SEQUENCE_MASK;
        (self.first() + u32::from(above)).wrapping_sub(expected as u32) & format.number_mask
    }

    /// How far `cell` is ahead of the lane's cell number `expected`. It is negative for a cell that
    /// is behind, which is any that would be a whole window or more ahead.
    #[inline(always)]
    pub fn offset(self, cell: &Cell, expected: u64, format: &Format) -> isize {
        let ahead = self.ahead(cell, expected, format) as isize;
        let is_ahead = ahead < format.max_window_cells as isize;
        if is_ahead { ahead } else { ahead - format.number_mask as isize - 1 }
    }
}

/// How many cells at the start of `cells` have one kind and consecutive sequence numbers.
#[inline]
pub(crate) fn run_length(cells: &[Cell]) -> usize {
    let first = cells[0].flow();
    let before_wrap = usize::from(SEQUENCE_MASK - (first & SEQUENCE_MASK)) + 1;
    let cells = &cells[..cells.len().min(before_wrap)];
    // A full datagram is usually one run, which a loop of fixed length shows without branching.
    let mut length = 0;
    while let Some(full) = cells[length..].first_chunk::<ETHERNET_CELLS>() {
        let expected = first + length as u16;
        let mut differences = 0;
        for (index, cell) in full.iter().enumerate() {
            differences |= cell.flow().wrapping_sub(index as u16) ^ expected;
        }
        if differences != 0 {
            break;
        }
        length += full.len();
    }
    while cells.get(length).is_some_and(|cell| cell.flow() == first + length as u16) {
        length += 1;
    }
    length
}

/// As [`run_length`], and only as far as the cells are continued.
#[inline]
pub(crate) fn continued_run_length(cells: &[Cell]) -> usize {
    let Some(first) = cells.first() else { return 0 };
    // In the middle of a long message they all belong, which a loop with no branch shows sooner.
    if (first.flow() & SEQUENCE_MASK) as usize + cells.len() <= SEQUENCE_MASK as usize + 1
        && cells[cells.len() - 1].is_continued()
    {
        let flows = cells.iter().zip(usize::from(first.flow())..);
        if flows.fold(0, |wrong, (cell, flow)| wrong | cell.departure_from_continued(flow as u16))
            == 0
        {
            return cells.len();
        }
    }
    let belongs = |&(index, cell): &(usize, &Cell)| {
        (cell.flow() == first.flow_after(index)) & cell.is_continued()
    };
    cells.iter().enumerate().take_while(belongs).count()
}
