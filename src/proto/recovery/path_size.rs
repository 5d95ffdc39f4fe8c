//! How many cells a datagram may carry: path MTU discovery, as in RFC 8899.
//!
//! A connection starts at the size for an MTU of 1500. It steps down if the system refuses that, or
//! if the path silently drops it. It then finds the largest size that works with datagrams of
//! padding.

use crate::logging::log_later;
use crate::time::{NEVER, Nanos, SECOND};
use crate::wire::{ETHERNET_CELLS, FALLBACK_CELLS};

/// After this many round trips that lost large datagrams, with none getting through between, the
/// path is taken for a black hole at that size (section 4.3).
const MAX_LOSSES: u8 = 5;
/// A size is given up after this many probes (section 5.1.2).
const MAX_PROBES: u8 = 3;

/// When to try larger sizes again, since paths change and ordinary loss can mislead. That is sooner
/// from below the usual size.
const RETRY_AFTER: Nanos = 5 * SECOND;
const RAISE_AFTER: Nanos = 60 * SECOND;

pub(in crate::proto) struct PathSize {
    cells: usize,
    /// The most that the settings and the transport allow.
    most: usize,
    losses: u8,
    /// The smallest datagram among those losses.
    suspect_cells: usize,
    /// Cells sent until this time cannot count as a further loss.
    counted_at: Nanos,
    /// When to try a larger size.
    retry_at: Nanos,
    /// The search is between `cells` and this, which has failed or is over the most.
    too_large: usize,
    /// How many probes of the next size have had no answer.
    probes: u8,
}

impl PathSize {
    pub fn new(most: usize) -> Self {
        Self {
            cells: most.min(ETHERNET_CELLS),
            most,
            losses: 0,
            suspect_cells: usize::MAX,
            counted_at: 0,
            retry_at: if most > ETHERNET_CELLS { 0 } else { NEVER },
            too_large: most + 1,
            probes: 0,
        }
    }

    /// The size to use now.
    #[inline]
    pub fn cells(&self) -> usize {
        self.cells
    }

    pub fn most(&self) -> usize {
        self.most
    }

    /// Called when a burst of `cells` has been sent. Returns the size of a probe to send after it,
    /// whose answer can take `timeout`.
    #[inline]
    pub fn after_burst(&mut self, now: Nanos, cells: usize, timeout: Nanos) -> Option<usize> {
        // Only traffic that fills datagrams would gain from larger ones.
        if now < self.retry_at || cells < self.cells {
            None
        } else {
            self.raise(now, cells, timeout)
        }
    }

    #[cold]
    fn raise(&mut self, now: Nanos, cells: usize, timeout: Nanos) -> Option<usize> {
        if self.probes == MAX_PROBES {
            self.on_probe_failed(now);
        }
        let size = self.candidate();
        // A connection that has never had more than one datagram to send does not ask for more room.
        (now >= self.retry_at && (cells > self.cells || self.is_searching())).then(|| {
            self.probes += 1;
            self.retry_at = now + timeout;
            size
        })
    }

    fn is_searching(&self) -> bool {
        self.probes > 0 || self.too_large <= self.most || self.cells < ETHERNET_CELLS
    }

    /// The next size to probe. The likeliest answers are tried before the search halves its range.
    fn candidate(&self) -> usize {
        let open = self.cells + 1..self.too_large;
        let likely = [ETHERNET_CELLS, self.most, ETHERNET_CELLS + 1];
        likely.into_iter().find(|size| open.contains(size)).unwrap_or(self.cells.midpoint(open.end))
    }

    /// The last probe was refused by the system, or has been lost too often.
    pub fn on_probe_failed(&mut self, now: Nanos) {
        self.too_large = self.candidate();
        self.go_on(now);
    }

    /// The peer has had a probe of this size.
    pub fn on_size_ack(&mut self, now: Nanos, cells: u64) {
        if self.probes > 0 && cells == self.candidate() as u64 {
            log_later!(Debug, "datagrams grow to {} cells", cells + 1);
            self.cells = cells as usize;
            self.go_on(now);
        }
    }

    /// Has the next size probed at once, or ends the search.
    fn go_on(&mut self, now: Nanos) {
        self.probes = 0;
        self.retry_at = now;
        if self.cells + 1 == self.too_large {
            (self.too_large, self.retry_at) = (self.most + 1, self.next_retry(now));
        }
    }

    fn next_retry(&self, now: Nanos) -> Nanos {
        match self.cells {
            cells if cells == self.most => NEVER,
            ..ETHERNET_CELLS => now + RETRY_AFTER,
            _ => now + RAISE_AFTER,
        }
    }

    /// `run` consecutive cells of a burst of `burst_cells` have arrived.
    #[inline]
    pub(super) fn on_delivered(&mut self, run: usize, burst_cells: usize) {
        let is_one_datagram = burst_cells <= self.cells;
        if (if is_one_datagram { burst_cells } else { run }) >= self.suspect_cells {
            self.losses = 0;
            self.suspect_cells = usize::MAX;
        }
    }

    /// Returns whether this loss has made the datagrams shrink.
    pub(super) fn on_lost(&mut self, burst_cells: usize, sent_at: Nanos, now: Nanos) -> bool {
        let cells = burst_cells.min(self.cells);
        // Losing the smallest datagram says nothing of size, and a round trip's losses count as
        // one.
        if cells <= 1 || sent_at <= self.counted_at {
            return false;
        }
        self.counted_at = now;
        self.suspect_cells = self.suspect_cells.min(cells);
        self.losses += 1;
        self.losses == MAX_LOSSES && self.shrink(now)
    }

    /// Has the loss of cells that were sent until `now` not count.
    pub(super) fn excuse_until(&mut self, now: Nanos) {
        self.counted_at = now;
    }

    /// Starts again, for a new path.
    pub(super) fn restart(&mut self, now: Nanos) {
        *self = Self { counted_at: now, ..Self::new(self.most) };
    }

    /// Steps down to the next size, and returns false if there is none.
    pub(super) fn shrink(&mut self, now: Nanos) -> bool {
        let failed = self.cells;
        let Some(cells) = FALLBACK_CELLS.into_iter().find(|&cells| cells < failed) else {
            return false;
        };
        log_later!(Debug, "datagrams shrink to {} cells", cells + 1);
        self.restart(now);
        self.cells = cells;
        // The size that has failed is tried again too, as ordinary loss may be to blame.
        self.too_large = failed + 1;
        self.retry_at = now;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lose(size: &mut PathSize, rounds: std::ops::Range<Nanos>) -> usize {
        for round in rounds {
            (0..3).for_each(|_| _ = size.on_lost(100, 2 * round + 1, 2 * round + 2));
        }
        size.cells()
    }

    #[test]
    fn five_rounds_of_loss_step_down_unless_that_size_gets_through_between() {
        let mut size = PathSize::new(168);
        assert_eq!(lose(&mut size, 0..4), 26);
        size.on_delivered(26, 100);
        assert_eq!(lose(&mut size, 4..8), 26);
        size.on_delivered(3, 3);
        assert_eq!([lose(&mut size, 8..9), lose(&mut size, 9..99)], [22, 1]);
        assert!(!size.shrink(200));
    }

    #[test]
    fn probes_find_any_size_and_the_usual_ones_in_few_steps() {
        for limit in 1..=168 {
            let (mut size, mut probes) = (PathSize::new(168), 0);
            while size.cells() > limit {
                size.shrink(0);
            }
            for now in 0..100 {
                let Some(cells) = size.after_burst(now, 1000, 2) else { continue };
                probes += 1;
                if cells <= limit {
                    size.on_size_ack(now, cells as u64);
                }
            }
            assert_eq!(size.cells(), limit);
            assert!(
                probes
                    <= match limit {
                        168 => 1,
                        26 => 6,
                        _ => 27,
                    },
                "{limit}: {probes}"
            );
        }
    }
}
