//! How long a cell that has been overtaken may still turn up: RACK's reordering window (RFC 8985,
//! section 6.2, step 4).
//!
//! It is zero until the path is seen to reorder, so that a path that keeps order has the quickest
//! repair.

use super::round_trip::RoundTrip;
use crate::time::{MILLISECOND, Nanos};

/// The RFC stops at one round trip. On a short path, jitter is often many times longer than that.
const SHORT_PATH_LIMIT: Nanos = 20 * MILLISECOND;

#[derive(Default)]
pub(super) struct Reordering {
    window: Nanos,
    /// Duplicates before this time are of resends that have been allowed for already.
    widened_until: Nanos,
}

impl Reordering {
    #[inline]
    pub fn window(&self) -> Nanos {
        self.window
    }

    /// A cell has arrived after one that was sent `extent` later.
    pub fn on_overtaken(&mut self, extent: Nanos, round_trip: &RoundTrip) {
        self.widen_to((2 * extent).max(round_trip.min() / 4), round_trip);
    }

    /// A cell was resent in vain, which does not tell how late its first copy was.
    pub fn on_duplicate(&mut self, now: Nanos, round_trip: &RoundTrip) {
        if now >= self.widened_until {
            self.widened_until = now + round_trip.smoothed();
            self.widen_to(self.window + round_trip.smoothed() / 4, round_trip);
        }
    }

    fn widen_to(&mut self, window: Nanos, round_trip: &RoundTrip) {
        self.window =
            self.window.max(window.max(1).min(SHORT_PATH_LIMIT.max(round_trip.smoothed())));
    }

    /// Paths change, so each loss narrows the window a little.
    pub fn on_loss_event(&mut self) {
        self.window -= self.window.div_ceil(16);
    }
}
