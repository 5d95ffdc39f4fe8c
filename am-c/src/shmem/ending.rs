//! Ending the whole job: for an error, or because the program says so.

use std::ffi::{CStr, c_char, c_int};
use std::fmt::Display;
use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

/// This PE's number, once it has one.
pub static RANK: OnceLock<usize> = OnceLock::new();
/// The status of a `shmem_global_exit` that any PE has called.
pub static STATUS: OnceLock<c_int> = OnceLock::new();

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
    pub const EXIT: Self = Self(c"exit".as_ptr());

    /// Says why, and ends this process. The launcher or the other PEs then end the rest.
    #[cold]
    pub fn fail(self, why: impl Display) -> ! {
        if let Some(&status) = STATUS.get() {
            exit(status);
        }
        // SAFETY: it is a string constant.
        let call = unsafe { CStr::from_ptr(self.0) }.to_string_lossy();
        let place = RANK.get().map(|rank| format!(" at PE {rank}")).unwrap_or_default();
        flush_output();
        let _ = std::io::stderr().write_all(format!("{call}{place}: {why}\n").as_bytes());
        // SAFETY: it has no precondition. Exit handlers are left out, as they could call back in.
        unsafe { libc::_exit(1) }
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

pub fn flush_output() {
    // SAFETY: the C library keeps this stream for the whole process.
    unsafe { libc::fflush(stdout) };
}

/// Ends the process as C's `exit` does. Of several threads, the first does that.
pub fn exit(status: c_int) -> ! {
    static IS_EXITING: AtomicBool = AtomicBool::new(false);
    if IS_EXITING.swap(true, Ordering::SeqCst) {
        std::thread::sleep(std::time::Duration::from_secs(2));
        // SAFETY: as in `fail`.
        unsafe { libc::_exit(status) }
    }
    std::process::exit(status)
}
