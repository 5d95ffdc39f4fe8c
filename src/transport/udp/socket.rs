//! The one place where Linux's calls and the portable fallback part ways.

use std::io;
use std::net::UdpSocket;
use std::os::fd::RawFd;

#[cfg(target_os = "linux")]
use super::linux::{Batching, Linux};
use super::portable::Portable;
use crate::route::{Fault, Route};
use crate::transport::Arrival;

/// An enum and not a trait object: just after a system call, each indirect call and return is
/// mispredicted.
pub(super) enum Socket {
    #[cfg(target_os = "linux")]
    Linux(Linux),
    Portable(Portable),
}

impl Socket {
    /// Uses `socket` in the best way that the system has, or in the one that `AMCELL_UDP` names.
    pub fn new(socket: UdpSocket) -> io::Result<Self> {
        let choice = std::env::var_os("AMCELL_UDP").unwrap_or_default();
        match choice.to_string_lossy().as_ref() {
            #[cfg(target_os = "linux")]
            "" | "gso" => Ok(Self::Linux(Linux::new(socket, Batching::Offload, None)?)),
            #[cfg(target_os = "linux")]
            "mmsg" => Ok(Self::Linux(Linux::new(socket, Batching::List, None)?)),
            name if name.is_empty() || name == "portable" => {
                let bound = socket.local_addr()?;
                Ok(Self::Portable(Portable {
                    is_ipv6: bound.is_ipv6(),
                    origin: Route::to(bound),
                    socket,
                }))
            }
            other => Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                format!("AMCELL_UDP is {other:?}; it can be gso, mmsg or portable"),
            )),
        }
    }

    /// Sends `bytes` as datagrams of `segment` bytes.
    #[inline(always)]
    pub fn send(&mut self, route: &Route, bytes: &[u8], segment: usize) -> Result<(), Fault> {
        match self {
            #[cfg(target_os = "linux")]
            Self::Linux(socket) => socket.send(route, bytes, segment),
            Self::Portable(socket) => socket.send(route, bytes, segment),
        }
    }

    #[inline(always)]
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub fn receive(&mut self, buffer: &mut [u8], hurried: bool) -> io::Result<Option<Arrival>> {
        match self {
            #[cfg(target_os = "linux")]
            Self::Linux(socket) => socket.receive(buffer, hurried),
            Self::Portable(socket) => socket.receive(buffer),
        }
    }

    /// Where the last read came from.
    pub fn origin(&self) -> Route {
        match self {
            #[cfg(target_os = "linux")]
            Self::Linux(socket) => socket.origin,
            Self::Portable(socket) => socket.origin,
        }
    }

    pub fn raw_fd(&self) -> RawFd {
        match self {
            #[cfg(target_os = "linux")]
            Self::Linux(socket) => socket.raw_fd(),
            Self::Portable(socket) => socket.raw_fd(),
        }
    }

    /// Bytes that the kernel has taken and not yet sent, where it tells.
    pub fn unsent_bytes(&self) -> usize {
        match self {
            #[cfg(target_os = "linux")]
            Self::Linux(socket) => socket.unsent_bytes(),
            Self::Portable(_) => 0,
        }
    }

    /// Looks for error reports at the next read.
    pub fn expect_errors(&mut self) {
        #[cfg(target_os = "linux")]
        if let Self::Linux(socket) = self {
            socket.expect_errors();
        }
    }

    /// A second socket on the same port that serves `route` alone, where the system allows one.
    pub fn dedicate(&self, route: &Route) -> io::Result<Self> {
        match (self, route) {
            #[cfg(target_os = "linux")]
            (Self::Linux(socket), route) => socket.dedicate(route).map(Self::Linux),
            (Self::Portable(_), _) => Err(io::ErrorKind::Unsupported.into()),
        }
    }
}
