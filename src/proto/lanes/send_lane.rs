//! The sending end of a lane. Its queue is also the buffer that lost cells are sent again from.

use std::ops::Range;

use super::messages::Messages;
use super::queue::{Queue, Span};
use crate::wire::cell::Cell;
use crate::wire::{Burst, Lane};

/// Cells are numbered from 0, and `front <= received <= next <= back` always holds:
///
/// ```text
///   released | received, still kept | sent, not known to be received | not sent |
///          front                 received                          next       back
/// ```
pub(in crate::proto) struct SendLane {
    queue: Queue,
    front: u64,
    received: u64,
    next: u64,
    /// Where the peer's credit ends.
    granted: u64,
    /// Where the lane ends once it is closed, and `u64::MAX` before. Later cells are never sent.
    end: u64,
}

impl SendLane {
    pub(super) fn new() -> Self {
        Self { queue: Queue::default(), front: 0, received: 0, next: 0, granted: 0, end: u64::MAX }
    }

    pub(super) fn open(&mut self, credit: u16) {
        debug_assert_eq!(self.next, 0);
        self.granted = credit.into();
    }

    /// Queues `messages`, and leaves them empty.
    #[inline]
    pub fn append(&mut self, messages: &mut Messages) {
        if messages.len() > 0 {
            self.queue.append(messages);
        }
    }

    #[inline]
    pub fn push(&mut self, cell: &Cell) {
        self.queue.push(cell);
    }

    /// How many cells are queued, sent or not.
    #[inline]
    pub fn backlog(&self) -> usize {
        self.queue.len()
    }

    /// Whether any queued message is still in the program's own memory.
    pub fn has_borrowed(&self) -> bool {
        self.queue.has_borrowed()
    }

    /// The number of the oldest cell that is kept.
    #[inline]
    pub fn front(&self) -> u64 {
        self.front
    }

    /// How many cells the peer has received without a gap.
    #[inline]
    pub fn received(&self) -> u64 {
        self.received
    }

    /// The number of the first cell that has never been sent.
    #[inline]
    pub fn next(&self) -> u64 {
        self.next
    }

    /// The number that the next cell queued will get.
    #[inline]
    pub fn back(&self) -> u64 {
        self.front + self.queue.len() as u64
    }

    /// Where the cells end that are to be sent.
    #[inline]
    pub fn last(&self) -> u64 {
        self.back().min(self.end)
    }

    /// Whether cells wait for their first sending, with credit or without.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.next < self.last()
    }

    /// Whether the peer has given credit for the [next](Self::next) cell.
    #[inline]
    pub fn has_credit(&self) -> bool {
        self.next < self.granted
    }

    /// How many cells it has given credit for, from the next on.
    #[inline]
    pub fn unused_credit(&self) -> usize {
        self.granted.saturating_sub(self.next) as usize
    }

    /// How many cells the peer will take beyond those that it has received.
    #[inline]
    pub(super) fn credit(&self) -> usize {
        self.granted.saturating_sub(self.received) as usize
    }

    /// How many cells wait for their first sending, and have credit.
    #[inline]
    pub fn sendable(&self) -> usize {
        self.last().min(self.granted).saturating_sub(self.next) as usize
    }

    /// Counts the next `count` of the [sendable](Self::sendable) cells as sent, and numbers them.
    #[inline]
    pub fn advance(&mut self, count: usize) -> Range<u64> {
        let start = self.next;
        self.next += count as u64;
        debug_assert!(self.next <= self.last());
        start..self.next
    }

    /// Seals the queued `cells` into `burst`, as cells of `lane`.
    #[inline]
    pub fn copy_to(&self, burst: &mut Burst, lane: Lane, cells: &Range<u64>) {
        let places = (cells.start - self.front) as usize..(cells.end - self.front) as usize;
        let mut number = cells.start;
        for span in self.queue.spans(places) {
            span.read(|piece| {
                burst.push_run(lane, piece, number);
                number += piece.cells() as u64;
            });
        }
    }

    /// The cells from the [front](Self::front) on.
    #[inline]
    pub(super) fn queued(&self) -> impl Iterator<Item = Span<'_>> {
        self.queue.spans(0..self.queue.len())
    }

    /// The first span of the [sendable](Self::sendable) cells.
    #[inline]
    pub fn next_span(&self) -> Option<Span<'_>> {
        let start = (self.next - self.front) as usize;
        self.queue.spans(start..start + self.sendable()).next()
    }

    /// Moves the end of the peer's credit, and returns whether that has unblocked the lane.
    #[inline]
    pub fn set_granted(&mut self, granted: u64) -> bool {
        let was_blocked = !self.has_credit();
        self.granted = granted;
        was_blocked && self.has_credit()
    }

    /// Notes that the peer has all cells before `end`.
    #[inline]
    pub fn on_received(&mut self, end: u64) {
        debug_assert!(end <= self.next);
        self.received = self.received.max(end);
    }

    /// Drops the cells before `end`, which the peer has received.
    #[inline]
    pub fn release(&mut self, end: u64) {
        debug_assert!((self.front..=self.received).contains(&end));
        self.queue.drop_front((end - self.front) as usize);
        self.front = end;
    }

    /// Ends the lane after the cells that are queued now.
    pub fn close(&mut self) {
        self.end = self.last();
    }

    /// Counts every cell as received, so that all can be released. Nothing is sent afterwards.
    pub(super) fn give_up(&mut self) {
        (self.received, self.next) = (self.back(), self.back());
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.end != u64::MAX
    }

    /// Whether the lane is closed, and all of it has been released.
    pub fn is_finished(&self) -> bool {
        self.front >= self.end
    }

    /// Whether the peer has received all that it is to be sent.
    pub fn is_delivered(&self) -> bool {
        self.received >= self.last()
    }

    #[cfg(test)]
    pub fn skip(&mut self, cells: u64) {
        assert_eq!(self.backlog(), 0);
        for mark in [&mut self.front, &mut self.received, &mut self.next, &mut self.granted] {
            *mark += cells;
        }
    }

    pub(super) fn trim(&mut self) {
        self.queue.trim();
    }

    pub(super) fn assert_invariants(&self) {
        let marks = [self.front, self.received, self.next, self.last(), self.back()];
        debug_assert!(marks.is_sorted(), "{marks:?}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_go_out_as_far_as_credit_and_the_end_of_the_lane_allow() {
        let mut lane = SendLane::new();
        lane.append(&mut vec![Cell([0; 53]); 30].into());
        assert_eq!(lane.sendable(), 0, "there is no credit before the connection opens");
        lane.open(16);
        assert_eq!(lane.advance(lane.sendable()), 0..16);
        assert_eq!([16, 10, 99, 100].map(|end| lane.set_granted(end)), [false, false, true, false]);

        lane.close();
        lane.append(&mut vec![Cell([0; 53]); 5].into());
        lane.close();
        assert_eq!(lane.advance(lane.sendable()), 16..30);
        lane.on_received(30);
        lane.on_received(20);
        assert!(lane.is_delivered() && !lane.has_unsent() && !lane.is_finished());
        lane.release(30);
        assert!(lane.is_finished() && lane.backlog() == 5);
        lane.assert_invariants();
    }
}
