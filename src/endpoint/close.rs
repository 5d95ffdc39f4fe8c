//! Ending connections: closing, disconnecting, and dropping the endpoint.

use std::io;
use std::time::Duration;

use super::Endpoint;
use super::closing::Closing;
use super::error::{Error, Result};
use crate::logging::log_now;
use crate::peer::{Cause, Peer};
use crate::proto::{Channel, ChannelMut};
use crate::time::{Nanos, SECOND, nanos};

/// An endpoint that is leaving gives up on a peer that has taken nothing for this long.
pub(super) const STALL_TIME: Nanos = SECOND;

impl Endpoint {
    /// Closes a connection once both sides have handled all that the other has sent, polling
    /// meanwhile. At the [close timeout](crate::Builder::close_timeout) it disconnects instead.
    ///
    /// A further [channel](Self::open_channel) is closed alone. A connection is closed with all of
    /// its channels, and fails if one of them does.
    ///
    /// # Errors
    /// [`Returned`](Error::Returned) with any requests that were not confirmed. [`Disconnected`](Error::Disconnected) if
    /// the peer was lost, or left such requests to an [`on_returned`](crate::Builder::on_returned)
    /// handler. [`TimedOut`](Error::TimedOut), and [`Io`](Error::Io) if the socket is broken.
    pub fn close(&mut self, peer: Peer) -> Result<()> {
        let mut all = self.engine.lock().protocol.with_channels(peer);
        all.retain(|&other| other == peer || self.peers.get(other).is_some());
        let closed = Closing::new(self, all.clone(), None).finish(self);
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
    /// [`Returned`](Error::Returned) with any requests that were not confirmed, [`TimedOut`](Error::TimedOut), and
    /// [`Io`](Error::Io) if the socket is broken.
    pub fn close_all(&mut self) -> Result<()> {
        let peers = self.all_peers();
        Closing::new(self, peers, None).wait(self)
    }

    /// Starts to close every connection, for a program that is leaving and must not be held up. A peer that
    /// takes nothing for a second is disconnected: at any time if it has all that it was sent, and otherwise
    /// once `grace` is over. With less than a second of `grace` that time is shorter, down to 0.25 s. Any other
    /// peer has until the end of `grace` or of the [close timeout](crate::Builder::close_timeout), whichever is later.
    pub fn start_leaving(&mut self, grace: Duration) -> Closing {
        let peers = self.all_peers();
        Closing::new(self, peers, Some(nanos(grace)))
    }

    fn all_peers(&mut self) -> Vec<Peer> {
        self.peers.adopt_dialed();
        let connected = self.peers.iter().map(|state| state.peer);
        connected.chain(self.peers.departures.under_way()).collect()
    }

    /// Starts to [close](Self::close), for a program that must not wait. Later polls finish it, and
    /// its end is an [event](crate::Event::Disconnected). It has no timeout, and does not ask the
    /// [`before_close`](crate::Builder::before_close) handlers.
    pub fn start_close(&mut self, peer: Peer) {
        let all = self.engine.lock().protocol.with_channels(peer);
        self.dispatcher.on_closing(&all);
        self.change_channels(&all, |channel| channel.close());
    }

    /// Ends a connection or a channel at once, and runs no more of its requests. The next poll
    /// returns the unconfirmed requests, and announces the end.
    pub fn disconnect(&mut self, peer: Peer) {
        self.dispatcher.context.disconnects.push((peer, Cause::Closed));
        self.dispatcher.apply_disconnects(&mut self.engine.lock());
    }

    /// Applies `change` to the channels that `peers` still have, after what was staged for them.
    pub(super) fn change_channels(
        &mut self,
        peers: &[Peer],
        mut change: impl FnMut(&mut ChannelMut<'_>),
    ) {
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

    /// Drops the endpoint, and says whether that has lost requests. Like any drop it runs no handler, so a request
    /// that has reached its peer may yet fail there.
    ///
    /// # Errors
    /// [`Returned`](Error::Returned) with requests that had come back and were unread, [`Disconnected`](Error::Disconnected)
    /// with a peer that has not received all requests, and [`Io`](Error::Io) if the socket is broken.
    pub fn leave(mut self) -> Result<()> {
        let delivered = self.deliver_and_disconnect();
        for returned in std::mem::take(&mut self.returned_by_layers) {
            self.keep_returned(returned);
        }
        self.report_returned(None).and(delivered)
    }

    fn deliver_and_disconnect(&mut self) -> Result<()> {
        // After a fork the connections are still the parent's. Only this copy of the sockets is closed.
        if self.engine.is_inherited() || std::mem::replace(&mut self.has_left, true) {
            return Ok(());
        }
        self.dispatcher.apply_disconnects(&mut self.engine.lock());
        let peers = self.all_peers();
        self.dispatcher.on_closing(&peers);
        // A layer may have found that a peer would miss something.
        self.dispatcher.apply_disconnects(&mut self.engine.lock());
        self.flush();
        let lingered =
            self.linger().inspect_err(|error| log_now!(Debug, "cannot finish sending: {error}"));
        let lacking = self.engine.lock().protocol.channels().find_map(|channel| {
            let cause = channel.ended().unwrap_or(Cause::Silent);
            channel
                .has_undelivered_requests()
                .then(|| Error::Disconnected { peer: channel.peer(), cause })
        });
        self.change_channels(&self.channels(|channel| channel.is_first()), |channel| {
            channel.abandon(Cause::Closed)
        });
        for address in lingered?.into_iter().filter_map(|peer| self.peer_addr(peer)) {
            log_now!(Warn, "dropped with messages that {address} has not received");
        }
        for state in self.peers.iter() {
            log_now!(Info, "disconnected from {}: {}", state.address, Cause::Closed);
        }
        lacking.map_or(Ok(()), Err)
    }

    /// Runs the protocol, and no handler, until each peer has all that was sent or has stalled.
    /// Returns those that lack something.
    fn linger(&mut self) -> io::Result<Vec<Peer>> {
        let mut engine = self.engine.lock();
        let progress = |channel: &Channel| (channel.peer(), channel.cells_delivered());
        let mut waiting = Vec::from_iter(engine.protocol.channels().map(progress));
        let start = engine.read_clock();
        let deadline = start + nanos(self.close_timeout);
        let mut check_at = start + STALL_TIME;
        loop {
            let now = engine.read_clock();
            let received = engine.take_in_without_handlers()?;
            if now >= check_at {
                check_at = now + STALL_TIME;
                waiting.retain_mut(|(peer, before)| {
                    let cells = engine.protocol.channel(*peer).map_or(0, Channel::cells_delivered);
                    cells > std::mem::replace(before, cells)
                });
            }
            let timeout = engine.prepare_to_sleep(check_at.min(deadline));
            let has_all = |(peer, _): &mut (Peer, u64)| {
                engine.protocol.channel(*peer).is_none_or(Channel::is_delivered)
            };
            while waiting.pop_if(has_all).is_some() {}
            if now >= deadline || waiting.is_empty() {
                let lacking = engine.protocol.channels().filter(|channel| !channel.is_delivered());
                return Ok(lacking.map(Channel::peer).collect());
            }
            engine.transport.wait(if received { Some(Duration::ZERO) } else { timeout })?;
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        _ = self.deliver_and_disconnect();
    }
}
