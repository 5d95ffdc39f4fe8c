//! How an algorithm sends and receives.
//!
//! Each algorithm is written once, as an `async fn` of [`Line`]. To send or receive, it puts a [`Step`] in
//! the line's slot and pauses. `Teams` carries the step out, and resumes the algorithm. A blocking call
//! keeps the algorithm on its stack, where it can borrow the caller's buffers. A non-blocking call keeps
//! it in the team's queue.
//!
//! A short block is copied and sent at once. A long one is offered, and moves when its receiver asks for
//! it. So an algorithm that both sends and receives starts its sends first, and finishes them last.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell, RefMut};
use std::ops::Deref;
use std::task::Poll;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::members::Members;
use super::signature::{HEADER_BYTES, Header, IS_OFFER};
use crate::job::combine::Combine;
use crate::job::error::{Error, Result};
use crate::transfer::{Lease, Memory, Offer};

/// A long block is cut into at most so many segments.
pub(super) const MAX_SEGMENTS: usize = 64;
/// In shared memory a segment fits the CPU's cache. Elsewhere it is longer, as each costs a round trip.
const SHARED_SEGMENT_BYTES: usize = 512 << 10;
const SEGMENT_BYTES: usize = 4 << 20;

thread_local! {
    /// Where long operands land. It is kept, as fresh pages cost more than the transfer into them.
    static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// What an algorithm waits for. Each names a member.
pub(super) enum Step {
    /// Send the slot's outgoing message.
    Send(usize),
    Offer(usize, Memory),
    /// Put the member's next message in the slot.
    Receive(usize),
    Fetch(usize, Offer, Memory),
    /// Wait for the end of a transfer.
    Await(usize, Memory),
}

/// Both messages start with a header, or with room for one.
#[derive(Default)]
pub(super) struct Slot {
    pub step: Option<Step>,
    pub outgoing: Vec<u8>,
    pub incoming: Vec<u8>,
}

/// A team's members, and the slot through which its running algorithm reaches them.
pub(in crate::job) struct Line {
    members: Members,
    slot: RefCell<Slot>,
}

// SAFETY: only `Teams` and the algorithms that it resumes use the slot, and so only the one thread that has
// the endpoint. A mutex in its place would take a fifth of a short collective's time.
unsafe impl Sync for Line {}

/// The long sends that have been started, and whom each is to.
#[derive(Default)]
pub(super) struct Sends<'a>(Vec<(usize, Lease<'a>)>);

impl Deref for Line {
    type Target = Members;

    #[inline]
    fn deref(&self) -> &Members {
        &self.members
    }
}

/// Ends the algorithm's turn.
#[inline]
fn pause() -> impl Future<Output = ()> {
    let mut has_paused = false;
    std::future::poll_fn(move |_| match std::mem::replace(&mut has_paused, true) {
        true => Poll::Ready(()),
        false => Poll::Pending,
    })
}

/// Cuts `bytes` into segments of this `length`. An empty block is one segment.
pub(super) fn segments(bytes: &mut [u8], length: usize) -> impl Iterator<Item = &mut [u8]> {
    let empty = bytes.is_empty().then_some(&mut [][..]);
    bytes.chunks_mut(length).chain(empty)
}

impl Line {
    pub fn new(members: Members) -> Self {
        Self { members, slot: RefCell::default() }
    }

    #[inline]
    pub(super) fn slot(&self) -> RefMut<'_, Slot> {
        self.slot.borrow_mut()
    }

    #[inline(always)]
    fn take_step(&self, step: Step) -> impl Future<Output = ()> {
        let earlier = self.slot().step.replace(step);
        debug_assert!(earlier.is_none(), "the previous step has been carried out");
        pause()
    }

    /// How long the segments are in which so many `bytes` are passed on or combined.
    #[inline]
    pub(super) fn segment_bytes(&self, bytes: usize, element_bytes: usize) -> usize {
        let usual = if self.shares_memory { SHARED_SEGMENT_BYTES } else { SEGMENT_BYTES };
        if bytes <= usual {
            return usual;
        }
        bytes.div_ceil(bytes.div_ceil(usual).min(MAX_SEGMENTS)).next_multiple_of(element_bytes)
    }

    /// Starts sending a block to a member.
    #[inline]
    pub(super) fn start_send<'a, T: Pod>(
        &self,
        sends: &mut Sends<'a>,
        to: usize,
        values: &'a [T],
    ) -> impl Future<Output = ()> + use<T> {
        let bytes = cast_slice(values);
        let slot = &mut *self.slot();
        debug_assert!(to < self.size && slot.step.is_none());
        if HEADER_BYTES + bytes.len() <= self.message_bytes {
            slot.outgoing.resize(HEADER_BYTES, 0);
            slot.outgoing.extend_from_slice(bytes);
            slot.step = Some(Step::Send(to));
        } else {
            // SAFETY: it is dropped with the algorithm, which is never leaked.
            let lease = unsafe { Lease::readable(bytes) };
            slot.step = Some(Step::Offer(to, lease.memory()));
            sends.0.push((to, lease));
        }
        pause()
    }

    /// Waits for each of `sends` to end. With short blocks there are none, and this costs next to nothing.
    #[inline]
    pub(super) fn finish(&self, mut sends: Sends<'_>) -> impl Future<Output = ()> {
        let mut ended = 0;
        std::future::poll_fn(move |_| {
            let Some((to, lease)) = sends.0.get(ended) else {
                sends.0.clear();
                return Poll::Ready(());
            };
            ended += 1;
            self.slot().step = Some(Step::Await(*to, lease.memory()));
            Poll::Pending
        })
    }

    /// Sends a block to a member that does not first wait for a send of its own.
    pub(super) async fn send<T: Pod>(&self, to: usize, values: &[T]) {
        let mut sends = Sends::default();
        self.start_send(&mut sends, to, values).await;
        self.finish(sends).await;
    }

    /// Starts sending the operands for a member's [`combine_from`](Self::combine_from).
    pub(super) async fn start_operands<'a>(
        &self,
        sends: &mut Sends<'a>,
        to: usize,
        bytes: &'a [u8],
        op: &impl Combine,
    ) {
        let length = self.segment_bytes(bytes.len(), op.element_bytes());
        for start in (0..bytes.len().max(1)).step_by(length) {
            self.start_send(sends, to, &bytes[start..bytes.len().min(start + length)]).await;
        }
    }

    /// The length of the block that has been received, and its offer if it is not in the slot.
    #[inline(always)]
    fn received(&self, from: usize) -> Result<(usize, Option<Offer>)> {
        self.block_in(&self.slot().incoming, from)
    }

    #[inline]
    fn block_in(&self, message: &[u8], from: usize) -> Result<(usize, Option<Offer>)> {
        let body = &message[HEADER_BYTES..];
        if Header::of(message).is_some_and(|header| !header.has(IS_OFFER)) {
            return Ok((body.len(), None));
        }
        let offer = Offer::decode(body).ok_or_else(|| self.wrong_length(from))?;
        Ok((offer.bytes, Some(offer)))
    }

    #[cold]
    fn wrong_length(&self, from: usize) -> Error {
        Error::Mismatch(format!("rank {} sent another number of values", self.job_rank(from)))
    }

    /// Copies the block that has been received to `place`, which it must fill, or returns its offer.
    #[inline]
    fn land(&self, from: usize, place: &mut [u8]) -> Result<Option<Offer>> {
        let message = &self.slot().incoming;
        match self.block_in(message, from)? {
            (length, _) if length != place.len() => return Err(self.wrong_length(from)),
            (_, None) => place.copy_from_slice(&message[HEADER_BYTES..]),
            (_, offer) => return Ok(offer),
        }
        Ok(None)
    }

    async fn fetch(&self, from: usize, offer: Offer, place: &mut [u8]) {
        // SAFETY: it is dropped with the algorithm, by a thread that has the endpoint.
        let lease = unsafe { Lease::writable(place) };
        self.take_step(Step::Fetch(from, offer, lease.memory())).await;
    }

    /// Receives a block that must fill `values`.
    pub(super) async fn receive_into<T: Pod>(&self, from: usize, values: &mut [T]) -> Result<()> {
        self.take_step(Step::Receive(from)).await;
        if let Some(offer) = self.land(from, cast_slice_mut(values))? {
            self.fetch(from, offer, cast_slice_mut(values)).await;
        }
        Ok(())
    }

    /// Receives a block of any length.
    pub(super) async fn receive<T: Pod>(&self, from: usize) -> Result<Vec<T>> {
        self.take_step(Step::Receive(from)).await;
        let count = self.received(from)?.0.checked_div(size_of::<T>()).unwrap_or(0);
        // Fresh zeroed pages take no memory until bytes land in them, whatever length was offered.
        let mut values = bytemuck::try_zeroed_vec(count).map_err(|()| self.wrong_length(from))?;
        if let Some(offer) = self.land(from, cast_slice_mut(&mut values))? {
            self.fetch(from, offer, cast_slice_mut(&mut values)).await;
        }
        Ok(values)
    }

    /// Receives as many bytes as `values` has, and combines them into those.
    pub(super) fn combine_from(
        &self,
        from: usize,
        values: &mut [u8],
        op: &impl Combine,
        is_theirs_first: bool,
    ) -> impl Future<Output = Result<()>> {
        self.trade(std::iter::empty(), Some(from), values, op, is_theirs_first)
    }

    /// Sends `values` to the members `to`, and combines into them what the member `from` sends.
    pub(super) async fn trade(
        &self,
        to: impl Iterator<Item = usize> + Clone,
        from: Option<usize>,
        values: &mut [u8],
        op: &impl Combine,
        is_theirs_first: bool,
    ) -> Result<()> {
        let length = self.segment_bytes(values.len(), op.element_bytes());
        for ours in segments(values, length) {
            let mut sends = Sends::default();
            for member in to.clone() {
                self.start_send(&mut sends, member, ours).await;
            }
            let Some(from) = from else {
                self.finish(sends).await;
                continue;
            };
            self.take_step(Step::Receive(from)).await;
            if matches!(self.received(from)?, (length, None) if length == ours.len()) {
                self.finish(sends).await;
                op.combine(ours, &self.slot().incoming[HEADER_BYTES..], is_theirs_first);
                continue;
            }
            // An exit handler runs after its thread has lost its variables.
            let mut scratch = SCRATCH.try_with(Cell::take).unwrap_or_default();
            scratch.resize(scratch.len().max(ours.len()), 0);
            if let Some(offer) = self.land(from, &mut scratch[..ours.len()])? {
                self.fetch(from, offer, &mut scratch[..ours.len()]).await;
            }
            self.finish(sends).await;
            op.combine(ours, &scratch[..ours.len()], is_theirs_first);
            if scratch.len() <= SEGMENT_BYTES {
                _ = SCRATCH.try_with(|kept| kept.set(scratch));
            }
        }
        Ok(())
    }
}
