//! Shared pages, which are those of amcell's global memory. Its barriers order them, and so do the locks here.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use amcell::splitc::{Error, SharedPages};

use super::ending::{Call, is_exiting};
use super::pe::Pe;
use crate::lock::lock;

#[derive(Default)]
pub struct Pages {
    /// By their addresses.
    regions: Mutex<BTreeMap<usize, SharedPages<u8>>>,
    is_used: AtomicBool,
}

impl Pages {
    /// Passes `body` the region that `address` is in, if any, and its offset there.
    pub fn with<R>(
        &self,
        address: usize,
        body: impl FnOnce(&SharedPages<u8>, usize) -> R,
    ) -> Option<R> {
        let regions = lock(&self.regions);
        let (start, region) = regions.range(..=address).next_back()?;
        (address - start < region.len()).then(|| body(region, address - start))
    }

    pub fn free_all(&self) {
        lock(&self.regions).clear();
    }
}

impl Pe {
    #[inline]
    pub fn release_pages(&self, call: Call) {
        if self.pages.is_used.load(Relaxed) && !is_exiting() {
            self.messages.memory.release_pages(&self.messages.link.lock(call));
        }
    }

    #[inline]
    pub fn acquire_pages(&self, call: Call) {
        if self.pages.is_used.load(Relaxed) && !is_exiting() {
            self.messages.memory.acquire_pages(&self.messages.link.lock(call));
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_allocate_pages(call: Call, bytes: usize) -> *mut u8 {
    let pe = Pe::get(call);
    if bytes == 0 {
        return null_mut();
    }
    let allocated =
        pe.messages.memory.allocate_shared::<u8>(&mut pe.messages.link.lock(call), bytes);
    if let Err(Error::CannotAllocate) = allocated {
        return null_mut();
    }
    let region = call.check(allocated);
    let start = region[0].as_ptr();
    lock(&pe.pages.regions).insert(start.addr(), region);
    pe.pages.is_used.store(true, Relaxed);
    start
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_free_pages(call: Call, start: *mut u8) {
    let pe = Pe::get(call);
    if start.is_null() || is_exiting() {
        return;
    }
    let Some(region) = lock(&pe.pages.regions).remove(&start.addr()) else {
        call.fail(format_args!("{start:p} is not from shmemx_shared_malloc, or has been freed"))
    };
    // A put may still be reading the pages, or a get writing them.
    pe.quiet(call);
    call.check(pe.messages.memory.free_shared(&mut pe.messages.link.lock(call), region));
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_prepare_pages(
    call: Call,
    start: *const u8,
    bytes: usize,
    is_written: bool,
) {
    let prepare = |region: &SharedPages<u8>, offset: usize| {
        region.prepare(offset..offset.saturating_add(bytes), is_written)
    };
    call.check(Pe::get(call).pages.with(start.addr(), prepare).transpose());
}
