//! The Linux socket calls that neither `socket2` nor `rustix` wraps: control messages, the error
//! queue, and the options that go with them.
#![allow(unsafe_code)]

mod receive;
mod send;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::c_int;

pub(super) use receive::{Details, receive, receive_many};
pub(super) use send::{Envelope, MAX_BATCH, send, send_many};

/// Room for the control messages used here, aligned as their headers must be.
type Control = [u64; 24];

fn check(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

pub(super) fn set_option(
    fd: BorrowedFd,
    level: c_int,
    name: c_int,
    value: c_int,
) -> io::Result<()> {
    let length = size_of::<c_int>() as libc::socklen_t;
    // SAFETY: the pointer and length describe `value`, which outlives the call.
    let result =
        unsafe { libc::setsockopt(fd.as_raw_fd(), level, name, (&raw const value).cast(), length) };
    check(result as isize).map(drop)
}

pub(super) fn unsent_bytes(fd: BorrowedFd) -> io::Result<usize> {
    let mut bytes: c_int = 0;
    // SAFETY: this request writes one int, to the pointer given.
    check(unsafe { libc::ioctl(fd.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) } as isize)?;
    Ok(bytes.max(0) as usize)
}
