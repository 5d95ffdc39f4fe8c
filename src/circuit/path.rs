//! How many cells a datagram may carry on a path that refuses or swallows large ones.

use crate::link::MAX_CARRIED_CELLS;
use crate::time::{NEVER, Nanos, SECOND};

/// Cells after the link cell that fit an MTU of 1500, 1280 and 576, and two last resorts.
const RUNGS: [usize; 5] = [MAX_CARRIED_CELLS, 22, 8, 3, 1];

/// Losses of large datagrams, with none getting through between, that blame their size.
const MAX_STRIKES: u8 = 5;

/// When to try the next larger size, since paths change and ordinary loss can mislead.
const RETRY_AFTER: Nanos = 5 * SECOND;

pub(crate) struct PathSize {
    rung: usize,
    strikes: u8,
    /// The smallest datagram among the strikes.
    suspect_cells: usize,
    struck_at: Nanos,
    retry_at: Nanos,
}

impl PathSize {
    pub fn new(bare: bool) -> Self {
        let rung = if bare { RUNGS.len() - 1 } else { 0 };
        Self { rung, strikes: 0, suspect_cells: usize::MAX, struck_at: 0, retry_at: NEVER }
    }

    #[inline]
    pub fn cells(&mut self, now: Nanos) -> usize {
        if now >= self.retry_at {
            self.move_to(self.rung - 1, now);
        }
        RUNGS[self.rung]
    }

    /// `run` consecutive cells of a burst of `burst_cells` have arrived.
    #[inline]
    pub fn on_delivered(&mut self, run: usize, burst_cells: usize) {
        let one_datagram = burst_cells <= RUNGS[self.rung];
        if (if one_datagram { burst_cells } else { run }) >= self.suspect_cells {
            (self.strikes, self.suspect_cells) = (0, usize::MAX);
        }
    }

    pub fn on_lost(&mut self, burst_cells: usize, sent_at: Nanos, now: Nanos) {
        let cells = burst_cells.min(RUNGS[self.rung]);
        // The smallest datagram proves nothing, and one round is one strike.
        if cells <= 1 || sent_at < self.struck_at {
            return;
        }
        self.struck_at = now;
        self.suspect_cells = self.suspect_cells.min(cells);
        self.strikes += 1;
        if self.strikes == MAX_STRIKES {
            self.shrink(now);
        }
    }

    /// Steps down to the next size, if there is one.
    pub fn shrink(&mut self, now: Nanos) -> bool {
        let can = self.rung + 1 < RUNGS.len();
        if can {
            self.move_to(self.rung + 1, now);
            log::debug!("datagrams shrink to {} cells", RUNGS[self.rung] + 1);
        }
        can
    }

    fn move_to(&mut self, rung: usize, now: Nanos) {
        let retry_at = if rung == 0 { NEVER } else { now + RETRY_AFTER };
        *self = Self { rung, strikes: 0, suspect_cells: usize::MAX, struck_at: now, retry_at };
    }
}
