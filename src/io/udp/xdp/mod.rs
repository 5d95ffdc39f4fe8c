//! AF_XDP: a way around the kernel's network stack for the datagrams on one interface.
//!
//! The UDP socket stays. It holds the port, gets ICMP's reports, and carries batches and whatever cannot
//! go this way, so to the protocol this is only a quicker socket.

mod frame;
mod netlink;
mod next_hop;
mod program;
mod queues;
mod socket;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use mio::Registry;
use rustix::io::Errno;

use super::bind::Bound;
use crate::io::socket_schedule::SocketSchedule;
use crate::logging::log_later;
use crate::route::{Fault, Route, canonical};
use crate::time::{MILLISECOND, Nanos};
use next_hop::NextHops;
use program::{Hook, MAX_ADDRESSES, MAX_SHORT_BYTES, Program, needs_generic};
use queues::Queues;

/// How long it trusts what the kernel has said of next hops and of the interface's addresses.
const REFRESH_INTERVAL: Nanos = 250 * MILLISECOND;
/// How soon frames that the driver had no room for are offered again.
const RETRY_AFTER: Duration = Duration::from_millis(1);
/// For this long after a long datagram, the short ones in its direction follow it through the UDP socket.
const BULK_TIME: Nanos = MILLISECOND;

pub(super) struct Xdp {
    program: Program,
    queues: Queues,
    next_hops: NextHops,
    bound: SocketAddr,
    is_dual_stack: bool,
    /// Whether routes name our address, as those do that the UDP socket reads.
    names_local_address: bool,
    /// The addresses whose frames the program takes.
    addresses: Vec<IpAddr>,
    /// Who sent what the last read found.
    pub origin: Route,
    /// Until when the UDP socket is to have all that is received, and all that is sent.
    receives_bulk_until: Option<Nanos>,
    sends_bulk_until: Option<Nanos>,
    is_down: bool,
    now: Nanos,
    refresh_at: Nanos,
    pub udp_schedule: SocketSchedule,
}

impl Xdp {
    /// Takes the datagrams for the socket `udp` on the interface with this `name`, which can end in `:generic`.
    pub fn open(name: &str, udp: &Bound, names_local_address: bool) -> io::Result<Self> {
        let bound = canonical(udp.address);
        let generic = name.strip_suffix(":generic");
        let next_hops = NextHops::new(generic.unwrap_or(name), bound)?;
        let interface = &next_hops.interface;
        let hook = match &interface.kind[..] {
            _ if generic.is_some() => Hook::Generic,
            // It has no GRO to lose. The driver's hook is slower, and costs the other end its offloads.
            b"veth" => Hook::Generic,
            b"bond" => return Err(needs_generic("a bond's driver cannot fill AF_XDP's rings")),
            _ => Hook::Driver,
        };
        let program = Program::attach(interface, hook, bound.port())?;
        let mut xdp = Self {
            queues: Queues::bind(interface, &program)?,
            program,
            next_hops,
            bound,
            is_dual_stack: udp.is_dual_stack,
            names_local_address,
            addresses: Vec::new(),
            origin: Route::to(bound),
            receives_bulk_until: None,
            sends_bulk_until: None,
            is_down: false,
            now: 0,
            refresh_at: 0,
            udp_schedule: SocketSchedule::default(),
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
        let bound = self.bound.ip();
        let index = Some(self.next_hops.interface.index);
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
    pub fn on_read(&mut self, now: Nanos) -> bool {
        self.now = now;
        if !self.udp_schedule.is_due(now) {
            return false;
        }
        self.udp_schedule.on_read(now);
        // The kernel also sends what is queued when epoll asks it, so an empty queue must end `is_down` too.
        if self.is_down || self.queues.outgoing().has_queued() {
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

    /// Looks at the rings about so many times, and returns whether a frame has come.
    #[inline(always)]
    pub fn await_frame(&mut self, looks: usize) -> bool {
        self.queues.await_frame(looks)
    }

    /// Whether the interface's datagrams go to the UDP socket for now.
    #[inline(always)]
    pub fn receives_bulk(&self) -> bool {
        self.program.is_passing()
    }

    /// Notes that the UDP socket has had so many `bytes`.
    pub fn on_socket_read(&mut self, bytes: usize) {
        self.udp_schedule.on_traffic(self.now);
        if bytes > MAX_SHORT_BYTES {
            self.receives_bulk_until = None;
        }
    }

    /// Notes that the UDP socket is empty, so that nothing there can be overtaken.
    pub fn on_socket_drained(&mut self) {
        if self.receives_bulk()
            && self.now >= *self.receives_bulk_until.get_or_insert(self.now + BULK_TIME)
        {
            self.receives_bulk_until = None;
            self.program.resume();
            // A last datagram can have been on its way there.
            self.udp_schedule.make_due();
        }
    }

    /// Has the next hops be looked up afresh.
    pub fn forget_next_hops(&mut self) {
        self.next_hops.forget();
    }

    /// Copies the next datagram to `buffer`, and returns its length, or 0 for a frame that holds none.
    /// As with GRO, those that follow from the same sender are added while they have that length.
    #[inline(always)]
    pub fn receive(&mut self, buffer: &mut [u8], registry: &Registry) -> Option<usize> {
        let socket = self.queues.read(registry);
        let mut filled = 0;
        let mut first = None;
        while let Some(frame) = socket.peek() {
            let is_ours = |[from, to]: &[SocketAddr; 2]| {
                self.addresses.contains(&to.ip()) && !self.addresses.contains(&from.ip())
            };
            let datagram = frame::parse(frame).filter(|(addresses, _)| is_ours(addresses));
            let kind = datagram.map(|(addresses, payload)| (addresses, payload.len()));
            if *first.get_or_insert(kind) != kind {
                break;
            }
            let payload = datagram.map_or(&[][..], |(_, payload)| payload);
            let payload_bytes = payload.len();
            buffer[filled..][..payload_bytes].copy_from_slice(payload);
            filled += payload_bytes;
            socket.release();
            if filled == 0 || filled + payload_bytes > buffer.len() {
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
        Some(filled)
    }

    /// Sends a few `bytes` as datagrams of `segment` bytes, or returns `None` if they are for the UDP socket.
    /// `is_socket_idle` says whether all that the socket was given has left.
    #[inline(never)]
    pub fn send(
        &mut self,
        route: &Route,
        (bytes, segment): (&[u8], usize),
        is_socket_idle: impl FnOnce() -> bool,
    ) -> Option<Result<(), Fault>> {
        if bytes.len() > MAX_SHORT_BYTES {
            self.sends_bulk_until = Some(self.now + BULK_TIME);
        }
        self.sends_bulk_until.take_if(|until| self.now >= *until && is_socket_idle());
        let fits = |hop: &&next_hop::NextHop| {
            hop.headers.packet_bytes() + segment.min(bytes.len()) <= hop.mtu
        };
        let is_usable = self.sends_bulk_until.is_none() && !self.is_down;
        let hop = if is_usable { self.next_hops.find(route).filter(fits) } else { None };
        let Some(hop) = hop else {
            self.udp_schedule.on_traffic(self.now);
            return None;
        };
        let socket = self.queues.outgoing();
        let mut datagrams = bytes.chunks(segment);
        let are_queued = datagrams.all(|it| socket.queue(|room| hop.headers.write(it, room)));
        self.transmit();
        Some(if are_queued && !self.is_down { Ok(()) } else { Err(Fault::Dropped) })
    }

    /// While the interface is down, frames stay queued, and each attempt shows whether it still is.
    #[inline(always)]
    fn transmit(&mut self) {
        self.is_down = self.queues.outgoing().transmit().is_err();
    }

    /// Has epoll watch the sockets, and returns how long the sleep may be.
    pub fn before_sleep(
        &mut self,
        registry: &Registry,
        timeout: Option<Duration>,
    ) -> Option<Duration> {
        self.queues.watch(registry);
        if self.queues.await_frame(0) {
            Some(Duration::ZERO)
        } else if self.needs_poll() {
            Some(timeout.map_or(RETRY_AFTER, |timeout| timeout.min(RETRY_AFTER)))
        } else {
            timeout
        }
    }

    /// Whether there is work for a poll that epoll will not announce.
    pub fn needs_poll(&mut self) -> bool {
        self.queues.await_frame(0)
            || !self.queues.are_watched()
            || self.queues.outgoing().has_queued() && !self.is_down
    }
}

/// Adds what is needed to an error from setting up.
pub(super) fn explain(interface: &str, error: &io::Error) -> io::Error {
    let why = match Errno::from_io_error(error) {
        Some(Errno::PERM | Errno::ACCESS) => {
            "it needs root, or CAP_NET_ADMIN, CAP_NET_RAW and CAP_BPF, and on older kernels CAP_PERFMON"
        }
        Some(Errno::NODEV) => "there is no such interface",
        Some(Errno::BUSY | Errno::EXIST) => {
            "another XDP program or socket has it, and only one can"
        }
        Some(Errno::NOBUFS | Errno::NOMEM) => {
            "it needs locked memory (`ulimit -l`) of 1,152 KiB for each queue and one more, or CAP_IPC_LOCK"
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
