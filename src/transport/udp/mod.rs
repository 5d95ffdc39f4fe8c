//! The UDP transport.
//!
//! One socket serves all peers. A peer that gets nearly all the traffic also gets an *express*
//! socket on the same port: being connected, it skips the route lookup, and being watched by epoll
//! only around a sleep, it skips the wake-up call. Together that is a sixth of a round trip.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
mod list;
mod portable;
mod socket;
#[cfg(target_os = "linux")]
mod syscalls;

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use socket2::{Domain, Type};

use super::{Arrival, Clock, Tend, Transport, keeper};
use crate::cell::{CELL_BYTES, Cell};
use crate::route::{Fault, Outlet, Route, canonical};
use crate::time::{MICROSECOND, Nanos};
use socket::Socket;

const MAIN: Token = Token(0);
const EXPRESS: Token = Token(1);
/// The waker, and anything else whose only effect is to end a sleep.
const WAKER: Token = Token(2);

const SEND_BUFFER_BYTES: usize = 4 << 20;

/// Sends in a row to one peer that earn it the express socket.
const EXPRESS_AFTER_SENDS: u32 = 128;
/// Reads from the express socket, with no sleep between, after which epoll stops watching it.
const UNWATCH_AFTER_READS: u32 = 32;
/// The longest that a quiet main socket goes unread while the express one is being spun on.
const MAIN_INTERVAL: Nanos = 20 * MICROSECOND;

/// A spinning wait tries this often in a tight loop, which sees a datagram sooner than a full poll.
const PATIENT_READS: u32 = 16;

/// A socket, and whether it may hold datagrams that epoll will not announce again.
struct Source {
    socket: Socket,
    may_hold_more: bool,
}

impl Source {
    #[inline(always)]
    fn receive(&mut self, buffer: &mut [Cell], hurried: bool) -> io::Result<Option<Arrival>> {
        let arrival = self.socket.receive(bytemuck::cast_slice_mut(buffer), hurried)?;
        self.may_hold_more = arrival.is_some();
        Ok(arrival)
    }
}

struct Express {
    source: Source,
    route: Route,
    is_watched: bool,
    reads_since_sleep: u32,
}

pub(crate) struct Udp {
    main: Source,
    express: Option<Express>,
    main_is_due_at: Nanos,
    was_read_by_express: bool,
    /// The last route sent to by the main socket, and how many times in a row.
    streak: Option<(Route, u32)>,
    poll: Poll,
    events: Events,
    waker: Waker,
    bound: SocketAddr,
    receive_capacity: usize,
    send_capacity: usize,
}

fn new_socket(local: SocketAddr, receive_buffer_bytes: usize) -> io::Result<socket2::Socket> {
    let socket = socket2::Socket::new(Domain::for_address(local), Type::DGRAM, None)?;
    socket.set_nonblocking(true)?;
    // Linux caps these silently and others refuse. Either way we work with what we get.
    let _ = socket.set_recv_buffer_size(receive_buffer_bytes);
    let _ = socket.set_send_buffer_size(SEND_BUFFER_BYTES);
    if local.is_ipv6() && local.ip().is_unspecified() {
        socket.set_only_v6(false)?;
    }
    Ok(socket)
}

impl Udp {
    pub fn bind(address: SocketAddr, receive_buffer_bytes: usize) -> io::Result<Self> {
        let socket = new_socket(address, receive_buffer_bytes)?;
        socket.bind(&address.into())?;
        let (receive_capacity, send_capacity) =
            (socket.recv_buffer_size()?, socket.send_buffer_size()?);
        let socket = std::net::UdpSocket::from(socket);
        let bound = socket.local_addr()?;
        let socket = Socket::new(socket)?;
        let poll = Poll::new()?;
        poll.registry().register(&mut SourceFd(&socket.raw_fd()), MAIN, Interest::READABLE)?;
        Ok(Self {
            main: Source { socket, may_hold_more: false },
            express: None,
            main_is_due_at: 0,
            was_read_by_express: false,
            streak: None,
            waker: Arc::new(PollWaker(mio::Waker::new(poll.registry(), WAKER)?)).into(),
            poll,
            events: Events::with_capacity(16),
            bound,
            receive_capacity,
            send_capacity,
        })
    }

    /// Makes a sleep end when `fd` becomes readable.
    #[cfg(target_os = "linux")]
    pub(super) fn wake_for(&self, fd: std::os::fd::RawFd) -> io::Result<()> {
        self.poll.registry().register(&mut SourceFd(&fd), WAKER, Interest::READABLE)
    }

    /// Counts a send by the main socket, and moves the express one to `route` if it has earned it.
    #[inline(never)]
    fn note_send(&mut self, route: &Route) {
        let streak = self.streak.filter(|(last, _)| last == route);
        let sends = streak.map_or(1, |(_, sends)| sends.saturating_add(1));
        self.streak = Some((*route, sends));
        if sends != EXPRESS_AFTER_SENDS {
            return;
        }
        self.watch_express(false);
        self.express = None;
        match self.main.socket.dedicate(route) {
            Ok(socket) => {
                let source = Source { socket, may_hold_more: false };
                self.express = Some(Express {
                    source,
                    route: *route,
                    is_watched: false,
                    reads_since_sleep: 0,
                });
                // Someone may be asleep on the descriptor already.
                self.watch_express(true);
            }
            Err(error) => log::debug!("no connected socket for {}: {error}", route.remote),
        }
    }

    fn watch_express(&mut self, watch: bool) {
        let Some(express) = self.express.as_mut().filter(|express| express.is_watched != watch)
        else {
            return;
        };
        let (registry, fd) = (self.poll.registry(), express.source.socket.raw_fd());
        let outcome = if watch {
            registry.register(&mut SourceFd(&fd), EXPRESS, Interest::READABLE)
        } else {
            registry.deregister(&mut SourceFd(&fd))
        };
        express.is_watched = watch;
        if outcome.is_err() {
            // The main socket can do without it.
            self.express = None;
        }
    }

    fn may_hold_more(&self) -> bool {
        self.main.may_hold_more
            || self.express.as_ref().is_some_and(|express| express.source.may_hold_more)
    }
}

impl Outlet for Udp {
    fn send(&mut self, route: &Route, cells: &[Cell], per_datagram: usize) -> Result<(), Fault> {
        let (bytes, segment) = (bytemuck::cast_slice(cells), per_datagram * CELL_BYTES);
        if let Some(express) = self.express.as_mut().filter(|express| express.route == *route) {
            // Nothing can come back just after a send, so that is the time to look elsewhere.
            self.main_is_due_at = self.main_is_due_at.saturating_sub(MAIN_INTERVAL / 4);
            self.streak = None;
            return express.source.socket.send(route, bytes, segment);
        }
        self.note_send(route);
        self.main.socket.send(route, bytes, segment)
    }

    fn is_backed_up(&mut self) -> bool {
        self.main.socket.unsent_bytes() > self.send_capacity / 4
    }

    fn receive_capacity(&self, _: &Route) -> usize {
        self.receive_capacity
    }

    fn random(&mut self) -> Option<u64> {
        getrandom::u64().ok()
    }
}

impl Transport for Udp {
    fn receive(
        &mut self,
        now: Nanos,
        buffer: &mut [Cell],
        patient: bool,
    ) -> io::Result<Option<Arrival>> {
        self.was_read_by_express = false;
        if self.express.as_ref().is_some_and(|express| {
            express.is_watched && express.reads_since_sleep >= UNWATCH_AFTER_READS
        }) {
            self.watch_express(false);
        }
        let Some(express) = &mut self.express else {
            return self.main.receive(buffer, false);
        };
        // After a read from one socket the other goes first, so neither can starve.
        let main_first = now >= self.main_is_due_at;
        if main_first {
            self.main_is_due_at = now + MAIN_INTERVAL;
            if let Some(arrival) = self.main.receive(buffer, false)? {
                return Ok(Some(arrival));
            }
        }
        let others_are_active = self.main.may_hold_more || self.streak.is_some();
        let mut tries = if patient && !others_are_active { PATIENT_READS } else { 1 };
        let arrival = loop {
            tries -= 1;
            match express.source.receive(buffer, patient)? {
                Some(arrival) => break arrival,
                None if tries > 0 => {}
                None if others_are_active && !main_first => {
                    return self.main.receive(buffer, false);
                }
                None => return Ok(None),
            }
        };
        if self.main.may_hold_more {
            self.main_is_due_at = 0;
        }
        self.was_read_by_express = true;
        express.reads_since_sleep = express.reads_since_sleep.saturating_add(1);
        Ok(Some(arrival))
    }

    fn origin(&self) -> Route {
        let express = self.express.as_ref().filter(|_| self.was_read_by_express);
        express.map_or(&self.main, |express| &express.source).socket.origin()
    }

    fn wait(&mut self, timeout: Option<Duration>) -> io::Result<bool> {
        self.watch_express(true);
        if let Some(express) = &mut self.express {
            express.reads_since_sleep = 0;
        }
        let timeout = if self.may_hold_more() { Some(Duration::ZERO) } else { timeout };
        match self.poll.poll(&mut self.events, timeout) {
            // Being stopped and continued interrupts the call.
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(true),
            outcome => outcome?,
        }
        for event in &self.events {
            let source = match (event.token(), &mut self.express) {
                (MAIN, _) => &mut self.main,
                (EXPRESS, Some(express)) => &mut express.source,
                _ => continue,
            };
            source.may_hold_more = true;
            if event.is_error() {
                source.socket.expect_errors();
            }
        }
        Ok(self.may_hold_more())
    }

    fn route_to(&mut self, remote: SocketAddr) -> Option<Route> {
        let mut route = Route::to(remote);
        // To the kernel the wildcard address means this host, which then answers from loopback.
        match route.remote.ip() {
            std::net::IpAddr::V4(ip) if ip.is_unspecified() => {
                route.remote.set_ip(std::net::Ipv4Addr::LOCALHOST.into())
            }
            ip if ip.is_unspecified() => route.remote.set_ip(std::net::Ipv6Addr::LOCALHOST.into()),
            _ => {}
        }
        let dual_stack = self.bound.is_ipv6() && self.bound.ip().is_unspecified();
        (dual_stack || canonical(self.bound).is_ipv6() == route.remote.is_ipv6()).then_some(route)
    }

    fn local_addr(&self) -> SocketAddr {
        self.bound
    }

    fn clock(&self) -> Clock {
        Clock::real()
    }

    fn waker(&self) -> Waker {
        self.waker.clone()
    }

    fn descriptor(&self) -> io::Result<OwnedFd> {
        self.poll.registry().as_fd().try_clone_to_owned()
    }

    fn keep(&self, endpoint: Weak<dyn Tend>) -> io::Result<()> {
        keeper::keep(endpoint)
    }
}

struct PollWaker(mio::Waker);

impl Wake for PollWaker {
    fn wake(self: Arc<Self>) {
        if let Err(error) = self.0.wake() {
            log::warn!("cannot wake the endpoint: {error}");
        }
    }
}
