//! Memory that two processes share. It has no name, so nothing is left when both have gone.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::fork::count_forks;

/// The other process may write at any time, so the memory is only ever seen as atomics.
pub(crate) struct Mapping {
    start: NonNull<AtomicU64>,
    words: usize,
}

// SAFETY: the mapping belongs to the process, not to a thread, and holds only atomics.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Makes and maps zeroed memory whose size nobody can change.
    pub fn create(words: usize) -> io::Result<(OwnedFd, Self)> {
        Self::create_sealed(words, SealFlags::empty())
    }

    /// As [`Self::create`], for memory that can be written only through this mapping.
    pub fn create_read_only_for_others(words: usize) -> io::Result<(OwnedFd, Self)> {
        Self::create_sealed(words, SealFlags::FUTURE_WRITE)
    }

    fn create_sealed(words: usize, seals: SealFlags) -> io::Result<(OwnedFd, Self)> {
        // Growing a file past this limit would not just fail: it raises SIGXFSZ, which kills.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < 8 * words as u64) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let file =
            rustix::fs::memfd_create("amcell", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&file, 8 * words as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
        let mapping = Self::open(&file, &[words])?;
        rustix::fs::fcntl_add_seals(&file, seals | SealFlags::SEAL)?;
        Ok((file, mapping))
    }

    /// Maps `file` if it has one of these `sizes` in words, and cannot shrink, which would fault us.
    pub fn open(file: impl AsFd, sizes: &[usize]) -> io::Result<Self> {
        Self::map(file, sizes, ProtFlags::READ | ProtFlags::WRITE)
    }

    /// As [`Self::open`]. A store to its words would fault.
    pub fn open_read_only(file: impl AsFd, words: usize) -> io::Result<Self> {
        Self::map(file, &[words], ProtFlags::READ)
    }

    fn map(file: impl AsFd, sizes: &[usize], access: ProtFlags) -> io::Result<Self> {
        count_forks()?;
        let is_sealed = rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        let bytes = usize::try_from(rustix::fs::fstat(&file)?.st_size);
        let words = sizes.iter().find(|&words| is_sealed && bytes == Ok(8 * words));
        let &words = words.ok_or(io::ErrorKind::InvalidData)?;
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

    /// Gives the memory of these `words` back to the system, if they are whole pages. They are
    /// then 0 in every process.
    pub fn give_back(&self, words: Range<usize>) {
        let words = &self.words()[words];
        let start = words.as_ptr().cast_mut();
        let bytes = size_of_val(words);
        if (start.addr() | bytes).is_multiple_of(rustix::param::page_size()) {
            // SAFETY: the pages stay mapped, and atomics may change under a shared reference.
            let _ = unsafe { rustix::mm::madvise(start.cast(), bytes, Advice::LinuxRemove) };
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `map`, and no borrow of it outlives `self`.
        let _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), 8 * self.words) };
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering;

    use super::*;

    #[test]
    fn shared_memory_cannot_be_resized_and_memory_that_could_be_is_not_mapped() {
        let (file, _) = Mapping::create(512).unwrap();
        assert!([0, 8192].into_iter().all(|bytes| rustix::fs::ftruncate(&file, bytes).is_err()));
        assert!(Mapping::open(&file, &[512]).is_ok() && Mapping::open(&file, &[1024]).is_err());
        let unsealed = rustix::fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
        rustix::fs::ftruncate(&unsealed, 4096).unwrap();
        assert!(Mapping::open(&unsealed, &[512]).is_err());
    }

    #[test]
    fn a_neighbour_can_read_our_blocks_and_not_change_them() {
        let (file, ours) = Mapping::create_read_only_for_others(512).unwrap();
        assert!(Mapping::open(&file, &[512]).is_err() && rustix::io::write(&file, &[1]).is_err());
        ours.words()[3].store(7, Ordering::Relaxed);
        let theirs = Mapping::open_read_only(&file, 512).unwrap();
        assert_eq!(theirs.words()[3].load(Ordering::Relaxed), 7);
    }
}
