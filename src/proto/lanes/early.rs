//! Cells that have arrived beyond a gap.

use std::collections::{BTreeMap, LinkedList};
use std::ops::Range;

use crate::wire::cell::Cell;

/// Consecutive cells. They are kept in pieces, so that joining two runs copies nothing, and so that
/// the handlers can take a long one a little at a time.
#[derive(Default)]
pub(super) struct Pieces(LinkedList<Vec<Cell>>);

impl Pieces {
    /// A piece takes no more cells once it has this many.
    pub const FULL: usize = 4096;

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn cells(&self) -> usize {
        self.0.iter().map(Vec::len).sum()
    }

    pub fn extend(&mut self, cells: &[Cell]) {
        match self.0.back_mut() {
            Some(last) if last.len() + cells.len() <= Self::FULL => last.extend_from_slice(cells),
            _ => self.0.push_back(cells.to_vec()),
        }
    }

    pub fn append(&mut self, mut later: Self) {
        self.0.append(&mut later.0);
    }

    pub fn push_front(&mut self, piece: Vec<Cell>) {
        self.0.push_front(piece);
    }

    pub fn pop_front(&mut self) -> Option<Vec<Cell>> {
        self.0.pop_front()
    }

    pub fn last(&self) -> Option<&Cell> {
        self.0.back()?.last()
    }
}

struct EarlyRun {
    end: u64,
    pieces: Pieces,
}

/// Runs by the number of their first cell. No two touch.
#[derive(Default)]
pub(super) struct EarlyCells(BTreeMap<u64, EarlyRun>);

impl EarlyCells {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The number after the highest cell, or 0 if there is none.
    #[cold]
    pub fn end(&self) -> u64 {
        self.0.last_key_value().map_or(0, |(_, run)| run.end)
    }

    pub fn ranges(&self) -> impl ExactSizeIterator<Item = Range<u64>> + DoubleEndedIterator {
        self.0.iter().map(|(&start, run)| start..run.end)
    }

    /// Adds `cells`, of which the first has the number `start`. Returns how many were new.
    pub fn insert(&mut self, start: u64, cells: &[Cell]) -> usize {
        let end = start + cells.len() as u64;
        let touched = self.0.range(..=start).next_back().filter(|(_, run)| run.end >= start);
        let first = touched.map_or(start, |(&first, _)| first);
        let mut run =
            self.0.remove(&first).unwrap_or(EarlyRun { end: start, pieces: Pieces::default() });
        let mut new = 0;
        loop {
            let next = self.0.range(first..).next().map_or(u64::MAX, |(&next, _)| next);
            let stop = next.min(end);
            if run.end < stop {
                run.pieces.extend(&cells[(run.end - start) as usize..(stop - start) as usize]);
                new += (stop - run.end) as usize;
                run.end = stop;
            }
            let Some(later) = self.0.remove(&run.end) else { break };
            run.end = later.end;
            run.pieces.append(later.pieces);
        }
        if run.end > first {
            self.0.insert(first, run);
        }
        new
    }

    /// Takes the run that starts at `start`, and says where it ends.
    pub fn take(&mut self, start: u64) -> Option<(u64, Pieces)> {
        let run = self.0.remove(&start)?;
        if self.0.is_empty() {
            // An empty map would keep its root.
            self.0 = BTreeMap::new();
        }
        Some((run.end, run.pieces))
    }
}
