//! What a rank knows of each page, and the protections that follow from it. Its cache and its home share this.
//!
//! A page's level may be lower than its state allows. A fault then only raises it. That is how the table keeps
//! within the system's limit on mappings, of which each run of pages with one level is one.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::area::Area;
use super::view::Level;

/// With more changes of level than this, all levels drop to none. Linux allows 65,530 mappings by default.
const MAX_EDGES: usize = 32_000;
/// A fault raises the level of up to so many pages on each side too, which joins runs.
const MAX_NEIGHBOURS: usize = 1024;

/// The state of this rank's copy of another's page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, bytemuck::Zeroable)]
#[repr(u8)]
pub(super) enum Copy {
    Absent = 0,
    /// It takes memory, and must be fetched again.
    Stale,
    Clean,
    /// It has a twin.
    Dirty,
}

struct Region {
    area: Arc<Area>,
    levels: Vec<Level>,
    copies: Vec<Copy>,
    /// For each home page, the ranks that have a copy which is not stale. Bit n stands for all ranks that are n
    /// modulo 64.
    readers: Vec<u64>,
    /// At how many places the level changes.
    edges: usize,
}

/// Pages that keep their level, for a system call.
pub(super) struct Pin {
    pub pages: Range<usize>,
    pub level: Level,
}

#[derive(Default)]
pub(super) struct Table {
    /// By their first pages.
    regions: BTreeMap<usize, Region>,
    edges: usize,
    /// For each rank that has fetched from here, the pages that it has yet to be told are stale.
    stale: HashMap<usize, BTreeSet<usize>>,
    /// One more than the highest of those ranks.
    ranks: usize,
    /// Oldest first.
    pub pins: VecDeque<Pin>,
    /// How often a level has been set.
    pub changes: u64,
}

/// Splits `pages` into runs of neighbours.
pub(super) fn runs(pages: impl IntoIterator<Item = usize>) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for page in pages {
        match runs.last_mut() {
            Some(last) if last.end == page => last.end += 1,
            _ => runs.push(page..page + 1),
        }
    }
    runs
}

impl Region {
    fn level(&self, page: usize) -> Level {
        self.levels[page - self.area.pages.start]
    }

    fn protect(&mut self, pages: Range<usize>, level: Level) -> io::Result<()> {
        self.area.protect(pages.clone(), level)?;
        let [first, end] = [pages.start, pages.end].map(|page| page - self.area.pages.start);
        let around = first.saturating_sub(1)..self.levels.len().min(end + 1);
        let edges = |levels: &[Level]| {
            levels[around.clone()].windows(2).filter(|it| it[0] != it[1]).count()
        };
        self.edges -= edges(&self.levels);
        self.levels[first..end].fill(level);
        self.edges += edges(&self.levels);
        Ok(())
    }
}

impl Table {
    /// Adds a region, unless memory is short.
    pub fn insert(&mut self, area: Arc<Area>) -> Option<()> {
        let levels = bytemuck::try_zeroed_vec(area.pages.len()).ok()?;
        let copies = bytemuck::try_zeroed_vec(area.pages.len()).ok()?;
        let readers = bytemuck::try_zeroed_vec(area.own.len()).ok()?;
        let own = area.own.clone();
        self.regions.insert(area.pages.start, Region { area, levels, copies, readers, edges: 0 });
        if !own.is_empty() {
            // If this fails, so does the first fault, which says why.
            _ = self.protect(own, Level::Write);
        }
        Some(())
    }

    pub fn remove(&mut self, pages: &Range<usize>) {
        self.edges -= self.regions.remove(&pages.start).map_or(0, |region| region.edges);
        self.stale.values_mut().for_each(|stale| stale.retain(|page| !pages.contains(page)));
        self.pins.retain(|pin| !pages.contains(&pin.pages.start));
    }

    pub fn area(&self, page: usize) -> Option<&Arc<Area>> {
        let (_, region) = self.regions.range(..=page).next_back()?;
        region.area.pages.contains(&page).then_some(&region.area)
    }

    fn region(&self, page: usize) -> &Region {
        self.regions.range(..=page).next_back().expect("the page is in a region").1
    }

    fn region_mut(&mut self, page: usize) -> &mut Region {
        self.regions.range_mut(..=page).next_back().expect("the page is in a region").1
    }

    pub fn level(&self, page: usize) -> Level {
        self.region(page).level(page)
    }

    /// The state of each of `pages`, which are of one region. A home page counts as absent.
    pub fn copies(&mut self, pages: Range<usize>) -> &mut [Copy] {
        let region = self.region_mut(pages.start);
        let first = region.area.pages.start;
        &mut region.copies[pages.start - first..pages.end - first]
    }

    pub fn copy(&mut self, page: usize) -> &mut Copy {
        &mut self.copies(page..page + 1)[0]
    }

    /// The highest level at which any pin holds `page`.
    pub fn pinned(&self, page: usize) -> Level {
        let holding = self.pins.iter().filter(|pin| pin.pages.contains(&page));
        holding.map(|pin| pin.level).max().unwrap_or(Level::None)
    }

    /// The highest level at which no access to `page` would go unnoticed that must be noticed.
    pub fn allowed(&self, page: usize) -> Level {
        let Region { area, copies, readers, .. } = self.region(page);
        if area.own.contains(&page) {
            let is_free = readers[page - area.own.start] == 0 || self.pinned(page) == Level::Write;
            return if is_free { Level::Write } else { Level::Read };
        }
        match copies[page - area.pages.start] {
            Copy::Absent | Copy::Stale => Level::None,
            Copy::Clean => Level::Read,
            Copy::Dirty => Level::Write,
        }
    }

    fn protect(&mut self, pages: Range<usize>, level: Level) -> io::Result<()> {
        // The program's own mappings may leave fewer than usual.
        if self.edges > MAX_EDGES || self.set_level(pages.clone(), level).is_err() {
            self.drop_levels()?;
            self.set_level(pages, level)?;
        }
        Ok(())
    }

    fn set_level(&mut self, pages: Range<usize>, level: Level) -> io::Result<()> {
        let region = self.region_mut(pages.start);
        let before = region.edges;
        region.protect(pages, level)?;
        self.edges = region.edges + self.edges - before;
        self.changes += 1;
        Ok(())
    }

    /// Takes all access away, except what the pins hold.
    fn drop_levels(&mut self) -> io::Result<()> {
        let mut kept = Vec::from_iter(self.pins.iter().map(|pin| pin.pages.clone()));
        for pages in kept.clone() {
            for run in runs(pages.filter(|&page| self.level(page) > self.pinned(page))) {
                self.set_level(run, Level::Read)?;
            }
        }
        kept.sort_by_key(|pages| pages.start);
        for all in Vec::from_iter(self.regions.values().map(|region| region.area.pages.clone())) {
            let mut next = all.start;
            let within = kept.iter().filter(|pages| all.contains(&pages.start)).cloned();
            for pages in within.chain(std::iter::once(all.end..all.end)) {
                if next < pages.start {
                    self.set_level(next..pages.start, Level::None)?;
                }
                next = next.max(pages.end);
            }
        }
        Ok(())
    }

    /// Raises `page` to the level that it is allowed, with the neighbours that are due the same.
    pub fn open(&mut self, page: usize) -> io::Result<()> {
        let level = self.allowed(page);
        let region = self.region(page);
        if region.level(page) >= level {
            return Ok(());
        }
        let is_due = |&page: &usize| region.level(page) < level && self.allowed(page) == level;
        let Range { start, end } = region.area.pages;
        let before = (start..page).rev().take(MAX_NEIGHBOURS).take_while(is_due).count();
        let after = (page + 1..end).take(MAX_NEIGHBOURS).take_while(is_due).count();
        self.protect(page - before..page + 1 + after, level)
    }

    /// Lowers each of `pages`, which are in rising order, to the level that it is allowed.
    pub fn restrict(&mut self, pages: impl IntoIterator<Item = usize>) -> io::Result<()> {
        let mut pages = pages.into_iter().peekable();
        while let Some(first) = pages.next() {
            let level = self.allowed(first);
            let region = self.region(first);
            if region.level(first) <= level {
                continue;
            }
            let mut end = first + 1;
            while pages
                .next_if(|&page| {
                    page == end && page < region.area.pages.end && self.allowed(page) == level
                })
                .is_some()
            {
                end += 1;
            }
            self.protect(first..end, level)?;
        }
        Ok(())
    }

    /// Notes that `rank` is about to get copies of these home `pages`, which must then be
    /// [restricted](Self::restrict).
    pub fn lend(&mut self, pages: Range<usize>, rank: usize) {
        self.ranks = self.ranks.max(rank + 1);
        let stale = self.stale.entry(rank).or_default();
        pages.clone().for_each(|page| _ = stale.remove(&page));
        let Region { area, readers, .. } = self.region_mut(pages.start);
        let lent = &mut readers[pages.start - area.own.start..][..pages.len()];
        lent.iter_mut().for_each(|readers| *readers |= 1 << (rank % 64));
    }

    /// Notes that a home page changes, which makes every copy stale but the `writer`'s.
    pub fn note_change(&mut self, page: usize, writer: Option<usize>) {
        let Region { area, readers, .. } = self.region_mut(page);
        let readers = &mut readers[page - area.own.start];
        let mut bits = *readers;
        *readers &= writer.map_or(0, |rank| 1 << (rank % 64));
        while bits != 0 {
            for rank in (bits.trailing_zeros() as usize..self.ranks).step_by(64) {
                if let Some(stale) = self.stale.get_mut(&rank).filter(|_| Some(rank) != writer) {
                    stale.insert(page);
                }
            }
            bits &= bits - 1;
        }
    }

    /// Takes up to `most` of the pages that are stale at `rank`.
    pub fn take_stale(&mut self, rank: usize, most: usize) -> Vec<u64> {
        let Some(stale) = self.stale.get_mut(&rank) else { return Vec::new() };
        std::iter::from_fn(|| stale.pop_first()).take(most).map(|page| page as u64).collect()
    }

    /// Ends the oldest pin, if there is one. A home page may have changed unnoticed under it.
    pub fn unpin(&mut self) -> bool {
        let Some(Pin { pages, level }) = self.pins.pop_front() else { return false };
        let own = self.region(pages.start).area.own.clone();
        if level == Level::Write {
            (pages.start.max(own.start)..pages.end.min(own.end))
                .for_each(|page| self.note_change(page, None));
        }
        true
    }
}
