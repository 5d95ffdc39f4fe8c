//! Requests that wait for the next flush.

use crate::endpoint::args::Args;
use crate::endpoint::payload::{Payload, push_payload};
use crate::peer::Peer;
use crate::pool::Pool;
use crate::proto::Messages;
use crate::wire::cell::{Cell, Kind, PAYLOAD_BYTES};
use crate::wire::push_message;

/// A peer keeps a buffer up to this size, so that a round trip need not fetch one.
const KEPT_CELLS: usize = 4;
/// The room that all spare buffers together may have: about 2 MiB.
const MAX_SPARE_CELLS: usize = 40_000;

/// One peer's staged requests.
#[derive(Default)]
pub(in crate::endpoint) struct Staged {
    messages: Messages,
    /// Another request can be staged with no further check while the short ones have fewer cells
    /// than this.
    quota: usize,
}

impl Staged {
    #[inline(always)]
    pub fn messages(&self) -> &Messages {
        &self.messages
    }

    #[inline(always)]
    pub fn is_within_quota(&self) -> bool {
        self.messages.cells.len() < self.quota
    }

    /// Cuts the quota down, so that the request after the next is checked again.
    pub fn allow_one(&mut self) {
        self.quota = self.messages.cells.len() + 1;
    }

    /// Stages a one-cell request that is [within the quota](Self::is_within_quota).
    #[inline(always)]
    pub fn push(&mut self, handler: u32, bytes: &[u8]) {
        push_message(&mut self.messages.cells, Kind::Request, handler, bytes);
    }

    /// Stages the one-cell requests at the start of `all`, within the quota and up to `most` cells.
    /// Returns the first that it did not stage. `count` is told how many it did, even if the
    /// iterator panics.
    #[inline]
    pub fn push_short<'a, A: Args + ?Sized>(
        &mut self,
        handler: u32,
        all: &mut impl Iterator<Item = A::Value<'a>>,
        most: usize,
        count: impl FnMut(usize),
    ) -> Option<A::Value<'a>> {
        /// Holds the vector in a local, where its length can stay in a register.
        struct LocalCells<'a, F: FnMut(usize)> {
            home: &'a mut Vec<Cell>,
            cells: Vec<Cell>,
            before: usize,
            count: F,
        }
        impl<F: FnMut(usize)> Drop for LocalCells<'_, F> {
            #[inline(always)]
            fn drop(&mut self) {
                (self.count)(self.cells.len() - self.before);
                *self.home = std::mem::take(&mut self.cells);
            }
        }
        let home = &mut self.messages.cells;
        let most = most.min(self.quota).min(home.capacity());
        let mut local = LocalCells { before: home.len(), cells: std::mem::take(home), home, count };
        loop {
            let args = all.next()?;
            let bytes = A::as_bytes(&args);
            if local.cells.len() >= most || bytes.len() > PAYLOAD_BYTES {
                return Some(args);
            }
            push_message(&mut local.cells, Kind::Request, handler, bytes);
        }
    }
}

/// Which peers have staged requests, and the buffers that peers take turns to use for them.
pub(in crate::endpoint) struct Staging {
    peers: Vec<Peer>,
    spare: Vec<Vec<Cell>>,
    spare_cells: usize,
    pool: Pool,
}

impl Staging {
    pub fn new(pool: Pool) -> Self {
        Self { peers: Vec::new(), spare: Vec::new(), spare_cells: 0, pool }
    }

    #[inline(always)]
    pub fn peers(&self) -> &[Peer] {
        &self.peers
    }

    /// Lets `peer` stage one more request, and then others until it has `cells` staged. That one
    /// request must follow.
    #[inline]
    pub fn set_quota(&mut self, peer: Peer, staged: &mut Staged, cells: usize) {
        let Staged { messages, quota } = staged;
        *quota = messages.cells.len() + cells.saturating_sub(messages.len()).max(1);
        if messages.len() == 0 {
            if messages.cells.capacity() == 0 {
                messages.cells = self.spare.pop().unwrap_or_default();
                self.spare_cells -= messages.cells.capacity();
            }
            self.peers.push(peer);
        }
    }

    /// As [`Staged::push`], for a request of any length.
    #[inline(never)]
    pub fn push_payload(&self, staged: &mut Staged, handler: u32, payload: impl Payload) {
        let Staged { messages, quota } = staged;
        let end = *quota + messages.len() - messages.cells.len();
        push_payload(messages, (Kind::Request, handler), payload, &self.pool);
        *quota = end.saturating_sub(messages.len() - messages.cells.len());
    }

    /// Takes a peer off the list. Its requests must then be [handed over](Self::hand_over).
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Peer> {
        self.peers.pop()
    }

    /// Lends a peer's requests to `queue`, which must leave them empty.
    #[inline(always)]
    pub fn hand_over<R>(
        &mut self,
        staged: &mut Staged,
        queue: impl FnOnce(&mut Messages) -> R,
    ) -> R {
        let outcome = queue(&mut staged.messages);
        debug_assert_eq!(staged.messages.len(), 0);
        staged.quota = 0;
        if staged.messages.cells.capacity() > KEPT_CELLS {
            self.recycle(std::mem::take(&mut staged.messages.cells));
        }
        outcome
    }

    fn recycle(&mut self, buffer: Vec<Cell>) {
        if self.spare_cells + buffer.capacity() <= MAX_SPARE_CELLS {
            self.spare_cells += buffer.capacity();
            self.spare.push(buffer);
        }
    }
}
