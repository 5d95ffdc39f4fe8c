//! Asking a peer that owes us news for a status, with exponential backoff, like QUIC's probe
//! timeout (RFC 9002, section 6.2).

use std::collections::VecDeque;

use crate::time::{NEVER, Nanos, SECOND};
use crate::wire::{Lane, PerLane};

/// The backoff stops here, or at the timeout itself on a path that is longer.
const MAX_INTERVAL: Nanos = SECOND / 2;
/// An answer to an older probe is ignored. At the longest interval these span half a minute.
const MAX_REMEMBERED: usize = 64;

pub(super) struct Probes {
    /// The number of the last one sent.
    last: u16,
    /// When the latest were sent, back to the last that has been answered.
    unanswered: VecDeque<Nanos>,
    is_wanted: bool,
    /// When each lane's timer was started, or `NEVER` while it is stopped. Each has its own, so
    /// that progress in one does not hide a loss at the end of the other.
    waiting_since: PerLane<Nanos>,
    /// Timeouts since the last progress, and when the last one was.
    backoff: u32,
    timed_out_at: Nanos,
}

impl Probes {
    pub fn new() -> Self {
        Self {
            last: 0,
            unanswered: VecDeque::new(),
            is_wanted: false,
            waiting_since: PerLane::from_fn(|_| NEVER),
            backoff: 0,
            timed_out_at: 0,
        }
    }

    pub fn request(&mut self) {
        self.is_wanted = true;
    }

    #[inline]
    pub fn is_wanted(&self) -> bool {
        self.is_wanted
    }

    /// Numbers the probe that is wanted, and is about to go out.
    pub fn take(&mut self, at: Nanos) -> u16 {
        if self.unanswered.len() == MAX_REMEMBERED {
            self.unanswered.pop_front();
        }
        self.unanswered.push_back(at);
        self.is_wanted = false;
        self.last = self.last.wrapping_add(1);
        self.last
    }

    /// When the probe `echo` was sent, if this is its first answer. Any number of others may have
    /// followed it, so there are samples of the round trip however short the timeout is.
    pub fn on_echo(&mut self, echo: u16) -> Option<Nanos> {
        let later = usize::from(self.last.wrapping_sub(echo));
        let answered = self.unanswered.len().checked_sub(later)?;
        self.unanswered.drain(..answered).next_back()
    }

    /// Stops the timer of `lane` and resets the backoff, as the peer has told us something new.
    #[inline]
    pub fn on_progress(&mut self, lane: Lane) {
        (self.waiting_since[lane], self.backoff) = (NEVER, 0);
    }

    /// Has the timer of `lane` count from `now` at the latest, whenever it is [armed](Self::arm).
    #[inline(always)]
    pub fn start(&mut self, lane: Lane, now: Nanos) {
        self.waiting_since[lane] = self.waiting_since[lane].min(now);
    }

    /// Keeps the timer of each lane running while it `is_waiting`, and returns when one runs out.
    #[inline(always)]
    pub fn arm(
        &mut self,
        now: Nanos,
        is_waiting: PerLane<bool>,
        timeout: impl FnOnce() -> Nanos,
    ) -> Nanos {
        let since = |lane| if is_waiting[lane] { self.waiting_since[lane].min(now) } else { NEVER };
        self.waiting_since = PerLane::from_fn(since);
        let since = self.waiting_since.requests.min(self.waiting_since.replies);
        if since == NEVER {
            self.backoff = 0;
            return NEVER;
        }
        let timeout = timeout();
        since + (timeout.min(MAX_INTERVAL) << self.backoff).min(MAX_INTERVAL).max(timeout)
    }

    pub fn on_timeout(&mut self, now: Nanos) {
        self.waiting_since = PerLane::from_fn(|_| now);
        self.timed_out_at = now;
        self.backoff = (self.backoff + 1).min(16);
    }

    /// How many timeouts there have been since the last progress.
    #[inline]
    pub fn timeouts(&self) -> u32 {
        self.backoff
    }

    #[inline]
    pub fn timed_out_at(&self) -> Nanos {
        self.timed_out_at
    }

    pub fn trim(&mut self) {
        self.unanswered.shrink_to(4);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::MILLISECOND;

    const BOTH: PerLane<bool> = PerLane { requests: true, replies: true };

    #[test]
    fn the_pause_doubles_up_to_a_limit_and_progress_resets_it_for_its_own_lane() {
        let (mut probes, mut now) = (Probes::new(), 0);
        let pauses = [(); 6].map(|()| {
            let due = probes.arm(now, BOTH, || 50 * MILLISECOND);
            assert_eq!(probes.arm(now + 1, BOTH, || 50 * MILLISECOND), due, "it is not restarted");
            probes.on_timeout(due);
            (due - std::mem::replace(&mut now, due)) / MILLISECOND
        });
        assert_eq!(pauses, [50, 100, 200, 400, 500, 500]);
        assert_eq!(probes.arm(now, BOTH, || SECOND), now + SECOND);
        probes.on_progress(Lane::Requests);
        assert_eq!(probes.arm(now + 5, BOTH, || 7), now + 7);
        probes.on_progress(Lane::Replies);
        assert_eq!(probes.arm(now + 6, BOTH, || 7), now + 12);
    }

    #[test]
    fn the_first_answer_to_any_recent_probe_says_when_it_was_sent_even_when_numbers_wrap() {
        let mut probes = Probes { last: 65_533, ..Probes::new() };
        assert_eq!([10, 20, 30].map(|now| probes.take(now)), [65_534, 65_535, 0]);
        let sent_at = [1, 65_535, 65_535, 65_534, 0].map(|echo| probes.on_echo(echo));
        assert_eq!(sent_at, [None, Some(20), None, None, Some(30)]);
    }
}
