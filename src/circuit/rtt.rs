//! The round-trip estimate, smoothed as in RFC 6298.

use crate::time::{MICROSECOND, MILLISECOND, Nanos};

/// The longest that a polling receiver holds an acknowledgement for a datagram to carry.
pub(crate) const ACK_DELAY: Nanos = 100 * MICROSECOND;

const ASSUMED: Nanos = MILLISECOND;
const MIN_SLACK: Nanos = 50 * MICROSECOND;

#[derive(Default)]
pub(crate) struct RoundTrip {
    smoothed: Option<Nanos>,
    variation: Nanos,
    least: Nanos,
}

impl RoundTrip {
    #[inline]
    pub fn record(&mut self, sample: Nanos) {
        *self = match self.smoothed {
            None => Self { smoothed: Some(sample), variation: sample / 2, least: sample },
            Some(smoothed) => {
                // One pause of the peer must not slow loss recovery for the next fifty trips.
                let sample = sample.min(4 * smoothed + MIN_SLACK);
                Self {
                    smoothed: Some((7 * smoothed + sample) / 8),
                    variation: (3 * self.variation + smoothed.abs_diff(sample)) / 4,
                    least: self.least.min(sample),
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

    pub fn least(&self) -> Nanos {
        self.least
    }

    /// How long to wait for an acknowledgement before asking for one.
    #[inline]
    pub fn patience(&self) -> Nanos {
        self.smoothed() + (4 * self.variation).max(MIN_SLACK) + ACK_DELAY
    }
}
