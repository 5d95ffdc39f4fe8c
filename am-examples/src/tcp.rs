//! A question about a TCP socket that `socket2` cannot ask.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

/// How many of the bytes written to `socket` its peer has not acknowledged yet. A reset would lose them.
///
/// # Errors
/// If the system does not say, as only Linux does. See `SIOCOUTQ` in tcp(7).
pub fn unacknowledged_bytes(socket: impl AsFd) -> io::Result<usize> {
    let mut bytes: c_int = 0;
    // SAFETY: this request writes one `int`.
    if unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(bytes as usize)
}
