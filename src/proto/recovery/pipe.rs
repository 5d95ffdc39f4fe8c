//! What a sender knows of the path. All channels of a connection share it.

use super::acks::{ACK_DELAY, hold_time};
use super::congestion::{Acked, Congestion, Found, INITIAL_WINDOW};
use super::pacer::{Pacer, Rate};
use super::path_size::PathSize;
use super::reordering::Reordering;
use super::round_trip::RoundTrip;
use super::sent_ranges::{SentBurst, SentRange};
use crate::proto::lanes::{HOST_TIME, PathLoad};
use crate::time::{MILLISECOND, NEVER, Nanos};
use crate::wire::Format;

/// On a shorter path, acknowledgements alone spread a window well enough.
const PACED_FROM: Nanos = MILLISECOND / 2;
/// A side that only receives has no samples of its own, and its windows need them. It asks for one
/// after this many cells, at most once a round trip and once in this time.
const CELLS_PER_SAMPLE: usize = 512;
const MIN_SAMPLE_INTERVAL: Nanos = 2 * MILLISECOND;
/// A peer that is busy for a moment must not make a size seem too large. RFC 8899 waits a second,
/// as it does not know the round trip.
const MIN_SIZE_TIMEOUT: Nanos = 30 * MILLISECOND;

pub(in crate::proto) struct Pipe {
    pub(super) format: &'static Format,
    pub(super) round_trip: RoundTrip,
    pub(super) reordering: Reordering,
    pub size: PathSize,
    congestion: Congestion,
    pacer: Pacer,
    /// The cells of all channels that have been sent, and have neither arrived nor been lost.
    pub(super) in_flight: usize,
    /// The time of the last burst or probe. No two have the same, so their times give their order.
    stamp: Nanos,
    /// When cells were last acknowledged, or the peer last moved.
    progress_at: Nanos,
    /// When a sample was last taken or asked for, and how many cells have come since.
    sampled_at: Nanos,
    cells_since_sample: usize,
}

impl Pipe {
    /// `round_trip` is a guess, which holds until there is a sample.
    pub fn new(format: &'static Format, size: PathSize, round_trip: Nanos) -> Self {
        Self {
            format,
            round_trip: RoundTrip::new(round_trip),
            reordering: Reordering::default(),
            congestion: Congestion::new(0, initial_window(&size)),
            size,
            pacer: Pacer::default(),
            in_flight: 0,
            stamp: 0,
            progress_at: 0,
            sampled_at: 0,
            cells_since_sample: 0,
        }
    }

    /// The smoothed round trip, once there has been a sample.
    pub fn round_trip(&self) -> Option<Nanos> {
        self.round_trip.measured()
    }

    /// It is 0 before there has been a sample.
    #[inline]
    pub fn shortest_round_trip(&self) -> Nanos {
        self.round_trip.min()
    }

    /// How long this side may hold an acknowledgement back, beyond what it would on a short path.
    #[inline]
    pub fn ack_hold_time(&self) -> Nanos {
        if self.format.is_bare() { 0 } else { hold_time(self.round_trip.smoothed()) }
    }

    /// How long to wait for an acknowledgement before asking for one (RFC 9002, section 6.2.1).
    #[inline]
    pub fn probe_timeout(&self) -> Nanos {
        // The peer holds its own back for about as long, and its sleep may double that.
        let longest = self.round_trip.longest() + ACK_DELAY + 2 * self.ack_hold_time();
        // An earlier probe could not show a loss.
        longest.max(self.reordering.window())
    }

    /// Called when a burst of `cells` has been sent. Returns the size of a probe to send after it.
    #[inline]
    pub fn size_to_probe(&mut self, now: Nanos, cells: usize) -> Option<usize> {
        let timeout = 2 * self.round_trip.longest();
        self.size.after_burst(now, cells, timeout.max(MIN_SIZE_TIMEOUT))
    }

    /// Whether cells spend any time to speak of between the hosts.
    #[inline]
    pub fn is_long(&self) -> bool {
        self.round_trip.smoothed() > HOST_TIME
    }

    /// What the windows are tuned to. If cells `wait_in_buffer` here, a long round trip does not
    /// show that they are on the wire, and only the shortest counts.
    pub fn load(&self, wait_in_buffer: Option<Nanos>) -> PathLoad {
        let round_trip = self.round_trip.smoothed();
        let outside = wait_in_buffer.map_or(round_trip, |_| self.round_trip.min());
        PathLoad {
            round_trip,
            wire_time: outside.saturating_sub(HOST_TIME),
            unread_time: wait_in_buffer.unwrap_or(0),
            congestion_window: self.congestion.window(),
        }
    }

    /// Counts `cells` from the peer, and returns whether to send a probe for the sake of a sample.
    #[inline]
    pub fn wants_sample(&mut self, now: Nanos, cells: usize) -> bool {
        self.cells_since_sample = self.cells_since_sample.saturating_add(cells);
        let is_due = self.cells_since_sample >= CELLS_PER_SAMPLE
            && now >= self.sampled_at + self.round_trip.smoothed().max(MIN_SAMPLE_INTERVAL);
        if is_due {
            self.sampled_at = now;
            self.cells_since_sample = 0;
        }
        is_due
    }

    #[inline]
    pub(super) fn on_sample(&mut self, now: Nanos, sample: Nanos) {
        self.round_trip.record(sample);
        self.sampled_at = now;
        self.cells_since_sample = 0;
    }

    /// The pacer's rate, unless the path is too short to be paced. It is more than one window in a
    /// round trip, so that the window stays the limit.
    #[inline]
    fn rate(&self) -> Option<Rate> {
        let window = self.congestion.window() as u64;
        let time = self.round_trip.smoothed();
        let extra = if self.congestion.is_in_slow_start() { window } else { window / 4 };
        (time >= PACED_FROM).then_some(Rate { cells: window + extra, time })
    }

    /// What the congestion window has left, less half a datagram. Callers round this up to whole
    /// datagrams, which together amounts to rounding to the nearest.
    #[inline(always)]
    fn room(&self) -> usize {
        self.congestion
            .window()
            .saturating_sub(self.in_flight + self.in_flight.min(self.size.cells() / 2))
    }

    /// How many cells may go now. That is whole datagrams, as part of one would waste the wire. A
    /// sender that `is_alone` waits for room for a whole burst.
    #[inline]
    pub fn allowance(&self, now: Nanos, is_alone: bool) -> usize {
        let room = self.room().next_multiple_of(self.size.cells());
        let datagram = self.size.cells();
        let Some(rate) = self.rate() else { return room };
        let quantum = rate.quantum(datagram);
        if is_alone && room < quantum && self.in_flight > 0 {
            return 0;
        }
        let unpaced = if self.in_flight == 0 { INITIAL_WINDOW.min(room / 2) } else { 0 };
        room.min(self.pacer.allowance(now, rate, quantum).max(unpaced).next_multiple_of(datagram))
    }

    /// Whether there is an allowance of `cells`, as far as can be told without the time.
    #[inline(always)]
    pub fn has_room_for(&self, cells: usize) -> bool {
        let room = self.room();
        let fits = room >= cells || room > 0 && cells <= self.size.cells();
        fits && self.pacer.is_surely_free() && (cells == 1 || self.rate().is_none())
    }

    /// When there will be an allowance, unless that takes an acknowledgement.
    pub fn ready_at(&self, is_alone: bool) -> Nanos {
        let at = self.pacer.free_at();
        if self.allowance(at, is_alone) > 0 { at } else { NEVER }
    }

    /// A time for something that is being sent, which is after those of all before it.
    #[inline(always)]
    pub(super) fn stamp(&mut self, now: Nanos) -> Nanos {
        self.stamp = now.max(self.stamp + 1);
        self.stamp
    }

    pub(super) fn last_stamp(&self) -> Nanos {
        self.stamp
    }

    /// Starts the record of a burst that carries `cells`, at a time when `sendable` were waiting.
    #[inline(always)]
    pub fn begin_burst(&mut self, now: Nanos, sendable: usize, cells: usize) -> SentBurst {
        let at = self.stamp(now);
        self.congestion.on_burst(at, self.in_flight + sendable);
        SentBurst { at, cells: cells as u16 }
    }

    #[inline(always)]
    pub(super) fn on_sent(&mut self, at: Nanos, cells: usize) {
        self.in_flight += cells;
        match self.rate() {
            Some(rate) => self.pacer.on_sent(at, cells, rate),
            None => self.pacer = Pacer::default(),
        }
    }

    /// `cells` have arrived, of which the last was sent at `sent_at`.
    #[inline]
    pub(super) fn on_acked(
        &mut self,
        now: Nanos,
        cells: usize,
        sent_at: Nanos,
        sample: Option<Nanos>,
    ) {
        self.progress_at = now;
        if let Some(sample) = sample {
            self.on_sample(now, sample);
        }
        if self.congestion.is_earned_by(sent_at) {
            let round_trip = self.round_trip.smoothed();
            let segment = self.size.cells();
            self.congestion.on_acked(Acked {
                now,
                cells,
                sent_at,
                sample,
                round_trip,
                is_queueing: self.round_trip.shows_queue(),
                segment,
            });
        }
    }

    pub(super) fn on_lost(&mut self, now: Nanos, range: &SentRange) {
        let SentBurst { at, cells } = range.burst;
        let now = now.max(self.stamp);
        if self.congestion.on_lost(now, at, range.length(), self.size.cells()) {
            self.reordering.on_loss_event();
        }
        if self.size.on_lost(cells.into(), at, now) {
            // Those losses may not have been congestion, so slow start may find the rate again.
            self.restart(now, self.congestion.window());
        }
    }

    pub(super) fn on_found(&mut self, cells: usize, how: Found) {
        self.congestion.on_found(cells, how);
    }

    /// The peer has had cells twice. `cells` is how many, if it says.
    pub(super) fn on_duplicates(&mut self, now: Nanos, cells: usize) {
        // Without a resend to blame, it is the network that repeats datagrams.
        if self.congestion.has_losses() {
            self.reordering.on_duplicate(now, &self.round_trip);
            self.on_found(cells, Found::Twice);
        }
    }

    /// A channel has found losses after a run of timeouts. If no other has got anything through
    /// meanwhile, that is persistent congestion (RFC 9002, section 7.6.2).
    pub(super) fn on_outage(&mut self, now: Nanos) {
        if now >= self.progress_at + 3 * self.probe_timeout() {
            self.congestion.on_persistent_congestion(self.size.cells());
        }
    }

    /// Called when the connection has been quiet for a while, so that nothing is known of the
    /// path's load any more (RFC 5681, section 4.1). The old threshold is forgotten too, and
    /// HyStart++ stands in for it.
    pub fn on_idle(&mut self, now: Nanos) {
        if self.in_flight == 0 && self.congestion.window() > initial_window(&self.size) {
            self.restart(now, initial_window(&self.size));
        }
    }

    /// The peer has moved. What was sent to its old address is no sign of congestion, and only a
    /// new port is likely to have the same path (RFC 9000, section 9.4).
    pub fn on_moved(&mut self, now: Nanos, is_same_host: bool) {
        let now = now.max(self.stamp);
        self.progress_at = now;
        self.size.excuse_until(now);
        if is_same_host {
            return self.congestion.excuse_until(now);
        }
        self.round_trip = RoundTrip::new(self.round_trip.smoothed());
        self.reordering = Reordering::default();
        self.size.restart(now);
        self.restart(now, initial_window(&self.size));
    }

    fn restart(&mut self, now: Nanos, window: usize) {
        self.congestion = Congestion::new(now.max(self.stamp), window);
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }
}

/// A window of datagrams with one cell each is smaller, as each takes a place in a queue.
fn initial_window(size: &PathSize) -> usize {
    if size.cells() > 1 { INITIAL_WINDOW } else { INITIAL_WINDOW / 2 }
}
