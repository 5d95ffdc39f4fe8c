//! Noticing a server that is connected, and does not answer. Its keeper would hide that from the endpoint.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{Poll, Waker};
use std::time::Duration;

use tokio::time::Instant;

use super::driver::Driver;
use super::link::Link;
use crate::rpc::Error;
use crate::rpc::client::update;
use crate::rpc::inbox::Inbox;

/// Time is counted in looks, so that a client which was itself held up does not blame its server.
pub(super) const LOOK_INTERVAL: Duration = Duration::from_millis(250);
/// A server has this many looks, and two round trips, in which to answer anything.
const PATIENT_LOOKS: u32 = 4;
/// One that answers pings, and lets this many calls in a row time out, is avoided for a while.
const MAX_TIMEOUTS: u32 = 3;
const AVOIDED_TIME: Duration = Duration::from_secs(10);

pub(super) struct Health {
    /// `None` while the link is not watched.
    look_at: Option<Instant>,
    /// The link's count of answers at the last look, and how many looks have found it unchanged.
    answers: u64,
    quiet_looks: u32,
    /// The ping that is on its way, and how many looks it has had.
    ping: Option<(Arc<Inbox>, u32)>,
    /// Whether the server has answered nothing at all for too long.
    pub is_hung: bool,
    avoided_until: Option<Instant>,
}

impl Health {
    pub fn new() -> Self {
        Self {
            look_at: None,
            answers: 0,
            quiet_looks: 0,
            ping: None,
            is_hung: false,
            avoided_until: None,
        }
    }

    pub fn is_good(&self) -> bool {
        !self.is_hung && self.avoided_until.is_none()
    }

    /// Brings it up to date, and returns when that must next be done. `alert` is woken by a ping's answer.
    pub fn tend(
        &mut self,
        driver: &mut Driver,
        link: &Link,
        now: Instant,
        alert: &Waker,
    ) -> Option<Instant> {
        if let Some((inbox, _)) = &self.ping
            && let Poll::Ready(outcome) = inbox.poll_next(Some(alert))
        {
            self.ping = None;
            // Calls that timed out while it hung say nothing of it now.
            if std::mem::take(&mut self.is_hung) {
                link.timeouts.store(0, Relaxed);
                self.avoided_until = None;
            }
            if let Err(Error::Draining) = outcome {
                link.retire();
            }
        }
        self.avoided_until.take_if(|until| *until <= now);
        if !link.is_watched.load(SeqCst) {
            self.look_at = None;
            return self.avoided_until;
        }
        if now >= *self.look_at.get_or_insert(now + LOOK_INTERVAL) {
            self.look_at = Some(now + LOOK_INTERVAL);
            self.look(driver, link, now, alert);
        }
        self.look_at
    }

    fn look(&mut self, driver: &mut Driver, link: &Link, now: Instant, alert: &Waker) {
        let answers = link.answers.load(Relaxed);
        if std::mem::replace(&mut self.answers, answers) != answers {
            *self = Self { answers, look_at: self.look_at, ping: self.ping.take(), ..Self::new() };
            self.ping.iter_mut().for_each(|(_, looks)| *looks = 0);
            return;
        }
        self.quiet_looks += 1;
        if self.quiet_looks > PATIENT_LOOKS && link.timeouts.load(Relaxed) >= MAX_TIMEOUTS {
            link.timeouts.store(0, Relaxed);
            self.avoided_until = Some(now + AVOIDED_TIME);
        }
        let Driver { rpc, endpoint, .. } = driver;
        if let Some((_, looks)) = &mut self.ping {
            *looks += 1;
            let round_trip = endpoint.peer_counters(link.first).and_then(|it| it.round_trip);
            let slack = 2 * round_trip.unwrap_or_default();
            self.is_hung = LOOK_INTERVAL * *looks
                >= LOOK_INTERVAL * PATIENT_LOOKS + slack.saturating_sub(LOOK_INTERVAL);
        } else if link.awaited.load(SeqCst) > 0 || link.timeouts.load(Relaxed) >= MAX_TIMEOUTS {
            // A call that rightly takes long costs a ping at every other look.
            if self.quiet_looks % 2 == 1
                && let Ok(inbox) =
                    update(rpc.calls, endpoint, |calls, cx| calls.ping(cx, link.first))
            {
                _ = inbox.poll_ended(alert);
                self.ping = Some((inbox, 0));
            }
        } else {
            link.is_watched.store(false, SeqCst);
            // A call that has started meanwhile may have found it still watched.
            link.is_watched.fetch_or(link.awaited.load(SeqCst) > 0, SeqCst);
        }
    }
}
