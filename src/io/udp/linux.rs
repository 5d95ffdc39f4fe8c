//! A socket that uses what Linux adds: segmentation offload, source addresses and ICMP reports.
//!
//! One that takes [naps](super::nap) is in blocking mode, so every other call says not to wait.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, RawFd};

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use socket2::SockRef;

use super::list::ReadList;
use super::portable::{fault_of, for_family};
use super::socket::Found;
use super::syscalls::{self, Details, Envelope, MAX_BATCH};
use crate::logging::log_later;
use crate::route::{Fault, Route};

/// A security module refuses a read with `EACCES`, which an ICMP report can cause too. That fails
/// one read, so this many failures in a row mean that the socket is broken.
const MAX_UNEXPLAINED_ERRORS: u16 = 4096;

/// Linux copies a datagram into memory of its own, which above about this size is slow to get and
/// to free. For a batch it uses pages that it keeps, so a longer one is sent as a batch of one.
const MAX_PLAIN_BYTES: usize = 3700;

/// How a batch of datagrams is handed to the kernel. Each falls back to the next if it is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Batching {
    /// As one buffer that the kernel cuts up and, when receiving, joins (GSO and GRO).
    Offload,
    /// As a list, with `sendmmsg` and `recvmmsg`.
    List,
    /// With a call for each.
    None,
}

pub(super) struct Linux {
    socket: UdpSocket,
    bound: SocketAddr,
    batching: Batching,
    /// Set if the kernel does not join datagrams, and reads them by the list.
    list: Option<ReadList>,
    /// Set if the socket is connected, and so serves only this route.
    only: Option<Route>,
    /// Where the last read came from.
    pub origin: Route,
    /// Whether the socket has many addresses, and reads tell which of them was called.
    pub reads_local_address: bool,
    pub never_fragments: bool,
    has_errors: bool,
    /// Reads in a row that have failed with nothing in the error queue to say why.
    unexplained_errors: u16,
    /// The datagram at the head of the queue has been read, and is yet to be taken off.
    has_peeked: bool,
    /// Until then, a connected socket may hold what others sent before it was connected.
    has_been_empty: bool,
}

impl Linux {
    /// Sets the options that the system allows. Without one, the socket does what the portable one
    /// does.
    pub fn new(socket: UdpSocket, bound: SocketAddr, mut batching: Batching) -> Self {
        let set = |level, name, value| {
            let outcome = syscalls::set_option(socket.as_fd(), level, name, value);
            if let Err(error) = &outcome {
                log_later!(Debug, "doing without socket option {name} of level {level}: {error}");
            }
            outcome.is_ok()
        };
        // A dual-stack socket needs the IPv4 options as well.
        let mut never_fragments =
            set(libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO);
        set(libc::IPPROTO_IP, libc::IP_RECVERR, 1);
        let (level, packet_info) = if bound.is_ipv6() {
            never_fragments &=
                set(libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO);
            set(libc::IPPROTO_IPV6, libc::IPV6_RECVERR, 1);
            (libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO)
        } else {
            (libc::IPPROTO_IP, libc::IP_PKTINFO)
        };
        let reads_local_address = bound.ip().is_unspecified() && set(level, packet_info, 1);
        // A kernel with GRO has GSO. One without would ignore a segment size, not refuse it.
        if batching == Batching::Offload && !set(libc::SOL_UDP, libc::UDP_GRO, 1) {
            batching = Batching::List;
        }
        Self {
            socket,
            bound,
            batching,
            list: (batching == Batching::List).then(ReadList::new),
            only: None,
            origin: Route::to(bound),
            reads_local_address,
            never_fragments,
            has_errors: false,
            unexplained_errors: 0,
            has_peeked: false,
            has_been_empty: false,
        }
    }

    /// A second socket on this one's port, at `local`.
    pub fn share_port(&self, local: SocketAddr, receive_buffer_bytes: usize) -> io::Result<Self> {
        let main = SockRef::from(&self.socket);
        let socket = super::bind::unbound(local, receive_buffer_bytes)?;
        // `SO_REUSEPORT` lets in only sockets of the same user, where `SO_REUSEADDR` would let in
        // anyone's. It is on for this one call, so that no other program of that user can join
        // later.
        socket.set_reuse_port(true)?;
        main.set_reuse_port(true)?;
        let bound = socket.bind(&local.into());
        main.set_reuse_port(false)?;
        bound?;
        socket.set_reuse_port(false)?;
        Ok(Self::new(socket.into(), local, self.batching))
    }

    pub fn connect(&mut self, route: &Route) -> io::Result<()> {
        self.socket.connect(route.remote)?;
        self.only = Some(*route);
        self.has_been_empty = false;
        Ok(())
    }

    #[inline(always)]
    pub fn send(&mut self, route: &Route, bytes: &[u8], segment: usize) -> Result<(), Fault> {
        if self.only.is_some() && bytes.len() <= segment.min(MAX_PLAIN_BYTES) {
            match rustix::net::send(&self.socket, bytes, SendFlags::DONTWAIT) {
                Ok(_) => return Ok(()),
                Err(error) if fault_of(&error.into()) == Fault::Dropped => {
                    return Err(Fault::Dropped);
                }
                Err(_) => self.has_errors = true,
            }
        }
        self.send_with_retries(route, bytes, segment)
    }

    /// An ICMP error fails the next send, whoever that is for. The error queue names the real peer,
    /// so only an error that keeps coming back is about this route.
    #[inline(never)]
    fn send_with_retries(
        &mut self,
        route: &Route,
        bytes: &[u8],
        segment: usize,
    ) -> Result<(), Fault> {
        let mut fault = Fault::Dropped;
        for _ in 0..3 {
            let Err(error) = self.try_send(route, bytes, segment) else { return Ok(()) };
            self.has_errors = true;
            fault = fault_of(&error);
            if fault == Fault::Dropped {
                break;
            }
        }
        Err(if fault == Fault::PortClosed { Fault::Dropped } else { fault })
    }

    fn try_send(&mut self, route: &Route, bytes: &[u8], segment: usize) -> io::Result<()> {
        let envelope = match self.only {
            Some(_) => Envelope { to: None, from: None },
            None => Envelope {
                to: Some(for_family(route.remote, self.bound.is_ipv6()).into()),
                from: route.local,
            },
        };
        let fd = self.socket.as_fd();
        let segment = segment.min(bytes.len());
        let is_plain = bytes.len() <= segment.min(MAX_PLAIN_BYTES);
        let mut batching = if is_plain { Batching::None } else { self.batching };
        let mut is_unsupported = false;
        if batching == Batching::Offload {
            let Err(error) = syscalls::send(fd, &envelope, bytes, Some(segment as u16)) else {
                return Ok(());
            };
            match Errno::from_io_error(&error) {
                Some(Errno::IO | Errno::OPNOTSUPP) => is_unsupported = true,
                // The path's MTU may be to blame, which single datagrams will show.
                Some(Errno::INVAL | Errno::MSGSIZE) => {}
                _ => return Err(error),
            }
            batching = Batching::List;
        }
        let mut rest = bytes;
        // A partial send loses its error, which the next call then gives.
        while batching == Batching::List && !rest.is_empty() {
            match syscalls::send_many(fd, &envelope, rest, segment) {
                Ok(sent) => {
                    rest = rest.get(sent.clamp(1, MAX_BATCH) * segment..).unwrap_or_default()
                }
                // A firewall's drop looks the same, so only a missing call is remembered.
                Err(error) if is_forbidden(&error) => {
                    is_unsupported = Errno::from_io_error(&error) == Some(Errno::NOSYS);
                    batching = Batching::None;
                }
                Err(error) => return Err(error),
            }
        }
        rest.chunks(segment)
            .try_for_each(|datagram| syscalls::send(fd, &envelope, datagram, None))?;
        if is_unsupported {
            log_later!(
                Debug,
                "batching by {:?} does not work here; using {batching:?}",
                self.batching
            );
            self.batching = batching;
        }
        Ok(())
    }

    /// A read that `is_hurried` leaves the datagram queued until the next read, so that the kernel
    /// frees it after the answer has gone and not before.
    #[inline(always)]
    pub fn receive(&mut self, buffer: &mut [u8], is_hurried: bool) -> io::Result<Option<Found>> {
        if self.has_peeked {
            // If an error comes in its place, the datagram is read again, as a harmless duplicate.
            let taken = rustix::net::recv(&self.socket, &mut [0_u8; 0], RecvFlags::DONTWAIT);
            self.has_errors = self.has_errors || taken.is_err();
            self.has_peeked = false;
        }
        if self.has_errors || self.reads_local_address || self.list.is_some() {
            return self.receive_with_details(buffer, libc::MSG_DONTWAIT);
        }
        let flags =
            RecvFlags::DONTWAIT | if is_hurried { RecvFlags::PEEK } else { RecvFlags::empty() };
        if let (Some(only), true) = (&self.only, self.has_been_empty) {
            return match rustix::net::recv(&self.socket, buffer, flags) {
                Ok((bytes, _)) => {
                    self.has_peeked = is_hurried;
                    self.origin = *only;
                    Ok(Some(Found::Bytes(bytes as u32)))
                }
                Err(error) => self.on_receive_error(error.into()),
            };
        }
        self.receive_from(buffer, flags)
    }

    /// Lets [`Self::nap`] block, and returns a copy of the socket.
    pub fn allow_naps(&self) -> io::Result<UdpSocket> {
        if self.list.is_some() {
            return Err(io::ErrorKind::Unsupported.into());
        }
        // The kernel rounds this up to a tick.
        self.socket.set_read_timeout(Some(std::time::Duration::from_micros(1)))?;
        self.socket.set_nonblocking(false)?;
        self.socket.try_clone()
    }

    /// Reads once, and waits for a tick or two if there is nothing yet.
    pub fn nap(&mut self, buffer: &mut [u8]) -> io::Result<Option<Found>> {
        debug_assert!(!self.has_peeked && self.only.is_none());
        if self.has_errors || self.reads_local_address {
            self.receive_with_details(buffer, 0)
        } else {
            self.receive_from(buffer, RecvFlags::empty())
        }
    }

    #[inline(never)]
    fn receive_from(&mut self, buffer: &mut [u8], flags: RecvFlags) -> io::Result<Option<Found>> {
        match rustix::net::recvfrom(&self.socket, buffer, flags) {
            Ok((bytes, _, remote)) => {
                self.has_peeked = flags.contains(RecvFlags::PEEK);
                Ok(Some(self.found(bytes, remote.and_then(|remote| remote.try_into().ok()), None)))
            }
            Err(error) => self.on_receive_error(error.into()),
        }
    }

    #[inline(never)]
    fn receive_with_details(
        &mut self,
        buffer: &mut [u8],
        flags: libc::c_int,
    ) -> io::Result<Option<Found>> {
        if self.has_errors {
            match self.next_error() {
                Some(found) => return Ok(Some(found)),
                None => self.has_errors = false,
            }
        }
        let fd = self.socket.as_fd();
        let outcome = match self.list.as_mut().map(|list| list.receive(fd, buffer)) {
            Some(Err(error)) if is_forbidden(&error) => {
                self.list = None;
                syscalls::receive(fd, buffer, flags)
            }
            Some(outcome) => outcome,
            None => syscalls::receive(fd, buffer, flags),
        };
        match outcome {
            Ok(Details { bytes, remote, local, .. }) => Ok(Some(self.found(bytes, remote, local))),
            Err(error) => self.on_receive_error(error),
        }
    }

    #[inline(always)]
    fn on_receive_error(&mut self, error: io::Error) -> io::Result<Option<Found>> {
        if error.raw_os_error() == Some(libc::EAGAIN) {
            self.has_been_empty = true;
            self.unexplained_errors = 0;
            return Ok(None);
        }
        self.on_rare_error(error)
    }

    #[cold]
    fn on_rare_error(&mut self, error: io::Error) -> io::Result<Option<Found>> {
        if error.kind() == io::ErrorKind::Interrupted {
            return Ok(None);
        } else if is_forbidden(&error)
            || matches!(error.raw_os_error(), Some(libc::EBADF | libc::ENOTSOCK))
        {
            return Err(error);
        }
        // Any other is the echo of an ICMP report, and must not look like an empty socket.
        self.has_errors = true;
        let report = self.next_error();
        self.unexplained_errors =
            if report.is_some() { 0 } else { self.unexplained_errors.saturating_add(1) };
        if self.unexplained_errors > MAX_UNEXPLAINED_ERRORS {
            return Err(error);
        }
        Ok(Some(report.unwrap_or(Found::Fault(Fault::Dropped))))
    }

    #[cold]
    fn next_error(&mut self) -> Option<Found> {
        loop {
            let report =
                syscalls::receive(self.socket.as_fd(), &mut [], libc::MSG_ERRQUEUE).ok()?;
            if let (Some(remote), Some(error)) = (report.remote, report.error) {
                self.origin = Route::to(remote);
                return Some(Found::Fault(fault_of(&error)));
            }
        }
    }

    #[inline]
    fn found(&mut self, bytes: usize, remote: Option<SocketAddr>, local: Option<IpAddr>) -> Found {
        self.unexplained_errors = 0;
        // A datagram from nowhere counts as an empty one, which is malformed.
        let Some(remote) = remote else { return Found::Bytes(0) };
        self.origin =
            Route { local: self.only.map_or(local, |only| only.local), ..Route::to(remote) };
        Found::Bytes(bytes as u32)
    }

    pub fn raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    pub fn unsent_bytes(&self) -> usize {
        syscalls::unsent_bytes(self.socket.as_fd()).unwrap_or(0)
    }

    /// Looks for error reports at the next read.
    pub fn expect_errors(&mut self) {
        self.has_errors = true;
    }
}

/// Whether this is how a sandbox refuses a system call. No ICMP report gives these errors.
fn is_forbidden(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `SO_NO_CHECK`, which makes the kernel refuse to cut a batch up, as some devices do.
    const NO_CHECKSUMS: libc::c_int = 11;

    #[test]
    fn a_batch_that_offload_refuses_goes_as_a_list_and_is_read_as_one() {
        let [mut sender, mut receiver] = [Batching::Offload, Batching::List].map(|batching| {
            let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
            socket.set_nonblocking(true).unwrap();
            let bound = socket.local_addr().unwrap();
            Linux::new(socket, bound, batching)
        });
        syscalls::set_option(sender.socket.as_fd(), libc::SOL_SOCKET, NO_CHECKSUMS, 1).unwrap();
        let sent: Vec<_> = (0..41 * 53).map(|index| (index / 53) as u8).collect();
        sender.send(&Route::to(receiver.bound), &sent, 2 * 53).unwrap();
        let (mut received, mut buffer) = (Vec::new(), [0; 2000]);
        let started = std::time::Instant::now();
        while received.len() < sent.len() && started.elapsed().as_secs() < 30 {
            if let Some(Found::Bytes(bytes)) = receiver.receive(&mut buffer, false).unwrap() {
                assert!(receiver.origin.remote == sender.bound && bytes <= 2 * 53);
                received.extend_from_slice(&buffer[..bytes as usize]);
            }
        }
        assert_eq!(received, sent);
    }
}
