//! Starting threads that the program knows nothing of.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;

/// The signals that report a thread's own fault. Blocking one would turn the report of a stack
/// overflow, or a sandbox's trap, into a silent death.
const FAULTS: [libc::c_int; 7] = [
    libc::SIGABRT,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGSEGV,
    libc::SIGSYS,
    libc::SIGTRAP,
];

/// Starts a thread that takes none of the process's signals, as a layer's threads should.
///
/// The kernel gives a signal to any thread that does not block it. A program that blocks SIGTERM,
/// to receive it by `sigwait`, would otherwise be killed through a thread that it knows nothing of.
///
/// # Errors
/// If the system cannot start a thread.
pub fn spawn_thread(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    // A thread starts with its parent's mask, so blocking here leaves no moment in which it is
    // open.
    let mut blocked = MaybeUninit::uninit();
    let mut before = MaybeUninit::uninit();
    // SAFETY: `sigfillset` initializes `blocked` before it is read, and `before` is only written.
    let error = unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        for signal in FAULTS {
            libc::sigdelset(blocked.as_mut_ptr(), signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.as_mut_ptr())
    };
    let spawned = std::thread::Builder::new().name(name.into()).spawn(body);
    if error == 0 {
        // SAFETY: the call above has succeeded, and so has initialized `before`.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    }
    let explain = |error: io::Error| {
        io::Error::new(error.kind(), format!("cannot start the thread {name}: {error}"))
    };
    spawned.map(drop).map_err(explain)
}
