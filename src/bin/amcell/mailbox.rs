//! The baseline for shared memory: a ring of one slot each way, with no protocol. A message is
//! copied in by its sender, and out by its receiver.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, SealFlags};

use crate::spin::PAGE_BYTES;

/// A message up to this size shares a cache line with its count.
const SHORT_BYTES: usize = 56;
/// How often [`Mailbox::try_receive`] looks, which takes about as long as a read from a socket.
const LOOKS: usize = 512;

pub struct Mailbox {
    memory: MmapRaw,
    size: usize,
    /// Which of the two slots this side writes.
    side: usize,
    sent: u64,
    received: u64,
}

fn slot_bytes(size: usize) -> usize {
    PAGE_BYTES + size.next_multiple_of(PAGE_BYTES)
}

impl Mailbox {
    /// Makes the memory for messages of `size`.
    pub fn create(size: usize) -> io::Result<File> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(rustix::fs::memfd_create("shm-raw", flags)?);
        file.set_len(2 * slot_bytes(size) as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        Ok(file)
    }

    /// Maps memory from [`Self::create`], and refuses any other file.
    pub fn open(file: &File, size: usize, side: usize) -> io::Result<Self> {
        let is_sealed = rustix::fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
        let memory = Some(MmapRaw::map_raw(file)?);
        let memory = memory.filter(|memory| is_sealed && memory.len() == 2 * slot_bytes(size));
        Ok(Self { memory: memory.ok_or(ErrorKind::InvalidData)?, size, side, sent: 0, received: 0 })
    }

    /// The count of messages that `side` has written, and where the last one is.
    #[inline]
    fn slot(&self, side: usize) -> (&AtomicU64, *mut u8) {
        let start = self.memory.as_mut_ptr().wrapping_add(side * slot_bytes(self.size));
        let message = start.wrapping_add(if self.size <= SHORT_BYTES { 8 } else { PAGE_BYTES });
        // SAFETY: a slot starts a page of the mapping, and both sides use that word as an atomic.
        (unsafe { AtomicU64::from_ptr(start.cast()) }, message)
    }

    #[inline]
    pub fn send(&mut self, message: &[u8]) {
        self.sent += 1;
        let (count, place) = self.slot(self.side);
        // SAFETY: the slot has room for a message, and no reference to it exists.
        unsafe { place.copy_from_nonoverlapping(message[..self.size].as_ptr(), self.size) };
        count.store(self.sent, Ordering::Release);
    }

    #[inline]
    pub fn try_receive(&mut self, message: &mut [u8]) -> io::Result<()> {
        let (count, place) = self.slot(self.side ^ 1);
        if (0..LOOKS).all(|_| count.load(Ordering::Acquire) == self.received) {
            return Err(ErrorKind::WouldBlock.into());
        }
        // SAFETY: as in `send`. Whatever bytes the other side has written are valid.
        unsafe { place.copy_to_nonoverlapping(message[..self.size].as_mut_ptr(), self.size) };
        self.received += 1;
        Ok(())
    }
}
