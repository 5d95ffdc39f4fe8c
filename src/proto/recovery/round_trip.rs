//! The round-trip estimate, smoothed as in RFC 6298.

use crate::time::{MICROSECOND, MILLISECOND, Nanos, SECOND};

/// The range of the guess that stands in for the round trip until there is a sample.
const MIN_GUESS: Nanos = MILLISECOND;
const MAX_GUESS: Nanos = SECOND;
/// The least that a timeout allows for variation.
const GRANULARITY: Nanos = 50 * MICROSECOND;

pub(super) struct RoundTrip {
    smoothed: Nanos,
    variation: Nanos,
    /// The shortest sample, once there is one.
    min: Option<Nanos>,
    /// The guess, which is from before this side had sent anything that could fill a queue.
    unloaded: Nanos,
}

impl RoundTrip {
    pub fn new(guess: Nanos) -> Self {
        Self {
            smoothed: guess.clamp(MIN_GUESS, MAX_GUESS),
            variation: guess.min(MAX_GUESS) / 8,
            min: None,
            unloaded: guess,
        }
    }

    #[inline]
    pub fn record(&mut self, sample: Nanos) {
        *self = match self.min {
            None => Self { smoothed: sample, variation: sample / 2, min: Some(sample), ..*self },
            Some(min) => {
                // One pause of the peer must not slow loss recovery for the next fifty trips.
                let sample = sample.min(4 * self.smoothed + GRANULARITY);
                Self {
                    smoothed: (7 * self.smoothed + sample) / 8,
                    variation: (3 * self.variation + self.smoothed.abs_diff(sample)) / 4,
                    min: Some(min.min(sample)),
                    ..*self
                }
            }
        };
    }

    pub fn measured(&self) -> Option<Nanos> {
        self.min.and(Some(self.smoothed))
    }

    #[inline]
    pub fn smoothed(&self) -> Nanos {
        self.smoothed
    }

    /// The shortest sample, or 0 before the first.
    pub fn min(&self) -> Nanos {
        self.min.unwrap_or(0)
    }

    /// Whether round trips take so much longer than they can that the path must have a queue.
    pub fn shows_queue(&self) -> bool {
        self.smoothed > self.min().min(self.unloaded) * 5 / 4 + MILLISECOND
    }

    /// The longest that a round trip is expected to take.
    #[inline]
    pub fn longest(&self) -> Nanos {
        self.smoothed + (4 * self.variation).max(GRANULARITY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimate_settles_near_the_round_trip_and_one_long_pause_moves_it_little() {
        let mut round_trip = RoundTrip::new(80 * MILLISECOND);
        assert_eq!((round_trip.longest(), round_trip.measured()), (120 * MILLISECOND, None));
        (0..100).for_each(|_| round_trip.record(10 * MICROSECOND));
        assert_eq!(round_trip.longest(), 60 * MICROSECOND);
        round_trip.record(1000 * MILLISECOND);
        assert_eq!(round_trip.longest(), 100 * MICROSECOND);
        assert_eq!(round_trip.min(), 10 * MICROSECOND);
    }
}
