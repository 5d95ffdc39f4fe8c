//! The cells of one lane that have been sent, and are not known to have arrived.

use std::collections::VecDeque;
use std::ops::Range;

use super::length;
use crate::time::Nanos;

/// The circumstances in which a burst was sent.
#[derive(Clone, Copy, Debug)]
pub(in crate::proto) struct SentBurst {
    pub(super) at: Nanos,
    /// How many probes had been sent.
    pub(super) probes: u64,
    /// How many cells the whole burst carried.
    pub(super) cells: usize,
}

/// Consecutive cells that went out together, and are in flight.
#[derive(Clone, Debug)]
pub(super) struct SentRange {
    pub cells: Range<u64>,
    pub burst: SentBurst,
    pub is_resend: bool,
}

impl SentRange {
    #[inline]
    fn part(&self, cells: Range<u64>) -> Self {
        Self { cells, ..*self }
    }
}

/// A cell is in at most one range, which is either in flight or lost.
#[derive(Default)]
pub(super) struct SentRanges {
    /// In the order sent.
    in_flight: VecDeque<SentRange>,
    /// The sum of their lengths.
    cells_in_flight: usize,
    /// Cells that wait to be sent again.
    lost: VecDeque<Range<u64>>,
    /// Below this cell, resends may have put the ranges out of numerical order.
    unordered_below: u64,
    /// The number after the highest cell sent.
    end: u64,
}

impl SentRanges {
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.cells_in_flight
    }

    #[inline]
    pub fn has_lost(&self) -> bool {
        !self.lost.is_empty()
    }

    #[inline]
    pub fn lost_cells(&self) -> usize {
        self.lost.iter().map(length).sum()
    }

    #[inline]
    pub fn oldest_sent_at(&self) -> Option<Nanos> {
        self.in_flight.front().map(|range| range.burst.at)
    }

    #[inline(always)]
    pub fn push(&mut self, range: SentRange) {
        if range.is_resend {
            self.unordered_below = self.end;
        } else {
            debug_assert_eq!(range.cells.start, self.end);
            self.end = range.cells.end;
        }
        self.cells_in_flight += length(&range.cells);
        self.in_flight.push_back(range);
    }

    /// Takes up to `most` consecutive lost cells, which the caller must send and
    /// [push](Self::push).
    #[inline]
    pub fn take_lost(&mut self, most: usize) -> Option<Range<u64>> {
        let lost = self.lost.front_mut().filter(|_| most > 0)?;
        let taken = lost.start..lost.end.min(lost.start + most as u64);
        lost.start = taken.end;
        if lost.is_empty() {
            self.lost.pop_front();
        }
        Some(taken)
    }

    /// As [`Self::acknowledge_range`], for `cells` before which all have been acknowledged. Without
    /// loss they are at the front of the list, so the rest of it need not be looked at.
    #[inline]
    pub fn acknowledge_prefix(
        &mut self,
        cells: Range<u64>,
        mut on_arrived: impl FnMut(&SentRange),
    ) -> bool {
        if cells.start < self.unordered_below || self.has_lost() {
            return self.acknowledge_range(&cells, on_arrived);
        }
        while let Some(range) = self.in_flight.front_mut()
            && range.cells.start < cells.end
        {
            let arrived = range.part(range.cells.start..range.cells.end.min(cells.end));
            range.cells.start = arrived.cells.end;
            if range.cells.is_empty() {
                self.in_flight.pop_front();
            }
            self.cells_in_flight -= length(&arrived.cells);
            on_arrived(&arrived);
        }
        false
    }

    /// Forgets `cells`, which have arrived, and shows `on_arrived` those that were in flight.
    /// Returns whether some had been taken for lost.
    #[cold]
    pub fn acknowledge_range(
        &mut self,
        cells: &Range<u64>,
        mut on_arrived: impl FnMut(&SentRange),
    ) -> bool {
        // Each list is rotated once all the way, which keeps its order and lets an entry split in
        // two.
        for _ in 0..self.in_flight.len() {
            let Some(range) = self.in_flight.pop_front() else { break };
            let [before, inside, after] = split(&range.cells, cells).map(|part| range.part(part));
            if !inside.cells.is_empty() {
                self.cells_in_flight -= length(&inside.cells);
                on_arrived(&inside);
            }
            self.in_flight
                .extend([before, after].into_iter().filter(|part| !part.cells.is_empty()));
        }
        let mut was_not_lost = false;
        for _ in 0..self.lost.len() {
            let Some(lost) = self.lost.pop_front() else { break };
            let [before, inside, after] = split(&lost, cells);
            was_not_lost |= !inside.is_empty();
            self.lost.extend([before, after].into_iter().filter(|part| !part.is_empty()));
        }
        was_not_lost
    }

    /// Queues for retransmission each range in flight for which `is_lost` says so.
    pub fn declare_lost(&mut self, mut is_lost: impl FnMut(&SentRange) -> bool) {
        self.in_flight.retain(|range| {
            let lost = is_lost(range);
            if lost {
                self.cells_in_flight -= length(&range.cells);
                self.lost.push_back(range.cells.clone());
            }
            !lost
        });
    }

    pub fn trim(&mut self) {
        if self.in_flight.is_empty() {
            self.in_flight.shrink_to(4);
            self.lost.shrink_to_fit();
        }
    }

    /// `unacknowledged` is from the lane's `received` to its `next`.
    pub fn assert_invariants(&self, unacknowledged: Range<u64>) {
        let in_flight = self.in_flight.iter().map(|range| &range.cells);
        debug_assert_eq!(in_flight.clone().map(length).sum::<usize>(), self.cells_in_flight);
        debug_assert_eq!(self.end, unacknowledged.end);
        debug_assert!(self.cells_in_flight + self.lost_cells() <= length(&unacknowledged));
        debug_assert!(in_flight.chain(&self.lost).all(|cells| {
            !cells.is_empty() && unacknowledged.start <= cells.start && cells.end <= self.end
        }));
    }
}

/// The parts of `whole` before, inside and after `cut`.
fn split(whole: &Range<u64>, cut: &Range<u64>) -> [Range<u64>; 3] {
    let [start, end] = [cut.start, cut.end].map(|at| at.clamp(whole.start, whole.end));
    [whole.start..start, start..end, end..whole.end]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone, Copy, Debug, PartialEq)]
    enum Fate {
        InFlight,
        Lost,
        Arrived,
    }

    #[test]
    fn agrees_with_a_table_that_has_an_entry_for_each_cell() {
        let (mut rng, mut sent) = (fastrand::Rng::with_seed(1), SentRanges::default());
        let (mut fates, mut received) = (Vec::new(), 0);
        let burst = SentBurst { at: 0, probes: 0, cells: 1 };
        let places = |cells: &Range<u64>| cells.start as usize..cells.end as usize;
        for _ in 0..20_000 {
            let end = fates.len() as u64;
            match rng.u8(..12) {
                0..4 => {
                    let resend = sent.take_lost(rng.usize(..9));
                    let cells = resend.clone().unwrap_or(end..end + rng.u64(1..9));
                    fates.resize(fates.len().max(cells.end as usize), Fate::Lost);
                    assert!(fates[places(&cells)].iter().all(|&fate| fate == Fate::Lost));
                    fates[places(&cells)].fill(Fate::InFlight);
                    sent.push(SentRange { cells, burst, is_resend: resend.is_some() });
                }
                4 => sent.declare_lost(|range| {
                    let is_lost = rng.u8(..4) == 0;
                    fates[places(&range.cells)].fill(if is_lost {
                        Fate::Lost
                    } else {
                        Fate::InFlight
                    });
                    is_lost
                }),
                kind => {
                    let start = if kind < 8 { received } else { rng.u64(received..=end) };
                    let (cells, mut seen) = (start..end.min(start + rng.u64(..9)), 0);
                    let count = |range: &SentRange| seen += length(&range.cells);
                    let was_not_lost = if kind < 8 {
                        received = cells.end;
                        sent.acknowledge_prefix(cells.clone(), count)
                    } else {
                        sent.acknowledge_range(&cells, count)
                    };
                    let covered = &mut fates[places(&cells)];
                    assert_eq!(was_not_lost, covered.contains(&Fate::Lost));
                    assert_eq!(
                        seen,
                        covered.iter().filter(|&&fate| fate == Fate::InFlight).count()
                    );
                    covered.fill(Fate::Arrived);
                }
            }
            let count = |fate| fates[received as usize..].iter().filter(|&&is| is == fate).count();
            assert_eq!(
                (sent.in_flight(), sent.lost_cells()),
                (count(Fate::InFlight), count(Fate::Lost))
            );
            sent.assert_invariants(received..fates.len() as u64);
        }
    }
}
