//! The cells of one lane that have been sent, and are not known to have arrived.

use std::collections::VecDeque;
use std::ops::Range;

use crate::time::Nanos;

/// The circumstances in which a burst was sent.
#[derive(Clone, Copy, Debug)]
pub(in crate::proto) struct SentBurst {
    pub(super) at: Nanos,
    /// How many cells the whole burst carried.
    pub(super) cells: u16,
}

/// Consecutive cells that last went out together.
#[derive(Clone, Debug)]
pub(super) struct SentRange {
    pub cells: Range<u64>,
    pub burst: SentBurst,
    /// How often they had been sent before that.
    pub resends: u8,
}

impl SentRange {
    #[inline(always)]
    pub fn length(&self) -> usize {
        (self.cells.end - self.cells.start) as usize
    }

    #[inline]
    fn part(&self, cells: Range<u64>) -> Self {
        Self { cells, ..*self }
    }
}

/// Ranges in the order of their numbers. Acknowledgements and losses are near the front, and new
/// ranges at the back, so none of those costs more in a longer list.
#[derive(Default)]
struct RangeList {
    ranges: VecDeque<SentRange>,
    /// The sum of their lengths.
    cells: usize,
}

impl RangeList {
    #[inline(always)]
    fn insert(&mut self, range: SentRange) {
        self.cells += range.length();
        if self.ranges.back().is_none_or(|last| last.cells.end <= range.cells.start) {
            return self.ranges.push_back(range);
        }
        self.ranges.insert(self.first_after(range.cells.start), range);
    }

    /// The place of the first range that ends after `cell`.
    #[inline]
    fn first_after(&self, cell: u64) -> usize {
        if self.ranges.front().is_none_or(|first| first.cells.end > cell) {
            return 0;
        }
        self.ranges.partition_point(|range| range.cells.end <= cell)
    }

    /// Takes `cells` out, and shows `each` the parts of ranges that they were.
    #[inline]
    fn remove(&mut self, cells: &Range<u64>, mut each: impl FnMut(&SentRange)) {
        let mut place = self.first_after(cells.start);
        while let Some(range) = self.ranges.get_mut(place).filter(|it| it.cells.start < cells.end) {
            let Range { start, end } = range.cells;
            let inside = range.part(start.max(cells.start)..end.min(cells.end));
            match (start < cells.start, cells.end < end) {
                (false, false) if place == 0 => drop(self.ranges.pop_front()),
                (false, false) => drop(self.ranges.remove(place)),
                (false, true) => range.cells.start = cells.end,
                (true, has_rest) => {
                    (range.cells.end, place) = (cells.start, place + 1);
                    if has_rest {
                        self.ranges.insert(place, inside.part(cells.end..end));
                    }
                }
            }
            self.cells -= inside.length();
            each(&inside);
        }
    }

    /// Moves the ranges below `end` for which `is_lost` says so to `lost`. Ranges with no more than
    /// `fewest_resends` were sent in the order of their numbers, so the first of those that is not
    /// lost ends the search.
    fn move_lost(
        &mut self,
        end: u64,
        fewest_resends: u8,
        lost: &mut Self,
        is_lost: &mut impl FnMut(&SentRange) -> bool,
    ) {
        let mut place = 0;
        while let Some(range) = self.ranges.get(place).filter(|range| range.cells.start < end) {
            if is_lost(range) {
                self.cells -= range.length();
                self.ranges.remove(place).into_iter().for_each(|range| lost.insert(range));
            } else if range.resends <= fewest_resends {
                return;
            } else {
                place += 1;
            }
        }
    }
}

/// A cell is in at most one of the lists.
#[derive(Default)]
pub(super) struct SentRanges {
    /// In flight for the first time.
    first: RangeList,
    /// Only there after a loss.
    repair: Option<Box<Repair>>,
}

#[derive(Default)]
struct Repair {
    /// Waiting to be sent again.
    lost: RangeList,
    /// In flight again.
    resent: RangeList,
}

impl SentRanges {
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.first.cells + self.repair.as_ref().map_or(0, |repair| repair.resent.cells)
    }

    #[inline]
    pub fn lost_cells(&self) -> usize {
        self.repair.as_ref().map_or(0, |repair| repair.lost.cells)
    }

    /// Records cells as in flight.
    #[inline(always)]
    pub fn push(&mut self, range: SentRange) {
        match range.resends {
            0 => self.first.insert(range),
            _ => self.repair.get_or_insert_default().resent.insert(range),
        }
    }

    /// Takes up to `most` of the lowest lost cells, if they are consecutive and within `reach`. The
    /// caller must send and [push](Self::push) them.
    #[inline]
    pub fn take_lost(&mut self, most: usize, reach: Range<u64>) -> Option<SentRange> {
        let lost = &mut self.repair.as_mut()?.lost;
        let first = lost.ranges.front().filter(|it| most > 0 && reach.contains(&it.cells.start))?;
        let Range { start, end } = first.cells;
        let taken = first.part(start..end.min(start + most as u64).min(reach.end));
        lost.remove(&taken.cells, |_| {});
        Some(taken)
    }

    /// Forgets `cells`, which have arrived. `each` is shown their ranges, and whether those had
    /// been taken for lost.
    #[inline]
    pub fn acknowledge(&mut self, cells: &Range<u64>, mut each: impl FnMut(&SentRange, bool)) {
        if cells.is_empty() {
            return;
        }
        self.first.remove(cells, |range| each(range, false));
        if let Some(repair) = &mut self.repair {
            repair.acknowledge(cells, &mut each);
        }
    }

    /// Queues for retransmission the ranges in flight for which `is_lost` says so. It must say so
    /// of a range if it does of one that was sent later. Only first copies below the first of
    /// `ends`, and later ones below the second, are looked at.
    pub fn declare_lost(&mut self, ends: [u64; 2], mut is_lost: impl FnMut(&SentRange) -> bool) {
        if self.in_flight() > 0 {
            let Repair { lost, resent } = &mut **self.repair.get_or_insert_default();
            resent.move_lost(ends[1], 1, lost, &mut is_lost);
            self.first.move_lost(ends[0], 0, lost, &mut is_lost);
        }
    }

    /// Queues for retransmission all that was in the last burst, which was sent `at` this time.
    pub fn take_back(&mut self, at: Nanos) {
        let Repair { lost, resent } = &mut **self.repair.get_or_insert_default();
        for list in [resent, &mut self.first] {
            let unsent = Vec::from_iter(list.ranges.iter().filter(|it| it.burst.at == at).cloned());
            for range in unsent {
                list.remove(&range.cells, |_| {});
                lost.insert(range);
            }
        }
    }

    pub fn trim(&mut self) {
        self.repair.take_if(|repair| repair.lost.cells + repair.resent.cells == 0);
        if self.first.cells == 0 {
            self.first.ranges.shrink_to(4);
        }
    }

    /// `unacknowledged` is from the lane's `received` to its `next`.
    pub fn assert_invariants(&self, unacknowledged: Range<u64>) {
        let Range { start, end } = unacknowledged;
        debug_assert!((self.in_flight() + self.lost_cells()) as u64 <= end - start);
        let repair = self.repair.iter().flat_map(|repair| [&repair.lost, &repair.resent]);
        // Walking through a long list at each step would make a large transfer quadratic.
        for list in repair.chain([&self.first]).filter(|list| list.ranges.len() < 100) {
            debug_assert_eq!(list.ranges.iter().map(SentRange::length).sum::<usize>(), list.cells);
            debug_assert!(list.ranges.iter().all(|range| !range.cells.is_empty()));
            let bounds = list.ranges.iter().flat_map(|range| [range.cells.start, range.cells.end]);
            debug_assert!([start].into_iter().chain(bounds).chain([end]).is_sorted());
        }
    }
}

impl Repair {
    #[inline(never)]
    fn acknowledge(&mut self, cells: &Range<u64>, each: &mut impl FnMut(&SentRange, bool)) {
        self.resent.remove(cells, |range| each(range, false));
        self.lost.remove(cells, |range| each(range, true));
    }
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
        let (mut fates, mut received) = (Vec::<(Fate, Nanos)>::new(), 0);
        let places = |cells: &Range<u64>| cells.start as usize..cells.end as usize;
        for now in 20..20_000 {
            let end = fates.len() as u64;
            match rng.u8(..12) {
                0..4 => {
                    let lost = sent.take_lost(rng.usize(..9), 0..u64::MAX);
                    let resends = lost.as_ref().map_or(0, |lost| lost.resends + 1);
                    let cells = lost.map_or(end..end + rng.u64(1..9), |lost| lost.cells);
                    fates.resize(fates.len().max(cells.end as usize), (Fate::Lost, 0));
                    assert!(fates[places(&cells)].iter().all(|&(fate, _)| fate == Fate::Lost));
                    fates[places(&cells)].fill((Fate::InFlight, now));
                    sent.push(SentRange { cells, burst: SentBurst { at: now, cells: 1 }, resends });
                }
                4 => {
                    let before = now - rng.u64(..20);
                    sent.declare_lost([u64::MAX; 2], |range| range.burst.at < before);
                    for (fate, at) in &mut fates[received as usize..] {
                        *fate = if *fate == Fate::InFlight && *at < before {
                            Fate::Lost
                        } else {
                            *fate
                        };
                    }
                }
                kind => {
                    let start = if kind < 8 { received } else { rng.u64(received..=end) };
                    let (cells, mut seen) = (start..end.min(start + rng.u64(..9)), [0; 2]);
                    received = if kind < 8 { cells.end } else { received };
                    sent.acknowledge(&cells, |range, is_lost| {
                        seen[usize::from(is_lost)] += range.length()
                    });
                    let covered = &mut fates[places(&cells)];
                    let count = |fate| covered.iter().filter(|(is, _)| *is == fate).count();
                    assert_eq!(seen, [Fate::InFlight, Fate::Lost].map(count));
                    covered.fill((Fate::Arrived, 0));
                }
            }
            let count =
                |fate| fates[received as usize..].iter().filter(|(is, _)| *is == fate).count();
            assert_eq!(
                [sent.in_flight(), sent.lost_cells()],
                [Fate::InFlight, Fate::Lost].map(count)
            );
            sent.assert_invariants(received..fates.len() as u64);
        }
    }
}
