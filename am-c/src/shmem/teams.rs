//! Teams and contexts.
//!
//! A context only says whose numbers name PEs. All of them share one queue, which the standard allows.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use amcell::job;

use crate::lock::lock;

/// `shmem_team_t` and `shmem_ctx_t`: null for none, one of these numbers, or the address of a box.
pub type TeamHandle = *mut Team;
pub type ContextHandle = *mut TeamHandle;
pub const WORLD: usize = 1;
pub const SHARED: usize = 2;
pub const DEFAULT_CONTEXT: usize = 1;

pub struct Team {
    /// The job's team, which runs the collectives.
    pub of_job: job::Team,
    /// The members' ranks in the job.
    pub ranks: Vec<usize>,
    pub wanted_contexts: c_int,
    /// The addresses of its contexts.
    contexts: Mutex<BTreeSet<usize>>,
    splits: AtomicU64,
}

/// What the job's teams are named for, so that no two kinds have one name.
pub const FOR_SHARED: u64 = 0;
pub const FOR_SPLIT: u64 = 1;
pub const FOR_ACTIVE_SET: u64 = 2;

pub fn hash(words: impl IntoIterator<Item = u64>) -> u64 {
    words.into_iter().fold(1, |hash, word| fastrand::Rng::with_seed(hash ^ word).u64(..))
}

impl Team {
    pub fn new(of_job: job::Team, ranks: Vec<usize>) -> Self {
        Self { of_job, ranks, wanted_contexts: 0, contexts: Mutex::default(), splits: 0.into() }
    }

    /// The job ranks of some of its members.
    pub fn ranks_of(&self, members: &[usize]) -> Vec<usize> {
        members.iter().map(|&member| self.ranks[member]).collect()
    }

    /// The numbers of `size` members, from `start` on and `stride` apart, if it has those.
    pub fn strided(&self, start: c_int, stride: c_int, size: c_int) -> Option<Vec<usize>> {
        if size < 1 || size > 1 && stride == 0 {
            return None;
        }
        let member =
            |index| usize::try_from(i64::from(start) + i64::from(stride) * i64::from(index)).ok();
        (0..size).map(|index| member(index).filter(|&member| member < self.ranks.len())).collect()
    }

    /// Counts a split. All members make their parts in one order.
    pub fn next_split(&self) -> u64 {
        self.splits.fetch_add(1, Ordering::Relaxed)
    }

    pub fn create_context(&self, own_handle: TeamHandle) -> ContextHandle {
        let context = Box::into_raw(Box::new(own_handle));
        lock(&self.contexts).insert(context.expose_provenance());
        context
    }

    pub fn destroy_context(&self, context: ContextHandle) {
        if lock(&self.contexts).remove(&context.addr()) {
            // SAFETY: the set has only boxes from `create_context`.
            drop(unsafe { Box::from_raw(context) });
        }
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        let contexts = lock(&self.contexts).clone();
        contexts
            .into_iter()
            .for_each(|it| self.destroy_context(std::ptr::with_exposed_provenance_mut(it)));
    }
}
