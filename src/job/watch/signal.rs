//! Counting the SIGUSR1s that ask for a report.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

static COUNT: AtomicU64 = AtomicU64::new(0);

extern "C" fn on_signal(_: libc::c_int) {
    COUNT.fetch_add(1, Relaxed);
}

pub(super) fn count() -> u64 {
    COUNT.load(Relaxed)
}

/// Starts counting, unless the program handles or ignores the signal. Returns the count so far.
pub(super) fn listen() -> u64 {
    // SAFETY: all zeros is a valid `sigaction`, and the handler only adds to an atomic.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        if libc::sigaction(libc::SIGUSR1, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_DFL
        {
            action.sa_sigaction = on_signal as *const () as usize;
            action.sa_flags = libc::SA_RESTART;
            libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut());
        }
    }
    count()
}
