//! Loss recovery: what may go out, what has arrived, what was lost, and when to ask.
//!
//! A timer never resends data. It sends a numbered probe, and the answer says exactly what is
//! missing, so a peer that is merely busy causes no retransmission.
//!
//! Each channel has a [`Recovery`] and an [`AckState`]. A connection's channels share a [`Pipe`].

mod acks;
mod congestion;
mod loss;
mod pacer;
mod path_size;
mod pipe;
mod probe;
mod reordering;
mod round_trip;
mod sent_ranges;

pub(super) use acks::AckState;
pub(crate) use acks::MAX_ACK_DELAY;
pub(super) use congestion::INITIAL_WINDOW;
pub(super) use path_size::PathSize;
pub(super) use pipe::Pipe;

use std::ops::Range;

use super::lanes::SendLane;
use crate::counters::Counters;
use crate::time::Nanos;
use crate::wire::{Burst, Lane, PerLane};
use loss::Delivered;
use probe::Probes;
use sent_ranges::{SentBurst, SentRange, SentRanges};

type SendLanes = PerLane<SendLane>;

/// After more timeouts in a row than this, a peer has long been silent.
const STALLED_TIMEOUTS: u32 = 3;

/// The sender's half of loss recovery for one channel. The receiver's is [`AckState`].
pub(super) struct Recovery {
    sent: PerLane<SentRanges>,
    delivered: PerLane<Delivered>,
    probes: Probes,
    /// The peer's count of duplicates, as of its last status.
    duplicates: u16,
    /// The lane that went first in the last burst.
    first_lane: Lane,
}

impl Recovery {
    pub fn new() -> Self {
        Self {
            sent: PerLane::default(),
            delivered: PerLane::default(),
            probes: Probes::new(),
            duplicates: 0,
            first_lane: Lane::Replies,
        }
    }

    #[inline]
    pub fn in_flight(&self) -> usize {
        self.sent.requests.in_flight() + self.sent.replies.in_flight()
    }

    /// How many cells could go out if the pipe had room for all.
    #[inline]
    pub fn sendable(&self, lanes: &SendLanes) -> usize {
        let sendable = |lane| self.sent[lane].lost_cells() + lanes[lane].sendable();
        sendable(Lane::Requests) + sendable(Lane::Replies)
    }

    /// Whether cells are to be sent again, or a probe.
    #[inline(always)]
    pub fn owes_repair(&self) -> bool {
        self.sent.any(|sent| sent.lost_cells() > 0) || self.probes.is_wanted()
    }

    /// Adds cells to `burst` until it has `most`. In each lane, lost cells go before new ones.
    #[inline]
    pub fn fill(
        &mut self,
        now: Nanos,
        pipe: &mut Pipe,
        lanes: &mut SendLanes,
        (burst, most): (&mut Burst, usize),
        counters: &mut Counters,
    ) {
        let sendable = self.sendable(lanes);
        let mut left = sendable.min(most.saturating_sub(burst.carried())).min(burst.room());
        if left == 0 {
            return;
        }
        let sent_burst = pipe.begin_burst(now, sendable, burst.carried() + left);
        // The lanes take turns to go first, so that neither can starve the other.
        self.first_lane = self.first_lane.other();
        for lane in [self.first_lane, self.first_lane.other()] {
            while let Some(lost) = self.sent[lane].take_lost(left, burst.reach(lane)) {
                left -= lost.length();
                counters.cells_retransmitted += lost.length() as u64;
                lanes[lane].copy_to(burst, lane, &lost.cells);
                let resends = lost.resends.saturating_add(1);
                self.record(pipe, lane, SentRange { burst: sent_burst, resends, ..lost }, counters);
            }
            let in_reach = burst.reach(lane).end.saturating_sub(lanes[lane].next());
            let count = (lanes[lane].sendable().min(left) as u64).min(in_reach) as usize;
            if count > 0 {
                left -= count;
                let cells = lanes[lane].advance(count);
                lanes[lane].copy_to(burst, lane, &cells);
                self.on_sent(pipe, lane, cells, sent_burst, counters);
            }
        }
    }

    /// Records that `cells` of `lane` have gone out in `burst`, for the first time.
    #[inline(always)]
    pub fn on_sent(
        &mut self,
        pipe: &mut Pipe,
        lane: Lane,
        cells: Range<u64>,
        burst: SentBurst,
        counters: &mut Counters,
    ) {
        self.record(pipe, lane, SentRange { cells, burst, resends: 0 }, counters);
    }

    #[inline(always)]
    fn record(&mut self, pipe: &mut Pipe, lane: Lane, range: SentRange, counters: &mut Counters) {
        counters.cells_sent += range.length() as u64;
        pipe.on_sent(range.burst.at, range.length());
        self.probes.start(lane, range.burst.at);
        self.sent[lane].push(range);
    }

    /// Takes back the last burst, which the path has refused for its size. Returns false if there
    /// is no smaller size to try.
    pub fn on_too_large(&mut self, now: Nanos, pipe: &mut Pipe) -> bool {
        let has_shrunk = pipe.size.shrink(now);
        if has_shrunk {
            pipe.in_flight -= self.in_flight();
            self.sent.for_each(|sent| sent.take_back(pipe.last_stamp()));
            pipe.in_flight += self.in_flight();
        }
        has_shrunk
    }

    /// Leaves the pipe to the other channels, when this one has ended.
    pub fn give_up(&mut self, pipe: &mut Pipe) {
        pipe.in_flight -= self.in_flight();
        self.sent = PerLane::default();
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
    pub fn take_probe(&mut self, now: Nanos, pipe: &mut Pipe) -> Option<u16> {
        self.probes.is_wanted().then(|| self.probes.take(pipe.stamp(now)))
    }

    /// Starts or stops the probe timer as needed, and returns when it runs out. A side that
    /// `awaits_peer`, to open or close, does so even when it has nothing to send.
    #[inline(always)]
    pub fn arm_probe_timer(
        &mut self,
        now: Nanos,
        pipe: &Pipe,
        lanes: &SendLanes,
        awaits_peer: bool,
    ) -> Nanos {
        let is_waiting = PerLane::from_fn(|lane| {
            let lacks_credit = lanes[lane].has_unsent() && !lanes[lane].has_credit();
            self.sent[lane].in_flight() > 0 || lacks_credit || awaits_peer && lane == Lane::Requests
        });
        self.probes.arm(now, is_waiting, || pipe.probe_timeout())
    }

    /// Asks for a probe, unless the peer has long been silent and the sink `is_backed_up`.
    pub fn on_probe_timeout(&mut self, now: Nanos, is_backed_up: impl FnOnce() -> bool) {
        self.probes.on_timeout(now);
        if !(self.probes.timeouts() > STALLED_TIMEOUTS && is_backed_up()) {
            self.probes.request();
        }
    }

    pub fn trim(&mut self) {
        self.sent.for_each(SentRanges::trim);
        self.probes.trim();
    }

    pub fn assert_invariants(&self, lanes: &SendLanes) {
        for lane in Lane::BOTH {
            self.sent[lane].assert_invariants(lanes[lane].received()..lanes[lane].next());
        }
    }
}

#[cfg(test)]
mod tests;
