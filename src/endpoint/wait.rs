//! Polling and waiting.

use std::os::fd::OwnedFd;
use std::panic::Location;
use std::time::Duration;

use super::Endpoint;
use super::args::{Args, RequestId};
use super::context::Context;
use super::error::{Error, Result};
use crate::io::Spin;
use crate::peer::{Cause, Peer};
use crate::runtime::Engine;
use crate::time::{NEVER, Nanos, nanos};

impl Endpoint {
    /// Sends what is queued, reads what has arrived and runs its handlers. Returns how many
    /// requests and replies it handled.
    ///
    /// It never blocks. It starts handlers for about a millisecond at most, taking peers in turn,
    /// so more may be waiting when it returns.
    ///
    /// # Errors
    /// [`Error::Returned`] if requests have come back, and [`Error::Io`] if the socket is broken.
    #[inline]
    pub fn poll(&mut self) -> Result<usize> {
        let step = self.dispatcher.step(&self.engine, Spin::No)?;
        self.report_returned(None)?;
        Ok(step.messages)
    }

    /// Polls, [spinning or sleeping](crate::Waiting) between, until `done` says so. It is asked
    /// first, and then after every poll. A server can pass `|_| false`.
    ///
    /// # Errors
    /// As for [`poll`](Self::poll), so a request that fails ends the wait for its reply.
    #[inline]
    #[track_caller]
    pub fn poll_until(&mut self, done: impl FnMut(&mut Context) -> bool) -> Result<()> {
        self.wait().until(done)
    }

    /// Polls for `time`, and at least once. It is the way to pause without stalling peers.
    ///
    /// # Errors
    /// [`Error::Io`] if the socket is broken. Returned requests are left for a later poll.
    pub fn poll_for(&mut self, time: Duration) -> Result<()> {
        match self.wait().keep_returned().timeout(time).until(|_| false) {
            Err(Error::TimedOut) => Ok(()),
            outcome => outcome,
        }
    }

    /// Polls until `peer` closes its connection, as a worker serves its master.
    ///
    /// # Errors
    /// [`Error::Disconnected`] if the peer is lost instead, or leaves before all of its requests
    /// have arrived. Otherwise as for [`Wait::until`].
    #[track_caller]
    pub fn wait_closed(&mut self, peer: Peer) -> Result<()> {
        match self.wait().on(peer).until(|_| false) {
            Err(Error::Disconnected { cause: Cause::Closed, .. }) => Ok(()),
            outcome => outcome,
        }
    }

    /// Starts a wait that can have a timeout, or depend on one peer.
    ///
    /// ```no_run
    /// # use std::time::Duration;
    /// # fn f(endpoint: &mut amcell::Endpoint, peer: amcell::Peer, pongs: amcell::State<u32>) -> amcell::Result<()> {
    /// endpoint.wait().on(peer).timeout(Duration::from_secs(1)).until(|cx| cx[pongs] > 0)
    /// # }
    /// ```
    #[inline]
    pub fn wait(&mut self) -> Wait<'_> {
        Wait { endpoint: self, peer: None, deadline: NEVER, reports_returned: true }
    }

    /// Polls until `peer` has handled every request sent to it, and the replies have been handled
    /// here. Short for `wait().on(peer).until_handled()`.
    ///
    /// # Errors
    /// As for [`Wait::until_handled`].
    #[track_caller]
    pub fn wait_handled(&mut self, peer: Peer) -> Result<()> {
        self.wait().on(peer).until_handled()
    }

    /// A descriptor for another event loop to watch for reading. See
    /// [`prepare_to_sleep`](Self::prepare_to_sleep). For calls on tokio, the module `rpc::aio` does all
    /// of this.
    ///
    /// # Errors
    /// [`Error::Io`] if the process is out of descriptors, or the endpoint is simulated.
    pub fn descriptor(&self) -> Result<OwnedFd> {
        Ok(self.engine.inspect().transport.descriptor()?)
    }

    /// Readies the endpoint for another event loop's sleep, and returns how long that may be, or
    /// `None` for no limit.
    ///
    /// Call it last before each sleep. Call [`poll`](Self::poll) when the time is up, which may be
    /// at once, or when the [`descriptor`](Self::descriptor) is readable.
    ///
    /// # Errors
    /// [`Error::Io`] if the socket is broken.
    pub fn prepare_to_sleep(&mut self) -> Result<Option<Duration>> {
        let timeout = self.time_to_sleep()?;
        Ok(if self.has_returned() { Some(Duration::ZERO) } else { timeout })
    }

    /// As [`Self::prepare_to_sleep`], for a loop that leaves returned requests alone.
    pub(super) fn time_to_sleep(&mut self) -> Result<Option<Duration>> {
        self.flush();
        let mut engine = self.engine.lock();
        // This uses up old readiness, so it must come before the look at the waker's flag.
        let has_input = engine.transport.wait(Some(Duration::ZERO))?;
        let timeout = self.longest_sleep(&mut engine, NEVER);
        Ok(if has_input { Some(Duration::ZERO) } else { timeout })
    }

    fn longest_sleep(&self, engine: &mut Engine, deadline: Nanos) -> Option<Duration> {
        let timeout = engine.prepare_to_sleep(deadline.min(self.alarm));
        if engine.may_sleep() { timeout } else { Some(Duration::ZERO) }
    }

    /// The one loop behind every wait. `done` is told whether the last poll was busy, in which case
    /// it will be asked again before any sleep.
    #[inline]
    pub(super) fn drive(
        &mut self,
        deadline: Nanos,
        mut done: impl FnMut(&mut Self, bool) -> Result<bool>,
    ) -> Result<()> {
        self.flush();
        if done(self, false)? {
            return Ok(());
        }
        self.idler.on_work();
        loop {
            let step = self.dispatcher.step(&self.engine, self.idler.next_read())?;
            if done(self, step.was_busy)? {
                return Ok(());
            } else if step.started_at >= deadline {
                return Err(Error::TimedOut);
            } else if step.was_busy || self.peers.has_staged() {
                self.idler.on_work();
            } else if !self.idler.spin(step.started_at, &self.dispatcher.context.clock) {
                let mut engine = self.engine.lock();
                let timeout = self.longest_sleep(&mut engine, deadline);
                if self.idler.may_nap(deadline.min(self.alarm).saturating_sub(engine.now)) {
                    engine.transport.nap(timeout)?;
                } else {
                    engine.transport.wait(timeout)?;
                }
            }
        }
    }
}

/// A wait being set up, from [`Endpoint::wait`].
#[derive(Debug)]
#[must_use = "a wait does nothing before `until`"]
pub struct Wait<'a> {
    endpoint: &'a mut Endpoint,
    peer: Option<Peer>,
    pub(super) deadline: Nanos,
    reports_returned: bool,
}

impl Wait<'_> {
    /// Makes the wait fail if `peer` disconnects, and no longer for other peers' returned requests.
    #[inline]
    pub fn on(mut self, peer: Peer) -> Self {
        self.peer = Some(peer);
        self
    }

    /// Makes the wait fail with [`Error::TimedOut`] after this long. It polls at least once.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.deadline = self.endpoint.clock.now() + nanos(timeout);
        self
    }

    /// Leaves returned requests for a later poll to report. A layer waits like this, so that the
    /// program's failures do not become its own.
    #[inline]
    pub fn keep_returned(mut self) -> Self {
        self.reports_returned = false;
        self
    }

    /// Polls until `done` says so.
    ///
    /// # Errors
    /// [`Error::Returned`], [`Error::Disconnected`] or [`Error::TimedOut`], as set up, and
    /// [`Error::Io`] if the socket is broken.
    #[inline]
    #[track_caller]
    pub fn until(self, mut done: impl FnMut(&mut Context) -> bool) -> Result<()> {
        let Self { endpoint, peer, deadline, reports_returned } = self;
        endpoint.waiting_at = (deadline == NEVER).then_some(Location::caller());
        let outcome = endpoint.drive(deadline, |endpoint, _| {
            if reports_returned {
                endpoint.report_returned(peer)?;
            }
            if done(endpoint) {
                return Ok(true);
            }
            let departed = peer.filter(|&peer| endpoint.peers.has_departed(peer));
            departed.map_or(Ok(false), |peer| Err(endpoint.peers.gone(peer)))
        });
        endpoint.waiting_at = None;
        outcome
    }

    /// As [`Endpoint::request`], but waits for room in the peer's window only until the timeout. A request
    /// that has been accepted by then, and is still not on the wire, leaves with later polls.
    ///
    /// # Errors
    /// [`Error::TimedOut`], which means that the request was not accepted. Otherwise as for `request`.
    pub fn request<A: Args + ?Sized>(
        self,
        peer: Peer,
        id: RequestId<A>,
        args: A::Value<'_>,
    ) -> Result<()> {
        let endpoint = self.endpoint;
        let deadline = self.deadline;
        let bytes = A::as_bytes(&args);
        endpoint.stage_when_room(peer, id, bytes, deadline)?;
        match endpoint.wait_sent_until(peer, deadline) {
            Err(Error::TimedOut) => Ok(()),
            outcome => outcome,
        }
    }

    /// Polls until every request, or every request to the chosen peer, has been handled, and the
    /// replies have been handled here.
    ///
    /// # Errors
    /// As for [`until`](Self::until).
    #[track_caller]
    pub fn until_handled(self) -> Result<()> {
        let peer = self.peer;
        self.until(|context| match peer.map(|peer| (peer, context.peers.get(peer))) {
            None => context.peers.is_settled(),
            Some((_, Some(state))) => state.unconfirmed == 0,
            Some((peer, None)) => !context.peers.departures.of(peer).had_unconfirmed,
        })
    }
}
