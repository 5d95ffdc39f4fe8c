//! Whether a peer is still there.

use crate::peer::Cause;
use crate::time::{MILLISECOND, Nanos, SECOND};

/// How soon after traffic a quiet peer is first checked. Later checks are further apart.
const FIRST_CHECK: Nanos = 250 * MILLISECOND;
/// Sets the pace of checks when there is no timeout.
const PACE_WITHOUT_TIMEOUT: Nanos = 30 * SECOND;
/// A timer later than this means that we were stopped, which is not the peer's silence.
const MAX_TIMER_LAG: Nanos = 100 * MILLISECOND;

/// Resets, refusals and ICMP errors are easy to forge, so the peer gets a few chances to speak.
const DOUBT_CHECKS: u8 = 4;
const DOUBT_INTERVAL: Nanos = 50 * MILLISECOND;

pub(super) struct Liveness {
    timeout: Option<Nanos>,
    /// When the peer was last heard, or last checked.
    since: Nanos,
    /// The silence before `since`, counted only while we were running.
    silence: Nanos,
    /// Checks since the peer was last heard.
    checks: u64,
    quiet_interval: Nanos,
    doubt: Option<(Cause, u8)>,
}

impl Liveness {
    pub fn new(now: Nanos, timeout: Option<Nanos>) -> Self {
        Self {
            timeout,
            since: now,
            silence: 0,
            checks: 0,
            quiet_interval: FIRST_CHECK,
            doubt: None,
        }
    }

    #[inline]
    pub fn on_heard(&mut self, now: Nanos) {
        (self.since, self.silence, self.checks, self.doubt) = (now, 0, 0, None);
    }

    #[inline]
    pub fn on_traffic(&mut self) {
        self.quiet_interval = FIRST_CHECK;
    }

    /// Ends the connection for `cause` shortly, unless the peer is heard first.
    pub fn doubt(&mut self, now: Nanos, cause: Cause) {
        match &mut self.doubt {
            None => (self.since, self.doubt) = (now, Some((cause, DOUBT_CHECKS))),
            // What the peer says tells more than what the network says.
            Some((known @ (Cause::PortClosed | Cause::Unreachable), _)) => *known = cause,
            Some(_) => {}
        }
    }

    /// Whether the peer has let a check go unanswered.
    pub fn is_overdue(&self) -> bool {
        self.checks > 1
    }

    /// Waits no more than `timeout` from now on.
    pub fn tighten(&mut self, timeout: Nanos) {
        self.timeout = Some(self.timeout.map_or(timeout, |current| current.min(timeout)));
    }

    #[inline]
    fn interval(&self) -> Nanos {
        let pace = self.timeout.map_or(PACE_WITHOUT_TIMEOUT, |t| t.min(PACE_WITHOUT_TIMEOUT));
        match (self.doubt, self.checks) {
            (Some(_), _) => DOUBT_INTERVAL,
            (None, 0) => self.quiet_interval.min(pace / 4),
            (None, _) => pace / 32,
        }
    }

    #[inline]
    pub fn deadline(&self) -> Nanos {
        self.since + self.interval()
    }

    /// Called at the deadline. Unless it gives the peer up, the caller sends it a probe.
    pub fn check(&mut self, now: Nanos) -> Result<(), Cause> {
        let counted = (now - self.since).min(self.interval() + MAX_TIMER_LAG);
        (self.since, self.silence) = (now, self.silence + counted);
        self.checks += 1;
        self.quiet_interval = (2 * self.quiet_interval).min(PACE_WITHOUT_TIMEOUT);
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
