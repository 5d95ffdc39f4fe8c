//! One connection from set-up to its end: a link, a circuit, and a watch on the peer.

use std::net::SocketAddr;

use super::Limits;
use super::dial::Dial;
use super::liveness::Liveness;
use crate::cell::Cell;
use crate::circuit::status::{Farewell, widen};
use crate::circuit::{Circuit, REPLIES, REQUESTS};
use crate::counters::Counters;
use crate::link::packet::{AckBytes, Offer};
use crate::link::{Burst, Gate, Link};
use crate::peer::{Cause, Peer};
use crate::route::{Fault, Outlet, Route};
use crate::time::{NEVER, Nanos, SECOND};

/// How long a closing side whose own requests are all confirmed waits for a silent peer.
const LINGER: Nanos = 2 * SECOND;

pub(super) enum Phase {
    Dialing(Dial),
    /// We have accepted a join, which may be a replay until the caller sends a datagram.
    Welcomed,
    Open,
    Ended(Cause),
}

/// The answers that the dispatcher has handled.
#[derive(Clone, Copy)]
pub(crate) struct Answered {
    /// How many of our requests they were for.
    pub requests: usize,
    /// Those are all that there were.
    pub are_all: bool,
    /// Each is known to be one cell.
    pub are_short: bool,
    /// None broke the protocol.
    pub are_sound: bool,
}

pub(crate) struct Connection {
    pub peer: Peer,
    pub route: Route,
    pub circuit: Circuit,
    pub counters: Counters,
    pub(super) offer: Offer,
    pub(super) link: Option<Link>,
    pub(super) phase: Phase,
    pub(super) liveness: Liveness,
    /// It was dialed to this endpoint's own address.
    pub(super) is_to_self: bool,
    /// The connection has opened, and the endpoint has yet to hear of it.
    pub(super) just_opened: bool,
    /// Where the peer's request lane ends, once it is closing.
    peer_requests_end: Option<u64>,
    /// From this cell on, the peer has said that our requests will not run.
    not_run_from: u64,
}

impl Connection {
    pub(super) fn new(
        now: Nanos,
        peer: Peer,
        route: Route,
        offer: Offer,
        limits: &Limits,
        bare: bool,
    ) -> Self {
        Self {
            peer,
            route,
            circuit: Circuit::new(limits.window_cells, bare),
            counters: Counters::default(),
            offer,
            link: None,
            phase: Phase::Welcomed,
            liveness: Liveness::new(now, limits.peer_timeout),
            is_to_self: false,
            just_opened: false,
            peer_requests_end: None,
            not_run_from: u64::MAX,
        }
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open)
    }

    /// Whether there is surely nothing to send.
    #[inline]
    pub(super) fn is_at_rest(&self, now: Nanos) -> bool {
        self.is_open() && self.circuit.is_at_rest(now)
    }

    #[inline]
    pub fn ended(&self) -> Option<Cause> {
        if let Phase::Ended(cause) = self.phase { Some(cause) } else { None }
    }

    pub fn current_counters(&self) -> Counters {
        let round_trip =
            self.circuit.sender.round_trip.measured().map(std::time::Duration::from_nanos);
        Counters { round_trip, ..self.counters }
    }

    /// The longest message that the peer accepts.
    pub fn peer_max_message_bytes(&self) -> usize {
        self.link.as_ref().map_or(usize::MAX, |link| link.remote.max_message_bytes as usize)
    }

    /// Whether the request that ends before cell `end` cannot have run.
    pub fn cannot_have_run(&self, end: u64) -> bool {
        end > self.not_run_from.min(self.circuit.sender.lanes[REQUESTS].next)
    }

    /// Where the queued requests end, if some have not been on the wire.
    #[inline]
    pub fn end_of_unsent(&self) -> Option<u64> {
        Some(self.circuit.sender.lanes[REQUESTS].back()).filter(|&end| !self.has_sent(end))
    }

    /// Whether the request cells before `end` have all been on the wire.
    #[inline]
    pub fn has_sent(&self, end: u64) -> bool {
        self.circuit.sender.lanes[REQUESTS].next >= end
    }

    /// Whether the peer has received all that it ever will.
    pub fn is_drained(&self) -> bool {
        let lanes = &self.circuit.sender.lanes;
        self.ended().is_some()
            || lanes.iter().all(|lane| lane.received >= lane.back().min(lane.end))
    }

    pub(super) fn open(&mut self, now: Nanos, limits: &Limits) {
        log::info!("connected to {}", self.route.remote);
        (self.phase, self.just_opened) = (Phase::Open, true);
        self.liveness = Liveness::new(now, limits.peer_timeout);
    }

    /// Ends without a farewell, which on a bare link the peer's successor would take for its own.
    pub(super) fn on_superseded(&mut self) {
        let closed = self.circuit.sender.lanes[REQUESTS].is_finished();
        self.mark_ended(if closed { Cause::Closed } else { Cause::Restarted });
    }

    /// Takes in a datagram that the link has admitted.
    #[inline]
    pub(super) fn on_datagram(
        &mut self,
        now: Nanos,
        acks: Option<&AckBytes>,
        cells: &[Cell],
        newest: bool,
    ) {
        self.counters.datagrams_received += 1;
        let received_before = self.counters.cells_received;
        let farewell = self.circuit.on_datagram(now, acks, cells, newest, &mut self.counters);
        if newest {
            self.liveness.on_heard(now);
        }
        if self.counters.cells_received > received_before {
            self.liveness.on_traffic();
        }
        if let Some(farewell) = farewell {
            self.on_farewell(farewell);
        }
    }

    #[cold]
    fn on_farewell(&mut self, farewell: Farewell) {
        match farewell {
            Farewell::Closing(end) => {
                let end = widen(end, self.circuit.receiver.lanes[REQUESTS].consumed);
                self.circuit.wants_status |= self.peer_requests_end.replace(end).is_none();
                self.begin_close();
            }
            Farewell::Gone(from) => {
                self.not_run_from = widen(from, self.circuit.sender.lanes[REQUESTS].front);
                self.mark_ended(Cause::Closed);
            }
        }
    }

    pub(super) fn on_fault(&mut self, now: Nanos, remote: SocketAddr, fault: Fault) {
        let cause = if fault == Fault::PortClosed { Cause::PortClosed } else { Cause::Unreachable };
        let fatal = match (&mut self.phase, fault) {
            (Phase::Dialing(dial), Fault::PortClosed | Fault::Unreachable) => {
                dial.on_rejected(remote)
            }
            // Routes come back, so an open connection waits out an unreachable host.
            (_, fault) => fault == Fault::PortClosed,
        };
        if fatal {
            self.liveness.doubt(now, cause);
        }
    }

    /// Sends no more requests. The connection ends once both sides have handled the rest.
    pub fn begin_close(&mut self) {
        if self.circuit.farewell.is_none() {
            let requests = &mut self.circuit.sender.lanes[REQUESTS];
            requests.end = requests.back();
            self.circuit.farewell = Some(Farewell::Closing(requests.end as u32));
            self.circuit.wants_status = true;
        }
    }

    /// Forgets the requests that were answered, and returns how many cells of requests are left.
    /// A peer whose answers were not sound is cut off.
    pub(super) fn confirm(&mut self, now: Nanos, answered: Answered) -> usize {
        let Answered { requests, are_short, are_sound, .. } = answered;
        if !(self.circuit.confirm(now, requests, are_short) && are_sound) {
            self.circuit.receiver.lanes[REPLIES].inbox.clear();
            self.abandon(Cause::ProtocolViolation);
        }
        self.circuit.sender.lanes[REQUESTS].backlog()
    }

    /// Ends the connection now. Requests that have arrived still run.
    pub fn end(&mut self, cause: Cause) {
        if self.is_open() {
            let received = self.circuit.receiver.lanes[REQUESTS].received;
            self.circuit.farewell = Some(Farewell::Gone(received as u32));
        }
        self.mark_ended(cause);
    }

    /// Ends the connection now, and runs no more of the peer's requests.
    pub fn abandon(&mut self, cause: Cause) {
        let requests = &mut self.circuit.receiver.lanes[REQUESTS];
        requests.inbox.clear();
        requests.received = requests.consumed;
        self.end(cause);
    }

    fn mark_ended(&mut self, cause: Cause) {
        if self.ended().is_none() {
            let level = if cause == Cause::Closed { log::Level::Info } else { log::Level::Warn };
            log::log!(level, "disconnected from {}: {cause}", self.route.remote);
            self.phase = Phase::Ended(cause);
        }
    }

    #[cold]
    fn advance_close(&mut self) {
        if !self.circuit.sender.lanes[REQUESTS].is_finished() {
            return;
        }
        self.liveness.tighten(LINGER);
        let handled = self.circuit.receiver.lanes[REQUESTS].consumed;
        if self.peer_requests_end == Some(handled)
            && self.circuit.sender.lanes[REPLIES].backlog() == 0
        {
            self.end(Cause::Closed);
        }
    }

    /// Acts on whichever deadlines have passed.
    pub(super) fn on_timer(&mut self, now: Nanos, outlet: &mut dyn Outlet) {
        if self.ended().is_some() {
            return;
        }
        self.circuit.catch_up();
        let (open, closing) = (self.is_open(), self.circuit.farewell.is_some());
        let sender = &mut self.circuit.sender;
        if open && sender.deadline(now, closing) <= now {
            sender.on_deadline(now);
            sender.wants_probe |= !(sender.is_stalled() && outlet.is_backed_up());
        }
        if self.liveness.deadline() > now {
            return;
        }
        match (self.liveness.check(now), &mut self.phase) {
            // Only the last word of a close was lost.
            (Err(_), Phase::Open) if self.circuit.sender.lanes[REQUESTS].is_finished() => {
                self.end(Cause::Closed)
            }
            (Err(cause), _) => self.end(cause),
            (Ok(()), Phase::Dialing(dial)) => dial.retry_at = now,
            (Ok(()), _) => {
                self.circuit.on_idle();
                self.circuit.sender.wants_probe |=
                    open && !(self.liveness.is_overdue() && outlet.is_backed_up());
            }
        }
    }

    /// Sends all that is due, and returns when to call [`Self::on_timer`].
    #[inline(never)]
    pub(super) fn transmit(
        &mut self,
        now: Nanos,
        gate: &Gate,
        burst: &mut Burst,
        outlet: &mut dyn Outlet,
    ) -> Nanos {
        self.circuit.catch_up();
        let closing = self.circuit.farewell.is_some();
        if closing && self.is_open() {
            self.advance_close();
        }
        match &mut self.phase {
            Phase::Open => {
                while self.send_burst(now, gate, burst, outlet) {}
                let probe_at = self.circuit.sender.deadline(now, closing);
                probe_at.min(self.circuit.receiver.ack_at).min(self.liveness.deadline())
            }
            Phase::Dialing(_) => self.redial(now, gate, outlet).min(self.liveness.deadline()),
            Phase::Welcomed => self.liveness.deadline(),
            Phase::Ended(_) => {
                // Nothing acknowledges the last word, so it is said twice.
                if matches!(self.circuit.farewell, Some(Farewell::Gone(_))) {
                    for _ in 0..2 {
                        self.circuit.wants_status = true;
                        self.send_burst(now, gate, burst, outlet);
                    }
                    self.circuit.farewell = None;
                }
                NEVER
            }
        }
    }

    #[inline]
    fn send_burst(
        &mut self,
        now: Nanos,
        gate: &Gate,
        burst: &mut Burst,
        outlet: &mut dyn Outlet,
    ) -> bool {
        let Some(link) = &mut self.link else {
            return false;
        };
        let Some(acks) = self.circuit.fill(now, burst, &mut self.counters) else {
            return false;
        };
        link.seal(&gate.framing, burst, acks);
        let (per_datagram, datagrams) = (burst.per_datagram(), burst.datagrams() as u64);
        let outcome = outlet.send(&self.route, burst.cells(), per_datagram);
        self.on_sent(now, outcome, datagrams);
        true
    }

    #[inline]
    pub(super) fn on_sent(&mut self, now: Nanos, outcome: Result<(), Fault>, datagrams: u64) {
        self.counters.send_calls += 1;
        match outcome {
            Ok(()) => self.counters.datagrams_sent += datagrams,
            Err(Fault::TooLarge) if self.circuit.sender.on_too_large(now) => {}
            Err(fault) => {
                self.counters.drops.unsent += datagrams;
                self.on_fault(now, self.route.remote, fault);
            }
        }
    }

    #[cold]
    fn redial(&mut self, now: Nanos, gate: &Gate, outlet: &mut dyn Outlet) -> Nanos {
        let Phase::Dialing(dial) = &mut self.phase else {
            return NEVER;
        };
        if dial.retry_at > now {
            return dial.retry_at;
        }
        let hold_back = dial.is_retry() && outlet.is_backed_up();
        let attempts = dial.attempt(now, self.offer);
        let retry_at = dial.retry_at;
        for (route, setup) in attempts.into_iter().filter(|_| !hold_back) {
            if let Err(fault) = super::send_setup(gate, &route, setup, outlet, &mut self.counters) {
                self.on_fault(now, route.remote, fault);
            }
        }
        retry_at
    }
}
