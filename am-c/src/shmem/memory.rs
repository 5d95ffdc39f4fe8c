//! Symmetric memory: the heap, and the program's own variables.
//!
//! Each PE has them at other addresses, so PEs name a place by its segment and an offset.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use bytemuck::{Pod, Zeroable};

/// An offset in the heap or, with [`IN_PROGRAM`], from where the program was loaded.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Place(pub u64);

const IN_PROGRAM: u64 = 1 << 62;

impl Place {
    /// Whether it is in the program, and not in the heap.
    #[inline]
    pub fn is_variable(self) -> bool {
        self.0 & IN_PROGRAM != 0
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Read,
    Write,
}

pub struct Memory {
    pub heap: Range<usize>,
    /// Where each PE's heap is in this process, if it is.
    pub heaps: Vec<Option<usize>>,
    program: Program,
    rank: usize,
}

/// Where the executable is loaded, with its global and static variables.
#[derive(Default)]
pub struct Program {
    base: usize,
    /// Its loaded parts, each with the most that can be done with it.
    segments: Vec<(Range<usize>, Use)>,
}

impl Program {
    pub fn find() -> Self {
        /// The first object is the program, and the rest are its libraries.
        unsafe extern "C" fn note(
            object: *mut libc::dl_phdr_info,
            _: usize,
            program: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader gives a valid description, and `find` the other pointer.
            let (object, program) = unsafe { (&*object, &mut *program.cast::<Program>()) };
            // SAFETY: that has this many headers.
            let headers =
                unsafe { std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
            program.base = object.dlpi_addr as usize;
            for header in headers.iter().filter(|header| header.p_type == libc::PT_LOAD) {
                let start = program.base + header.p_vaddr as usize;
                let most = if header.p_flags & libc::PF_W == 0 { Use::Read } else { Use::Write };
                program.segments.push((start..start + header.p_memsz as usize, most));
            }
            // The loader makes the start of a writable segment read-only once it has filled in the
            // constant pointers there.
            for header in headers.iter().filter(|header| header.p_type == libc::PT_GNU_RELRO) {
                let start = program.base + header.p_vaddr as usize;
                if let Some((range, _)) =
                    program.segments.iter_mut().find(|it| it.0.contains(&start))
                {
                    let whole = range.clone();
                    range.start = start + header.p_memsz as usize;
                    program.segments.push((whole, Use::Read));
                }
            }
            1
        }
        let mut program = Self::default();
        // SAFETY: `note` takes a pointer of this type.
        unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut program).cast()) };
        program
    }
}

impl Memory {
    pub fn new(
        heap: Range<usize>,
        heaps: Vec<Option<usize>>,
        program: Program,
        rank: usize,
    ) -> Self {
        Self { heap, heaps, program, rank }
    }

    /// The place of `bytes` at `address`, if they are all in one symmetric object's segment.
    #[inline]
    pub fn place_of(&self, address: usize, bytes: usize, wanted: Use) -> Option<Place> {
        let holds = |range: &Range<usize>| range.contains(&address) && bytes <= range.end - address;
        if holds(&self.heap) {
            return Some(Place((address - self.heap.start) as u64));
        }
        let mut segments = self.program.segments.iter();
        let is_there =
            segments.any(|(range, most)| holds(range) && (wanted == Use::Read || *most == wanted));
        is_there.then(|| Place(IN_PROGRAM | (address - self.program.base) as u64))
    }

    /// Where this process reaches `place` at the PE `rank`, if it does.
    #[inline]
    pub fn reach(&self, place: Place, rank: usize) -> Option<*mut u8> {
        let start = match place.0 & IN_PROGRAM {
            0 => self.heaps[rank]?,
            _ => Some(self.program.base).filter(|_| rank == self.rank)?,
        };
        Some(std::ptr::with_exposed_provenance_mut(
            start.wrapping_add((place.0 & !IN_PROGRAM) as usize),
        ))
    }

    /// The address here of `bytes` at a place that another PE has named.
    #[inline]
    pub fn locate(&self, place: Place, bytes: usize, wanted: Use) -> Option<*mut u8> {
        self.reach(place, self.rank).filter(|it| self.place_of(it.addr(), bytes, wanted).is_some())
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
