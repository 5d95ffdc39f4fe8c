//! Carrying out the accesses that other PEs send, and checking every field of theirs.
//!
//! Each function returns `None`, and changes nothing, if its request is malformed or names memory that is
//! not symmetric here. This file needs no endpoint, so that the fuzzer can include it.

use bytemuck::{Pod, Zeroable, pod_read_unaligned};

use super::atomics::Atomic;
use super::memory::{Memory, Place, Use, copy};

/// Long accesses are cut into messages of this size, which overlap on the way.
pub const PIECE_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct AtomicRequest {
    pub place: Place,
    pub atomic: Atomic,
    pub is_answered: u64,
}

/// The `message` is a place, and then the bytes for it.
#[inline]
pub fn put(memory: &Memory, message: &[u8]) -> Option<()> {
    let (place, bytes) = message.split_at_checked(size_of::<Place>())?;
    let at = memory.locate(pod_read_unaligned(place), bytes.len(), Use::Write)?;
    // SAFETY: `locate` has checked the place.
    unsafe { copy(bytes.as_ptr(), at, bytes.len()) };
    Some(())
}

/// Gives `answer` the `length` bytes at `place`.
#[inline]
pub fn get(memory: &Memory, [place, length]: [u64; 2], answer: impl FnOnce(&[u8])) -> Option<()> {
    let length = Some(length).filter(|&it| it <= PIECE_BYTES as u64)? as usize;
    let (mut at, mut word) = (memory.locate(Place(place), length, Use::Read)?, 0_u64);
    // SAFETY: `locate` has checked the place. The program must not change memory that another PE is
    // reading, except for a single word, which is therefore read at once.
    answer(unsafe {
        if length <= size_of_val(&word) {
            copy(at, (&raw mut word).cast(), length);
            at = (&raw mut word).cast();
        }
        std::slice::from_raw_parts(at, length)
    });
    Some(())
}

/// Returns the old value, in as many bytes as the atomic's width.
#[inline]
pub fn atomic(
    memory: &Memory,
    AtomicRequest { place, atomic, .. }: AtomicRequest,
) -> Option<[u8; 8]> {
    let width = Some(atomic.width as usize).filter(|width| matches!(width, 4 | 8))?;
    let at =
        memory.locate(place, width, atomic.wanted()).filter(|at| at.addr() & (width - 1) == 0)?;
    // SAFETY: the place, its width and its alignment have been checked.
    Some(unsafe { atomic.apply(at) })
}
