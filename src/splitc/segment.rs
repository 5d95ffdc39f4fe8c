//! One rank's part of a mapped region. Other processes use it at the same time, so it is only ever
//! seen as atomic words.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

#[cfg(target_os = "linux")]
use crate::mapping::Mapping;

pub(super) enum Segment {
    /// It has a word more at its end, with the token by which neighbours know it.
    #[cfg(target_os = "linux")]
    Shared(Mapping),
    Private(Box<[AtomicU64]>),
}

/// How a neighbour finds a segment: a process ID, a descriptor there, and a token. It is all zeros
/// for a private one.
pub(super) type Locator = [u64; 3];

/// Tells a process from those that it descends from by `fork`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Process(u64);

impl Process {
    #[inline]
    pub fn current() -> Self {
        #[cfg(target_os = "linux")]
        return Self(crate::mapping::forks());
        // No segment is shared here.
        #[cfg(not(target_os = "linux"))]
        Self(0)
    }
}

impl Segment {
    /// Makes a zeroed segment, which neighbours can open for as long as the descriptor is kept.
    pub fn new(
        bytes: usize,
        has_neighbours: bool,
    ) -> Option<(Self, Locator, Option<std::os::fd::OwnedFd>)> {
        // The allocator is asked first even for a shared segment. Shared memory can be made in any size,
        // and one that is too large would only get the process killed when it is used.
        let private = bytemuck::try_zeroed_slice_box(bytes.div_ceil(8)).ok()?;
        #[cfg(target_os = "linux")]
        if has_neighbours
            && let (Ok((file, mapping)), Ok(token)) =
                (Mapping::create(private.len() + 1), getrandom::u64())
        {
            mapping.words()[private.len()].store(token, SeqCst);
            let locator =
                [std::process::id().into(), std::os::fd::AsRawFd::as_raw_fd(&file) as u64, token];
            return Some((Self::Shared(mapping), locator, Some(file)));
        }
        let _ = has_neighbours;
        Some((Self::Private(private), [0; 3], None))
    }

    /// Maps a neighbour's segment of so many `bytes`, if the system allows that.
    pub fn open([process, descriptor, token]: Locator, bytes: usize) -> Option<Self> {
        #[cfg(target_os = "linux")]
        {
            // In another PID namespace the path leads to some other process's file. Hence the checks of
            // its name and its token.
            let (path, words) = (format!("/proc/{process}/fd/{descriptor}"), bytes.div_ceil(8));
            std::fs::read_link(&path)
                .ok()?
                .to_str()
                .filter(|it| it.starts_with("/memfd:amcell"))?;
            let file = std::fs::File::options().read(true).write(true).open(path).ok()?;
            let mapping = Mapping::open(file, &[words + 1]).ok()?;
            (mapping.words()[words].load(SeqCst) == token).then_some(Self::Shared(mapping))
        }
        #[cfg(not(target_os = "linux"))]
        None.inspect(|_| _ = (process, descriptor, token, bytes))
    }

    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        match self {
            #[cfg(target_os = "linux")]
            Self::Shared(mapping) => mapping.words(),
            Self::Private(words) => words,
        }
    }

    /// Fills `bytes` from the offset `at` on.
    pub fn read(&self, at: usize, bytes: &mut [u8]) {
        let (head, rest) = bytes.split_at_mut((at.wrapping_neg() % 8).min(bytes.len()));
        let ((middle, tail), words) = (rest.as_chunks_mut::<8>(), &self.words()[at.div_ceil(8)..]);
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
        let (head, rest) = bytes.split_at((at.wrapping_neg() % 8).min(bytes.len()));
        let ((middle, tail), words) = (rest.as_chunks::<8>(), &self.words()[at.div_ceil(8)..]);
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
