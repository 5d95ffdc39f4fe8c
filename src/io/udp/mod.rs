//! The UDP transport.
//!
//! One main socket serves all peers. A peer that gets nearly all the traffic also gets the
//! [`express`] socket.

mod bind;
mod express;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
mod list;
mod portable;
mod socket;
#[cfg(target_os = "linux")]
mod syscalls;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use mio::{Events, Poll, Token};

use super::{Arrival, READ_CELLS, Transport, readiness};
use crate::logging::log_later;
use crate::route::{Capabilities, DatagramSink, Fault, Route, canonical};
use crate::time::{MICROSECOND, Nanos};
use crate::wire::cell::{CELL_BYTES, Cell};
use crate::wire::{ETHERNET_CELLS, MAX_CARRIED_CELLS};
use express::{Express, Favourite};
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

pub(crate) struct Udp {
    main: Socket,
    express: Option<Express>,
    favourite: Favourite,
    main_is_due_at: Nanos,
    was_read_by_express: bool,
    buffer: Vec<Cell>,
    poll: Poll,
    events: Events,
    waker: Waker,
    bound: bind::Bound,
}

impl Udp {
    pub fn bind(address: SocketAddr, receive_buffer_bytes: usize) -> io::Result<Self> {
        let (socket, bound) = bind::bind(address, receive_buffer_bytes)?;
        let main = Socket::new(socket, bound.address)?;
        let poll = Poll::new()?;
        readiness::watch(poll.registry(), main.raw_fd(), MAIN)?;
        Ok(Self {
            main,
            express: None,
            favourite: Favourite::default(),
            main_is_due_at: 0,
            was_read_by_express: false,
            buffer: bytemuck::zeroed_vec(READ_CELLS),
            waker: Arc::new(PollWaker(mio::Waker::new(poll.registry(), WAKER)?)).into(),
            poll,
            events: Events::with_capacity(16),
            bound,
        })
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
        let found = self.read_either(now, may_spin)?;
        if found.is_none() && self.favourite.is_waiting() {
            return self.serve_favourite();
        }
        Ok(found)
    }

    /// The second half: lends out what the last [`Self::read`] has `found`.
    #[inline(always)]
    pub(super) fn arrival(&mut self, found: Found) -> Arrival<'_> {
        let express = self.express.as_ref().filter(|_| self.was_read_by_express);
        let origin = express.map_or(&self.main, |express| &express.socket).origin();
        match found {
            Found::Bytes(bytes) => Arrival::of_bytes(origin, &mut self.buffer, bytes as usize),
            Found::Fault(fault) => Arrival::Fault(origin.remote, fault),
        }
    }

    #[inline(always)]
    fn read_either(&mut self, now: Nanos, may_spin: bool) -> io::Result<Option<Found>> {
        self.was_read_by_express = false;
        let buffer = bytemuck::cast_slice_mut(&mut self.buffer);
        let Some(express) = &mut self.express else { return self.main.receive(buffer, false) };
        express.before_read(self.poll.registry());
        // After a read from one socket the other goes first, so neither can starve.
        let main_goes_first = now >= self.main_is_due_at;
        if main_goes_first {
            self.main_is_due_at = now + MAIN_INTERVAL;
            if let Some(found) = self.main.receive(buffer, false)? {
                return Ok(Some(found));
            }
        }
        let others_are_active = self.main.may_hold_more() || self.favourite.has_streak();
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
        self.was_read_by_express = true;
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
    fn serve_favourite(&mut self) -> io::Result<Option<Found>> {
        let found = self.main.receive(bytemuck::cast_slice_mut(&mut self.buffer), false)?;
        if found.is_none() {
            self.favourite.serve(&mut self.express, &self.main, &self.bound, self.poll.registry());
            self.main_is_due_at = 0;
        }
        Ok(found)
    }

    fn may_hold_more(&self) -> bool {
        self.main.may_hold_more()
            || self.express.as_ref().is_some_and(|express| express.socket.may_hold_more())
    }
}

impl DatagramSink for Udp {
    fn send(&mut self, route: &Route, cells: &[Cell], per_datagram: usize) -> Result<(), Fault> {
        let (bytes, segment) = (bytemuck::cast_slice(cells), per_datagram * CELL_BYTES);
        if let Some(express) = self.express.as_mut().filter(|express| express.serves(route)) {
            // Nothing can come back just after a send, so that is a good time to read the other.
            self.main_is_due_at = self.main_is_due_at.saturating_sub(MAIN_INTERVAL / 4);
            self.favourite.end_streak();
            return express.socket.send(route, bytes, segment);
        }
        self.favourite.on_send(route);
        self.main.send(route, bytes, segment)
    }

    fn capabilities(&self, _: &Route) -> Capabilities {
        let max_carried_cells =
            if self.main.never_fragments() { MAX_CARRIED_CELLS } else { ETHERNET_CELLS };
        Capabilities { max_carried_cells }
    }

    fn is_backed_up(&self) -> bool {
        self.main.unsent_bytes() > self.bound.send_buffer_bytes / 4
    }
}

impl Transport for Udp {
    fn route_to(&mut self, remote: SocketAddr) -> io::Result<Route> {
        let mut route = Route::to(remote);
        // To the kernel the wildcard address means this host, which then answers from loopback.
        match route.remote.ip() {
            IpAddr::V4(ip) if ip.is_unspecified() => {
                route.remote.set_ip(Ipv4Addr::LOCALHOST.into())
            }
            ip if ip.is_unspecified() => route.remote.set_ip(Ipv6Addr::LOCALHOST.into()),
            _ => {}
        }
        let bound = self.bound.address;
        let refuse = |why| Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        if !self.bound.is_dual_stack && canonical(bound).is_ipv6() != route.remote.is_ipv6() {
            return refuse(format!(
                "an endpoint bound to {bound} cannot reach {remote}; `bind_any` reaches both IPv4 and IPv6"
            ));
        }
        if let (SocketAddr::V6(remote), SocketAddr::V6(bound)) = (&mut route.remote, bound)
            && remote.ip().is_unicast_link_local()
            && remote.scope_id() == 0
        {
            // Every interface has such addresses, so only a socket that is bound to one can tell.
            if bound.scope_id() == 0 {
                let ip = remote.ip();
                return refuse(format!(
                    "{ip} is link-local, so it needs its interface, as in {ip}%eth0"
                ));
            }
            remote.set_scope_id(bound.scope_id());
        }
        Ok(route)
    }

    fn receive(&mut self, now: Nanos, may_spin: bool) -> io::Result<Option<Arrival<'_>>> {
        Ok(self.read(now, may_spin)?.map(|found| self.arrival(found)))
    }

    fn wait(&mut self, timeout: Option<Duration>) -> io::Result<bool> {
        // A socket that cannot be watched would keep its peer's datagrams from ending the sleep.
        self.express.take_if(|express| express.before_sleep(self.poll.registry()).is_err());
        let timeout = if self.may_hold_more() { Some(Duration::ZERO) } else { timeout };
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
        Ok(self.may_hold_more())
    }

    fn waker(&self) -> Waker {
        self.waker.clone()
    }

    fn descriptor(&self) -> io::Result<OwnedFd> {
        self.poll.registry().as_fd().try_clone_to_owned()
    }

    fn local_addr(&self) -> SocketAddr {
        self.bound.address
    }

    fn buffer_bytes(&self) -> usize {
        self.bound.receive_buffer_bytes
    }
}

struct PollWaker(mio::Waker);

impl Wake for PollWaker {
    fn wake(self: Arc<Self>) {
        if let Err(error) = self.0.wake() {
            log_later!(Warn, "cannot wake the endpoint: {error}");
        }
    }
}
