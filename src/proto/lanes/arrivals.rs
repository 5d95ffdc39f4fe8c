//! When the requests that wait for the handlers arrived, so that a layer can tell their age.

use std::collections::VecDeque;

use crate::time::{MILLISECOND, Nanos};

/// Cells that arrive within this time of each other share a record, which has the later time.
const GRAIN: Nanos = MILLISECOND;

/// Records that cover a lane's waiting cells, in order. Each has at least one cell, so the window
/// bounds their number.
#[derive(Default)]
pub(crate) struct Arrivals(VecDeque<Arrival>);

struct Arrival {
    /// The number after that of its last cell.
    end: u64,
    first_at: Nanos,
    last_at: Nanos,
}

impl Arrivals {
    /// Notes that the cells before `end` have all arrived, and those before `consumed` have run.
    #[inline]
    pub(super) fn note(&mut self, now: Nanos, consumed: u64, end: u64) {
        self.forget(consumed);
        match self.0.back_mut() {
            Some(last) if last.end >= end => {}
            Some(last) if now < last.first_at + GRAIN => (last.end, last.last_at) = (end, now),
            _ => self.0.push_back(Arrival { end, first_at: now, last_at: now }),
        }
    }

    /// When the waiting cell `number` arrived, and how many from it on share that time.
    #[inline]
    pub fn of(&self, number: u64) -> (Nanos, usize) {
        let arrival = &self.0[self.0.partition_point(|arrival| arrival.end <= number)];
        (arrival.last_at, (arrival.end - number) as usize)
    }

    /// Takes back the records that were lent with a turn, but for those before `consumed`.
    #[inline]
    pub(in crate::proto) fn restore(&mut self, mut lent: Self, consumed: u64) {
        lent.0.extend(self.0.drain(..));
        lent.forget(consumed);
        *self = lent;
    }

    #[inline]
    fn forget(&mut self, consumed: u64) {
        while self.0.front().is_some_and(|arrival| arrival.end <= consumed) {
            self.0.pop_front();
        }
    }

    pub(super) fn trim(&mut self) {
        self.0.shrink_to(super::IDLE_CELLS);
    }
}
