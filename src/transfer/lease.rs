//! The memory at one end of a transfer, which stays its owner's.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::sync::{Arc, Mutex};

use super::offer::Source;
use crate::Borrowed;
use crate::unwind::lock;

/// How a transfer has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The receiver has the bytes.
    Done,
    /// The receiver does not want the bytes.
    Declined,
    /// The other end has cancelled or gone, or has refused a request.
    Failed,
}

/// The owner's hold on a transfer's memory. Dropping it takes the memory back, and cancels the transfer.
pub(crate) struct Lease<'a>(Memory, PhantomData<&'a mut [u8]>);

/// The transfer's hold on that memory.
#[derive(Clone)]
pub(crate) struct Memory(Arc<Shared>);

struct Shared {
    length: usize,
    is_writable: bool,
    /// It is cleared when the memory is taken back, so that a neighbour who reads it can tell.
    ticket: AtomicU64,
    state: Mutex<LeaseState>,
}

struct LeaseState {
    /// It is `None` once the memory has been taken back.
    bytes: Option<NonNull<[u8]>>,
    /// The pieces that the endpoint may still be sending, oldest first.
    pieces: VecDeque<Borrowed<'static>>,
    outcome: Option<Outcome>,
}

// SAFETY: the pointer stands for a slice of bytes.
unsafe impl Send for LeaseState {}

impl<'a> Lease<'a> {
    /// # Safety
    /// It must be dropped before the memory is changed or freed, and not leaked.
    pub unsafe fn readable(bytes: &'a [u8]) -> Self {
        Self::new(bytes.into(), false)
    }

    /// # Safety
    /// As for [`Self::readable`]. Nothing else may use the memory until then. If the transfer has not ended,
    /// no other thread may be polling its endpoint at the drop.
    pub unsafe fn writable(bytes: &'a mut [u8]) -> Self {
        Self::new(bytes.into(), true)
    }

    fn new(bytes: NonNull<[u8]>, is_writable: bool) -> Self {
        let state = LeaseState { bytes: Some(bytes), pieces: VecDeque::new(), outcome: None };
        let shared =
            Shared { length: bytes.len(), is_writable, ticket: 0.into(), state: Mutex::new(state) };
        Self(Memory(Arc::new(shared)), PhantomData)
    }

    pub fn memory(&self) -> Memory {
        self.0.clone()
    }

    pub fn outcome(&self) -> Option<Outcome> {
        self.0.outcome()
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let shared = &self.0.0;
        shared.ticket.store(0, Ordering::Relaxed);
        // A neighbour must see that before it sees any change to the memory.
        fence(Ordering::SeqCst);
        let mut state = lock(&shared.state);
        state.bytes = None;
        state.pieces.clear();
    }
}

impl Memory {
    pub fn outcome(&self) -> Option<Outcome> {
        lock(&self.0.state).outcome
    }

    pub(super) fn len(&self) -> usize {
        self.0.length
    }

    pub(super) fn is_cancelled(&self) -> bool {
        lock(&self.0.state).bytes.is_none()
    }

    /// Notes the outcome, and returns whether the owner still waits for it.
    pub(super) fn finish(&self, outcome: Outcome) -> bool {
        let mut state = lock(&self.0.state);
        debug_assert!(state.outcome.is_none(), "a transfer ends once");
        state.outcome = Some(outcome);
        state.bytes.is_some()
    }

    /// Lets a neighbour read the memory.
    pub(super) fn source(&self) -> Source {
        let state = lock(&self.0.state);
        let ticket = crate::random::rng().u64(1..);
        self.0.ticket.store(if state.bytes.is_some() { ticket } else { 0 }, Ordering::Release);
        Source {
            process: std::process::id().into(),
            address: state
                .bytes
                .map_or(0, |bytes| bytes.cast::<u8>().expose_provenance().get() as u64),
            ticket,
            ticket_address: self.0.ticket.as_ptr().expose_provenance() as u64,
        }
    }

    /// Has `post` queue up to `most` bytes from `start` on, and returns how many, unless cancelled.
    pub(super) fn send(
        &self,
        start: usize,
        most: usize,
        post: impl FnOnce(&Borrowed<'_>) -> crate::Result<()>,
    ) -> Option<crate::Result<usize>> {
        let mut state = lock(&self.0.state);
        let length = most.min(self.0.length - start);
        // SAFETY: the lease is there, and drops the piece before it ends.
        let piece = unsafe { Borrowed::new(&state.bytes?.as_ref()[start..][..length]) };
        let posted = post(&piece);
        state.forget_free_pieces();
        if posted.is_ok() {
            state.pieces.push_back(piece);
        }
        Some(posted.map(|()| length))
    }

    /// Whether the endpoint needs none of the memory any more.
    pub(super) fn is_free(&self) -> bool {
        let mut state = lock(&self.0.state);
        state.forget_free_pieces();
        state.pieces.is_empty()
    }

    /// The memory to fill, unless cancelled.
    #[inline]
    pub(super) fn place(&mut self) -> Option<&mut [u8]> {
        let mut bytes = lock(&self.0.state).bytes.filter(|_| self.0.is_writable)?;
        // SAFETY: the lease is there. This borrow is part of a poll, during which it is not dropped.
        Some(unsafe { bytes.as_mut() })
    }
}

impl LeaseState {
    fn forget_free_pieces(&mut self) {
        while self.pieces.front().is_some_and(Borrowed::is_free) {
            self.pieces.pop_front();
        }
    }
}
