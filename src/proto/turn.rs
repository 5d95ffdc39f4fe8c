//! Turns: the peers that have something for the handlers are served one at a time, round robin.

use std::net::SocketAddr;

use super::Protocol;
use super::connection::Confirmation;
use crate::peer::{Cause, Peer};
use crate::time::Nanos;
use crate::wire::PerLane;
use crate::wire::cell::Cell;

/// What one peer has for the handlers.
pub(crate) enum Turn {
    /// The dispatcher handles as many as it has time for, and calls [`Protocol::finish_turn`].
    Input(TurnInput),
    /// The connection has ended, and all of its cells have been handled. The dispatcher calls
    /// [`Protocol::remove`] once it has told the program, or [`Protocol::defer_end`] if that takes
    /// more turns.
    End(Peer, Cause),
}

/// A peer's cells, lent to the dispatcher so that it can run handlers without the lock.
pub(crate) struct TurnInput {
    pub peer: Peer,
    /// Set in a connection's first turn: its address, and the longest message that it takes.
    pub opened: Option<(SocketAddr, usize)>,
    pub inboxes: PerLane<Vec<Cell>>,
    /// How many cells of each inbox have been handled.
    pub used: PerLane<usize>,
    /// Requests run only while fewer than this many cells of answers have been made.
    pub reply_room: usize,
}

impl Protocol {
    /// How many turns are waiting.
    #[inline]
    pub fn turns(&self) -> usize {
        self.ready.len()
    }

    /// Queues the connection for a turn if it needs one.
    #[inline]
    pub(super) fn schedule(&mut self, slot: usize) {
        let entry = &self.table[slot];
        if entry.is_in_turn || !entry.is_known || self.ready.contains(slot) {
            return;
        }
        let has_cells = entry.must_announce || entry.connection.has_work();
        if !has_cells && entry.connection.ended().is_none()
            || entry.must_announce && self.has_predecessor(slot)
        {
            return;
        }
        // An end goes first, so that a program soon stops sending to a peer that has gone.
        if has_cells { self.ready.push_back(slot) } else { self.ready.push_front(slot) }
    }

    /// Moves `peer` to the front of the queue, if it is waiting for a turn.
    pub fn serve_first(&mut self, peer: Peer) {
        if self.connection(peer).is_some() && self.ready.contains(peer.index()) {
            self.ready.push_front(peer.index());
        }
    }

    /// Whether an earlier connection to the same address has ended, and the endpoint has not heard
    /// that yet. Nothing of that one may run after its successor has been announced.
    #[cold]
    fn has_predecessor(&self, slot: usize) -> bool {
        let successor = &self.table[slot].connection;
        self.table.slots_at(successor.route().remote).map(|slot| &self.table[slot]).any(|entry| {
            let earlier = &entry.connection;
            entry.is_known && earlier.ended().is_some() && earlier.peer() < successor.peer()
        })
    }

    #[inline]
    pub fn take_turn(&mut self) -> Option<Turn> {
        let entry = &mut self.table[self.ready.pop()?];
        entry.is_in_turn = true;
        let (is_first, connection) =
            (std::mem::take(&mut entry.must_announce), &mut entry.connection);
        if let Some(cause) = connection.ended().filter(|_| !is_first && !connection.has_work()) {
            return Some(Turn::End(connection.peer(), cause));
        }
        let offer = connection.remote_offer().filter(|_| is_first);
        Some(Turn::Input(TurnInput {
            peer: connection.peer(),
            opened: offer
                .map(|offer| (connection.route().remote, offer.max_message_bytes as usize)),
            reply_room: connection.reply_room(),
            inboxes: connection.lend_inboxes(),
            used: PerLane::default(),
        }))
    }

    /// Takes back a turn's cells, with the `answers` that the handlers made. Returns how many cells
    /// of requests to the peer are still unconfirmed.
    #[inline]
    pub fn finish_turn(
        &mut self,
        now: Nanos,
        cells: TurnInput,
        answers: &mut Vec<Cell>,
        confirmation: Confirmation,
    ) -> usize {
        let connection = self.known_connection(cells.peer);
        connection.restore_inboxes(cells.inboxes, cells.used);
        connection.on_handled(now, answers);
        let backlog = connection.confirm(now, confirmation);
        self.leave_turn(cells.peer);
        self.schedule(cells.peer.index());
        backlog
    }

    /// Whether the next turn is the [`Turn::End`] of `peer`.
    #[inline]
    pub fn is_end_next(&self, peer: Peer) -> bool {
        let connection = &self.table[peer.index()].connection;
        self.ready.is_first(peer.index()) && connection.ended().is_some() && !connection.has_work()
    }

    /// Gives a connection another [`Turn::End`], after the other peers have had their turns.
    pub fn defer_end(&mut self, peer: Peer) {
        self.leave_turn(peer);
        self.ready.push_back(peer.index());
    }

    /// Forgets a connection whose end the program has been told of. It must have been transmitted
    /// since it last changed, so that its farewell has gone out.
    pub fn remove(&mut self, peer: Peer) {
        self.leave_turn(peer);
        let addresses = self.table.addresses(peer.index()).to_vec();
        self.forget(peer.index());
        // A successor may have been waiting for this.
        let successors = addresses.into_iter().flat_map(|address| self.table.slots_at(address));
        for slot in Vec::from_iter(successors) {
            self.schedule(slot);
        }
    }

    #[inline]
    fn leave_turn(&mut self, peer: Peer) {
        let entry = &mut self.table[peer.index()];
        debug_assert!(entry.is_in_turn && entry.connection.peer() == peer);
        entry.is_in_turn = false;
    }
}
