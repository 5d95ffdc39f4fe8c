//! The memory that a tagged message is sent from, or lands in.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use bytemuck::Pod;

use super::envelope::Envelope;
use crate::job::delivery::Delivery;
use crate::job::error::Result;

pub(in crate::job) enum Buffer {
    Lent(Lent),
    Owned(Box<dyn Owned>),
}

/// A blocking call's slice. It must be in the endpoint's state for a message to land in it.
pub(in crate::job) struct Lent {
    bytes: NonNull<[u8]>,
    is_writable: bool,
}

// SAFETY: it stands for a slice of bytes.
unsafe impl Send for Lent {}

impl Lent {
    /// # Safety
    /// It must be dropped before the borrow of `bytes` ends.
    pub unsafe fn readable(bytes: &[u8]) -> Self {
        Self { bytes: bytes.into(), is_writable: false }
    }

    /// # Safety
    /// As for [`Self::readable`], and nothing else may use `bytes` until then.
    pub unsafe fn writable(bytes: &mut [u8]) -> Self {
        Self { bytes: bytes.into(), is_writable: true }
    }
}

/// A non-blocking call's vector, whatever its elements.
pub(in crate::job) trait Owned: Send {
    fn bytes(&mut self) -> &mut [u8];

    /// Makes room for `count` values, and need not keep the old ones. Returns false if memory is short.
    fn resize(&mut self, count: usize) -> bool;

    fn finish(self: Box<Self>, outcome: Result<Envelope>);
}

/// The vector, and how the call's result is made of it.
struct Vector<T, R>(Vec<T>, fn(Vec<T>, Envelope) -> R, Delivery<R>);

impl<T: Pod + Send, R: Send> Owned for Vector<T, R> {
    fn bytes(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }

    fn resize(&mut self, count: usize) -> bool {
        if count <= self.0.capacity() {
            self.0.resize(count, T::zeroed());
            return true;
        }
        // Fresh zeroed pages take no memory until bytes land in them, whatever length was offered.
        bytemuck::try_zeroed_vec(count).map(|fresh| self.0 = fresh).is_ok()
    }

    fn finish(self: Box<Self>, outcome: Result<Envelope>) {
        let Self(values, result, delivery) = *self;
        delivery.give(outcome.map(|envelope| result(values, envelope)));
    }
}

impl Buffer {
    pub fn owned<T: Pod + Send, R: Send + 'static>(
        values: Vec<T>,
        result: fn(Vec<T>, Envelope) -> R,
        delivery: Delivery<R>,
    ) -> Self {
        Self::Owned(Box::new(Vector(values, result, delivery)))
    }

    #[inline]
    pub(super) fn bytes(&mut self) -> &[u8] {
        match self {
            // SAFETY: the slice is still borrowed, as the maker of the `Lent` has promised.
            Self::Lent(lent) => unsafe { lent.bytes.as_ref() },
            Self::Owned(owned) => owned.bytes(),
        }
    }

    #[inline]
    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            // SAFETY: as above, and this borrow is exclusive.
            Self::Lent(Lent { bytes, is_writable: true }) => unsafe { bytes.as_mut() },
            Self::Lent(_) => &mut [],
            Self::Owned(owned) => owned.bytes(),
        }
    }
}
