//! A rank's copies of other ranks' pages, and what its faults, releases and acquires do.
//!
//! The table is never locked during a wait, as the home that is waited for may be waiting for this rank's.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::area::Area;
use super::diff;
use super::fault::Fault;
use super::link::{Link, or_end_job};
use super::table::{Copy, Pin, Table, runs};
use super::view::Level;
use crate::unwind::lock;

/// The most that one fault fetches, or makes twins of.
const MAX_AHEAD_BYTES: usize = 4 << 20;
/// Diffs for one home are sent once they have so many bytes.
const CHANGES_BYTES: usize = 64 << 10;
const MAX_PINS: usize = 64;

pub(super) struct Cache {
    table: Arc<Mutex<Table>>,
    link: Link,
    page_bytes: usize,
    /// How many copies and twins there may be.
    limit: usize,
    /// The copies that take memory, oldest first.
    resident: VecDeque<usize>,
    twins: BTreeMap<usize, Box<[u64]>>,
    /// The thread, page and [count of changes](Table::changes) of the last fault that had nothing to do.
    last_idle_fault: Option<(usize, usize, u64)>,
}

impl Cache {
    pub fn new(
        table: Arc<Mutex<Table>>,
        link: Link,
        page_bytes: usize,
        limit_bytes: usize,
    ) -> Self {
        // One instruction can touch 32 pages, which must all fit.
        let limit = (limit_bytes / page_bytes).max(256);
        let resident = VecDeque::new();
        let twins = BTreeMap::new();
        Self { table, link, page_bytes, limit, resident, twins, last_idle_fault: None }
    }

    /// Serves a fault. Returns false if no level would allow the access, as for a jump there.
    pub fn on_fault(&mut self, Fault { thread, address, is_write }: Fault) -> bool {
        let page = address / self.page_bytes;
        let mut table = lock(&self.table);
        let Some(area) = table.area(page).cloned() else { return false };
        let (level, wanted) = match table.level(page) {
            // Another thread has served the page since the fault, unless this happens again with no change.
            Level::Write => {
                let fault = Some((thread, page, table.changes));
                return std::mem::replace(&mut self.last_idle_fault, fault) != fault;
            }
            // If this is a write after all, it faults again.
            Level::None if !is_write => (Level::Read, Copy::Clean),
            _ => (Level::Write, Copy::Dirty),
        };
        if table.allowed(page) >= level {
            or_end_job(table.open(page));
            return true;
        }
        // A run of faults goes as far ahead as it has come. At home, that would make unchanged copies stale.
        let most = (MAX_AHEAD_BYTES / self.page_bytes).min(self.limit / 8);
        let first = area.pages.start.max(page.saturating_sub(most));
        let behind = table.copies(first..page).iter().rev().take_while(|&&it| it >= wanted).count();
        let ahead = (page..area.pages.end).take(behind);
        let ahead =
            ahead.take_while(|&it| !area.own.contains(&it) && *table.copy(it) < wanted).count();
        drop(table);
        self.provide(&area, page..page + ahead.max(1), level);
        true
    }

    /// Gives `pages` at least this `level`.
    fn provide(&mut self, area: &Arc<Area>, pages: Range<usize>, level: Level) {
        let foreign = pages.clone().filter(|page| !area.own.contains(page));
        self.make_room(foreign.clone().count() * level as usize);
        let mut table = lock(&self.table);
        let missing = runs(foreign.clone().filter(|&page| *table.copy(page) < Copy::Clean));
        if !missing.is_empty() {
            drop(table);
            self.link.fetch(area, &missing, self.page_bytes);
            table = lock(&self.table);
        }
        for page in missing.into_iter().flatten() {
            if std::mem::replace(table.copy(page), Copy::Clean) == Copy::Absent {
                self.resident.push_back(page);
            }
        }
        for page in pages.clone().filter(|_| level == Level::Write) {
            if area.own.contains(&page) {
                table.note_change(page, None);
            } else if std::mem::replace(table.copy(page), Copy::Dirty) == Copy::Clean {
                self.twins.insert(page, area.read(page).collect());
            }
        }
        pages.for_each(|page| or_end_job(table.open(page)));
        debug_assert!(self.resident.len() + self.twins.len() <= self.limit);
    }

    /// Drops the oldest copies that are not pinned, until `more` copies and twins fit.
    fn make_room(&mut self, more: usize) {
        let excess = (self.resident.len() + self.twins.len() + more).saturating_sub(self.limit);
        if excess == 0 {
            return;
        }
        // Many at once take fewer system calls.
        let table = lock(&self.table);
        let mut oldest = Vec::new();
        for _ in 0..self.resident.len() {
            let page = self.resident.pop_front().expect("they have been counted");
            match table.pinned(page) {
                Level::None => oldest.push(page),
                _ => self.resident.push_back(page),
            }
            if oldest.len() >= excess.max(self.limit / 16) {
                break;
            }
        }
        drop(table);
        oldest.sort_unstable();
        self.write_back(&oldest);
        let mut table = lock(&self.table);
        oldest.iter().for_each(|&page| *table.copy(page) = Copy::Absent);
        or_end_job(table.restrict(oldest.iter().copied()));
        for Range { mut start, end } in runs(oldest) {
            // Two regions can lie end to end.
            while let Some(area) = table.area(start).filter(|_| start < end) {
                area.give_back(start..end.min(area.pages.end));
                start = area.pages.end;
            }
        }
    }

    /// Sends home the changes to those of `pages` that are dirty, and waits until they have been made there.
    fn write_back(&mut self, pages: &[usize]) {
        let dirty = Vec::from_iter(pages.iter().filter_map(|page| self.twins.remove_entry(page)));
        if dirty.is_empty() {
            return;
        }
        // Other threads must have stopped writing before a page is compared.
        let mut table = lock(&self.table);
        dirty.iter().for_each(|&(page, _)| *table.copy(page) = Copy::Clean);
        or_end_job(table.restrict(dirty.iter().map(|&(page, _)| page)));
        drop(table);
        let mut message = self.link.start_changes();
        let mut last_home = 0;
        for (page, twin) in dirty {
            let area = lock(&self.table).area(page).cloned().expect("a freed region has no twins");
            if area.home_of(page) != last_home || message.len() >= CHANGES_BYTES {
                self.link.send_changes(last_home, &mut message);
            }
            last_home = area.home_of(page);
            diff::write(&mut message, page, area.words(page..page + 1), &twin);
        }
        self.link.send_changes(last_home, &mut message);
        self.link.wait();
    }

    fn unpin_all(&mut self) {
        let mut table = lock(&self.table);
        while table.unpin() {}
    }

    /// Brings this rank's writes to their homes.
    pub fn release(&mut self) {
        self.unpin_all();
        self.write_back(&Vec::from_iter(self.twins.keys().copied()));
    }

    /// Drops the copies that others' releases have made stale.
    pub fn acquire(&mut self) {
        self.unpin_all();
        let (mut stale, lost) = self.link.ask();
        let mut table = lock(&self.table);
        if !lost.is_empty() {
            let is_lost =
                |&page: &usize| table.area(page).is_some_and(|it| lost.contains(&it.home_of(page)));
            stale.extend(self.resident.iter().copied().filter(is_lost));
        }
        stale.retain(|&page| table.area(page).is_some() && *table.copy(page) >= Copy::Clean);
        drop(table);
        stale.sort_unstable();
        stale.dedup();
        // A page can have this rank's own writes too, from another thread or from under another lock.
        self.write_back(&stale);
        let mut table = lock(&self.table);
        stale.iter().for_each(|&page| *table.copy(page) = Copy::Stale);
        or_end_job(table.restrict(stale));
    }

    /// Gives `pages` this `level` until the next release or acquire, or until later pins need the room. Returns
    /// false if they are too many for the cache.
    pub fn pin(&mut self, pages: Range<usize>, level: Level) -> bool {
        let mut table = lock(&self.table);
        let area = table.area(pages.start).cloned().expect("the region has a handle");
        let foreign = |table: &Table, pages: &Range<usize>| {
            let own = &table.area(pages.start).expect("a freed region has no pins").own;
            pages.len() - (pages.start.max(own.start)..pages.end.min(own.end)).len()
        };
        let Some(room) = (self.limit / 4 + 1).checked_sub(foreign(&table, &pages)) else {
            return false;
        };
        while table.pins.len() >= MAX_PINS
            || table.pins.iter().map(|it| foreign(&table, &it.pages)).sum::<usize>() > room
        {
            table.unpin();
        }
        table.pins.push_back(Pin { pages: pages.clone(), level });
        drop(table);
        self.provide(&area, pages, level);
        true
    }

    /// Forgets the region with these `pages`.
    pub fn remove(&mut self, pages: &Range<usize>) {
        self.resident.retain(|page| !pages.contains(page));
        self.twins.retain(|page, _| !pages.contains(page));
        lock(&self.table).remove(pages);
    }
}
