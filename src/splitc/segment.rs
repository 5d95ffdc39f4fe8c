//! One rank's part of a mapped region. Other processes use it at the same time, so it is only ever
//! seen as atomic words.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use crate::Locator;
#[cfg(target_os = "linux")]
use crate::mapping::Mapping;

pub(super) enum Segment {
    #[cfg(target_os = "linux")]
    Shared(Mapping),
    Private(Box<[AtomicU64]>),
    Foreign(Foreign),
}

/// The program's own memory. Only an access within one word need happen at once, so others are plain copies.
pub(super) struct Foreign(&'static [AtomicU64]);

impl Foreign {
    /// # Safety
    /// As for [`Memory::expose`](super::Memory::expose).
    pub unsafe fn new(start: *mut u8, bytes: usize) -> Self {
        // SAFETY: the caller has promised that.
        Self(unsafe { std::slice::from_raw_parts(start.cast(), bytes / 8) })
    }

    /// Where these `bytes` start, if they are in range and more than a word.
    #[inline]
    fn run(&self, bytes: Range<usize>) -> Option<*mut u8> {
        let start = self.0.as_ptr().cast::<u8>().cast_mut().wrapping_add(bytes.start);
        (bytes.len() > 8 && bytes.end <= size_of_val(self.0)).then_some(start)
    }
}

/// Tells a process from those that it descends from by `fork`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Process(u64);

impl Process {
    #[inline]
    pub fn current() -> Self {
        Self(crate::fork::forks())
    }
}

impl Segment {
    /// Makes a zeroed segment, which neighbours can open for as long as the file is kept.
    pub fn new(bytes: usize, has_neighbours: bool) -> Option<(Self, Option<File>)> {
        // The allocator is asked first even for a shared segment. Shared memory can be made in any size,
        // and one that is too large would only get the process killed when it is used.
        let private = bytemuck::try_zeroed_slice_box(bytes.div_ceil(8)).ok()?;
        #[cfg(target_os = "linux")]
        if has_neighbours && let Ok((file, mapping)) = Mapping::create(private.len().max(1)) {
            return Some((Self::Shared(mapping), Some(file.into())));
        }
        let _ = has_neighbours;
        Some((Self::Private(private), None))
    }

    /// Maps a neighbour's segment of so many `bytes`, if the system allows that.
    pub fn open(locator: Locator, bytes: usize) -> Option<Self> {
        #[cfg(target_os = "linux")]
        return Mapping::open(locator.open()?, &[bytes.div_ceil(8).max(1)]).ok().map(Self::Shared);
        #[cfg(not(target_os = "linux"))]
        None.inspect(|_| _ = (locator, bytes))
    }

    /// These `bytes`, if a message can land in them. The part must be writable.
    #[inline]
    pub fn landing_place(&mut self, bytes: Range<usize>) -> Option<&mut [u8]> {
        let Self::Foreign(foreign) = self else { return None };
        let length = bytes.len();
        // SAFETY: they are in range, and the program must leave alone what another rank is writing.
        Some(unsafe { std::slice::from_raw_parts_mut(foreign.run(bytes)?, length) })
    }

    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        match self {
            #[cfg(target_os = "linux")]
            Self::Shared(mapping) => mapping.words(),
            Self::Private(words) => words,
            Self::Foreign(foreign) => foreign.0,
        }
    }

    /// Fills `bytes` from the offset `at` on.
    pub fn read(&self, at: usize, bytes: &mut [u8]) {
        if let Self::Foreign(foreign) = self
            && let Some(start) = foreign.run(at..at + bytes.len())
        {
            // SAFETY: they are in range, and the program must not change what another rank is reading.
            return unsafe { start.copy_to(bytes.as_mut_ptr(), bytes.len()) };
        }
        let (head, rest) = bytes.split_at_mut((at.wrapping_neg() % 8).min(bytes.len()));
        let (middle, tail) = rest.as_chunks_mut::<8>();
        let words = &self.words()[at.div_ceil(8)..];
        if !head.is_empty() {
            head.copy_from_slice(
                &self.words()[at / 8].load(Relaxed).to_ne_bytes()[at % 8..][..head.len()],
            );
        }
        middle
            .iter_mut()
            .zip(words)
            .for_each(|(bytes, word)| *bytes = word.load(Relaxed).to_ne_bytes());
        if !tail.is_empty() {
            tail.copy_from_slice(&words[middle.len()].load(Relaxed).to_ne_bytes()[..tail.len()]);
        }
        fence(SeqCst);
    }

    /// Copies `bytes` to the offset `at`.
    pub fn write(&self, at: usize, bytes: &[u8]) {
        if let Self::Foreign(foreign) = self
            && let Some(start) = foreign.run(at..at + bytes.len())
        {
            // SAFETY: as in `landing_place`.
            return unsafe { start.copy_from(bytes.as_ptr(), bytes.len()) };
        }
        let (head, rest) = bytes.split_at((at.wrapping_neg() % 8).min(bytes.len()));
        let (middle, tail) = rest.as_chunks::<8>();
        let words = &self.words()[at.div_ceil(8)..];
        fence(SeqCst);
        middle
            .iter()
            .zip(words)
            .for_each(|(&bytes, word)| word.store(u64::from_ne_bytes(bytes), Relaxed));
        for (at, part) in [(at, head), (at + bytes.len() - tail.len(), tail)] {
            if !part.is_empty() {
                self.update(at, part.len(), |old| old.copy_from_slice(part));
            }
        }
        fence(SeqCst);
    }

    /// Changes `length` bytes within one word, all at once. The result starts with their old values.
    #[inline]
    pub fn update(&self, at: usize, length: usize, change: impl Fn(&mut [u8])) -> [u8; 8] {
        debug_assert!(at % 8 + length <= 8);
        let changed = |word: u64| {
            let mut bytes = word.to_ne_bytes();
            change(&mut bytes[at % 8..][..length]);
            Some(u64::from_ne_bytes(bytes))
        };
        let (Ok(old) | Err(old)) = self.words()[at / 8].fetch_update(SeqCst, SeqCst, changed);
        (u64::from_le_bytes(old.to_ne_bytes()) >> (at % 8 * 8)).to_le_bytes()
    }
}
