//! The fast path, for a message that travels alone, as each does in a round trip. What a message of
//! several cells needs besides is in [`fast_long`](super::fast_long).
//!
//! Like TCP's header prediction, it takes only what is exactly as expected, and leaves all else to
//! the general path in [`transfer`](super::transfer). It calls the same steps, in an order that
//! gets the next datagram out sooner:
//!
//! - A cell that arrives goes to its handler without passing through the inbox.
//! - A cell that is sent goes on the wire first, and into its lane afterwards.
//! - The acknowledgements that came with a cell are applied after the next one has been sent. In a
//!   steady exchange, that work is then done while the other side is busy.
//!
//! Until they are applied, the send lanes only look fuller than they are.
//!
//! The general path knows of one more thing here: [receipts that wait](ChannelMut::let_receipt_wait) are in
//! the reply lane, and are no reason to send before they are due.

use bytemuck::Zeroable;

use super::transfer::{Backlog, Confirmation};
use super::{Channel, ChannelMut, State};
use crate::peer::Peer;
use crate::proto::lanes::{ActivePeers, Messages, SendLane};
use crate::record::Label;
use crate::route::{DatagramSink, Fault};
use crate::time::{MILLISECOND, Nanos};
use crate::wire::cell::Cell;
use crate::wire::{Acks, Base, Burst, Datagram, Lane, LaneFields, PerLane, Piece};

/// [Receipts that wait](ChannelMut::let_receipt_wait) leave when there are this many, or after this
/// time.
const MAX_WAITING_RECEIPTS: u64 = 128;
const MAX_RECEIPT_WAIT: Nanos = MILLISECOND;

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
    /// The unsent cells of the reply lane before this are [receipts that
    /// wait](ChannelMut::let_receipt_wait).
    pub receipts_end: u64,
    pub receipts_due_at: Nanos,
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
        Self { is_on, deferred: None, receipts_end: 0, receipts_due_at: 0 }
    }

    pub fn has_deferred(&self) -> bool {
        self.deferred.is_some()
    }
}

impl Channel {
    /// Whether the handler could run at once if `cell` is the next of `lane`.
    #[inline(always)]
    pub(super) fn may_run_alone(&self, lane: Lane, cell: &Cell) -> bool {
        matches!(self.state, State::Open)
            && self.fast_path.is_on
            && !cell.is_continued()
            && !self.acks.has_report(&self.lanes)
            && (lane == Lane::Replies || self.lanes.reply_room() > 0)
    }

    /// The lane of `cell`, if it is a whole message whose handler could run at once.
    #[inline(always)]
    fn lane_for_lone(&self, cell: &Cell) -> Option<Lane> {
        let lane = Lane::of(cell)?;
        (self.lanes.receive[lane].is_idle() && self.may_run_alone(lane, cell)).then_some(lane)
    }

    /// What the link cell says of a datagram that acknowledges all that has arrived.
    #[inline(always)]
    pub(super) fn lane_fields(&mut self) -> LaneFields {
        self.acks.on_acknowledged();
        LaneFields { channel: self.number, acks: self.lanes.grant(), ..LaneFields::default() }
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
        let channel = &*self.channel;
        let bases = PerLane::from_fn(|lane| datagram.base(lane));
        let choose = |cell: &Cell| {
            let lane = channel.lane_for_lone(cell)?;
            channel.lanes.receive[lane].is_next(cell, bases[lane]).then_some(lane)
        };
        let (checked, lane) = self.connection.path_mut()?.link.check_lone(datagram, choose)?;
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
        let lane = self.channel.lane_for_lone(cell)?;
        if !self.channel.lanes.receive[lane].expects(label.number, 1) {
            return None;
        }
        Some(self.accept_lone(now, lane, self.channel.widen_acks(label.acks), cell))
    }

    #[inline(always)]
    fn accept_lone<'a>(&mut self, now: Nanos, lane: Lane, acks: Acks, cell: &'a Cell) -> Lone<'a> {
        self.defer_acks(now, acks);
        self.channel.lanes.receive[lane].accept_as_lent();
        self.note_arrival(now, 1, true, false);
        Lone { peer: self.channel.peer, cell }
    }

    /// Ends the handling of a lone request, and leaves `answer` empty. The answer is sent at once
    /// if there is an `outlet`, which the caller leaves out if more is about to be sent.
    #[inline(always)]
    pub fn finish_lone_request(
        &mut self,
        now: Nanos,
        answer: &mut Messages,
        outlet: Option<(&mut Burst, &mut dyn DatagramSink)>,
    ) {
        self.channel.lanes.receive.requests.end_loan(1);
        let is_sent = outlet.is_some_and(|(burst, sink)| match answer.only_cell() {
            Some(cell) => self.send_lone(Lane::Replies, cell, sink, || now),
            None => self.send_long(Lane::Replies, answer, (burst, sink), || now),
        });
        if is_sent { answer.clear() } else { self.on_handled(now, answer) }
    }

    /// As [`Self::finish_lone_request`], if all of the answer is a `receipt` that can wait. On a
    /// connection through shared memory it is held back, so that several leave together. A receipt
    /// cannot share a cache line with a lone request, so sending it at once would double that
    /// request's time. Returns whether it waits.
    #[inline(always)]
    pub fn let_receipt_wait(&mut self, now: Nanos, receipt: &mut Messages) -> bool {
        let Channel { lanes, fast_path, state, .. } = &mut *self.channel;
        let next = lanes.send.replies.next();
        let back = lanes.send.replies.back();
        let may_wait = self.connection.ring().is_some()
            && matches!(state, State::Open)
            && back == next.max(fast_path.receipts_end)
            && back + 1 - next < MAX_WAITING_RECEIPTS;
        let Some(cell) = receipt.only_cell().filter(|_| may_wait) else {
            self.finish_lone_request(now, receipt, None);
            return false;
        };
        lanes.receive.requests.end_loan(1);
        lanes.send.replies.push(cell);
        receipt.clear();
        fast_path.receipts_end = back + 1;
        if back == next {
            fast_path.receipts_due_at = now + MAX_RECEIPT_WAIT;
        }
        self.channel.on_consumed(now);
        true
    }

    /// Ends the handling of a lone answer.
    #[inline(always)]
    pub fn finish_lone_answer(&mut self, now: Nanos, confirmation: Confirmation) -> Backlog {
        let channel = &mut *self.channel;
        channel.lanes.receive.replies.end_loan(1);
        channel.on_consumed(now);
        // If every request has been sent and answered, none will be left, and no check can fail.
        let requests = &channel.lanes.send.requests;
        let is_settled = confirmation.are_all && requests.next() == requests.back();
        // The program may be waiting to have its memory back.
        let is_owned = confirmation.are_short || !requests.has_borrowed();
        let can_defer = is_settled && is_owned && confirmation.are_sound;
        match &mut channel.fast_path.deferred {
            Some(deferred) if can_defer => {
                deferred.confirmed = confirmation.requests;
                Backlog { unconfirmed: 0, ..channel.backlog() }
            }
            _ => self.confirm(now, confirmation),
        }
    }

    /// Whether a message for `lane` has nothing to wait for, and nothing else needs a datagram.
    #[inline(always)]
    pub(super) fn may_send_alone(&self, lane: Lane) -> bool {
        let channel = &*self.channel;
        matches!(channel.state, State::Open)
            && channel.fast_path.is_on
            && self.connection.is_open()
            && channel.is_quiet()
            && !channel.lanes.send[lane].has_unsent()
            && channel.lanes.send[lane].has_credit()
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
        let may_send = self.may_send_alone(lane);
        let channel = &mut *self.channel;
        let Some((path, route)) = self.connection.outlet() else { return false };
        if !may_send {
            return false;
        } else if path.ring.is_some() {
            return self.write_lone(lane, cell, sink, now);
        }
        let Some(link) = path.link.framed().filter(|_| path.pipe.has_room_for(1)) else {
            return false;
        };
        let number = channel.lanes.send[lane].next();
        let mut fields = channel.lane_fields();
        fields.bases[lane] = Base::of(number);
        let mut datagram = [Cell::zeroed(); 2];
        link.seal_one(&mut datagram, cell, number, fields);
        let outcome = sink.send(route, &datagram, datagram.len());

        let now = now();
        link.prepare_tags();
        self.after_lone_send(now, lane, [1, 1], |queue| queue.push(cell));
        self.note_send(now, outcome, 1);
        true
    }

    /// The bookkeeping for a message of `all` cells, of which the first `sent` are on the wire
    /// already. `queue` adds the message to its lane.
    #[inline(always)]
    pub(super) fn after_lone_send(
        &mut self,
        now: Nanos,
        lane: Lane,
        [sent, all]: [usize; 2],
        queue: impl FnOnce(&mut SendLane),
    ) {
        self.apply_deferred();
        let path = self.connection.path_mut().expect("deferred work does not end a connection");
        let channel = &mut *self.channel;
        queue(&mut channel.lanes.send[lane]);
        let cells = channel.lanes.send[lane].advance(sent);
        let burst = path.pipe.begin_burst(now, all, sent);
        channel.recovery.on_sent(&mut path.pipe, lane, cells, burst, &mut channel.counters);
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
        self.after_lone_write(now, lane, outcome, |queue| queue.push(cell))
    }

    /// As [`Self::after_lone_send`], for a ring. Returns false if nothing has been `written`.
    #[inline(always)]
    pub(super) fn after_lone_write(
        &mut self,
        now: impl FnOnce() -> Nanos,
        lane: Lane,
        written: Result<usize, Fault>,
        queue: impl FnOnce(&mut SendLane),
    ) -> bool {
        self.note_write(now, written.map(drop));
        if let Ok(cells) = written {
            self.apply_deferred();
            queue(&mut self.channel.lanes.send[lane]);
            self.channel.note_written(lane, cells);
        }
        written.is_ok()
    }

    /// Keeps `acks` for later. All datagrams of a burst have the same ones, which are applied once.
    #[inline(always)]
    pub(super) fn defer_acks(&mut self, now: Nanos, acks: Acks) {
        let deferred = &self.channel.fast_path.deferred;
        if deferred.as_ref().is_none_or(|known| known.acks != acks || known.confirmed > 0) {
            self.apply_deferred();
            self.channel.fast_path.deferred = Some(Deferred { at: now, acks, confirmed: 0 });
        }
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
