//! Turns: the peers that have something for the handlers are served one at a time, round robin.

use std::mem::take;
use std::net::SocketAddr;

use super::Protocol;
use super::channel::{Backlog, Confirmation};
use super::lanes::{Arrivals, Messages};
use crate::key::PublicKey;
use crate::peer::{Cause, Peer};
use crate::time::Nanos;
use crate::wire::PerLane;
use crate::wire::cell::Cell;

/// What one peer has for the handlers.
#[expect(clippy::large_enum_variant, reason = "a box would cost each turn an allocation")]
pub(crate) enum Turn {
    /// The dispatcher handles as many as it has time for, and calls [`Protocol::finish_turn`].
    Input(TurnInput),
    /// The channel has ended, and all of its cells have been handled. The dispatcher calls
    /// [`Protocol::remove`] once it has told the program, or [`Protocol::defer_end`] if that takes
    /// more turns.
    End(Peer, Cause),
}

/// A peer's cells, lent to the dispatcher so that it can run handlers without the lock.
pub(crate) struct TurnInput {
    pub peer: Peer,
    /// Set in a channel's first turn.
    pub opened: Option<Opened>,
    /// Set in the first turn after the peer has moved.
    pub new_address: Option<SocketAddr>,
    pub inboxes: PerLane<Vec<Cell>>,
    /// How many cells of each inbox have been handled.
    pub used: PerLane<usize>,
    /// Requests run only while fewer than this many cells of answers have been made.
    pub reply_room: usize,
    /// Whether the channel has ended. No more will come for it, so none of its cells may be held.
    pub has_ended: bool,
    /// The dispatcher sets this for a lane whose cells must wait until it calls [`Protocol::resume`].
    pub is_held: PerLane<bool>,
    /// The number of the first cell in the inbox of requests.
    first_request: u64,
    arrivals: Arrivals,
}

impl TurnInput {
    /// When the next request cell to be handled arrived, and how many share that time.
    #[inline]
    pub fn next_arrival(&self) -> (Nanos, usize) {
        self.arrivals.of(self.first_request + self.used.requests as u64)
    }
}

/// What the endpoint needs to know of a channel that has opened.
#[derive(Clone, Copy)]
pub(crate) struct Opened {
    pub address: SocketAddr,
    /// The longest message that the peer takes.
    pub max_message_bytes: usize,
    /// The first channel of its connection.
    pub connection: Peer,
    pub is_encrypted: bool,
    pub uses_shared_memory: bool,
}

impl Protocol {
    /// How many turns are waiting.
    #[inline]
    pub fn turns(&self) -> usize {
        self.ready.len()
    }

    /// Queues the channel for a turn if it needs one.
    #[inline]
    pub(super) fn schedule(&mut self, slot: usize) {
        let entry = &self.table[slot];
        if entry.is_in_turn || !entry.is_known || self.ready.contains(slot) {
            return;
        }
        let has_cells = entry.must_announce || entry.has_moved || entry.channel.has_work();
        if !(has_cells || self.is_over(slot)) || entry.must_announce && self.has_predecessor(slot) {
            return;
        }
        // An end goes first, so that a program soon stops sending to a peer that has gone.
        if has_cells { self.ready.push_back(slot) } else { self.ready.push_front(slot) }
    }

    /// Whether the channel has ended, and has no cells left to handle before the program is told. A
    /// connection's end comes after those of its further channels.
    #[inline]
    fn is_over(&self, slot: usize) -> bool {
        let channel = &self.table[slot].channel;
        channel.ended().is_some()
            && !channel.has_work()
            && self.table.further_channels(slot).next().is_none()
    }

    /// Moves `peer` to the front of the queue, or returns false if it is not waiting for a turn.
    pub fn serve_first(&mut self, peer: Peer) -> bool {
        let is_waiting = self.channel(peer).is_some() && self.ready.contains(peer.index());
        if is_waiting {
            self.ready.push_front(peer.index());
        }
        is_waiting
    }

    /// Whether an earlier connection to the same address has ended, and the endpoint has not heard
    /// that yet. Nothing of that one may run after its successor has been announced. A
    /// further channel is announced only after its connection.
    #[cold]
    fn has_predecessor(&self, slot: usize) -> bool {
        let successor = &self.table[slot].channel;
        let first = self.table[slot].first;
        if slot != first {
            return self.table[first].must_announce;
        }
        let address = self.table.connection(slot).route().remote;
        self.table.slots_at(address).map(|slot| &self.table[slot]).any(|entry| {
            let earlier = &entry.channel;
            entry.is_known && earlier.ended().is_some() && earlier.peer() < successor.peer()
        })
    }

    #[inline]
    pub fn take_turn(&mut self) -> Option<Turn> {
        let slot = self.ready.pop()?;
        let is_over = self.is_over(slot);
        let entry = &mut self.table[slot];
        entry.is_in_turn = true;
        let peer = entry.channel.peer();
        if let Some(cause) = entry.channel.ended().filter(|_| is_over && !entry.must_announce) {
            return Some(Turn::End(peer, cause));
        }
        let reply_room = entry.channel.reply_room();
        let inboxes = entry.channel.lend_inboxes();
        let (first_request, arrivals) = entry.channel.lend_arrivals();
        let is_new = take(&mut entry.must_announce);
        let has_moved = take(&mut entry.has_moved);
        let has_ended = entry.channel.ended().is_some();
        Some(Turn::Input(TurnInput {
            peer,
            opened: is_new.then(|| self.announce(slot)),
            new_address: has_moved.then(|| self.table.connection(slot).route().remote),
            reply_room,
            inboxes,
            used: PerLane::default(),
            has_ended,
            is_held: PerLane::default(),
            first_request,
            arrivals,
        }))
    }

    #[cold]
    fn announce(&mut self, slot: usize) -> Opened {
        let connection = self.table.connection(slot);
        let first = self.table[slot].first;
        let theirs =
            connection.remote_offer().expect("only a connection that has opened is announced");
        let opened = Opened {
            address: connection.route().remote,
            max_message_bytes: theirs.max_message_bytes as usize,
            connection: self.table[first].channel.peer(),
            is_encrypted: theirs.features.encrypts(),
            uses_shared_memory: connection.route().ring.is_some(),
        };
        // Channels that the peer has opened meanwhile have been waiting for this.
        for further in Vec::from_iter(self.table.further_channels(slot)) {
            self.schedule(further);
        }
        opened
    }

    /// Who the peer of a channel is, if it has an identity.
    pub fn identity(&self, peer: Peer) -> Option<PublicKey> {
        self.table.connection(peer.index()).identity()
    }

    /// Takes back a turn's cells, with the `answers` that the handlers made.
    #[inline]
    pub fn finish_turn(
        &mut self,
        now: Nanos,
        cells: TurnInput,
        answers: &mut Messages,
        confirmation: Confirmation,
    ) -> Backlog {
        let mut channel = self.known_channel(cells.peer);
        channel.channel.restore_inboxes(cells.inboxes, cells.used, cells.arrivals);
        channel.channel.is_held = cells.is_held;
        channel.on_handled(now, answers);
        let backlog = channel.confirm(now, confirmation);
        self.leave_turn(cells.peer);
        self.schedule(cells.peer.index());
        backlog
    }

    /// Gives a channel whose cells have been [held](TurnInput::is_held) another turn.
    pub fn resume(&mut self, peer: Peer) {
        if self.channel(peer).is_some() {
            self.table[peer.index()].channel.is_held = PerLane::default();
            self.schedule(peer.index());
        }
    }

    /// Whether the next turn is the [`Turn::End`] of `peer`.
    #[inline]
    pub fn is_end_next(&self, peer: Peer) -> bool {
        self.ready.is_first(peer.index()) && self.is_over(peer.index())
    }

    /// Gives a channel another [`Turn::End`], after the other peers have had their turns.
    pub fn defer_end(&mut self, peer: Peer) {
        self.leave_turn(peer);
        self.ready.push_back(peer.index());
    }

    /// Forgets a channel whose end the program has been told of. It must have been transmitted
    /// since it last changed, so that its farewell has gone out.
    pub fn remove(&mut self, peer: Peer) {
        self.leave_turn(peer);
        let addresses = self.table.addresses(peer.index()).to_vec();
        let first = Some(self.table[peer.index()].first).filter(|&first| first != peer.index());
        self.forget(peer.index());
        // Its connection's end, or a successor, may have been waiting for this.
        let successors = addresses.into_iter().flat_map(|address| self.table.slots_at(address));
        for slot in Vec::from_iter(successors.chain(first)) {
            self.schedule(slot);
        }
    }

    #[inline]
    fn leave_turn(&mut self, peer: Peer) {
        let entry = &mut self.table[peer.index()];
        debug_assert!(entry.is_in_turn && entry.channel.peer() == peer);
        entry.is_in_turn = false;
    }
}
