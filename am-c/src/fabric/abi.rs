//! libfabric's flags and error codes, which its ABI fixes, and the guard around each call from C.

use std::ffi::c_int;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub const MSG: u64 = 1 << 1;
pub const TAGGED: u64 = 1 << 3;
pub const RECV: u64 = 1 << 10;
pub const SEND: u64 = 1 << 11;
pub const REMOTE_CQ_DATA: u64 = 1 << 17;
pub const PEEK: u64 = 1 << 19;
pub const COMPLETION: u64 = 1 << 24;
pub const INJECT: u64 = 1 << 25;
pub const TRANSMIT_COMPLETE: u64 = 1 << 27;
pub const DELIVERY_COMPLETE: u64 = 1 << 28;
pub const MATCH_COMPLETE: u64 = 1 << 31;
pub const DISCARD: u64 = 1 << 58;
pub const CLAIM: u64 = 1 << 59;

pub const ADDR_UNSPEC: u64 = u64::MAX;

/// The other codes are those of `errno`.
pub const EOTHER: c_int = 256;
pub const EAVAIL: c_int = 259;
pub const ETRUNC: c_int = 265;

/// An error is a positive code.
pub type Result<T = ()> = std::result::Result<T, c_int>;

/// How C holds an object that ports share. It passes that back as a reference to the `Arc`.
pub type Handle<T> = Box<std::sync::Arc<T>>;

/// Runs the body of a C function, and returns its count or a negative code.
#[inline]
pub fn guard(body: impl FnOnce() -> Result<usize>) -> isize {
    match catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(EOTHER)) {
        Ok(count) => count as isize,
        Err(code) => -(code as isize),
    }
}

/// Says why something has failed, as MPI shows its user no more than a code.
pub fn complain(why: impl std::fmt::Display) {
    _ = std::io::stderr().write_all(format!("amcell: {why}\n").as_bytes());
}

/// The code for an endpoint that cannot be used any more.
#[cold]
pub fn broken(error: amcell::Error) -> c_int {
    complain(error);
    libc::EIO
}
