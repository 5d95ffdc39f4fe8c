//! Pauses that double, and differ between clients so that they do not all come back at once.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(10);
const LONGEST: Duration = Duration::from_secs(2);

pub(super) struct Backoff(Duration);

impl Backoff {
    pub fn new() -> Self {
        Self(FIRST)
    }

    /// The next pause, which is from half of the current length to all of it.
    pub fn next(&mut self) -> Duration {
        let pause = self.0.mul_f64(0.5 + crate::random::rng().f64() / 2.0);
        self.0 = (2 * self.0).min(LONGEST);
        pause
    }
}
