//! The receiver's half of loss recovery: when to acknowledge, and what else to report.

use crate::proto::lanes::{HOST_TIME, Lanes};
use crate::time::{MICROSECOND, MILLISECOND, NEVER, Nanos};
use crate::wire::{ETHERNET_CELLS, Format, Lane, SackRange, Status};

/// On a short path, the longest that a polling receiver holds an acknowledgement back, for data to
/// carry it.
pub(super) const ACK_DELAY: Nanos = 100 * MICROSECOND;
/// The longest on any path.
pub(crate) const MAX_ACK_DELAY: Nanos = 2 * MILLISECOND;

/// From this many unacknowledged cells the sender may be held up by its congestion window.
const PROMPT_ACK_CELLS: usize = 4;
/// Just long enough for the program to send something that carries the acknowledgement.
const PROMPT_ACK_DELAY: Nanos = 5 * MICROSECOND;
/// This many are acknowledged promptly on any path, or the sender would answer with a long burst.
const MAX_HELD_CELLS: usize = 16 * ETHERNET_CELLS;

/// How long any acknowledgement can wait on a path with this round trip. Fewer of them leave more
/// of the wire and the CPU for data, and this is too little to slow the sender.
#[inline]
pub(super) fn hold_time(round_trip: Nanos) -> Nanos {
    (round_trip.saturating_sub(HOST_TIME) / 32).min(MAX_ACK_DELAY)
}

pub(in crate::proto) struct AckState {
    /// When an acknowledgement must go out even if nothing else does.
    due_at: Nanos,
    unacknowledged_cells: usize,
    /// The number of a probe that has not been answered.
    echo: Option<u16>,
    /// Whether one has been answered since the last cells came.
    has_echoed: bool,
    saw_duplicate: bool,
    duplicates: u16,
}

impl AckState {
    pub fn new() -> Self {
        Self {
            due_at: NEVER,
            unacknowledged_cells: 0,
            echo: None,
            has_echoed: false,
            saw_duplicate: false,
            duplicates: 0,
        }
    }

    #[inline]
    pub fn due_at(&self) -> Nanos {
        self.due_at
    }

    /// Schedules the acknowledgement of a datagram of `cells`. It can wait for the [`hold_time`],
    /// and no longer if it `is_urgent`.
    #[inline]
    pub fn on_cells(&mut self, now: Nanos, cells: usize, is_urgent: bool, hold_time: Nanos) {
        self.unacknowledged_cells += cells;
        self.has_echoed = false;
        let delay = if is_urgent {
            0
        } else if self.unacknowledged_cells >= PROMPT_ACK_CELLS {
            PROMPT_ACK_DELAY
        } else {
            ACK_DELAY
        };
        let held = if self.unacknowledged_cells < MAX_HELD_CELLS { hold_time } else { 0 };
        self.due_at = self.due_at.min(now + delay.max(held));
    }

    /// Schedules an acknowledgement for the sake of the credit in it.
    #[inline]
    pub fn on_credit_changed(&mut self, now: Nanos) {
        self.due_at = self.due_at.min(now + PROMPT_ACK_DELAY);
    }

    /// Makes an acknowledgement due now if it would be by `horizon`.
    pub fn hasten(&mut self, now: Nanos, horizon: Nanos) {
        if self.due_at <= horizon {
            self.due_at = now;
        }
    }

    pub fn on_duplicates(&mut self, cells: usize) {
        self.saw_duplicate = true;
        self.duplicates = self.duplicates.wrapping_add(cells as u16);
    }

    pub fn on_probe(&mut self, number: u16) {
        self.echo = Some(number);
    }

    #[inline]
    pub fn owes_echo(&self) -> bool {
        self.echo.is_some()
    }

    /// Whether there is news of loss or duplication, which only a status has room for.
    #[inline]
    pub fn has_report(&self, lanes: &Lanes) -> bool {
        lanes.has_gaps() || self.saw_duplicate
    }

    /// Notes that a datagram is about to acknowledge all that has arrived.
    #[inline]
    pub fn on_acknowledged(&mut self) {
        self.due_at = NEVER;
        self.unacknowledged_cells = 0;
    }

    /// The receiver's part of a status that is about to go out in a datagram of `cells`.
    pub fn take_report(&mut self, lanes: &Lanes, format: &Format, cells: usize) -> Status {
        let [requests, replies] = Lane::BOTH.map(|lane| lanes.receive[lane].sack_ranges(lane));
        // A peer that asks again may have lost the last answer to a path that drops long datagrams.
        let room = Status::max_ranges(format, if self.has_echoed { 1 } else { cells });
        self.has_echoed |= self.echo.is_some();
        let for_requests = requests.len().min(room - replies.len().min(room / 2));
        let mut ranges = Vec::new();
        choose(&mut ranges, requests, for_requests, format);
        choose(&mut ranges, replies, room - for_requests, format);
        Status {
            echo: self.echo.take(),
            saw_duplicate: std::mem::take(&mut self.saw_duplicate),
            duplicates: self.duplicates,
            ranges,
            ..Status::default()
        }
    }
}

/// Adds up to `room` of one lane's ranges to `chosen`. The lowest show which repairs have arrived,
/// and the highest which new cells have. Those between were reported when they were the highest.
fn choose(
    chosen: &mut Vec<SackRange>,
    mut all: impl ExactSizeIterator<Item = SackRange> + DoubleEndedIterator,
    room: usize,
    format: &Format,
) {
    if all.len() <= room || format.is_bare() {
        return chosen.extend(all.take(room));
    }
    let lowest = room.div_ceil(4);
    chosen.extend(all.by_ref().take(lowest));
    let place = chosen.len();
    chosen.extend(all.rev().take(room - lowest));
    chosen[place..].reverse();
    chosen[place].follows_omission = true;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::recovery::tests::open_lanes;
    use crate::wire::cell::{Cell, Kind, VirtualCircuit};
    use crate::wire::{BARE, FRAMED, PerLane};

    #[test]
    fn the_more_has_arrived_the_sooner_it_is_acknowledged() {
        let mut acks = AckState::new();
        acks.hasten(0, MAX_ACK_DELAY);
        assert_eq!(acks.due_at(), NEVER);
        let due = [(1, 2, false), (2, 1, false), (3, 1, false), (4, 1, true)].map(
            |(now, cells, urgent)| {
                acks.on_cells(now, cells, urgent, 0);
                acks.due_at()
            },
        );
        assert_eq!(due, [1 + ACK_DELAY, 1 + ACK_DELAY, 3 + PROMPT_ACK_DELAY, 4]);
        acks.on_acknowledged();
        let due = [1, 414, 1].map(|cells| {
            acks.on_cells(9, cells, true, hold_time(500 * MILLISECOND));
            acks.due_at()
        });
        assert_eq!(due, [9 + MAX_ACK_DELAY, 9 + MAX_ACK_DELAY, 9]);
    }

    /// The report on lanes that have had only this many even-numbered cells, from 2 on.
    fn report(format: &'static Format, gaps: [u16; 2]) -> Status {
        let mut lanes = open_lanes(format);
        for (kind, gaps) in [Kind::Request, Kind::Reply].into_iter().zip(gaps) {
            for number in 1..=gaps {
                let cell = Cell::new(VirtualCircuit::new(0, 32), kind, 2 * number, 7, &[]);
                lanes.accept(&[cell.unwrap()], PerLane::default());
            }
        }
        AckState::new().take_report(&lanes, format, 1)
    }

    #[test]
    fn each_lane_gets_half_of_the_ranges_and_what_the_other_leaves() {
        for (gaps, reported) in [([9, 9], [3, 3]), ([9, 1], [5, 1]), ([1, 9], [1, 5])] {
            let status = report(BARE, gaps);
            assert_eq!(Lane::BOTH.map(|lane| status.ranges_of(lane).count()), reported);
        }
    }

    #[test]
    fn a_framed_status_leaves_out_the_middle_and_says_where() {
        let status = report(FRAMED, [9, 9]);
        let offsets = Vec::from_iter(status.ranges.iter().map(|range| range.offset));
        assert_eq!(offsets, [2, 16, 18, 2, 18]);
        assert_eq!(Lane::BOTH.map(|lane| status.horizon(FRAMED, lane, 0)), [3, 3]);
        assert_eq!(report(FRAMED, [4, 1]).horizon(FRAMED, Lane::Requests, 0), u64::MAX);
    }
}
