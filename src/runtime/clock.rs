//! The real clock, or a simulation's.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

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

    /// A number that changes at least at each tick of the system's scheduler, which is every 1 to
    /// 10 ms. Where the system has a coarse clock, it costs a fraction of [`Self::now`].
    #[inline]
    pub fn tick(&self) -> u64 {
        #[cfg(any(target_os = "linux", target_os = "freebsd"))]
        if self.simulated.is_none() {
            let time = rustix::time::clock_gettime(rustix::time::ClockId::MonotonicCoarse);
            return time.tv_sec as u64 * SECOND + time.tv_nsec as u64;
        }
        self.now() / crate::time::MILLISECOND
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
