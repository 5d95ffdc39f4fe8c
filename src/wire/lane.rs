//! The two lanes of each direction, and how cells are numbered in them.

use std::ops::{Index, IndexMut};

use super::cell::{Cell, Kind, SEQUENCE_MASK};
use super::format::MAX_CARRIED_CELLS;

/// One of the two ordered streams of cells that go each way on a connection.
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
        match cell.kind() {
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

impl Cell {
    /// How far this cell is ahead of the lane's cell number `expected`. It is negative for a cell
    /// that is behind, which is any that would be `max_ahead` or more ahead.
    #[inline(always)]
    pub(crate) fn offset_from(&self, expected: u64, max_ahead: usize) -> isize {
        let ahead = usize::from(self.sequence().wrapping_sub(expected as u16) & SEQUENCE_MASK);
        let numbers = usize::from(SEQUENCE_MASK) + 1;
        if ahead < max_ahead { ahead as isize } else { ahead as isize - numbers as isize }
    }
}

/// How many cells at the start of `cells` have one kind and consecutive sequence numbers.
#[inline]
pub(crate) fn run_length(cells: &[Cell]) -> usize {
    let first = cells[0].flow();
    let before_wrap = usize::from(SEQUENCE_MASK - (first & SEQUENCE_MASK)) + 1;
    let cells = &cells[..cells.len().min(before_wrap)];
    // A full datagram is usually one run, which a loop of fixed length shows without branching.
    if let Ok(full) = <&[Cell; MAX_CARRIED_CELLS]>::try_from(cells) {
        let mut differences = 0;
        for (index, cell) in full.iter().enumerate() {
            differences |= cell.flow().wrapping_sub(index as u16) ^ first;
        }
        if differences == 0 {
            return full.len();
        }
    }
    let mut expected = first;
    let breaks = |cell: &Cell| {
        let next = expected.wrapping_add(1);
        cell.flow() != std::mem::replace(&mut expected, next)
    };
    cells.iter().position(breaks).unwrap_or(cells.len())
}
