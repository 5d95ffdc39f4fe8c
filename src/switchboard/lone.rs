//! The short way for a message that travels alone, as each does in a round trip.
//!
//! Like TCP's header prediction, it takes only what is exactly as expected, and leaves all else to
//! the general path. The cell skips the queues, and the bookkeeping waits until the next is away.

use bytemuck::Zeroable;

use super::Switchboard;
use super::connection::Answered;
use crate::cell::Cell;
use crate::circuit::{REPLIES, REQUESTS};
use crate::link::Admission;
use crate::link::packet::Frame;
use crate::peer::Peer;
use crate::route::Outlet;
use crate::time::Nanos;

/// A one-cell message that has been received, and must be handled before any other of its peer's.
pub(crate) struct Lone {
    pub peer: Peer,
    pub cell: Cell,
}

impl Switchboard {
    /// Takes in a datagram if it is a lone message. If not, nothing has changed.
    #[inline(always)]
    pub fn take_lone(&mut self, now: Nanos, datagram: &[Cell; 2]) -> Option<Lone> {
        if self.turns() > 0 || !self.gate.framing.is_sound_pair(datagram) {
            return None;
        }
        let frame = Frame::decode(&datagram[0])?;
        let slot = self.table.with_id(frame.to)?;
        let entry = self.table.get_mut(slot)?;
        let connection = &mut entry.connection;
        let lane = connection.circuit.receiver.lane_expecting(&datagram[1])?;
        let may_run = connection.is_open()
            && (lane == REPLIES || Self::reply_room(self.limits.window_cells, connection) > 0);
        if !may_run || connection.link.as_mut()?.admit_pair(&frame, datagram) != Admission::Newest {
            return None;
        }
        connection.counters.datagrams_received += 1;
        connection.circuit.on_lone(now, frame.acks, lane, &mut connection.counters);
        connection.liveness.on_heard(now);
        connection.liveness.on_traffic();
        self.senders.on_cells(now, &mut entry.activity, 1);
        Some(Lone { peer: connection.peer, cell: datagram[1] })
    }

    /// Ends the handling of a lone request. Its answer is sent at once if it can go alone too and
    /// `is_all` that there is to send, and is queued if not.
    #[inline(always)]
    pub fn finish_lone_request(
        &mut self,
        now: Nanos,
        peer: Peer,
        answer: &mut Vec<Cell>,
        is_all: bool,
        outlet: &mut dyn Outlet,
    ) {
        let Some(entry) = self.table.get_mut(peer.index()) else { return };
        entry.connection.circuit.receiver.lanes[REQUESTS].consumed += 1;
        if let ([cell], true) = (answer.as_slice(), is_all)
            && self.send_lone(peer, REPLIES, cell, outlet, || now)
        {
            answer.clear();
        } else if let Some(connection) = self.connection_mut(peer) {
            connection.circuit.sender.lanes[REPLIES].append(answer);
            connection.circuit.receiver.on_consumed(now);
        }
    }

    /// Ends the handling of a lone answer. Returns how many cells of requests are unconfirmed.
    #[inline(always)]
    pub fn finish_lone_answer(&mut self, now: Nanos, peer: Peer, answered: Answered) -> usize {
        let Some(connection) = self.connection_mut(peer) else { return 0 };
        let circuit = &mut connection.circuit;
        circuit.receiver.lanes[REPLIES].consumed += 1;
        circuit.receiver.on_consumed(now);
        if answered.are_all && answered.are_sound && circuit.postpone_confirm(answered.requests) {
            return 0;
        }
        connection.confirm(now, answered)
    }

    /// Sends a one-cell message ahead of all bookkeeping, even the look at the time. Returns false,
    /// and changes nothing, if it cannot go alone.
    #[inline(always)]
    pub fn send_lone(
        &mut self,
        peer: Peer,
        lane: usize,
        cell: &Cell,
        outlet: &mut dyn Outlet,
        now: impl FnOnce() -> Nanos,
    ) -> bool {
        let connection = self.table.get_mut(peer.index()).map(|entry| &mut entry.connection);
        let Some(connection) = connection.filter(|known| known.peer == peer && known.is_open())
        else {
            return false;
        };
        let circuit = &mut connection.circuit;
        let (Some(number), Some(link)) = (circuit.number_for_lone(lane), &mut connection.link)
        else {
            return false;
        };
        let mut datagram = [Cell::zeroed(); 2];
        link.seal_lone(
            &self.gate.framing,
            &mut datagram,
            cell,
            number,
            circuit.receiver.take_acks(),
        );
        let outcome = outlet.send(&connection.route, &datagram, datagram.len());

        let now = now();
        link.prepare();
        circuit.catch_up();
        circuit.sender.on_lone_sent(now, lane, cell);
        connection.counters.cells_sent += 1;
        connection.on_sent(now, outcome, 1);
        self.touch(peer.index());
        true
    }
}
