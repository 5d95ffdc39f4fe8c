//! HyStart++ (RFC 9406): slow start that ends when a queue builds, and not only when one overflows.
//!
//! The RFC judges a round by its shortest sample, and so sees a queue only in the round after the
//! one that has built it. Here each eight samples are judged by themselves, which is sooner. Its
//! limit on the growth for each acknowledgement is left out, as the pacer or the credit bounds
//! bursts.

use crate::time::{MILLISECOND, NEVER, Nanos};

// The constants of section 4.3.
const MIN_RTT_THRESHOLD: Nanos = 4 * MILLISECOND;
const MAX_RTT_THRESHOLD: Nanos = 16 * MILLISECOND;
const MIN_RTT_DIVISOR: Nanos = 8;
const RTT_SAMPLES: u32 = 8;
const CONSERVATIVE_GROWTH: f64 = 0.25;
const CONSERVATIVE_ROUNDS: u32 = 5;

#[derive(Clone, Copy)]
pub(super) struct HyStart {
    /// A round ends when a cell that was sent after this has arrived.
    round_start: Nanos,
    /// How many samples have not been judged yet, and the shortest of them.
    samples: u32,
    min_recent: Nanos,
    min_this_round: Nanos,
    min_last_round: Nanos,
    min_ever: Nanos,
    /// In conservative slow start: the round trip that began it, and how many rounds it has had.
    conservative: Option<(Nanos, u32)>,
}

impl HyStart {
    pub fn new() -> Self {
        Self {
            round_start: 0,
            samples: 0,
            min_recent: NEVER,
            min_this_round: NEVER,
            min_last_round: NEVER,
            min_ever: NEVER,
            conservative: None,
        }
    }

    /// Takes in the arrival of cells that were sent at `sent_at`. Returns by how much the window
    /// grows for each, or `None` if slow start is over.
    pub fn on_acked(&mut self, now: Nanos, sent_at: Nanos, sample: Option<Nanos>) -> Option<f64> {
        if sent_at >= self.round_start {
            self.min_last_round = std::mem::replace(&mut self.min_this_round, NEVER);
            self.round_start = now;
            self.conservative.iter_mut().for_each(|(_, rounds)| *rounds += 1);
        }
        if let Some(sample) = sample {
            self.min_recent = self.min_recent.min(sample);
            self.min_ever = self.min_ever.min(sample);
            self.min_this_round = self.min_this_round.min(sample);
            self.samples += 1;
        }
        if self.samples >= RTT_SAMPLES {
            let this = self.min_recent;
            let last = self.min_last_round;
            self.samples = 0;
            self.min_recent = NEVER;
            let threshold = (last / MIN_RTT_DIVISOR).clamp(MIN_RTT_THRESHOLD, MAX_RTT_THRESHOLD);
            self.conservative = match self.conservative {
                None => (this >= last.saturating_add(threshold)).then_some((this, 0)),
                // A round trip that falls again shows that the rise was only jitter.
                current => current.filter(|&(baseline, _)| this >= baseline),
            };
        }
        match self.conservative {
            None => Some(1.0),
            // A queue that has stood for a round, and is longer than the path, is no jitter.
            Some((baseline, 1..)) if baseline > 2 * self.min_ever => None,
            Some((_, rounds)) => (rounds < CONSERVATIVE_ROUNDS).then_some(CONSERVATIVE_GROWTH),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The growth at the end of each round, for rounds with these round trips in milliseconds.
    fn growth<const N: usize>(round_trips: [Nanos; N]) -> [Option<f64>; N] {
        let (mut hystart, mut now) = (HyStart::new(), 0);
        round_trips.map(|round_trip| {
            let sent_at = now;
            now += round_trip * MILLISECOND;
            (0..8).map(|_| hystart.on_acked(now, sent_at, Some(now - sent_at))).last().unwrap()
        })
    }

    #[test]
    fn a_rising_round_trip_slows_the_growth_and_then_ends_it_unless_it_falls_again() {
        let (full, slow) = (Some(1.0), Some(0.25));
        assert_eq!(
            growth([50, 55, 62, 62, 70, 80, 90, 99]),
            [full, full, slow, slow, slow, slow, slow, None]
        );
        assert_eq!(growth([50, 60, 50, 50]), [full, slow, full, full]);
        assert_eq!(growth([1, 6, 7]), [full, slow, None]);
    }
}
