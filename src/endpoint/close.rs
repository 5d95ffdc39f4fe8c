//! Ending connections: closing, disconnecting, and dropping the endpoint.

use std::collections::HashSet;
use std::io;
use std::time::Duration;

use super::Endpoint;
use super::error::{Error, Result};
use crate::logging::log_now;
use crate::peer::{Cause, Peer};
use crate::proto::{Channel, ChannelMut};
use crate::time::{NEVER, Nanos, SECOND, nanos};

/// A dropped endpoint gives up on a peer that has taken nothing for this long.
const STALL_TIME: Nanos = SECOND;
/// About how many peers the layers are asked about for each busy poll of a close.
const ASKED_PER_POLL: usize = 64;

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

    /// Starts to [close](Self::close), for a program that must not wait. Later polls finish it, and
    /// its end is an [event](crate::Event::Disconnected). It has no timeout, and does not ask the
    /// [`before_close`](crate::Builder::before_close) handlers.
    pub fn start_close(&mut self, peer: Peer) {
        let all = self.engine.lock().protocol.with_channels(peer);
        self.change_channels(&all, |channel| channel.close());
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
        let (mut open, mut left) = (peers.to_vec(), peers.to_vec());
        let mut have_all_departed = |endpoint: &mut Self| {
            while left.pop_if(|peer| endpoint.peers.has_departed(*peer)).is_some() {}
            Ok(left.is_empty())
        };
        let mut polls = 0;
        let deadline = self.clock.now() + nanos(self.close_timeout);
        let closed = self.drive(deadline, |endpoint, was_busy| {
            // Asking about all peers after each busy poll would take time that grows with their square.
            polls += 1;
            if !was_busy || polls * ASKED_PER_POLL >= open.len() {
                endpoint.close_ready(&mut open);
                polls = 0;
            }
            have_all_departed(endpoint)
        });
        match closed {
            Err(Error::TimedOut) => {}
            outcome => return outcome,
        }
        let mut is_done = true;
        self.change_channels(peers, |channel| {
            is_done &= channel.is_all_but_closed();
            channel.abandon(Cause::Closed);
        });
        self.drive(NEVER, |endpoint, _| have_all_departed(endpoint))?;
        if is_done { Ok(()) } else { Err(Error::TimedOut) }
    }

    /// Starts closing those of `open` that the layers are done with, and leaves the others in it.
    /// The channels of a connection start together, as a layer may use them for one another.
    fn close_ready(&mut self, open: &mut Vec<Peer>) {
        if open.is_empty() {
            return;
        }
        let mut held = HashSet::new();
        for &peer in open.iter() {
            let connection = self.peers.get(peer).map(|state| state.connection);
            held.extend(connection.filter(|_| !self.dispatcher.may_close(peer)));
        }
        let is_held = |peer| self.connection_of(peer).is_some_and(|it| held.contains(&it));
        let ready = Vec::from_iter(open.extract_if(.., |peer| !is_held(*peer)));
        self.change_channels(&ready, |channel| channel.close());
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
        match lingered {
            Ok(lacking) => {
                for address in lacking.into_iter().filter_map(|peer| self.peer_addr(peer)) {
                    log_now!(Warn, "dropped with messages that {address} has not received");
                }
            }
            Err(error) => log_now!(Debug, "cannot finish sending: {error}"),
        }
        for state in self.peers.iter() {
            log_now!(Info, "disconnected from {}: {}", state.address, Cause::Closed);
        }
    }
}
