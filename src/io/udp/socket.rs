//! One socket, and the one place where Linux's calls and the portable fallback part ways.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::RawFd;

#[cfg(target_os = "linux")]
use super::linux::{Batching, Linux};
use super::portable::Portable;
use crate::route::{Fault, Route};

/// What a read has found. Where it came from is [apart](Socket::origin), so that this fits a
/// register.
#[derive(Clone, Copy, Debug)]
pub(in crate::io) enum Found {
    Bytes(u32),
    Fault(Fault),
}

pub(super) struct Socket {
    calls: Calls,
    /// Whether it may hold datagrams that epoll, being edge-triggered, will not announce again.
    may_hold_more: bool,
}

/// An enum and not a trait object: just after a system call, each indirect call is mispredicted.
enum Calls {
    #[cfg(target_os = "linux")]
    Linux(Linux),
    Portable(Portable),
}

impl Socket {
    /// Uses `socket` in the best way that the system has, or in the one that `AMCELL_UDP` names.
    pub fn new(socket: UdpSocket, bound: SocketAddr) -> io::Result<Self> {
        let choice = std::env::var_os("AMCELL_UDP").unwrap_or_default();
        let calls = match choice.to_string_lossy().as_ref() {
            #[cfg(target_os = "linux")]
            "" | "gso" => Calls::Linux(Linux::new(socket, bound, Batching::Offload)),
            #[cfg(target_os = "linux")]
            "mmsg" => Calls::Linux(Linux::new(socket, bound, Batching::List)),
            name if name.is_empty() || name == "portable" => {
                Calls::Portable(Portable::new(socket, bound))
            }
            other => {
                let message = format!("AMCELL_UDP is {other:?}; it can be gso, mmsg or portable");
                return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
            }
        };
        Ok(Self { calls, may_hold_more: false })
    }

    /// Whether it hears of closed ports.
    pub fn hears_faults(&self) -> bool {
        !matches!(self.calls, Calls::Portable(_))
    }

    /// Sends `bytes` as datagrams of `segment` bytes.
    #[inline(always)]
    pub fn send(&mut self, route: &Route, bytes: &[u8], segment: usize) -> Result<(), Fault> {
        match &mut self.calls {
            #[cfg(target_os = "linux")]
            Calls::Linux(socket) => socket.send(route, bytes, segment),
            Calls::Portable(socket) => socket.send(route, bytes, segment),
        }
    }

    /// Reads once. A caller that `is_hurried` wants to answer as soon as it can.
    #[inline(always)]
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub fn receive(&mut self, buffer: &mut [u8], is_hurried: bool) -> io::Result<Option<Found>> {
        let found = match &mut self.calls {
            #[cfg(target_os = "linux")]
            Calls::Linux(socket) => socket.receive(buffer, is_hurried),
            Calls::Portable(socket) => socket.receive(buffer),
        }?;
        self.may_hold_more = found.is_some();
        Ok(found)
    }

    /// Lets [`Self::nap`] block, if this kind of socket can, and returns a copy of it.
    pub fn allow_naps(&self) -> io::Result<UdpSocket> {
        match &self.calls {
            #[cfg(target_os = "linux")]
            Calls::Linux(socket) => socket.allow_naps(),
            Calls::Portable(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// Reads once, and waits for a moment if there is nothing yet.
    pub fn nap(&mut self, buffer: &mut [u8]) -> io::Result<Option<Found>> {
        let found = match &mut self.calls {
            #[cfg(target_os = "linux")]
            Calls::Linux(socket) => socket.nap(buffer),
            Calls::Portable(socket) => socket.receive(buffer),
        }?;
        self.may_hold_more = found.is_some();
        Ok(found)
    }

    #[inline(always)]
    pub fn may_hold_more(&self) -> bool {
        self.may_hold_more
    }

    /// Takes in epoll's word that there is something to read, which may be an error report.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub fn on_ready(&mut self, has_error: bool) {
        self.may_hold_more = true;
        #[cfg(target_os = "linux")]
        if let (Calls::Linux(socket), true) = (&mut self.calls, has_error) {
            socket.expect_errors();
        }
    }

    /// Who sent what the last read found, or whom its fault is about.
    #[inline(always)]
    pub fn origin(&self) -> &Route {
        match &self.calls {
            #[cfg(target_os = "linux")]
            Calls::Linux(socket) => &socket.origin,
            Calls::Portable(socket) => &socket.origin,
        }
    }

    pub fn raw_fd(&self) -> RawFd {
        match &self.calls {
            #[cfg(target_os = "linux")]
            Calls::Linux(socket) => socket.raw_fd(),
            Calls::Portable(socket) => socket.raw_fd(),
        }
    }

    /// Whether a datagram that is too large for the path fails, and is not sent in fragments.
    #[inline]
    pub fn never_fragments(&self) -> bool {
        match &self.calls {
            #[cfg(target_os = "linux")]
            Calls::Linux(socket) => socket.never_fragments,
            Calls::Portable(_) => false,
        }
    }

    /// Whether the routes that it reads say which of its addresses was called.
    #[cfg(all(feature = "xdp", target_os = "linux"))]
    pub fn reads_local_address(&self) -> bool {
        matches!(&self.calls, Calls::Linux(socket) if socket.reads_local_address)
    }

    /// Bytes that the kernel has taken and not yet sent, where it tells.
    pub fn unsent_bytes(&self) -> usize {
        match &self.calls {
            #[cfg(target_os = "linux")]
            Calls::Linux(socket) => socket.unsent_bytes(),
            Calls::Portable(_) => 0,
        }
    }

    /// A second socket on this one's port at `local`, which serves `route` alone.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub fn share_port(
        &self,
        local: SocketAddr,
        route: &Route,
        buffer_bytes: usize,
    ) -> io::Result<Self> {
        match &self.calls {
            #[cfg(target_os = "linux")]
            Calls::Linux(main) => {
                let mut socket = main.share_port(local, buffer_bytes)?;
                socket.connect(route)?;
                Ok(Self { calls: Calls::Linux(socket), may_hold_more: true })
            }
            Calls::Portable(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// Has a socket from [`Self::share_port`] serve `route` in place of the one that it had.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub fn connect(&mut self, route: &Route) -> io::Result<()> {
        match &mut self.calls {
            #[cfg(target_os = "linux")]
            Calls::Linux(socket) => socket.connect(route),
            Calls::Portable(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }
}
