//! This process as a PE.

use std::ffi::c_int;
use std::sync::atomic::{Ordering, fence};
use std::sync::{Mutex, OnceLock};

use amcell::job::Job;

use super::allocator::Allocator;
use super::ending::Call;
use super::memory::{HEAP, Memory, Place, Use};
use super::messages::{Batch, Messages};
use super::teams::Team;

pub static PE: OnceLock<Pe> = OnceLock::new();

pub struct Pe {
    pub job: Job,
    pub memory: Memory,
    pub messages: Messages,
    /// By rank: whether that PE runs this one's executable.
    pub is_same_build: Vec<bool>,
    pub allocator: Mutex<Allocator>,
    pub world: Team,
    /// The PEs whose heaps this one reaches.
    pub shared: Team,
}

impl Pe {
    #[inline]
    pub fn get(call: Call) -> &'static Self {
        PE.get().unwrap_or_else(|| call.fail("shmem_init has not been called"))
    }

    #[inline]
    pub fn place(&self, call: Call, address: *const u8, bytes: usize, wanted: Use) -> Place {
        self.memory.place_of(address.addr(), bytes, wanted).unwrap_or_else(|| {
            let why = match self.memory.place_of(address.addr(), 1, Use::Read) {
                None if address.is_null() => "are at a null pointer; if shmem_malloc gave that, raise SHMEM_SYMMETRIC_SIZE",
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
        self.messages.complete(call, |rank| self.memory.heaps[rank].is_some());
        fence(Ordering::SeqCst);
    }
}
