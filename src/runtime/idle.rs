//! What a wait does when a poll has found nothing: spin, yield or sleep.

use super::clock::Clock;
use crate::io::{MAX_NAP, Spin};
use crate::time::{MICROSECOND, MILLISECOND, Nanos, SECOND};

/// How an endpoint passes the time in a wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Waiting {
    /// Spins for 300 µs, then sleeps. It gives way when other threads need the core.
    #[default]
    SpinThenSleep,
    /// Never sleeps: the lowest latency after a pause, for a whole core.
    Spin,
    /// Never spins: the least CPU, for a wake-up in each message's way.
    ///
    /// In a steady exchange it waits in the read itself, which is quicker. The first loss in such
    /// an exchange is repaired up to two of the kernel's ticks later. Timeouts, alarms and wakers
    /// are on time.
    Sleep,
}

/// Long enough to cover the first probe, which a sleep would round up to a millisecond.
const SPIN_TIME: Nanos = 300 * MICROSECOND;
/// While alone on the core, how often to offer it to others.
const YIELD_INTERVAL: Nanos = 40 * MICROSECOND;
/// A yield that takes this long has let another thread run.
const SHARED_YIELD: Nanos = 4 * MICROSECOND;
/// One that takes this long has met a thread that keeps the core, and has cost a whole time slice. For a
/// while, waits then sleep in place of yielding, as a sleeper gets the core back when its message comes.
pub(super) const HOGGED_YIELD: Nanos = MILLISECOND;
/// That while grows each time that the core turns out to be still hogged, within the last of these times.
const FIRST_HOGGED_TIME: Nanos = 16 * MILLISECOND;
const MAX_HOGGED_TIME: Nanos = SECOND;
const STILL_HOGGED_TIME: Nanos = 100 * MILLISECOND;
/// Such a wait spins for this long first, which outlasts a peer's wake-up. So two peers go at full speed
/// whenever both have a core.
const HOGGED_SPIN_TIME: Nanos = 30 * MICROSECOND;
/// That is futile if the peer needs this very core. Each futile spin in a row doubles the number of waits
/// that then have none, up to this.
const MAX_SKIPPED_SPINS: u32 = 63;
/// A slow yield adds this to the crowding, and a quick one takes 1 off. The core counts as shared
/// from the second slow yield, since one can be a mere interrupt.
const SLOW_YIELD_WEIGHT: u32 = 3;
const MAX_CROWDING: u32 = 12;

pub(crate) struct Idler {
    waiting: Waiting,
    /// When the current stretch without work began, and when to yield next in it.
    stretch: Option<(Nanos, Nanos)>,
    /// How often yields have lately let another thread run.
    crowding: u32,
    hog: Hog,
}

/// What is known of a thread that keeps this core.
#[derive(Default)]
struct Hog {
    /// Until when it is taken to be there, and how long that is after it was last met.
    until: Nanos,
    time: Nanos,
    /// Whether the current stretch is still spinning.
    is_spinning: bool,
    /// How many more stretches are to have no spin, and how many after the next futile one.
    skips: u32,
    next_skips: u32,
}

impl Hog {
    fn on_met(&mut self, now: Nanos) {
        let has_stayed = self.time > 0 && now < self.until + STILL_HOGGED_TIME;
        self.time = if has_stayed { MAX_HOGGED_TIME.min(8 * self.time) } else { FIRST_HOGGED_TIME };
        self.until = now + self.time;
    }

    /// Whether a stretch that has `lasted` so long is to go on spinning.
    fn allows_spin(&mut self, is_new: bool, lasted: Nanos) -> bool {
        if is_new {
            // The last stretch has ended in work if it was still spinning.
            if self.is_spinning {
                self.next_skips = 0;
            }
            self.is_spinning = self.skips == 0;
            self.skips = self.skips.saturating_sub(1);
        } else if self.is_spinning && lasted >= HOGGED_SPIN_TIME {
            self.is_spinning = false;
            self.skips = self.next_skips;
            self.next_skips = MAX_SKIPPED_SPINS.min(2 * self.next_skips + 1);
        }
        self.is_spinning
    }
}

impl Idler {
    pub fn new(waiting: Waiting, clock: &Clock) -> Self {
        let waiting = if clock.is_simulated() { Waiting::Sleep } else { waiting };
        Self { waiting, stretch: None, crowding: 0, hog: Hog::default() }
    }

    #[inline]
    pub fn on_work(&mut self) {
        self.stretch = None;
    }

    /// How the next poll is to treat a read that finds nothing.
    #[inline]
    pub fn next_read(&self) -> Spin {
        match self.stretch {
            _ if self.waiting == Waiting::Sleep || self.crowding > SLOW_YIELD_WEIGHT => Spin::No,
            None => Spin::Next,
            Some(_) => Spin::Now,
        }
    }

    /// Whether a sleep may be a nap, if the program wants to be woken `within` this time. An
    /// endpoint that also spins would lose more by giving up its connected socket.
    pub fn may_nap(&self, within: Nanos) -> bool {
        self.waiting == Waiting::Sleep && within > MAX_NAP
    }

    /// Spins once, or returns false if it is time to sleep.
    #[inline]
    pub fn spin(&mut self, now: Nanos, clock: &Clock) -> bool {
        let is_new = self.stretch.is_none();
        let (since, yield_at) = self.stretch.get_or_insert((now, now + YIELD_INTERVAL));
        let keeps_spinning = match self.waiting {
            Waiting::SpinThenSleep if now < self.hog.until => {
                return self.hog.allows_spin(is_new, now - *since);
            }
            Waiting::SpinThenSleep => now - *since < SPIN_TIME,
            Waiting::Spin => true,
            Waiting::Sleep => false,
        };
        if keeps_spinning && (self.crowding > SLOW_YIELD_WEIGHT || now >= *yield_at) {
            let before = clock.now();
            std::thread::yield_now();
            let after = clock.now();
            *yield_at = after + YIELD_INTERVAL;
            let away = after - before;
            self.crowding = if away > SHARED_YIELD {
                (self.crowding + SLOW_YIELD_WEIGHT).min(MAX_CROWDING)
            } else {
                self.crowding.saturating_sub(1)
            };
            if away > HOGGED_YIELD {
                self.hog.on_met(after);
            }
        }
        keeps_spinning
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn beside_a_hog_a_wait_spins_only_while_that_ends_in_work() {
        let mut hog = Hog::default();
        let mut spins = |lasted| {
            let mut wait = || hog.allows_spin(true, 0).then(|| hog.allows_spin(false, lasted));
            (0..1000).filter_map(|_| wait()).count()
        };
        assert_eq!(spins(HOGGED_SPIN_TIME / 2), 1000);
        assert!((10..30).contains(&spins(HOGGED_SPIN_TIME)));
        assert!(spins(HOGGED_SPIN_TIME / 2) >= 1000 - MAX_SKIPPED_SPINS as usize);
    }

    #[test]
    fn only_a_hog_that_stays_is_avoided_for_long() {
        let mut hog = Hog::default();
        (0..10).for_each(|_| hog.on_met(hog.until + MILLISECOND));
        assert_eq!(hog.time, MAX_HOGGED_TIME);
        hog.on_met(hog.until + SECOND);
        assert_eq!(hog.time, FIRST_HOGGED_TIME);
    }
}
