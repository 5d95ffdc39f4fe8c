//! Cells on their way between the wire and the handlers: the general path.

use super::{Connection, State};
use crate::peer::Cause;
use crate::proto::lanes::{ActivePeers, UnconfirmedRequest};
use crate::proto::link::{Checked, Rejection};
use crate::route::{DatagramSink, Fault};
use crate::time::{NEVER, Nanos};
use crate::wire::cell::Cell;
use crate::wire::{Burst, Datagram, Lane, PerLane};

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
impl Connection {
    /// Has the link check a datagram. One that fails is counted and dropped.
    #[inline]
    pub(in crate::proto) fn check<'a>(&mut self, datagram: Datagram<'a>) -> Option<Checked<'a>> {
        let link = match &mut self.state {
            State::Open(path) | State::Closing { path, .. } => &mut path.link,
            State::Accepted(link) => link,
            // Until the welcome, a cell that names no connection may be from an earlier one.
            State::Dialing { crossed: Some(link), .. } if link.has_link_cells() => link,
            _ => return None,
        };
        let drops = &mut self.counters.drops;
        match link.check(datagram) {
            Ok(checked) => return Some(checked),
            Err(Rejection::Flaw(flaw)) => drops.count(flaw),
            Err(Rejection::Stale) => drops.stale += 1,
            Err(Rejection::Unauthenticated) => drops.unauthenticated += 1,
        }
        None
    }

    /// Takes in a datagram that has passed [`Self::check`].
    #[inline]
    pub(in crate::proto) fn on_datagram(
        &mut self,
        now: Nanos,
        checked: Checked<'_>,
        active_peers: &mut ActivePeers,
    ) {
        self.apply_deferred();
        let path = self.state.path_mut().expect("a datagram that passes opens its connection");
        let is_newest = checked.is_newest;
        let (cells, farewell) = path.read_control(now, checked, &mut self.lanes);
        let had_gaps = self.lanes.has_gaps();
        let duplicates = cells.len() - self.lanes.accept(cells);
        if duplicates > 0 {
            self.counters.drops.duplicate += duplicates as u64;
            path.acks.on_duplicate();
        }
        // The sender should hear of loss and its repair at once. And half a message gets no reply
        // that could carry its acknowledgement.
        let is_urgent = had_gaps
            || path.acks.has_report(&self.lanes)
            || cells.last().is_some_and(Cell::is_continued);
        self.note_arrival(now, cells.len(), is_newest, is_urgent, active_peers);
        if let Some(farewell) = farewell {
            self.on_farewell(farewell);
        }
    }

    /// The bookkeeping for a datagram that has brought `cells` for the lanes.
    #[inline(always)]
    pub(super) fn note_arrival(
        &mut self,
        now: Nanos,
        cells: usize,
        is_newest: bool,
        is_urgent: bool,
        active_peers: &mut ActivePeers,
    ) {
        self.counters.datagrams_received += 1;
        // An older datagram could be a replay, which shows nothing of the peer.
        if is_newest {
            self.liveness.on_heard(now);
        }
        active_peers.on_cells(now, &mut self.activity, cells);
        if let Some(path) = self.state.path_mut().filter(|_| cells > 0) {
            self.counters.cells_received += cells as u64;
            self.liveness.on_traffic();
            self.lanes.share.on_datagram(cells);
            path.acks.on_cells(now, cells, is_urgent);
        }
    }

    /// Whether a reset that names `id` is about this connection.
    pub(in crate::proto) fn is_reset_by(&self, id: u64) -> bool {
        self.state.path().is_some_and(|path| path.link.is_reset_by(id))
    }
}

/// From the lanes to the handlers, and back.
impl Connection {
    /// How many cells of answers the handlers may make. Nobody is left to take an ended
    /// connection's, so they are thrown away, and must not hold its last requests up.
    #[inline]
    pub(in crate::proto) fn reply_room(&self) -> usize {
        if self.ended().is_some() { self.lanes.window_cells() } else { self.lanes.reply_room() }
    }

    /// Whether it has cells that the handlers can take now.
    #[inline]
    pub(in crate::proto) fn has_work(&self) -> bool {
        let PerLane { requests, replies } = &self.lanes.receive;
        replies.has_input() || requests.has_input() && self.reply_room() > 0
    }

    #[inline]
    pub(in crate::proto) fn lend_inboxes(&mut self) -> PerLane<Vec<Cell>> {
        PerLane::from_fn(|lane| self.lanes.receive[lane].lend())
    }

    #[inline]
    pub(in crate::proto) fn restore_inboxes(
        &mut self,
        inboxes: PerLane<Vec<Cell>>,
        used: PerLane<usize>,
    ) {
        self.lanes.receive.requests.restore(inboxes.requests, used.requests);
        self.lanes.receive.replies.restore(inboxes.replies, used.replies);
    }

    /// Queues the `answers` that handlers have made, and leaves that vector empty. The credit that
    /// the handlers have freed goes out soon, if the peer needs it.
    #[inline]
    pub(in crate::proto) fn on_handled(&mut self, now: Nanos, answers: &mut Vec<Cell>) {
        if !answers.is_empty() {
            self.apply_deferred();
        }
        let Some(path) = self.state.path_mut() else { return answers.clear() };
        self.lanes.send.replies.append(answers);
        if self.lanes.is_peer_short_of_credit() {
            path.acks.on_credit_needed(now);
        }
    }

    /// Forgets the requests that were answered, and returns how many cells of requests are left. A
    /// peer that has broken the protocol is cut off.
    pub(in crate::proto) fn confirm(&mut self, now: Nanos, confirmation: Confirmation) -> usize {
        let Confirmation { requests, are_short, are_sound, .. } = confirmation;
        self.apply_deferred();
        if !(self.release_requests(now, requests, are_short) && are_sound) {
            self.lanes.receive.replies.discard();
            self.abandon(Cause::ProtocolViolation);
        }
        self.lanes.send.requests.backlog()
    }

    /// Forgets the oldest `confirmed` requests, and returns a copy of the next, whose answer says
    /// that it has failed. That one is confirmed later, like any other.
    ///
    /// Returns `None`, and forgets nothing, if the peer has answered more than it was sent.
    pub fn failed_request(&mut self, now: Nanos, confirmed: usize) -> Option<UnconfirmedRequest> {
        self.apply_deferred();
        self.lanes.send.requests.end_of_requests(confirmed + 1, false)?;
        self.release_requests(now, confirmed, false);
        self.lanes.send.requests.oldest_request()
    }

    /// Forgets the oldest `count` requests, or returns false if not that many have been sent.
    #[inline]
    pub(super) fn release_requests(&mut self, now: Nanos, count: usize, are_short: bool) -> bool {
        debug_assert!(!self.fast_path.has_deferred());
        let lanes = &mut self.lanes.send;
        let Some(end) = lanes.requests.end_of_requests(count, are_short) else { return false };
        // An answer shows that its request has arrived. On a bare link it can come before the
        // acknowledgement does.
        match self.state.path_mut() {
            Some(path) => path.recovery.acknowledge(now, lanes, Lane::Requests, end, None),
            None => lanes.requests.on_received(end),
        }
        lanes.requests.release(end);
        true
    }
}

/// From the program to the wire.
impl Connection {
    /// Queues the cells of requests, and leaves that vector empty. Returns how many cells of
    /// requests are unconfirmed.
    #[inline]
    pub fn queue_requests(&mut self, cells: &mut Vec<Cell>) -> usize {
        self.apply_deferred();
        self.lanes.send.requests.append(cells);
        self.lanes.send.requests.backlog()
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

    /// Whether there is surely nothing to send, and nothing left to handle.
    #[inline]
    pub(in crate::proto) fn is_at_rest(&self, now: Nanos) -> bool {
        matches!(&self.state, State::Open(path)
            if path.is_quiet(&self.lanes) && path.acks.due_at() > now)
            && !self.lanes.receive.any(|lane| lane.has_input())
    }

    #[inline]
    pub(in crate::proto) fn set_buffer_share(&mut self, bytes: Option<u64>) {
        self.lanes.share.set_bytes(bytes);
    }

    pub(in crate::proto) fn request_probe(&mut self) {
        self.state.path_mut().into_iter().for_each(|path| path.recovery.request_probe());
    }

    /// Makes an acknowledgement that is being held back due now.
    pub(in crate::proto) fn hasten_ack(&mut self, now: Nanos) {
        self.state.path_mut().into_iter().for_each(|path| path.acks.hasten(now));
    }

    /// Sends all that the windows allow, and returns when a probe or an acknowledgement falls due.
    #[inline]
    pub(super) fn send_bursts(
        &mut self,
        now: Nanos,
        burst: &mut Burst,
        sink: &mut dyn DatagramSink,
    ) -> Nanos {
        let farewell = self.closing_farewell();
        while let Some(path) = self.state.path_mut() {
            if !path.fill(now, &mut self.lanes, farewell, burst, &mut self.counters) {
                let probe_at =
                    path.recovery.arm_probe_timer(now, &self.lanes.send, farewell.is_some());
                return probe_at.min(path.acks.due_at());
            }
            self.send_burst(now, burst, sink);
        }
        NEVER
    }

    #[inline]
    pub(super) fn send_burst(
        &mut self,
        now: Nanos,
        burst: &mut Burst,
        sink: &mut dyn DatagramSink,
    ) {
        let (per_datagram, datagrams) = (burst.per_datagram(), burst.datagrams() as u64);
        let outcome = sink.send(&self.route, burst.cells(), per_datagram);
        self.note_send(now, outcome, datagrams);
    }

    /// The bookkeeping for one call that was to send `datagrams`.
    #[inline]
    pub(super) fn note_send(&mut self, now: Nanos, outcome: Result<(), Fault>, datagrams: u64) {
        self.counters.send_calls += 1;
        match outcome {
            Ok(()) => self.counters.datagrams_sent += datagrams,
            Err(fault) => self.on_send_failed(now, fault, datagrams),
        }
    }

    #[cold]
    fn on_send_failed(&mut self, now: Nanos, fault: Fault, datagrams: u64) {
        let can_shrink = |path: &mut super::Path| path.recovery.on_too_large(now);
        if !(fault == Fault::TooLarge && self.state.path_mut().is_some_and(can_shrink)) {
            self.counters.drops.unsent += datagrams;
            self.on_fault(now, self.route.remote, fault);
        }
    }
}
