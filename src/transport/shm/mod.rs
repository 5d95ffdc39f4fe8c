//! Shared memory to neighbours on this host that offer it, and UDP to everyone else.
//!
//! The rings carry the same datagrams as UDP would, so the protocol cannot tell the two apart.

mod channel;
mod mapping;
mod ring;

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Weak;
use std::task::Waker;
use std::time::Duration;

use mio::net::{UnixListener, UnixStream};
use mio::{Events, Interest, Poll, Token};

use super::{Arrival, Clock, Tend, Transport, Udp};
use crate::cell::Cell;
use crate::route::{Fault, Outlet, Route, canonical};
use crate::time::{MICROSECOND, MILLISECOND, Nanos};
use channel::Channel;

const MAX_CHANNELS: usize = 1024;

/// A system call costs as much as a whole message, so quiet sockets are looked at only this often.
const UDP_INTERVAL: Nanos = 100 * MICROSECOND;
const DOOR_INTERVAL: Nanos = MILLISECOND;
/// After UDP traffic, the socket is read at every poll for this long.
const UDP_ATTENTION: Nanos = MILLISECOND;
/// How many rings a patient read looks at before it gives up.
const PATIENT_LOOKS: usize = 256;

pub(crate) struct SharedMemory {
    udp: Udp,
    /// Watches the Unix sockets, whose tokens are their descriptors. The UDP poll watches it.
    doors: Poll,
    events: Events,
    listener: UnixListener,
    /// Callers whose greetings have not come yet.
    callers: Vec<UnixStream>,
    channels: Vec<Channel>,
    by_remote: HashMap<SocketAddr, usize>,
    last_sent: usize,
    last_read: usize,
    origin: Origin,
    has_closed_channels: bool,
    now: Nanos,
    udp_due_at: Nanos,
    udp_watched_until: Nanos,
    doors_due_at: Nanos,
}

/// Where the last read came from.
enum Origin {
    Udp,
    LastRead,
    Gone(SocketAddr),
}

fn watch(doors: &Poll, source: &mut (impl mio::event::Source + AsRawFd)) -> io::Result<()> {
    let token = Token(source.as_raw_fd() as usize);
    doors.registry().register(source, token, Interest::READABLE)
}

impl SharedMemory {
    /// Adds shared memory to `udp`, or leaves it as it is if that cannot be done.
    pub fn around(udp: Udp) -> Box<dyn Transport> {
        let open = || {
            let (doors, mut listener) =
                (Poll::new()?, channel::listen(canonical(udp.local_addr()))?);
            watch(&doors, &mut listener)?;
            udp.wake_for(doors.as_raw_fd())?;
            io::Result::Ok((doors, listener))
        };
        let (doors, listener) = match open() {
            Ok(opened) => opened,
            Err(error) => {
                log::warn!("no shared memory, so UDP will be used: {error}");
                return Box::new(udp);
            }
        };
        Box::new(Self {
            udp,
            doors,
            events: Events::with_capacity(2 * MAX_CHANNELS + 1),
            listener,
            callers: Vec::new(),
            channels: Vec::new(),
            by_remote: HashMap::new(),
            last_sent: 0,
            last_read: 0,
            origin: Origin::Udp,
            has_closed_channels: false,
            now: 0,
            udp_due_at: 0,
            udp_watched_until: 0,
            doors_due_at: 0,
        })
    }

    fn add(&mut self, channel: Channel) {
        self.by_remote.insert(channel.remote, self.channels.len());
        self.last_sent = self.channels.len();
        self.channels.push(channel);
    }

    #[inline]
    fn index_of(&self, remote: SocketAddr) -> Option<usize> {
        let is_last =
            self.channels.get(self.last_sent).is_some_and(|channel| channel.remote == remote);
        if is_last { Some(self.last_sent) } else { self.by_remote.get(&remote).copied() }
    }

    /// Takes in new neighbours, doorbells and hang-ups.
    #[cold]
    fn answer_doors(&mut self) {
        self.doors_due_at = self.now + DOOR_INTERVAL;
        if self.doors.poll(&mut self.events, Some(Duration::ZERO)).is_err()
            || self.events.is_empty()
        {
            return;
        }
        let mut is_all_known = true;
        for event in &self.events {
            match self
                .channels
                .iter_mut()
                .find(|channel| channel.socket.as_raw_fd() as usize == event.token().0)
            {
                Some(channel) => channel.answer_door(event.is_read_closed()),
                None => is_all_known = false,
            }
            self.has_closed_channels |= event.is_read_closed();
        }
        if !is_all_known {
            self.admit_callers();
        }
    }

    fn admit_callers(&mut self) {
        while let Ok((mut socket, _)) = self.listener.accept() {
            let has_room = self.channels.len() + self.callers.len() < MAX_CHANNELS;
            if has_room && channel::is_same_user(&socket) && watch(&self.doors, &mut socket).is_ok()
            {
                self.callers.push(socket);
            }
        }
        for mut socket in std::mem::take(&mut self.callers) {
            match Channel::greeting(&socket) {
                Ok((remote, mapping)) => {
                    // This announces again a hang-up that came with the greeting.
                    let token = Token(socket.as_raw_fd() as usize);
                    if self
                        .doors
                        .registry()
                        .reregister(&mut socket, token, Interest::READABLE)
                        .is_ok()
                    {
                        self.add(Channel::new(socket, remote, mapping, 1));
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.callers.push(socket)
                }
                Err(error) => log::debug!("a neighbour's greeting is not valid: {error}"),
            }
        }
    }

    /// Forgets a neighbour that has gone, once all that it wrote has been read.
    #[cold]
    fn remove_closed(&mut self) -> Option<Arrival> {
        self.has_closed_channels = self.channels.iter().any(|channel| channel.is_closed);
        let index =
            self.channels.iter().position(|channel| channel.is_closed && channel.is_drained())?;
        let remote = self.channels.remove(index).remote;
        self.by_remote = self
            .channels
            .iter()
            .enumerate()
            .map(|(index, channel)| (channel.remote, index))
            .collect();
        self.last_sent = self.channels.len().saturating_sub(1);
        self.origin = Origin::Gone(remote);
        Some(Arrival::Fault(Fault::PortClosed))
    }

    #[inline(never)]
    fn receive_udp(&mut self, buffer: &mut [Cell]) -> io::Result<Option<Arrival>> {
        let arrival = self.udp.receive(self.now, buffer, false)?;
        self.udp_due_at = self.now + UDP_INTERVAL;
        if arrival.is_some() {
            self.udp_watched_until = self.now + UDP_ATTENTION;
        }
        Ok(arrival)
    }
}

impl Outlet for SharedMemory {
    fn send(&mut self, route: &Route, cells: &[Cell], per_datagram: usize) -> Result<(), Fault> {
        let Some(index) = self.index_of(route.remote) else {
            self.udp_watched_until = self.now + UDP_ATTENTION;
            return self.udp.send(route, cells, per_datagram);
        };
        self.last_sent = index;
        self.channels[index].send(cells)
    }

    fn is_backed_up(&mut self) -> bool {
        self.udp.is_backed_up()
    }

    /// A neighbour has a ring to itself, so no number of senders should lower its credit.
    fn receive_capacity(&self, route: &Route) -> usize {
        if self.is_shared_memory(route) { 1 << 29 } else { self.udp.receive_capacity(route) }
    }

    fn random(&mut self) -> Option<u64> {
        self.udp.random()
    }
}

impl Transport for SharedMemory {
    fn receive(
        &mut self,
        now: Nanos,
        buffer: &mut [Cell],
        patient: bool,
    ) -> io::Result<Option<Arrival>> {
        (self.now, self.origin) = (now, Origin::Udp);
        if now >= self.doors_due_at {
            self.answer_doors();
        }
        if let Some(fault) = self.has_closed_channels.then(|| self.remove_closed()).flatten() {
            return Ok(Some(fault));
        }
        let count = self.channels.len();
        if count == 0 {
            return self.udp.receive(now, buffer, patient);
        }
        // UDP goes first now and then, so that busy rings cannot starve it.
        if now >= self.udp_due_at
            && let Some(arrival) = self.receive_udp(buffer)?
        {
            return Ok(Some(arrival));
        }
        let watches_udp = now < self.udp_watched_until;
        for _ in 0..if patient && !watches_udp { PATIENT_LOOKS.max(count) } else { count } {
            self.last_read = if self.last_read + 1 < count { self.last_read + 1 } else { 0 };
            if let Some(arrival) = self.channels[self.last_read].receive(buffer) {
                self.origin = Origin::LastRead;
                return Ok(Some(arrival));
            }
        }
        if watches_udp { self.receive_udp(buffer) } else { Ok(None) }
    }

    fn origin(&self) -> Route {
        match self.origin {
            Origin::Udp => self.udp.origin(),
            Origin::LastRead => Route::to(self.channels[self.last_read].remote),
            Origin::Gone(remote) => Route::to(remote),
        }
    }

    fn wait(&mut self, timeout: Option<Duration>) -> io::Result<bool> {
        let is_idle = !self.has_closed_channels && self.channels.iter().all(Channel::may_sleep);
        let udp_has_input = self.udp.wait(if is_idle { timeout } else { Some(Duration::ZERO) })?;
        self.udp_due_at = if udp_has_input { 0 } else { self.udp_due_at };
        let known = self.channels.len();
        self.answer_doors();
        Ok(udp_has_input || !is_idle || self.channels.len() > known || !self.events.is_empty())
    }

    fn route_to(&mut self, remote: SocketAddr) -> Option<Route> {
        let route = self.udp.route_to(remote)?;
        if route.remote.ip().is_loopback()
            && !self.is_shared_memory(&route)
            && self.channels.len() < MAX_CHANNELS
        {
            let mut own = canonical(self.udp.local_addr());
            if own.ip().is_unspecified() {
                own.set_ip(Ipv4Addr::LOCALHOST.into());
            }
            let dialed = Channel::dial(own, route.remote)
                .and_then(|mut channel| watch(&self.doors, &mut channel.socket).map(|()| channel));
            match dialed {
                Ok(channel) => self.add(channel),
                Err(error) => log::debug!("no shared memory with {remote}: {error}"),
            }
        }
        Some(route)
    }

    fn is_shared_memory(&self, route: &Route) -> bool {
        self.index_of(route.remote).is_some()
    }

    fn local_addr(&self) -> SocketAddr {
        self.udp.local_addr()
    }

    fn clock(&self) -> Clock {
        self.udp.clock()
    }

    fn waker(&self) -> Waker {
        self.udp.waker()
    }

    fn descriptor(&self) -> io::Result<OwnedFd> {
        self.udp.descriptor()
    }

    fn keep(&self, endpoint: Weak<dyn Tend>) -> io::Result<()> {
        self.udp.keep(endpoint)
    }
}
