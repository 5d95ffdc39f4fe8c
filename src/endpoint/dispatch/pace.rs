//! Noticing that a poll's time is up, without reading the clock for every handler.
//!
//! The clock costs as much as a quick handler, so it is read after 1, 2, 4... messages and then after
//! every 128th. Handlers can turn slow between two such reads. So after every fourth there is a
//! look at the scheduler's tick, which is much cheaper, and the clock is read if that has moved.

use crate::runtime::Clock;
use crate::time::Nanos;

const MAX_UNTIMED: usize = 128;
pub(super) const MAX_UNWATCHED: usize = 4;

pub(super) struct Pace {
    clock: Clock,
    stop_at: Nanos,
    /// How many messages have been handled.
    done: usize,
    /// The counts at which to read the clock, and to look at its tick.
    time_at: usize,
    watch_at: usize,
    /// The tick at the last reading of the clock.
    tick: u64,
}

impl Pace {
    pub fn new(clock: &Clock, stop_at: Nanos) -> Self {
        Self { clock: clock.clone(), stop_at, done: 0, time_at: 1, watch_at: 1, tick: 0 }
    }

    /// How many messages may be handled before asking again, or `None` if time is up. The first
    /// always may. A caller that handles many must also ask [`Self::has_ticked`] as it goes.
    #[inline]
    pub fn allowance(&mut self) -> Option<usize> {
        if self.done >= self.watch_at {
            if self.done >= self.time_at || self.has_ticked() {
                self.tick = self.clock.tick();
                (self.clock.now() < self.stop_at).then_some(())?;
                self.time_at = self.done + self.done.min(MAX_UNTIMED);
            }
            self.watch_at = self.time_at.min((self.done + 1).next_multiple_of(MAX_UNWATCHED));
        }
        Some(self.time_at - self.done)
    }

    /// How many messages have been handled. The tick is due at each multiple of [`MAX_UNWATCHED`].
    #[inline(always)]
    pub fn done(&self) -> usize {
        self.done
    }

    #[inline]
    pub fn count(&mut self, messages: usize) {
        self.done += messages;
    }

    /// Whether time may be up, so that it is time for another [`Self::allowance`].
    #[inline(never)]
    pub fn has_ticked(&self) -> bool {
        self.clock.tick() != self.tick
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU64, Ordering};

    use super::*;
    use crate::time::MILLISECOND;

    #[test]
    fn however_many_quick_handlers_come_first_only_a_few_slow_ones_follow() {
        for quick in 0..600 {
            let now = Arc::new(AtomicU64::new(0));
            let (mut pace, mut slow) =
                (Pace::new(&Clock::simulated(Arc::clone(&now)), MILLISECOND), 0);
            while pace.allowance().is_some() {
                if pace.done >= quick {
                    now.fetch_add(10 * MILLISECOND, Ordering::Relaxed);
                    slow += 1;
                }
                pace.count(1);
            }
            assert!((1..=MAX_UNWATCHED).contains(&slow), "{slow} after {quick}");
        }
    }
}
