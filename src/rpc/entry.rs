//! One place in the caller's table of calls.

use std::collections::VecDeque;
use std::time::Instant;

use super::error::{Error, Result};
use crate::{Context, Peer};

/// The low bits of a call's number are its place in the table. The rest count how often that place
/// has been used, so that a late message about an earlier call is not taken for one about this.
pub(super) const PLACE_BITS: u32 = 22;
pub(super) const NO_PLACE: u32 = u32::MAX;
pub(super) const MAX_CALLS: usize = (1 << PLACE_BITS) - 1;
/// The longest result that one cell carries.
pub(super) const SHORT_BYTES: usize = 32;

#[inline]
pub(super) fn place(number: u32) -> usize {
    number as usize & MAX_CALLS
}

pub(super) type Callback = Box<dyn FnOnce(&mut Context) + Send>;

/// `H` is what a ticket holds besides its number.
pub(super) struct CallEntry<H> {
    pub number: u32,
    pub peer: Peer,
    pub procedure: u32,
    /// The server has yet to give its final answer.
    pub is_open: bool,
    /// A ticket still refers to the call.
    pub is_held: bool,
    /// The call has ended for the caller, which can be before the server knows. Unless there is an
    /// error among the extras, it has succeeded.
    pub has_ended: bool,
    pub short_result: [u8; SHORT_BYTES],
    pub short_length: u8,
    pub extras: Option<Box<Extras>>,
    /// While the place is free: the next free place, and what its last ticket held. Reusing that
    /// saves the next ticket two atomic operations.
    pub next_free: u32,
    pub spare_shared: Option<H>,
}

impl<H> CallEntry<H> {
    /// A free place.
    pub fn new(place: u32, peer: Peer) -> Self {
        Self {
            number: place,
            peer,
            procedure: 0,
            is_open: false,
            is_held: false,
            has_ended: false,
            short_result: [0; _],
            short_length: 0,
            extras: None,
            next_free: NO_PLACE,
            spare_shared: None,
        }
    }

    #[inline(always)]
    pub fn set_result(&mut self, value: &[u8]) {
        if let Some(room) = self.short_result.get_mut(..value.len()) {
            room.copy_from_slice(value);
            self.short_length = value.len() as u8;
        } else {
            self.set_long_result(value);
        }
    }

    #[inline(never)]
    pub fn set_long_result(&mut self, value: &[u8]) {
        self.extras.get_or_insert_default().long_result = Some(value.to_vec());
    }

    #[inline(always)]
    pub fn short_result(&self) -> &[u8] {
        &self.short_result[..usize::from(self.short_length).min(SHORT_BYTES)]
    }

    /// How the call ended. An error is given once.
    pub fn take_verdict(&mut self) -> Option<Result<()>> {
        let error = self.extras.as_mut().and_then(|extras| extras.error.take());
        self.has_ended.then(|| error.map_or(Ok(()), Err))
    }

    /// Readies the place for another call, at the head of the `free` list.
    #[inline(always)]
    pub fn vacate(&mut self, free: &mut u32) {
        (self.has_ended, self.is_held, self.short_length) = (false, false, 0);
        self.next_free = std::mem::replace(free, place(self.number) as u32);
        self.number = self.number.wrapping_add(1 << PLACE_BITS);
    }
}

/// What a plain call does not have.
#[derive(Default)]
pub(super) struct Extras {
    pub deadline: Option<Instant>,
    pub callback: Option<Callback>,
    pub stream: Option<Inflow>,
    pub long_result: Option<Vec<u8>>,
    pub error: Option<Error>,
}

#[derive(Default)]
pub(super) struct Inflow {
    pub items: VecDeque<Vec<u8>>,
    pub received: u32,
    /// Items read since credit was last given.
    pub read: u32,
}
