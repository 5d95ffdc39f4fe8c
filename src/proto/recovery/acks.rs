//! The receiver's half of loss recovery: when to acknowledge, and what else to report.

use crate::proto::lanes::Lanes;
use crate::time::{MICROSECOND, NEVER, Nanos};
use crate::wire::{Lane, MAX_SACK_RANGES, Status};

/// The longest that a polling receiver holds an acknowledgement back, for data to carry it.
pub(in crate::proto) const ACK_DELAY: Nanos = 100 * MICROSECOND;

/// From this many unacknowledged cells the sender may be held up by its congestion window.
const PROMPT_ACK_CELLS: usize = 4;
/// Just long enough for the program to send something that carries the acknowledgement.
const PROMPT_ACK_DELAY: Nanos = 5 * MICROSECOND;

pub(in crate::proto) struct AckState {
    /// When an acknowledgement must go out even if nothing else does.
    due_at: Nanos,
    unacknowledged_cells: usize,
    /// The number of a probe that has not been answered.
    echo: Option<u16>,
    saw_duplicate: bool,
}

impl AckState {
    pub fn new() -> Self {
        Self { due_at: NEVER, unacknowledged_cells: 0, echo: None, saw_duplicate: false }
    }

    #[inline]
    pub fn due_at(&self) -> Nanos {
        self.due_at
    }

    /// Schedules the acknowledgement of a datagram of `cells`, at once if it `is_urgent`.
    #[inline]
    pub fn on_cells(&mut self, now: Nanos, cells: usize, is_urgent: bool) {
        self.unacknowledged_cells += cells;
        let delay = if is_urgent {
            0
        } else if self.unacknowledged_cells >= PROMPT_ACK_CELLS {
            PROMPT_ACK_DELAY
        } else {
            ACK_DELAY
        };
        self.due_at = self.due_at.min(now + delay);
    }

    /// Schedules an acknowledgement for the sake of the credit in it.
    #[inline]
    pub fn on_credit_needed(&mut self, now: Nanos) {
        self.due_at = self.due_at.min(now + PROMPT_ACK_DELAY);
    }

    /// Makes an acknowledgement that is being held back due now.
    pub fn hasten(&mut self, now: Nanos) {
        if self.due_at != NEVER {
            self.due_at = now;
        }
    }

    pub fn on_duplicate(&mut self) {
        self.saw_duplicate = true;
    }

    pub fn on_probe(&mut self, number: u16) {
        self.echo = Some(number);
    }

    #[inline]
    pub fn owes_echo(&self) -> bool {
        self.echo.is_some()
    }

    /// Whether there is news of loss or duplication, which only a status cell has room for.
    #[inline]
    pub fn has_report(&self, lanes: &Lanes) -> bool {
        lanes.has_gaps() || self.saw_duplicate
    }

    /// Notes that a datagram is about to acknowledge all that has arrived.
    #[inline]
    pub fn on_acknowledged(&mut self) {
        (self.due_at, self.unacknowledged_cells) = (NEVER, 0);
    }

    /// The receiver's part of a status that is about to go out.
    pub fn take_report(&mut self, lanes: &Lanes) -> Status {
        let [requests, replies] = Lane::BOTH.map(|lane| lanes.receive[lane].sack_ranges(lane));
        let for_requests = MAX_SACK_RANGES - replies.len().min(MAX_SACK_RANGES / 2);
        let mut ranges = requests.take(for_requests).chain(replies);
        Status {
            echo: self.echo.take(),
            saw_duplicate: std::mem::take(&mut self.saw_duplicate),
            ranges: std::array::from_fn(|_| ranges.next().unwrap_or_default()),
            ..Status::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::FORMAT_1;
    use crate::wire::cell::{Cell, Kind, VirtualCircuit};

    #[test]
    fn the_more_has_arrived_the_sooner_it_is_acknowledged() {
        let mut acks = AckState::new();
        acks.hasten(0);
        assert_eq!(acks.due_at(), NEVER);
        let due = [(1, 2, false), (2, 1, false), (3, 1, false), (4, 1, true)].map(
            |(now, cells, urgent)| {
                acks.on_cells(now, cells, urgent);
                acks.due_at()
            },
        );
        assert_eq!(due, [1 + ACK_DELAY, 1 + ACK_DELAY, 3 + PROMPT_ACK_DELAY, 4]);
        acks.on_acknowledged();
        acks.on_cells(9, 1, false);
        assert_eq!(acks.due_at(), 9 + ACK_DELAY);
    }

    #[test]
    fn each_lane_gets_half_of_the_ranges_and_what_the_other_leaves() {
        for (gaps, reported) in [([9, 9], [3, 3]), ([9, 1], [5, 1]), ([1, 9], [1, 5])] {
            let mut lanes = Lanes::new(100);
            lanes.open(FORMAT_1);
            for (kind, gaps) in [Kind::Request, Kind::Reply].into_iter().zip(gaps) {
                for number in 1..=gaps {
                    let cell = Cell::new(VirtualCircuit::new(0, 32), kind, 2 * number, 7, &[]);
                    lanes.accept(&[cell.unwrap()]);
                }
            }
            let status = AckState::new().take_report(&lanes);
            assert_eq!(Lane::BOTH.map(|lane| status.ranges_of(lane).count()), reported);
        }
    }
}
