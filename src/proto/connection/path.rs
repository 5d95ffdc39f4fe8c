//! What carries an established connection's lanes: a link, with loss recovery over it.

use crate::counters::Counters;
use crate::proto::lanes::Lanes;
use crate::proto::link::{Checked, Link};
use crate::proto::recovery::{AckState, Recovery};
use crate::time::Nanos;
use crate::wire::cell::{Cell, Kind};
use crate::wire::{Acks, Burst, Farewell, Status};

pub(super) struct Path {
    pub link: Link,
    pub recovery: Recovery,
    pub acks: AckState,
    /// The next burst must have a status cell, for the sake of the farewell in it.
    pub wants_status: bool,
}

impl Path {
    pub fn new(link: Link) -> Self {
        let recovery = Recovery::new(link.format(), link.datagram_sizes());
        Self { link, recovery, acks: AckState::new(), wants_status: false }
    }

    /// Takes in a datagram's acknowledgements and its status cell, if it has one. Returns the cells
    /// that are for the lanes, and the peer's farewell if it says one.
    #[inline]
    pub fn read_control<'a>(
        &mut self,
        now: Nanos,
        Checked { acks, cells, is_newest }: Checked<'a>,
        lanes: &mut Lanes,
    ) -> (&'a [Cell], Option<Farewell>) {
        if cells.first().is_some_and(|cell| cell.kind() == Kind::Control) {
            return self.read_status(now, cells, is_newest, lanes);
        }
        if let Some(acks) = acks {
            self.recovery.on_acks(now, &mut lanes.send, acks, None, is_newest);
        }
        (cells, None)
    }

    #[cold]
    fn read_status<'a>(
        &mut self,
        now: Nanos,
        cells: &'a [Cell],
        is_newest: bool,
        lanes: &mut Lanes,
    ) -> (&'a [Cell], Option<Farewell>) {
        let Some(status) = Status::decode(&cells[0]) else { return (&[], None) };
        // An overtaken status would make cells that have since arrived look lost.
        let current = Some(&status).filter(|_| is_newest);
        self.recovery.on_acks(now, &mut lanes.send, status.acks, current, is_newest);
        if let Some(probe) = current.and_then(|status| status.probe) {
            self.acks.on_probe(probe);
        }
        (&cells[1..], status.farewell)
    }

    /// Whether there is nothing to send but, at some time, the acknowledgements in a link cell.
    #[inline(always)]
    pub fn is_quiet(&self, lanes: &Lanes) -> bool {
        self.recovery.is_quiet(&lanes.send)
            && !(self.wants_status || self.acks.owes_echo() || self.acks.has_report(lanes))
    }

    /// The acknowledgements for a datagram that is about to go out.
    #[inline(always)]
    pub fn take_acks(acks: &mut AckState, lanes: &mut Lanes) -> Acks {
        acks.on_acknowledged();
        lanes.grant()
    }

    /// Lays out and seals the next burst, or returns false if there is nothing to send. A status
    /// cell in it says `farewell`.
    #[inline]
    pub fn fill(
        &mut self,
        now: Nanos,
        lanes: &mut Lanes,
        farewell: Option<Farewell>,
        burst: &mut Burst,
        counters: &mut Counters,
    ) -> bool {
        let (is_ack_due, has_link_cells) = (self.acks.due_at() <= now, self.link.has_link_cells());
        let must_report = self.wants_status
            || self.recovery.wants_probe()
            || self.acks.owes_echo()
            || is_ack_due && !has_link_cells;
        if !(must_report || is_ack_due || self.recovery.can_send(&lanes.send)) {
            return false;
        }
        let has_status = must_report || self.acks.has_report(lanes);
        self.link.start(burst, self.recovery.datagram_cells(now));
        let can_acknowledge = has_status || has_link_cells;
        let acks =
            if can_acknowledge { Self::take_acks(&mut self.acks, lanes) } else { Acks::default() };
        if has_status {
            self.push_status(now, lanes, acks, farewell, burst, counters);
        }
        self.recovery.fill(now, &mut lanes.send, burst, counters);
        self.link.seal(burst, acks);
        true
    }

    /// Lays out and seals one datagram that says `farewell`, and carries no message.
    pub fn fill_farewell(
        &mut self,
        now: Nanos,
        lanes: &mut Lanes,
        farewell: Farewell,
        burst: &mut Burst,
        counters: &mut Counters,
    ) {
        self.link.start(burst, 1);
        let acks = Self::take_acks(&mut self.acks, lanes);
        self.push_status(now, lanes, acks, Some(farewell), burst, counters);
        self.link.seal(burst, acks);
    }

    fn push_status(
        &mut self,
        now: Nanos,
        lanes: &Lanes,
        acks: Acks,
        farewell: Option<Farewell>,
        burst: &mut Burst,
        counters: &mut Counters,
    ) {
        self.wants_status = false;
        let probe = self.recovery.take_probe(now);
        counters.probes_sent += u64::from(probe.is_some());
        burst.push_control(
            Status { probe, acks, farewell, ..self.acks.take_report(lanes) }.encode(),
        );
    }
}
