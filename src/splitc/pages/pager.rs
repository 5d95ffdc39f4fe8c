//! All that keeps one rank's shared pages consistent with those on other hosts.

use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use corosensei::stack::DefaultStack;

use super::area::Area;
use super::cache::Cache;
use super::fault::{self, Fault, Server};
use super::home::Home;
use super::table::Table;
use super::view::Level;
use crate::logging::postponed;
use crate::unwind::lock;

pub(in crate::splitc) struct Pager {
    /// One thread at a time faults, releases or acquires. A fault is served on this stack, as the one that a
    /// thread has for signals is far too small.
    pub(super) cache: Mutex<(Cache, DefaultStack)>,
    pub(super) table: Arc<Mutex<Table>>,
    pub(super) page_bytes: usize,
    pub(super) _home: Home,
}

impl Server for Pager {
    fn serve(&self, fault: Fault) -> bool {
        let (cache, stack) = &mut *lock(&self.cache);
        corosensei::on_stack(stack, || postponed(|| cache.on_fault(fault)))
    }
}

impl Pager {
    /// A logger may be waiting for the cache, in a fault on what it is to write.
    fn with_cache<R>(&self, body: impl FnOnce(&mut Cache) -> R) -> R {
        postponed(|| body(&mut lock(&self.cache).0))
    }

    /// Starts serving the faults in an `area`, unless memory is short.
    pub(super) fn insert(self: &Arc<Self>, area: Area) -> Option<()> {
        let bytes = area.pages.start * self.page_bytes..area.pages.end * self.page_bytes;
        lock(&self.table).insert(Arc::new(area))?;
        fault::watch(bytes, Arc::downgrade(self) as Weak<dyn Server>);
        Some(())
    }

    fn pages(&self, bytes: Range<usize>) -> Range<usize> {
        bytes.start / self.page_bytes..bytes.end.div_ceil(self.page_bytes)
    }

    /// Forgets the region at these addresses.
    pub(super) fn remove(&self, bytes: Range<usize>) {
        fault::unwatch(bytes.start);
        self.with_cache(|cache| cache.remove(&self.pages(bytes)));
    }

    /// As [`Cache::pin`], for addresses.
    pub(super) fn pin(&self, bytes: Range<usize>, level: Level) -> bool {
        self.with_cache(|cache| cache.pin(self.pages(bytes), level))
    }

    pub fn release(&self) {
        self.with_cache(Cache::release);
    }

    pub fn acquire(&self) {
        fault::install();
        self.with_cache(Cache::acquire);
    }
}
