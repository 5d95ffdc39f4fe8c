//! Asking a peer that owes us news for a status, with exponential backoff, like QUIC's probe
//! timeout (RFC 9002, section 6.2).

use crate::time::{NEVER, Nanos, SECOND};

const MAX_INTERVAL: Nanos = SECOND / 2;

pub(super) struct Probes {
    /// How many have been sent, and so the number of the last.
    sent: u64,
    /// When the last was sent, until it has been answered.
    unanswered_since: Option<Nanos>,
    is_wanted: bool,
    /// When the timer was started, or `NEVER` while it is stopped.
    waiting_since: Nanos,
    /// Timeouts since the last progress.
    backoff: u32,
}

impl Probes {
    pub fn new() -> Self {
        Self { sent: 0, unanswered_since: None, is_wanted: false, waiting_since: NEVER, backoff: 0 }
    }

    #[inline]
    pub fn sent(&self) -> u64 {
        self.sent
    }

    pub fn request(&mut self) {
        self.is_wanted = true;
    }

    #[inline]
    pub fn is_wanted(&self) -> bool {
        self.is_wanted
    }

    /// Numbers the probe that is about to go out, if one is wanted.
    pub fn take(&mut self, now: Nanos) -> Option<u16> {
        std::mem::take(&mut self.is_wanted).then(|| {
            self.sent += 1;
            self.unanswered_since = Some(now);
            self.sent as u16
        })
    }

    /// The full number of the latest probe whose low bits are `echo`.
    pub fn widen(&self, echo: u16) -> u64 {
        self.sent.saturating_sub(u64::from((self.sent as u16).wrapping_sub(echo)))
    }

    /// Returns a sample of the round trip, if this is the first answer to the last probe.
    pub fn on_echo(&mut self, now: Nanos, echo: u16) -> Option<Nanos> {
        let is_last = self.widen(echo) == self.sent;
        self.unanswered_since.take_if(|_| is_last).map(|sent_at| now - sent_at)
    }

    /// Stops the timer and resets its backoff, as the peer has told us something new.
    #[inline]
    pub fn on_progress(&mut self) {
        (self.waiting_since, self.backoff) = (NEVER, 0);
    }

    /// Keeps the timer running while the sender `is_waiting`, and returns when it runs out.
    #[inline]
    pub fn arm(&mut self, now: Nanos, is_waiting: bool, timeout: Nanos) -> Nanos {
        if !is_waiting {
            self.on_progress();
            return NEVER;
        }
        self.waiting_since = self.waiting_since.min(now);
        self.waiting_since + (timeout.min(MAX_INTERVAL) << self.backoff).min(MAX_INTERVAL)
    }

    pub fn on_timeout(&mut self, now: Nanos) {
        self.waiting_since = now;
        self.backoff = (self.backoff + 1).min(16);
    }

    /// Whether several probes in a row have brought no progress.
    pub fn is_stalled(&self) -> bool {
        self.backoff > 3
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::MILLISECOND;

    #[test]
    fn the_pause_doubles_up_to_a_limit_and_progress_resets_it() {
        let (mut probes, mut now) = (Probes::new(), 0);
        let pauses = [(); 6].map(|()| {
            let due = probes.arm(now, true, 50 * MILLISECOND);
            assert_eq!(probes.arm(now + 1, true, 50 * MILLISECOND), due, "it is not restarted");
            probes.on_timeout(due);
            (due - std::mem::replace(&mut now, due)) / MILLISECOND
        });
        assert!(pauses == [50, 100, 200, 400, 500, 500] && probes.is_stalled());
        probes.on_progress();
        assert_eq!(probes.arm(now, true, 7), now + 7);
    }

    #[test]
    fn only_the_first_answer_to_the_last_probe_is_a_sample_even_when_numbers_wrap() {
        let mut probes = Probes { sent: 65_534, ..Probes::new() };
        let numbers = [10, 20].map(|now| {
            probes.request();
            probes.take(now)
        });
        assert_eq!((numbers, probes.take(30)), ([Some(65_535), Some(0)], None));
        assert_eq!([65_535, 0, 0].map(|echo| probes.on_echo(50, echo)), [None, Some(30), None]);
    }
}
