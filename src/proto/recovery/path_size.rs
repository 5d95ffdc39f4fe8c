//! How many cells a datagram may carry, on a path that refuses large ones or silently drops them.

use crate::logging::log_later;
use crate::time::{NEVER, Nanos, SECOND};

/// After this many losses of large datagrams, with none getting through between, the path is taken
/// for a black hole at that size (RFC 8899, section 4.3).
const MAX_LOSSES: u8 = 5;

/// When to try the next larger size, since paths change and ordinary loss can mislead.
const RETRY_AFTER: Nanos = 5 * SECOND;

pub(super) struct PathSize {
    /// The sizes to choose from, largest first, and which of them is in use.
    sizes: &'static [usize],
    step: usize,
    losses: u8,
    /// The smallest datagram among those losses.
    suspect_cells: usize,
    /// Cells sent before this time cannot count as a further loss.
    counted_at: Nanos,
    retry_at: Nanos,
}

impl PathSize {
    pub fn new(sizes: &'static [usize]) -> Self {
        Self {
            sizes,
            step: 0,
            losses: 0,
            suspect_cells: usize::MAX,
            counted_at: 0,
            retry_at: NEVER,
        }
    }

    /// The size to use now.
    #[inline]
    pub fn cells(&mut self, now: Nanos) -> usize {
        if now >= self.retry_at {
            self.move_to(self.step - 1, now);
        }
        self.sizes[self.step]
    }

    /// `run` consecutive cells of a burst of `burst_cells` have arrived.
    #[inline]
    pub fn on_delivered(&mut self, run: usize, burst_cells: usize) {
        let is_one_datagram = burst_cells <= self.sizes[self.step];
        if (if is_one_datagram { burst_cells } else { run }) >= self.suspect_cells {
            (self.losses, self.suspect_cells) = (0, usize::MAX);
        }
    }

    pub fn on_lost(&mut self, burst_cells: usize, sent_at: Nanos, now: Nanos) {
        let cells = burst_cells.min(self.sizes[self.step]);
        // Losing the smallest datagram says nothing of size, and a round trip's losses count as
        // one.
        if cells <= 1 || sent_at < self.counted_at {
            return;
        }
        self.counted_at = now;
        self.suspect_cells = self.suspect_cells.min(cells);
        self.losses += 1;
        if self.losses == MAX_LOSSES {
            self.shrink(now);
        }
    }

    /// Steps down to the next size, and returns false if there is none.
    pub fn shrink(&mut self, now: Nanos) -> bool {
        let Some(cells) = self.sizes.get(self.step + 1) else { return false };
        log_later!(Debug, "datagrams shrink to {} cells", cells + 1);
        self.move_to(self.step + 1, now);
        true
    }

    fn move_to(&mut self, step: usize, now: Nanos) {
        let retry_at = if step == 0 { NEVER } else { now + RETRY_AFTER };
        *self = Self { step, counted_at: now, retry_at, ..Self::new(self.sizes) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn five_rounds_of_loss_step_down_unless_that_size_gets_through_between() {
        let mut size = PathSize::new(&[26, 8, 1]);
        let lose = |size: &mut PathSize, rounds: std::ops::Range<Nanos>| {
            for round in rounds {
                (0..3).for_each(|_| size.on_lost(100, round, round + 1));
            }
            size.cells(99)
        };
        assert_eq!(lose(&mut size, 0..4), 26);
        size.on_delivered(26, 100);
        assert_eq!(lose(&mut size, 4..8), 26);
        size.on_delivered(3, 3);
        assert_eq!([lose(&mut size, 8..9), lose(&mut size, 9..99)], [8, 1]);
        assert!(!size.shrink(99));
        assert_eq!([1, 1, 2, 3].map(|times| size.cells(99 + times * RETRY_AFTER)), [8, 8, 26, 26]);
    }
}
