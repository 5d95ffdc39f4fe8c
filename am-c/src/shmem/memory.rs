//! Symmetric memory: the heap, and the program's own variables.
//!
//! Each PE has them at other addresses, so PEs name a place by its segment and an offset.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use super::heap::Heaps;

/// The segment that is the heap. The others are the program's.
pub const HEAP: usize = 0;

#[derive(Clone, Copy, Default)]
pub struct Place {
    pub segment: usize,
    pub offset: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Read,
    Write,
}

/// Whole words, and the most that can be done with them.
type Segment = (Range<usize>, Use);

pub struct Memory {
    pub segments: Vec<Segment>,
    pub heaps: Heaps,
    rank: usize,
}

/// The heap, and the loaded parts of the executable.
fn segments(heap: Range<usize>) -> Vec<Segment> {
    let (base, headers) = super::build::program();
    let mut segments = vec![(heap, Use::Write)];
    for header in headers.iter().filter(|header| header.p_type == libc::PT_LOAD) {
        let start = base + header.p_vaddr as usize;
        let words = start & !7..(start + header.p_memsz as usize).next_multiple_of(8);
        segments
            .push((words, if header.p_flags & libc::PF_W == 0 { Use::Read } else { Use::Write }));
    }
    // The loader makes the start of a writable segment read-only once it has filled in the
    // constant pointers there.
    for header in headers.iter().filter(|header| header.p_type == libc::PT_GNU_RELRO) {
        let start = base + header.p_vaddr as usize;
        if let Some((range, _)) = segments.iter_mut().find(|it| it.0.contains(&start)) {
            let whole = range.clone();
            range.start = whole.end.min((start + header.p_memsz as usize) & !7);
            segments.push((whole, Use::Read));
        }
    }
    segments
}

impl Memory {
    pub fn new(heaps: Heaps, rank: usize) -> Self {
        Self { segments: segments(heaps.own.clone()), heaps, rank }
    }

    pub fn heap(&self) -> &Range<usize> {
        &self.segments[HEAP].0
    }

    /// The place of `bytes` at `address`, if they are all in one segment, and in the heap within its part in use.
    #[inline]
    pub fn place_of(&self, address: usize, bytes: usize, wanted: Use) -> Option<Place> {
        let segment = self.segments.iter().position(|(range, most)| {
            range.contains(&address)
                && bytes <= range.end - address
                && (wanted == Use::Read || *most == wanted)
        })?;
        let offset = address - self.segments[segment].0.start;
        (segment != HEAP || offset + bytes <= self.heaps.usable())
            .then_some(Place { segment, offset })
    }

    /// Where this process reaches `place` at the PE `rank`, if it does.
    #[inline]
    pub fn reach(&self, place: Place, rank: usize) -> Option<*mut u8> {
        let start = match place.segment {
            HEAP => self.heaps.starts[rank]?,
            segment if rank == self.rank => self.segments[segment].0.start,
            _ => return None,
        };
        Some(std::ptr::with_exposed_provenance_mut(start + place.offset))
    }
}

/// Copies memory that others may be watching. A single word is read once and written once, where
/// `memcpy` could write it twice and undo what a waiter has done in between.
///
/// # Safety
/// Both must be valid for `bytes`.
#[inline]
pub unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize) {
    macro_rules! word {
        ($atomic:ty) => {{
            let value = match from.addr() % bytes {
                0 => <$atomic>::from_ptr(from.cast_mut().cast()).load(Acquire),
                _ => from.cast::<$atomic>().read_unaligned().into_inner(),
            };
            <$atomic>::from_ptr(to.cast()).store(value, Release)
        }};
    }
    // SAFETY: the caller vouches for both, and each atomic is aligned.
    unsafe {
        match (bytes, to.addr() & bytes.wrapping_sub(1)) {
            (1, _) => word!(AtomicU8),
            (2, 0) => word!(AtomicU16),
            (4, 0) => word!(AtomicU32),
            (8, 0) => word!(AtomicU64),
            _ => from.copy_to(to, bytes),
        }
    }
}
