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
    set_any_option(fd, level, name, &value)
}

fn set_any_option<T>(fd: BorrowedFd, level: c_int, name: c_int, value: &T) -> io::Result<()> {
    let pointer = std::ptr::from_ref(value).cast();
    let length = size_of::<T>() as libc::socklen_t;
    // SAFETY: the pointer and length describe `value`, which outlives the call and is only read.
    check(unsafe { libc::setsockopt(fd.as_raw_fd(), level, name, pointer, length) } as isize)
        .map(drop)
}

/// Has the sockets that share the port of `fd` get each datagram by one of its bytes, which is the
/// socket's place in the order of binding. This needs no privilege.
pub(super) fn steer_by_byte(fd: BorrowedFd, offset: u32) -> io::Result<()> {
    let step = |code: u32, k| libc::sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_B | libc::BPF_ABS, offset),
        step(libc::BPF_RET | libc::BPF_A, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    set_any_option(fd, libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, &program)
}

pub(super) fn unsent_bytes(fd: BorrowedFd) -> io::Result<usize> {
    let mut bytes: c_int = 0;
    // SAFETY: this request writes one int, to the pointer given.
    check(unsafe { libc::ioctl(fd.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) } as isize)?;
    Ok(bytes.max(0) as usize)
}
