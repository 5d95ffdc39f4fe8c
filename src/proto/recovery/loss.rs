//! Taking in acknowledgements: which cells have arrived, and which are lost.
//!
//! A cell is lost if it is missing though a cell or a probe that was sent sufficiently later has
//! arrived, as in RACK (RFC 8985).

use super::congestion::Found;
use super::sent_ranges::{SentBurst, SentRange};
use super::{Pipe, Recovery, SendLanes};
use crate::time::{NEVER, Nanos};
use crate::wire::{Acks, Lane, Status, widen};

/// This many timeouts in a row, each twice as long as the last, count as persistent
/// congestion (RFC 9002, section 7.6.1).
const PERSISTENT_TIMEOUTS: u32 = 3;

/// When a cell was sent, with its number to order the cells of one burst.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct SendOrder {
    sent_at: Nanos,
    cell: u64,
}

/// The most recently sent cells of one lane that are known to have arrived.
#[derive(Clone, Copy, Default)]
pub(super) struct Delivered {
    latest: SendOrder,
    /// The same, among those that were sent only once.
    highest: SendOrder,
}

impl Recovery {
    /// Takes in the acknowledgements of the peer's newest datagram, and its `status` if it has one.
    #[inline]
    pub fn on_acks(
        &mut self,
        now: Nanos,
        pipe: &mut Pipe,
        lanes: &mut SendLanes,
        acks: Acks,
        status: Option<&Status>,
    ) {
        let timeouts = self.probes.timeouts();
        let mut is_believed = true;
        for lane in Lane::BOTH {
            let received = widen(acks[lane].received, lanes[lane].received(), pipe.format.ack_mask);
            // This is either older than what is known, or about cells that were never sent.
            if received > lanes[lane].next() {
                is_believed = false;
                continue;
            }
            let credit = u64::from(acks[lane].credit).min(pipe.format.max_window_cells as u64);
            if lanes[lane].set_granted(received + credit) {
                self.probes.on_progress(lane);
            }
            self.acknowledge(now, pipe, lanes, lane, received, status);
        }
        if let Some(status) = status.filter(|_| is_believed) {
            self.on_status(now, pipe, lanes, status, timeouts);
        }
    }

    /// Records that the cells of `lane` before `received` have arrived, and those that a `status`
    /// reports beyond gaps.
    #[inline(always)]
    pub fn acknowledge(
        &mut self,
        now: Nanos,
        pipe: &mut Pipe,
        lanes: &mut SendLanes,
        lane: Lane,
        received: u64,
        status: Option<&Status>,
    ) {
        let newly_received = lanes[lane].received()..received;
        if newly_received.is_empty() && status.is_none() {
            return;
        }
        lanes[lane].on_received(received);
        if lane == Lane::Replies {
            // Unlike a request, an answer is never returned, so it can go once it has arrived.
            lanes.replies.release(received);
        }
        // What has gone through shared memory is never recorded as sent.
        if self.sent[lane].in_flight() + self.sent[lane].lost_cells() > 0 {
            self.acknowledge_sent(now, pipe, lane, newly_received, status);
        }
    }

    #[inline(never)]
    fn acknowledge_sent(
        &mut self,
        now: Nanos,
        pipe: &mut Pipe,
        lane: Lane,
        newly_received: std::ops::Range<u64>,
        status: Option<&Status>,
    ) {
        let before = self.delivered[lane];
        let delivered = &mut self.delivered[lane];
        let mut cells = 0;
        let mut sent_at = 0;
        let mut overtaken_at = NEVER;
        let mut on_arrived = |range: &SentRange, was_lost: bool| {
            pipe.in_flight -= if was_lost { 0 } else { range.length() };
            cells += range.length();
            sent_at = sent_at.max(range.burst.at);
            let order = SendOrder { sent_at: range.burst.at, cell: range.cells.start };
            let is_expected = range.resends == 0 && !was_lost && order >= before.highest;
            if is_expected || on_late(now, pipe, range, was_lost, before.highest) {
                pipe.size.on_delivered(range.length(), range.burst.cells.into());
                delivered.latest = delivered.latest.max(order);
            }
            if range.resends == 0 {
                delivered.highest = delivered.highest.max(order);
                overtaken_at = overtaken_at.min(if is_expected { NEVER } else { order.sent_at });
            }
        };
        self.sent[lane].acknowledge(&newly_received, &mut on_arrived);
        for range in status.iter().flat_map(|status| status.ranges_of(lane)) {
            self.sent[lane].acknowledge(&range.cells(newly_received.end), &mut on_arrived);
        }
        if cells > 0 {
            // A resent cell gives no sample (Karn's rule). Nor does one that a timeout has
            // followed, as its first acknowledgement may have been lost. The probe gives one then.
            let highest = self.delivered[lane].highest;
            let is_sound =
                highest > before.highest && highest.sent_at >= self.probes.timed_out_at();
            pipe.on_acked(
                now,
                cells,
                sent_at,
                is_sound.then(|| now.saturating_sub(highest.sent_at)),
            );
            // On a path that reorders, the cells that overtake would make the round trip seem
            // short.
            if (self.probes.timed_out_at()..NEVER).contains(&overtaken_at) {
                pipe.on_sample(now, now.saturating_sub(overtaken_at));
            }
            self.probes.on_progress(lane);
        }
    }

    /// Works out which cells are lost. There had been `timeouts` before this status.
    #[cold]
    fn on_status(
        &mut self,
        now: Nanos,
        pipe: &mut Pipe,
        lanes: &SendLanes,
        status: &Status,
        timeouts: u32,
    ) {
        let duplicates = status.duplicates.wrapping_sub(self.duplicates);
        self.duplicates = status.duplicates;
        if status.saw_duplicate || duplicates > 0 {
            pipe.on_duplicates(now, duplicates.into());
        }
        let probed_at = status.echo.and_then(|echo| self.probes.on_echo(echo));
        if let Some(at) = probed_at {
            pipe.on_sample(now, now.saturating_sub(at));
        }
        let [in_requests, in_replies] = Lane::BOTH.map(|lane| {
            let horizon = status.horizon(pipe.format, lane, lanes[lane].received());
            self.detect_losses(now, pipe, lane, horizon, probed_at)
        });
        if (in_requests || in_replies) && timeouts >= PERSISTENT_TIMEOUTS {
            pipe.on_outage(now);
        }
        // A probe shows that the peer is running again. If we have been backing off, ask it now.
        if status.probe.is_some() && status.echo.is_none() && timeouts > 0 && self.in_flight() > 0 {
            self.probes.request();
        }
    }

    /// Queues the lost cells of `lane` for retransmission, and returns whether there were any. The
    /// status may be silent about cells from `horizon` on.
    fn detect_losses(
        &mut self,
        now: Nanos,
        pipe: &mut Pipe,
        lane: Lane,
        horizon: u64,
        probed_at: Option<Nanos>,
    ) -> bool {
        let later = self.delivered[lane.other()].latest.sent_at.max(probed_at.unwrap_or(0));
        let latest = self.delivered[lane].latest.max(SendOrder { sent_at: later, cell: 0 });
        // Where the search ends, for cells that were sent once and for those that were resent.
        let ends = match probed_at {
            // Cells past the horizon may have arrived, but waiting to hear of them could last for
            // ever, if nothing else is being sent.
            Some(at) if at >= latest.sent_at => [u64::MAX; 2],
            // Each first copy was among the highest when it arrived, and so has been reported.
            _ if !pipe.format.is_bare() => [u64::MAX, horizon],
            _ => [horizon; 2],
        };
        let allowance = pipe.reordering.window();
        let in_flight = self.sent[lane].in_flight();
        self.sent[lane].declare_lost(ends, |range| {
            let SentBurst { at, .. } = range.burst;
            let is_lost = SendOrder { sent_at: at + allowance, cell: range.cells.start } < latest;
            if is_lost {
                pipe.on_lost(now, range);
            }
            is_lost
        });
        let lost = in_flight - self.sent[lane].in_flight();
        pipe.in_flight -= lost;
        if lost > 0 {
            self.probes.on_progress(lane);
        }
        lost > 0
    }
}

/// Learns from a `range` that has arrived after being overtaken by `highest`, taken for lost or
/// resent. Returns false if it is an earlier copy that has arrived, and not the last one sent.
#[cold]
fn on_late(
    now: Nanos,
    pipe: &mut Pipe,
    range: &SentRange,
    was_lost: bool,
    highest: SendOrder,
) -> bool {
    let age = now.saturating_sub(range.burst.at);
    let is_earlier_copy = range.resends > 0 && !was_lost && age < pipe.round_trip.min() * 3 / 4;
    if is_earlier_copy {
        pipe.reordering.on_overtaken(pipe.reordering.window() + age, &pipe.round_trip);
        pipe.on_found(range.length(), Found::TooSoon);
    } else if range.resends == 0 {
        pipe.reordering
            .on_overtaken(highest.sent_at.saturating_sub(range.burst.at), &pipe.round_trip);
    }
    if was_lost {
        pipe.on_found(range.length(), Found::BeforeResend);
    }
    !is_earlier_copy
}
