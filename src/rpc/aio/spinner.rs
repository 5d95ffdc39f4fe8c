//! Whether an endpoint's task that has found nothing to do polls again or sleeps.

use std::time::{Duration, Instant};

/// Covers a peer's wake-up and a short procedure, on one host or across a switch.
pub(super) const DEFAULT_SPIN: Duration = Duration::from_micros(100);
/// After this many futile spins, only one pause in 256 begins with a spin.
const MAX_MISSES: u32 = 8;

/// Spins after work, for as long as spins find more work. They find none if calls are rare, or the
/// peer is far away or needs this very core. Each futile spin multiplies the number of pauses that
/// then go by without a spin.
pub(super) struct Spinner {
    time: Duration,
    phase: Phase,
    misses: u32,
    /// How many more pauses are to have no spin.
    skips: u32,
}

#[derive(Clone, Copy)]
enum Phase {
    Working,
    SpinningSince(Instant),
    Resting,
}

impl Spinner {
    pub fn new(time: Duration) -> Self {
        Self { time, phase: Phase::Resting, misses: 0, skips: 0 }
    }

    pub fn on_work(&mut self) {
        if let Phase::SpinningSince(_) = std::mem::replace(&mut self.phase, Phase::Working) {
            self.misses = self.misses.saturating_sub(1);
        }
    }

    /// Whether to poll again, after a poll that has found nothing.
    pub fn spins(&mut self, now: impl FnOnce() -> Instant) -> bool {
        self.phase = match self.phase {
            Phase::Working if self.skips == 0 && !self.time.is_zero() => {
                Phase::SpinningSince(now())
            }
            Phase::Working => {
                self.skips = self.skips.saturating_sub(1);
                Phase::Resting
            }
            Phase::SpinningSince(since) if now() - since >= self.time => {
                // A miss outweighs a hit, since it has cost the whole time.
                self.misses = (self.misses + 2).min(MAX_MISSES);
                self.skips = (1 << self.misses) - 1;
                Phase::Resting
            }
            same => same,
        };
        matches!(self.phase, Phase::SpinningSince(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 2,000 pauses of this length begin with a spin.
    fn spins(spinner: &mut Spinner, pause: Duration) -> usize {
        let start = Instant::now();
        let mut has_spun = || {
            spinner.on_work();
            let has_spun = spinner.spins(|| start);
            assert_eq!(spinner.spins(|| start + pause), has_spun && pause < DEFAULT_SPIN);
            has_spun
        };
        (0..2000).filter(|_| has_spun()).count()
    }

    #[test]
    fn it_spins_only_while_that_ends_in_work() {
        let mut spinner = Spinner::new(DEFAULT_SPIN);
        assert!(!spinner.spins(Instant::now), "there has been no work");
        assert_eq!(spins(&mut spinner, DEFAULT_SPIN / 2), 2000);
        assert!(spins(&mut spinner, DEFAULT_SPIN * 2) < 20);
        assert!(spins(&mut spinner, DEFAULT_SPIN / 2) > 2000 - 256);
        assert_eq!(spins(&mut Spinner::new(Duration::ZERO), Duration::ZERO), 0);
    }
}
