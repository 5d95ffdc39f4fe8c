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

use super::transfer::{Backlog, Confirmation};
use super::{ChannelMut, State};
use crate::peer::Peer;
use crate::proto::lanes::{ActivePeers, Messages};
use crate::record::Label;
use crate::route::DatagramSink;
use crate::time::Nanos;
use crate::wire::cell::Cell;
use crate::wire::{Acks, Base, Datagram, Lane, LaneFields, Piece};

/// A message that has been received, and must be handled before any other.
pub(crate) struct Lone<'a> {
    pub peer: Peer,
    pub cell: &'a Cell,
}

pub(super) struct FastPath {
    /// The switch. When it is off, nothing in this file takes or sends a message, and no cell
    /// takes the [short cut](crate::proto::assembly).
    pub is_on: bool,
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

impl ChannelMut<'_> {
    /// Takes in a datagram with one cell after its link cell, if that cell is a whole message and
    /// the next to be handled. If not, nothing has changed.
    #[inline(always)]
    pub(in crate::proto) fn take_lone<'a>(
        &mut self,
        now: Nanos,
        datagram: Datagram<'a>,
        active_peers: &mut ActivePeers,
    ) -> Option<Lone<'a>> {
        let cell = &datagram.cells[1];
        let lane = self.lane_for_lone(cell)?;
        let is_next = self.channel.lanes.receive[lane].is_next(cell, datagram.base(lane));
        let path = self.connection.path_mut().filter(|_| is_next)?;
        let checked = path.link.check(datagram).ok().filter(|checked| checked.is_newest)?;
        self.channel.advance_to(checked.position.unwrap_or(0));
        self.channel.note_buffer_use(now, 1, active_peers);
        Some(self.accept_lone(now, lane, checked.lanes.acks, &checked.cells[0]))
    }

    /// As [`Self::take_lone`], for a record of one cell.
    #[inline(always)]
    pub(in crate::proto) fn take_lone_record<'a>(
        &mut self,
        now: Nanos,
        label: &Label,
        cell: &'a Cell,
    ) -> Option<Lone<'a>> {
        let lane = self.lane_for_lone(cell)?;
        self.channel.lanes.receive[lane].expects(label.number, 1).then_some(())?;
        Some(self.accept_lone(now, lane, self.channel.widen_acks(label.acks), cell))
    }

    /// The lane of `cell`, if it is a whole message whose handler could run at once.
    #[inline(always)]
    fn lane_for_lone(&self, cell: &Cell) -> Option<Lane> {
        let (channel, lane) = (&*self.channel, Lane::of(cell)?);
        let is_ready = matches!(channel.state, State::Open)
            && channel.fast_path.is_on
            && channel.lanes.receive[lane].is_idle()
            && !cell.is_continued()
            && !channel.acks.has_report(&channel.lanes)
            && (lane == Lane::Replies || channel.lanes.reply_room() > 0);
        is_ready.then_some(lane)
    }

    #[inline(always)]
    fn accept_lone<'a>(&mut self, now: Nanos, lane: Lane, acks: Acks, cell: &'a Cell) -> Lone<'a> {
        self.apply_deferred();
        self.channel.fast_path.deferred = Some(Deferred { at: now, acks, confirmed: 0 });
        self.channel.lanes.receive[lane].accept_as_lent();
        self.note_arrival(now, 1, true, false);
        Lone { peer: self.channel.peer, cell }
    }

    /// Ends the handling of a lone request, and leaves `answer` empty. An answer of one cell is
    /// sent at once if there is a `sink`, which the caller leaves out if more is about to be sent.
    #[inline(always)]
    pub fn finish_lone_request(
        &mut self,
        now: Nanos,
        answer: &mut Messages,
        sink: Option<&mut dyn DatagramSink>,
    ) {
        self.channel.lanes.receive.requests.end_loan(1);
        if let (Some(cell), Some(sink)) = (answer.only_cell(), sink)
            && self.send_lone(Lane::Replies, cell, sink, || now)
        {
            answer.clear();
        } else {
            self.on_handled(now, answer);
        }
    }

    /// Ends the handling of a lone answer.
    #[inline(always)]
    pub fn finish_lone_answer(&mut self, now: Nanos, confirmation: Confirmation) -> Backlog {
        let channel = &mut *self.channel;
        channel.lanes.receive.replies.end_loan(1);
        channel.on_consumed(now);
        // If every request has been sent and answered, none will be left, and no check can fail.
        let requests = &channel.lanes.send.requests;
        let can_defer =
            confirmation.are_all && confirmation.are_sound && requests.next() == requests.back();
        match &mut channel.fast_path.deferred {
            Some(deferred) if can_defer => {
                deferred.confirmed = confirmation.requests;
                Backlog { unconfirmed: 0, ..channel.backlog() }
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
        let channel = &mut *self.channel;
        let (State::Open, true, true) =
            (channel.state, channel.fast_path.is_on, self.connection.is_open())
        else {
            return false;
        };
        let Some((path, route)) = self.connection.outlet() else { return false };
        if !(channel.is_quiet() && channel.lanes.send[lane].has_credit()) {
            return false;
        } else if path.ring.is_some() {
            return self.write_lone(lane, cell, sink, now);
        }
        let Some(link) = path.link.framed().filter(|_| path.pipe.has_room()) else { return false };
        channel.acks.on_acknowledged();
        let number = channel.lanes.send[lane].next();
        let mut fields = LaneFields {
            channel: channel.number,
            acks: channel.lanes.grant(),
            ..LaneFields::default()
        };
        fields.bases[lane] = Base::of(number);
        let mut datagram = [Cell::zeroed(); 2];
        link.seal_one(&mut datagram, cell, number, fields);
        let outcome = sink.send(route, &datagram, datagram.len());

        let now = now();
        link.prepare_tags();
        self.apply_deferred();
        let path = self.connection.path_mut().expect("deferred work does not end a connection");
        let channel = &mut *self.channel;
        channel.lanes.send[lane].push(cell);
        let (cells, burst) =
            (channel.lanes.send[lane].advance(1), path.pipe.begin_burst(now, 1, 1));
        channel.recovery.on_sent(&mut path.pipe, lane, cells, burst, &mut channel.counters);
        self.note_send(now, outcome, 1);
        true
    }

    /// The rest of [`Self::send_lone`] for a connection that has a ring.
    #[inline(always)]
    fn write_lone(
        &mut self,
        lane: Lane,
        cell: &Cell,
        sink: &mut dyn DatagramSink,
        now: impl FnOnce() -> Nanos,
    ) -> bool {
        let Some(ring) = self.connection.ring().filter(|ring| ring.is_introduced) else {
            return false;
        };
        let label = self.channel.label(ring, lane);
        let outcome = sink.write(ring.id, &label, Piece::Cells(std::slice::from_ref(cell)));
        self.note_write(now(), outcome.map(drop));
        if outcome.is_ok() {
            self.apply_deferred();
            self.channel.lanes.send[lane].push(cell);
            self.channel.note_written(lane, 1);
        }
        outcome.is_ok()
    }

    /// Does the bookkeeping that has been deferred, if any has.
    #[inline(always)]
    pub(in crate::proto) fn apply_deferred(&mut self) {
        if self.channel.fast_path.has_deferred() {
            self.apply_deferred_acks();
        }
    }

    #[inline(never)]
    fn apply_deferred_acks(&mut self) {
        let Some(Deferred { at, acks, confirmed }) = self.channel.fast_path.deferred.take() else {
            return;
        };
        self.on_acks(at, acks, None);
        if confirmed > 0 {
            let are_short = confirmed == self.channel.backlog().unconfirmed;
            let is_released = self.release_requests(at, confirmed, are_short);
            debug_assert!(is_released && self.channel.backlog().unconfirmed == 0);
        }
    }
}
