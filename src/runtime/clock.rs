//! The real clock, or a simulation's.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::keeper;
use crate::time::{Nanos, SECOND, nanos};

#[derive(Clone, Debug)]
pub(crate) struct Clock {
    origin: Instant,
    simulated: Option<Arc<AtomicU64>>,
}

impl Clock {
    pub fn real() -> Self {
        Self { origin: Instant::now(), simulated: None }
    }

    /// A clock that shows whatever the simulation stores in `now`.
    pub fn simulated(now: Arc<AtomicU64>) -> Self {
        Self { origin: Instant::now(), simulated: Some(now) }
    }

    #[inline]
    pub fn now(&self) -> Nanos {
        match &self.simulated {
            None => {
                let elapsed = self.origin.elapsed();
                elapsed.as_secs() * SECOND + Nanos::from(elapsed.subsec_nanos())
            }
            Some(now) => now.load(Ordering::Relaxed),
        }
    }

    /// A number that changes as time passes, and costs only a load to read. The keeper changes it
    /// at each of its rounds, and in a simulation it is the time itself.
    #[inline(always)]
    pub fn beats(&self) -> &AtomicU64 {
        self.simulated.as_deref().unwrap_or(&keeper::BEATS)
    }

    /// Has the [beats](Self::beats) change within a few milliseconds from now.
    #[inline]
    pub fn beat_quickly(&self) {
        if self.simulated.is_none() {
            keeper::beat_quickly();
        }
    }

    /// Simulated time passes only during a sleep, so spinning there would never end.
    pub fn is_simulated(&self) -> bool {
        self.simulated.is_some()
    }

    pub fn to_instant(&self, time: Nanos) -> Instant {
        self.origin + Duration::from_nanos(time)
    }

    pub fn to_nanos(&self, instant: Instant) -> Nanos {
        nanos(instant.saturating_duration_since(self.origin))
    }
}
