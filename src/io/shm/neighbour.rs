//! A pair of rings to one neighbour, with the Unix socket that set them up.
//!
//! The socket then serves as the doorbell, and closes when the connection ends or the neighbour dies.

use std::net::Shutdown;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering;

use mio::net::UnixStream;
use rustix::io::Errno;
use rustix::net::SendFlags;

use super::blocks;
use super::door::{self, Meeting};
use super::entries::{Decoded, Decoder, Encoder};
use super::ring::{Corrupt, Entry, Ring};
use crate::io::Arrival;
use crate::logging::log_later;
use crate::mapping::Mapping;
use crate::route::{Fault, Route};
use crate::wire::cell::Cell;

pub(super) struct Neighbour {
    /// Its UDP address, by which the protocol knows it, and the name of these rings.
    pub route: Route,
    doorbell: Doorbell,
    rings: Mapping,
    /// Which of the two rings we write.
    side: usize,
    /// Its blocks, once it has had a long message for us.
    blocks: Option<Mapping>,
    /// Whether we have tried to give it ours.
    pub was_offered_blocks: bool,
    encoder: Encoder,
    decoder: Decoder,
    /// How many [sweeps](super::neighbours::Neighbours::sweep) have begun since its last record.
    pub quiet_sweeps: u32,
    /// Where the last entry that we wrote ended when the memory of our ring was given back.
    given_back_at: u64,
}

/// The socket to a neighbour, and what it has shown.
struct Doorbell {
    socket: UnixStream,
    has_hung_up: bool,
    /// Whether we have hung up, as its ring made no sense.
    is_cut: bool,
}

impl Doorbell {
    #[cold]
    fn cut(&mut self, route: &Route) {
        log_later!(Warn, "{} has corrupted the memory that it shares with us", route.remote);
        // The door then reports a hang-up, and the neighbour is removed like any other.
        let _ = self.socket.shutdown(Shutdown::Both);
        self.is_cut = true;
    }
}

impl Neighbour {
    pub fn new(route: Route, Meeting { socket, rings, is_caller }: Meeting) -> Self {
        Self {
            route,
            doorbell: Doorbell { socket, has_hung_up: false, is_cut: false },
            rings,
            side: usize::from(!is_caller),
            blocks: None,
            was_offered_blocks: false,
            encoder: Encoder::new(),
            decoder: Decoder::default(),
            quiet_sweeps: 0,
            given_back_at: 0,
        }
    }

    /// Gives it the `file` of our blocks. Until it has mapped them, everything goes through the ring.
    pub fn offer_blocks(&self, file: BorrowedFd<'_>) {
        if let Err(error) = door::send(&self.doorbell.socket, file) {
            log_later!(Debug, "no shared blocks for {}: {error}", self.route.remote);
        }
    }

    /// Tells it that we will write no more.
    pub fn hang_up(&self) {
        let _ = self.doorbell.socket.shutdown(Shutdown::Write);
    }

    /// If this fails, the neighbour puts everything in its ring.
    fn map_blocks(&mut self, file: Option<OwnedFd>) {
        if let (None, Some(file)) = (&self.blocks, file) {
            self.blocks = blocks::open(file).ok();
        }
        // It is said each time, as a ring forgets it when its memory is given back.
        self.incoming().reader_has_blocks.store(self.blocks.is_some().into(), Ordering::Release);
    }

    pub fn raw_fd(&self) -> RawFd {
        self.doorbell.socket.as_raw_fd()
    }

    #[inline(always)]
    fn incoming(&self) -> Ring<'_> {
        ring(&self.rings, self.side ^ 1)
    }

    #[inline(always)]
    pub fn outgoing(&self) -> Ring<'_> {
        ring(&self.rings, self.side)
    }

    pub fn has_hung_up(&self) -> bool {
        self.doorbell.has_hung_up
    }

    /// Has `write` add to the ring, and wakes the neighbour if it sleeps.
    #[inline(always)]
    pub fn write<T>(
        &mut self,
        write: impl FnOnce(&mut Encoder, Ring<'_>) -> Option<T>,
    ) -> Result<T, Fault> {
        let ring = ring(&self.rings, self.side);
        let written = write(&mut self.encoder, ring);
        if ring.must_wake() {
            // A full socket has rung already, and a closed one is noticed when it is read.
            let rung = rustix::net::send(&self.doorbell.socket, &[0], SendFlags::NOSIGNAL);
            if let Err(Errno::NOBUFS | Errno::NOMEM) = rung {
                ring.wake_at_next_write();
            }
        }
        written.ok_or(Fault::Dropped)
    }

    pub fn send(&mut self, datagram: &[Cell]) -> Result<(), Fault> {
        self.write(|encoder, ring| encoder.datagram(ring, datagram))
    }

    /// Where the last entry that we wrote ends.
    #[inline]
    pub fn position(&self) -> u64 {
        self.encoder.writer.position()
    }

    #[inline]
    pub fn has_read(&mut self, position: u64) -> bool {
        self.encoder.writer.is_read(ring(&self.rings, self.side), position)
    }

    /// Takes its next entry, which must later be [released](Self::release).
    #[inline(always)]
    pub fn next(&mut self) -> Option<Entry> {
        let ring = ring(&self.rings, self.side ^ 1);
        if self.doorbell.is_cut {
            return None;
        }
        self.decoder.next(ring).inspect_err(|_| self.doorbell.cut(&self.route)).ok()?
    }

    /// Lends out what `entry` holds.
    #[inline(always)]
    pub fn arrival<'a>(
        &'a mut self,
        entry: Entry,
        was_awaited: bool,
        buffer: &'a mut [Cell],
    ) -> Arrival<'a> {
        let memory = (ring(&self.rings, self.side ^ 1), self.blocks.as_ref());
        match self.decoder.decode(entry, memory, buffer) {
            Ok(Decoded::Record(record)) => {
                self.quiet_sweeps = 0;
                Arrival::Record(&self.route, record, was_awaited)
            }
            Ok(Decoded::Datagram(cells)) => Arrival::Cells(&self.route, cells),
            Err(Corrupt) => {
                self.doorbell.cut(&self.route);
                Arrival::Malformed
            }
        }
    }

    #[inline(always)]
    pub fn release(&self) {
        self.decoder.reader.release(self.incoming());
    }

    /// Asks for the doorbell at the next write, and returns false if there is something to read.
    pub fn may_sleep(&self) -> bool {
        self.doorbell.is_cut || self.decoder.reader.may_sleep(self.incoming())
    }

    /// As [`Self::may_sleep`], for a ring that will not be looked at again until the doorbell.
    pub fn may_lie_dormant(&self) -> bool {
        self.decoder.reader.may_lie_dormant(self.incoming())
    }

    /// Gives back the memory of our ring, if it has read all and looks there no more. Should it
    /// look after all, it finds no entry, and the next write rings the doorbell.
    pub fn give_back_ring(&mut self) {
        let position = self.position();
        if position != self.given_back_at && self.has_read(position) && self.outgoing().is_dormant()
        {
            let words = self.rings.words().len() / 2;
            self.rings.give_back(self.side * words..(self.side + 1) * words);
            self.given_back_at = position;
        }
    }

    /// Whether it has hung up, and all that it wrote has been read.
    pub fn is_gone(&self) -> bool {
        self.doorbell.has_hung_up
            && (self.doorbell.is_cut || !self.decoder.reader.has_entry(self.incoming()))
    }

    /// Silences the doorbell. One of its rings may bring its blocks.
    pub fn on_doorbell(&mut self, has_hung_up: bool) {
        // A read stops after bytes that came with a file, so there may be more behind them.
        for _ in 0..2 {
            let file = door::receive(&self.doorbell.socket);
            let has_file = file.is_some();
            self.map_blocks(file);
            if !has_file {
                break;
            }
        }
        self.doorbell.has_hung_up |= has_hung_up;
    }
}

#[inline(always)]
fn ring(rings: &Mapping, side: usize) -> Ring<'_> {
    let words = rings.words().len() / 2;
    Ring::new(&rings.words()[side * words..][..words])
}
