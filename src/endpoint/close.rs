//! Ending connections: closing, disconnecting, and dropping the endpoint.

use std::io;
use std::time::Duration;

use super::Endpoint;
use super::error::{Error, Result};
use crate::logging::log_now;
use crate::peer::{Cause, Peer};
use crate::proto::{Channel, ChannelMut};
use crate::time::{NEVER, Nanos, SECOND, nanos};

/// How long a dropped endpoint keeps trying to deliver what it has sent.
const DROP_TIME: Nanos = SECOND;

impl Endpoint {
    /// Closes a connection once both sides have handled all that the other has sent, polling
    /// meanwhile. At the [close timeout](crate::Builder::close_timeout) it disconnects instead.
    ///
    /// A further [channel](Self::open_channel) is closed alone. A connection is closed with all of
    /// its channels, and fails if one of them does.
    ///
    /// # Errors
    /// [`Error::Returned`] with any requests that were not confirmed. [`Error::Disconnected`] if
    /// the peer was lost, or left such requests to an [`on_returned`](crate::Builder::on_returned)
    /// handler. [`Error::TimedOut`], and [`Error::Io`] if the socket is broken.
    pub fn close(&mut self, peer: Peer) -> Result<()> {
        let mut all = self.engine.lock().protocol.with_channels(peer);
        all.retain(|&other| other == peer || self.peers.get(other).is_some());
        let closed = self.close_each(&all);
        all.iter().try_for_each(|&each| self.report_returned(Some(each))).and(closed)?;
        let has_failed = |each: &Peer| {
            let departure = self.peers.departures.of(*each);
            departure.cause != Cause::Closed || departure.had_unconfirmed
        };
        all.into_iter().find(has_failed).map_or(Ok(()), |failed| Err(self.peers.gone(failed)))
    }

    /// [Closes](Self::close) every connection, all at once. A peer that is lost meanwhile is no
    /// error in itself: its event has the cause, and its requests are returned as usual.
    ///
    /// # Errors
    /// [`Error::Returned`] with any requests that were not confirmed, [`Error::TimedOut`], and
    /// [`Error::Io`] if the socket is broken.
    pub fn close_all(&mut self) -> Result<()> {
        let connected = self.peers.iter().map(|state| state.peer);
        let peers = Vec::from_iter(connected.chain(self.peers.departures.under_way()));
        let closed = self.close_each(&peers);
        self.report_returned(None).and(closed)
    }

    /// Ends a connection or a channel at once, and runs no more of its requests. The next poll
    /// returns the unconfirmed requests, and announces the end.
    pub fn disconnect(&mut self, peer: Peer) {
        let all = self.engine.lock().protocol.with_channels(peer);
        self.change_channels(&all, |channel| channel.abandon(Cause::Closed));
        for peer in all.into_iter().rev() {
            if let Some(state) = self.peers.get_mut(peer).filter(|state| !state.is_disconnected) {
                state.is_disconnected = true;
                self.engine.lock().protocol.serve_first(peer);
            }
        }
    }

    fn close_each(&mut self, peers: &[Peer]) -> Result<()> {
        self.change_channels(peers, |channel| channel.close());
        let mut left = peers.to_vec();
        let mut have_all_departed = |endpoint: &mut Self| {
            while left.pop_if(|peer| endpoint.peers.has_departed(*peer)).is_some() {}
            Ok(left.is_empty())
        };
        match self.drive(self.clock.now() + nanos(self.close_timeout), &mut have_all_departed) {
            Err(Error::TimedOut) => {}
            outcome => return outcome,
        }
        let mut is_done = true;
        self.change_channels(peers, |channel| {
            is_done &= channel.is_all_but_closed();
            channel.abandon(Cause::Closed);
        });
        self.drive(NEVER, have_all_departed)?;
        if is_done { Ok(()) } else { Err(Error::TimedOut) }
    }

    /// Applies `change` to the channels that `peers` still have, after what was staged for them.
    fn change_channels(&mut self, peers: &[Peer], mut change: impl FnMut(&mut ChannelMut<'_>)) {
        self.flush();
        let mut engine = self.engine.lock();
        for &peer in peers {
            engine.protocol.channel_mut(peer).as_mut().map(&mut change);
        }
        engine.read_clock();
        engine.transmit();
    }

    fn channels(&self, is_wanted: impl Fn(&&Channel) -> bool) -> Vec<Peer> {
        self.engine.lock().protocol.channels().filter(is_wanted).map(Channel::peer).collect()
    }

    /// Runs the protocol, and no handler, until the peers have all that was sent.
    fn linger(&mut self) -> io::Result<()> {
        let mut waiting = self.channels(|_| true);
        let mut engine = self.engine.lock();
        let deadline = engine.read_clock() + DROP_TIME;
        loop {
            let now = engine.read_clock();
            let received = engine.take_in_without_handlers()?;
            let timeout = engine.prepare_to_sleep(deadline);
            let has_all =
                |peer: &mut Peer| engine.protocol.channel(*peer).is_none_or(Channel::is_delivered);
            while waiting.pop_if(has_all).is_some() {}
            if now >= deadline || waiting.is_empty() {
                return Ok(());
            }
            engine.transport.wait(if received { Some(Duration::ZERO) } else { timeout })?;
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // After a fork the connections are still the parent's. Only this copy of the sockets is
        // closed.
        if self.engine.is_inherited() {
            return;
        }
        self.flush();
        let lingered = self.linger();
        self.change_channels(&self.channels(|channel| channel.is_first()), |channel| {
            channel.abandon(Cause::Closed)
        });
        if let Err(error) = lingered {
            log_now!(Debug, "cannot finish sending: {error}");
        }
        for state in self.peers.iter() {
            log_now!(Info, "disconnected from {}: {}", state.address, Cause::Closed);
        }
    }
}
