//! Cells on their way through shared memory, as [records](crate::record).
//!
//! Order, credit and pairing are the lanes' as ever. Nothing is lost, so nothing is recorded as in
//! flight, and the pipe sets no limit. Probes and farewells stay datagrams, in the same ring.

use bytemuck::Zeroable;

use super::sending::Outlet;
use super::{Channel, ChannelMut};
use crate::peer::Cause;
use crate::proto::assembly::{Payloads, ShortCut};
use crate::proto::connection::{End, Ring};
use crate::record::{Content, Label, Record, SharedBytes};
use crate::route::Fault;
use crate::time::Nanos;
use crate::wire::cell::{Cell, PAYLOAD_BYTES};
use crate::wire::{Acks, Fragment, Lane, Piece, widen};

impl Channel {
    /// The label of a record that begins with the next cell of `lane`. It acknowledges all that has
    /// arrived.
    #[inline(always)]
    pub(super) fn label(&mut self, ring: &Ring, lane: Lane) -> Label {
        self.acks.on_acknowledged();
        Label {
            connection: ring.connection,
            channel: self.number,
            number: self.lanes.send[lane].next() as u16,
            acks: self.lanes.grant(),
        }
    }

    /// Counts the next `cells` of `lane` as sent, for the first and only time.
    #[inline(always)]
    pub(super) fn note_written(&mut self, lane: Lane, cells: usize) {
        self.lanes.send[lane].advance(cells);
        self.counters.cells_sent += cells as u64;
    }

    /// The acknowledgements of a record, with the bits that it leaves out.
    #[inline(always)]
    pub(super) fn widen_acks(&self, mut acks: Acks) -> Acks {
        for lane in Lane::BOTH {
            let known = self.lanes.send[lane].received();
            acks[lane].received = widen(acks[lane].received, known, u16::MAX.into()) as u32;
        }
        acks
    }
}

/// From the lanes to the ring.
impl ChannelMut<'_> {
    /// Writes a record for each lane that has something to send.
    pub(super) fn write_records(&mut self, outlet: &mut Outlet<'_>) {
        for lane in [Lane::Replies, Lane::Requests] {
            if self.channel.lanes.send[lane].sendable() > 0 {
                self.write_record(Some(lane), outlet);
            }
        }
    }

    /// Writes as much of the next piece of `lane` as one record holds, or only acknowledgements.
    pub(super) fn write_record(&mut self, lane: Option<Lane>, outlet: &mut Outlet<'_>) {
        if self.connection.ring().is_some_and(|ring| !ring.is_introduced) {
            self.send_burst(0, outlet);
        }
        let channel = &mut *self.channel;
        let Some(ring) = self.connection.ring().filter(|ring| ring.is_introduced) else { return };
        let label = channel.label(ring, lane.unwrap_or_default());
        let written = match lane.and_then(|lane| channel.lanes.send[lane].next_span()) {
            Some(span) => span.read(|piece| outlet.sink.write(ring.id, &label, piece)),
            None => outlet.sink.write(ring.id, &label, Piece::Cells(&[])),
        };
        if let (Some(lane), Ok(cells)) = (lane, written) {
            channel.note_written(lane, cells);
        }
        self.note_write(|| outlet.now, written.map(drop));
    }

    /// The bookkeeping for one record or datagram that was to go into the ring. Only a failure
    /// needs the time.
    #[inline(always)]
    pub(super) fn note_write(&mut self, now: impl FnOnce() -> Nanos, outcome: Result<(), Fault>) {
        let Some(ring) = self.connection.ring() else { return };
        let channel = &mut *self.channel;
        let is_written = outcome.is_ok();
        ring.is_introduced |= is_written;
        ring.is_full = !is_written;
        channel.owes_write = !is_written;
        channel.counters.send_calls += u64::from(is_written);
        channel.counters.datagrams_sent += u64::from(is_written);
        if let Err(fault) = outcome {
            self.connection.on_fault(now(), self.connection.route().remote, fault);
        }
    }
}

/// From the ring to the lanes.
impl ChannelMut<'_> {
    /// Takes in a record. One that no correct peer writes ends the channel.
    pub(in crate::proto) fn on_record(
        &mut self,
        now: Nanos,
        Record { label, content }: &Record<'_>,
        short_cut: Option<&mut ShortCut<'_>>,
    ) {
        self.defer_acks(now, self.channel.widen_acks(label.acks));
        let accepted = match *content {
            Content::Cells(cells) => self.channel.accept_cells(label.number, cells, short_cut),
            Content::Fragment(it) => self.channel.accept_fragment(label.number, it, short_cut),
        };
        if accepted.is_none_or(|cells| cells == 0)
            || self.channel.lanes.receive.any(|it| it.has_input())
        {
            self.apply_deferred();
        }
        let Some(cells) = accepted else { return self.end(End::Lost(Cause::ProtocolViolation)) };
        let is_urgent = self.channel.lanes.is_peer_short_of_credit();
        self.channel.lanes.note_arrivals(now);
        self.note_arrival(now, cells, true, is_urgent);
    }
}

/// Both of these return how many cells they have taken, or `None` if the record breaks the protocol.
impl Channel {
    fn accept_cells(
        &mut self,
        number: u16,
        cells: &[Cell],
        short_cut: Option<&mut ShortCut<'_>>,
    ) -> Option<usize> {
        let Some(first) = cells.first() else { return Some(0) };
        let lane = Lane::of(first)?;
        let is_one_lane = cells.iter().all(|cell| Lane::of(cell) == Some(lane));
        if !is_one_lane || !self.lanes.receive[lane].expects(number, cells.len()) {
            return None;
        }
        let continued = || cells.iter().take_while(|cell| cell.is_continued()).count();
        let short_cut = short_cut.filter(|_| self.may_assemble(lane, first.kind()));
        let taken = short_cut.map_or(0, |it| self.assemble_cells(lane, cells, continued(), it));
        if taken < cells.len() {
            self.lanes.receive[lane].push(&cells[taken..]);
        }
        Some(cells.len())
    }

    fn accept_fragment(
        &mut self,
        number: u16,
        Fragment { kind, handler, mut bytes, is_last }: Fragment<SharedBytes<'_>>,
        short_cut: Option<&mut ShortCut<'_>>,
    ) -> Option<usize> {
        let lane = Lane::of_kind(kind)?;
        let cells = bytes.len().div_ceil(PAYLOAD_BYTES);
        let continued = cells.checked_sub(is_last.into())?;
        if continued * PAYLOAD_BYTES > bytes.len()
            || !self.lanes.receive[lane].expects(number, cells)
        {
            return None;
        }
        let mut short_cut = short_cut.filter(|_| self.may_assemble(lane, kind));
        if let Some(short_cut) = &mut short_cut {
            let payloads;
            (payloads, bytes) = bytes.split_at(continued * PAYLOAD_BYTES);
            self.assemble(lane, handler, Payloads::Shared(payloads), short_cut);
        }
        while bytes.len() > 0 {
            let mut payload = [0; PAYLOAD_BYTES];
            let mut cell = Cell::zeroed();
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min(PAYLOAD_BYTES));
            part.copy_to(&mut payload[..part.len()]);
            if is_last && bytes.len() == 0 {
                cell.fill_last(kind, handler, &payload[..part.len()]);
            } else {
                cell = Cell::full(kind, handler, &payload, false);
            }
            if !short_cut.as_mut().is_some_and(|it| self.end_alone(lane, &cell, it)) {
                self.lanes.receive[lane].push(&[cell]);
            }
        }
        Some(cells)
    }
}
