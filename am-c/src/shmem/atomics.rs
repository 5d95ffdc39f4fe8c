//! Atomic operations. A PE's own, its neighbours' and those that come by message are all the CPU's, so they agree.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use amcell::splitc;
use bytemuck::{Pod, pod_read_unaligned};

use super::memory::Use;

// As in `shmem.c`.
const FETCH: u32 = 0;
pub const SWAP: u32 = 1;
pub const COMPARE_SWAP: u32 = 2;
pub const ADD: u32 = 3;
const AND: u32 = 4;
pub const OR: u32 = 5;

/// Values are the first `width` bytes of their arrays.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Atomic {
    pub operation: u32,
    /// 4 or 8.
    pub width: u32,
    pub value: [u8; 8],
    pub condition: [u8; 8],
}

impl Atomic {
    /// What its word must allow. Only a fetch leaves the word alone.
    #[inline]
    pub fn wanted(&self) -> Use {
        if self.operation == FETCH { Use::Read } else { Use::Write }
    }

    /// The same, for a `T` of its width.
    #[inline]
    pub fn typed<T: Pod>(&self) -> splitc::Atomic<T> {
        let value = pod_read_unaligned(&self.value[..size_of::<T>()]);
        let condition = pod_read_unaligned(&self.condition[..size_of::<T>()]);
        match self.operation {
            FETCH => splitc::Atomic::Fetch,
            SWAP => splitc::Atomic::Swap(value),
            COMPARE_SWAP => splitc::Atomic::CompareAndSwap([condition, value]),
            ADD => splitc::Atomic::Add(value),
            AND => splitc::Atomic::And(value),
            OR => splitc::Atomic::Or(value),
            _ => splitc::Atomic::Xor(value),
        }
    }

    /// Returns the old value.
    ///
    /// # Safety
    /// `at` must be valid and aligned for the width.
    #[inline]
    pub unsafe fn apply(&self, at: *mut u8) -> [u8; 8] {
        let mut old = [0; 8];
        macro_rules! apply {
            ($atomic:ty, $bytes:literal) => {{
                // SAFETY: the caller vouches for it.
                let word = unsafe { <$atomic>::from_ptr(at.cast()) };
                let [value, condition] =
                    [&self.value, &self.condition].map(|it| pod_read_unaligned(&it[..$bytes]));
                let found = match self.operation {
                    FETCH => word.load(SeqCst),
                    SWAP => word.swap(value, SeqCst),
                    COMPARE_SWAP => word
                        .compare_exchange(condition, value, SeqCst, SeqCst)
                        .unwrap_or_else(|it| it),
                    ADD => word.fetch_add(value, SeqCst),
                    AND => word.fetch_and(value, SeqCst),
                    OR => word.fetch_or(value, SeqCst),
                    _ => word.fetch_xor(value, SeqCst),
                };
                old[..$bytes].copy_from_slice(&found.to_ne_bytes());
            }};
        }
        if self.width == 4 {
            apply!(AtomicU32, 4)
        } else {
            apply!(AtomicU64, 8)
        }
        old
    }
}
