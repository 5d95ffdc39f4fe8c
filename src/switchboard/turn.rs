//! Lending a peer's cells to the dispatcher, which runs handlers without the switchboard.

use std::mem::take;
use std::net::SocketAddr;

use super::Switchboard;
use super::connection::{Answered, Connection};
use crate::cell::Cell;
use crate::circuit::{REPLIES, REQUESTS};
use crate::peer::{Cause, Peer};
use crate::time::Nanos;

/// All that one peer has for the handlers.
pub(crate) struct Turn {
    pub peer: Peer,
    /// Set in a connection's first turn: its address, and the longest message that it takes.
    pub opened: Option<(SocketAddr, usize)>,
    /// Set in its last turn.
    pub ended: Option<Cause>,
    pub inboxes: [Vec<Cell>; 2],
    /// How many cells of each inbox have been handled.
    pub used: [usize; 2],
    /// Requests run only while fewer than this many cells of replies have been made.
    pub reply_room: usize,
}

impl Switchboard {
    #[inline]
    pub(super) fn reply_room(window: usize, connection: &Connection) -> usize {
        window.saturating_sub(connection.circuit.sender.lanes[REPLIES].backlog())
    }

    /// Gives the connection a turn if it has anything for the handlers.
    #[inline]
    pub(super) fn enqueue_if_ready(&mut self, slot: usize) {
        let Some(entry) = self.table.get_mut(slot).filter(|entry| entry.is_known) else {
            return;
        };
        let connection = &entry.connection;
        let [requests, replies] = &connection.circuit.receiver.lanes;
        if connection.ended().is_some() {
            // An end goes first, so nothing of it can run after a successor's messages.
            if !std::mem::replace(&mut entry.is_leaving, true) {
                self.leaving.push_back(slot);
            }
        } else if !entry.is_ready
            && (connection.just_opened
                || !replies.inbox.is_empty()
                || !requests.inbox.is_empty()
                    && Self::reply_room(self.limits.window_cells, connection) > 0)
        {
            entry.is_ready = true;
            self.ready.push_back(slot);
        }
    }

    /// How many turns are waiting.
    #[inline]
    pub fn turns(&self) -> usize {
        self.leaving.len() + self.ready.len()
    }

    #[inline]
    pub fn take_turn(&mut self) -> Option<Turn> {
        let leaving = self.leaving.pop_front();
        let entry = self.table.get_mut(leaving.or_else(|| self.ready.pop_front())?)?;
        entry.is_ready &= leaving.is_some();
        let connection = &mut entry.connection;
        let opened = take(&mut connection.just_opened);
        Some(Turn {
            peer: connection.peer,
            opened: opened.then(|| (connection.route.remote, connection.peer_max_message_bytes())),
            ended: leaving.and(connection.ended()),
            reply_room: Self::reply_room(self.limits.window_cells, connection),
            inboxes: connection.circuit.receiver.lanes.each_mut().map(|lane| take(&mut lane.inbox)),
            used: [0; 2],
        })
    }

    /// Takes back a turn with the `replies` that it made. Returns how many cells of requests to
    /// the peer are still unconfirmed.
    #[inline]
    pub fn finish_turn(
        &mut self,
        now: Nanos,
        turn: Turn,
        replies: &mut Vec<Cell>,
        answered: Answered,
    ) -> usize {
        let Some(connection) = self.connection_mut(turn.peer) else {
            return 0;
        };
        let circuit = &mut connection.circuit;
        let [requests, answers] = turn.inboxes;
        circuit.receiver.lanes[REQUESTS].restore(requests, turn.used[REQUESTS]);
        circuit.receiver.lanes[REPLIES].restore(answers, turn.used[REPLIES]);
        circuit.receiver.on_consumed(now);
        circuit.sender.lanes[REPLIES].append(replies);
        connection.confirm(now, answered)
    }
}
