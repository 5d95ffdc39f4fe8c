//! The sending end of a lane: its queue is also its retransmit buffer.

use std::collections::VecDeque;
use std::ops::Range;

use super::INITIAL_CREDIT;
use super::queue::Queue;
use crate::cell::Cell;
use crate::link::Burst;
use crate::time::Nanos;

/// Cells that went out together and are neither acknowledged nor taken for lost.
#[derive(Clone, Debug)]
pub(crate) struct Flight {
    pub cells: Range<u64>,
    pub departure: Departure,
    pub is_repeat: bool,
}

/// The circumstances in which a burst was sent.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Departure {
    pub at: Nanos,
    /// How many probes had been sent.
    pub probes: u64,
    /// How many cells the whole burst carried.
    pub burst_cells: usize,
}

impl Flight {
    #[inline]
    pub fn length(&self) -> usize {
        (self.cells.end - self.cells.start) as usize
    }

    #[inline]
    fn part(&self, cells: Range<u64>) -> Self {
        Self { cells, ..*self }
    }
}

pub(crate) struct SendLane {
    queue: Queue,
    /// The number of the cell at the front of the queue.
    pub front: u64,
    /// How many cells the peer has received without a gap.
    pub received: u64,
    /// The first cell that has never been sent.
    pub next: u64,
    /// Where the peer's credit ends.
    pub granted: u64,
    /// Where the lane ends, once it is closing.
    pub end: u64,
    pub in_flight: usize,
    /// In the order sent.
    flights: VecDeque<Flight>,
    /// Below this cell, repeats may have put the flights out of numerical order.
    repeats_below: u64,
    lost: VecDeque<Range<u64>>,
}

impl SendLane {
    pub fn new() -> Self {
        Self {
            queue: Queue::default(),
            front: 0,
            received: 0,
            next: 0,
            granted: INITIAL_CREDIT,
            end: u64::MAX,
            in_flight: 0,
            flights: VecDeque::new(),
            repeats_below: 0,
            lost: VecDeque::new(),
        }
    }

    /// Queues `cells`, and leaves that vector empty.
    #[inline]
    pub fn append(&mut self, cells: &mut Vec<Cell>) {
        if !cells.is_empty() {
            self.queue.append(cells);
        }
    }

    /// How many cells are queued, sent or not.
    #[inline]
    pub fn backlog(&self) -> usize {
        self.queue.len()
    }

    /// The number that the next cell queued will get.
    #[inline]
    pub fn back(&self) -> u64 {
        self.front + self.queue.len() as u64
    }

    #[inline]
    pub fn queued(&self) -> impl Iterator<Item = &Cell> {
        self.queue.pieces(0..self.queue.len()).flatten()
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.next < self.back().min(self.end)
    }

    /// Whether the lane is closing, and all of it has been released.
    pub fn is_finished(&self) -> bool {
        self.front >= self.end
    }

    /// Whether cells would go out if congestion allowed.
    #[inline]
    pub fn can_send(&self) -> bool {
        !self.lost.is_empty() || self.has_unsent() && self.next < self.granted
    }

    /// Drops the cells before `end`, which the peer has received.
    #[inline]
    pub fn release(&mut self, end: u64) {
        self.queue.drop_front((end - self.front) as usize);
        self.front = end;
    }

    /// Puts up to `budget` cells into `burst`, lost ones first. Returns how many were repeats.
    #[inline]
    pub fn fill(&mut self, burst: &mut Burst, mut budget: usize, departure: Departure) -> usize {
        let mut repeats = 0;
        while budget > 0
            && let Some(mut cells) = self.lost.pop_front()
        {
            let stop = cells.end.min(cells.start + budget as u64);
            if stop < cells.end {
                self.lost.push_front(stop..cells.end);
                cells.end = stop;
            }
            let flight = Flight { cells, departure, is_repeat: true };
            budget -= flight.length();
            repeats += flight.length();
            self.repeats_below = self.next;
            self.launch(burst, flight);
        }
        let stop = self.back().min(self.end).min(self.granted).min(self.next + budget as u64);
        if self.next < stop {
            self.launch(burst, Flight { cells: self.next..stop, departure, is_repeat: false });
            self.next = stop;
        }
        repeats
    }

    /// Queues a cell that has been sent ahead, when the lane was [at rest](Self::is_at_rest).
    #[inline]
    pub fn on_lone_sent(&mut self, cell: &Cell, departure: Departure) {
        self.queue.push(cell);
        self.flights.push_back(Flight {
            cells: self.next..self.next + 1,
            departure,
            is_repeat: false,
        });
        self.in_flight += 1;
        self.next += 1;
    }

    /// Whether there is nothing to send, whatever the windows come to allow.
    #[inline]
    pub fn is_at_rest(&self) -> bool {
        self.next == self.back() && self.lost.is_empty()
    }

    /// How many cells [`Self::fill`] would send with an unlimited budget.
    #[inline]
    pub fn sendable(&self) -> usize {
        let lost: u64 = self.lost.iter().map(|cells| cells.end - cells.start).sum();
        (lost + self.back().min(self.end).min(self.granted).saturating_sub(self.next)) as usize
    }

    #[inline]
    fn launch(&mut self, burst: &mut Burst, flight: Flight) {
        let start = (flight.cells.start - self.front) as usize;
        let mut sequence = flight.cells.start as u16;
        for piece in self.queue.pieces(start..start + flight.length()) {
            burst.push_run(piece, sequence);
            sequence = sequence.wrapping_add(piece.len() as u16);
        }
        self.in_flight += flight.length();
        self.flights.push_back(flight);
    }

    /// Records that all cells before `received` have arrived. `landed` sees those in flight.
    /// Returns whether some had been taken for lost.
    #[inline]
    pub fn acknowledge(&mut self, received: u64, mut landed: impl FnMut(&Flight)) -> bool {
        let cells = std::mem::replace(&mut self.received, received)..received;
        if cells.start < self.repeats_below || !self.lost.is_empty() {
            return self.acknowledge_range(&cells, landed);
        }
        while let Some(flight) = self.flights.front_mut()
            && flight.cells.start < received
        {
            let part = flight.part(flight.cells.start..flight.cells.end.min(received));
            flight.cells.start = part.cells.end;
            if flight.cells.is_empty() {
                self.flights.pop_front();
            }
            self.in_flight -= part.length();
            landed(&part);
        }
        false
    }

    /// As [`Self::acknowledge`], for any range of cells.
    #[cold]
    pub fn acknowledge_range(
        &mut self,
        cells: &Range<u64>,
        mut landed: impl FnMut(&Flight),
    ) -> bool {
        // Each list is turned over once, which keeps its order and lets entries split.
        for _ in 0..self.flights.len() {
            let Some(flight) = self.flights.pop_front() else {
                break;
            };
            let [before, inside, after] = split(&flight.cells, cells).map(|part| flight.part(part));
            if inside.length() > 0 {
                self.in_flight -= inside.length();
                landed(&inside);
            }
            self.flights.extend([before, after].into_iter().filter(|part| part.length() > 0));
        }
        let mut found = false;
        for _ in 0..self.lost.len() {
            let Some(lost) = self.lost.pop_front() else {
                break;
            };
            let [before, inside, after] = split(&lost, cells);
            found |= !inside.is_empty();
            self.lost.extend([before, after].into_iter().filter(|part| !part.is_empty()));
        }
        found
    }

    /// Queues for retransmission each flight for which `is_lost` says so.
    pub fn write_off(&mut self, mut is_lost: impl FnMut(&Flight) -> bool) {
        self.flights.retain(|flight| {
            let lost = is_lost(flight);
            if lost {
                self.in_flight -= flight.length();
                self.lost.push_back(flight.cells.clone());
            }
            !lost
        });
    }

    #[inline]
    pub fn oldest_departure(&self) -> Option<Nanos> {
        self.flights.front().map(|flight| flight.departure.at)
    }

    pub fn trim(&mut self) {
        self.queue.trim();
        if self.queue.len() == 0 {
            self.flights.shrink_to(4);
            self.lost.shrink_to_fit();
        }
    }
}

/// The parts of `whole` before, inside and after `cut`.
fn split(whole: &Range<u64>, cut: &Range<u64>) -> [Range<u64>; 3] {
    let [start, end] = [cut.start, cut.end].map(|at| at.clamp(whole.start, whole.end));
    [whole.start..start, start..end, end..whole.end]
}
