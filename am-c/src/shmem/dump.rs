//! What a core dump has of the heaps.
//!
//! The kernel leaves untouched private pages out of a dump, but allocates and writes every shared one. So a
//! shared heap is left out, until a signal that dumps core comes. Then the pages that it has are put in.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::ops::Range;
use std::os::fd::IntoRawFd;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};

use rustix::mm::{Advice, madvise};

/// So much of a shared heap is in a dump that the handler has not prepared, as the program had its own.
pub const ALWAYS_DUMPED_BYTES: usize = 16 << 20;
const SIGNALS: [c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGABRT, libc::SIGFPE, libc::SIGILL, libc::SIGQUIT];

/// This PE's shared heap, and its file or -1.
static START: AtomicUsize = AtomicUsize::new(0);
static FILE: AtomicI32 = AtomicI32::new(-1);

/// Says whether these pages are dumped, and returns whether the system has taken note.
pub fn set(pages: Range<usize>, are_dumped: bool) -> bool {
    let advice = if are_dumped { Advice::LinuxDoDump } else { Advice::LinuxDontDump };
    // SAFETY: this changes no memory.
    unsafe { madvise(with_exposed_provenance_mut(pages.start), pages.len(), advice).is_ok() }
}

/// Keeps the `file` of the heap at `start`, and handles those signals that would otherwise dump core at once.
pub fn watch(start: usize, file: File) {
    START.store(start, SeqCst);
    FILE.store(file.into_raw_fd(), SeqCst);
    for signal in SIGNALS {
        // SAFETY: all zeros is a valid `sigaction`, and the handler makes only system calls.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            if libc::sigaction(signal, null_mut(), &mut action) == 0
                && action.sa_sigaction == libc::SIG_DFL
            {
                action.sa_sigaction = before_dump as *const () as usize;
                action.sa_flags = libc::SA_SIGINFO | libc::SA_RESETHAND | libc::SA_ONSTACK;
                libc::sigaction(signal, &action, null_mut());
            }
        }
    }
}

pub fn unwatch() {
    if let file @ 0.. = FILE.swap(-1, SeqCst) {
        // SAFETY: `watch` has owned it.
        unsafe { libc::close(file) };
    }
}

extern "C" fn before_dump(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    let start = START.load(SeqCst);
    let file = FILE.load(SeqCst);
    let seek = |offset: usize, whence| {
        // SAFETY: it touches no memory.
        usize::try_from(unsafe { libc::lseek(file, offset as _, whence) }).ok()
    };
    if let Some(length) = seek(0, libc::SEEK_END) {
        // Starting from all, a heap with more holes than a process can have mappings still loses nothing.
        set(start..start + length, true);
        let mut offset = 0;
        while let Some(hole) = seek(offset, libc::SEEK_HOLE).filter(|&hole| hole < length) {
            offset = seek(hole, libc::SEEK_DATA).unwrap_or(length);
            if !set(start + hole..start + offset, false) {
                break;
            }
        }
    }
    // The signal has its default action again. A fault comes back by itself, with its address, when this returns.
    // SAFETY: the kernel, or a handler that passes the signal on, gives a valid `info` or none.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        if signal == libc::SIGQUIT || info.as_ref().is_none_or(|info| info.si_code <= 0) {
            libc::raise(signal);
        }
    }
}
