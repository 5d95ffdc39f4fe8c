//! The circuit delivers cells once each and in order, in a request lane and a reply lane each way.
//!
//! Every request is answered in the reply lane, by a reply or a receipt, so the n-th answer
//! belongs to the n-th request. A request stays queued until its answer has been handled.

mod congestion;
pub(crate) mod message;
mod path;
mod queue;
mod receive;
mod receiver;
mod rtt;
mod send;
mod sender;
pub(crate) mod status;

pub(crate) use rtt::ACK_DELAY;

use crate::cell::{Cell, Kind};
use crate::counters::Counters;
use crate::link::Burst;
use crate::link::packet::AckBytes;
use crate::time::Nanos;
use receiver::Receiver;
use sender::Sender;
use status::{Farewell, Status, decode_acks};

pub(crate) const REQUESTS: usize = 0;
pub(crate) const REPLIES: usize = 1;

pub(crate) const MAX_WINDOW: usize = 4096;
/// The credit that a lane starts with, and so the smallest window.
pub(crate) const INITIAL_CREDIT: u64 = 16;
/// The capacity that an idle peer's buffers keep.
const IDLE_CELLS: usize = 8;

pub(crate) struct Circuit {
    pub sender: Sender,
    pub receiver: Receiver,
    /// Repeated in every status cell.
    pub farewell: Option<Farewell>,
    pub wants_status: bool,
    bare: bool,
    postponed: Option<Postponed>,
}

/// The bookkeeping for a lone message, put off until the next one is on its way. In a steady
/// exchange it is then done while the other side works.
struct Postponed {
    at: Nanos,
    acks: AckBytes,
    confirmed: usize,
}

/// A request that will get no answer.
pub(crate) struct Orphan {
    pub handler: u32,
    pub bytes: Vec<u8>,
    /// The number of the cell after its last.
    pub end: u64,
}

impl Circuit {
    pub fn new(window: usize, bare: bool) -> Self {
        Self {
            sender: Sender::new(bare),
            receiver: Receiver::new(window),
            farewell: None,
            wants_status: false,
            bare,
            postponed: None,
        }
    }

    /// Takes in a datagram: the acknowledgements of its link cell, if it has one, and the cells
    /// after that. Returns the peer's farewell, if it says one.
    #[inline]
    pub fn on_datagram(
        &mut self,
        now: Nanos,
        acks: Option<&AckBytes>,
        cells: &[Cell],
        newest: bool,
        counters: &mut Counters,
    ) -> Option<Farewell> {
        self.catch_up();
        if cells.first().is_none_or(|cell| cell.kind() != Kind::Control) {
            if let Some(acks) = acks {
                self.sender.on_acks(now, decode_acks(acks), None, newest);
            }
            self.receiver.on_cells(now, cells, counters);
            return None;
        }
        self.on_status(now, cells, newest, counters)
    }

    /// Takes in the newest datagram, whose one cell its `lane` [expects](Receiver::lane_expecting).
    #[inline(always)]
    pub fn on_lone(&mut self, now: Nanos, acks: AckBytes, lane: usize, counters: &mut Counters) {
        self.catch_up();
        self.postponed = Some(Postponed { at: now, acks, confirmed: 0 });
        self.receiver.on_lone(now, lane, counters);
    }

    #[cold]
    fn on_status(
        &mut self,
        now: Nanos,
        cells: &[Cell],
        newest: bool,
        counters: &mut Counters,
    ) -> Option<Farewell> {
        let status = Status::decode(cells.first()?)?;
        // An overtaken status would make cells that have since arrived look lost.
        let current = Some(&status).filter(|_| newest);
        self.sender.on_acks(now, decode_acks(&status.acks), current, newest);
        if newest {
            self.receiver.echo = status.probe.or(self.receiver.echo);
        }
        self.receiver.on_cells(now, &cells[1..], counters);
        status.farewell
    }

    /// Does any postponed bookkeeping.
    #[inline(always)]
    pub fn catch_up(&mut self) {
        if self.postponed.is_some() {
            self.do_postponed();
        }
    }

    #[inline(never)]
    fn do_postponed(&mut self) {
        if let Some(Postponed { at, acks, confirmed }) = self.postponed.take() {
            self.sender.on_acks(at, decode_acks(&acks), None, true);
            let are_short = confirmed == self.sender.lanes[REQUESTS].backlog();
            self.release_confirmed(at, confirmed, are_short);
        }
    }

    /// Postpones [`Self::confirm`] of all `count` requests, if they have all been sent.
    #[inline]
    pub fn postpone_confirm(&mut self, count: usize) -> bool {
        let all_sent = self.sender.lanes[REQUESTS].is_at_rest();
        self.postponed
            .as_mut()
            .filter(|_| all_sent)
            .map(|postponed| postponed.confirmed += count)
            .is_some()
    }

    /// Whether a datagram has more to say than its cells and the acknowledgements.
    #[inline]
    fn has_status(&self) -> bool {
        self.wants_status
            || self.receiver.echo.is_some()
            || self.receiver.has_news()
            || self.farewell.is_some()
    }

    /// Whether there is surely nothing to send, and nothing left to handle.
    #[inline]
    pub fn is_at_rest(&self, now: Nanos) -> bool {
        let has_input = self.receiver.lanes.iter().any(|lane| !lane.inbox.is_empty());
        self.sender.is_at_rest() && !has_input && !self.has_status() && self.receiver.ack_at > now
    }

    /// The number of a new cell in `lane`, if it can go at once in a framed datagram of its own.
    #[inline(always)]
    pub fn number_for_lone(&self, lane: usize) -> Option<u16> {
        self.sender.number_for_lone(lane).filter(|_| !self.bare && !self.has_status())
    }

    /// Lays out the next burst, and returns the acknowledgements for its link cells, or `None`
    /// if there is nothing to send.
    #[inline]
    pub fn fill(
        &mut self,
        now: Nanos,
        burst: &mut Burst,
        counters: &mut Counters,
    ) -> Option<AckBytes> {
        let ack_is_due = self.receiver.ack_at <= now;
        let must_report = self.wants_status
            || self.sender.wants_probe
            || self.receiver.echo.is_some()
            || self.bare && ack_is_due;
        if !(must_report || ack_is_due || self.sender.can_send()) {
            return None;
        }
        burst.restart(self.sender.path.cells(now));
        let reports = must_report || self.receiver.has_news();
        let acks =
            if reports || !self.bare { self.receiver.take_acks() } else { AckBytes::default() };
        if reports {
            burst.push_control(self.take_status(now, acks, counters).encode());
        }
        if !matches!(self.farewell, Some(Farewell::Gone(_))) {
            self.sender.fill(now, burst, counters);
        }
        Some(acks)
    }

    fn take_status(&mut self, now: Nanos, acks: AckBytes, counters: &mut Counters) -> Status {
        self.wants_status = false;
        let probe = self.sender.take_probe(now);
        counters.probes_sent += u64::from(probe.is_some());
        Status {
            probe,
            echo: self.receiver.echo.take(),
            acks,
            farewell: self.farewell,
            saw_duplicate: std::mem::take(&mut self.receiver.saw_duplicate),
            islands: self.receiver.islands(),
        }
    }

    /// Forgets the oldest `count` requests, whose answers have been handled. Returns false, and
    /// forgets none, if the peer has answered more than it was sent. Knowing that they `are_short`,
    /// a cell each, saves looking for their ends.
    pub fn confirm(&mut self, now: Nanos, count: usize, are_short: bool) -> bool {
        self.catch_up();
        self.release_confirmed(now, count, are_short)
    }

    #[inline]
    fn release_confirmed(&mut self, now: Nanos, count: usize, are_short: bool) -> bool {
        let Some(last) = count.checked_sub(1) else {
            return true;
        };
        let lane = &self.sender.lanes[REQUESTS];
        let last_cell = if are_short {
            Some(last)
        } else {
            let mut ends = lane.queued().enumerate().filter(|(_, cell)| !cell.is_continued());
            ends.nth(last).map(|(index, _)| index)
        };
        let end = last_cell.map(|index| lane.front + index as u64 + 1);
        let Some(end) = end.filter(|&end| end <= lane.next) else {
            return false;
        };
        // On a bare link an answer can come before the acknowledgement.
        self.sender.acknowledge(now, REQUESTS, end, None);
        self.sender.lanes[REQUESTS].release(end);
        true
    }

    /// Copies of the unconfirmed requests, oldest first.
    pub fn unconfirmed(&self) -> impl Iterator<Item = Orphan> {
        let lane = &self.sender.lanes[REQUESTS];
        let mut cells = lane.queued().zip(lane.front + 1..);
        std::iter::from_fn(move || {
            let mut bytes = Vec::new();
            loop {
                let (cell, end) = cells.next()?;
                bytes.extend_from_slice(cell.payload());
                if !cell.is_continued() {
                    return Some(Orphan { handler: cell.handler(), bytes, end });
                }
            }
        })
    }

    /// Gives back the memory that is not in use at this moment.
    pub fn trim(&mut self) {
        self.sender.lanes.iter_mut().for_each(send::SendLane::trim);
        self.receiver.lanes.iter_mut().for_each(receive::ReceiveLane::trim);
    }
}
