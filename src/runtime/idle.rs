//! What a wait does when a poll has found nothing: spin, yield or sleep.

use super::clock::Clock;
use crate::io::{MAX_NAP, Spin};
use crate::time::{MICROSECOND, MILLISECOND, Nanos};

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
/// One that takes this long has met a thread that keeps the core. A sleeper gets it back sooner.
const HOGGED_YIELD: Nanos = MILLISECOND;
const MAX_SPIN_BAN: Nanos = 50 * MILLISECOND;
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
    /// Spinning is off until then, as another thread has kept the core.
    no_spin_until: Nanos,
}

impl Idler {
    pub fn new(waiting: Waiting, clock: &Clock) -> Self {
        let waiting = if clock.is_simulated() { Waiting::Sleep } else { waiting };
        Self { waiting, stretch: None, crowding: 0, no_spin_until: 0 }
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
        let (since, yield_at) = self.stretch.get_or_insert((now, now + YIELD_INTERVAL));
        let keeps_spinning = match self.waiting {
            Waiting::SpinThenSleep => now - *since < SPIN_TIME && now >= self.no_spin_until,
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
                self.no_spin_until = after + (8 * away).min(MAX_SPIN_BAN);
            }
        }
        keeps_spinning
    }
}
