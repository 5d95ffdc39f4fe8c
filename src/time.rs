//! Time as the protocol sees it: a number that the caller passes in.

use std::time::Duration;

/// A span in nanoseconds, or a moment as the span since the endpoint's clock started.
pub(crate) type Nanos = u64;

pub(crate) const MICROSECOND: Nanos = 1_000;
pub(crate) const MILLISECOND: Nanos = 1_000_000;
pub(crate) const SECOND: Nanos = 1_000_000_000;

/// A deadline that never comes.
pub(crate) const NEVER: Nanos = Nanos::MAX;

/// Converts a user's duration. The cap, 73 years, keeps sums of spans from overflowing.
pub(crate) fn nanos(duration: Duration) -> Nanos {
    duration.as_nanos().min(1 << 61) as Nanos
}
