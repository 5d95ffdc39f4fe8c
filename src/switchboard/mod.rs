//! All the connections of an endpoint, as one state machine.
//!
//! Datagrams, faults and the time go in; datagrams come out through an [`Outlet`], and cells for
//! the handlers as [`Turn`]s. There is no socket, clock or user code here.

mod closing;
mod connection;
mod dial;
mod liveness;
mod lone;
mod setup;
mod share;
mod table;
mod timers;
mod turn;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

pub(crate) use connection::{Answered, Connection};
pub(crate) use lone::Lone;
pub(crate) use turn::Turn;

use crate::cell::Cell;
use crate::circuit::ACK_DELAY;
use crate::counters::Counters;
use crate::link::packet::{Frame, Setup};
use crate::link::{Admission, Burst, Flaw, Gate};
use crate::peer::Peer;
use crate::route::{Fault, Outlet, Route};
use crate::time::{NEVER, Nanos};
use connection::Phase;

/// Bounds the work of one poll when many peers' timers are due together.
const MAX_TIMERS_AT_ONCE: usize = 128;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub window_cells: usize,
    pub max_message_bytes: u32,
    pub max_peers: usize,
    pub peer_timeout: Option<Nanos>,
}

pub(crate) struct Switchboard {
    gate: Gate,
    limits: Limits,
    table: table::Table,
    timers: timers::Timers,
    senders: share::Senders,
    burst: Burst,
    /// Connections that may have something to send.
    dirty: Vec<usize>,
    /// Connections with cells for the handlers, and those that have ended.
    ready: VecDeque<usize>,
    leaving: VecDeque<usize>,
    /// Timers have fired, and only a transmission sets them again.
    has_unset_timers: bool,
    /// Counts that belong to no current connection.
    strays: Counters,
}

impl Switchboard {
    pub fn new(gate: Gate, limits: Limits) -> Self {
        Self {
            burst: Burst::new(&gate.framing),
            gate,
            limits,
            table: Default::default(),
            timers: Default::default(),
            senders: Default::default(),
            dirty: Vec::new(),
            ready: VecDeque::new(),
            leaving: VecDeque::new(),
            has_unset_timers: false,
            strays: Counters::default(),
        }
    }

    /// Takes in one read: any number of datagrams from one sender, end to end.
    #[inline]
    pub fn on_cells(
        &mut self,
        now: Nanos,
        route: Route,
        mut cells: &mut [Cell],
        outlet: &mut dyn Outlet,
    ) {
        let mut answer = None;
        while !cells.is_empty() {
            let (length, verdict) = self.gate.framing.check_first(cells);
            let (datagram, rest) = cells.split_at_mut(length);
            match verdict {
                Ok(()) => answer = self.on_datagram(now, route, datagram, outlet).or(answer),
                Err(flaw) => self.on_flaw(route, &datagram[0], flaw),
            }
            cells = rest;
        }
        // One cell at most, so that a stranger is never sent more than it sent.
        if let Some(setup) = answer {
            self.answer(&route, setup, outlet);
        }
    }

    #[inline]
    fn on_datagram(
        &mut self,
        now: Nanos,
        route: Route,
        datagram: &mut [Cell],
        outlet: &mut dyn Outlet,
    ) -> Option<Setup> {
        let bare = self.gate.framing.bare;
        let frame = Frame::decode(&datagram[0]).filter(|_| !bare);
        if frame.is_none() {
            if let Some(setup) = Setup::decode(&datagram[0]).filter(|_| datagram.len() == 1) {
                self.strays.datagrams_received += 1;
                return self.on_setup(now, route, &datagram[0], setup, outlet);
            } else if !bare {
                self.on_malformed();
                return None;
            }
        }
        let Some(slot) = self.addressee(route, frame.as_ref()) else {
            self.strays.drops.unknown_connection += 1;
            return Some(Setup::Reset { id: frame.map_or(0, |frame| frame.to) });
        };
        let connection = &mut self.table.get_mut(slot)?.connection;
        let admission = match (&frame, &mut connection.link, &connection.phase) {
            // Until the welcome, a bare cell may be left over from an earlier connection.
            (_, None, _) | (_, _, Phase::Ended(_)) | (None, _, Phase::Dialing(_)) => return None,
            (Some(frame), Some(link), _) => link.admit(frame, datagram),
            (None, ..) => Admission::Newest,
        };
        match admission {
            Admission::Unauthenticated => connection.counters.drops.unauthenticated += 1,
            Admission::Stale => connection.counters.drops.stale += 1,
            Admission::Newest | Admission::Late => {
                if !connection.is_open() {
                    self.open(now, slot);
                }
                let entry = self.table.get_mut(slot)?;
                let cells = &datagram[usize::from(!bare)..];
                let acks = frame.as_ref().map(|frame| &frame.acks);
                self.senders.on_cells(now, &mut entry.activity, cells.len());
                entry.connection.on_datagram(now, acks, cells, admission == Admission::Newest);
                self.touch(slot);
                self.enqueue_if_ready(slot);
            }
        }
        None
    }

    /// A link cell names its connection. A bare cell has only its sender's address.
    #[inline]
    fn addressee(&mut self, route: Route, frame: Option<&Frame>) -> Option<usize> {
        match frame {
            Some(frame) => self.table.with_id(frame.to),
            None => self.table.at(route.remote).next().map(|known| known.peer.index()),
        }
    }

    #[cold]
    fn on_flaw(&mut self, route: Route, first: &Cell, flaw: Flaw) {
        let Flaw::Damaged(cells) = flaw else {
            return self.on_malformed();
        };
        let frame = Frame::decode(first).filter(|_| first.verify().is_ok());
        let entry = self.addressee(route, frame.as_ref()).and_then(|slot| self.table.get_mut(slot));
        let counters = entry.map_or(&mut self.strays, |entry| &mut entry.connection.counters);
        counters.drops.damaged += cells as u64;
    }

    pub fn on_malformed(&mut self) {
        self.strays.drops.malformed += 1;
    }

    #[cold]
    pub fn on_fault(&mut self, now: Nanos, remote: SocketAddr, fault: Fault) {
        for slot in self.slots_at(remote, |_| true) {
            if let Some(connection) = self.touch(slot) {
                connection.on_fault(now, remote, fault);
            }
        }
    }

    #[inline]
    pub fn on_timers(&mut self, now: Nanos, outlet: &mut dyn Outlet) {
        for _ in 0..MAX_TIMERS_AT_ONCE {
            let Some(slot) = self.timers.pop_due(now) else {
                break;
            };
            self.has_unset_timers = true;
            if let Some(connection) = self.touch(slot) {
                connection.on_timer(now, outlet);
            }
        }
    }

    /// Makes the acknowledgements that were being held due now, as a sleep is too coarse for them.
    pub fn hasten_acks(&mut self, now: Nanos) {
        while let Some(slot) = self.timers.pop_due(now + ACK_DELAY) {
            if let Some(receiver) =
                self.touch(slot).map(|connection| &mut connection.circuit.receiver)
                && receiver.ack_at != NEVER
            {
                receiver.ack_at = now;
            }
        }
    }

    #[inline]
    pub fn next_timer(&self) -> Nanos {
        self.timers.earliest()
    }

    /// Whether [`Self::transmit`] may have something to send. If not, it can wait for the next poll
    /// or request, and the program gets its reply that much sooner.
    #[inline]
    pub fn is_pressing(&self, now: Nanos) -> bool {
        match *self.dirty {
            [] => false,
            _ if self.has_unset_timers => true,
            [slot] => self.table.get(slot).is_none_or(|entry| !entry.connection.is_at_rest(now)),
            _ => true,
        }
    }

    /// Sends all that can be sent.
    #[inline]
    pub fn transmit(&mut self, now: Nanos, outlet: &mut dyn Outlet) {
        self.has_unset_timers = false;
        while let Some(slot) = self.dirty.pop() {
            let Some(entry) = self.table.get_mut(slot) else {
                continue;
            };
            entry.is_dirty = false;
            let connection = &mut entry.connection;

            let share = self.senders.share(outlet.receive_capacity(&connection.route));
            connection.circuit.receiver.set_share(share);
            let deadline = connection.transmit(now, &self.gate, &mut self.burst, outlet);
            if connection.ended().is_some() && !entry.is_known {
                self.remove(slot);
            } else {
                self.timers.advance(slot, deadline);
                self.enqueue_if_ready(slot);
            }
        }
    }

    /// Marks a connection for the next [`Self::transmit`].
    #[inline]
    fn touch(&mut self, slot: usize) -> Option<&mut Connection> {
        let entry = self.table.get_mut(slot)?;
        if !std::mem::replace(&mut entry.is_dirty, true) {
            self.dirty.push(slot);
        }
        Some(&mut entry.connection)
    }

    fn slots_at(&self, remote: SocketAddr, wanted: impl Fn(&Connection) -> bool) -> Vec<usize> {
        self.table
            .at(remote)
            .filter(|known| wanted(known))
            .map(|known| known.peer.index())
            .collect()
    }

    #[inline]
    pub fn connection(&self, peer: Peer) -> Option<&Connection> {
        Some(&self.table.get(peer.index())?.connection).filter(|connection| connection.peer == peer)
    }

    /// The connection, marked for the next [`Self::transmit`].
    #[inline]
    pub fn connection_mut(&mut self, peer: Peer) -> Option<&mut Connection> {
        self.touch(peer.index()).filter(|connection| connection.peer == peer)
    }

    pub fn connections(&self) -> impl Iterator<Item = &Connection> {
        self.table.connections()
    }

    /// Forgets a connection that has ended, and hands over what is left of it.
    pub fn remove(&mut self, slot: usize) -> Option<Connection> {
        if self.table.get(slot)?.is_ready {
            self.ready.retain(|&waiting| waiting != slot);
        }
        let connection = self.table.remove(slot)?;
        self.strays.add(&connection.counters);
        Some(connection)
    }

    /// The counters of all connections, past and present.
    pub fn counters(&self) -> Counters {
        let mut total = self.strays;
        let (mut sum, mut measured) = (Duration::ZERO, 0);
        for counters in self.connections().map(Connection::current_counters) {
            total.add(&counters);
            sum += counters.round_trip.unwrap_or_default();
            measured += u32::from(counters.round_trip.is_some());
        }
        total.round_trip = sum.checked_div(measured);
        total
    }
}

fn send_setup(
    gate: &Gate,
    route: &Route,
    setup: Setup,
    outlet: &mut dyn Outlet,
    counters: &mut Counters,
) -> Result<(), Fault> {
    counters.send_calls += 1;
    outlet.send(route, &[gate.seal(setup)], 1)?;
    counters.datagrams_sent += 1;
    Ok(())
}
