//! The receiving end of a lane: puts cells in order, and drops those that it has had before.

use std::collections::VecDeque;

use crate::wire::cell::Cell;
use crate::wire::{Ack, Format, Lane, SackRange};

/// Consecutive cells that arrived beyond a gap.
struct EarlyCells {
    start: u64,
    cells: Vec<Cell>,
}

impl EarlyCells {
    fn end(&self) -> u64 {
        self.start + self.cells.len() as u64
    }
}

/// The cells from `consumed` to `received` are lent to the handlers or in the inbox, in that order.
/// No cell from `consumed + window` on is kept.
#[derive(Default)]
pub(in crate::proto) struct ReceiveLane {
    inbox: Vec<Cell>,
    /// How many cells the handlers have borrowed.
    lent: usize,
    /// Sorted, and touching neither each other nor `received`.
    early: VecDeque<EarlyCells>,
    received: u64,
    consumed: u64,
    /// Where the last acknowledgement told the sender to stop.
    granted: u64,
    window: u64,
    /// The format's largest window. A cell that seems further ahead is in fact an old one.
    max_ahead: usize,
    /// Whether the last cell received in order left its message unfinished.
    is_mid_message: bool,
}

impl ReceiveLane {
    pub(super) fn open(&mut self, format: &Format, window_cells: usize) {
        debug_assert!((format.initial_credit..=format.max_window_cells).contains(&window_cells));
        self.granted = format.initial_credit as u64;
        (self.window, self.max_ahead) = (window_cells as u64, format.max_window_cells);
    }

    /// How many cells have arrived without a gap.
    #[inline]
    pub fn received(&self) -> u64 {
        self.received
    }

    /// How many cells the handlers are done with.
    #[inline]
    pub fn consumed(&self) -> u64 {
        self.consumed
    }

    /// Whether cells wait for the handlers.
    #[inline]
    pub fn has_input(&self) -> bool {
        !self.inbox.is_empty()
    }

    #[inline]
    pub fn has_gaps(&self) -> bool {
        !self.early.is_empty()
    }

    /// Whether all that has arrived has been handled, and ends with a whole message.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.received == self.consumed && !self.is_incomplete()
    }

    /// Whether what has arrived shows that more was sent: there is a gap, or half a message.
    #[inline(always)]
    pub fn is_incomplete(&self) -> bool {
        self.is_mid_message || self.has_gaps()
    }

    /// Whether `cell` has the next number.
    #[inline(always)]
    pub fn is_next(&self, cell: &Cell) -> bool {
        cell.offset_from(self.received, self.max_ahead) == 0
    }

    /// Takes cells with consecutive sequence numbers, and returns how many were new.
    #[inline]
    pub(super) fn accept(&mut self, cells: &[Cell]) -> usize {
        if self.is_next(&cells[0]) && !self.has_gaps() && cells.len() as u64 <= self.room() {
            self.append(cells);
            return cells.len();
        }
        self.accept_out_of_order(cells)
    }

    #[inline(always)]
    fn append(&mut self, cells: &[Cell]) {
        self.inbox.extend_from_slice(cells);
        self.received += cells.len() as u64;
        self.is_mid_message = cells.last().is_some_and(Cell::is_continued);
    }

    /// Takes the next cell, which goes straight to its handler and not into the inbox.
    #[inline(always)]
    pub fn accept_as_lent(&mut self) {
        debug_assert!(self.is_idle());
        self.received += 1;
        self.lent = 1;
    }

    #[cold]
    fn accept_out_of_order(&mut self, cells: &[Cell]) -> usize {
        // A run that starts among old cells may still reach new ones.
        let offset = cells[0].offset_from(self.received, self.max_ahead);
        let (old, ahead) = (offset.min(0).unsigned_abs(), offset.max(0).unsigned_abs());
        let cells = cells.get(old..).unwrap_or_default();
        let fitting = (self.room() as usize).saturating_sub(ahead).min(cells.len());
        let new = self.merge_early(self.received + ahead as u64, &cells[..fitting]);
        if self.early.front().is_some_and(|early| early.start == self.received)
            && let Some(early) = self.early.pop_front()
        {
            self.append(&early.cells);
        }
        new
    }

    /// Merges `cells` into `early`, and returns how many were not there yet.
    fn merge_early(&mut self, start: u64, cells: &[Cell]) -> usize {
        if cells.is_empty() {
            return 0;
        }
        let index = self.early.partition_point(|early| early.end() < start);
        if self.early.get(index).is_none_or(|early| early.start > start) {
            self.early.insert(index, EarlyCells { start, cells: Vec::new() });
        }
        let mut new = 0;
        loop {
            let filled = self.early[index].end();
            let next_start = self.early.get(index + 1).map_or(u64::MAX, |early| early.start);
            let stop = next_start.min(start + cells.len() as u64);
            if filled < stop {
                let part = &cells[(filled - start) as usize..(stop - start) as usize];
                self.early[index].cells.extend_from_slice(part);
                new += part.len();
            }
            if self.early[index].end() < next_start {
                return new;
            }
            if let Some(next) = self.early.remove(index + 1) {
                self.early[index].cells.extend_from_slice(&next.cells);
            }
        }
    }

    /// How many more cells the window holds.
    #[inline]
    fn room(&self) -> u64 {
        self.consumed + self.window - self.received
    }

    /// What has arrived beyond gaps, for the status cell's report on `lane`.
    pub fn sack_ranges(&self, lane: Lane) -> impl ExactSizeIterator<Item = SackRange> {
        self.early.iter().map(move |early| SackRange {
            lane,
            offset: (early.start - self.received) as u16,
            length: early.cells.len() as u16,
        })
    }

    /// Acknowledges what has arrived, with credit for at most `share` cells still on their way.
    #[inline]
    pub(super) fn grant(&mut self, share: u64) -> Ack {
        let held = self.early.back().map_or(0, |early| early.end() - self.received);
        let credit = self.room().min(held + share);
        self.granted = self.received + credit;
        Ack { received: self.received as u32, credit: credit as u16 }
    }

    /// Whether the sender has used up over half of the credit that it could have.
    #[inline]
    pub(super) fn is_short_of_credit(&self, share: u64) -> bool {
        2 * self.granted.saturating_sub(self.received) < self.room().min(share)
    }

    /// Lends the handlers all that is in the inbox. More cells can arrive meanwhile.
    #[inline]
    pub fn lend(&mut self) -> Vec<Cell> {
        debug_assert_eq!(self.lent, 0, "the last loan has not ended");
        self.lent = self.inbox.len();
        std::mem::take(&mut self.inbox)
    }

    /// Takes back what was [lent](Self::lend), of which the first `used` cells have been handled.
    #[inline]
    pub fn restore(&mut self, mut lent: Vec<Cell>, used: usize) {
        debug_assert_eq!(self.lent, lent.len());
        self.end_loan(used);
        if used == lent.len() {
            lent.clear();
        } else {
            lent.drain(..used);
        }
        if !self.inbox.is_empty() {
            lent.append(&mut self.inbox);
        }
        self.inbox = lent;
    }

    /// Ends a loan of which `used` cells have been handled.
    #[inline(always)]
    pub fn end_loan(&mut self, used: usize) {
        debug_assert!(used <= self.lent);
        self.consumed += used as u64;
        self.lent = 0;
    }

    /// Forgets all that the handlers have not had, as if it had never arrived.
    pub fn discard(&mut self) {
        debug_assert_eq!(self.lent, 0);
        self.inbox.clear();
        self.early.clear();
        self.received = self.consumed;
    }

    pub(super) fn trim(&mut self) {
        self.inbox.shrink_to(super::IDLE_CELLS);
        self.early.shrink_to_fit();
    }

    pub(super) fn assert_invariants(&self) {
        debug_assert_eq!(self.received - self.consumed, (self.lent + self.inbox.len()) as u64);
        let mut end = self.received;
        for early in &self.early {
            debug_assert!(early.start > end && !early.cells.is_empty());
            end = early.end();
        }
        debug_assert!(end <= self.consumed + self.window);
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::wire::FORMAT_1;
    use crate::wire::cell::{Kind, VirtualCircuit};

    fn lane(window: usize) -> ReceiveLane {
        let mut lane = ReceiveLane::default();
        lane.open(FORMAT_1, window);
        lane
    }

    /// Cells whose handler IDs are their full numbers.
    fn cells(numbers: Range<u64>) -> Vec<Cell> {
        let circuit = VirtualCircuit::new(0, 32);
        numbers
            .map(|n| Cell::new(circuit, Kind::Request, n as u16, n as u32, &[]).unwrap())
            .collect()
    }

    #[test]
    fn runs_in_any_order_come_out_once_and_in_order_while_the_numbers_wrap() {
        let (mut rng, mut lane, mut new) = (fastrand::Rng::with_seed(1), lane(100), 0);
        while lane.consumed() < 40_000 {
            let behind = if rng.u8(..10) == 0 { rng.u64(..8192) } else { 30 };
            let start = (lane.received() + rng.u64(..160)).saturating_sub(behind);
            new += lane.accept(&cells(start..start + rng.u64(1..27))) as u64;
            let (first, lent) = (lane.consumed(), lane.lend());
            assert!(lent.iter().zip(first..).all(|(cell, n)| cell.handler() == n as u32));
            let used = rng.usize(..=lent.len());
            lane.restore(lent, used);
            lane.assert_invariants();
            let early = lane.sack_ranges(Lane::Requests).map(|range| u64::from(range.length));
            assert_eq!(new, lane.received() + early.sum::<u64>());
        }
    }

    #[test]
    fn credit_is_the_room_in_the_window_up_to_the_share_of_the_buffer() {
        let mut lane = lane(100);
        lane.accept(&cells(0..10));
        assert!(lane.is_short_of_credit(1000));
        assert_eq!([1000, 20].map(|share| lane.grant(share).credit), [90, 20]);
        assert!(!lane.is_short_of_credit(20));
        // Cells that wait beyond a gap have left the socket's buffer.
        lane.accept(&cells(20..40));
        assert_eq!(lane.grant(20), Ack { received: 10, credit: 50 });
    }
}
