//! From the lanes to the wire: laying out datagrams, and sending them.

use super::{ChannelMut, State};
use crate::proto::connection::Move;
use crate::proto::handshake::Handshake;
use crate::route::{DatagramSink, Fault, Route};
use crate::time::{NEVER, Nanos};
use crate::wire::{Acks, Burst, Farewell, PathCell, Status};

/// What a channel borrows from the protocol and the transport in order to send.
pub(in crate::proto) struct Outlet<'a> {
    pub now: Nanos,
    pub burst: &'a mut Burst,
    pub sink: &'a mut dyn DatagramSink,
    pub handshake: &'a Handshake,
}

impl ChannelMut<'_> {
    /// Queues the channel for a turn in the pipe, if it has cells that its credit lets it send.
    #[inline]
    pub(in crate::proto) fn wait_for_turn(&mut self) {
        let channel = &mut *self.channel;
        if !channel.is_waiting
            && channel.recovery.sendable(&channel.lanes.send) > 0
            && channel.ended().is_none()
            && let Some(path) = self.connection.path_mut()
        {
            channel.is_waiting = true;
            path.waiting.push_back(channel.peer.index());
        }
    }

    /// Sends a burst of up to `cells` in the channel's turn, and queues it again if it has more.
    #[inline]
    pub(in crate::proto) fn send_in_turn(&mut self, cells: usize, outlet: &mut Outlet<'_>) {
        self.channel.is_waiting = false;
        self.apply_deferred();
        // An acknowledgement can have made a resend needless while the channel waited.
        if self.channel.recovery.sendable(&self.channel.lanes.send) > 0 {
            match self.connection.ring() {
                Some(_) => self.write_records(outlet),
                None => self.send_burst(cells, outlet),
            }
            self.wait_for_turn();
        }
    }

    /// Sends the acknowledgements, the probe or the status that is due and that no cells have
    /// carried. Neither the congestion window nor the pacer holds those back.
    #[inline]
    pub(in crate::proto) fn send_control(&mut self, outlet: &mut Outlet<'_>) {
        let channel = &*self.channel;
        let is_due =
            channel.owes_status() || channel.owes_write || channel.acks.due_at() <= outlet.now;
        if !is_due || channel.ended().is_some() {
            return;
        }
        match self.connection.ring() {
            Some(_) if !channel.owes_status() => self.write_record(None, outlet),
            _ => self.send_burst(0, outlet),
        }
    }

    /// Sends what is due, with cells from the lanes as long as that makes no more than `most`.
    pub(super) fn send_burst(
        &mut self,
        most: usize,
        Outlet { now, burst, sink, .. }: &mut Outlet<'_>,
    ) {
        let now = *now;
        let farewell = self.closing_farewell();
        let (channel, Some((path, route))) = (&mut *self.channel, self.connection.outlet()) else {
            return;
        };
        let has_link_cells = path.link.has_link_cells();
        let cells = path.pipe.size.cells();
        let has_report = channel.acks.has_report(&channel.lanes);
        let is_in_ring = path.ring.is_some();
        let has_status = is_in_ring
            || channel.owes_status()
            || channel.acks.due_at() <= now && (has_report || !has_link_cells);
        path.link.start(burst, channel.number, cells);
        let acks =
            if has_status || has_link_cells { channel.lanes.grant() } else { Acks::default() };
        if has_status || has_link_cells && !has_report {
            channel.acks.on_acknowledged();
        }
        if has_status {
            let probe = channel.recovery.take_probe(now, &mut path.pipe);
            channel.counters.probes_sent += u64::from(probe.is_some());
            channel.wants_status = false;
            let report = channel.acks.take_report(&channel.lanes, path.link.format(), cells);
            let status = Status { probe, acks: Some(acks), farewell, is_in_ring, ..report };
            status.encode(path.link.format(), |cell| burst.push_control(cell));
        }
        let control_cells = burst.carried();
        let lanes = &mut channel.lanes.send;
        let counters = &mut channel.counters;
        channel.recovery.fill(now, &mut path.pipe, lanes, (burst, most), counters);
        path.link.seal(burst, channel.number, acks);
        let carried = burst.carried();
        let datagrams = burst.datagrams() as u64;
        let outcome = send(burst, route, *sink);
        if carried > control_cells {
            path.after_burst(now, carried);
        }
        self.note_send(now, outcome, datagrams);
    }

    /// The bookkeeping for one call that was to send `datagrams`.
    #[inline]
    pub(super) fn note_send(&mut self, now: Nanos, outcome: Result<(), Fault>, datagrams: u64) {
        if self.connection.ring().is_some() {
            return self.note_write(|| now, outcome);
        }
        self.channel.counters.send_calls += 1;
        match outcome {
            Ok(()) => self.channel.counters.datagrams_sent += datagrams,
            Err(fault) => self.on_send_failed(now, fault, datagrams),
        }
    }

    #[cold]
    fn on_send_failed(&mut self, now: Nanos, fault: Fault, datagrams: u64) {
        if let (Fault::TooLarge, Some(path)) = (fault, self.connection.path_mut())
            && self.channel.recovery.on_too_large(now, &mut path.pipe)
        {
            return self.wait_for_turn();
        }
        self.channel.counters.drops.unsent += datagrams;
        self.connection.on_fault(now, self.connection.route().remote, fault);
        if fault == Fault::Unreachable {
            self.connection.forget_local_address();
        }
    }

    /// When the channel's next probe or acknowledgement falls due.
    #[inline(always)]
    pub(in crate::proto) fn arm_timers(&mut self, now: Nanos) -> Nanos {
        if self.channel.ended().is_some() {
            NEVER
        } else {
            self.arm_probe_timer(now).min(self.channel.acks.due_at())
        }
    }

    #[inline(always)]
    pub(super) fn arm_probe_timer(&mut self, now: Nanos) -> Nanos {
        let channel = &mut *self.channel;
        let Some(path) = self.connection.path() else { return NEVER };
        // A neighbour that has made room in its ring may have no other reason to say so.
        let awaits_peer = channel.is_unheard
            || path.ring.is_some() && (channel.is_waiting || channel.owes_write)
            || matches!(channel.state, State::Closing { .. })
            || channel.is_first() && self.connection.has_candidate();
        channel.recovery.arm_probe_timer(now, &path.pipe, &channel.lanes.send, awaits_peer)
    }
}

/// What a connection's first channel sends for the whole connection.
impl ChannelMut<'_> {
    /// Sends one datagram on the channel `number` that says only `farewell`.
    pub(super) fn send_farewell(
        &mut self,
        number: u32,
        farewell: Farewell,
        outlet: &mut Outlet<'_>,
    ) {
        let Some((path, route)) = self.connection.outlet() else { return };
        let acks = if number == 0 { self.channel.lanes.grant() } else { Acks::default() };
        path.link.start(outlet.burst, number, 1);
        let is_in_ring = path.ring.is_some();
        let status =
            Status { acks: Some(acks), farewell: Some(farewell), is_in_ring, ..Status::default() };
        status.encode(path.link.format(), |cell| outlet.burst.push_control(cell));
        path.link.seal(outlet.burst, number, acks);
        let outcome = send(outlet.burst, route, outlet.sink);
        self.note_send(outlet.now, outcome, 1);
    }

    /// Sends the farewells of further channels that are due.
    pub(in crate::proto) fn send_farewells(&mut self, outlet: &mut Outlet<'_>) {
        let timeout = self.connection.outlet().map_or(0, |(path, _)| path.pipe.probe_timeout());
        let Some(directory) = &mut self.connection.directory else { return };
        for (number, farewell) in directory.take_farewells(outlet.now, timeout) {
            self.send_farewell(number, farewell, outlet);
        }
    }

    /// Sends the cells that test the path, and acts on a new address. Returns whether the
    /// connection has followed its peer to one.
    #[cold]
    pub(in crate::proto) fn test_path(&mut self, outlet: &mut Outlet<'_>) -> bool {
        while let Some((cell, count)) =
            self.connection.path_mut().and_then(|path| path.take_path_cell())
        {
            let outcome = self.send_path_cells(*self.connection.route(), cell, count, outlet);
            if let (Err(Fault::TooLarge), PathCell::Padding, Some(path)) =
                (outcome, cell, self.connection.path_mut())
            {
                path.pipe.size.on_probe_failed(outlet.now);
            }
        }
        match self.connection.next_move(outlet.now) {
            None => {}
            // A challenge that fails to leave is repeated like one that is lost.
            Some(Move::Challenge(route, cell)) => _ = self.send_path_cells(route, cell, 1, outlet),
            Some(Move::Followed) => return true,
        }
        false
    }

    /// Sends one datagram of `count` copies of `cell`. It tests another address or another size, so
    /// a failure is only returned, and is not held against the connection.
    fn send_path_cells(
        &mut self,
        route: Route,
        cell: PathCell,
        count: usize,
        outlet: &mut Outlet<'_>,
    ) -> Result<(), Fault> {
        let path = self.connection.path_mut().ok_or(Fault::Dropped)?;
        path.link.start(outlet.burst, 0, count);
        (0..count).for_each(|_| outlet.burst.push_control(cell.encode()));
        path.link.seal(outlet.burst, 0, self.channel.lanes.grant());
        send(outlet.burst, &route, outlet.sink)?;
        self.note_send(outlet.now, Ok(()), 1);
        Ok(())
    }
}

#[inline]
fn send(burst: &mut Burst, route: &Route, sink: &mut dyn DatagramSink) -> Result<(), Fault> {
    let per_datagram = burst.per_datagram();
    sink.send(route, burst.cells(), per_datagram)
}

impl super::Channel {
    /// Whether a status must go out at once.
    #[inline(always)]
    fn owes_status(&self) -> bool {
        self.wants_status || self.recovery.wants_probe() || self.acks.owes_echo()
    }

    /// Whether there is nothing to send but, at some time, the acknowledgements in a link cell and
    /// the [receipts that wait](ChannelMut::let_receipt_wait).
    #[inline(always)]
    pub(super) fn is_quiet(&self) -> bool {
        let lanes = &self.lanes.send;
        !(lanes.requests.has_unsent()
            || lanes.replies.has_unsent() && lanes.replies.back() != self.fast_path.receipts_end
            || self.recovery.owes_repair()
            || self.owes_status()
            || self.acks.has_report(&self.lanes))
    }
}
