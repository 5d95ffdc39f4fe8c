//! The mapping of a region that the program sees, whose protections make it fault.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::mm::{Advice, MapFlags, MprotectFlags, ProtFlags, madvise, mmap, mprotect, munmap};

/// What the program can do with a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, bytemuck::Zeroable)]
#[repr(u8)]
pub(super) enum Level {
    None = 0,
    Read,
    Write,
}

pub(super) struct View {
    pub start: usize,
    pub bytes: usize,
}

fn at(address: usize) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(address)
}

impl View {
    /// Maps `file`, with no access, at the `wanted` address if that is free and otherwise anywhere.
    pub fn map(file: &File, bytes: usize, wanted: usize) -> io::Result<Self> {
        // SAFETY: the address is only a hint, so no existing memory is affected.
        let start =
            unsafe { mmap(at(wanted), bytes, ProtFlags::empty(), MapFlags::SHARED, file, 0) }?;
        let view = Self { start: start.expose_provenance(), bytes };
        withhold(view.start, bytes)?;
        Ok(view)
    }

    /// Sets the level of these `bytes` of the view, which are whole pages.
    pub fn protect(&self, bytes: Range<usize>, level: Level) -> io::Result<()> {
        assert!(bytes.end <= self.bytes);
        let flags = match level {
            Level::None => MprotectFlags::empty(),
            Level::Read => MprotectFlags::READ,
            Level::Write => MprotectFlags::READ | MprotectFlags::WRITE,
        };
        // SAFETY: they are in this mapping, and the fault handler serves an access that this forbids.
        Ok(unsafe { mprotect(at(self.start + bytes.start), bytes.len(), flags) }?)
    }
}

/// Keeps a mapping from children of `fork`, for which nobody would keep it consistent, and from core dumps, which
/// would allocate all of it.
pub(super) fn withhold(start: usize, bytes: usize) -> io::Result<()> {
    for advice in [Advice::LinuxDontFork, Advice::LinuxDontDump] {
        // SAFETY: this changes nothing in this process.
        unsafe { madvise(at(start), bytes, advice) }?;
    }
    Ok(())
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `map`, and no borrow of it outlives `self`.
        _ = unsafe { munmap(at(self.start), self.bytes) };
    }
}
