//! What shared memory carries in place of datagrams: the words that the protocol and that transport
//! have in common.
//!
//! A ring loses nothing, damages nothing and keeps order. So a record has no checksum and no link
//! cell, nothing is ever sent again, and a long message travels as its bytes.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::num::NonZeroU32;
use std::sync::atomic::AtomicU64;

use crate::wire::cell::Cell;
use crate::wire::{Acks, Fragment};

/// Names the pair of rings to one neighbour.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RingId(pub NonZeroU32);

/// Whom a record is for, and where its sender stands.
#[derive(Clone, Copy)]
pub(crate) struct Label {
    /// The connection ID that the receiver chose.
    pub connection: u64,
    pub channel: u32,
    /// The low bits of the number of the record's first cell.
    pub number: u16,
    /// A ring carries 16 bits of each field, which is enough as its windows do not grow.
    pub acks: Acks,
}

/// A record that has been read. The neighbour may have written anything.
pub(crate) struct Record<'a> {
    pub label: Label,
    pub content: Content<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Content<'a> {
    /// Cells of one lane, which have been copied out. An acknowledgement alone has none.
    Cells(&'a [Cell]),
    Fragment(Fragment<SharedBytes<'a>>),
}

/// Bytes that another process can change at any time. They can only be copied, and whatever is
/// concluded from them must be concluded from the copy.
#[derive(Clone, Copy)]
pub(crate) struct SharedBytes<'a> {
    start: *const u8,
    length: usize,
    memory: PhantomData<&'a [AtomicU64]>,
}

impl<'a> SharedBytes<'a> {
    /// The first `length` bytes of `words`, if they have that many.
    #[inline]
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    pub fn new(words: &'a [AtomicU64], length: usize) -> Option<Self> {
        let start = words.as_ptr().cast();
        (length <= size_of_val(words)).then_some(Self { start, length, memory: PhantomData })
    }

    #[inline]
    pub fn len(self) -> usize {
        self.length
    }

    #[inline]
    pub fn split_at(self, middle: usize) -> (Self, Self) {
        assert!(middle <= self.length);
        let start = self.start.wrapping_add(middle);
        let length = self.length - middle;
        (Self { length: middle, ..self }, Self { start, length, ..self })
    }

    #[inline]
    pub fn copy_to(self, to: &mut [u8]) {
        assert_eq!(to.len(), self.length);
        // SAFETY: both have this length, and a `&mut` cannot overlap the borrowed words. A write by
        // the other process changes only which bytes are copied, and any bytes are valid.
        unsafe { self.start.copy_to_nonoverlapping(to.as_mut_ptr(), self.length) }
    }

    #[inline]
    pub fn append_to(self, to: &mut Vec<u8>) {
        let room = &mut to.spare_capacity_mut()[..self.length];
        // SAFETY: as in `copy_to`. The copy fills the bytes that the vector then counts.
        unsafe {
            self.start.copy_to_nonoverlapping(room.as_mut_ptr().cast(), self.length);
            to.set_len(to.len() + self.length);
        }
    }
}

/// Copies `bytes` to the start of `words`, which are shared with another process.
#[inline]
#[cfg(target_os = "linux")]
pub(crate) fn copy_into_shared(words: &[AtomicU64], bytes: &[u8]) {
    assert!(bytes.len() <= size_of_val(words));
    // SAFETY: there is room, atomics may be written through a shared reference, and only the thread
    // that holds the engine's lock reaches them in this process.
    unsafe { bytes.as_ptr().copy_to_nonoverlapping(words.as_ptr().cast_mut().cast(), bytes.len()) }
}
