//! One connection from set-up to its end: a link, a circuit, and a watch on the peer.

use std::net::SocketAddr;

use super::Limits;
use super::dial::Dial;
use super::liveness::Liveness;
use crate::cell::Cell;
use crate::circuit::status::Farewell;
use crate::circuit::{Circuit, REPLIES, REQUESTS};
use crate::counters::Counters;
use crate::link::packet::{AckBytes, Offer};
use crate::link::{Burst, Gate, Link};
use crate::peer::{Cause, Peer};
use crate::route::{Fault, Outlet, Route};
use crate::time::{NEVER, Nanos, SECOND};

const TRIM_INTERVAL: Nanos = SECOND;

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
    pub(super) peer_requests_end: Option<u64>,
    /// From this cell on, the peer has said that our requests will not run.
    pub(super) not_run_from: u64,
    trim_at: Nanos,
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
            trim_at: now + TRIM_INTERVAL,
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

    /// Queues the cells of requests, and leaves that vector empty.
    #[inline]
    pub fn queue_requests(&mut self, cells: &mut Vec<Cell>) {
        self.circuit.sender.lanes[REQUESTS].append(cells);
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
        let is_quiet = self.liveness.deadline() <= now;
        // A peer that is heard often is never quiet, and must not hold on to memory by that.
        if is_quiet || now >= self.trim_at {
            self.trim_at = now + TRIM_INTERVAL;
            self.circuit.trim();
        }
        if !is_quiet {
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
                self.circuit.sender.on_idle();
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
