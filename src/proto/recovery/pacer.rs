//! Pacing (RFC 9002, section 7.7): a window leaves over a whole round trip, and not in one burst
//! that would overflow a shallow queue.

use crate::time::{MICROSECOND, Nanos};

/// A sender that is not in debt may send this much time's worth, so that datagrams share a call.
const QUANTUM: Nanos = 250 * MICROSECOND;
/// How much unused time is saved up. A sleep can last a millisecond longer than it was meant to.
const MAX_SAVED: Nanos = 1250 * MICROSECOND;

/// The rate: so many cells in each round trip.
#[derive(Clone, Copy)]
pub(super) struct Rate {
    pub cells: u64,
    pub time: Nanos,
}

impl Rate {
    /// On a short path, acknowledgements end a sleep in time, and the queue is likely to be small.
    fn max_saved(self) -> Nanos {
        MAX_SAVED.min(self.time / 4)
    }
}

#[derive(Default)]
pub(super) struct Pacer {
    /// When all that has been sent would have left at the rate.
    free_at: Nanos,
    /// Whether that was in the future when the last cells were sent.
    was_in_debt: bool,
}

impl Pacer {
    /// How many cells may go now.
    pub fn allowance(&self, now: Nanos, rate: Rate) -> usize {
        let Some(saved) = now.checked_sub(self.free_at) else { return 0 };
        ((saved.min(rate.max_saved()) + QUANTUM.min(rate.time / 8)) * rate.cells)
            .div_ceil(rate.time) as usize
    }

    pub fn on_sent(&mut self, now: Nanos, cells: usize, rate: Rate) {
        let start = self.free_at.max(now.saturating_sub(rate.max_saved()));
        self.free_at = start + cells as u64 * rate.time / rate.cells;
        self.was_in_debt = self.free_at > now;
    }

    /// Whether a cell may go, as far as can be told without the time.
    #[inline]
    pub fn is_surely_free(&self) -> bool {
        !self.was_in_debt
    }

    pub fn free_at(&self) -> Nanos {
        self.free_at
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::{MILLISECOND, SECOND};

    #[test]
    fn the_rate_holds_whether_the_sender_spins_or_sleeps_and_a_pause_saves_up_little() {
        let rate = Rate { cells: 10_000, time: 10 * MILLISECOND };
        for (step, longest_burst) in [(MICROSECOND, 251), (MILLISECOND, 1250)] {
            let (mut pacer, mut bursts) = (Pacer::default(), Vec::new());
            for now in (SECOND..=SECOND + 100 * MILLISECOND).step_by(step as usize) {
                bursts.push(pacer.allowance(now, rate));
                pacer.on_sent(now, bursts[bursts.len() - 1], rate);
            }
            assert_eq!(bursts[0], 1500);
            assert!(bursts[1..].iter().all(|&cells| cells <= longest_burst));
            assert!(bursts[1..].iter().sum::<usize>().abs_diff(100_000) < 300);
        }
    }
}
