//! Shared memory to neighbours on this host that offer it, and UDP to everyone else.
//!
//! The rings carry the same datagrams as UDP would, so the protocol cannot tell the two apart. It
//! follows that whatever stops shared memory, at either end, a connection can go on by UDP.

mod door;
mod mapping;
mod neighbour;
mod ring;

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{OwnedFd, RawFd};
use std::task::Waker;
use std::time::Duration;

use super::udp::Found;
use super::{Arrival, Transport, Udp};
use crate::logging::log_later;
use crate::route::{Capabilities, DatagramSink, Fault, Route, canonical};
use crate::time::{MICROSECOND, MILLISECOND, Nanos};
use crate::wire::ETHERNET_CELLS;
use crate::wire::cell::Cell;
use door::Door;
use neighbour::Neighbour;

const MAX_NEIGHBOURS: usize = 1024;

/// A system call costs as much as a whole message, so quiet sockets are looked at only this often.
const UDP_INTERVAL: Nanos = 100 * MICROSECOND;
const DOOR_INTERVAL: Nanos = MILLISECOND;
/// After UDP traffic, the socket is read at every poll for this long.
const UDP_ATTENTION: Nanos = MILLISECOND;
/// How many rings a read that may spin looks at before it gives up.
const SPIN_LOOKS: usize = 256;

pub(crate) struct SharedMemory {
    udp: Udp,
    door: Door,
    neighbours: Vec<Neighbour>,
    /// Indexes into `neighbours`. If two endpoints call each other at once, each has two entries
    /// for the other, and the address leads to the newer.
    by_remote: HashMap<SocketAddr, usize>,
    by_fd: HashMap<RawFd, usize>,
    last_sent: usize,
    last_read: usize,
    /// Whether a neighbour has hung up, and has not been removed.
    has_hang_ups: bool,
    now: Nanos,
    udp_due_at: Nanos,
    udp_watched_until: Nanos,
    door_due_at: Nanos,
}

impl SharedMemory {
    /// Adds shared memory to `udp`, or leaves it as it is if that cannot be done.
    pub fn around(udp: Udp) -> Box<dyn Transport> {
        let door = Door::open(canonical(udp.local_addr()))
            .and_then(|door| udp.wake_for(door.raw_fd()).map(|()| door));
        let door = match door {
            Ok(door) => door,
            Err(error) => {
                log_later!(Warn, "no shared memory, so UDP will be used: {error}");
                return Box::new(udp);
            }
        };
        Box::new(Self {
            udp,
            door,
            neighbours: Vec::new(),
            by_remote: HashMap::new(),
            by_fd: HashMap::new(),
            last_sent: 0,
            last_read: 0,
            has_hang_ups: false,
            now: 0,
            udp_due_at: 0,
            udp_watched_until: 0,
            door_due_at: 0,
        })
    }

    fn add(&mut self, neighbour: Neighbour) {
        self.last_sent = self.neighbours.len();
        self.by_remote.insert(neighbour.route.remote, self.last_sent);
        self.by_fd.insert(neighbour.raw_fd(), self.last_sent);
        self.neighbours.push(neighbour);
    }

    fn remove(&mut self, index: usize) -> Neighbour {
        let gone = self.neighbours.swap_remove(index);
        self.by_fd.remove(&gone.raw_fd());
        let was_current = self.by_remote.get(&gone.route.remote) == Some(&index);
        if let Some(moved) = self.neighbours.get(index) {
            self.by_fd.insert(moved.raw_fd(), index);
            let entry = self.by_remote.get_mut(&moved.route.remote);
            entry.filter(|at| **at == self.neighbours.len()).into_iter().for_each(|at| *at = index);
        }
        if was_current {
            match self.neighbours.iter().position(|other| other.route == gone.route) {
                Some(other) => self.by_remote.insert(gone.route.remote, other),
                None => self.by_remote.remove(&gone.route.remote),
            };
        }
        self.last_sent = usize::MAX;
        gone
    }

    /// The index of the neighbour at `remote`, if datagrams for it go through a ring.
    #[inline]
    fn usable(&self, remote: SocketAddr) -> Option<usize> {
        let last = self.neighbours.get(self.last_sent).filter(|last| last.route.remote == remote);
        let index = if last.is_some() { self.last_sent } else { *self.by_remote.get(&remote)? };
        Some(index).filter(|&index| self.neighbours[index].is_usable())
    }

    /// Takes in new neighbours, doorbells and hang-ups. Returns whether there were any.
    #[cold]
    fn answer_door(&mut self) -> bool {
        self.door_due_at = self.now + DOOR_INTERVAL;
        let (mut has_news, mut has_callers) = (false, false);
        for (fd, has_hung_up) in self.door.events() {
            match self.by_fd.get(&fd) {
                Some(&index) => self.neighbours[index].on_doorbell(has_hung_up),
                None => has_callers = true,
            }
            self.has_hang_ups |= has_hung_up;
            has_news = true;
        }
        if has_callers {
            for neighbour in self.door.accept(MAX_NEIGHBOURS.saturating_sub(self.neighbours.len()))
            {
                self.add(neighbour);
            }
        }
        has_news
    }

    /// Forgets a neighbour that has gone, and returns its address if it had been in use.
    #[cold]
    fn remove_gone(&mut self) -> Option<SocketAddr> {
        let Some(index) = self.neighbours.iter().position(Neighbour::is_gone) else {
            self.has_hang_ups = self.neighbours.iter().any(|neighbour| neighbour.has_hung_up);
            return None;
        };
        // One that hangs up without ever answering may only have had no room for our memory.
        Some(self.remove(index)).filter(Neighbour::has_answered).map(|gone| gone.route.remote)
    }

    #[inline(never)]
    fn read_udp(&mut self, may_spin: bool) -> io::Result<Option<Found>> {
        let found = self.udp.read(self.now, may_spin)?;
        self.udp_due_at = self.now + UDP_INTERVAL;
        if found.is_some() {
            self.udp_watched_until = self.now + UDP_ATTENTION;
        }
        Ok(found)
    }
}

impl DatagramSink for SharedMemory {
    fn send(&mut self, route: &Route, cells: &[Cell], per_datagram: usize) -> Result<(), Fault> {
        let Some(index) = self.usable(route.remote) else {
            self.udp_watched_until = self.now + UDP_ATTENTION;
            return self.udp.send(route, cells, per_datagram);
        };
        self.last_sent = index;
        self.neighbours[index].send(cells)
    }

    fn capabilities(&self, route: &Route) -> Capabilities {
        match self.usable(route.remote) {
            Some(_) => Capabilities { max_carried_cells: ETHERNET_CELLS, is_shared_memory: true },
            None => self.udp.capabilities(route),
        }
    }

    fn is_backed_up(&self) -> bool {
        self.udp.is_backed_up()
    }
}

impl Transport for SharedMemory {
    fn route_to(&mut self, remote: SocketAddr) -> io::Result<Route> {
        let route = self.udp.route_to(remote)?;
        if route.remote.ip().is_loopback()
            && !self.by_remote.contains_key(&route.remote)
            && self.neighbours.len() < MAX_NEIGHBOURS
        {
            let mut own = canonical(self.udp.local_addr());
            if own.ip().is_unspecified() {
                own.set_ip(Ipv4Addr::LOCALHOST.into());
            }
            match self.door.call(own, route.remote) {
                Ok(neighbour) => self.add(neighbour),
                Err(error) => log_later!(Debug, "no shared memory with {remote}: {error}"),
            }
        }
        Ok(route)
    }

    fn receive(&mut self, now: Nanos, may_spin: bool) -> io::Result<Option<Arrival<'_>>> {
        self.now = now;
        if now >= self.door_due_at {
            self.answer_door();
        }
        if let Some(remote) = self.has_hang_ups.then(|| self.remove_gone()).flatten() {
            return Ok(Some(Arrival::Fault(remote, Fault::PortClosed)));
        }
        // UDP goes first now and then, so that busy rings cannot starve it.
        let count = self.neighbours.len();
        if count == 0 || now >= self.udp_due_at {
            let found = self.read_udp(may_spin && count == 0)?;
            if found.is_some() || count == 0 {
                return Ok(found.map(|found| self.udp.arrival(found)));
            }
        }
        let watches_udp = now < self.udp_watched_until;
        for _ in 0..if may_spin && !watches_udp { SPIN_LOOKS.max(count) } else { count } {
            self.last_read = if self.last_read + 1 < count { self.last_read + 1 } else { 0 };
            if let Some(cells) = self.neighbours[self.last_read].receive(self.udp.buffer()) {
                let route = &self.neighbours[self.last_read].route;
                return Ok(Some(Arrival::Cells(route, &mut self.udp.buffer()[..cells])));
            }
        }
        let found = if watches_udp { self.read_udp(false)? } else { None };
        Ok(found.map(|found| self.udp.arrival(found)))
    }

    fn wait(&mut self, timeout: Option<Duration>) -> io::Result<bool> {
        let is_idle = !self.has_hang_ups && self.neighbours.iter().all(Neighbour::may_sleep);
        let udp_has_input = self.udp.wait(if is_idle { timeout } else { Some(Duration::ZERO) })?;
        if udp_has_input {
            self.udp_due_at = 0;
        }
        Ok(self.answer_door() || udp_has_input || !is_idle)
    }

    fn waker(&self) -> Waker {
        self.udp.waker()
    }

    fn descriptor(&self) -> io::Result<OwnedFd> {
        self.udp.descriptor()
    }

    fn local_addr(&self) -> SocketAddr {
        self.udp.local_addr()
    }

    fn buffer_bytes(&self) -> usize {
        self.udp.buffer_bytes()
    }
}
