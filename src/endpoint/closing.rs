//! A close of many connections, from asking the layers until the last peer has gone.

use std::collections::HashSet;

use super::Endpoint;
use super::close::STALL_TIME;
use super::error::{Error, Result};
use crate::peer::{Cause, Peer};
use crate::time::{NEVER, Nanos, nanos};

/// About how many peers the layers are asked about for each busy poll.
const ASKED_PER_POLL: usize = 64;
/// A peer's progress is looked at so many times in the time after which it has stalled.
const LOOKS_PER_STALL: Nanos = 8;

/// A close that is under way, from [`Endpoint::start_leaving`]. Either [`wait`](Self::wait) for it, or
/// [`advance`](Self::advance) it after each poll.
#[derive(Debug)]
#[must_use = "nothing is closed before `wait` or `advance`"]
pub struct Closing {
    /// The peers that the layers are not done with.
    open: Vec<Peer>,
    /// Those that may not have gone yet.
    left: Vec<Progress>,
    /// Busy polls since the layers were last asked.
    polls: usize,
    deadline: Nanos,
    hurry: Option<Hurry>,
    /// Whether a peer has been given up with something still to cross.
    has_cut_short: bool,
}

/// When an endpoint that is leaving gives up on a peer that takes nothing.
#[derive(Clone, Copy, Debug)]
struct Hurry {
    stall_time: Nanos,
    grace_ends_at: Nanos,
    look_at: Nanos,
}

#[derive(Debug)]
struct Progress {
    peer: Peer,
    /// How many cells had crossed when that last changed, and when that was.
    cells: Option<u64>,
    since: Nanos,
}

impl Closing {
    pub(super) fn new(endpoint: &Endpoint, peers: Vec<Peer>, grace: Option<Nanos>) -> Self {
        let now = endpoint.clock.now();
        let hurry = grace.map(|grace| Hurry {
            stall_time: grace.clamp(STALL_TIME / 4, STALL_TIME),
            grace_ends_at: now + grace,
            look_at: now,
        });
        Self {
            left: peers.iter().map(|&peer| Progress { peer, cells: None, since: now }).collect(),
            open: peers,
            polls: 0,
            deadline: now + nanos(endpoint.close_timeout).max(grace.unwrap_or(0)),
            hurry,
            has_cut_short: false,
        }
    }

    /// Polls until the close is over.
    ///
    /// # Errors
    /// As for [`Endpoint::close_all`].
    pub fn wait(self, endpoint: &mut Endpoint) -> Result<()> {
        let closed = self.finish(endpoint);
        endpoint.report_returned(None).and(closed)
    }

    /// Takes the close further without waiting, and returns whether it is over. Until then, the endpoint
    /// wakes when this next has to be called.
    ///
    /// # Errors
    /// [`Error::TimedOut`] if it is over, and a peer was given up with something still to cross.
    pub fn advance(&mut self, endpoint: &mut Endpoint) -> Result<bool> {
        let has_turns = endpoint.engine.inspect().protocol.turns() > 0;
        self.step(endpoint, has_turns)
    }

    pub(super) fn finish(mut self, endpoint: &mut Endpoint) -> Result<()> {
        endpoint.drive(NEVER, |endpoint, was_busy| self.step(endpoint, was_busy))
    }

    /// If the endpoint `is_busy`, this is sure to be called again before a sleep.
    fn step(&mut self, endpoint: &mut Endpoint, is_busy: bool) -> Result<bool> {
        // Asking about all peers after each busy poll would take time that grows with their square.
        self.polls += 1;
        if !is_busy || self.polls * ASKED_PER_POLL >= self.open.len() {
            self.close_ready(endpoint);
            self.polls = 0;
        }
        let now = endpoint.clock.now();
        if now >= self.deadline {
            self.deadline = NEVER;
            self.give_up(endpoint, &Vec::from_iter(self.left.iter().map(|each| each.peer)));
        } else if let Some(hurry) = self.hurry.as_mut().filter(|hurry| now >= hurry.look_at) {
            hurry.look_at = now + hurry.stall_time / LOOKS_PER_STALL;
            let hurry = *hurry;
            let stalled = self.find_stalled(endpoint, hurry, now);
            self.give_up(endpoint, &stalled);
        }
        while self.left.pop_if(|each| endpoint.peers.has_departed(each.peer)).is_some() {}
        if self.left.is_empty() {
            return if self.has_cut_short { Err(Error::TimedOut) } else { Ok(true) };
        }
        if self.deadline != NEVER {
            let look_at = self.hurry.map_or(NEVER, |hurry| hurry.look_at);
            endpoint.alarm = endpoint.alarm.min(self.deadline).min(look_at);
        }
        Ok(false)
    }

    /// Starts closing the peers that the layers are done with. The channels of a connection start together,
    /// as a layer may use them for one another.
    fn close_ready(&mut self, endpoint: &mut Endpoint) {
        if self.open.is_empty() {
            return;
        }
        let mut held = HashSet::new();
        for &peer in &self.open {
            let connection = endpoint.peers.get(peer).map(|state| state.connection);
            held.extend(connection.filter(|_| !endpoint.dispatcher.may_close(peer)));
        }
        let is_held = |peer| endpoint.connection_of(peer).is_some_and(|it| held.contains(&it));
        let ready = Vec::from_iter(self.open.extract_if(.., |peer| !is_held(*peer)));
        endpoint.dispatcher.on_closing(&ready);
        endpoint.change_channels(&ready, |channel| channel.close());
    }

    /// The peers of the connections on which no channel is worth waiting for.
    fn find_stalled(&mut self, endpoint: &mut Endpoint, hurry: Hurry, now: Nanos) -> Vec<Peer> {
        let mut engine = endpoint.engine.lock();
        let mut awaited = HashSet::new();
        engine.read_clock();
        engine.transmit();
        for Progress { peer, cells, since } in &mut self.left {
            let Some(channel) = engine.protocol.channel(*peer) else { continue };
            let counters = engine.protocol.peer_counters(*peer).unwrap_or_default();
            let crossed = channel.cells_delivered() + counters.cells_received;
            if cells.replace(crossed) != Some(crossed) {
                *since = now;
            }
            let patience = hurry.stall_time + 2 * engine.protocol.time_to_answer(*peer);
            if now < *since + patience || now < hurry.grace_ends_at && !channel.is_delivered() {
                awaited.extend(endpoint.connection_of(*peer));
            }
        }
        let is_stalled = |peer: &Peer| {
            endpoint.connection_of(*peer).is_some_and(|connection| !awaited.contains(&connection))
        };
        self.left.iter().map(|each| each.peer).filter(is_stalled).collect()
    }

    fn give_up(&mut self, endpoint: &mut Endpoint, peers: &[Peer]) {
        let is_leaving = self.hurry.is_some();
        endpoint.change_channels(peers, |channel| {
            // Who leaves needs no answers, but only that the peer has all.
            let is_done =
                if is_leaving { channel.has_delivered() } else { channel.is_all_but_closed() };
            self.has_cut_short |= !is_done;
            channel.abandon(Cause::Closed);
        });
    }
}
