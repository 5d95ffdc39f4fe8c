//! Sending from memory that the program only borrows.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};

use bytes::Bytes;

use crate::unwind::lock;

/// What a queued message reads. The lock keeps the borrow from ending in the middle of a read.
pub(crate) type Source = Arc<Mutex<Bytes>>;

/// A slice that messages are sent from with no copy, as a [`Payload`](crate::Payload).
///
/// Keep it until [`is_free`](Self::is_free), which a request is once it has been confirmed. If it is
/// dropped sooner, the bytes are copied then, and the messages still arrive whole.
#[derive(Debug)]
pub struct Borrowed<'a> {
    bytes: &'a [u8],
    source: Source,
}

impl<'a> Borrowed<'a> {
    /// # Safety
    /// The result must be dropped before the borrow ends, and not leaked as by [`std::mem::forget`].
    pub unsafe fn new(bytes: &'a [u8]) -> Self {
        // SAFETY: the reference stays in `source`, from which the drop removes it.
        let unbounded: &'static [u8] = unsafe { &*std::ptr::from_ref(bytes) };
        Self { bytes, source: Arc::new(Mutex::new(Bytes::from_static(unbounded))) }
    }

    /// Whether no endpoint needs the bytes any more.
    pub fn is_free(&self) -> bool {
        Arc::strong_count(&self.source) == 1
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        self.bytes
    }

    pub(crate) fn source(&self) -> Source {
        Arc::clone(&self.source)
    }
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        if Arc::get_mut(&mut self.source).is_none() {
            let copy = Bytes::copy_from_slice(self.bytes);
            *lock(&self.source) = copy;
        }
    }
}
