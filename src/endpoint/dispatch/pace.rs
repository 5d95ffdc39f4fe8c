//! Noticing that a poll's time is up, without reading the clock for every handler.
//!
//! The clock costs as much as a quick handler, so it is read after 1, 2, 4... messages and then
//! after every 128th. Handlers can turn slow between two such reads. So after each one there is a
//! look at the clock's [beat](Clock::beats), which costs one load, and the clock is read if that
//! has moved.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::runtime::Clock;
use crate::time::Nanos;

const MAX_UNTIMED: usize = 128;
/// Up to this many handlers may run between two reads of the clock with only the slow beat.
const MAX_UNWATCHED: usize = 4;

pub(super) struct Pace {
    clock: Clock,
    stop_at: Nanos,
    /// How many messages have been handled, and at which count to read the clock next.
    done: usize,
    time_at: usize,
    /// The count of beats at the last reading of the clock.
    beats: u64,
}

/// What a loop over handlers needs of its pace.
#[derive(Clone, Copy)]
pub(super) struct BeatWatch<'a>(&'a AtomicU64, u64);

impl BeatWatch<'_> {
    /// One for a single handler, after which nobody looks at it.
    #[inline(always)]
    pub fn unused() -> Self {
        static STILL: AtomicU64 = AtomicU64::new(0);
        Self(&STILL, 0)
    }

    /// Whether time may be up, so that it is time for another [`Pace::allowance`].
    #[inline(always)]
    pub fn has_moved(self) -> bool {
        self.0.load(Ordering::Relaxed) != self.1
    }
}

impl Pace {
    #[inline]
    pub fn new(clock: &Clock, stop_at: Nanos) -> Self {
        Self { clock: clock.clone(), stop_at, done: 0, time_at: 1, beats: 0 }
    }

    /// How many messages may be handled before asking again, or `None` if time is up. The first
    /// always may. A caller that handles many must also look at the [`Self::watch`] after each.
    #[inline]
    pub fn allowance(&mut self) -> Option<usize> {
        if self.done >= self.time_at || self.done > 0 && self.watch().has_moved() {
            self.beats = self.clock.beats().load(Ordering::Relaxed);
            if self.clock.now() >= self.stop_at {
                return None;
            }
            self.time_at = self.done + self.done.min(MAX_UNTIMED);
            if self.done > MAX_UNWATCHED {
                self.clock.beat_quickly();
            }
        }
        Some(self.time_at - self.done)
    }

    #[inline]
    pub fn count(&mut self, messages: usize) {
        self.done += messages;
    }

    #[inline(always)]
    pub fn watch(&self) -> BeatWatch<'_> {
        BeatWatch(self.clock.beats(), self.beats)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::time::MILLISECOND;

    #[test]
    fn however_many_quick_handlers_come_first_the_first_slow_one_is_noticed() {
        for quick in 0..600 {
            let now = Arc::new(AtomicU64::new(0));
            let mut pace = Pace::new(&Clock::simulated(Arc::clone(&now)), MILLISECOND);
            while pace.allowance().is_some() {
                if pace.done >= quick {
                    now.fetch_add(10 * MILLISECOND, Ordering::Relaxed);
                }
                pace.count(1);
            }
            assert_eq!(pace.done, quick + 1);
        }
    }
}
