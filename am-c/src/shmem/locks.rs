//! Queue locks after Mellor-Crummey and Scott. PEs get a lock in the order in which they ask, and each waits
//! on its own memory, so a waiter sends nothing.
//!
//! At PE 0, the first half of the lock's `long` names the last PE in the queue. At every PE, the second half is
//! that PE's place in the queue: two flags, and the name of the PE behind it. A PE's name is its number plus 1,
//! so a lock that nobody wants is all zeros.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use super::atomics::{Atomic, COMPARE_SWAP, OR, SWAP};
use super::ending::Call;
use super::memory::Use;
use super::pe::Pe;

/// The offsets of the halves.
const LAST: usize = 0;
const PLACE: usize = 4;

/// A thread of this PE holds the lock or is in its queue. Other threads wait for that place.
const IS_TAKEN: u32 = 1 << 31;
/// That thread has the lock. The PE in front sets this, if there is one.
const IS_GRANTED: u32 = 1 << 30;
const NEXT: u32 = IS_GRANTED - 1;

struct Lock {
    pe: &'static Pe,
    call: Call,
    address: *mut u8,
    place: &'static AtomicU32,
}

impl Lock {
    fn at(call: Call, address: *mut u8) -> Self {
        let pe = Pe::get(call);
        pe.place(call, address, size_of::<u64>(), Use::Write);
        if !address.cast::<u64>().is_aligned() {
            call.fail(format_args!("{address:p} is not aligned to 8 bytes"));
        }
        // SAFETY: it is symmetric and aligned, and the program leaves a lock's bytes alone.
        let place = unsafe { AtomicU32::from_ptr(address.add(PLACE).cast()) };
        Self { pe, call, address, place }
    }

    fn own_name(&self) -> u32 {
        self.pe.job.rank() as u32 + 1
    }

    /// The number of the PE with this `name`.
    fn rank_named(&self, name: u32) -> usize {
        if name as usize > self.pe.job.size() {
            self.refuse_contents();
        }
        name as usize - 1
    }

    fn refuse_contents(&self) -> ! {
        let address = self.address;
        self.call.fail(format_args!(
            "the lock at {address:p} has been written to; it must start as 0 at every PE"
        ))
    }

    /// Applies an atomic to a half of the lock at the PE `rank`, and returns the old value.
    fn apply(&self, rank: usize, half: usize, operation: u32, value: u32, condition: u32) -> u32 {
        let [value, condition] = [value, condition].map(|word| bytemuck::cast([word, 0]));
        let atomic = Atomic { operation, width: 4, value, condition };
        let mut old = 0_u32;
        let word = (self.address.wrapping_add(half), rank);
        self.pe.atomic(self.call, word, atomic, (&raw mut old).cast(), true);
        old
    }

    fn try_take_place(&self) -> bool {
        match self.place.compare_exchange(0, IS_TAKEN, SeqCst, SeqCst) {
            Ok(_) => true,
            Err(found) if found & IS_TAKEN != 0 => false,
            Err(_) => self.refuse_contents(),
        }
    }

    fn wait_for(&self, bits: u32) {
        self.pe.messages.link.wait_for_memory(self.call, || self.place.load(SeqCst) & bits != 0);
    }
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_set_lock(call: Call, address: *mut u8) {
    let lock = Lock::at(call, address);
    lock.pe.messages.link.wait_for_memory(call, || lock.try_take_place());
    let in_front = lock.apply(0, LAST, SWAP, lock.own_name(), 0);
    if in_front != 0 {
        lock.apply(lock.rank_named(in_front), PLACE, OR, lock.own_name(), 0);
        lock.wait_for(IS_GRANTED);
    } else {
        lock.place.fetch_or(IS_GRANTED, SeqCst);
    }
    lock.pe.acquire_pages(call);
}

/// Returns whether it has got the lock.
#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_try_lock(call: Call, address: *mut u8) -> bool {
    let lock = Lock::at(call, address);
    if lock.try_take_place() {
        if lock.apply(0, LAST, COMPARE_SWAP, lock.own_name(), 0) == 0 {
            lock.place.fetch_or(IS_GRANTED, SeqCst);
            lock.pe.acquire_pages(call);
            return true;
        }
        lock.place.store(0, SeqCst);
    }
    std::thread::yield_now();
    false
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_clear_lock(call: Call, address: *mut u8) {
    let lock = Lock::at(call, address);
    if lock.place.load(SeqCst) & IS_GRANTED == 0 {
        call.fail(format_args!("this PE does not hold the lock at {address:p}"));
    }
    lock.pe.quiet(call);
    lock.pe.release_pages(call);
    let name = lock.own_name();
    if lock.place.load(SeqCst) & NEXT == 0 && lock.apply(0, LAST, COMPARE_SWAP, 0, name) == name {
        return lock.place.store(0, SeqCst);
    }
    // A PE has joined the queue, but may not have said so here yet.
    lock.wait_for(NEXT);
    let next = lock.place.swap(0, SeqCst) & NEXT;
    lock.apply(lock.rank_named(next), PLACE, OR, IS_GRANTED, 0);
}
