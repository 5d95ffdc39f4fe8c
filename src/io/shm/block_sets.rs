//! Which set of [blocks](super::blocks) a neighbour's long messages cross in.
//!
//! A neighbour can read all of a set, so each has its own. Only an endpoint that trusts its neighbours
//! has a common set, so that a job's memory grows with its ranks and not with their pairs. A set is made
//! at the first long message, by when the neighbour is known to be the peer.

use std::os::fd::{AsFd, OwnedFd};

use super::blocks::{Blocks, Loan};
use super::neighbour::Neighbour;
use super::neighbours::place_of;
use crate::logging::log_later;
use crate::record::RingId;

pub(super) struct BlockSets {
    is_common: bool,
    /// By the neighbour's place. A common set is the first.
    sets: Vec<Option<Blocks>>,
    /// The file of a common set, for later neighbours.
    common_file: Option<OwnedFd>,
    /// The set that was used last.
    last: usize,
    holds_memory: bool,
}

impl BlockSets {
    pub fn new(is_common: bool) -> Self {
        Self { is_common, sets: Vec::new(), common_file: None, last: 0, holds_memory: false }
    }

    pub fn is_common(&self) -> bool {
        self.is_common
    }

    #[inline(always)]
    fn index(&self, id: RingId) -> usize {
        if self.is_common { 0 } else { place_of(id) }
    }

    /// Gives `neighbour` the set for its rings `id`. If that cannot be made, everything goes through
    /// the ring, and long messages are slower.
    #[cold]
    pub fn offer(&mut self, id: RingId, neighbour: &mut Neighbour) {
        neighbour.was_offered_blocks = true;
        if let Some(file) = &self.common_file {
            return neighbour.offer_blocks(file.as_fd());
        }
        let (file, blocks) = match Blocks::new(self.is_common) {
            Ok(made) => made,
            Err(error) => return log_later!(Debug, "no shared blocks for long messages: {error}"),
        };
        neighbour.offer_blocks(file.as_fd());
        let index = self.index(id);
        self.sets.resize_with(self.sets.len().max(index + 1), || None);
        self.sets[index] = Some(blocks);
        self.common_file = self.is_common.then_some(file);
    }

    /// The set for the rings `id`, which is about to be used.
    #[inline]
    pub fn of(&mut self, id: RingId) -> Option<&mut Blocks> {
        self.last = self.index(id);
        self.holds_memory = !self.is_common;
        self.last_used()
    }

    #[inline(always)]
    pub fn last_used(&mut self) -> Option<&mut Blocks> {
        self.sets.get_mut(self.last)?.as_mut()
    }

    /// Whether a [sweep](Self::sweep) may have memory to give back.
    pub fn needs_sweep(&self) -> bool {
        self.holds_memory
    }

    pub fn sweep(&mut self, mut is_over: impl FnMut(&Loan) -> bool) {
        if std::mem::take(&mut self.holds_memory) {
            for set in self.sets.iter_mut().flatten() {
                self.holds_memory |= set.sweep(&mut is_over);
            }
        }
    }

    /// Drops the set that was only for the rings `id`.
    pub fn remove(&mut self, id: RingId) {
        if !self.is_common
            && let Some(set) = self.sets.get_mut(place_of(id))
        {
            *set = None;
        }
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.is_common);
    }
}
