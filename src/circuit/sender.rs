//! The sending half of a circuit: what may go out, what was lost, and when to ask.
//!
//! A timer never resends data. It sends a numbered probe, and the answer says exactly what is
//! missing, so a peer that is merely busy causes no retransmission.

use super::congestion::Congestion;
use super::path::PathSize;
use super::rtt::RoundTrip;
use super::send::{Departure, Flight, SendLane};
use super::status::{Ack, Status, widen};
use super::{REPLIES, REQUESTS};
use crate::cell::Cell;
use crate::counters::Counters;
use crate::link::Burst;
use crate::time::{NEVER, Nanos, SECOND};

const MAX_PROBE_INTERVAL: Nanos = SECOND / 2;

pub(crate) struct Sender {
    pub lanes: [SendLane; 2],
    pub round_trip: RoundTrip,
    pub path: PathSize,
    congestion: Congestion,
    /// How long an overtaken cell may still turn up. Zero until the path is seen to reorder.
    reorder_allowance: Nanos,
    probes: u64,
    probed_at: Nanos,
    pub wants_probe: bool,
    /// Since when the peer has owed us news.
    waiting_since: Nanos,
    backoff: u32,
    first_lane: usize,
}

/// The most recently sent cells that an acknowledgement covered.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Landing {
    sent_at: Nanos,
    cell: u64,
}

impl Sender {
    pub fn new(bare: bool) -> Self {
        Self {
            lanes: [SendLane::new(), SendLane::new()],
            round_trip: RoundTrip::default(),
            path: PathSize::new(bare),
            congestion: Congestion::new(),
            reorder_allowance: 0,
            probes: 0,
            probed_at: 0,
            wants_probe: false,
            waiting_since: NEVER,
            backoff: 0,
            first_lane: REPLIES,
        }
    }

    #[inline]
    fn budget(&self) -> usize {
        let in_flight = self.lanes[REQUESTS].in_flight + self.lanes[REPLIES].in_flight;
        self.congestion.window().saturating_sub(in_flight)
    }

    #[inline]
    pub fn can_send(&self) -> bool {
        self.lanes.iter().any(SendLane::can_send) && self.budget() > 0
    }

    /// Numbers the probe that is about to go out.
    pub fn take_probe(&mut self, now: Nanos) -> Option<u16> {
        std::mem::take(&mut self.wants_probe).then(|| {
            self.probes += 1;
            self.probed_at = now;
            self.probes as u16
        })
    }

    /// Adds to `burst` what the windows allow.
    #[inline]
    pub fn fill(&mut self, now: Nanos, burst: &mut Burst, counters: &mut Counters) {
        let sendable = self.lanes[REQUESTS].sendable() + self.lanes[REPLIES].sendable();
        if sendable == 0 {
            return;
        }
        self.congestion.is_limiting = sendable >= self.budget();
        let cells = sendable.min(self.budget()).min(burst.room());
        let burst_cells = burst.carried() + cells;
        let departure = Departure { at: now, probes: self.probes, burst_cells };
        // The lanes take turns to go first, so that neither can starve the other.
        self.first_lane ^= 1;
        for lane in [self.first_lane, self.first_lane ^ 1] {
            let repeats = self.lanes[lane].fill(burst, burst_cells - burst.carried(), departure);
            counters.cells_retransmitted += repeats as u64;
        }
        counters.cells_sent += cells as u64;
    }

    /// The number of a new cell in `lane`, if it may go at once and nothing else has to.
    #[inline(always)]
    pub fn number_for_lone(&self, lane: usize) -> Option<u16> {
        let SendLane { next, granted, end, .. } = self.lanes[lane];
        (self.is_at_rest() && self.budget() > 0 && next < granted.min(end)).then_some(next as u16)
    }

    /// Whether there is nothing to send, whatever the windows come to allow.
    #[inline(always)]
    pub fn is_at_rest(&self) -> bool {
        self.lanes[REQUESTS].is_at_rest() && self.lanes[REPLIES].is_at_rest() && !self.wants_probe
    }

    #[inline]
    pub fn on_lone_sent(&mut self, now: Nanos, lane: usize, cell: &Cell) {
        self.congestion.is_limiting = self.budget() <= 1;
        self.lanes[lane]
            .on_lone_sent(cell, Departure { at: now, probes: self.probes, burst_cells: 1 });
    }

    /// Takes back the burst sent at `now`, which the path refused for its size.
    pub fn on_too_large(&mut self, now: Nanos) -> bool {
        let shrunk = self.path.shrink(now);
        if shrunk {
            for lane in &mut self.lanes {
                lane.write_off(|flight| flight.departure.at == now);
            }
        }
        shrunk
    }

    /// Takes in the peer's acknowledgements. Only the newest datagram's credit counts.
    #[inline]
    pub fn on_acks(&mut self, now: Nanos, acks: [Ack; 2], status: Option<&Status>, newest: bool) {
        for (index, ack) in acks.into_iter().enumerate() {
            let lane = &mut self.lanes[index];
            let received = widen(ack.received, lane.received);
            if received > lane.next {
                continue;
            }
            if newest {
                let was_blocked = lane.next >= lane.granted;
                lane.granted = received + u64::from(ack.credit).min(super::MAX_WINDOW as u64);
                if was_blocked && lane.next < lane.granted {
                    self.on_progress();
                }
            }
            self.acknowledge(now, index, received, status);
        }
        if let Some(status) = status {
            self.on_status(now, status);
        }
    }

    /// Records what has arrived in one lane. With a status, also works out what has not.
    #[inline]
    pub fn acknowledge(
        &mut self,
        now: Nanos,
        index: usize,
        received: u64,
        status: Option<&Status>,
    ) {
        let lane = &mut self.lanes[index];
        if received <= lane.received && status.is_none() {
            return;
        }
        let (mut cells, mut sample, mut latest) = (0, None, None);
        let mut reordered = false;
        let mut landed = |flight: &Flight| {
            let Departure { at, probes, burst_cells } = flight.departure;
            cells += flight.length();
            if flight.is_repeat && now - at < self.round_trip.least() / 2 {
                // Too soon to be the repeat: the first copy was only late.
                reordered = true;
                return;
            }
            self.path.on_delivered(flight.length(), burst_cells);
            latest = latest.max(Some(Landing { sent_at: at, cell: flight.cells.start }));
            // After a probe, the acknowledgement's age says nothing of the path.
            if !flight.is_repeat && probes == self.probes {
                sample = Some(now - at);
            }
        };
        let mut found = received > lane.received && lane.acknowledge(received, &mut landed);
        for island in status.iter().flat_map(|status| status.islands_of(index)) {
            found |= lane.acknowledge_range(&island.cells(received), &mut landed);
        }
        if index == REPLIES {
            lane.release(lane.received);
        }
        if let Some(sample) = sample {
            self.round_trip.record(sample);
        }
        if found || reordered {
            self.on_reordering();
        }
        if cells > 0 {
            self.congestion.on_acked(cells);
            self.on_progress();
        }
        if let Some(status) = status {
            self.find_losses(now, index, status, latest);
        }
    }

    fn on_reordering(&mut self) {
        let round_trip = self.round_trip.smoothed();
        self.reorder_allowance = (self.reorder_allowance + round_trip / 4).min(2 * round_trip);
    }

    /// A cell is lost if it is missing though later cells, or a later probe, have arrived.
    #[cold]
    fn find_losses(&mut self, now: Nanos, index: usize, status: &Status, latest: Option<Landing>) {
        let echoed = status.echo.map_or(0, |echo| self.widen_echo(echo));
        let lane = &mut self.lanes[index];
        let horizon = status.horizon(index, lane.received);
        let mut any = false;
        lane.write_off(|flight| {
            let Departure { at, probes, burst_cells } = flight.departure;
            let due = Landing { sent_at: at + self.reorder_allowance, cell: flight.cells.start };
            // Cells past the horizon may have arrived, but waiting to hear could last for ever.
            let lost = probes < echoed || flight.cells.start < horizon && Some(due) < latest;
            if lost {
                self.congestion.on_lost(at, now);
                self.path.on_lost(burst_cells, at, now);
                any = true;
            }
            lost
        });
        if any {
            self.reorder_allowance -= self.reorder_allowance.div_ceil(16);
            self.on_progress();
        }
    }

    fn widen_echo(&self, echo: u16) -> u64 {
        self.probes.saturating_sub(u64::from((self.probes as u16).wrapping_sub(echo)))
    }

    fn on_status(&mut self, now: Nanos, status: &Status) {
        if status.saw_duplicate {
            self.on_reordering();
        }
        if let Some(echo) = status.echo {
            if self.widen_echo(echo) == self.probes && self.probed_at != NEVER {
                self.round_trip.record(now - std::mem::replace(&mut self.probed_at, NEVER));
            }
        } else if status.probe.is_some() {
            // A peer that asks is polling. If it still lacks our cells, ask back at once.
            let oldest = self.lanes.iter().filter_map(SendLane::oldest_departure).min();
            self.wants_probe |= oldest.is_some_and(|at| now - at > self.round_trip.least());
        }
    }

    #[inline]
    fn on_progress(&mut self) {
        (self.waiting_since, self.backoff) = (NEVER, 0);
    }

    /// When to probe. `closing` makes us wait for the peer even with nothing to send.
    #[inline]
    pub fn deadline(&mut self, now: Nanos, closing: bool) -> Nanos {
        if !closing && self.lanes.iter().all(|lane| lane.in_flight == 0 && !lane.has_unsent()) {
            self.on_progress();
            return NEVER;
        }
        self.waiting_since = self.waiting_since.min(now);
        let patience = self.round_trip.patience().min(MAX_PROBE_INTERVAL);
        self.waiting_since + (patience << self.backoff).min(MAX_PROBE_INTERVAL)
    }

    pub fn on_deadline(&mut self, now: Nanos) {
        self.waiting_since = now;
        self.backoff = (self.backoff + 1).min(16);
    }

    /// Whether several probes in a row have brought no progress.
    pub fn is_stalled(&self) -> bool {
        self.backoff > 3
    }

    pub fn on_idle(&mut self) {
        if self.lanes.iter().all(|lane| lane.backlog() == 0) {
            self.congestion.on_idle();
        }
    }
}
