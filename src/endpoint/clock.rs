//! An endpoint's time, for threads that do not have the endpoint.

use std::time::Instant;

/// Reads an endpoint's time from any thread: the real one, or that of its
/// [simulated network](crate::sim). It comes from [`Context::clock`](crate::Context::clock).
#[derive(Clone, Debug)]
pub struct Clock(pub(super) crate::runtime::Clock);

impl Clock {
    /// As [`Context::now`](crate::Context::now).
    pub fn now(&self) -> Instant {
        self.0.to_instant(self.0.now())
    }
}
