//! Ending the whole job: for an error, or because the program says so.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::fmt::Display;
use std::io::Write;
use std::sync::OnceLock;
use std::time::Duration;

const FLUSH_TIME: Duration = Duration::from_millis(500);

/// This PE's number, once it has one.
pub static RANK: OnceLock<usize> = OnceLock::new();
/// The status of a `shmem_global_exit` that any PE has called.
pub static STATUS: OnceLock<c_int> = OnceLock::new();

thread_local!(static IS_EXITING: Cell<bool> = const { Cell::new(false) });

unsafe extern "C" {
    static stdout: *mut libc::FILE;
}

/// The name of the function that the program has called.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Call(*const c_char);

impl Call {
    /// Stands for work that is done for other PEs.
    pub const SERVING: Self = Self(c"OpenSHMEM".as_ptr());

    #[inline]
    pub fn name(self) -> &'static str {
        // SAFETY: it is a string constant of this library's, in ASCII.
        unsafe { str::from_utf8_unchecked(CStr::from_ptr(self.0).to_bytes()) }
    }

    /// Says why, and ends this process. The launcher or the other PEs then end the rest.
    #[cold]
    pub fn fail(self, why: impl Display) -> ! {
        if let Some(&status) = STATUS.get() {
            leave(status);
        }
        let call = self.name();
        let place = RANK.get().map(|rank| format!(" at PE {rank}")).unwrap_or_default();
        let _ = std::io::stderr().write_all(format!("{call}{place}: {why}\n").as_bytes());
        // SAFETY: neither call takes a pointer to a function. A debugger stops even at a signal that is ignored.
        unsafe {
            libc::signal(libc::SIGTRAP, libc::SIG_IGN);
            libc::raise(libc::SIGTRAP);
        }
        leave(1)
    }

    #[inline]
    pub fn check<T>(self, outcome: Result<T, impl Display>) -> T {
        outcome.unwrap_or_else(|error| self.fail(error))
    }

    /// The bytes of so many elements.
    #[inline]
    pub fn bytes(self, count: usize, size: usize) -> usize {
        let bytes = count.checked_mul(size).filter(|&bytes| bytes <= isize::MAX as usize);
        bytes.unwrap_or_else(|| {
            self.fail(format_args!("{count} elements are more than memory holds"))
        })
    }
}

/// Writes out what C's streams hold. One that a thread is blocked on holds up only those behind it.
pub fn flush_output() {
    // SAFETY: the C library keeps this stream for the whole process.
    unsafe { libc::fflush(stdout) };
    let (done, flushed) = std::sync::mpsc::channel();
    // SAFETY: null stands for all streams.
    let flush_all = move || _ = done.send(unsafe { libc::fflush(std::ptr::null_mut()) });
    if amcell::spawn_thread("amcell-flush", flush_all).is_ok() {
        let _ = flushed.recv_timeout(FLUSH_TIME);
    }
}

/// Ends the process with no exit handlers. They could call back in, or destroy what the program's
/// threads are still using.
pub fn leave(status: c_int) -> ! {
    flush_output();
    // SAFETY: it has no precondition.
    unsafe { libc::_exit(status) }
}

/// Ends the process as C's `exit` does, for the thread that has called `shmem_global_exit`.
pub fn exit(status: c_int) -> ! {
    IS_EXITING.set(true);
    // SAFETY: the program has asked for this, on a thread of its own.
    unsafe { libc::exit(status) }
}

/// Whether this thread is running exit handlers, when no other PE is left to wait for.
#[inline]
pub fn is_exiting() -> bool {
    STATUS.get().is_some() && IS_EXITING.get()
}

/// For a call that cannot be done without other PEs.
pub fn leave_if_exiting() {
    if let Some(&status) = STATUS.get().filter(|_| IS_EXITING.get()) {
        leave(status);
    }
}
