//! How an algorithm sends and receives.
//!
//! Each algorithm is written once, as an `async fn` of [`Line`]. To send or receive, it puts a [`Step`] in
//! the line's slot and pauses. `Teams` carries the step out, and resumes the algorithm. A blocking call
//! keeps the algorithm on its stack, where it can borrow the caller's buffers. A non-blocking call keeps
//! it in the team's queue.

use std::ops::Deref;
use std::sync::{Mutex, MutexGuard};
use std::task::Poll;

use bytemuck::{Pod, cast_slice, cast_slice_mut, try_cast_slice};

use super::signature::{HEADER_BYTES, Header};
use crate::job::combine::Combine;
use crate::job::error::{Error, Result};
use crate::job::members::Members;
use crate::unwind::lock;

/// How much memory a receive sets aside for bytes that are announced, but have not come.
const MAX_TRUSTED_BYTES: usize = 64 << 20;

#[derive(Clone, Copy)]
pub(super) enum Step {
    Send { to: usize, left: u32 },
    Receive { from: usize },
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
    slot: Mutex<Slot>,
}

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

impl Line {
    pub fn new(members: Members) -> Self {
        Self { members, slot: Mutex::default() }
    }

    #[inline]
    pub(super) fn slot(&self) -> MutexGuard<'_, Slot> {
        lock(&self.slot)
    }

    /// Sends a block to a member.
    pub(super) async fn send<T: Pod>(&self, to: usize, values: &[T]) {
        self.send_elements(to, cast_slice(values), size_of::<T>()).await
    }

    /// Sends a block in pieces of whole elements, if an element fits in a message. The pieces are about
    /// equally long, as the receiver chooses a buffer for each by the length of the last.
    pub(super) async fn send_elements(&self, to: usize, mut block: &[u8], element_bytes: usize) {
        let mut room = self.message_bytes - HEADER_BYTES;
        if block.len() > room && element_bytes <= room {
            let count = block.len() / element_bytes;
            let pieces = count.div_ceil(room / element_bytes);
            room = count.div_ceil(pieces) * element_bytes;
        }
        loop {
            let piece;
            (piece, block) = block.split_at(block.len().min(room));
            self.offer(to, piece, block.len());
            pause().await;
            if block.is_empty() {
                return;
            }
        }
    }

    #[inline]
    fn offer(&self, to: usize, piece: &[u8], left: usize) {
        let slot = &mut *self.slot();
        debug_assert!(slot.step.is_none(), "the previous step has been carried out");
        debug_assert!(to < self.size && HEADER_BYTES + piece.len() <= self.message_bytes);
        slot.outgoing.resize(HEADER_BYTES, 0);
        slot.outgoing.extend_from_slice(piece);
        slot.step = Some(Step::Send { to, left: left.try_into().unwrap_or(u32::MAX) });
    }

    /// Gives `take` each piece of a member's next block, and how many bytes follow it at least.
    /// `take` returns whether the piece fits.
    async fn receive_pieces(
        &self,
        from: usize,
        mut take: impl FnMut(&[u8], usize) -> bool,
    ) -> Result<()> {
        loop {
            self.slot().step = Some(Step::Receive { from });
            pause().await;
            let message = &self.slot().incoming;
            let left = Header::of(message).expect("it was queued by its header").left as usize;
            if !take(&message[HEADER_BYTES..], left) {
                let rank = self.job_ranks[from];
                return Err(Error::Mismatch(format!("rank {rank} sent another number of values")));
            } else if left == 0 {
                return Ok(());
            }
        }
    }

    /// Receives a block that must fill `values`.
    pub(super) async fn receive_into<T: Pod>(&self, from: usize, values: &mut [T]) -> Result<()> {
        let mut room = cast_slice_mut::<T, u8>(values);
        let take = |piece: &[u8], left| {
            let filled = room.split_off_mut(..piece.len());
            filled.map(|it| it.copy_from_slice(piece)).is_some() && room.is_empty() == (left == 0)
        };
        self.receive_pieces(from, take).await
    }

    /// Receives a block of any length.
    pub(super) async fn receive<T: Pod>(&self, from: usize) -> Result<Vec<T>> {
        let (mut values, mut filled) = (Vec::new(), 0);
        let take = |piece: &[u8], left: usize| {
            let elements = |bytes: usize| bytes.div_ceil(size_of::<T>().max(1));
            let count = elements(filled + piece.len());
            // `left` is only the sender's word, so the memory set aside follows what has really come.
            let expected = elements(filled + piece.len() + left.min(filled.max(MAX_TRUSTED_BYTES)));
            if count > values.capacity()
                && values.try_reserve_exact(expected - values.len()).is_err()
            {
                return false;
            }
            if let Ok(whole) = try_cast_slice(piece)
                && filled == size_of_val(&values[..])
            {
                filled += piece.len();
                values.extend_from_slice(whole);
                return true;
            }
            values.resize(count, T::zeroed());
            let room = cast_slice_mut::<T, u8>(&mut values).get_mut(filled..filled + piece.len());
            filled += piece.len();
            room.map(|it| it.copy_from_slice(piece)).is_some()
        };
        self.receive_pieces(from, take).await?;
        Ok(values)
    }

    /// Receives as many bytes as `values` has, and combines them into those.
    pub(super) async fn combine_from(
        &self,
        from: usize,
        mut values: &mut [u8],
        op: &impl Combine,
        is_theirs_first: bool,
    ) -> Result<()> {
        if op.element_bytes() > self.message_bytes - HEADER_BYTES {
            let mut theirs = vec![0; values.len()];
            self.receive_into(from, &mut theirs).await?;
            op.combine(values, &theirs, is_theirs_first);
            return Ok(());
        }
        let take = |piece: &[u8], left| {
            let Some(ours) = values.split_off_mut(..piece.len()) else { return false };
            if !piece.len().is_multiple_of(op.element_bytes()) {
                return false;
            }
            op.combine(ours, piece, is_theirs_first);
            values.is_empty() == (left == 0)
        };
        self.receive_pieces(from, take).await
    }
}
