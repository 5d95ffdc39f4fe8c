//! Counts the peers that are sending, which divide the socket's buffer between them.

use crate::time::{MILLISECOND, Nanos};

/// Long enough that each of many senders on a busy host gets to run in it.
const PERIOD: Nanos = 128 * MILLISECOND;
/// A peer that sends fewer cells in a period takes no room worth counting.
const ACTIVE_CELLS: usize = 16;

/// What one peer has sent in the current period.
#[derive(Default)]
pub(super) struct Activity {
    period: u64,
    cells: usize,
}

#[derive(Default)]
pub(super) struct Senders {
    period: u64,
    current: usize,
    previous: usize,
}

impl Senders {
    #[inline]
    pub fn on_cells(&mut self, now: Nanos, activity: &mut Activity, cells: usize) {
        let period = now / PERIOD;
        if self.period != period {
            let previous = if self.period + 1 == period { self.current } else { 0 };
            *self = Self { period, current: 0, previous };
        }
        if activity.period != period {
            *activity = Activity { period, cells: 0 };
        }
        let was_active = activity.cells >= ACTIVE_CELLS;
        activity.cells += cells;
        self.current += usize::from(!was_active && activity.cells >= ACTIVE_CELLS);
    }

    /// One sender's part of `capacity` bytes. Linux frees a quarter of the buffer late.
    #[inline]
    pub fn share(&self, capacity: usize) -> usize {
        let senders = self.current.max(self.previous);
        if senders > 1 { capacity * 5 / 8 / senders } else { capacity * 5 / 8 }
    }
}
