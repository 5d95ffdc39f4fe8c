//! Making a UDP socket, with whichever of its options the system allows.
//!
//! A sandbox may refuse any option. None is needed, so only a failure to bind is an error.

use std::io;
use std::net::{SocketAddr, UdpSocket};

use socket2::{Domain, Socket, Type};

const SEND_BUFFER_BYTES: usize = 4 << 20;
/// Stands in for the size of a buffer that the system will not tell. None is known to be smaller.
const ASSUMED_BUFFER_BYTES: usize = 40 << 10;

/// What the system has given the main socket.
pub(super) struct Bound {
    pub address: SocketAddr,
    /// Whether it is an IPv6 socket that serves IPv4 too.
    pub is_dual_stack: bool,
    pub receive_buffer_bytes: usize,
    pub send_buffer_bytes: usize,
    /// What was asked for, which is less than Linux reports.
    pub wanted_receive_bytes: usize,
}

/// A socket that does not block, and can be bound to `address`.
pub(super) fn unbound(address: SocketAddr, receive_buffer_bytes: usize) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    socket.set_nonblocking(true)?;
    set_largest(receive_buffer_bytes, |bytes| socket.set_recv_buffer_size(bytes).is_ok());
    set_largest(SEND_BUFFER_BYTES, |bytes| socket.set_send_buffer_size(bytes).is_ok());
    Ok(socket)
}

/// Binds a socket, which `joins` the group that has the port, or has it alone.
pub(super) fn bind(
    address: SocketAddr,
    wanted_receive_bytes: usize,
    joins: bool,
) -> io::Result<(UdpSocket, Bound)> {
    let socket = unbound(address, wanted_receive_bytes)?;
    if joins {
        socket.set_reuse_port(true)?;
    }
    // If the option is refused, the system's default holds, and that is usually what we want.
    let is_dual_stack = address.is_ipv6()
        && address.ip().is_unspecified()
        && (socket.set_only_v6(false).is_ok() || !socket.only_v6().unwrap_or(false));
    socket.bind(&address.into())?;
    let [receive_buffer_bytes, send_buffer_bytes] =
        [socket.recv_buffer_size(), socket.send_buffer_size()]
            .map(|size| size.unwrap_or(ASSUMED_BUFFER_BYTES));
    let socket = UdpSocket::from(socket);
    let address = socket.local_addr()?;
    let bound = Bound {
        address,
        is_dual_stack,
        receive_buffer_bytes,
        send_buffer_bytes,
        wanted_receive_bytes,
    };
    Ok((socket, bound))
}

/// The first socket is bound alone, so that this fails if another group has the port.
#[cfg(target_os = "linux")]
pub(super) fn bind_group(
    address: SocketAddr,
    receive_buffers: &[usize],
    steering_byte: u32,
) -> io::Result<Vec<(UdpSocket, Bound)>> {
    use std::os::fd::AsFd;

    let mut sockets = vec![bind(address, receive_buffers[0], false)?];
    socket2::SockRef::from(&sockets[0].0).set_reuse_port(true)?;
    for &bytes in &receive_buffers[1..] {
        sockets.push(bind(sockets[0].1.address, bytes, true)?);
    }
    super::syscalls::steer_by_byte(sockets[0].0.as_fd(), steering_byte)?;
    Ok(sockets)
}

#[cfg(not(target_os = "linux"))]
pub(super) fn bind_group(
    _: SocketAddr,
    _: &[usize],
    _: u32,
) -> io::Result<Vec<(UdpSocket, Bound)>> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "only Linux lets endpoints share an address"))
}

/// Sets a buffer to the largest size up to `wanted` that `try_set` accepts.
///
/// Linux caps a size silently. The BSDs refuse one that is too large, and keep the size that they
/// had, so there the last call that succeeds is the one that counts.
fn set_largest(wanted: usize, mut try_set: impl FnMut(usize) -> bool) {
    if try_set(wanted) {
        return;
    }
    let (mut accepted, mut refused) = (ASSUMED_BUFFER_BYTES, wanted);
    while accepted + 1 < refused {
        let middle = accepted.midpoint(refused);
        *if try_set(middle) { &mut accepted } else { &mut refused } = middle;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_system_that_refuses_large_buffers_is_left_with_the_largest_that_it_allows() {
        const DEFAULT: usize = 42_080;
        for (allowed, expected) in [(1_864_135, 1_864_135), (1 << 30, 4 << 20), (0, DEFAULT)] {
            let (mut size, mut calls) = (DEFAULT, 0);
            set_largest(4 << 20, |bytes| {
                calls += 1;
                size = if bytes <= allowed { bytes } else { size };
                bytes <= allowed
            });
            assert!(size == expected && calls < 25, "{size} after {calls} calls");
        }
    }
}
