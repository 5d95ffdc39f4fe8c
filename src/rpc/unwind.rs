//! Keeping a panic in the program's code from failing other calls.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Runs the program's code, and returns `None` if it panics. The panic hook has reported that.
#[inline]
pub(super) fn shielded<R>(body: impl FnOnce() -> R) -> Option<R> {
    // What a panic carries is the program's too, so dropping it can panic again.
    let discard =
        |payload| catch_unwind(AssertUnwindSafe(|| drop(payload))).map_err(std::mem::forget);
    catch_unwind(AssertUnwindSafe(body)).map_err(discard).ok()
}

/// Logs a warning. If the program's logger panics, no call fails and no thread ends because of it.
#[cold]
pub(super) fn warn(text: std::fmt::Arguments<'_>) {
    shielded(|| log::warn!(target: "amcell::rpc", "{text}"));
}

/// Locks a mutex, and ignores poison. No change under this layer's locks can be left half made.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
