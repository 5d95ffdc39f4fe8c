//! This process as a PE.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::sync::atomic::{AtomicPtr, Ordering, fence};
use std::sync::{Mutex, MutexGuard};

use amcell::job::Job;

use super::allocator::Allocator;
use super::ending::Call;
use super::memory::{HEAP, Memory, Place, Use};
use super::messages::{Batch, Messages};
use super::pages::Pages;
use super::teams::Team;
use crate::lock::lock;

/// A box, or null. It outlasts `shmem_finalize`, as programs ask for their number after that.
static PE: AtomicPtr<Pe> = AtomicPtr::new(std::ptr::null_mut());

pub struct Pe {
    pub job: Job,
    pub memory: Memory,
    pub messages: Messages,
    pub pages: Pages,
    /// By rank: whether that PE runs this one's executable.
    pub is_same_build: Vec<bool>,
    pub allocator: Mutex<Allocator>,
    pub world: Team,
    /// The PEs whose heaps this one reaches.
    pub shared: Team,
    /// The addresses of the boxes of the teams that the program has made.
    pub splits: Mutex<BTreeSet<usize>>,
}

impl Drop for Pe {
    fn drop(&mut self) {
        for &team in &*self.splits() {
            // SAFETY: a team that is destroyed leaves the set.
            drop(unsafe { Box::from_raw(std::ptr::with_exposed_provenance_mut::<Team>(team)) });
        }
    }
}

impl Pe {
    #[inline]
    pub fn get(call: Call) -> &'static Self {
        // SAFETY: it is freed only by `install`, when the program may make no other call.
        let pe = unsafe { PE.load(Ordering::Acquire).as_ref() };
        pe.unwrap_or_else(|| call.fail("shmem_init has not been called"))
    }

    /// Takes the place of the PE that has been finalized, if there is one.
    pub fn install(self) {
        let old = PE.swap(Box::into_raw(Box::new(self)), Ordering::AcqRel);
        if !old.is_null() {
            // SAFETY: as in `get`.
            drop(unsafe { Box::from_raw(old) });
        }
    }

    pub fn splits(&self) -> MutexGuard<'_, BTreeSet<usize>> {
        lock(&self.splits)
    }

    #[inline]
    pub fn place(&self, call: Call, address: *const u8, bytes: usize, wanted: Use) -> Place {
        self.memory.place_of(address.addr(), bytes, wanted).unwrap_or_else(|| {
            let why = match self.memory.place_of(address.addr(), 1, Use::Read) {
                None if address.is_null() => "are at a null pointer; if shmem_malloc gave that, raise SHMEM_SYMMETRIC_SIZE",
                None if self.memory.heap().contains(&address.addr()) => "are in no block of the heap, or shmem_finalize has released that",
                None if self.pages.with(address.addr(), |_, _| ()).is_some() => "are in shared pages, which belong to no one PE; read and write those directly, and keep locks, atomics and the results of collectives in symmetric memory",
                None => "are not symmetric: use a global or static variable, or memory from shmem_malloc",
                Some(_) => "are constant, or run past the end of symmetric memory",
            };
            call.fail(format_args!("the {bytes} bytes at {address:p} {why}"))
        })
    }

    /// Whether `place` stands for the same object at the PE `rank` as here.
    #[inline]
    pub fn is_symmetric_with(&self, place: Place, rank: usize) -> bool {
        place.segment == HEAP || self.is_same_build[rank]
    }

    /// Ends the job if `place` could be another object at the PE `rank`.
    #[inline]
    pub fn check_symmetric_with(&self, call: Call, place: Place, rank: usize) {
        if !self.is_symmetric_with(place, rank) {
            call.fail(format_args!(
                "PE {rank} runs another build than this PE, so global and static variables are not symmetric; run one executable, or use memory from shmem_malloc"
            ));
        }
    }

    /// Starts the requests for an access to `place` at the PE `rank`.
    #[inline]
    pub fn batch_for(&self, call: Call, place: Place, rank: usize) -> Batch<'_> {
        self.check_symmetric_with(call, place, rank);
        self.messages.to(call, rank)
    }

    /// The rank in the job of the PE that is number `pe` in `team`.
    #[inline]
    pub fn rank_in(call: Call, team: &Team, pe: c_int) -> usize {
        let size = team.ranks.len();
        *team
            .ranks
            .get(pe as usize)
            .unwrap_or_else(|| call.fail(format_args!("there is no PE {pe} among {size}")))
    }

    #[inline]
    pub fn quiet(&self, call: Call) {
        self.messages.complete(call, |_| true);
        fence(Ordering::SeqCst);
    }

    /// Messages keep their order, so only a direct access could overtake one.
    #[inline]
    pub fn fence(&self, call: Call) {
        self.messages.complete(call, |rank| self.memory.heaps.starts[rank].is_some());
        fence(Ordering::SeqCst);
    }
}
