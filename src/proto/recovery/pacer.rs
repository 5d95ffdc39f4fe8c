//! Pacing (RFC 9002, section 7.7): a window leaves over a whole round trip, and not in one burst
//! that would overflow a shallow queue.

use crate::time::{MICROSECOND, Nanos};

/// Cells leave in bursts of about this much time's worth, and of two datagrams at least. They then
/// share a system call. Linux's TCP does the same, and loses more than its share at a full queue
/// beside a sender that is smoother.
const QUANTUM_TIME: Nanos = 1000 * MICROSECOND;
const MAX_QUANTUM_DATAGRAMS: usize = 8;
/// How much unused time is saved up. A sleep can last a millisecond longer than it was meant to.
const MAX_SAVED: Nanos = 1250 * MICROSECOND;

/// The rate: so many cells in each round trip.
#[derive(Clone, Copy)]
pub(super) struct Rate {
    pub cells: u64,
    pub time: Nanos,
}

impl Rate {
    /// The cells of one burst, in whole datagrams. A round trip has at least five.
    pub fn quantum(self, datagram: usize) -> usize {
        let datagrams = (self.cells * QUANTUM_TIME / self.time) as usize / datagram;
        let most = (self.cells as usize / 5 / datagram).clamp(1, MAX_QUANTUM_DATAGRAMS);
        datagrams.max(2).min(most) * datagram
    }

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
    /// How many cells may go now. A sender that is not in debt may always send a `quantum`.
    pub fn allowance(&self, now: Nanos, rate: Rate, quantum: usize) -> usize {
        let Some(saved) = now.checked_sub(self.free_at) else { return 0 };
        quantum + (saved.min(rate.max_saved()) * rate.cells / rate.time) as usize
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
                bursts.push(pacer.allowance(now, rate, 250));
                pacer.on_sent(now, bursts[bursts.len() - 1], rate);
            }
            assert_eq!(bursts[0], 1500);
            assert!(bursts[1..].iter().all(|&cells| cells <= longest_burst));
            assert!(bursts[1..].iter().sum::<usize>().abs_diff(100_000) < 300);
        }
    }
}
