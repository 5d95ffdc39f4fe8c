//! Dividing the socket's buffer among the peers that send, so that together they cannot overrun it.
//!
//! A short message waits behind all that is in the buffer. So while some channel exchanges only short ones,
//! those that send batches get little of it.

use crate::time::{MILLISECOND, Nanos};

/// Long enough that each of many senders on a busy host gets to run in it.
const PERIOD: Nanos = 128 * MILLISECOND;
/// A peer that sends fewer cells in a period takes no room worth counting.
const ACTIVE_CELLS: u64 = 16;

/// What Linux charges to a socket's buffer for a datagram, and for each cell in it.
const DATAGRAM_COST_BYTES: u64 = 780;
const CELL_COST_BYTES: u64 = 60;
const MIN_SHARE_CELLS: u64 = 4;

/// A datagram of up to this many cells is short, and a longer one is taken for part of a batch.
const SHORT_CELLS: usize = 8;
/// For this long after a batch, a channel's short datagrams are the ends of batches.
const BATCH_TIME: Nanos = 20 * MILLISECOND;
/// Batches count as bulk once they have brought this many cells with no such pause.
const BULK_CELLS: u64 = 4096;
/// For this long after any other short datagram, bulk makes way for the next.
const YIELD_TIME: Nanos = 2 * MILLISECOND;
/// It then gets about one burst's bytes of the buffer, and what a quick host sends in a round trip.
const YIELDING_BYTES: u64 = 48 << 10;
const BYTES_PER_NANOSECOND: u64 = 4;

/// What one peer has sent in the current period, and until when it counts as sending batches.
#[derive(Default)]
pub(in crate::proto) struct Activity {
    period: u64,
    cells: u64,
    batches_until: Nanos,
    batched_cells: u64,
    /// Until when its last short datagram has made others yield.
    asked_until: Nanos,
}

/// How many of an endpoint's peers are sending.
#[derive(Default)]
pub(in crate::proto) struct ActivePeers {
    /// What can be handed out of the buffer.
    usable_bytes: u64,
    period: u64,
    current: u64,
    previous: u64,
    /// When the socket was last found empty, and what has been read since.
    drained_at: Nanos,
    undrained_bytes: u64,
    /// The longest that a crowded buffer has lately gone without being emptied, and when that was.
    crowding: Option<(Nanos, Nanos)>,
    yields_until: Nanos,
}

impl ActivePeers {
    /// Linux frees a quarter of a buffer late, so only five eighths are handed out. The sums are in
    /// 64 bits, as they overflow a 32-bit `usize`.
    pub fn new(buffer_bytes: usize) -> Self {
        Self { usable_bytes: buffer_bytes as u64 * 5 / 8, ..Self::default() }
    }

    /// How many cells each of so many `peers` could send at once, in a datagram each.
    pub fn cells_for_each_of(&self, peers: usize) -> usize {
        (self.usable_bytes / (DATAGRAM_COST_BYTES + CELL_COST_BYTES)) as usize / peers
    }

    #[inline]
    pub fn on_cells(&mut self, now: Nanos, activity: &mut Activity, cells: usize) {
        let period = now / PERIOD;
        if self.period != period {
            let previous = if self.period + 1 == period { self.current } else { 0 };
            self.period = period;
            self.current = 0;
            self.previous = previous;
        }
        if activity.period != period {
            activity.period = period;
            activity.cells = 0;
        }
        if cells > SHORT_CELLS {
            let earlier = if now < activity.batches_until { activity.batched_cells } else { 0 };
            activity.batched_cells = earlier + cells as u64;
            activity.batches_until = now + BATCH_TIME;
        } else if cells > 0 && now >= activity.batches_until {
            activity.asked_until = now + YIELD_TIME;
            self.yields_until = activity.asked_until;
        }
        self.undrained_bytes += DATAGRAM_COST_BYTES + CELL_COST_BYTES * cells as u64;
        if self.undrained_bytes > self.usable_bytes / 2 {
            self.on_crowded(now);
        }
        let was_active = activity.cells >= ACTIVE_CELLS;
        activity.cells += cells as u64;
        self.current += u64::from(!was_active && activity.cells >= ACTIVE_CELLS);
    }

    /// Notes that a read has found nothing.
    #[inline]
    pub fn on_drained(&mut self, now: Nanos) {
        self.drained_at = now;
        self.undrained_bytes = 0;
    }

    #[inline]
    fn on_crowded(&mut self, now: Nanos) {
        let wait = now - self.drained_at;
        if self.wait_in_buffer(now).is_none_or(|longest| 2 * wait >= longest) {
            self.crowding = Some((wait, now));
        }
    }

    /// How long cells have lately waited in the buffer, if that has been crowded.
    #[inline]
    pub fn wait_in_buffer(&self, now: Nanos) -> Option<Nanos> {
        self.crowding.filter(|&(_, at)| now < at + PERIOD).map(|(wait, _)| wait)
    }

    /// The part of the buffer for a peer with this `activity` and shortest `round_trip`, in bytes.
    #[inline]
    pub fn part_for(&self, now: Nanos, activity: &Activity, round_trip: Nanos) -> u64 {
        let is_asked = now < self.yields_until && self.yields_until != activity.asked_until;
        if is_asked && now < activity.batches_until && activity.batched_cells >= BULK_CELLS {
            self.part().min(YIELDING_BYTES + BYTES_PER_NANOSECOND * round_trip)
        } else {
            self.part()
        }
    }

    /// One peer's part of the buffer, in bytes.
    #[inline]
    fn part(&self) -> u64 {
        let peers = self.current.max(self.previous);
        if peers > 1 { self.usable_bytes / peers } else { self.usable_bytes }
    }
}

/// How many of one peer's cells fit its part of the buffer. That depends on how it packs them.
pub(in crate::proto) struct BufferShare {
    cells: u64,
    /// A moving average of the cells in a datagram, in sixteenths.
    packing: u64,
    /// The bytes and the packing that `cells` was worked out from, to save a division each time.
    basis: (Option<u64>, u64),
}

impl BufferShare {
    pub(super) fn new() -> Self {
        Self { cells: 16, packing: 16, basis: (None, 0) }
    }

    #[inline]
    pub(super) fn cells(&self) -> u64 {
        self.cells
    }

    #[inline]
    pub fn on_datagram(&mut self, cells: usize) {
        self.packing = (3 * self.packing + 16 * cells as u64) / 4;
    }

    /// Sets the peer's part of the buffer, or `None` if it has room for any window.
    #[inline]
    pub fn set_bytes(&mut self, bytes: Option<u64>) {
        let basis = (bytes, self.packing);
        if std::mem::replace(&mut self.basis, basis) != basis {
            let cost = CELL_COST_BYTES * self.packing + DATAGRAM_COST_BYTES * 16;
            let fitting = bytes.map_or(u32::MAX.into(), |bytes| bytes * self.packing / cost);
            self.cells = fitting.max(MIN_SHARE_CELLS);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_peers_that_have_sent_much_lately_divide_the_buffer() {
        let (mut peers, mut activities) =
            (ActivePeers::new(6400), [(); 5].map(|()| Activity::default()));
        for (activity, cells) in activities.iter_mut().zip([1, 8, 8, 26, 26]) {
            peers.on_cells(0, activity, cells);
            peers.on_cells(1, activity, cells);
        }
        assert_eq!(peers.part(), 1000);
        peers.on_cells(PERIOD, &mut activities[0], 1);
        assert_eq!(peers.part(), 1000);
        peers.on_cells(2 * PERIOD, &mut activities[0], 1);
        assert_eq!(peers.part(), 4000);
    }

    #[test]
    fn batches_make_way_only_while_another_channel_has_short_messages_and_only_on_a_short_path() {
        let (mut peers, whole) = (ActivePeers::new(8 << 20), 5 << 20);
        let [mut bulk, mut calls] = [(); 2].map(|()| Activity::default());
        for (now, cells) in [(0, 1), (1, BULK_CELLS as usize), (2, 1)] {
            peers.on_cells(now, &mut bulk, cells);
        }
        peers.on_cells(3, &mut calls, 0);
        assert_eq!(peers.part_for(3, &bulk, 0), whole);
        peers.on_cells(4, &mut calls, 1);
        assert_eq!(peers.part_for(4, &bulk, 0), YIELDING_BYTES);
        assert_eq!(peers.part_for(4, &calls, 0), whole);
        assert_eq!(peers.part_for(4, &bulk, 2 * MILLISECOND), whole);
        assert_eq!(peers.part_for(4 + YIELD_TIME, &bulk, 0), whole);
        peers.on_cells(2 * BATCH_TIME, &mut bulk, 26);
        peers.on_cells(2 * BATCH_TIME, &mut calls, 1);
        assert_eq!(peers.part_for(2 * BATCH_TIME, &bulk, 0), whole);
    }

    #[test]
    fn full_datagrams_earn_more_cells_and_the_largest_buffer_overflows_nothing() {
        let share = |bytes, per_datagram| {
            let mut share = BufferShare::new();
            (0..50).for_each(|_| share.on_datagram(per_datagram));
            share.set_bytes(Some(ActivePeers::new(bytes).part()));
            share.cells()
        };
        assert_eq!([share(0, 1), share(212_992, 1), share(212_992, 26)], [4, 158, 1475]);
        assert_eq!(share(i32::MAX as usize, 26), 14_877_058);
    }
}
