//! Puts, gets and atomics: directly where this process reaches the memory, and otherwise by message.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::{Ordering, fence};

use super::atomics::{ADD, Atomic, SWAP};
use super::ending::Call;
use super::memory::{Place, Use, copy};
use super::pe::Pe;
use super::teams::ContextHandle;
use super::waits::on_finding;

/// Blocks of elements that are evenly spaced at both ends of an access. Strides count elements.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Shape {
    pub count: usize,
    pub size: usize,
    pub dest_stride: isize,
    pub source_stride: isize,
    /// How many elements a block has.
    pub block: usize,
}

impl Shape {
    /// The same bytes in as few blocks as can be.
    #[inline]
    fn joined(self, call: Call) -> Self {
        let bytes = call.bytes(self.block, self.size);
        if [self.dest_stride, self.source_stride] == [self.block as isize; 2] {
            Self { count: 1, size: call.bytes(self.count, bytes), block: 1, ..self }
        } else {
            self
        }
    }

    #[inline]
    fn is_empty(self) -> bool {
        self.count == 0 || self.block == 0
    }

    /// The length of a block of a shape that has been [joined](Self::joined), which checks it.
    #[inline]
    fn block_bytes(self) -> usize {
        self.block * self.size
    }

    /// Each block's offset at the destination and at the source.
    #[inline]
    fn offsets(self) -> impl Iterator<Item = [isize; 2]> {
        let strides = [self.dest_stride, self.source_stride];
        (0..self.count as isize).map(move |index| {
            strides.map(|it| index.wrapping_mul(it).wrapping_mul(self.size as isize))
        })
    }

    /// Copies the elements, where this process reaches both ends.
    ///
    /// # Safety
    /// Both must be valid for every element.
    #[inline]
    unsafe fn copy(self, source: *const u8, dest: *mut u8) {
        for [to, from] in self.offsets() {
            // SAFETY: the caller vouches for it.
            unsafe { copy(source.offset(from), dest.offset(to), self.block_bytes()) };
        }
    }
}

impl Place {
    #[inline]
    fn moved(self, bytes: isize) -> Self {
        Self { offset: self.offset.wrapping_add_signed(bytes), ..self }
    }
}

impl Pe {
    /// The place of the first element at `address`. All of them must be symmetric.
    #[inline]
    fn place_all(
        &self,
        call: Call,
        address: *const u8,
        (shape, stride): (Shape, isize),
        wanted: Use,
    ) -> Place {
        let span = call.bytes(call.bytes(shape.count - 1, stride.unsigned_abs()), shape.size);
        let before = if stride < 0 { span } else { 0 };
        self.place(call, address.wrapping_sub(before), span + shape.block_bytes(), wanted)
            .moved(before as isize)
    }

    /// Returns whether it has gone by message.
    #[inline]
    pub fn put(
        &self,
        call: Call,
        dest: *mut u8,
        source: *const u8,
        shape: Shape,
        rank: usize,
    ) -> bool {
        if shape.is_empty() {
            return false;
        } else if source.is_null() {
            call.fail("the source is null");
        }
        let shape = shape.joined(call);
        let place = self.place_all(call, dest, (shape, shape.dest_stride), Use::Write);
        if let Some(dest) = self.memory.reach(place, rank) {
            // SAFETY: the symmetric address has been checked, and the program vouches for the local one.
            unsafe { shape.copy(source, dest) };
            return false;
        }
        let mut batch = self.batch_for(call, place, rank);
        for [to, from] in shape.offsets() {
            // SAFETY: as above.
            batch.put(place.moved(to), unsafe {
                std::slice::from_raw_parts(source.offset(from), shape.block_bytes())
            });
        }
        batch.finish(false);
        true
    }

    #[inline]
    fn place_of_atomic(&self, call: Call, address: *const u8, atomic: &Atomic) -> Place {
        let width = atomic.width as usize;
        if address.addr() & (width - 1) != 0 {
            call.fail(format_args!("{address:p} is not aligned to {width} bytes"));
        }
        self.place(call, address, width, atomic.wanted())
    }

    /// The old value goes `into` there, unless that is null.
    #[inline]
    pub fn atomic(
        &self,
        call: Call,
        (address, rank): (*mut u8, usize),
        atomic: Atomic,
        into: *mut u8,
        is_blocking: bool,
    ) {
        let place = self.place_of_atomic(call, address, &atomic);
        let Some(word) = self.memory.reach(place, rank) else {
            let mut batch = self.batch_for(call, place, rank);
            batch.atomic(place, atomic, into);
            return batch.finish(is_blocking && !into.is_null());
        };
        // SAFETY: the symmetric address has been checked, and the program vouches for the local one.
        unsafe {
            let old = atomic.apply(word);
            if !into.is_null() {
                copy(old.as_ptr(), into, atomic.width as usize);
                on_finding(word.addr(), u64::from_ne_bytes(old));
            }
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_put(
    call: Call,
    context: ContextHandle,
    dest: *mut u8,
    source: *const u8,
    shape: &Shape,
    number: c_int,
) {
    let pe = Pe::get(call);
    pe.put(call, dest, source, *shape, pe.rank(call, context, number));
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_get(
    call: Call,
    context: ContextHandle,
    dest: *mut u8,
    source: *const u8,
    shape: &Shape,
    number: c_int,
    is_blocking: bool,
) {
    let pe = Pe::get(call);
    let rank = pe.rank(call, context, number);
    if shape.is_empty() {
        return;
    } else if dest.is_null() {
        call.fail("the destination is null");
    }
    let shape = shape.joined(call);
    let place = pe.place_all(call, source, (shape, shape.source_stride), Use::Read);
    if let Some(source) = pe.memory.reach(place, rank) {
        // SAFETY: the symmetric address has been checked, and the program vouches for the local one.
        return unsafe { shape.copy(source, dest) };
    }
    let mut batch = pe.batch_for(call, place, rank);
    shape.offsets().for_each(|[to, from]| {
        batch.get(place.moved(from), dest.wrapping_offset(to), shape.block_bytes())
    });
    batch.finish(is_blocking);
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_atomic(
    call: Call,
    context: ContextHandle,
    dest: *mut u8,
    atomic: &Atomic,
    into: *mut u8,
    number: c_int,
    is_blocking: bool,
) {
    let pe = Pe::get(call);
    pe.atomic(call, (dest, pe.rank(call, context, number)), *atomic, into, is_blocking);
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_put_signal(
    call: Call,
    context: ContextHandle,
    dest: *mut u8,
    source: *const u8,
    shape: &Shape,
    signal: *mut u8,
    value: u64,
    operation: c_int,
    number: c_int,
) {
    let pe = Pe::get(call);
    let operation = *[SWAP, ADD].get(operation as usize).unwrap_or_else(|| {
        call.fail("the operation is neither SHMEM_SIGNAL_SET nor SHMEM_SIGNAL_ADD")
    });
    let atomic = Atomic { operation, width: 8, value: value.to_ne_bytes(), condition: [0; 8] };
    let rank = pe.rank(call, context, number);
    let place = pe.place_of_atomic(call, signal, &atomic);
    // The signal must not overtake the data, so it goes by message if that has.
    if pe.put(call, dest, source, *shape, rank) {
        let mut batch = pe.batch_for(call, place, rank);
        batch.atomic(place, atomic, null_mut());
        batch.finish(false);
    } else {
        fence(Ordering::SeqCst);
        pe.atomic(call, (signal, rank), atomic, null_mut(), false);
    }
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_quiet(call: Call) {
    Pe::get(call).quiet(call);
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_pe_quiet(
    call: Call,
    context: ContextHandle,
    numbers: *const c_int,
    count: usize,
) {
    if count == 0 || context.is_null() {
        return;
    } else if numbers.is_null() {
        call.fail("the list of PEs is null");
    }
    let pe = Pe::get(call);
    // SAFETY: the program vouches for its list.
    let numbers = unsafe { std::slice::from_raw_parts(numbers, count) };
    let ranks = BTreeSet::from_iter(numbers.iter().map(|&number| pe.rank(call, context, number)));
    pe.messages.complete(call, |rank| ranks.contains(&rank));
    fence(Ordering::SeqCst);
}

/// Starts or ends a session in which accesses wait to share datagrams. One context's session is that of all, as
/// they share a queue.
#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_set_batching(call: Call, is_batching: bool) {
    Pe::get(call).messages.set_batching(call, is_batching);
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_fence(call: Call) {
    Pe::get(call).fence(call);
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_is_same_build(call: Call, number: c_int) -> bool {
    Pe::get(call).is_same_build.get(number as usize) == Some(&true)
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_is_symmetric(call: Call, address: *const u8, number: c_int) -> bool {
    let pe = Pe::get(call);
    let rank = number as usize;
    let place = pe.memory.place_of(address.addr(), 1, Use::Read);
    rank < pe.job.size() && place.is_some_and(|place| pe.is_symmetric_with(place, rank))
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_pointer(call: Call, address: *const u8, number: c_int) -> *mut u8 {
    let pe = Pe::get(call);
    let place = pe
        .memory
        .place_of(address.addr(), 1, Use::Read)
        .filter(|_| (number as usize) < pe.job.size());
    place.and_then(|place| pe.memory.reach(place, number as usize)).unwrap_or(null_mut())
}
