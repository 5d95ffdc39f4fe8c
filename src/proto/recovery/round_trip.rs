//! The round-trip estimate, smoothed as in RFC 6298.

use super::acks::ACK_DELAY;
use crate::time::{MICROSECOND, MILLISECOND, Nanos};

/// Stands in for the round trip until there is a sample.
const ASSUMED: Nanos = MILLISECOND;
/// The least that a timeout allows for variation.
const GRANULARITY: Nanos = 50 * MICROSECOND;

#[derive(Default)]
pub(super) struct RoundTrip {
    smoothed: Option<Nanos>,
    variation: Nanos,
    min: Nanos,
}

impl RoundTrip {
    #[inline]
    pub fn record(&mut self, sample: Nanos) {
        *self = match self.smoothed {
            None => Self { smoothed: Some(sample), variation: sample / 2, min: sample },
            Some(smoothed) => {
                // One pause of the peer must not slow loss recovery for the next fifty trips.
                let sample = sample.min(4 * smoothed + GRANULARITY);
                Self {
                    smoothed: Some((7 * smoothed + sample) / 8),
                    variation: (3 * self.variation + smoothed.abs_diff(sample)) / 4,
                    min: self.min.min(sample),
                }
            }
        };
    }

    pub fn measured(&self) -> Option<Nanos> {
        self.smoothed
    }

    #[inline]
    pub fn smoothed(&self) -> Nanos {
        self.smoothed.unwrap_or(ASSUMED)
    }

    /// The shortest sample, or 0 before the first.
    pub fn min(&self) -> Nanos {
        self.min
    }

    /// How long to wait for an acknowledgement before asking for one (RFC 9002, section 6.2.1).
    #[inline]
    pub fn probe_timeout(&self) -> Nanos {
        self.smoothed() + (4 * self.variation).max(GRANULARITY) + ACK_DELAY
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_timeout_settles_near_the_round_trip_and_one_long_pause_moves_it_little() {
        let mut round_trip = RoundTrip::default();
        (0..100).for_each(|_| round_trip.record(10 * MICROSECOND));
        assert_eq!(round_trip.probe_timeout(), 160 * MICROSECOND);
        round_trip.record(1000 * MILLISECOND);
        assert_eq!(round_trip.probe_timeout(), 200 * MICROSECOND);
        assert_eq!(round_trip.min(), 10 * MICROSECOND);
    }
}
