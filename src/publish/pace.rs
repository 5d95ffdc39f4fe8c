//! How many replaceable messages may be on their way to a subscriber.
//!
//! What has been sent cannot be replaced, and grows old while it waits for the subscriber's handler. But too
//! few on their way would starve a quick subscriber on a long path. So the window follows delay, as TCP Vegas
//! does: it grows while the last message of a full window is confirmed about as soon as any ever was.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

const MIN_WINDOW: usize = 2;
const MAX_WINDOW: usize = 1 << 16;

pub(super) struct Pace {
    window: usize,
    /// The places of the unconfirmed messages among all requests to the peer.
    unconfirmed: VecDeque<u64>,
    round: Option<Round>,
    /// The shortest time that a confirmation has taken.
    base: Duration,
}

/// The wait for all of a window that was full.
struct Round {
    began_at: Instant,
    last_place: u64,
    /// The most messages that have been confirmed at once.
    burst: usize,
}

impl Pace {
    pub fn new() -> Self {
        Self { window: MIN_WINDOW, unconfirmed: VecDeque::new(), round: None, base: Duration::MAX }
    }

    pub fn on_sent(&mut self, place: u64) {
        self.unconfirmed.push_back(place);
    }

    /// Whether it must be told of confirmations as soon as they come, because it is timing them.
    #[inline]
    pub fn is_timing(&self) -> bool {
        self.round.is_some()
    }

    /// Says that the peer has `confirmed` so many requests.
    pub fn on_confirmed(&mut self, confirmed: u64, now: impl Fn() -> Instant) {
        let mut count = 0;
        while self.unconfirmed.front().is_some_and(|&place| place <= confirmed) {
            self.unconfirmed.pop_front();
            count += 1;
        }
        if let Some(round) = &mut self.round {
            round.burst = round.burst.max(count);
        }
        if let Some(round) = self.round.take_if(|round| round.last_place <= confirmed) {
            self.adjust(now() - round.began_at, round.burst);
        }
    }

    /// Whether another message may be sent.
    pub fn has_room(&mut self, now: impl Fn() -> Instant) -> bool {
        let has_room = self.unconfirmed.len() < self.window;
        if let (false, None, Some(&last_place)) = (has_room, &self.round, self.unconfirmed.back()) {
            self.round = Some(Round { began_at: now(), last_place, burst: 0 });
        }
        has_room
    }

    fn adjust(&mut self, took: Duration, burst: usize) {
        // With the least window there is next to no queue, so the path itself may have become longer.
        let base = if self.window == MIN_WINDOW { self.base.saturating_mul(2) } else { self.base };
        self.base = took.min(base);
        let share = (self.base.as_secs_f64() / took.as_secs_f64()).min(1.0);
        let by_delay = (1.5 * share * self.window as f64).round() as usize;
        // A subscriber that takes many at once has only been waiting for its turn on a core.
        let by_burst = if burst > 1 { 2 * burst } else { 0 };
        self.window = by_delay.max(by_burst).clamp(MIN_WINDOW, MAX_WINDOW);
    }
}
