//! The cells of one lane that have been sent, and are not known to have arrived.

use std::collections::{BTreeMap, VecDeque};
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

/// Ranges that follow each other, and have been sent once. Without loss or reordering there are no
/// others, and they only leave at the front.
#[derive(Default)]
struct RangeQueue {
    ranges: VecDeque<SentRange>,
    /// The sum of their lengths.
    cells: usize,
}

impl RangeQueue {
    /// Takes the cells before `end` out, and shows `each` the parts of ranges that they were.
    #[inline(always)]
    fn take_before(&mut self, end: u64, mut each: impl FnMut(SentRange)) {
        while let Some(range) = self.ranges.front_mut().filter(|range| range.cells.start < end) {
            let taken = range.part(range.cells.start..range.cells.end.min(end));
            range.cells.start = taken.cells.end;
            if range.cells.is_empty() {
                self.ranges.pop_front();
            }
            self.cells -= taken.length();
            each(taken);
        }
    }
}

/// Ranges with gaps between them, by the number after their last cell. A peer chooses where they
/// are cut, so no place may cost more than another.
#[derive(Default)]
struct RangeMap {
    ranges: BTreeMap<u64, SentRange>,
    cells: usize,
}

impl RangeMap {
    fn insert(&mut self, range: SentRange) {
        if !range.cells.is_empty() {
            self.cells += range.length();
            self.ranges.insert(range.cells.end, range);
        }
    }

    /// The first range that has a cell from `start` on.
    fn first_from(&self, start: u64) -> Option<SentRange> {
        self.ranges.range(start + 1..).next().map(|(_, range)| range.clone())
    }

    /// Takes `cells` out, and shows `each` the parts of ranges that they were.
    fn remove(&mut self, cells: &Range<u64>, mut each: impl FnMut(SentRange)) {
        while let Some(range) = self.first_from(cells.start).filter(|it| it.cells.start < cells.end)
        {
            let Range { start, end } = range.cells;
            self.ranges.remove(&end);
            self.cells -= range.length();
            self.insert(range.part(start..cells.start));
            self.insert(range.part(cells.end..end));
            each(range.part(start.max(cells.start)..end.min(cells.end)));
        }
    }

    /// Moves the ranges below `end` for which `is_lost` says so to `lost`. Those that have been
    /// sent no more than twice went in the order of their numbers, so the first of them that is not
    /// lost ends the search.
    fn move_lost(
        &mut self,
        end: u64,
        lost: &mut Self,
        is_lost: &mut impl FnMut(&SentRange) -> bool,
    ) {
        let mut from = 0;
        let mut passed = 0;
        while let Some(range) = self.first_from(from).filter(|range| range.cells.start < end) {
            from = range.cells.end;
            if is_lost(&range) {
                self.remove(&range.cells, |range| lost.insert(range));
            } else if range.resends <= 1 || passed == MAX_PASSED {
                return;
            } else {
                passed += 1;
            }
        }
    }
}

/// A search for losses passes over at most this many ranges that are not. Any beyond them are found
/// when those have arrived or been lost.
const MAX_PASSED: usize = 1024;

/// A cell is in at most one of the lists.
#[derive(Default)]
pub(super) struct SentRanges {
    /// In flight, and after every cell that is known to have arrived.
    newest: RangeQueue,
    /// Only there after a gap.
    repair: Option<Box<Repair>>,
}

#[derive(Default)]
struct Repair {
    /// In flight for the first time, though later cells have arrived.
    overtaken: RangeMap,
    /// Waiting to be sent again.
    lost: RangeMap,
    /// In flight again.
    resent: RangeMap,
}

impl SentRanges {
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.newest.cells
            + self.repair.as_ref().map_or(0, |it| it.overtaken.cells + it.resent.cells)
    }

    #[inline]
    pub fn lost_cells(&self) -> usize {
        self.repair.as_ref().map_or(0, |repair| repair.lost.cells)
    }

    /// Records cells as in flight.
    #[inline(always)]
    pub fn push(&mut self, range: SentRange) {
        if range.resends > 0 {
            return self.repair.get_or_insert_default().resent.insert(range);
        }
        self.newest.cells += range.length();
        self.newest.ranges.push_back(range);
    }

    /// Takes up to `most` of the lowest lost cells, if they are consecutive and within `reach`. The
    /// caller must send and [push](Self::push) them.
    #[inline]
    pub fn take_lost(&mut self, most: usize, reach: Range<u64>) -> Option<SentRange> {
        let lost = &mut self.repair.as_mut()?.lost;
        let first = lost.first_from(0).filter(|it| most > 0 && reach.contains(&it.cells.start))?;
        let Range { start, end } = first.cells;
        let taken = first.part(start..end.min(start + most as u64).min(reach.end));
        lost.remove(&taken.cells, |_| {});
        Some(taken)
    }

    /// Forgets `cells`, which have arrived. `each` is shown their ranges, and whether those had
    /// been taken for lost.
    #[inline(always)]
    pub fn acknowledge(&mut self, cells: &Range<u64>, mut each: impl FnMut(&SentRange, bool)) {
        if cells.is_empty() {
            return;
        }
        if self.repair.is_some()
            || self.newest.ranges.front().is_some_and(|it| it.cells.start < cells.start)
        {
            self.acknowledge_in_repair(cells, &mut each);
        }
        self.newest.take_before(cells.end, |range| each(&range, false));
    }

    #[inline(never)]
    fn acknowledge_in_repair(
        &mut self,
        cells: &Range<u64>,
        each: &mut impl FnMut(&SentRange, bool),
    ) {
        let Repair { overtaken, lost, resent } = &mut **self.repair.get_or_insert_default();
        self.newest.take_before(cells.start, |range| overtaken.insert(range));
        for (list, is_lost) in [(overtaken, false), (resent, false), (lost, true)] {
            list.remove(cells, |range| each(&range, is_lost));
        }
    }

    /// Queues for retransmission the ranges in flight for which `is_lost` says so. It must say so
    /// of a range if it does of one that was sent later. Only first copies below the first of
    /// `ends`, and later ones below the second, are looked at.
    pub fn declare_lost(&mut self, ends: [u64; 2], mut is_lost: impl FnMut(&SentRange) -> bool) {
        if let Some(Repair { overtaken, lost, resent }) = self.repair.as_deref_mut() {
            resent.move_lost(ends[1], lost, &mut is_lost);
            overtaken.move_lost(ends[0], lost, &mut is_lost);
        }
        while let Some(range) =
            self.newest.ranges.front().filter(|it| it.cells.start < ends[0] && is_lost(it))
        {
            let lost = &mut self.repair.get_or_insert_default().lost;
            self.newest.take_before(range.cells.end, |range| lost.insert(range));
        }
    }

    /// Queues for retransmission all that was in the last burst, which was sent `at` this time.
    pub fn take_back(&mut self, at: Nanos) {
        let Repair { lost, resent, .. } = &mut **self.repair.get_or_insert_default();
        for range in Vec::from_iter(resent.ranges.values().filter(|it| it.burst.at == at).cloned())
        {
            resent.remove(&range.cells, |range| lost.insert(range));
        }
        if self.newest.ranges.back().is_some_and(|range| range.burst.at == at)
            && let Some(range) = self.newest.ranges.pop_back()
        {
            self.newest.cells -= range.length();
            lost.insert(range);
        }
    }

    pub fn trim(&mut self) {
        self.repair.take_if(|it| it.overtaken.cells + it.lost.cells + it.resent.cells == 0);
        if self.newest.cells == 0 {
            self.newest.ranges.shrink_to(4);
        }
    }

    /// `unacknowledged` is from the lane's `received` to its `next`.
    pub fn assert_invariants(&self, unacknowledged: Range<u64>) {
        let Range { start, end } = unacknowledged;
        debug_assert!((self.in_flight() + self.lost_cells()) as u64 <= end - start);
        let check = |ranges: &mut dyn ExactSizeIterator<Item = &SentRange>, cells: usize| {
            // Walking through a long list at each step would make a large transfer quadratic.
            if ranges.len() < 100 {
                let (sum, last) = ranges.fold((0, start), |(sum, last), range| {
                    debug_assert!(last <= range.cells.start && !range.cells.is_empty());
                    (sum + range.length(), range.cells.end)
                });
                debug_assert!(sum == cells && last <= end);
            }
        };
        check(&mut self.newest.ranges.iter(), self.newest.cells);
        for list in self.repair.iter().flat_map(|it| [&it.overtaken, &it.lost, &it.resent]) {
            check(&mut list.ranges.values(), list.cells);
        }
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
