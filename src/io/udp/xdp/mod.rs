//! AF_XDP: a way around the kernel's network stack for the datagrams on one interface.
//!
//! The UDP socket stays. It holds the port, gets ICMP's reports, and carries whatever cannot go this
//! way, so to the protocol this is only a quicker socket.

mod frame;
mod netlink;
mod next_hop;
mod program;
mod socket;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::Duration;

use mio::Registry;
use rustix::io::Errno;

use super::{Found, Source, Udp, WAKER};
use crate::io::readiness;
use crate::logging::log_later;
use crate::route::{Fault, Route, canonical};
use crate::time::{MICROSECOND, MILLISECOND, Nanos};
use next_hop::NextHops;
use program::{MAX_ADDRESSES, Program};
use socket::{MAX_FRAME_BYTES, RECEIVE_BYTES, Socket};

/// How long it trusts what the kernel has said of next hops and of the interface's addresses.
const REFRESH_INTERVAL: Nanos = 250 * MILLISECOND;
/// A system call is a tenth of a round trip, so a quiet UDP socket is read only this often. After it
/// has been used, it is read at every poll for a while.
const UDP_INTERVAL: Nanos = 100 * MICROSECOND;
const UDP_ATTENTION: Nanos = MILLISECOND;
/// How often a read that may spin looks at the ring: for a few microseconds.
const SPIN_LOOKS: usize = 4096;
/// Being watched by epoll slows each arrival, so that ends after this many with no sleep between.
const UNWATCH_AFTER_READS: u32 = 32;
/// How soon frames that the driver had no room for are offered again.
const RETRY_AFTER: Duration = Duration::from_millis(1);

pub(super) struct Xdp {
    program: Program,
    socket: Socket,
    next_hops: NextHops,
    bound: SocketAddr,
    is_dual_stack: bool,
    /// Whether routes name our address, as those do that the UDP socket reads.
    names_local_address: bool,
    /// The addresses whose frames the program takes.
    addresses: Vec<IpAddr>,
    /// Who sent what the last read found.
    pub origin: Route,
    /// Set while epoll watches the socket: how many reads there have been since the last sleep.
    reads_since_sleep: Option<u32>,
    is_down: bool,
    now: Nanos,
    refresh_at: Nanos,
    udp_due_at: Nanos,
    udp_watched_until: Nanos,
}

impl Udp {
    /// Takes this socket's datagrams on the interface with this `name` through AF_XDP.
    pub fn use_xdp(&mut self, name: &str) -> io::Result<()> {
        let xdp = Xdp::open(name, self).map_err(|error| explain(name, &error))?;
        self.bound.receive_buffer_bytes = self.bound.receive_buffer_bytes.min(RECEIVE_BYTES);
        // A nap could watch only the UDP socket.
        (self.xdp, self.can_nap) = (Some(Box::new(xdp)), Some(false));
        Ok(())
    }

    /// As [`Self::read`], with the ring first. The UDP socket goes first now and then, so that
    /// neither can starve.
    #[inline(never)]
    pub(super) fn read_with_xdp(
        &mut self,
        now: Nanos,
        may_spin: bool,
    ) -> io::Result<Option<Found>> {
        let is_udp_due = self.xdp().on_read(now);
        if is_udp_due && let Some(found) = self.read_beside_xdp(now)? {
            return Ok(Some(found));
        }
        let watches_udp = self.may_hold_more() || now < self.xdp().udp_watched_until;
        let (xdp, buffer) = (self.xdp.as_mut().expect(IS_USED), &mut self.buffer[..]);
        if (0..if may_spin && !watches_udp { SPIN_LOOKS } else { 1 })
            .any(|_| xdp.socket.has_input())
            && let Some(bytes) = xdp.receive(bytemuck::cast_slice_mut(buffer), self.poll.registry())
        {
            self.source = Source::Xdp;
            return Ok(Some(Found::Bytes(bytes as u32)));
        }
        if watches_udp && !is_udp_due { self.read_beside_xdp(now) } else { Ok(None) }
    }

    fn read_beside_xdp(&mut self, now: Nanos) -> io::Result<Option<Found>> {
        let found = self.read_sockets(now, false)?;
        match found {
            Some(Found::Bytes(_)) => self.xdp().udp_watched_until = now + UDP_ATTENTION,
            // The report may have changed a route, or its MTU.
            Some(Found::Fault(_)) => self.xdp().next_hops.forget(),
            None => {}
        }
        Ok(found)
    }

    #[inline(always)]
    fn xdp(&mut self) -> &mut Xdp {
        self.xdp.as_mut().expect(IS_USED)
    }
}

const IS_USED: &str = "only a socket that uses AF_XDP reads this way";

impl Xdp {
    fn open(name: &str, udp: &Udp) -> io::Result<Self> {
        let bound = canonical(udp.bound.address);
        let next_hops = NextHops::new(name, bound)?;
        let index = next_hops.interface.index;
        let (program, socket) =
            (Program::attach(&next_hops.interface, bound.port())?, Socket::bind(index)?);
        program.set_socket(socket.fd())?;
        let mut xdp = Self {
            program,
            socket,
            next_hops,
            bound,
            is_dual_stack: udp.bound.is_dual_stack,
            names_local_address: udp.main.reads_local_address(),
            addresses: Vec::new(),
            origin: Route::to(bound),
            reads_since_sleep: None,
            is_down: false,
            now: 0,
            refresh_at: 0,
            udp_due_at: 0,
            udp_watched_until: 0,
        };
        xdp.update_addresses()?;
        if xdp.addresses.is_empty() && !bound.ip().is_unspecified() {
            let why =
                format!("it does not have the address {}; bind one of its own, or all", bound.ip());
            return Err(io::Error::new(io::ErrorKind::AddrNotAvailable, why));
        }
        Ok(xdp)
    }

    /// Has the program take the frames for the addresses that the interface and the socket share.
    fn update_addresses(&mut self) -> io::Result<()> {
        let (bound, index) = (self.bound.ip(), Some(self.next_hops.interface.index));
        let is_served = |ip: &IpAddr| match bound.is_unspecified() {
            true => self.is_dual_stack || ip.is_ipv6() == bound.is_ipv6(),
            false => *ip == bound,
        };
        let own = if_addrs::get_if_addrs()?.into_iter().filter(|it| it.index == index);
        let wanted = Vec::from_iter(own.map(|it| it.ip()).filter(is_served).take(MAX_ADDRESSES));
        for gone in self.addresses.extract_if(.., |ip| !wanted.contains(ip)) {
            self.program.set_address(gone, false)?;
        }
        for ip in wanted {
            if !self.addresses.contains(&ip) {
                self.program.set_address(ip, true)?;
                self.addresses.push(ip);
            }
        }
        Ok(())
    }

    /// Does what is due, and returns whether it is the UDP socket's turn.
    #[inline(always)]
    fn on_read(&mut self, now: Nanos) -> bool {
        self.now = now;
        if now < self.udp_due_at {
            return false;
        }
        self.udp_due_at = now + UDP_INTERVAL;
        // The kernel also sends what is queued when epoll asks it, so an empty queue must end `is_down` too.
        if self.is_down || self.socket.has_queued() {
            self.transmit();
        }
        if now >= self.refresh_at {
            self.refresh_at = now + REFRESH_INTERVAL;
            self.next_hops.forget();
            if let Err(error) = self.update_addresses() {
                log_later!(Debug, "cannot follow the addresses of the AF_XDP interface: {error}");
            }
        }
        true
    }

    /// Copies the next datagram to `buffer`, and returns its length, or 0 for a frame that holds none.
    /// As with GRO, those that follow from the same sender are added while they have that length.
    #[inline(always)]
    fn receive(&mut self, buffer: &mut [u8], registry: &Registry) -> Option<usize> {
        let (mut filled, mut first) = (0, None);
        while let Some(frame) = self.socket.peek() {
            let is_ours = |[from, to]: &[SocketAddr; 2]| {
                self.addresses.contains(&to.ip()) && !self.addresses.contains(&from.ip())
            };
            let datagram = frame::parse(frame).filter(|(addresses, _)| is_ours(addresses));
            let kind = datagram.map(|(addresses, payload)| (addresses, payload.len()));
            if *first.get_or_insert(kind) != kind {
                break;
            }
            let payload = datagram.map_or(&[][..], |(_, payload)| payload);
            buffer[filled..][..payload.len()].copy_from_slice(payload);
            filled += payload.len();
            self.socket.release();
            if filled == 0 || filled + MAX_FRAME_BYTES > buffer.len() {
                break;
            }
        }
        if let Some(([mut remote, local], _)) = first? {
            if let SocketAddr::V6(remote) = &mut remote {
                remote.set_scope_id(self.next_hops.interface.index);
            }
            let local = Some(local.ip()).filter(|_| self.names_local_address);
            self.origin = Route { local, ..Route::to(remote) };
        }
        self.reads_since_sleep = self.reads_since_sleep.map(|reads| reads.saturating_add(1));
        self.reads_since_sleep.take_if(|reads| {
            *reads > UNWATCH_AFTER_READS
                && readiness::unwatch(registry, self.socket.fd().as_raw_fd()).is_ok()
        });
        Some(filled)
    }

    /// Sends `bytes` as datagrams of `segment` bytes, or returns `None` if they are for the UDP socket.
    #[inline(never)]
    pub fn send(
        &mut self,
        route: &Route,
        bytes: &[u8],
        segment: usize,
    ) -> Option<Result<(), Fault>> {
        let fits = |hop: &&next_hop::NextHop| {
            let packet = hop.headers.packet_bytes() + segment.min(bytes.len());
            packet <= hop.mtu.min(MAX_FRAME_BYTES - frame::ETHERNET_HEADER_BYTES)
        };
        let Some(hop) = self.next_hops.find(route).filter(fits).filter(|_| !self.is_down) else {
            self.udp_watched_until = self.now + UDP_ATTENTION;
            return None;
        };
        let mut datagrams = bytes.chunks(segment);
        let are_queued = datagrams.all(|it| self.socket.queue(|room| hop.headers.write(it, room)));
        self.transmit();
        Some(if are_queued && !self.is_down { Ok(()) } else { Err(Fault::Dropped) })
    }

    /// While the interface is down, frames stay queued, and each attempt shows whether it still is.
    #[inline(always)]
    fn transmit(&mut self) {
        self.is_down = self.socket.transmit().is_err();
    }

    /// Has epoll watch the socket, and returns how long the sleep may be.
    pub fn before_sleep(
        &mut self,
        registry: &Registry,
        timeout: Option<Duration>,
    ) -> Option<Duration> {
        let fd = self.socket.fd().as_raw_fd();
        let is_watched =
            self.reads_since_sleep.is_some() || readiness::watch(registry, fd, WAKER).is_ok();
        self.reads_since_sleep = is_watched.then_some(0);
        match timeout {
            _ if self.socket.has_input() => Some(Duration::ZERO),
            _ if self.needs_poll() => Some(timeout.map_or(RETRY_AFTER, |it| it.min(RETRY_AFTER))),
            _ => timeout,
        }
    }

    /// Whether there is work for a poll that epoll will not announce.
    pub fn needs_poll(&self) -> bool {
        self.socket.has_input()
            || self.reads_since_sleep.is_none()
            || self.socket.has_queued() && !self.is_down
    }
}

/// Adds what is needed to an error from setting up.
fn explain(interface: &str, error: &io::Error) -> io::Error {
    let why = match Errno::from_io_error(error) {
        Some(Errno::PERM | Errno::ACCESS) => {
            "it needs root, or CAP_NET_ADMIN, CAP_NET_RAW and CAP_BPF"
        }
        Some(Errno::NODEV) => "there is no such interface",
        Some(Errno::BUSY | Errno::EXIST) => {
            "another XDP program or socket has it, and only one can"
        }
        Some(Errno::NOBUFS | Errno::NOMEM) => {
            "it needs 5 MiB of locked memory (`ulimit -l`), or CAP_IPC_LOCK"
        }
        Some(_) => "it needs Linux 5.9 or later, with CONFIG_XDP_SOCKETS and CONFIG_BPF_SYSCALL",
        None => {
            return io::Error::new(
                error.kind(),
                format!("cannot use AF_XDP on {interface}: {error}"),
            );
        }
    };
    io::Error::new(error.kind(), format!("cannot use AF_XDP on {interface}: {why} ({error})"))
}
