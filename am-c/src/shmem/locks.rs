//! Ticket locks, which PEs get in the order in which they ask.
//!
//! At PE 0, the first half of the lock's `long` is the next ticket, and the second the one being served.

use super::atomics::{ADD, Atomic, COMPARE_SWAP, FETCH};
use super::ending::Call;
use super::memory::Use;
use super::pe::Pe;

const NEXT: usize = 0;
const SERVED: usize = 4;

fn apply(
    call: Call,
    lock: *mut u8,
    half: usize,
    operation: u32,
    [value, condition]: [u32; 2],
) -> u32 {
    let [value, condition] = [value, condition].map(|it| bytemuck::cast([it, 0]));
    let (atomic, mut old) = (Atomic { operation, width: 4, value, condition }, 0_u32);
    Pe::get(call).atomic(call, (lock.wrapping_add(half), 0), atomic, (&raw mut old).cast(), true);
    old
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_set_lock(call: Call, lock: *mut u8) {
    let ticket = apply(call, lock, NEXT, ADD, [1, 0]);
    let pe = Pe::get(call);
    let is_by_message = pe.memory.reach(pe.place(call, lock, 8, Use::Write), 0).is_none();
    pe.messages.link.wait_by_asking(call, || {
        let served = apply(call, lock, SERVED, FETCH, [0; 2]);
        if is_by_message {
            pe.job.discount_requests(&mut pe.messages.link.lock(call), 1);
        }
        served == ticket
    });
    pe.acquire_pages(call);
}

/// Returns whether it has got the lock.
#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_try_lock(call: Call, lock: *mut u8) -> bool {
    let served = apply(call, lock, SERVED, FETCH, [0; 2]);
    let has_lock =
        apply(call, lock, NEXT, COMPARE_SWAP, [served.wrapping_add(1), served]) == served;
    if has_lock {
        Pe::get(call).acquire_pages(call);
    } else {
        std::thread::yield_now();
    }
    has_lock
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_clear_lock(call: Call, lock: *mut u8) {
    Pe::get(call).quiet(call);
    Pe::get(call).release_pages(call);
    apply(call, lock, SERVED, ADD, [1, 0]);
}
