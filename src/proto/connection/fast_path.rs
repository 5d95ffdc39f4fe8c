//! The fast path, for a one-cell message that travels alone, as each does in a round trip.
//!
//! Like TCP's header prediction, it takes only what is exactly as expected, and leaves all else to
//! the general path in [`transfer`](super::transfer). It has no bookkeeping of its own. It calls
//! the same steps, in an order that gets the next datagram out sooner:
//!
//! - A cell that arrives goes to its handler without passing through the inbox.
//! - A cell that is sent goes on the wire first, and into its lane afterwards.
//! - The acknowledgements that came with a cell are applied after the next one has been sent. In a
//!   steady exchange, that work is then done while the other side is busy.
//!
//! Until they are applied, the send lanes only look fuller than they are.

use bytemuck::Zeroable;

use super::path::Path;
use super::transfer::Confirmation;
use super::{Connection, State};
use crate::peer::Peer;
use crate::proto::lanes::ActivePeers;
use crate::route::DatagramSink;
use crate::time::Nanos;
use crate::wire::cell::Cell;
use crate::wire::{Acks, Datagram, Lane};

/// A message that has been received, and must be handled before any other.
pub(crate) struct Lone<'a> {
    pub peer: Peer,
    pub cell: &'a Cell,
}

pub(super) struct FastPath {
    /// The switch. When it is off, nothing in this file takes or sends a message.
    is_on: bool,
    deferred: Option<Deferred>,
}

/// What the last lone message has told us of our own cells.
struct Deferred {
    at: Nanos,
    acks: Acks,
    /// How many requests it has answered. If not 0, that is every request in the lane.
    confirmed: usize,
}

impl FastPath {
    pub fn new(is_on: bool) -> Self {
        Self { is_on, deferred: None }
    }

    pub fn has_deferred(&self) -> bool {
        self.deferred.is_some()
    }
}

impl Connection {
    /// Takes in a datagram with one cell after its link cell, if that cell is a whole message and
    /// the next to be handled. If not, nothing has changed.
    #[inline(always)]
    pub(in crate::proto) fn take_lone<'a>(
        &mut self,
        now: Nanos,
        datagram: Datagram<'a>,
        active_peers: &mut ActivePeers,
    ) -> Option<Lone<'a>> {
        let (State::Open(path), true) = (&mut self.state, self.fast_path.is_on) else {
            return None;
        };
        let cell = &datagram.cells[1];
        let lane = Lane::of(cell)?;
        let is_expected = self.lanes.receive[lane].is_idle()
            && self.lanes.receive[lane].is_next(cell)
            && !cell.is_continued()
            && !path.acks.has_report(&self.lanes)
            && (lane == Lane::Replies || self.lanes.reply_room() > 0);
        if !is_expected {
            return None;
        }
        let checked = path.link.check(datagram).ok().filter(|checked| checked.is_newest)?;
        self.apply_deferred();
        self.fast_path.deferred = checked.acks.map(|acks| Deferred { at: now, acks, confirmed: 0 });
        self.lanes.receive[lane].accept_as_lent();
        self.note_arrival(now, 1, true, false, active_peers);
        Some(Lone { peer: self.peer, cell: &checked.cells[0] })
    }

    /// Ends the handling of a lone request, and leaves `answer` empty. An answer of one cell is
    /// sent at once if there is a `sink`, which the caller leaves out if more is about to be sent.
    #[inline(always)]
    pub fn finish_lone_request(
        &mut self,
        now: Nanos,
        answer: &mut Vec<Cell>,
        sink: Option<&mut dyn DatagramSink>,
    ) {
        self.lanes.receive.requests.end_loan(1);
        if let ([cell], Some(sink)) = (answer.as_slice(), sink)
            && self.send_lone(Lane::Replies, cell, sink, || now)
        {
            answer.clear();
        } else {
            self.on_handled(now, answer);
        }
    }

    /// Ends the handling of a lone answer. Returns how many cells of requests are unconfirmed.
    #[inline(always)]
    pub fn finish_lone_answer(&mut self, now: Nanos, confirmation: Confirmation) -> usize {
        self.lanes.receive.replies.end_loan(1);
        self.on_handled(now, &mut Vec::new());
        // If every request has been sent and answered, none will be left, and no check can fail.
        let requests = &self.lanes.send.requests;
        let can_defer =
            confirmation.are_all && confirmation.are_sound && requests.next() == requests.back();
        match &mut self.fast_path.deferred {
            Some(deferred) if can_defer => {
                deferred.confirmed = confirmation.requests;
                0
            }
            _ => self.confirm(now, confirmation),
        }
    }

    /// Sends a one-cell message in a datagram of its own, ahead of all bookkeeping and even of the
    /// look at the time. Returns false, and changes nothing, if anything else is to be sent or a
    /// window is shut.
    #[inline(always)]
    pub fn send_lone(
        &mut self,
        lane: Lane,
        cell: &Cell,
        sink: &mut dyn DatagramSink,
        now: impl FnOnce() -> Nanos,
    ) -> bool {
        let (State::Open(path), true) = (&mut self.state, self.fast_path.is_on) else {
            return false;
        };
        let may_go = path.is_quiet(&self.lanes)
            && path.recovery.budget() > 0
            && self.lanes.send[lane].has_credit();
        let Some(link) = path.link.framed().filter(|_| may_go) else { return false };
        let acks = Path::take_acks(&mut path.acks, &mut self.lanes);
        let mut datagram = [Cell::zeroed(); 2];
        link.seal_one(&mut datagram, cell, self.lanes.send[lane].next(), acks);
        let outcome = sink.send(&self.route, &datagram, datagram.len());

        let now = now();
        link.prepare_tags();
        self.apply_deferred();
        let path = self.state.path_mut().expect("deferred work does not end a connection");
        self.lanes.send[lane].push(cell);
        let (cells, burst) =
            (self.lanes.send[lane].advance(1), path.recovery.begin_burst(now, 1, 1));
        path.recovery.on_sent(lane, cells, burst, false, &mut self.counters);
        self.note_send(now, outcome, 1);
        true
    }

    /// Does the bookkeeping that has been deferred, if any has.
    #[inline(always)]
    pub(super) fn apply_deferred(&mut self) {
        if self.fast_path.has_deferred() {
            self.apply_deferred_acks();
        }
    }

    #[inline(never)]
    fn apply_deferred_acks(&mut self) {
        let Some(Deferred { at, acks, confirmed }) = self.fast_path.deferred.take() else { return };
        let path =
            self.state.path_mut().expect("deferred work is applied before a connection ends");
        path.recovery.on_acks(at, &mut self.lanes.send, acks, None, true);
        if confirmed > 0 {
            let are_short = confirmed == self.lanes.send.requests.backlog();
            let is_released = self.release_requests(at, confirmed, are_short);
            debug_assert!(is_released && self.lanes.send.requests.backlog() == 0);
        }
    }
}
