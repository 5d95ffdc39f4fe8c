//! The memory of the symmetric heaps, which PEs on one host map from each other.
//!
//! A mapped region of `amcell::splitc` cannot serve as the heap. It never reveals an address, which keeps it
//! safe, whereas a C program needs plain pointers that have the same alignment at every PE.
//!
//! Reading a page of shared memory allocates it, and core dumps, leak checks and `mlockall` read all that they
//! can. So only the part of a heap that has been dealt out is accessible.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use amcell::Locator;
use rustix::fs::MemfdFlags;
use rustix::mm::{
    Advice, MapFlags, MprotectFlags, ProtFlags, madvise, mmap, mmap_anonymous, mprotect, munmap,
};
use rustix::process::{Resource, getrlimit};

use super::size::parse_size;
use super::{dump, fork};

/// Every PE's heap starts at a multiple of this, so that an offset has one alignment at all of them.
pub const ALIGNMENT: usize = 1 << 30;
const DEFAULT_BYTES: usize = 1 << 30;
/// A heap becomes accessible, and is cleared without being touched, in steps of this. It is whole pages.
const STEP: usize = 1 << 20;

/// The size that the environment asks for.
pub fn size() -> Result<usize, String> {
    let found = ["SHMEM_SYMMETRIC_SIZE", "SMA_SYMMETRIC_SIZE"]
        .into_iter()
        .find_map(|name| Some((name, std::env::var(name).ok()?)));
    let Some((name, text)) = found else { return Ok(DEFAULT_BYTES) };
    parse_size(&text).ok_or_else(|| format!("{name} is {text:?}, not a size such as 512M or 2.5G"))
}

fn at(address: usize) -> *mut c_void {
    with_exposed_provenance_mut(address)
}

pub struct Heaps {
    /// Where each PE's heap is in this process, if it is.
    pub starts: Vec<Option<usize>>,
    pub own: Range<usize>,
    /// How much of each is accessible.
    usable: AtomicUsize,
    is_shared: bool,
}

impl Heaps {
    /// Maps a new heap for the PE `rank` among `size`. Neighbours find it by the locator.
    pub fn create(
        bytes: usize,
        [rank, size]: [usize; 2],
        has_neighbours: bool,
    ) -> io::Result<(Self, Locator)> {
        let private = MapFlags::PRIVATE | MapFlags::NORESERVE;
        let length = bytes.next_multiple_of(STEP);
        // SAFETY: the kernel chooses the address, and only the ends of that room are given back.
        let start = unsafe {
            let room = mmap_anonymous(null_mut(), length + ALIGNMENT, ProtFlags::empty(), private)?;
            let before = room.addr().next_multiple_of(ALIGNMENT) - room.addr();
            _ = munmap(room, before);
            _ = munmap(room.byte_add(before + length), ALIGNMENT - before);
            room.expose_provenance() + before
        };
        // A file beyond this limit would raise SIGXFSZ, which kills. Neighbours then use messages.
        let is_too_large = getrlimit(Resource::Fsize).current.is_some_and(|it| it < bytes as u64);
        let is_shared = has_neighbours && !is_too_large;
        let mut locator = Locator::default();
        if is_shared {
            let file = File::from(rustix::fs::memfd_create("amcell-heap", MemfdFlags::CLOEXEC)?);
            file.set_len(bytes as u64)?;
            // SAFETY: this replaces the room that has just been set aside.
            unsafe {
                mmap(
                    at(start),
                    bytes,
                    ProtFlags::empty(),
                    MapFlags::SHARED | MapFlags::FIXED,
                    &file,
                    0,
                )?
            };
            locator = Locator::of(&file)?;
            dump::watch(start, file);
        }
        dump::set(start..start + length, false);
        let starts = (0..size).map(|other| (other == rank).then_some(start)).collect();
        Ok((Self { starts, own: start..start + bytes, usable: 0.into(), is_shared }, locator))
    }

    /// Maps a neighbour's heap, if the system allows that.
    pub fn open(&mut self, rank: usize, locator: Locator) -> Option<()> {
        let bytes = self.own.len();
        let file = locator
            .open()
            .filter(|file| file.metadata().is_ok_and(|it| it.len() == bytes as u64))?;
        // SAFETY: the kernel chooses the address, so no existing memory is affected.
        let start =
            unsafe { mmap(null_mut(), bytes, ProtFlags::empty(), MapFlags::SHARED, &file, 0) };
        let start = start.ok()?.expose_provenance();
        dump::set(start..start + bytes, false);
        self.starts[rank] = Some(start);
        Some(())
    }

    /// Keeps the heaps that are shared from every later child.
    pub fn withhold(&self) -> io::Result<()> {
        let shared =
            self.starts.iter().flatten().filter(|&&it| self.is_shared || it != self.own.start);
        fork::withhold(shared.map(|&start| start..start + self.own.len()).collect())
    }

    #[inline]
    pub fn usable(&self) -> usize {
        self.usable.load(Relaxed)
    }

    /// Makes each heap accessible up to the offset `end`. Only one thread at a time may call this.
    pub fn grow(&self, end: usize) -> io::Result<()> {
        let old = self.usable();
        let new = end.next_multiple_of(STEP).min(self.own.len());
        if new <= old {
            return Ok(());
        }
        for start in self.starts.iter().flatten() {
            // SAFETY: it is a part of a heap.
            unsafe {
                mprotect(at(start + old), new - old, MprotectFlags::READ | MprotectFlags::WRITE)?
            };
        }
        let dumped = if self.is_shared { new.min(dump::ALWAYS_DUMPED_BYTES) } else { new };
        dump::set(self.own.start..self.own.start + dumped, true);
        self.usable.store(new, Relaxed);
        Ok(())
    }

    /// Clears a block of this PE's heap. Most of a long one takes no memory afterwards.
    ///
    /// # Safety
    /// The block must be accessible, and otherwise unused.
    pub unsafe fn clear(&self, block: Range<usize>) {
        let first = block.start.next_multiple_of(STEP).min(block.end);
        let last = (block.end / STEP * STEP).max(first);
        let advice = if self.is_shared { Advice::LinuxRemove } else { Advice::LinuxDontNeed };
        // SAFETY: the caller has promised that, and pages that are discarded read as zeros.
        unsafe {
            let is_discarded = first < last && madvise(at(first), last - first, advice).is_ok();
            let middle = if is_discarded { last } else { first };
            for part in [block.start..first, middle..block.end] {
                at(part.start).cast::<u8>().write_bytes(0, part.len());
            }
        }
    }

    /// Gives all of the memory back.
    ///
    /// # Safety
    /// Nothing may use any heap again.
    pub unsafe fn release(&self) {
        self.usable.store(0, Relaxed);
        dump::unwatch();
        _ = fork::withhold(Vec::new());
        for &start in self.starts.iter().flatten() {
            let is_own = start == self.own.start;
            let bytes = if is_own { self.own.len().next_multiple_of(STEP) } else { self.own.len() };
            // SAFETY: the caller has promised that.
            _ = unsafe { munmap(at(start), bytes) };
        }
    }
}
