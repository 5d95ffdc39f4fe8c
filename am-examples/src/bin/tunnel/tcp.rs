//! Calls on TCP sockets.

use std::ffi::c_int;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use mio::net::TcpStream;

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

/// Sets the options that every connection needs.
pub fn prepare(socket: TcpStream) -> io::Result<TcpStream> {
    let options = socket2::SockRef::from(&socket);
    // Until both directions have ended, a close is a reset, so that no cut stream looks whole.
    options.set_linger(Some(Duration::ZERO))?;
    // A program whose host has vanished would otherwise keep its channel for ever.
    options.set_tcp_keepalive(&socket2::TcpKeepalive::new().with_time(Duration::from_secs(60)))?;
    socket.set_nodelay(true).map(|()| socket)
}

/// Makes `None` of a call that would block.
pub fn unless_blocked<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        outcome => outcome.map(Some),
    }
}
