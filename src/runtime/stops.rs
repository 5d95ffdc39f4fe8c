//! Noticing that the whole process has been stopped, as by a signal, a debugger or a paused machine.
//!
//! A request is given the time at which it is read. While the process runs, the program or the keeper
//! reads it soon after it comes. One that is found after a stop may have come at any time during that.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::time::{MILLISECOND, Nanos};

/// With no sign of life for this long, which is four of the keeper's rounds, the process was stopped.
const SHORTEST_STOP: Nanos = 100 * MILLISECOND;
/// Requests that come within this time of each other can be given the later one's time.
const MARGIN: Nanos = MILLISECOND;

/// The latest stop of the process, as one endpoint has seen it.
pub(crate) struct Stops {
    /// When the endpoint was last known to be able to read.
    running_at: AtomicU64,
    began_at: AtomicU64,
    /// By this time, all that came during the stop has been read.
    caught_up_at: AtomicU64,
}

impl Stops {
    pub(super) fn new(now: Nanos) -> Self {
        Self { running_at: now.into(), began_at: 0.into(), caught_up_at: 0.into() }
    }

    /// Called before the endpoint reads.
    #[inline(always)]
    pub(super) fn on_read(&self, now: Nanos) {
        let before = self.running_at.load(Relaxed);
        self.running_at.store(now, Relaxed);
        if now > before + SHORTEST_STOP {
            self.began_at.store(before, Relaxed);
            // Under overload no read finds nothing, and new requests must not count as old for ever.
            self.caught_up_at.store(now + SHORTEST_STOP, Relaxed);
        }
    }

    /// Called when a read has found nothing.
    #[inline(always)]
    pub(super) fn on_drained(&self, now: Nanos) {
        if now + MARGIN < self.caught_up_at.load(Relaxed) {
            self.caught_up_at.store(now + MARGIN, Relaxed);
        }
    }

    /// Called by the keeper, which can vouch for a program that sleeps in the endpoint. Returns false
    /// after a stop, which the endpoint must then be woken to see.
    pub(super) fn on_visit(&self, now: Nanos) -> bool {
        let is_in_time = now <= self.running_at.load(Relaxed) + SHORTEST_STOP;
        if is_in_time {
            self.running_at.fetch_max(now, Relaxed);
        }
        is_in_time
    }

    /// The earliest that a request can have come which was read at `read_at`.
    pub fn earliest_arrival(&self, read_at: Nanos) -> Nanos {
        if read_at <= self.caught_up_at.load(Relaxed) {
            read_at.min(self.began_at.load(Relaxed))
        } else {
            read_at
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_found_just_after_a_stop_counts_from_its_beginning() {
        let (stops, millis) = (Stops::new(0), |count| count * MILLISECOND);
        // The program sleeps for a second while the keeper runs.
        assert!((1..=40).all(|round| stops.on_visit(millis(25 * round))));
        stops.on_read(millis(1010));
        assert_eq!(stops.earliest_arrival(millis(1010)), millis(1010));

        assert!(!stops.on_visit(millis(4000)) && !stops.on_visit(millis(4025)));
        stops.on_read(millis(4030));
        stops.on_drained(millis(4040));
        let arrivals = [900, 4030, 4040, 4050].map(|at| stops.earliest_arrival(millis(at)));
        assert_eq!(arrivals, [900, 1010, 1010, 4050].map(millis));
    }
}
