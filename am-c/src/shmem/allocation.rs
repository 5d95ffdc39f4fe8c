//! The collective calls that deal out the symmetric heap.

use std::ptr::{null_mut, with_exposed_provenance_mut};

use super::collectives::Collective;
use super::ending::Call;
use super::heap;
use super::pe::Pe;
use super::start::is_initialized;
use crate::lock::lock;

impl Pe {
    /// The address of a new block of so many `bytes`, which this makes accessible.
    fn block_at(&self, call: Call, offset: Option<usize>, bytes: usize) -> *mut u8 {
        let Some(offset) = offset else { return null_mut() };
        let _alone = lock(&self.allocator);
        call.check(
            self.memory
                .heaps
                .grow(offset + bytes)
                .map_err(|it| format!("cannot grow the heap: {it}")),
        );
        with_exposed_provenance_mut(self.memory.heap().start + offset)
    }
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_allocate(
    call: Call,
    count: usize,
    size: usize,
    alignment: usize,
    is_zeroed: bool,
) -> *mut u8 {
    let pe = Pe::get(call);
    let bytes = count.saturating_mul(size);
    if bytes == 0 {
        return null_mut();
    } else if !is_initialized() {
        call.fail("shmem_finalize has been called");
    }
    let is_possible = alignment.is_power_of_two() && alignment <= heap::ALIGNMENT;
    let offset = is_possible.then(|| lock(&pe.allocator).allocate(bytes, alignment)).flatten();
    let block = pe.block_at(call, offset, bytes);
    if is_zeroed && !block.is_null() {
        // SAFETY: it has just been allocated.
        unsafe { pe.memory.heaps.clear(block.addr()..block.addr() + bytes) };
    }
    Collective::new(pe, call, &pe.world, ("allocate", bytes, alignment)).barrier();
    block
}

/// With a size of 0, this frees the block.
#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_resize(call: Call, block: *mut u8, bytes: usize) -> *mut u8 {
    if block.is_null() {
        return amcell_shmem_allocate(call, 1, bytes, 1, false);
    }
    let pe = Pe::get(call);
    if !is_initialized() {
        call.fail("shmem_finalize has been called");
    }
    let offset = block.addr().wrapping_sub(pe.memory.heap().start);
    let resized = match bytes {
        0 => lock(&pe.allocator).free(offset).map(|length| (length, None)),
        _ => lock(&pe.allocator).resize(offset, bytes),
    };
    let (length, moved) = resized.unwrap_or_else(|| {
        call.fail(format_args!("{block:p} is no block of the symmetric heap, or has been freed"))
    });
    let all = Collective::new(pe, call, &pe.world, ("resize", bytes, offset));
    let moved = pe.block_at(call, moved, bytes);
    all.barrier();
    if !moved.is_null() && moved != block {
        // SAFETY: both are in the heap, and no PE uses either between the barriers.
        unsafe { block.copy_to(moved, length.min(bytes)) };
        all.sync();
    }
    moved
}
