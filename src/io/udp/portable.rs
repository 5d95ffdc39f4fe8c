//! A socket that uses nothing beyond POSIX.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsRawFd, RawFd};

use super::socket::Found;
use crate::route::{Fault, Route};

/// It makes one call per datagram, and hears no ICMP errors.
pub(super) struct Portable {
    socket: UdpSocket,
    is_ipv6: bool,
    /// Where the last read came from.
    pub origin: Route,
}

impl Portable {
    pub fn new(socket: UdpSocket, bound: SocketAddr) -> Self {
        Self { socket, is_ipv6: bound.is_ipv6(), origin: Route::to(bound) }
    }

    pub fn send(&mut self, route: &Route, bytes: &[u8], segment: usize) -> Result<(), Fault> {
        let remote = for_family(route.remote, self.is_ipv6);
        for datagram in bytes.chunks(segment) {
            self.socket.send_to(datagram, remote).map_err(|error| fault_of(&error))?;
        }
        Ok(())
    }

    pub fn receive(&mut self, buffer: &mut [u8]) -> io::Result<Option<Found>> {
        match self.socket.recv_from(buffer) {
            Ok((bytes, from)) => {
                self.origin = Route::to(from);
                Ok(Some(Found::Bytes(bytes as u32)))
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub fn raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

/// The form of `address` that a socket of the given family takes.
pub(super) fn for_family(address: SocketAddr, is_ipv6: bool) -> SocketAddr {
    match address {
        SocketAddr::V4(v4) if is_ipv6 => {
            SocketAddr::new(v4.ip().to_ipv6_mapped().into(), v4.port())
        }
        _ => address,
    }
}

/// What an error means for a route.
///
/// A full queue is ordinary loss. So is a packet that this host's firewall drops (`EPERM`), as such
/// rules often drop only a share. A firewall that says that it rejects gives `EACCES` over IPv6,
/// and `EHOSTUNREACH` over IPv4.
pub(super) fn fault_of(error: &io::Error) -> Fault {
    match error.raw_os_error().unwrap_or_default() {
        libc::EMSGSIZE => Fault::TooLarge,
        libc::ECONNREFUSED => Fault::PortClosed,
        libc::EACCES
        | libc::EADDRNOTAVAIL
        | libc::EHOSTDOWN
        | libc::EHOSTUNREACH
        | libc::EINVAL
        | libc::ENETDOWN
        | libc::ENETUNREACH
        | libc::ENODEV
        | libc::ENOPROTOOPT => Fault::Unreachable,
        _ => Fault::Dropped,
    }
}
