//! The receiving end of a lane: puts cells in order, and drops those that it has had before.

use super::early::{EarlyCells, Pieces};
use crate::wire::cell::Cell;
use crate::wire::{Ack, BARE, Base, Format, Lane, SackRange};

/// The cells from `consumed` to `received` are lent to the handlers, in the inbox or in its
/// overflow, in that order. No cell from the [limit](Self::limit) on is kept.
pub(in crate::proto) struct ReceiveLane {
    inbox: Vec<Cell>,
    /// What a full inbox has no room for. A turn's cost then does not depend on the window.
    overflow: Pieces,
    /// How many cells the handlers have borrowed.
    lent: usize,
    early: EarlyCells,
    received: u64,
    consumed: u64,
    /// Where the last acknowledgement told the sender to stop.
    granted: u64,
    /// The furthest that any recent acknowledgement has let the sender go. Cells up to here are
    /// taken even if the window has since shrunk.
    promised: u64,
    window: u64,
    /// The credit for cells that are on the wire, and so take no room in the socket's buffer.
    on_wire: u64,
    format: &'static Format,
    /// Whether the last cell received in order left its message unfinished.
    is_mid_message: bool,
}

impl ReceiveLane {
    pub(super) fn new() -> Self {
        Self {
            inbox: Vec::new(),
            overflow: Pieces::default(),
            lent: 0,
            early: EarlyCells::default(),
            received: 0,
            consumed: 0,
            granted: 0,
            promised: 0,
            window: 0,
            on_wire: 0,
            format: BARE,
            is_mid_message: false,
        }
    }

    /// Starts a lane whose sender has `credit` before any acknowledgement.
    pub(super) fn open(&mut self, format: &'static Format, credit: u16, window_cells: usize) {
        debug_assert!((credit.into()..=format.max_window_cells).contains(&window_cells));
        self.format = format;
        self.granted = credit.into();
        self.window = window_cells as u64;
    }

    pub(super) fn set_window(&mut self, cells: usize, on_wire: u64) {
        debug_assert!(cells <= self.format.max_window_cells);
        self.promised = self.promised.max(self.highest());
        self.window = cells as u64;
        self.on_wire = on_wire;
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

    /// Whether `cell`, whose number is counted from `base`, is the next.
    #[inline(always)]
    pub fn is_next(&self, cell: &Cell, base: Base) -> bool {
        base.ahead(cell, self.received, self.format) == 0
    }

    /// Takes cells with consecutive sequence numbers, and returns how many were new.
    #[inline]
    pub(super) fn accept(&mut self, cells: &[Cell], base: Base) -> usize {
        if !(self.is_next(&cells[0], base) && !self.has_gaps() && cells.len() <= self.room()) {
            return self.accept_out_of_order(cells, base);
        }
        self.push(cells);
        cells.len()
    }

    /// How many more cells it has room for.
    #[inline]
    pub fn room(&self) -> usize {
        (self.limit() - self.received) as usize
    }

    /// Whether `count` cells are the next and fit, if the first has these low bits of a `number`.
    #[inline(always)]
    pub fn expects(&self, number: u16, count: usize) -> bool {
        number == self.received as u16 && count <= self.room() && !self.has_gaps()
    }

    /// Takes cells that are known to be the next, and to fit.
    #[inline]
    pub fn push(&mut self, cells: &[Cell]) {
        if self.inbox.len() < Pieces::FULL && self.overflow.is_empty() {
            self.inbox.extend_from_slice(cells);
        } else {
            self.overflow.extend(cells);
        }
        self.received += cells.len() as u64;
        self.is_mid_message = cells.last().is_some_and(Cell::is_continued);
    }

    /// Whether the handlers have had all that has arrived, which may end in half a message.
    #[inline(always)]
    pub fn is_drained(&self) -> bool {
        self.received == self.consumed && !self.has_gaps()
    }

    /// Counts the next `count` cells, which are all continued, as received and consumed at once.
    #[inline]
    pub fn pass_through(&mut self, count: usize) {
        debug_assert!(self.is_drained() && count <= self.room());
        self.received += count as u64;
        self.consumed = self.received;
        self.is_mid_message = true;
    }

    /// Takes the next cell, which goes straight to its handler and not into the inbox.
    #[inline(always)]
    pub fn accept_as_lent(&mut self) {
        debug_assert!(self.is_drained());
        self.received += 1;
        self.lent = 1;
        self.is_mid_message = false;
    }

    #[cold]
    fn accept_out_of_order(&mut self, cells: &[Cell], base: Base) -> usize {
        // A run that starts among old cells may still reach new ones.
        let offset = base.offset(&cells[0], self.received, self.format);
        let old = offset.min(0).unsigned_abs();
        let ahead = offset.max(0).unsigned_abs();
        let cells = cells.get(old..).unwrap_or_default();
        let fitting = self.room().saturating_sub(ahead).min(cells.len());
        let new = self.early.insert(self.received + ahead as u64, &cells[..fitting]);
        if let Some((end, pieces)) = self.early.take(self.received) {
            self.received = end;
            self.is_mid_message = pieces.last().is_some_and(Cell::is_continued);
            self.overflow.append(pieces);
            self.refill();
        }
        new
    }

    /// Moves cells from the overflow to the inbox, until that is full.
    #[cold]
    fn refill(&mut self) {
        while self.inbox.len() < Pieces::FULL
            && let Some(piece) = self.overflow.pop_front()
        {
            self.inbox.extend_from_slice(&piece);
        }
    }

    /// The number of the first cell that there is no room for.
    #[inline]
    fn limit(&self) -> u64 {
        self.promised.max(self.consumed + self.window)
    }

    /// The number after the highest cell that has arrived.
    #[inline(always)]
    fn highest(&self) -> u64 {
        if self.has_gaps() { self.early.end() } else { self.received }
    }

    /// How many cells it holds, or has told the sender that it will take.
    pub(super) fn committed(&self) -> usize {
        (self.promised.max(self.highest()) - self.consumed) as usize
    }

    /// What has arrived beyond gaps, for the status's report on `lane`.
    pub fn sack_ranges(
        &self,
        lane: Lane,
    ) -> impl ExactSizeIterator<Item = SackRange> + DoubleEndedIterator {
        self.early.ranges().map(move |cells| SackRange {
            lane,
            offset: (cells.start - self.received) as u32,
            length: (cells.end - cells.start) as u32,
            follows_omission: false,
        })
    }

    /// The credit that there is room for, if `share` cells fit the socket's buffer. Cells that wait
    /// beyond a gap have left that buffer.
    #[inline(always)]
    fn credit(&self, share: u64) -> u64 {
        let room = (self.consumed + self.window).saturating_sub(self.received);
        room.min(self.highest() - self.received + share + self.on_wire)
    }

    /// Acknowledges what has arrived, and grants the [credit](Self::credit).
    #[inline(always)]
    pub(super) fn grant(&mut self, share: u64) -> Ack {
        let credit = self.credit(share) as u32;
        self.granted = self.received + u64::from(credit);
        self.promised = self.promised.max(self.granted);
        Ack { received: self.received as u32, credit }
    }

    /// Whether the sender has used up over half of the credit that it could have.
    #[inline(always)]
    pub(super) fn is_short_of_credit(&self, share: u64) -> bool {
        2 * self.granted.saturating_sub(self.received) < self.credit(share)
    }

    /// Whether the sender was last given credit that the window no longer has room for.
    pub(super) fn is_overcommitted(&self) -> bool {
        self.granted > self.consumed + self.window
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
            self.overflow.push_front(std::mem::take(&mut self.inbox));
        }
        self.inbox = lent;
        if !self.overflow.is_empty() {
            self.refill();
        }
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
        (self.overflow, self.early) = Default::default();
        self.received = self.consumed;
    }

    #[cfg(test)]
    pub fn skip(&mut self, cells: u64) {
        assert!(self.is_idle());
        for mark in [&mut self.received, &mut self.consumed, &mut self.granted, &mut self.promised]
        {
            *mark += cells;
        }
    }

    /// Gives back unused memory, and no longer honours credit that later acknowledgements withdrew.
    pub(super) fn trim(&mut self) {
        self.inbox.shrink_to(super::IDLE_CELLS);
        self.promised = self.granted.max(self.highest());
    }

    pub(super) fn assert_invariants(&self) {
        let waiting = self.lent + self.inbox.len() + self.overflow.cells();
        debug_assert_eq!(self.received - self.consumed, waiting as u64);
        debug_assert!(self.has_input() || self.lent > 0 || self.overflow.is_empty());
        debug_assert!(self.early.ranges().next().is_none_or(|first| first.start > self.received));
        debug_assert!(self.highest() <= self.limit());
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::wire::FRAMED;
    use crate::wire::cell::{Kind, VirtualCircuit};

    fn lane(format: &'static Format, window: usize) -> ReceiveLane {
        let mut lane = ReceiveLane::new();
        lane.open(format, 16, window);
        lane
    }

    /// Gives the lane cells whose handler IDs are their full numbers.
    fn accept(lane: &mut ReceiveLane, numbers: Range<u64>) -> u64 {
        let (circuit, base) = (VirtualCircuit::new(0, 32), Base::of(numbers.start));
        let cell = |n| Cell::new(circuit, Kind::Request, n as u16, n as u32, &[]).unwrap();
        lane.accept(&Vec::from_iter(numbers.map(cell)), base) as u64
    }

    #[test]
    fn runs_in_any_order_come_out_once_and_in_order_while_the_numbers_wrap() {
        for (format, window, spread) in [(BARE, 100, 160), (FRAMED, 30_000, 40_000)] {
            let (mut rng, mut lane) = (fastrand::Rng::with_seed(1), lane(format, window));
            let first = (1 << 32) - 50_000;
            lane.skip(first);
            let mut new = first;
            while lane.consumed() < first + 100_000 {
                let is_very_late = rng.u8(..10) == 0;
                let behind = if is_very_late { rng.u64(..format.max_lateness_cells) } else { 30 };
                let start = lane.received() + (rng.u64(..spread) >> rng.u8(..12)) - behind;
                new += accept(&mut lane, start..start + rng.u64(1..27));
                if rng.u8(..8) == 0 {
                    let (first, lent) = (lane.consumed(), lane.lend());
                    assert!(lent.iter().zip(first..).all(|(cell, n)| cell.handler() == n as u32));
                    assert!(lent.len() < 2 * Pieces::FULL);
                    let used = rng.usize(..=lent.len());
                    lane.restore(lent, used);
                }
                lane.assert_invariants();
                let early = lane.sack_ranges(Lane::Requests).map(|range| u64::from(range.length));
                assert_eq!(new, lane.received() + early.sum::<u64>());
            }
        }
    }

    #[test]
    fn credit_is_the_room_in_the_window_up_to_the_share_of_the_buffer_and_the_wire() {
        let mut lane = lane(BARE, 100);
        accept(&mut lane, 0..10);
        assert!(lane.is_short_of_credit(1000));
        assert_eq!([1000, 20].map(|share| lane.grant(share).credit), [90, 20]);
        assert!(!lane.is_short_of_credit(20));
        accept(&mut lane, 20..40);
        assert_eq!(lane.grant(20), Ack { received: 10, credit: 50 });
        lane.set_window(100, 7);
        assert_eq!(lane.grant(20).credit, 57);
    }

    #[test]
    fn an_overflow_waits_for_the_inbox_that_is_lent() {
        let (mut lane, full) = (lane(FRAMED, 4 * Pieces::FULL), Pieces::FULL as u64);
        assert_eq!(accept(&mut lane, 0..full) + accept(&mut lane, full..full + 5), full + 5);
        let lent = lane.lend();
        lane.assert_invariants();
        lane.restore(lent, Pieces::FULL);
        assert_eq!(lane.lend().len(), 5);
    }

    #[test]
    fn a_window_that_shrinks_honours_its_credit_until_it_is_trimmed() {
        let mut lane = lane(FRAMED, 100);
        lane.grant(1000);
        lane.set_window(20, 0);
        assert!(lane.is_overcommitted() && accept(&mut lane, 50..60) == 10);
        assert_eq!((lane.grant(1000).credit, lane.committed()), (20, 100));
        lane.trim();
        assert_eq!((accept(&mut lane, 58..70), lane.committed()), (0, 60));
    }
}
