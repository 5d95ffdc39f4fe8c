//! Making a UDP socket, with whichever of its options the system allows.
//!
//! A sandbox may refuse any option. None is needed, so only a failure to bind is an error.

use std::io;
use std::net::{SocketAddr, UdpSocket};

use socket2::{Domain, Socket, Type};

const SEND_BUFFER_BYTES: usize = 4 << 20;
/// Stands in for the size of a buffer that the system will not tell. None is known to be smaller.
const ASSUMED_BUFFER_BYTES: usize = 40 << 10;

/// Where an endpoint's socket comes from.
pub(crate) enum Port {
    Address(SocketAddr),
    /// A socket that is bound already. It may outlive the endpoint, in its owner's hands.
    Socket(UdpSocket),
}

impl Port {
    pub(super) fn open(self, wanted_receive_bytes: usize) -> io::Result<(UdpSocket, Bound)> {
        match self {
            Self::Address(address) => bind(address, wanted_receive_bytes, false),
            Self::Socket(socket) => adopt(socket, wanted_receive_bytes),
        }
    }
}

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
fn bind(
    address: SocketAddr,
    wanted_receive_bytes: usize,
    joins: bool,
) -> io::Result<(UdpSocket, Bound)> {
    let socket = unbound(address, wanted_receive_bytes)?;
    if joins {
        socket.set_reuse_port(true)?;
    }
    if address.is_ipv6() && address.ip().is_unspecified() {
        // If the option is refused, the system's default holds, and that is usually what we want.
        _ = socket.set_only_v6(false);
    }
    socket.bind(&address.into())?;
    describe(socket, wanted_receive_bytes)
}

/// Takes a socket that another has bound, after checking that it can serve.
fn adopt(socket: UdpSocket, wanted_receive_bytes: usize) -> io::Result<(UdpSocket, Bound)> {
    let socket = Socket::from(socket);
    let refuse =
        |why| Err(io::Error::new(io::ErrorKind::InvalidInput, format!("the socket {why}")));
    match socket.local_addr().map(|address| address.as_socket()) {
        Ok(Some(address)) if socket.r#type()? == Type::DGRAM && address.port() == 0 => {
            return refuse("is not bound");
        }
        Ok(Some(_)) if socket.r#type()? == Type::DGRAM => {}
        _ => return refuse("is no UDP socket; systemd makes one for `ListenDatagram=PORT`"),
    }
    if socket.peer_addr().is_ok() {
        return refuse("is connected, and so would hear only one peer");
    }
    socket.set_nonblocking(true)?;
    // Its owner may have given it larger buffers than this process could ask for.
    if socket.recv_buffer_size().is_ok_and(|bytes| bytes < wanted_receive_bytes) {
        set_largest(wanted_receive_bytes, |bytes| socket.set_recv_buffer_size(bytes).is_ok());
    }
    if socket.send_buffer_size().is_ok_and(|bytes| bytes < SEND_BUFFER_BYTES) {
        set_largest(SEND_BUFFER_BYTES, |bytes| socket.set_send_buffer_size(bytes).is_ok());
    }
    describe(socket, wanted_receive_bytes)
}

fn describe(socket: Socket, wanted_receive_bytes: usize) -> io::Result<(UdpSocket, Bound)> {
    let is_v6_only = socket.only_v6().unwrap_or(false);
    let [receive_buffer_bytes, send_buffer_bytes] =
        [socket.recv_buffer_size(), socket.send_buffer_size()]
            .map(|size| size.unwrap_or(ASSUMED_BUFFER_BYTES));
    let socket = UdpSocket::from(socket);
    let address = socket.local_addr()?;
    let bound = Bound {
        address,
        is_dual_stack: address.is_ipv6() && address.ip().is_unspecified() && !is_v6_only,
        receive_buffer_bytes,
        send_buffer_bytes,
        wanted_receive_bytes,
    };
    Ok((socket, bound))
}

/// Binds a socket for each of `receive_buffers` at the address of `first`, which has had it alone.
#[cfg(target_os = "linux")]
pub(super) fn form_group(
    first: (UdpSocket, Bound),
    receive_buffers: &[usize],
    steering_byte: u32,
) -> io::Result<Vec<(UdpSocket, Bound)>> {
    use std::os::fd::AsFd;

    let mut sockets = vec![first];
    socket2::SockRef::from(&sockets[0].0).set_reuse_port(true)?;
    for &bytes in receive_buffers {
        sockets.push(bind(sockets[0].1.address, bytes, true)?);
    }
    super::syscalls::steer_by_byte(sockets[0].0.as_fd(), steering_byte)?;
    Ok(sockets)
}

#[cfg(not(target_os = "linux"))]
pub(super) fn form_group(
    _: (UdpSocket, Bound),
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
    let mut accepted = ASSUMED_BUFFER_BYTES;
    let mut refused = wanted;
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
