//! What a child of `fork` has of its parent, which is a PE.
//!
//! Its private memory is as it was at the fork. A heap that PEs share would go on changing, and copying it
//! would make every fork as slow as the heap is large. So the child has no access to such a heap.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, Once};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};

use super::ending::Call;
use crate::lock::lock;

static SHARED_HEAPS: Mutex<Vec<Range<usize>>> = Mutex::new(Vec::new());
static IS_CHILD: AtomicBool = AtomicBool::new(false);

/// Keeps these heaps, each of which is a whole mapping, from every later child, in place of any earlier ones.
pub fn withhold(shared_heaps: Vec<Range<usize>>) -> io::Result<()> {
    static ONCE: Once = Once::new();
    for heap in &shared_heaps {
        let start = std::ptr::with_exposed_provenance_mut(heap.start);
        // SAFETY: this changes nothing in this process.
        unsafe { madvise(start, heap.len(), Advice::LinuxDontFork)? };
    }
    *lock(&SHARED_HEAPS) = shared_heaps;
    let mut error = 0;
    // SAFETY: the handler is a plain function that does not unwind.
    ONCE.call_once(|| error = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    if error == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(error)) }
}

/// Sets the heaps' addresses aside, or the child's pointers could come to lead into its own later mappings.
extern "C" fn in_child() {
    IS_CHILD.store(true, Ordering::Relaxed);
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED_NOREPLACE;
    for heap in SHARED_HEAPS.try_lock().as_deref().into_iter().flatten() {
        let start = std::ptr::with_exposed_provenance_mut(heap.start);
        // SAFETY: it replaces no mapping. It fails in a grandchild, which has the addresses set aside already.
        let _ = unsafe { mmap_anonymous(start, heap.len(), ProtFlags::empty(), flags) };
    }
}

/// Ends a child that tries to use the PE's connections. They are its parent's, as may be their lock.
#[inline]
pub fn refuse_child(call: Call) {
    if IS_CHILD.load(Ordering::Relaxed) {
        call.fail("a child of fork is no PE, and cannot reach the others");
    }
}
