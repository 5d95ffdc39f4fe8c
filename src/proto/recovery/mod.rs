//! Loss recovery: what may go out, what has arrived, what was lost, and when to ask.
//!
//! A timer never resends data. It sends a numbered probe, and the answer says exactly what is
//! missing, so a peer that is merely busy causes no retransmission. A cell is also lost if cells
//! that were sent sufficiently later have arrived, as in RACK (RFC 8985).

mod acks;
mod congestion;
mod path_size;
mod probe;
mod round_trip;
mod sent_ranges;

pub(super) use acks::{ACK_DELAY, AckState};

use std::ops::Range;

use super::lanes::SendLane;
use crate::counters::Counters;
use crate::time::Nanos;
use crate::wire::{Acks, Burst, Format, Lane, PerLane, Status, widen};
use congestion::Congestion;
use path_size::PathSize;
use probe::Probes;
use round_trip::RoundTrip;
use sent_ranges::{SentBurst, SentRange, SentRanges};

type SendLanes = PerLane<SendLane>;

/// The sender's half of loss recovery for one connection. The receiver's is [`AckState`].
pub(super) struct Recovery {
    sent: PerLane<SentRanges>,
    round_trip: RoundTrip,
    path_size: PathSize,
    congestion: Congestion,
    probes: Probes,
    /// How long an overtaken cell may still turn up. It is zero until the path is seen to reorder.
    reorder_delay: Nanos,
    /// The lane that went first in the last burst.
    first_lane: Lane,
    max_credit: u64,
}

/// When a cell was sent, with its number to order the cells of one burst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SendOrder {
    sent_at: Nanos,
    cell: u64,
}

impl Recovery {
    pub fn new(format: &Format, datagram_sizes: &'static [usize]) -> Self {
        Self {
            sent: PerLane::default(),
            round_trip: RoundTrip::default(),
            path_size: PathSize::new(datagram_sizes),
            congestion: Congestion::new(format),
            probes: Probes::new(),
            reorder_delay: 0,
            first_lane: Lane::Replies,
            max_credit: format.max_window_cells as u64,
        }
    }

    /// The smoothed round trip, once there has been a sample.
    pub fn round_trip(&self) -> Option<Nanos> {
        self.round_trip.measured()
    }

    /// How many cells the next datagrams may each carry.
    #[inline]
    pub fn datagram_cells(&mut self, now: Nanos) -> usize {
        self.path_size.cells(now)
    }

    /// How many more cells the congestion window lets out.
    #[inline]
    pub fn budget(&self) -> usize {
        let in_flight = self.sent.requests.in_flight() + self.sent.replies.in_flight();
        self.congestion.window().saturating_sub(in_flight)
    }

    /// Whether [`Self::fill`] would add any cell.
    #[inline]
    pub fn can_send(&self, lanes: &SendLanes) -> bool {
        (self.sent.any(SentRanges::has_lost) || lanes.any(|lane| lane.sendable() > 0))
            && self.budget() > 0
    }

    /// Whether there is nothing to send, whatever the windows come to allow.
    #[inline(always)]
    pub fn is_quiet(&self, lanes: &SendLanes) -> bool {
        !(lanes.any(SendLane::has_unsent)
            || self.sent.any(SentRanges::has_lost)
            || self.probes.is_wanted())
    }

    /// Adds to `burst` what the windows allow. In each lane, lost cells go before new ones.
    #[inline]
    pub fn fill(
        &mut self,
        now: Nanos,
        lanes: &mut SendLanes,
        burst: &mut Burst,
        counters: &mut Counters,
    ) {
        let sendable = |lane| self.sent[lane].lost_cells() + lanes[lane].sendable();
        let sendable = sendable(Lane::Requests) + sendable(Lane::Replies);
        if sendable == 0 {
            return;
        }
        let mut left = sendable.min(self.budget()).min(burst.room());
        let sent_burst = self.begin_burst(now, sendable, burst.carried() + left);
        // The lanes take turns to go first, so that neither can starve the other.
        self.first_lane = self.first_lane.other();
        for lane in [self.first_lane, self.first_lane.other()] {
            while let Some(cells) = self.sent[lane].take_lost(left) {
                left -= length(&cells);
                lanes[lane].copy_to(burst, &cells);
                self.on_sent(lane, cells, sent_burst, true, counters);
            }
            let count = lanes[lane].sendable().min(left);
            if count > 0 {
                left -= count;
                let cells = lanes[lane].advance(count);
                lanes[lane].copy_to(burst, &cells);
                self.on_sent(lane, cells, sent_burst, false, counters);
            }
        }
    }

    /// Starts the record of a burst that carries `cells`, at a time when `sendable` were waiting.
    #[inline(always)]
    pub fn begin_burst(&mut self, now: Nanos, sendable: usize, cells: usize) -> SentBurst {
        self.congestion.set_limiting(sendable >= self.budget());
        SentBurst { at: now, probes: self.probes.sent(), cells }
    }

    /// Records that `cells` of `lane` have gone out in `burst`.
    #[inline(always)]
    pub fn on_sent(
        &mut self,
        lane: Lane,
        cells: Range<u64>,
        burst: SentBurst,
        is_resend: bool,
        counters: &mut Counters,
    ) {
        counters.cells_sent += length(&cells) as u64;
        if is_resend {
            counters.cells_retransmitted += length(&cells) as u64;
        }
        self.sent[lane].push(SentRange { cells, burst, is_resend });
    }

    /// Takes back the burst sent at `now`, which the path has refused for its size. Returns false
    /// if there is no smaller size to try.
    pub fn on_too_large(&mut self, now: Nanos) -> bool {
        let has_shrunk = self.path_size.shrink(now);
        if has_shrunk {
            self.sent.for_each(|sent| sent.declare_lost(|range| range.burst.at == now));
        }
        has_shrunk
    }

    /// Takes in the peer's acknowledgements, and the `status` that they came in if it is current.
    /// Only the newest datagram's credit counts.
    #[inline]
    pub fn on_acks(
        &mut self,
        now: Nanos,
        lanes: &mut SendLanes,
        acks: Acks,
        status: Option<&Status>,
        is_newest: bool,
    ) {
        for lane in Lane::BOTH {
            let received = widen(acks[lane].received, lanes[lane].received());
            // This is either older than what is known, or about cells that were never sent.
            if received > lanes[lane].next() {
                continue;
            }
            let granted = received + u64::from(acks[lane].credit).min(self.max_credit);
            if is_newest && lanes[lane].set_granted(granted) {
                self.probes.on_progress();
            }
            self.acknowledge(now, lanes, lane, received, status);
        }
        if let Some(status) = status {
            self.on_status(now, status);
        }
    }

    /// Records that the cells of `lane` before `received` have arrived. With a `status`, also
    /// records those that it reports beyond gaps, and works out which have not arrived.
    #[inline]
    pub fn acknowledge(
        &mut self,
        now: Nanos,
        lanes: &mut SendLanes,
        lane: Lane,
        received: u64,
        status: Option<&Status>,
    ) {
        let newly_received = lanes[lane].received()..received;
        if newly_received.is_empty() && status.is_none() {
            return;
        }
        let (mut cells, mut sample, mut latest, mut is_reordered) = (0, None, None, false);
        let mut on_arrived = |range: &SentRange| {
            let SentBurst { at, probes, cells: burst_cells } = range.burst;
            cells += length(&range.cells);
            if range.is_resend && now - at < self.round_trip.min() / 2 {
                // This is too soon to be about the second copy, so the first was only late.
                is_reordered = true;
                return;
            }
            self.path_size.on_delivered(length(&range.cells), burst_cells);
            latest = latest.max(Some(SendOrder { sent_at: at, cell: range.cells.start }));
            // A resent cell gives no sample (Karn's rule). Nor does one that a probe has followed.
            if !range.is_resend && probes == self.probes.sent() {
                sample = Some(now - at);
            }
        };
        let sent = &mut self.sent[lane];
        let mut was_not_lost =
            !newly_received.is_empty() && sent.acknowledge_prefix(newly_received, &mut on_arrived);
        for range in status.iter().flat_map(|status| status.ranges_of(lane)) {
            was_not_lost |= sent.acknowledge_range(&range.cells(received), &mut on_arrived);
        }
        lanes[lane].on_received(received);
        if lane == Lane::Replies {
            // Unlike a request, an answer is never returned, so it can go once it has arrived.
            lanes.replies.release(received);
        }
        if let Some(sample) = sample {
            self.round_trip.record(sample);
        }
        if was_not_lost || is_reordered {
            self.on_reordering();
        }
        if cells > 0 {
            self.congestion.on_acked(cells);
            self.probes.on_progress();
        }
        if let Some(status) = status {
            self.detect_losses(now, lane, status.horizon(lane, received), status.echo, latest);
        }
    }

    fn on_reordering(&mut self) {
        let round_trip = self.round_trip.smoothed();
        self.reorder_delay = (self.reorder_delay + round_trip / 4).min(2 * round_trip);
    }

    /// A cell is lost if it is missing though the `latest` cell, or a later probe, has arrived. The
    /// status had no room to report on cells from `horizon` on.
    #[cold]
    fn detect_losses(
        &mut self,
        now: Nanos,
        lane: Lane,
        horizon: u64,
        echo: Option<u16>,
        latest: Option<SendOrder>,
    ) {
        let answered_probe = echo.map_or(0, |echo| self.probes.widen(echo));
        let mut any = false;
        self.sent[lane].declare_lost(|range| {
            let SentBurst { at, probes, cells: burst_cells } = range.burst;
            let due = SendOrder { sent_at: at + self.reorder_delay, cell: range.cells.start };
            // A probe's answer condemns cells past the horizon too. They may have arrived, but
            // waiting to hear of them could last for ever.
            let is_lost =
                probes < answered_probe || range.cells.start < horizon && Some(due) < latest;
            if is_lost {
                self.congestion.on_lost(at, now);
                self.path_size.on_lost(burst_cells, at, now);
                any = true;
            }
            is_lost
        });
        if any {
            self.reorder_delay -= self.reorder_delay.div_ceil(16);
            self.probes.on_progress();
        }
    }

    fn on_status(&mut self, now: Nanos, status: &Status) {
        if status.saw_duplicate {
            self.on_reordering();
        }
        if let Some(echo) = status.echo {
            if let Some(sample) = self.probes.on_echo(now, echo) {
                self.round_trip.record(sample);
            }
        } else if status.probe.is_some() {
            // A probe shows that the peer is running. If it still lacks cells of ours, probe it
            // now.
            let is_overdue = |at| now - at > self.round_trip.min();
            if self.sent.any(|sent| sent.oldest_sent_at().is_some_and(is_overdue)) {
                self.probes.request();
            }
        }
    }

    /// Has the next burst ask the peer for a status.
    pub fn request_probe(&mut self) {
        self.probes.request();
    }

    #[inline]
    pub fn wants_probe(&self) -> bool {
        self.probes.is_wanted()
    }

    /// Numbers the probe that is about to go out, if one is wanted.
    pub fn take_probe(&mut self, now: Nanos) -> Option<u16> {
        self.probes.take(now)
    }

    /// Starts or stops the probe timer as needed, and returns when it runs out. A side that
    /// `is_closing` waits for its peer even when it has nothing to send.
    #[inline]
    pub fn arm_probe_timer(&mut self, now: Nanos, lanes: &SendLanes, is_closing: bool) -> Nanos {
        let is_waiting = is_closing
            || self.sent.any(|sent| sent.in_flight() > 0)
            || lanes.any(SendLane::has_unsent);
        self.probes.arm(now, is_waiting, self.round_trip.probe_timeout())
    }

    /// Asks for a probe, unless the peer has long been silent and the sink `is_backed_up`.
    pub fn on_probe_timeout(&mut self, now: Nanos, is_backed_up: impl FnOnce() -> bool) {
        self.probes.on_timeout(now);
        if !(self.probes.is_stalled() && is_backed_up()) {
            self.probes.request();
        }
    }

    /// Called when the connection has been quiet for a while.
    pub fn on_idle(&mut self, lanes: &SendLanes) {
        if lanes.all(|lane| lane.backlog() == 0) {
            self.congestion.on_idle();
        }
    }

    pub fn trim(&mut self) {
        self.sent.for_each(SentRanges::trim);
    }

    pub fn assert_invariants(&self, lanes: &SendLanes) {
        for lane in Lane::BOTH {
            self.sent[lane].assert_invariants(lanes[lane].received()..lanes[lane].next());
        }
    }
}

#[inline(always)]
fn length(cells: &Range<u64>) -> usize {
    (cells.end - cells.start) as usize
}

#[cfg(test)]
mod tests;
