//! How a reduction combines values, whose type may be known only at run time.

use std::marker::PhantomData;

use bytemuck::{Pod, bytes_of, pod_read_unaligned};

/// The operation of an [untyped](super::Untyped) reduction. It must be associative.
pub trait Combine {
    /// The size of one element.
    fn element_bytes(&self) -> usize;

    /// Replaces each element of `ours` by its combination with that of `theirs`, which is the left operand
    /// if `is_theirs_first`. Both have the same whole number of elements, and need not be aligned.
    fn combine(&self, ours: &mut [u8], theirs: &[u8], is_theirs_first: bool);
}

/// A function of two values.
pub(super) struct Typed<T, F>(F, PhantomData<fn(T)>);

impl<T: Pod, F: Fn(T, T) -> T> Typed<T, F> {
    #[inline]
    pub fn new(op: F) -> Self {
        Self(op, PhantomData)
    }
}

impl<T: Pod, F: Fn(T, T) -> T> Combine for Typed<T, F> {
    #[inline]
    fn element_bytes(&self) -> usize {
        size_of::<T>()
    }

    #[inline]
    fn combine(&self, ours: &mut [u8], theirs: &[u8], is_theirs_first: bool) {
        if is_theirs_first {
            for_each_pair(ours, theirs, |ours, theirs| self.0(theirs, ours));
        } else {
            for_each_pair(ours, theirs, &self.0);
        }
    }
}

#[inline]
fn for_each_pair<T: Pod>(ours: &mut [u8], theirs: &[u8], op: impl Fn(T, T) -> T) {
    debug_assert_eq!(ours.len(), theirs.len());
    let size = size_of::<T>().max(1);
    for (ours, theirs) in ours.chunks_exact_mut(size).zip(theirs.chunks_exact(size)) {
        let combined = op(pod_read_unaligned(ours), pod_read_unaligned(theirs));
        ours.copy_from_slice(bytes_of(&combined));
    }
}
