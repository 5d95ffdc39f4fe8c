//! Keep-alive: asking a quiet peer whether it is still there, and deciding that it is not.

use crate::peer::Cause;
use crate::time::{MILLISECOND, Nanos, SECOND};

/// How soon after traffic a quiet peer is first checked. Later checks are further apart.
const FIRST_CHECK: Nanos = 250 * MILLISECOND;
/// The first few unanswered checks are repeated quickly: after this time, plus the time that an answer
/// takes. If our address has changed, the peer learns that only from these checks, and it may
/// meanwhile be told that our old port is closed.
const QUICK_RETRIES: u64 = 3;
const QUICK_RETRY: Nanos = 100 * MILLISECOND;
/// Sets the pace of checks when there is no timeout. A quarter of it is the least time that RFC 8085 (section
/// 3.5) wants between keep-alives.
const PACE_WITHOUT_TIMEOUT: Nanos = 60 * SECOND;
/// A timer that is later than this shows that this process was stopped. That time is not counted as
/// the peer's silence.
const MAX_TIMER_LAG: Nanos = 100 * MILLISECOND;

/// Resets, refusals and ICMP errors are easy to forge, so a peer that is said to be gone is asked
/// this often whether it is.
const DOUBT_INTERVAL: Nanos = 50 * MILLISECOND;

pub(in crate::proto) struct Liveness {
    timeout: Option<Nanos>,
    /// When the peer was last heard, or last checked.
    since: Nanos,
    /// The silence before `since`, counted only while we were running.
    silence: Nanos,
    /// Checks since the peer was last heard.
    checks: u64,
    /// How long after the peer was last heard it is next checked.
    quiet_interval: Nanos,
    /// How long the answer to the last check can take.
    time_to_answer: Nanos,
    /// Why the peer is said to be gone, and how many more checks it gets.
    doubt: Option<(Cause, u32)>,
}

impl Liveness {
    pub fn new(now: Nanos, timeout: Option<Nanos>) -> Self {
        Self {
            timeout,
            since: now,
            silence: 0,
            checks: 0,
            quiet_interval: FIRST_CHECK,
            time_to_answer: 0,
            doubt: None,
        }
    }

    #[inline]
    pub fn on_heard(&mut self, now: Nanos) {
        self.since = now;
        self.silence = 0;
        self.checks = 0;
        self.doubt = None;
    }

    /// Notes that the connection is in use, so that its loss should be noticed soon.
    #[inline]
    pub fn on_traffic(&mut self) {
        self.quiet_interval = FIRST_CHECK;
    }

    /// Ends the connection for `cause` after about `grace`, unless the peer is heard first.
    pub fn doubt(&mut self, now: Nanos, cause: Cause, grace: Nanos) {
        let checks = (grace.saturating_add(DOUBT_INTERVAL / 2) / DOUBT_INTERVAL)
            .clamp(1, u32::MAX.into()) as u32;
        match &mut self.doubt {
            None => (self.since, self.doubt) = (now, Some((cause, checks))),
            // What the peer says tells more than what the network says.
            Some((known @ (Cause::PortClosed | Cause::Unreachable), left)) => {
                (*known, *left) = (cause, checks.min(*left))
            }
            Some(_) => {}
        }
    }

    /// Whether the peer has been silent for half of the timeout, and nobody has said that it is gone.
    pub fn is_long_silent(&self) -> bool {
        self.doubt.is_none() && self.timeout.is_some_and(|timeout| self.silence >= timeout / 2)
    }

    /// Starts the timeout again.
    pub fn excuse_silence(&mut self) {
        self.silence = 0;
    }

    /// Whether the peer has let a check go unanswered.
    pub fn is_overdue(&self) -> bool {
        self.checks > 1
    }

    /// Sets the timeout to `timeout` if there is none.
    pub fn ensure_timeout(&mut self, timeout: Nanos) {
        self.timeout.get_or_insert(timeout);
    }

    /// Lowers the timeout to `timeout`, unless it is lower already.
    pub fn limit_timeout(&mut self, timeout: Nanos) {
        self.timeout = Some(self.timeout.map_or(timeout, |current| current.min(timeout)));
    }

    #[inline]
    fn interval(&self) -> Nanos {
        let pace = self.timeout.unwrap_or(PACE_WITHOUT_TIMEOUT);
        match (self.doubt, self.checks) {
            (Some(_), _) => DOUBT_INTERVAL,
            (None, 0) => self.quiet_interval.min(pace / 4),
            (None, 1..=QUICK_RETRIES) => (QUICK_RETRY + self.time_to_answer).min(pace / 32),
            (None, _) => pace / 32,
        }
    }

    #[inline]
    pub fn deadline(&self) -> Nanos {
        self.since + self.interval()
    }

    /// Called at the deadline. Unless it gives the peer up, the caller sends it a probe.
    pub fn check(&mut self, now: Nanos, time_to_answer: Nanos) -> Result<(), Cause> {
        let counted = (now - self.since).min(self.interval() + MAX_TIMER_LAG);
        self.since = now;
        self.silence += counted;
        self.checks += 1;
        self.time_to_answer = time_to_answer;
        self.quiet_interval = self.quiet_interval.saturating_mul(2);
        match &mut self.doubt {
            Some((cause, 1)) => return Err(*cause),
            Some((_, checks_left)) => *checks_left -= 1,
            None => {}
        }
        if self.timeout.is_some_and(|timeout| self.silence >= timeout) {
            return Err(self.doubt.map_or(Cause::Silent, |(cause, _)| cause));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks at each deadline, and returns when and why the peer is given up.
    fn run(liveness: &mut Liveness, until: Nanos) -> Option<(Nanos, Cause)> {
        while liveness.deadline() < until {
            let now = liveness.deadline();
            if let Err(cause) = liveness.check(now, 0) {
                return Some((now, cause));
            }
        }
        None
    }

    #[test]
    fn silence_counts_from_the_last_datagram_and_only_while_this_process_runs() {
        let mut liveness = Liveness::new(0, Some(8 * SECOND));
        assert_eq!(run(&mut liveness, 7 * SECOND), None);
        liveness.on_heard(7 * SECOND);
        liveness.on_traffic();
        assert_eq!(liveness.check(1000 * SECOND, 0), Ok(()));
        assert_eq!(run(&mut liveness, Nanos::MAX), Some((1_007_800 * MILLISECOND, Cause::Silent)));
        assert_eq!(run(&mut Liveness::new(0, None), 1000 * SECOND), None);
    }

    #[test]
    fn a_peer_that_answers_is_asked_less_and_less_often_down_to_a_quarter_of_the_timeout() {
        let (mut liveness, mut now) = (Liveness::new(0, Some(8 * SECOND)), 0);
        let pauses = [(); 5].map(|()| {
            let pause = liveness.deadline() - now;
            now += pause;
            liveness.check(now, 0).unwrap();
            liveness.on_heard(now);
            pause / MILLISECOND
        });
        assert_eq!(pauses, [250, 500, 1000, 2000, 2000]);
    }

    #[test]
    fn a_long_timeout_or_none_has_few_checks() {
        for (timeout, expected) in [(Some(3600 * SECOND), 900 * SECOND), (None, 15 * SECOND)] {
            let mut liveness = Liveness::new(0, timeout);
            for _ in 0..100 {
                let now = liveness.deadline();
                liveness.check(now, 0).unwrap();
                liveness.on_heard(now);
            }
            assert_eq!(liveness.interval(), expected);
        }
    }

    #[test]
    fn a_report_that_the_peer_is_gone_is_believed_only_if_it_then_stays_silent() {
        let mut liveness = Liveness::new(0, None);
        liveness.doubt(0, Cause::Restarted, 200 * MILLISECOND);
        assert_eq!(run(&mut liveness, 199 * MILLISECOND), None);
        liveness.on_heard(199 * MILLISECOND);
        assert_eq!(run(&mut liveness, SECOND), None);
        for cause in [Cause::PortClosed, Cause::WrongKey, Cause::Unreachable] {
            liveness.doubt(SECOND, cause, 200 * MILLISECOND);
        }
        assert_eq!(run(&mut liveness, Nanos::MAX), Some((1200 * MILLISECOND, Cause::WrongKey)));
    }
}
