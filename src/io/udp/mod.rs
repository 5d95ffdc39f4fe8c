//! The UDP transport.
//!
//! One main socket serves all peers. A peer that gets nearly all the traffic also gets the
//! [`express`] socket, unless the endpoint is taking [naps](nap), which can watch only one.
//! With [`xdp`], the short datagrams on one interface go around the sockets.

mod bind;
mod express;
mod group;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
mod list;
mod nap;
mod portable;
mod reach;
mod socket;
#[cfg(target_os = "linux")]
mod syscalls;
#[cfg(all(feature = "xdp", target_os = "linux"))]
mod with_xdp;
#[cfg(all(feature = "xdp", target_os = "linux"))]
mod xdp;

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use mio::{Events, Poll, Token};

use super::{Arrival, READ_CELLS, Spin, Transport, readiness};
use crate::logging::log_later;
use crate::route::{DatagramSink, Fault, Knock, Route};
use crate::time::{MICROSECOND, NEVER, Nanos};
use crate::wire::cell::{CELL_BYTES, Cell};
use crate::wire::{ETHERNET_CELLS, MAX_CARRIED_CELLS};
pub(crate) use bind::Port;
use express::{BusiestPeer, Express};
use group::Membership;
use nap::{Bell, STEADY_SLEEPS, SleepWaker};
pub(super) use socket::Found;
use socket::Socket;

const MAIN: Token = Token(0);
const EXPRESS: Token = Token(1);
/// The waker, and anything else whose only effect is to end a sleep.
const WAKER: Token = Token(2);

/// The longest that a quiet main socket goes unread while the express one is being spun on.
const MAIN_INTERVAL: Nanos = 20 * MICROSECOND;

/// A read that may spin tries this often in a tight loop, which sees a datagram sooner than a whole
/// poll would.
const SPIN_READS: u32 = 16;

/// Where the last read has found something.
#[derive(Clone, Copy)]
enum Source {
    Main,
    Express,
    Group,
    #[cfg(all(feature = "xdp", target_os = "linux"))]
    Xdp,
}

pub(crate) struct Udp {
    main: Socket,
    express: Option<Express>,
    busiest: BusiestPeer,
    main_is_due_at: Nanos,
    #[cfg(all(feature = "xdp", target_os = "linux"))]
    xdp: Option<Box<xdp::Xdp>>,
    source: Source,
    buffer: Vec<Cell>,
    poll: Poll,
    events: Events,
    waker: Arc<SleepWaker>,
    /// Sleeps in a row that could have been naps, and that a datagram has ended.
    steady_sleeps: u32,
    /// Whether the main socket can nap, once that has been tried.
    can_nap: Option<bool>,
    /// What the last nap has read, until the next read takes it.
    found_in_nap: Option<Found>,
    bound: bind::Bound,
    /// Nobody calls its port, so a child of `fork` can have another.
    pub is_movable: bool,
    group: Option<Membership>,
    /// Whether it may add an express socket. That would join a group, and would take datagrams that must
    /// wait in an inherited socket for the next owner.
    may_share_port: bool,
}

impl Udp {
    pub fn bind(port: Port, receive_buffer_bytes: usize) -> io::Result<Self> {
        let is_own = matches!(port, Port::Address(_));
        let mut udp = Self::new(port.open(receive_buffer_bytes)?)?;
        udp.may_share_port = is_own;
        Ok(udp)
    }

    /// Has a socket for each of `receive_buffers`, all at one address. A datagram goes to the one whose index
    /// is its byte `steering_byte`.
    pub fn bind_group(
        port: Port,
        receive_buffers: &[usize],
        steering_byte: u32,
    ) -> io::Result<Vec<Self>> {
        // The first socket is bound alone, so that this fails if another group has the port.
        let first = port.open(receive_buffers[0])?;
        let address = first.1.address;
        let mut all = Vec::new();
        let mut members = Vec::new();
        for (socket, bound) in bind::form_group(first, &receive_buffers[1..], steering_byte)? {
            let copy = socket.try_clone()?;
            let udp = Self::new((socket, bound))?;
            members.push((copy, udp.waker()));
            all.push(udp);
        }
        for (udp, membership) in all.iter_mut().zip(Membership::all(address, members)) {
            udp.group = Some(membership);
            // The datagram that ends a nap would go to the group's first socket.
            udp.can_nap = Some(false);
        }
        Ok(all)
    }

    fn new((socket, bound): (UdpSocket, bind::Bound)) -> io::Result<Self> {
        let main = Socket::new(socket, bound.address)?;
        let poll = Poll::new()?;
        readiness::watch(poll.registry(), main.raw_fd(), MAIN)?;
        Ok(Self {
            main,
            express: None,
            busiest: BusiestPeer::default(),
            main_is_due_at: 0,
            #[cfg(all(feature = "xdp", target_os = "linux"))]
            xdp: None,
            source: Source::Main,
            buffer: bytemuck::zeroed_vec(READ_CELLS),
            waker: Arc::new(SleepWaker {
                poll: mio::Waker::new(poll.registry(), WAKER)?,
                bell: Bell::default(),
            }),
            steady_sleeps: 0,
            can_nap: None,
            group: None,
            may_share_port: false,
            found_in_nap: None,
            poll,
            events: Events::with_capacity(16),
            bound,
            is_movable: false,
        })
    }

    #[cfg(all(feature = "xdp", not(target_os = "linux")))]
    pub fn use_xdp(&mut self, _: &str) -> io::Result<()> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "only Linux has AF_XDP"))
    }

    /// Makes a sleep end when `fd` becomes readable.
    #[cfg(target_os = "linux")]
    pub(super) fn wake_for(&self, fd: std::os::fd::RawFd) -> io::Result<()> {
        readiness::watch(self.poll.registry(), fd, WAKER)
    }

    /// The buffer that reads go into, for a transport that wraps this one to use as well.
    #[cfg(target_os = "linux")]
    #[inline]
    pub(super) fn buffer(&mut self) -> &mut [Cell] {
        &mut self.buffer
    }

    /// The first half of a [`Transport::receive`], which borrows nothing.
    #[inline(always)]
    pub(super) fn read(&mut self, now: Nanos, may_spin: bool) -> io::Result<Option<Found>> {
        #[cfg(all(feature = "xdp", target_os = "linux"))]
        if self.xdp.is_some() {
            return self.read_with_xdp(now, may_spin);
        }
        self.read_sockets(now, may_spin)
    }

    #[inline(always)]
    fn read_sockets(&mut self, now: Nanos, may_spin: bool) -> io::Result<Option<Found>> {
        let found = self.read_either(now, may_spin)?;
        if found.is_none() && self.busiest.is_waiting() {
            return self.serve_busiest();
        }
        Ok(found)
    }

    /// The second half: lends out what the last [`Self::read`] has `found`.
    #[inline(always)]
    pub(super) fn arrival(&mut self, found: Found) -> Arrival<'_> {
        let other = match self.source {
            Source::Main => None,
            Source::Express => self.express.as_ref().map(|express| express.socket.origin()),
            Source::Group => self.group.as_ref().map(|group| &group.origin),
            #[cfg(all(feature = "xdp", target_os = "linux"))]
            Source::Xdp => self.xdp.as_ref().map(|xdp| &xdp.origin),
        };
        let origin = other.unwrap_or_else(|| self.main.origin());
        match found {
            Found::Bytes(0) if origin.remote == self.bound.own_address() => Arrival::Bell,
            Found::Bytes(bytes) => Arrival::of_bytes(origin, &mut self.buffer, bytes as usize),
            Found::Fault(fault) => {
                if let (Some(group), Source::Main, Fault::PortClosed) =
                    (&self.group, self.source, fault)
                {
                    group.pass_on(origin.remote, fault);
                }
                Arrival::Fault(origin.remote, fault)
            }
        }
    }

    #[inline(always)]
    fn read_either(&mut self, now: Nanos, may_spin: bool) -> io::Result<Option<Found>> {
        self.source = Source::Main;
        if self.found_in_nap.is_some() {
            return Ok(self.found_in_nap.take());
        }
        let buffer = bytemuck::cast_slice_mut(&mut self.buffer);
        let Some(express) = &mut self.express else {
            if let Some(group) = self.group.as_mut().filter(|group| group.has_reports()) {
                self.source = Source::Group;
                return Ok(group.take_report().map(Found::Fault));
            }
            return self.main.receive(buffer, false);
        };
        express.before_read(self.poll.registry());
        // After a read from one socket the other goes first, so neither can starve.
        let main_goes_first = now >= self.main_is_due_at;
        self.main_is_due_at = self.main_is_due_at.min(now + MAIN_INTERVAL);
        if main_goes_first {
            self.main_is_due_at = now + MAIN_INTERVAL;
            if let Some(found) = self.main.receive(buffer, false)? {
                return Ok(Some(found));
            }
        }
        let others_are_active = self.main.may_hold_more() || self.busiest.has_streak();
        let mut tries = if may_spin && !others_are_active { SPIN_READS } else { 1 };
        let found = loop {
            tries -= 1;
            match express.socket.receive(buffer, may_spin)? {
                Some(found) => break found,
                None if tries > 0 => {}
                None if others_are_active && !main_goes_first => {
                    return self.main.receive(buffer, false);
                }
                None => return Ok(None),
            }
        };
        if self.main.may_hold_more() {
            self.main_is_due_at = 0;
        }
        self.source = Source::Express;
        express.after_read();
        Ok(Some(found))
    }

    /// Gives the express socket to the peer that has earned it, unless the main one has something
    /// to read. The express one has just been found empty.
    ///
    /// A peer's datagrams go to one socket before the move and to the other after it. If either
    /// held some, later ones could be read first, and their sender would take the earlier ones for
    /// lost.
    #[cold]
    fn serve_busiest(&mut self) -> io::Result<Option<Found>> {
        let found = self.main.receive(bytemuck::cast_slice_mut(&mut self.buffer), false)?;
        if found.is_none() {
            self.busiest.serve(&mut self.express, &self.main, &self.bound, self.poll.registry());
            self.main_is_due_at = 0;
        }
        Ok(found)
    }

    /// Whether the main socket is ready for a nap, and is the only one. If not, this takes a step
    /// towards that. Both sockets have just been found empty.
    fn prepare_to_nap(&mut self) -> bool {
        let can_nap = *self.can_nap.get_or_insert_with(|| {
            let log = |error: &_| log_later!(Debug, "cannot wait in a read: {error}");
            let socket = self.main.allow_naps().inspect_err(log).ok();
            let own = portable::for_family(self.bound.own_address(), self.bound.address.is_ipv6());
            let can_nap = socket.is_some();
            self.waker.bell.attach(socket.map(|socket| (socket, own)));
            can_nap
        });
        if can_nap {
            self.busiest.end_streak();
            if let Some(mut parked) = self.express.take_if(|express| express.is_parked()) {
                parked.unwatch(self.poll.registry());
            }
            self.express.iter_mut().for_each(Express::park);
        }
        can_nap && self.express.is_none()
    }

    fn may_hold_more(&self) -> bool {
        self.main.may_hold_more()
            || self.group.as_ref().is_some_and(Membership::has_reports)
            || self.express.as_ref().is_some_and(|express| express.socket.may_hold_more())
    }
}

impl DatagramSink for Udp {
    fn send(&mut self, route: &Route, cells: &[Cell], per_datagram: usize) -> Result<(), Fault> {
        let bytes = bytemuck::cast_slice(cells);
        let segment = per_datagram * CELL_BYTES;
        #[cfg(all(feature = "xdp", target_os = "linux"))]
        if let Some(sent) = self.send_by_xdp(route, bytes, segment) {
            return sent;
        }
        if let Some(express) = self.express.as_mut().filter(|express| express.serves(route)) {
            // Nothing can come back just after a send, so that is a good time to read the other.
            self.main_is_due_at = self.main_is_due_at.saturating_sub(MAIN_INTERVAL / 4);
            self.busiest.end_streak();
            return express.socket.send(route, bytes, segment);
        }
        if self.may_share_port {
            self.busiest.on_send(route);
        }
        self.main.send(route, bytes, segment)
    }

    fn is_backed_up(&self) -> bool {
        self.main.unsent_bytes() > self.bound.send_buffer_bytes / 4
    }

    /// A TCP call has an answer whether it is taken or refused. An ICMP error would do too, but a host sends only
    /// one of those a second to each other host.
    fn knock(&self, remote: SocketAddr) -> Option<Knock> {
        if !self.main.hears_faults() {
            return None;
        }
        let is_refusal = |error: &io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
        match mio::net::TcpStream::connect(remote) {
            Ok(call) => Some(Box::new(move || {
                call.peer_addr().is_ok()
                    || matches!(call.take_error(), Ok(Some(error)) if is_refusal(&error))
            })),
            Err(error) if is_refusal(&error) => Some(Box::new(|| true)),
            Err(_) => None,
        }
    }
}

impl Transport for Udp {
    fn route_to(&mut self, remote: SocketAddr) -> io::Result<Route> {
        self.bound.route_to(remote)
    }

    fn receive(&mut self, now: Nanos, spin: Spin) -> io::Result<Option<Arrival<'_>>> {
        Ok(self.read(now, spin == Spin::Now)?.map(|found| self.arrival(found)))
    }

    fn wait(&mut self, timeout: Option<Duration>) -> io::Result<bool> {
        // A socket that cannot be watched would keep its peer's datagrams from ending the sleep.
        self.express.take_if(|express| express.before_sleep(self.poll.registry()).is_err());
        let timeout = if self.may_hold_more() { Some(Duration::ZERO) } else { timeout };
        #[cfg(all(feature = "xdp", target_os = "linux"))]
        let timeout =
            self.xdp.as_mut().map_or(timeout, |it| it.before_sleep(self.poll.registry(), timeout));
        match self.poll.poll(&mut self.events, timeout) {
            // Being stopped and continued interrupts the call.
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(true),
            outcome => outcome?,
        }
        for event in &self.events {
            match (event.token(), &mut self.express) {
                (MAIN, _) => self.main.on_ready(event.is_error()),
                (EXPRESS, Some(express)) => express.socket.on_ready(event.is_error()),
                _ => {}
            }
        }
        // Looking at an empty socket first would only hold the other one's datagram up.
        self.main_is_due_at = if self.main.may_hold_more() { 0 } else { NEVER };
        #[cfg(all(feature = "xdp", target_os = "linux"))]
        if self.xdp.as_mut().is_some_and(|xdp| xdp.needs_poll()) {
            return Ok(true);
        }
        Ok(self.may_hold_more())
    }

    fn nap(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        if self.may_hold_more() || timeout == Some(Duration::ZERO) {
            return self.wait(Some(Duration::ZERO)).map(drop);
        }
        let has_input = if self.steady_sleeps >= STEADY_SLEEPS && self.prepare_to_nap() {
            let buffer = bytemuck::cast_slice_mut(&mut self.buffer);
            self.found_in_nap =
                self.waker.bell.nap(|| self.main.nap(buffer)).unwrap_or(Ok(None))?;
            self.found_in_nap.is_some()
        } else {
            self.wait(timeout)?
        };
        let is_steady = !self.waker.bell.take_ring() && has_input;
        self.steady_sleeps = if is_steady { self.steady_sleeps.saturating_add(1) } else { 0 };
        Ok(())
    }

    fn waker(&self) -> Waker {
        Arc::clone(&self.waker).into()
    }

    fn descriptor(&self) -> io::Result<OwnedFd> {
        self.poll.registry().as_fd().try_clone_to_owned()
    }

    fn local_addr(&self) -> SocketAddr {
        self.bound.address
    }

    fn leave_parent(&mut self) -> io::Result<()> {
        // What a nap has read is the parent's to handle.
        self.found_in_nap = None;
        if self.is_movable {
            let address = SocketAddr::new(self.bound.address.ip(), 0);
            *self = Self::bind(Port::Address(address), self.bound.wanted_receive_bytes)?;
            self.is_movable = true;
        }
        Ok(())
    }

    fn buffer_bytes(&self) -> usize {
        self.bound.receive_buffer_bytes
    }

    fn max_carried_cells(&self) -> usize {
        if self.main.never_fragments() { MAX_CARRIED_CELLS } else { ETHERNET_CELLS }
    }
}

impl Drop for Udp {
    fn drop(&mut self) {
        // A waker can outlive the endpoint, and must not keep its port.
        self.waker.bell.attach(None);
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::net::Ipv4Addr;
    use std::task::Wake;

    use super::*;

    /// Has a datagram end a sleep, and returns whether that was a nap.
    fn exchange(udp: &mut Udp, peer: &UdpSocket) -> bool {
        let to = udp.bound.own_address();
        udp.send(&Route::to(peer.local_addr().unwrap()), &[Cell([0; 53])], 1).unwrap();
        assert!(udp.receive(0, Spin::No).unwrap().is_none());
        peer.send_to(&[0; 53], to).unwrap();
        udp.nap(None).unwrap();
        let was_nap = udp.found_in_nap.is_some();
        assert!(matches!(udp.receive(0, Spin::No), Ok(Some(Arrival::Cells(..)))));
        was_nap
    }

    #[test]
    fn a_steady_exchange_gives_up_the_express_socket_for_naps_which_a_waker_ends() {
        for address in ["127.0.0.1:0", "0.0.0.0:0", "[::]:0"] {
            let Ok(mut udp) = Udp::bind(Port::Address(address.parse().unwrap()), 1 << 20) else {
                continue;
            };
            let peer = UdpSocket::bind("127.0.0.1:0").unwrap();
            let local = Some(Ipv4Addr::LOCALHOST.into());
            let route = Route { local, ..Route::to(peer.local_addr().unwrap()) };
            (0..128).for_each(|_| udp.send(&route, &[Cell([0; 53])], 1).unwrap());
            assert!(udp.receive(0, Spin::No).unwrap().is_none() && udp.express.is_some());
            let sleeps = (0..200).position(|_| exchange(&mut udp, &peer));
            assert_eq!(sleeps, Some(STEADY_SLEEPS as usize + 1), "{address}");

            // A nap that only the waker's datagram can end in time.
            udp.main.allow_naps().unwrap().set_read_timeout(Some(Duration::from_secs(60))).unwrap();
            assert!(udp.receive(0, Spin::No).unwrap().is_none());
            let waker = Arc::clone(&udp.waker);
            let waking = std::thread::spawn(move || {
                while !waker.bell.is_napping() {}
                std::thread::sleep(Duration::from_millis(20));
                waker.wake()
            });
            udp.nap(None).unwrap();
            assert!(matches!(udp.receive(0, Spin::No), Ok(Some(Arrival::Bell))), "{address}");
            waking.join().unwrap();
            assert!(!exchange(&mut udp, &peer), "the exchange is no longer steady");
        }
    }
}
