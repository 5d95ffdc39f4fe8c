//! Windows that follow the path.
//!
//! A receiver measures how many cells its handlers take in the time that cells spend on the wire,
//! and makes room for several times that, as TCP's receive buffer auto-tuning does. A sender keeps
//! as much as its congestion window and that credit can use. Whatever is beyond the fixed part of a
//! window is lent by the endpoint's [`Budget`].

use super::Lanes;
use super::budget::{Budget, Loan};
use crate::time::{MICROSECOND, Nanos};
use crate::wire::{Lane, PerLane};

/// This much of a round trip is taken to be spent in the two hosts. Cells that wait there need no
/// larger window, and a small one stays in the CPU's cache.
pub(in crate::proto) const HOST_TIME: Nanos = 250 * MICROSECOND;

/// A receiver learns of a rate a round trip late, and slow start doubles it twice by the time that
/// the new credit is used up.
const RECEIVE_HEADROOM: u64 = 4;
/// One congestion window is in flight, a second waits behind a lost cell, and a third is ready.
const SEND_HEADROOM: usize = 3;
/// An unused window is forgotten over this many round trips.
const DECAY_PERIODS: u64 = 8;

/// What the windows are tuned to.
#[derive(Clone, Copy)]
pub(in crate::proto) struct PathLoad {
    pub round_trip: Nanos,
    /// The part of a round trip that is spent between the hosts.
    pub wire_time: Nanos,
    /// How long this host has lately left its socket unread. What is on the wire for that time ends
    /// up in the socket's buffer.
    pub unread_time: Nanos,
    pub congestion_window: usize,
}

/// The sizes of a channel's four windows.
pub(super) struct Windows {
    /// What each has without a loan, and the most that it can grow to.
    pub least: usize,
    pub most: usize,
    /// How many cells of each send lane may be unconfirmed.
    pub send: PerLane<usize>,
    /// Only there while the path needs more than the least.
    tuning: Option<Box<PerLane<Tuning>>>,
}

#[derive(Default)]
struct Tuning {
    meter: Meter,
    receive: Loan,
    send: Loan,
}

/// Measures one receive lane, a round trip at a time.
#[derive(Default)]
struct Meter {
    since: Nanos,
    consumed_before: u64,
    /// The cells to make room for.
    on_wire: u64,
}

impl Meter {
    /// A lane that `is_stalled` by a gap consumes nothing, and needs its window more than ever.
    fn update(&mut self, now: Nanos, consumed: u64, is_stalled: bool, load: PathLoad) -> u64 {
        let elapsed = now - self.since;
        let period = load.round_trip.max(HOST_TIME);
        let cells = RECEIVE_HEADROOM * consumed.saturating_sub(self.consumed_before);
        let needed = cells.saturating_mul(load.wire_time) / elapsed.max(period);
        if elapsed >= period {
            let periods = if is_stalled { 0 } else { (elapsed / period).min(DECAY_PERIODS) };
            self.on_wire -= (self.on_wire * periods).div_ceil(DECAY_PERIODS);
            self.since = now;
            self.consumed_before = consumed;
        }
        self.on_wire = self.on_wire.max(needed).min(u32::MAX.into());
        self.on_wire
    }
}

impl Windows {
    pub fn new(least: usize, most: usize) -> Self {
        Self { least, most, send: PerLane::from_fn(|_| least), tuning: None }
    }
}

impl Lanes {
    /// Whether some window is being tuned, and so must be looked at again even if nothing happens.
    #[inline]
    pub fn is_tuning(&self) -> bool {
        self.windows.tuning.is_some()
    }

    /// Fits the windows to the path.
    #[inline(never)]
    pub fn tune(&mut self, now: Nanos, load: PathLoad, budget: &mut Budget) {
        let Windows { least, most, send: send_windows, tuning } = &mut self.windows;
        let tuning = tuning.get_or_insert_with(|| {
            let consumed = |lane| self.receive[lane].consumed();
            Box::new(PerLane::from_fn(|lane| Tuning {
                meter: Meter { since: now, consumed_before: consumed(lane), on_wire: 0 },
                ..Tuning::default()
            }))
        });
        let mut resize = |loan, wanted: usize, held: usize| {
            let [wanted, held] = [wanted.min(*most), held].map(|all| all.saturating_sub(*least));
            *least + budget.lend(loan, wanted, held)
        };
        let PerLane { requests, replies } = &mut **tuning;
        for (lane, tuning) in [(Lane::Requests, requests), (Lane::Replies, replies)] {
            let receive = &mut self.receive[lane];
            let send = &self.send[lane];
            let on_wire = tuning.meter.update(now, receive.consumed(), receive.has_gaps(), load);
            let window = resize(&mut tuning.receive, on_wire as usize, receive.committed());
            let spared = on_wire.saturating_mul(load.wire_time.saturating_sub(load.unread_time));
            receive.set_window(window, spared.checked_div(load.wire_time).unwrap_or(0));
            let usable = (SEND_HEADROOM * load.congestion_window).min(send.credit());
            // An empty lane keeps its window until it is trimmed, as more may be about to come.
            let is_in_use = send.backlog() > 0 || tuning.send.is_open();
            let wanted = if is_in_use { usable } else { 0 };
            send_windows[lane] = resize(&mut tuning.send, wanted, send.backlog());
        }
    }

    /// Gives back the loans that are not in use.
    pub(super) fn trim_windows(&mut self, budget: &mut Budget) {
        let Some(tuning) = &mut self.windows.tuning else { return };
        for lane in Lane::BOTH.into_iter().filter(|&lane| self.send[lane].backlog() == 0) {
            self.windows.send[lane] =
                self.windows.least + budget.lend(&mut tuning[lane].send, 0, 0);
        }
        if tuning.all(|it| it.meter.on_wire == 0 && !it.send.is_open() && !it.receive.is_open()) {
            self.windows.tuning = None;
        }
    }

    /// Gives back all loans, when the channel is about to be dropped.
    pub fn repay(&mut self, budget: &mut Budget) {
        let Some(mut tuning) = self.windows.tuning.take() else { return };
        tuning.for_each(|tuning| {
            budget.lend(&mut tuning.receive, 0, 0);
            budget.lend(&mut tuning.send, 0, 0);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::MILLISECOND;

    #[test]
    fn the_room_rises_at_once_with_the_rate_and_falls_slowly_unless_a_gap_stalls_the_lane() {
        let load = PathLoad {
            round_trip: MILLISECOND,
            wire_time: MILLISECOND / 2,
            unread_time: 0,
            congestion_window: 0,
        };
        let mut meter = Meter::default();
        let steps =
            [(1, 400, false), (2, 400, false), (4, 400, true), (6, 400, false), (99, 400, false)];
        let room = steps.map(|(half_periods, consumed, is_stalled)| {
            meter.update(half_periods * MILLISECOND / 2, consumed, is_stalled, load)
        });
        assert_eq!(room, [800, 800, 800, 700, 0]);
    }
}
