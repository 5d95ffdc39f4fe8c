//! Shared memory to neighbours on this host that offer it, and UDP to everyone else.
//!
//! A connection is always set up over UDP, so one that cannot have shared memory just stays there.
//! `proto/connection/rings.rs` says how it gets its rings. Its messages then cross as
//! [records](crate::record).

mod block_sets;
mod blocks;
mod door;
mod entries;
mod neighbour;
mod neighbours;
mod ring;

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering;
use std::task::Waker;
use std::time::Duration;

use super::socket_schedule::{SOCKET_INTERVAL, SPIN_LOOKS, SocketSchedule};
use super::udp::Found;
use super::{Arrival, Sharing, Spin, Transport, Udp};
use crate::logging::log_later;
use crate::record::{Label, RingId};
use crate::route::{DatagramSink, Fault, Route};
use crate::time::{MILLISECOND, Nanos};
use crate::wire::cell::Cell;
use crate::wire::{Offer, Piece};
use block_sets::BlockSets;
use blocks::{Loan, Shortage};
use door::{Door, Meeting};
use neighbour::Neighbour;
use neighbours::Neighbours;
use ring::Entry;

const MAX_NEIGHBOURS: usize = 1024;
/// With more neighbours than this, a caller offers small rings, and quiet rings lie dormant.
const FEW_NEIGHBOURS: usize = 8;
const SWEEP_INTERVAL: Nanos = 100 * MILLISECOND;
const DOOR_INTERVAL: Nanos = MILLISECOND;
/// When the rings have been quiet for this long, every poll reads the socket too. So an idle neighbour
/// costs the other peers nothing.
const QUIET_TIME: Nanos = MILLISECOND;
/// A longer piece goes in a block if there is one, so that a ring holds many.
const MAX_BYTES_WITHOUT_BLOCK: usize = 512;

pub(crate) struct SharedMemory {
    udp: Udp,
    door: Door,
    neighbours: Neighbours,
    blocks: BlockSets,
    /// Which of the watched rings was read last.
    turn: usize,
    /// The place of the neighbour whose entry is lent out.
    lender: Option<usize>,
    /// Whether a neighbour has hung up, and has not been removed.
    has_hang_ups: bool,
    /// The last one that has been removed for that.
    gone: Route,
    now: Nanos,
    /// When the last entry was read.
    read_at: Nanos,
    udp_schedule: SocketSchedule,
    door_due_at: Nanos,
    sweep_due_at: Nanos,
}

impl SharedMemory {
    /// Adds shared memory to `udp`, or leaves it as it is if that cannot be done.
    pub fn around(udp: Udp, sharing: Sharing) -> Box<dyn Transport> {
        let door =
            Door::open(sharing.door).and_then(|door| udp.wake_for(door.raw_fd()).map(|()| door));
        let door = match door {
            Ok(door) => door,
            Err(error) => {
                log_later!(Debug, "no shared memory, so UDP will be used: {error}");
                return Box::new(udp);
            }
        };
        Box::new(Self {
            gone: Route::to(udp.local_addr()),
            udp,
            door,
            neighbours: Neighbours::default(),
            blocks: BlockSets::new(sharing.trusts_neighbours),
            turn: 0,
            lender: None,
            has_hang_ups: false,
            now: 0,
            read_at: 0,
            udp_schedule: SocketSchedule::default(),
            door_due_at: 0,
            sweep_due_at: 0,
        })
    }

    /// Takes in doorbells and hang-ups. Returns whether there were any.
    #[cold]
    fn answer_door(&mut self) -> bool {
        if self.needs_sweeps() && self.now >= self.sweep_due_at {
            self.sweep_due_at = self.now + SWEEP_INTERVAL;
            self.blocks.sweep(|loan| self.neighbours.has_returned(loan));
            self.neighbours.sweep();
        }
        let has_dormant = self.neighbours.watched.len() < self.neighbours.len();
        self.door_due_at = self.now + if has_dormant { SOCKET_INTERVAL } else { DOOR_INTERVAL };
        let mut has_news = false;
        for (fd, has_hung_up) in self.door.events() {
            self.neighbours.on_doorbell(fd, has_hung_up);
            self.has_hang_ups |= has_hung_up;
            has_news = true;
        }
        has_news
    }

    fn needs_sweeps(&self) -> bool {
        self.neighbours.len() > FEW_NEIGHBOURS || self.blocks.needs_sweep()
    }

    fn add(&mut self, route: &Route, meeting: io::Result<Meeting>) -> Option<RingId> {
        let log = |error: &_| log_later!(Debug, "no shared memory with {}: {error}", route.remote);
        Some(self.neighbours.add(route, meeting.inspect_err(log).ok()?))
    }

    fn remove(&mut self, id: RingId) {
        self.end_loan();
        if let Some(neighbour) = self.neighbours.remove(id) {
            neighbour.hang_up();
            self.door.unwatch(neighbour.raw_fd());
            self.blocks.remove(id);
        }
        if self.neighbours.is_empty() {
            self.blocks.clear();
            self.has_hang_ups = false;
        }
    }

    /// Forgets a neighbour that has gone, and returns whether there was one.
    #[cold]
    fn remove_gone(&mut self) -> bool {
        let Some(route @ Route { ring: Some(id), .. }) = self.neighbours.find_gone() else {
            self.has_hang_ups = self.neighbours.iter().any(Neighbour::has_hung_up);
            return false;
        };
        self.remove(id);
        self.gone = route;
        true
    }

    #[inline(never)]
    fn read_udp(&mut self) -> io::Result<Option<Found>> {
        let found = self.udp.read(self.now, false)?;
        self.udp_schedule.on_read(self.now);
        if found.is_some() {
            self.udp_schedule.on_traffic(self.now);
        }
        Ok(found)
    }

    /// Looks at up to `looks` rings in turn, and stops at the first that has an entry.
    #[inline(always)]
    fn read_rings(&mut self, looks: usize) -> Option<Entry> {
        let Neighbours { places, watched, .. } = &mut self.neighbours;
        let mut turn = self.turn;
        for _ in 0..looks {
            turn = if turn + 1 < watched.len() { turn + 1 } else { 0 };
            let place = watched[turn];
            if let Some(entry) = places[place].as_mut().and_then(Neighbour::next) {
                self.turn = turn;
                self.lender = Some(place);
                return Some(entry);
            }
        }
        None
    }

    #[inline(always)]
    fn spin_on_rings(&mut self) -> Option<Entry> {
        if let Some(blocks) = self.blocks.last_used() {
            blocks.claim_next(|loan| self.neighbours.has_returned(loan));
        }
        // A look here takes about as long as 8 bare loads. A tighter loop is no quicker to see an entry.
        self.read_rings(SPIN_LOOKS / 8)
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
        let neighbour = neighbours.get(id).ok_or(Fault::PortClosed)?;
        let is_long = piece.bytes().len() > MAX_BYTES_WITHOUT_BLOCK;
        if is_long && !neighbour.was_offered_blocks {
            blocks.offer(id, neighbour);
        }
        let wants_block =
            is_long && neighbour.outgoing().reader_has_blocks.load(Ordering::Acquire) != 0;
        let mut blocks = if wants_block { blocks.of(id) } else { None };
        let is_over = |loan: &Loan| neighbours.has_returned(loan);
        let block = match blocks.as_mut().map(|blocks| blocks.next_for(id, is_over)) {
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

    fn call(&mut self, door: u64, route: &Route, ours: Offer) -> Option<RingId> {
        if self.neighbours.len() == MAX_NEIGHBOURS {
            return None;
        }
        let meeting =
            self.door.call(door, self.udp.local_addr().port(), ours, self.neighbours.len());
        self.add(route, meeting)
    }

    fn admit(&mut self, route: &Route, theirs: Offer) -> Option<RingId> {
        if !self.door.accept() {
            return None;
        }
        self.answer_door();
        if self.neighbours.len() == MAX_NEIGHBOURS {
            return None;
        }
        let meeting = self.door.admit(route.remote.port(), theirs);
        self.add(route, meeting)
    }

    fn hang_up(&mut self, id: RingId) {
        match self.neighbours.get(id) {
            // Common blocks that it has yet to read must not be lent to another, so it stays until it
            // has hung up too.
            Some(neighbour) if self.blocks.is_common() && neighbour.was_offered_blocks => {
                neighbour.hang_up()
            }
            _ => self.remove(id),
        }
    }

    fn is_backed_up(&self) -> bool {
        self.udp.is_backed_up()
    }

    fn knock(&self, remote: SocketAddr) -> Option<crate::route::Knock> {
        self.udp.knock(remote)
    }
}

impl Transport for SharedMemory {
    fn route_to(&mut self, remote: SocketAddr) -> io::Result<Route> {
        self.udp.route_to(remote)
    }

    fn receive(&mut self, now: Nanos, spin: Spin) -> io::Result<Option<Arrival<'_>>> {
        self.now = now;
        if self.neighbours.is_empty() {
            return self.udp.receive(now, spin);
        }
        self.end_loan();
        if now >= self.door_due_at {
            self.answer_door();
        }
        if self.has_hang_ups && self.remove_gone() {
            return Ok(Some(Arrival::HangUp(&self.gone)));
        }

        let count = self.neighbours.watched.len();
        if count == 0 || self.udp_schedule.is_due(now) {
            let found = self.read_udp()?;
            if found.is_some() || count == 0 {
                return Ok(found.map(|found| self.udp.arrival(found)));
            }
        }
        let watches_udp = self.udp_schedule.is_active(now) || now >= self.read_at + QUIET_TIME;
        let at_once = self.read_rings(count);
        let may_spin = spin != Spin::No && !watches_udp;
        if let Some(entry) = at_once.or_else(|| may_spin.then(|| self.spin_on_rings())?) {
            self.read_at = now;
            let neighbour = self.lender.and_then(|place| self.neighbours.places[place].as_mut());
            return Ok(neighbour.map(|it| it.arrival(entry, at_once.is_none(), self.udp.buffer())));
        }
        let found = if watches_udp { self.read_udp()? } else { None };
        Ok(found.map(|found| self.udp.arrival(found)))
    }

    fn wait(&mut self, timeout: Option<Duration>) -> io::Result<bool> {
        if self.neighbours.is_empty() {
            return self.udp.wait(timeout);
        }
        self.end_loan();
        let is_idle = !self.has_hang_ups && self.neighbours.watched().all(Neighbour::may_sleep);
        let sweep = self.needs_sweeps().then_some(SWEEP_INTERVAL);
        let timeout = timeout.into_iter().chain(sweep.map(Duration::from_nanos)).min();
        let udp_has_input = self.udp.wait(if is_idle { timeout } else { Some(Duration::ZERO) })?;
        if udp_has_input {
            self.udp_schedule.make_due();
        }
        Ok(self.answer_door() || udp_has_input || !is_idle)
    }

    fn nap(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        // A doorbell cannot end a nap.
        if self.neighbours.is_empty() {
            self.udp.nap(timeout)
        } else {
            self.wait(timeout).map(drop)
        }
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
        self.neighbours.clear();
        self.blocks.clear();
        self.lender = None;
        self.turn = 0;
        self.has_hang_ups = false;
        self.udp.leave_parent()?;
        self.door.leave_parent()?;
        self.udp.wake_for(self.door.raw_fd())
    }

    fn buffer_bytes(&self) -> usize {
        self.udp.buffer_bytes()
    }

    fn max_carried_cells(&self) -> usize {
        self.udp.max_carried_cells()
    }
}
