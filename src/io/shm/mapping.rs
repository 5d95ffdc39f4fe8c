//! Memory that two processes share. It has no name, so nothing is left when both have gone.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

/// The other process may write at any time, so the memory is only ever seen as atomics.
pub(super) struct Mapping {
    start: NonNull<AtomicU64>,
    words: usize,
}

// SAFETY: the mapping belongs to the process, not to a thread, and holds only atomics.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Makes zeroed memory whose size nobody can change.
    pub fn create(words: usize) -> io::Result<OwnedFd> {
        // Growing a file past this limit would not just fail: it raises SIGXFSZ, which kills.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < 8 * words as u64) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let file =
            rustix::fs::memfd_create("amcell", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&file, 8 * words as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    }

    /// Maps `file`, unless it has the wrong size or could shrink, which would fault us.
    pub fn open(file: impl AsFd, words: usize) -> io::Result<Self> {
        let is_sealed = rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        if !is_sealed || u64::try_from(rustix::fs::fstat(&file)?.st_size) != Ok(8 * words as u64) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no existing memory is affected.
        let start = unsafe {
            rustix::mm::mmap(std::ptr::null_mut(), 8 * words, access, MapFlags::SHARED, file, 0)?
        };
        Ok(Self { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?, words })
    }

    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, has this many words for as long as `self` lives,
        // and any bits are a valid `AtomicU64`.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.words) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `open`, and no borrow of it outlives `self`.
        let _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), 8 * self.words) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_memory_cannot_be_resized_and_memory_that_could_be_is_not_mapped() {
        let file = Mapping::create(512).unwrap();
        assert!([0, 8192].into_iter().all(|bytes| rustix::fs::ftruncate(&file, bytes).is_err()));
        assert!(Mapping::open(&file, 512).is_ok() && Mapping::open(&file, 1024).is_err());
        let unsealed = rustix::fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
        rustix::fs::ftruncate(&unsealed, 4096).unwrap();
        assert!(Mapping::open(&unsealed, 512).is_err());
    }
}
