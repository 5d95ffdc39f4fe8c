//! Shared memory to neighbours on this host that offer it, and UDP to everyone else.
//!
//! A connection is set up by the same datagrams either way, so one that cannot have shared memory
//! gets UDP. Once it is open over rings, its messages cross as [records](crate::record).

mod blocks;
mod door;
mod entries;
mod neighbour;
mod neighbours;
mod ring;

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering;
use std::task::Waker;
use std::time::Duration;

use super::socket_schedule::{SOCKET_INTERVAL, SPIN_LOOKS, SocketSchedule};
use super::udp::Found;
use super::{Arrival, Spin, Transport, Udp};
use crate::logging::log_later;
use crate::record::{Label, RingId};
use crate::route::{Capabilities, DatagramSink, Fault, Route, canonical};
use crate::time::{MILLISECOND, Nanos};
use crate::wire::cell::{CELL_BYTES, Cell};
use crate::wire::{Piece, Setup};
use blocks::{Blocks, Loan, Shortage};
use door::Door;
use neighbour::Neighbour;
use neighbours::Neighbours;
use ring::Entry;

const MAX_NEIGHBOURS: usize = 1024;
/// With more neighbours than this, a caller offers small rings, and quiet rings lie dormant.
const FEW_NEIGHBOURS: usize = 8;
const SWEEP_INTERVAL: Nanos = 100 * MILLISECOND;
const DOOR_INTERVAL: Nanos = MILLISECOND;
/// A longer piece goes in a block if there is one, so that a ring holds many.
const MAX_BYTES_WITHOUT_BLOCK: usize = 512;

pub(crate) struct SharedMemory {
    udp: Udp,
    door: Door,
    neighbours: Neighbours,
    /// These exist while there are neighbours, unless they cannot be made. Everything then goes
    /// through the rings, and long messages are slower.
    blocks: Option<Blocks>,
    /// Which of the watched rings was read last.
    turn: usize,
    /// The place of the neighbour whose entry is lent out.
    lender: Option<usize>,
    /// Whether a neighbour has hung up, and has not been removed.
    has_hang_ups: bool,
    now: Nanos,
    udp_schedule: SocketSchedule,
    door_due_at: Nanos,
    sweep_due_at: Nanos,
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
            neighbours: Neighbours::default(),
            blocks: None,
            turn: 0,
            lender: None,
            has_hang_ups: false,
            now: 0,
            udp_schedule: SocketSchedule::default(),
            door_due_at: 0,
            sweep_due_at: 0,
        })
    }

    /// Takes in new neighbours, doorbells and hang-ups. Returns whether there were any.
    #[cold]
    fn answer_door(&mut self) -> bool {
        if self.neighbours.len() > FEW_NEIGHBOURS && self.now >= self.sweep_due_at {
            self.sweep_due_at = self.now + SWEEP_INTERVAL;
            self.neighbours.sweep();
        }
        let has_dormant = self.neighbours.watched.len() < self.neighbours.len();
        self.door_due_at = self.now + if has_dormant { SOCKET_INTERVAL } else { DOOR_INTERVAL };
        let (mut has_news, mut has_callers) = (false, false);
        for (fd, has_hung_up) in self.door.events() {
            has_callers |= !self.neighbours.on_doorbell(fd, has_hung_up);
            self.has_hang_ups |= has_hung_up;
            has_news = true;
        }
        if has_callers {
            self.make_blocks();
            let (room, blocks) = (MAX_NEIGHBOURS - self.neighbours.len(), self.blocks.as_ref());
            self.door.accept(room, blocks.map(Blocks::file), |meeting| {
                if self.neighbours.len() < MAX_NEIGHBOURS {
                    self.neighbours.add(meeting);
                }
            });
            self.drop_needless_blocks();
        }
        has_news
    }

    fn make_blocks(&mut self) {
        if self.blocks.is_none() {
            let log = |error: &_| log_later!(Debug, "no shared blocks for long messages: {error}");
            self.blocks = Blocks::new().inspect_err(log).ok();
        }
    }

    fn drop_needless_blocks(&mut self) {
        self.blocks.take_if(|_| self.neighbours.len() == 0);
    }

    /// Forgets a neighbour that has gone, and returns its address if it had been in use.
    #[cold]
    fn remove_gone(&mut self) -> Option<SocketAddr> {
        let Some(gone) = self.neighbours.remove_gone() else {
            self.has_hang_ups = self.neighbours.iter().any(Neighbour::has_hung_up);
            return None;
        };
        self.drop_needless_blocks();
        // One that hangs up without ever answering may only have had no room for our memory.
        gone.has_answered().then_some(gone.route.remote)
    }

    #[inline(never)]
    fn read_udp(&mut self, may_spin: bool) -> io::Result<Option<Found>> {
        let found = self.udp.read(self.now, may_spin)?;
        self.udp_schedule.on_read(self.now);
        if found.is_some() {
            self.udp_schedule.on_traffic(self.now);
        }
        // This may be the hello of a caller that has tired of waiting at the door. It stays with UDP
        // unless its rings are mapped before it has our answer.
        if matches!(found, Some(Found::Bytes(bytes)) if bytes as usize == CELL_BYTES)
            && Setup::decode(&self.udp.buffer()[0]).is_some()
        {
            self.answer_door();
        }
        Ok(found)
    }

    /// Looks at up to `looks` rings in turn, and stops at the first that has an entry.
    #[inline(always)]
    fn read_rings(&mut self, looks: usize) -> Option<Entry> {
        let (Neighbours { places, watched, .. }, mut turn) = (&mut self.neighbours, self.turn);
        for _ in 0..looks {
            turn = if turn + 1 < watched.len() { turn + 1 } else { 0 };
            let place = watched[turn];
            if let Some(entry) = places[place].as_mut().and_then(Neighbour::next) {
                (self.turn, self.lender) = (turn, Some(place));
                return Some(entry);
            }
        }
        None
    }

    #[inline(always)]
    fn spin_on_rings(&mut self) -> Option<Entry> {
        if let Some(blocks) = &mut self.blocks {
            blocks.claim_next(|loan| self.neighbours.has_returned(loan));
        }
        match &self.neighbours.places[..] {
            [Some(only)] => only.awaits_entry(SPIN_LOOKS).then(|| self.read_rings(1))?,
            _ => self.read_rings(SPIN_LOOKS / 8),
        }
    }

    /// Gives the entry of the last read back to its writer.
    #[inline(always)]
    fn end_loan(&mut self) {
        if let Some(place) = self.lender.take() {
            self.neighbours.places[place].iter().for_each(Neighbour::release);
        }
    }

    #[inline(never)]
    fn write_piece(&mut self, id: RingId, label: &Label, piece: Piece<'_>) -> Result<usize, Fault> {
        let Self { neighbours, blocks, .. } = self;
        let ring = neighbours.get(id).ok_or(Fault::PortClosed)?.outgoing();
        let wants_block = piece.bytes().len() > MAX_BYTES_WITHOUT_BLOCK
            && ring.reader_has_blocks.load(Ordering::Acquire) != 0;
        let is_over = |loan: &Loan| neighbours.has_returned(loan);
        let block = match blocks.as_mut().filter(|_| wants_block).map(|it| it.next_for(id, is_over))
        {
            Some(Ok(block)) => Some(block),
            Some(Err(Shortage::Behind)) => return Err(Fault::Dropped),
            Some(Err(Shortage::Taken)) | None => None,
        };
        let neighbour = neighbours.get(id).ok_or(Fault::PortClosed)?;
        let place = blocks.as_ref().zip(block).map(|(blocks, block)| (block, blocks.words(block)));
        let cells = neighbour.write(|encoder, ring| encoder.piece(ring, label, piece, place))?;
        if let Some((blocks, block)) = blocks.as_mut().zip(block) {
            blocks.lend(
                Loan { block, ring: id, position: neighbour.position() },
                piece.bytes().len(),
            );
        }
        Ok(cells)
    }
}

impl DatagramSink for SharedMemory {
    fn send(&mut self, route: &Route, cells: &[Cell], per_datagram: usize) -> Result<(), Fault> {
        match route.ring {
            Some(id) => self.neighbours.get(id).ok_or(Fault::PortClosed)?.send(cells),
            None => {
                self.udp_schedule.on_traffic(self.now);
                self.udp.send(route, cells, per_datagram)
            }
        }
    }

    fn write(&mut self, id: RingId, label: &Label, piece: Piece<'_>) -> Result<usize, Fault> {
        let Piece::Cells([cell]) = piece else { return self.write_piece(id, label, piece) };
        let neighbour = self.neighbours.get(id).ok_or(Fault::PortClosed)?;
        neighbour.write(|encoder, ring| encoder.cell(ring, label, cell).map(|()| 1))
    }

    fn capabilities(&self, route: &Route) -> Capabilities {
        self.udp.capabilities(route)
    }

    fn is_backed_up(&self) -> bool {
        self.udp.is_backed_up()
    }
}

impl Transport for SharedMemory {
    fn route_to(&mut self, remote: SocketAddr) -> io::Result<Route> {
        let mut route = self.udp.route_to(remote)?;
        if !route.remote.ip().is_loopback() {
            return Ok(route);
        }
        // The neighbour may have called already, or have gone and left its port to another.
        self.answer_door();
        route.ring = self.neighbours.ring_to(route.remote);
        if route.ring.is_none() && self.neighbours.len() < MAX_NEIGHBOURS {
            let mut own = canonical(self.udp.local_addr());
            if own.ip().is_unspecified() {
                own.set_ip(Ipv4Addr::LOCALHOST.into());
            }
            self.make_blocks();
            let blocks = self.blocks.as_ref().map(Blocks::file);
            match self.door.call([own, route.remote], self.neighbours.len(), blocks) {
                Ok(meeting) => route.ring = Some(self.neighbours.add(meeting)),
                Err(error) => log_later!(Debug, "no shared memory with {remote}: {error}"),
            }
            self.drop_needless_blocks();
        }
        Ok(route)
    }

    fn receive(&mut self, now: Nanos, spin: Spin) -> io::Result<Option<Arrival<'_>>> {
        self.now = now;
        self.end_loan();
        if now >= self.door_due_at {
            self.answer_door();
        }
        if let Some(remote) = self.has_hang_ups.then(|| self.remove_gone()).flatten() {
            return Ok(Some(Arrival::Fault(remote, Fault::PortClosed)));
        }

        let count = self.neighbours.watched.len();
        if count == 0 || self.udp_schedule.is_due(now) {
            let found = self.read_udp(spin == Spin::Now && count == 0)?;
            if found.is_some() || count == 0 {
                return Ok(found.map(|found| self.udp.arrival(found)));
            }
        }
        let watches_udp = self.udp_schedule.is_active(now);
        let at_once = self.read_rings(count);
        let may_spin = spin != Spin::No && !watches_udp;
        if let Some(entry) = at_once.or_else(|| may_spin.then(|| self.spin_on_rings())?) {
            let neighbour = self.lender.and_then(|place| self.neighbours.places[place].as_mut());
            return Ok(neighbour.map(|it| it.arrival(entry, at_once.is_none(), self.udp.buffer())));
        }
        let found = if watches_udp { self.read_udp(false)? } else { None };
        Ok(found.map(|found| self.udp.arrival(found)))
    }

    fn wait(&mut self, timeout: Option<Duration>) -> io::Result<bool> {
        self.end_loan();
        let is_idle = !self.has_hang_ups && self.neighbours.watched().all(Neighbour::may_sleep);
        let sweep = (self.neighbours.len() > FEW_NEIGHBOURS).then_some(SWEEP_INTERVAL);
        let timeout = timeout.into_iter().chain(sweep.map(Duration::from_nanos)).min();
        let udp_has_input = self.udp.wait(if is_idle { timeout } else { Some(Duration::ZERO) })?;
        if udp_has_input {
            self.udp_schedule.make_due();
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

    fn leave_parent(&mut self) -> io::Result<()> {
        self.neighbours = Neighbours::default();
        self.blocks = None;
        self.lender = None;
        self.turn = 0;
        self.has_hang_ups = false;
        self.udp.leave_parent()?;
        if self.udp.is_movable {
            self.door = Door::open(canonical(self.udp.local_addr()))?;
            self.udp.wake_for(self.door.raw_fd())?;
        }
        Ok(())
    }

    fn buffer_bytes(&self) -> usize {
        self.udp.buffer_bytes()
    }
}
