//! Noticing that this process is a child of `fork`.
#![allow(unsafe_code)]

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

static FORKS: AtomicU64 = AtomicU64::new(0);

/// A count that is greater in a child of `fork` than in its parent, once [`count_forks`] has been called. What
/// was made at another count has been inherited.
#[inline]
pub(crate) fn forks() -> u64 {
    FORKS.load(Ordering::Relaxed)
}

pub(crate) fn count_forks() -> io::Result<()> {
    static IS_COUNTING: AtomicBool = AtomicBool::new(false);
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    // Two threads may both add the handler, which does no harm. A lock could be inherited while held.
    if !IS_COUNTING.load(Ordering::Acquire) {
        // SAFETY: the handler is a plain function that does not unwind.
        let error = unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        if error != 0 {
            return Err(io::Error::from_raw_os_error(error));
        }
        IS_COUNTING.store(true, Ordering::Release);
    }
    Ok(())
}
