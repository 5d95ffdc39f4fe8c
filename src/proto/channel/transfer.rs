//! Cells on their way between the wire and the handlers: the general path.

use super::{Channel, ChannelMut, State};
use crate::peer::Cause;
use crate::proto::assembly::ShortCut;
use crate::proto::lanes::{ActivePeers, Arrivals, Messages, UnconfirmedRequest};
use crate::proto::link::Checked;
use crate::route::Route;
use crate::time::Nanos;
use crate::wire::cell::{Cell, Kind, PAYLOAD_BYTES};
use crate::wire::{Acks, Farewell, Lane, PathCell, PerLane, Status};

/// How full a channel's request lane is, in cells.
#[derive(Clone, Copy)]
pub(crate) struct Backlog {
    pub unconfirmed: usize,
    /// How many may be unconfirmed on this path.
    pub window: usize,
}

/// The answers to our requests that the dispatcher has handled.
#[derive(Clone, Copy)]
pub(crate) struct Confirmation {
    /// How many requests they were for.
    pub requests: usize,
    /// Whether those were all the requests that there were.
    pub are_all: bool,
    /// Whether each of those requests is known to be one cell.
    pub are_short: bool,
    /// Whether none of the answers broke the protocol.
    pub are_sound: bool,
}

/// From the wire to the lanes.
impl ChannelMut<'_> {
    /// Takes in a datagram that has passed its connection's checks.
    #[inline]
    pub(in crate::proto) fn on_datagram(
        &mut self,
        now: Nanos,
        from: Route,
        checked: Checked<'_>,
        active_peers: &mut ActivePeers,
        short_cut: Option<&mut ShortCut<'_>>,
    ) {
        let Checked { lanes, position, mut cells, is_newest } = checked;
        // An overtaken datagram would make cells that have since arrived look lost.
        let is_current = position.is_none_or(|position| self.channel.advance_to(position));
        let acks = position.and(Some(lanes.acks));
        let mut farewell = None;
        if cells.first().is_some_and(|cell| cell.kind() == Kind::Control) {
            (cells, farewell) = self.read_control(now, from, cells, acks, is_current);
        } else if let (Some(acks), true) = (acks, is_current) {
            self.defer_acks(now, acks);
        }
        let taken = short_cut.and_then(|it| self.channel.take_long(cells, lanes.bases, it));
        let rest = &cells[taken.unwrap_or(0)..];
        if taken.is_none() || !rest.is_empty() {
            self.apply_deferred();
        }
        let channel = &mut *self.channel;
        let had_gaps = channel.lanes.has_gaps();
        let is_first_word = channel.is_unheard;
        let duplicates = rest.len() - channel.lanes.accept(rest, lanes.bases);
        if duplicates > 0 {
            channel.counters.drops.duplicate += duplicates as u64;
            // A needless resend comes in a new datagram. A copy of an old one, which anyone on the
            // path can make, must not undo the sender's answer to a real loss.
            channel.acks.on_duplicates(if is_current { duplicates } else { 0 });
        }
        // The sender should hear of loss and its repair at once.
        let is_urgent = had_gaps || channel.acks.has_report(&channel.lanes);
        channel.note_buffer_use(now, cells.len(), active_peers);
        channel.lanes.note_arrivals(now);
        self.note_arrival(now, cells.len(), is_newest, is_urgent);
        if self.connection.path_mut().is_some_and(|path| path.pipe.wants_sample(now, cells.len())) {
            self.channel.recovery.request_probe();
        }
        if let Some(farewell) = farewell {
            self.on_farewell(farewell, is_first_word);
        }
    }

    /// Takes in the control cells at the start of `cells`. Returns the cells that are for the
    /// lanes, and the peer's farewell if it says one. Control cells of an unknown kind are skipped,
    /// so that a later release can add some.
    #[inline(never)]
    fn read_control<'a>(
        &mut self,
        now: Nanos,
        from: Route,
        cells: &'a [Cell],
        acks: Option<Acks>,
        is_current: bool,
    ) -> (&'a [Cell], Option<Farewell>) {
        self.apply_deferred();
        let (format, _) =
            self.connection.terms().expect("a datagram that passes opens its connection");
        let status = Status::decode(format, cells);
        let status = status.as_ref();
        let acks = status.and_then(|status| status.acks).or(acks);
        let farewell = status.and_then(|status| status.farewell);
        // A further channel's `Gone` and `NoChannel` can be sent after its lanes have been dropped,
        // so their acknowledgements are only zeros.
        let has_acks =
            self.channel.is_first() || matches!(farewell, None | Some(Farewell::Closing(_)));
        if let (Some(acks), true) = (acks, is_current && has_acks) {
            self.on_acks(now, acks, status);
        }
        if let Some(probe) = status.and_then(|status| status.probe).filter(|_| is_current) {
            self.channel.acks.on_probe(probe);
        }
        if let Some(cell) = PathCell::decode(&cells[0]).filter(|_| !format.is_bare()) {
            self.connection.on_path_cell(now, from, cell, cells.len());
        }
        let control_cells = cells.iter().take_while(|cell| cell.kind() == Kind::Control).count();
        (&cells[control_cells..], farewell)
    }

    #[inline]
    pub(super) fn on_acks(&mut self, now: Nanos, acks: Acks, status: Option<&Status>) {
        if let Some(path) = self.connection.path_mut() {
            let Channel { recovery, lanes, .. } = self.channel;
            recovery.on_acks(now, &mut path.pipe, &mut lanes.send, acks, status);
        }
    }

    /// The bookkeeping for a datagram or a record that has brought `cells` for the lanes.
    #[inline(always)]
    pub(super) fn note_arrival(
        &mut self,
        now: Nanos,
        cells: usize,
        is_newest: bool,
        is_urgent: bool,
    ) {
        let channel = &mut *self.channel;
        let connection = &mut *self.connection;
        channel.counters.datagrams_received += 1;
        channel.is_unheard = false;
        // An older datagram could be a replay, which shows nothing of the peer.
        if is_newest {
            connection.liveness.on_heard(now);
        }
        if let Some(path) = connection.path().filter(|_| cells > 0) {
            channel.counters.cells_received += cells as u64;
            channel.acks.on_cells(now, cells, is_urgent, path.pipe.ack_hold_time());
            connection.liveness.on_traffic();
        }
    }
}

impl Channel {
    /// Counts a datagram with `cells` for the lanes against the socket's buffer.
    #[inline(always)]
    pub(super) fn note_buffer_use(&mut self, now: Nanos, cells: usize, peers: &mut ActivePeers) {
        peers.on_cells(now, &mut self.activity, cells);
        if cells > 0 {
            self.lanes.share.on_datagram(cells);
        }
    }

    /// Notes a datagram at `position`, and returns whether it is the newest on this channel.
    #[inline(always)]
    pub(super) fn advance_to(&mut self, position: u64) -> bool {
        let is_current = position >= self.next_position;
        self.next_position = self.next_position.max(position.saturating_add(1));
        is_current
    }
}

/// From the lanes to the handlers.
impl Channel {
    /// How many cells of answers the handlers may make. Nobody is left to take an ended
    /// channel's, so they are thrown away, and must not hold its last requests up.
    #[inline]
    pub(in crate::proto) fn reply_room(&self) -> usize {
        if self.ended().is_some() {
            self.lanes.send_window(Lane::Replies)
        } else {
            self.lanes.reply_room()
        }
    }

    /// Whether it has cells that the handlers can take now.
    #[inline]
    pub(in crate::proto) fn has_work(&self) -> bool {
        let has_input = |lane| {
            self.lanes.receive[lane].has_input() && (!self.is_held[lane] || self.ended().is_some())
        };
        has_input(Lane::Replies) || has_input(Lane::Requests) && self.reply_room() > 0
    }

    #[inline]
    pub(in crate::proto) fn lend_inboxes(&mut self) -> PerLane<Vec<Cell>> {
        PerLane::from_fn(|lane| self.lanes.receive[lane].lend())
    }

    /// The number of the first request cell that waits, and when those that wait arrived.
    #[inline]
    pub(in crate::proto) fn lend_arrivals(&mut self) -> (u64, Arrivals) {
        (self.lanes.receive.requests.consumed(), std::mem::take(&mut self.lanes.arrivals))
    }

    #[inline]
    pub(in crate::proto) fn restore_inboxes(
        &mut self,
        inboxes: PerLane<Vec<Cell>>,
        used: PerLane<usize>,
        arrivals: Arrivals,
    ) {
        self.lanes.receive.requests.restore(inboxes.requests, used.requests);
        self.lanes.receive.replies.restore(inboxes.replies, used.replies);
        self.lanes.arrivals.restore(arrivals, self.lanes.receive.requests.consumed());
    }

    #[inline(always)]
    pub(super) fn backlog(&self) -> Backlog {
        let window = self.lanes.send_window(Lane::Requests);
        Backlog { unconfirmed: self.lanes.send.requests.backlog(), window }
    }

    /// Has the credit that the handlers have freed go out soon, if the peer needs it.
    #[inline]
    pub(super) fn on_consumed(&mut self, now: Nanos) {
        if self.lanes.is_peer_short_of_credit() {
            self.acks.on_credit_changed(now);
        }
    }

    /// Where the queued requests end, if some have not been on the wire.
    #[inline]
    pub fn end_of_unsent(&self) -> Option<u64> {
        Some(self.lanes.send.requests.back()).filter(|&end| !self.has_sent(end))
    }

    /// Whether the request cells before `end` have all been on the wire.
    #[inline]
    pub fn has_sent(&self, end: u64) -> bool {
        self.lanes.send.requests.next() >= end
    }

    /// Whether the peer has received all that it ever will.
    pub fn is_delivered(&self) -> bool {
        debug_assert!(!self.fast_path.has_deferred());
        self.ended().is_some() || self.lanes.send.all(|lane| lane.is_delivered())
    }

    /// Whether the peer is not known to have all of the requests, even if the channel has ended.
    pub fn has_undelivered_requests(&self) -> bool {
        // Some can lie past the end of a lane that has been closed.
        self.lanes.send.requests.received() < self.lanes.send.requests.back()
    }

    /// How many cells of both lanes the peer has received.
    pub fn cells_delivered(&self) -> u64 {
        self.lanes.send.requests.received() + self.lanes.send.replies.received()
    }

    /// How many bytes the cells of both lanes hold that the peer has not received.
    pub fn queued_bytes(&self) -> u64 {
        let queued = self.lanes.send.requests.back() + self.lanes.send.replies.back();
        (queued - self.cells_delivered()) * PAYLOAD_BYTES as u64
    }

    /// Whether there is surely nothing to send, and nothing left to handle.
    #[inline]
    pub(in crate::proto) fn is_at_rest(&self, now: Nanos) -> bool {
        matches!(self.state, State::Open)
            && self.is_quiet()
            && self.acks.due_at() > now
            && (!self.lanes.send.replies.has_unsent() || self.fast_path.receipts_due_at > now)
            && !self.lanes.receive.any(|lane| lane.has_input())
    }
}

/// From the handlers and the program to the lanes.
impl ChannelMut<'_> {
    /// Queues the `answers` that handlers have made, and leaves them empty.
    #[inline]
    pub(in crate::proto) fn on_handled(&mut self, now: Nanos, answers: &mut Messages) {
        if self.channel.ended().is_some() {
            return answers.clear();
        }
        if answers.len() > 0 {
            self.apply_deferred();
            self.channel.lanes.send.replies.append(answers);
        }
        self.channel.on_consumed(now);
    }

    /// Forgets the requests that were answered. A peer that has broken the protocol is cut off.
    pub(in crate::proto) fn confirm(&mut self, now: Nanos, confirmation: Confirmation) -> Backlog {
        let Confirmation { requests, are_short, are_sound, .. } = confirmation;
        self.apply_deferred();
        if !(self.release_requests(now, requests, are_short) && are_sound) {
            self.channel.lanes.receive.replies.discard();
            self.abandon(Cause::ProtocolViolation);
        }
        self.channel.backlog()
    }

    /// Forgets the oldest `confirmed` requests, and returns a copy of the next, whose answer says
    /// that it has failed. That one is confirmed later, like any other.
    ///
    /// Returns `None`, and forgets nothing, if the peer has answered more than it was sent.
    pub fn failed_request(&mut self, now: Nanos, confirmed: usize) -> Option<UnconfirmedRequest> {
        self.apply_deferred();
        self.channel.lanes.send.requests.end_of_requests(confirmed + 1, false)?;
        self.release_requests(now, confirmed, false);
        self.channel.lanes.send.requests.oldest_request()
    }

    /// Forgets the oldest `count` requests, or returns false if not that many have been sent.
    #[inline]
    pub(super) fn release_requests(&mut self, now: Nanos, count: usize, are_short: bool) -> bool {
        debug_assert!(!self.channel.fast_path.has_deferred());
        let Channel { recovery, lanes, .. } = self.channel;
        let lanes = &mut lanes.send;
        let Some(end) = lanes.requests.end_of_requests(count, are_short) else { return false };
        // An answer shows that its request has arrived, even if no acknowledgement has said so.
        match self.connection.outlet() {
            Some((path, _)) => {
                recovery.acknowledge(now, &mut path.pipe, lanes, Lane::Requests, end, None)
            }
            None => lanes.requests.on_received(end),
        }
        lanes.requests.release(end);
        true
    }

    #[inline(always)]
    pub fn backlog(&self) -> Backlog {
        self.channel.backlog()
    }

    /// Queues `requests`, and leaves them empty.
    #[inline]
    pub fn queue_requests(&mut self, requests: &mut Messages) -> Backlog {
        self.apply_deferred();
        self.channel.lanes.send.requests.append(requests);
        self.channel.backlog()
    }
}
