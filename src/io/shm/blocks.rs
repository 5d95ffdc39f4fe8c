//! The blocks that carry what is too long for a ring.
//!
//! The owner of a set of blocks lends one with an entry in a ring, and has it back when that entry has
//! been released.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};

use super::ring::SLOT_WORDS;
use crate::mapping::Mapping;
use crate::record::RingId;

/// A neighbour copies one block out while the next is copied in.
pub(super) const BLOCK_BYTES: usize = 16 << 10;
const BLOCKS: usize = 64;
const WORDS: usize = BLOCKS * BLOCK_BYTES / 8;
/// Asking which blocks have been read costs a cache miss, so it waits until this many are out.
/// Those few are then used over and over, and stay in the caches.
const WARM_BLOCKS: usize = 8;

/// Sweeps without a long message, after which a set gives its memory back.
const IDLE_SWEEPS: u32 = 10;

pub(super) struct Blocks {
    mapping: Mapping,
    free: Vec<u8>,
    loans: Vec<Loan>,
    /// How many bytes of the next block are worth [claiming](Self::claim_next).
    to_claim: usize,
    /// How many sweeps there have been since the last loan, or `None` if no block holds memory.
    idle_sweeps: Option<u32>,
}

pub(super) struct Loan {
    pub block: u8,
    pub ring: RingId,
    /// Where in that ring the entry ends that names the block.
    pub position: u64,
}

/// Why there is no block for a neighbour.
pub(super) enum Shortage {
    /// It has half of them, and must read those first.
    Behind,
    /// Others have them. That must not hold this one up.
    Taken,
}

impl Blocks {
    /// Makes a set and its file. Neighbours that share a set must not be able to write to it, and then
    /// the kernel does not let its memory be given back either.
    pub fn new(is_common: bool) -> io::Result<(OwnedFd, Self)> {
        let create = if is_common { Mapping::create_read_only_for_others } else { Mapping::create };
        let (file, mapping) = create(WORDS)?;
        let free = (0..BLOCKS as u8).rev().collect();
        Ok((file, Self { mapping, free, loans: Vec::new(), to_claim: 0, idle_sweeps: None }))
    }

    /// Gives the memory back if no block has been lent for a while, and none is still being read. Returns
    /// whether it holds any.
    pub fn sweep(&mut self, is_over: impl FnMut(&Loan) -> bool) -> bool {
        let Some(sweeps) = &mut self.idle_sweeps else { return false };
        *sweeps = sweeps.saturating_add(1);
        if *sweeps >= IDLE_SWEEPS && self.loans.iter().all(is_over) {
            self.mapping.give_back(0..WORDS);
            self.idle_sweeps = None;
            self.to_claim = 0;
        }
        self.idle_sweeps.is_some()
    }

    /// A block for the reader of `ring`, which stays free until it is [lent](Self::lend).
    pub fn next_for(
        &mut self,
        ring: RingId,
        is_over: impl FnMut(&Loan) -> bool,
    ) -> Result<u8, Shortage> {
        self.collect(is_over);
        if self.loans.iter().filter(|loan| loan.ring == ring).count() >= BLOCKS / 2 {
            return Err(Shortage::Behind);
        }
        self.free.last().copied().ok_or(Shortage::Taken)
    }

    pub fn words(&self, block: u8) -> &[AtomicU64] {
        block_in(&self.mapping, block).expect("it is one of our own")
    }

    fn collect(&mut self, mut is_over: impl FnMut(&Loan) -> bool) {
        if self.loans.len() >= WARM_BLOCKS {
            self.free
                .extend(self.loans.extract_if(.., |loan| is_over(loan)).map(|loan| loan.block));
        }
    }

    /// Uses a wait to ready the next block for a piece as long as the last. The cache of whoever
    /// read that block still has it, and taking it from there is the slow part of a copy.
    #[inline]
    pub fn claim_next(&mut self, is_over: impl FnMut(&Loan) -> bool) {
        if self.to_claim > 0 {
            self.collect(is_over);
            let words = std::mem::take(&mut self.to_claim).div_ceil(8);
            let lines = self.free.last().map_or(&[][..], |&block| &self.words(block)[..words]);
            lines.iter().step_by(SLOT_WORDS).for_each(|word| word.store(0, Ordering::Relaxed));
        }
    }

    /// Notes that `bytes` of the next block have been written for a neighbour.
    pub fn lend(&mut self, loan: Loan, bytes: usize) {
        self.to_claim = bytes.min(BLOCK_BYTES);
        self.idle_sweeps = Some(0);
        let block = self.free.pop();
        debug_assert_eq!(block, Some(loan.block));
        self.loans.push(loan);
    }
}

/// Maps the blocks of a neighbour.
pub(super) fn open(file: OwnedFd) -> io::Result<Mapping> {
    Mapping::open_read_only(file, WORDS)
}

#[inline]
pub(super) fn block_in(blocks: &Mapping, block: u8) -> Option<&[AtomicU64]> {
    blocks.words().chunks_exact(BLOCK_BYTES / 8).nth(block.into())
}
