//! A socket that uses what Linux adds: segmentation offload, source addresses and ICMP reports.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, RawFd};

use socket2::SockRef;

use super::list::ReadList;
use super::portable::{fault_of, for_family};
use super::syscalls::{self, Details, Envelope, MAX_BATCH};
use crate::route::{Fault, Route, canonical};
use crate::transport::Arrival;

/// How a batch of datagrams is handed to the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Batching {
    /// As one buffer that the kernel cuts up and, when receiving, joins (GSO and GRO).
    Offload,
    /// As a list, with `sendmmsg` and `recvmmsg`.
    List,
}

pub(super) struct Linux {
    socket: UdpSocket,
    bound: SocketAddr,
    batching: Batching,
    /// Set if the kernel does not join datagrams.
    list: Option<ReadList>,
    /// Set if the socket is connected, and so serves only this route.
    only: Option<Route>,
    /// Where the last read came from.
    pub origin: Route,
    is_wildcard: bool,
    has_errors: bool,
    /// The datagram at the head of the queue has been read, and is yet to be taken off.
    has_peeked: bool,
    /// Until then, a connected socket may hold what others sent between its bind and its connect.
    has_been_empty: bool,
}

impl Linux {
    pub fn new(socket: UdpSocket, mut batching: Batching, only: Option<Route>) -> io::Result<Self> {
        let bound = socket.local_addr()?;
        let set = |level, name, value| syscalls::set_option(socket.as_fd(), level, name, value);
        let wildcard = i32::from(bound.ip().is_unspecified());
        // A dual-stack socket needs the IPv4 options as well.
        set(libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO)?;
        set(libc::IPPROTO_IP, libc::IP_RECVERR, 1)?;
        if bound.is_ipv6() {
            set(libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO)?;
            set(libc::IPPROTO_IPV6, libc::IPV6_RECVERR, 1)?;
            set(libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, wildcard)?;
        } else {
            set(libc::IPPROTO_IP, libc::IP_PKTINFO, wildcard)?;
        }
        // A kernel with GRO has GSO. One without would ignore a segment size, not refuse it.
        if batching == Batching::Offload && set(libc::SOL_UDP, libc::UDP_GRO, 1).is_err() {
            batching = Batching::List;
        }
        Ok(Self {
            socket,
            bound,
            batching,
            list: (batching == Batching::List).then(ReadList::new),
            only,
            origin: Route::to(bound),
            is_wildcard: wildcard == 1,
            has_errors: false,
            has_peeked: false,
            has_been_empty: false,
        })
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
        if bytes.len() <= segment {
            return syscalls::send(fd, &envelope, bytes, None);
        }
        let mut offload_failed = false;
        if self.batching == Batching::Offload {
            match syscalls::send(fd, &envelope, bytes, Some(segment as u16)) {
                Err(error)
                    if matches!(
                        error.raw_os_error(),
                        Some(libc::EIO | libc::EINVAL | libc::EMSGSIZE)
                    ) =>
                {
                    offload_failed = error.raw_os_error() == Some(libc::EIO);
                }
                outcome => return outcome,
            }
        }
        // A partial send loses its error, which the next call then gives.
        let mut rest = bytes;
        while !rest.is_empty() {
            let sent = syscalls::send_many(fd, &envelope, rest, segment)?.clamp(1, MAX_BATCH);
            rest = rest.get(sent * segment..).unwrap_or_default();
        }
        if offload_failed {
            log::debug!("segmentation offload does not work here; sending datagrams as lists");
            self.batching = Batching::List;
        }
        Ok(())
    }

    /// An ICMP error fails the next send, whoever that is for. The error queue names the real
    /// peer, so only an error that keeps coming back is about this route.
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

    #[inline(never)]
    fn receive_with_details(&mut self, buffer: &mut [u8]) -> io::Result<Option<Arrival>> {
        if self.has_errors {
            match self.next_error() {
                Some(arrival) => return Ok(Some(arrival)),
                None => self.has_errors = false,
            }
        }
        let outcome = match &mut self.list {
            Some(list) => list.receive(self.socket.as_fd(), buffer),
            None => syscalls::receive(self.socket.as_fd(), buffer, 0),
        };
        match outcome {
            Ok(Details { bytes, remote, local, .. }) => {
                Ok(Some(self.arrival(bytes, remote, local)))
            }
            Err(error) => self.on_receive_error(error),
        }
    }

    #[inline(always)]
    fn on_receive_error(&mut self, error: io::Error) -> io::Result<Option<Arrival>> {
        match error.raw_os_error() {
            Some(libc::EAGAIN) => {
                self.has_been_empty = true;
                Ok(None)
            }
            Some(libc::EBADF | libc::ENOTSOCK) => Err(error),
            // Any other is the echo of an ICMP report, and must not look like an empty socket.
            _ => {
                self.has_errors = true;
                Ok(Some(self.next_error().unwrap_or(Arrival::Fault(Fault::Dropped))))
            }
        }
    }

    #[cold]
    fn next_error(&mut self) -> Option<Arrival> {
        loop {
            let report =
                syscalls::receive(self.socket.as_fd(), &mut [], libc::MSG_ERRQUEUE).ok()?;
            if let (Some(remote), Some(error)) = (report.remote, report.error) {
                self.origin = Route::to(remote);
                return Some(Arrival::Fault(fault_of(&error)));
            }
        }
    }

    #[inline(always)]
    pub fn send(&mut self, route: &Route, bytes: &[u8], segment: usize) -> Result<(), Fault> {
        if self.only.is_some() && bytes.len() <= segment {
            match syscalls::send_plain(self.socket.as_fd(), bytes) {
                Ok(()) => return Ok(()),
                Err(error) if fault_of(&error) == Fault::Dropped => return Err(Fault::Dropped),
                Err(_) => self.has_errors = true,
            }
        }
        self.send_with_retries(route, bytes, segment)
    }

    /// A `hurried` read leaves the datagram queued until the next read, so that the kernel frees
    /// it after the answer has gone and not before.
    #[inline(always)]
    pub fn receive(&mut self, buffer: &mut [u8], hurried: bool) -> io::Result<Option<Arrival>> {
        if self.has_peeked {
            // If an error comes in its place, the datagram is read again, as a harmless duplicate.
            self.has_errors |=
                syscalls::receive_connected(self.socket.as_fd(), &mut [], 0).is_err();
            self.has_peeked = false;
        }
        if self.has_errors || self.is_wildcard || self.list.is_some() {
            return self.receive_with_details(buffer);
        }
        let (fd, flags) = (self.socket.as_fd(), if hurried { libc::MSG_PEEK } else { 0 });
        if let (Some(only), true) = (&self.only, self.has_been_empty) {
            return match syscalls::receive_connected(fd, buffer, flags) {
                Ok(bytes) => {
                    (self.has_peeked, self.origin) = (hurried, *only);
                    Ok(Some(Arrival::of_bytes(bytes)))
                }
                Err(error) => self.on_receive_error(error),
            };
        }
        match syscalls::receive_plain(fd, buffer, flags) {
            Ok((bytes, remote)) => {
                self.has_peeked = hurried;
                Ok(Some(self.arrival(bytes, remote, None)))
            }
            Err(error) => self.on_receive_error(error),
        }
    }

    #[inline]
    fn arrival(
        &mut self,
        bytes: usize,
        remote: Option<SocketAddr>,
        local: Option<IpAddr>,
    ) -> Arrival {
        let Some(remote) = remote else { return Arrival::Malformed };
        self.origin =
            Route { local: self.only.map_or(local, |only| only.local), ..Route::to(remote) };
        Arrival::of_bytes(bytes)
    }

    pub fn raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    pub fn unsent_bytes(&self) -> usize {
        syscalls::unsent_bytes(self.socket.as_fd()).unwrap_or(0)
    }

    pub fn expect_errors(&mut self) {
        self.has_errors = true;
    }

    /// A second socket on the same port that serves `route` alone.
    pub fn dedicate(&self, route: &Route) -> io::Result<Self> {
        let mut local = canonical(self.bound);
        match route.local {
            Some(ip) => local.set_ip(ip),
            None if local.ip().is_unspecified() => return Err(io::ErrorKind::Unsupported.into()),
            None => {}
        }
        let main = SockRef::from(&self.socket);
        // The kernel reports twice what was asked for.
        let socket = super::new_socket(local, main.recv_buffer_size()? / 2)?;
        // The port is shareable for this one call only, so no other program can join in later.
        socket.set_reuse_address(true)?;
        main.set_reuse_address(true)?;
        let bound = socket.bind(&local.into());
        main.set_reuse_address(false)?;
        bound?;
        socket.set_reuse_address(false)?;
        socket.connect(&route.remote.into())?;
        Self::new(socket.into(), self.batching, Some(*route))
    }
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
            Linux::new(socket, batching, None).unwrap()
        });
        syscalls::set_option(sender.socket.as_fd(), libc::SOL_SOCKET, NO_CHECKSUMS, 1).unwrap();
        let sent: Vec<_> = (0..41 * 53).map(|index| (index / 53) as u8).collect();
        sender.send(&Route::to(receiver.bound), &sent, 2 * 53).unwrap();
        let (mut received, mut buffer) = (Vec::new(), [0; 2000]);
        let started = std::time::Instant::now();
        while received.len() < sent.len() && started.elapsed().as_secs() < 30 {
            if let Some(Arrival::Cells(cells)) = receiver.receive(&mut buffer, false).unwrap() {
                assert!(receiver.origin.remote == sender.bound && cells <= 2);
                received.extend_from_slice(&buffer[..usize::from(cells) * 53]);
            }
        }
        assert_eq!(received, sent);
    }
}
