//! A socket that uses nothing beyond POSIX.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsRawFd, RawFd};

use crate::route::{Fault, Route};
use crate::transport::Arrival;

/// It makes one call per datagram, and hears no ICMP errors.
pub(super) struct Portable {
    pub socket: UdpSocket,
    pub is_ipv6: bool,
    pub origin: Route,
}

impl Portable {
    pub fn send(&mut self, route: &Route, bytes: &[u8], segment: usize) -> Result<(), Fault> {
        let remote = for_family(route.remote, self.is_ipv6);
        for datagram in bytes.chunks(segment) {
            self.socket.send_to(datagram, remote).map_err(|error| fault_of(&error))?;
        }
        Ok(())
    }

    pub fn receive(&mut self, buffer: &mut [u8]) -> io::Result<Option<Arrival>> {
        match self.socket.recv_from(buffer) {
            Ok((bytes, from)) => {
                self.origin = Route::to(from);
                Ok(Some(Arrival::of_bytes(bytes)))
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

/// What an error means for a route. Full queues and firewalls are ordinary loss.
pub(super) fn fault_of(error: &io::Error) -> Fault {
    use io::ErrorKind::{
        AddrNotAvailable, ConnectionRefused, HostUnreachable, InvalidInput, NetworkUnreachable,
    };
    match error.kind() {
        _ if error.raw_os_error() == Some(libc::EMSGSIZE) => Fault::TooLarge,
        ConnectionRefused => Fault::PortClosed,
        HostUnreachable | NetworkUnreachable | AddrNotAvailable | InvalidInput => {
            Fault::Unreachable
        }
        _ => Fault::Dropped,
    }
}
