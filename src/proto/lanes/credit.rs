//! Dividing the socket's buffer among the peers that send, so that together they cannot overrun it.

use crate::time::{MILLISECOND, Nanos};

/// Long enough that each of many senders on a busy host gets to run in it.
const PERIOD: Nanos = 128 * MILLISECOND;
/// A peer that sends fewer cells in a period takes no room worth counting.
const ACTIVE_CELLS: u64 = 16;

/// What Linux charges to a socket's buffer for a datagram, and for each cell in it.
const DATAGRAM_COST_BYTES: u64 = 780;
const CELL_COST_BYTES: u64 = 60;
const MIN_SHARE_CELLS: u64 = 4;

/// What one peer has sent in the current period.
#[derive(Default)]
pub(in crate::proto) struct Activity {
    period: u64,
    cells: u64,
}

/// How many of an endpoint's peers are sending.
#[derive(Default)]
pub(in crate::proto) struct ActivePeers {
    period: u64,
    current: u64,
    previous: u64,
}

impl ActivePeers {
    #[inline]
    pub fn on_cells(&mut self, now: Nanos, activity: &mut Activity, cells: usize) {
        let period = now / PERIOD;
        if self.period != period {
            let previous = if self.period + 1 == period { self.current } else { 0 };
            *self = Self { period, current: 0, previous };
        }
        if activity.period != period {
            *activity = Activity { period, cells: 0 };
        }
        let was_active = activity.cells >= ACTIVE_CELLS;
        activity.cells += cells as u64;
        self.current += u64::from(!was_active && activity.cells >= ACTIVE_CELLS);
    }

    /// One peer's part of a buffer of `bytes`. Linux frees a quarter of a buffer late, so only five
    /// eighths are handed out. The sums are in 64 bits, as they overflow a 32-bit `usize`.
    #[inline]
    pub fn part_of(&self, bytes: usize) -> u64 {
        let (usable, peers) = (bytes as u64 * 5 / 8, self.current.max(self.previous));
        if peers > 1 { usable / peers } else { usable }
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
            (ActivePeers::default(), [(); 5].map(|()| Activity::default()));
        for (activity, cells) in activities.iter_mut().zip([1, 8, 8, 26, 26]) {
            peers.on_cells(0, activity, cells);
            peers.on_cells(1, activity, cells);
        }
        assert_eq!(peers.part_of(6400), 1000);
        peers.on_cells(PERIOD, &mut activities[0], 1);
        assert_eq!(peers.part_of(6400), 1000);
        peers.on_cells(2 * PERIOD, &mut activities[0], 1);
        assert_eq!(peers.part_of(6400), 4000);
    }

    #[test]
    fn full_datagrams_earn_more_cells_and_the_largest_buffer_overflows_nothing() {
        let share = |bytes, per_datagram| {
            let mut share = BufferShare::new();
            (0..50).for_each(|_| share.on_datagram(per_datagram));
            share.set_bytes(Some(ActivePeers::default().part_of(bytes)));
            share.cells()
        };
        assert_eq!([share(0, 1), share(212_992, 1), share(212_992, 26)], [4, 158, 1475]);
        assert_eq!(share(i32::MAX as usize, 26), 14_877_058);
    }
}
