//! The receiving end of a lane: puts cells in order, and drops those it has had before.

use std::collections::VecDeque;

use super::status::{Ack, Island};
use super::{INITIAL_CREDIT, MAX_WINDOW};
use crate::cell::{Cell, SEQUENCE_MASK};

/// Consecutive cells that arrived beyond a gap.
struct Run {
    start: u64,
    cells: Vec<Cell>,
}

impl Run {
    fn end(&self) -> u64 {
        self.start + self.cells.len() as u64
    }
}

pub(crate) struct ReceiveLane {
    /// Cells in order, which wait for their handlers.
    pub inbox: Vec<Cell>,
    /// Sorted, and neither touching each other nor `received`.
    early: VecDeque<Run>,
    /// How many cells have arrived without a gap.
    pub received: u64,
    /// How many of them the handlers are done with.
    pub consumed: u64,
    /// Where the last acknowledgement told the sender to stop.
    pub granted: u64,
    window: u64,
    /// The last cell consumed did not end its message.
    is_mid_message: bool,
}

impl ReceiveLane {
    pub fn new(window: usize) -> Self {
        Self {
            inbox: Vec::new(),
            early: VecDeque::new(),
            received: 0,
            consumed: 0,
            granted: INITIAL_CREDIT,
            window: window as u64,
            is_mid_message: false,
        }
    }

    /// Whether `cell` is a whole message, and the next to be handled.
    #[inline(always)]
    pub fn expects(&self, cell: &Cell) -> bool {
        cell.sequence() == self.received as u16 & SEQUENCE_MASK
            && self.received == self.consumed
            && !(self.is_mid_message || cell.is_continued())
    }

    /// Takes cells with consecutive sequence numbers, and returns how many were new.
    #[inline]
    pub fn accept(&mut self, cells: &[Cell]) -> usize {
        let offset = cells[0].sequence().wrapping_sub(self.received as u16) & SEQUENCE_MASK;
        if offset == 0 && self.early.is_empty() && cells.len() as u64 <= self.room() {
            self.inbox.extend_from_slice(cells);
            self.received += cells.len() as u64;
            return cells.len();
        }
        self.accept_out_of_order(usize::from(offset), cells)
    }

    #[cold]
    fn accept_out_of_order(&mut self, mut offset: usize, mut cells: &[Cell]) -> usize {
        if offset >= MAX_WINDOW {
            // The run starts among old cells, and may reach new ones.
            let old = usize::from(SEQUENCE_MASK) + 1 - offset;
            (offset, cells) = (0, cells.get(old..).unwrap_or_default());
        }
        let fitting = (self.room() as usize).saturating_sub(offset).min(cells.len());
        let new = self.file_early(self.received + offset as u64, &cells[..fitting]);
        if self.early.front().is_some_and(|run| run.start == self.received)
            && let Some(run) = self.early.pop_front()
        {
            self.received = run.end();
            self.inbox.extend_from_slice(&run.cells);
        }
        new
    }

    /// Merges `cells` into `early`, and returns how many were not there yet.
    fn file_early(&mut self, start: u64, cells: &[Cell]) -> usize {
        if cells.is_empty() {
            return 0;
        }
        let index = self.early.partition_point(|run| run.end() < start);
        if self.early.get(index).is_none_or(|run| run.start > start) {
            self.early.insert(index, Run { start, cells: Vec::new() });
        }
        let mut new = 0;
        loop {
            let filled = self.early[index].end();
            let next_start = self.early.get(index + 1).map_or(u64::MAX, |run| run.start);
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

    #[inline]
    fn room(&self) -> u64 {
        self.consumed + self.window - self.received
    }

    #[inline]
    pub fn has_gaps(&self) -> bool {
        !self.early.is_empty()
    }

    pub fn islands(&self, lane: usize) -> impl ExactSizeIterator<Item = Island> {
        self.early.iter().map(move |run| Island {
            lane: lane as u8,
            offset: (run.start - self.received) as u16,
            length: run.cells.len() as u16,
        })
    }

    /// Acknowledges what has arrived, with credit for at most `share` cells still on their way.
    #[inline]
    pub fn ack(&mut self, share: u64) -> Ack {
        let held = self.early.back().map_or(0, |run| run.end() - self.received);
        let credit = self.room().min(held + share);
        self.granted = self.received + credit;
        Ack { received: self.received as u32, credit: credit as u16 }
    }

    /// Whether the sender has used up over half of the credit that it could have.
    #[inline]
    pub fn is_short_of_credit(&self, share: u64) -> bool {
        2 * self.granted.saturating_sub(self.received) < self.room().min(share)
    }

    /// Takes back the inbox that was lent out, of which `used` cells have been handled.
    #[inline]
    pub fn restore(&mut self, mut lent: Vec<Cell>, used: usize) {
        self.consumed += used as u64;
        self.is_mid_message = lent[..used].last().map_or(self.is_mid_message, Cell::is_continued);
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

    pub fn trim(&mut self) {
        self.inbox.shrink_to(super::IDLE_CELLS);
        self.early.shrink_to_fit();
    }
}
