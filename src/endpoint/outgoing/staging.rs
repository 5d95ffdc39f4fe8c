//! Requests that wait for the next flush, already cut into cells.

use crate::endpoint::args::Args;
use crate::peer::Peer;
use crate::runtime::Pool;
use crate::wire::cell::{Cell, Kind, PAYLOAD_BYTES};
use crate::wire::{cells_for, push_message};

/// A peer keeps a buffer up to this size, so that a round trip need not fetch one.
const KEPT_CELLS: usize = 4;
/// The room that all spare buffers together may have: about 2 MiB.
const MAX_SPARE_CELLS: usize = 40_000;

/// One peer's staged requests.
#[derive(Default)]
pub(in crate::endpoint) struct Staged {
    cells: Vec<Cell>,
    /// Another request can be staged with no further check while there are fewer cells than this.
    quota: usize,
}

impl Staged {
    #[inline(always)]
    pub fn cells(&self) -> &[Cell] {
        &self.cells
    }

    #[inline(always)]
    pub fn is_within_quota(&self) -> bool {
        self.cells.len() < self.quota
    }

    /// Stages a request that is [within the quota](Self::is_within_quota).
    #[inline(always)]
    pub fn push(&mut self, handler: u32, bytes: &[u8]) {
        push_message(&mut self.cells, Kind::Request, handler, bytes);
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
        let (most, cells) = (most.min(self.quota), std::mem::take(&mut self.cells));
        let mut local = LocalCells { before: cells.len(), cells, home: &mut self.cells, count };
        loop {
            let args = all.next()?;
            let bytes = A::as_bytes(&args);
            if local.cells.len() >= most.min(local.cells.capacity()) || bytes.len() > PAYLOAD_BYTES
            {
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
    pool: Pool<Cell>,
}

impl Staging {
    pub fn new(pool: Pool<Cell>) -> Self {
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
        staged.quota = cells.max(staged.cells.len() + 1);
        if staged.cells.is_empty() {
            if staged.cells.capacity() == 0 {
                staged.cells = self.spare.pop().unwrap_or_default();
                self.spare_cells -= staged.cells.capacity();
            }
            self.peers.push(peer);
        } else {
            // Posts beyond the window come through here one by one, and can add up to a large
            // buffer.
            self.pool.reserve(&mut staged.cells, 1);
        }
    }

    /// As [`Staged::push`], for a request that may need a large buffer.
    #[inline(never)]
    pub fn push_long(&self, staged: &mut Staged, handler: u32, bytes: &[u8]) {
        self.pool.reserve(&mut staged.cells, cells_for(bytes.len()));
        staged.push(handler, bytes);
    }

    /// Takes a peer off the list. Its requests must then be [handed over](Self::hand_over).
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Peer> {
        self.peers.pop()
    }

    /// Lends a peer's cells to `queue`, which must leave the vector empty.
    #[inline(always)]
    pub fn hand_over<R>(
        &mut self,
        staged: &mut Staged,
        queue: impl FnOnce(&mut Vec<Cell>) -> R,
    ) -> R {
        let outcome = queue(&mut staged.cells);
        staged.quota = 0;
        if staged.cells.capacity() > KEPT_CELLS {
            self.recycle(std::mem::take(&mut staged.cells));
        }
        outcome
    }

    fn recycle(&mut self, mut buffer: Vec<Cell>) {
        self.pool.reclaim(&mut buffer);
        if buffer.capacity() > 0 && self.spare_cells + buffer.capacity() <= MAX_SPARE_CELLS {
            self.spare_cells += buffer.capacity();
            self.spare.push(buffer);
        }
    }
}
