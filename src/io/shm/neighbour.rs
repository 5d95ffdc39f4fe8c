//! A pair of rings to one neighbour, with the Unix socket that set them up.
//!
//! The socket then serves as the doorbell, and closes when the neighbour dies.

use std::io::Read;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};

use mio::net::UnixStream;
use rustix::net::SendFlags;

use super::mapping::Mapping;
use super::ring::{Reader, Ring, Writer};
use crate::route::{Fault, Route};
use crate::wire::cell::Cell;

/// A neighbour that is out of descriptors cannot even refuse our memory. So after this many sends
/// with no word back through the rings, UDP is used. The handshake has then waited for 35 ms.
const MAX_UNANSWERED_SENDS: u8 = 3;

pub(super) struct Neighbour {
    socket: UnixStream,
    /// Its UDP address, by which the protocol knows it.
    pub route: Route,
    pub has_hung_up: bool,
    /// Counts our sends until it is known to have mapped the memory.
    unanswered_sends: Option<u8>,
    mapping: Mapping,
    /// Which of the two rings we write.
    side: usize,
    writer: Writer,
    reader: Reader,
}

impl Neighbour {
    /// One to which we have offered `mapping`.
    pub fn called(socket: UnixStream, remote: SocketAddr, mapping: Mapping) -> Self {
        Self { unanswered_sends: Some(0), side: 0, ..Self::accepted(socket, remote, mapping) }
    }

    /// One that has offered `mapping` to us.
    pub fn accepted(socket: UnixStream, remote: SocketAddr, mapping: Mapping) -> Self {
        Self {
            socket,
            route: Route::to(remote),
            has_hung_up: false,
            unanswered_sends: None,
            mapping,
            side: 1,
            writer: Writer::default(),
            reader: Reader::default(),
        }
    }

    pub fn raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    /// Whether it is known to have mapped the memory.
    pub fn has_answered(&self) -> bool {
        self.unanswered_sends.is_none()
    }

    /// Whether datagrams for it go through the ring. If it answers there late, they do again.
    #[inline]
    pub fn is_usable(&self) -> bool {
        self.unanswered_sends.is_none_or(|sends| sends < MAX_UNANSWERED_SENDS)
    }

    #[inline]
    pub fn send(&mut self, cells: &[Cell]) -> Result<(), Fault> {
        if let Some(sends) = &mut self.unanswered_sends {
            *sends += 1;
        }
        let ring = ring(&self.mapping, self.side);
        let is_written = self.writer.write(ring, cells);
        if Writer::must_wake(ring) {
            // A full socket has rung already, and a closed one is noticed when it is read.
            let _ = rustix::net::send(&self.socket, &[0], SendFlags::NOSIGNAL);
        }
        if is_written { Ok(()) } else { Err(Fault::Dropped) }
    }

    /// Reads the next batch into `buffer`, and returns how many cells it has.
    #[inline]
    pub fn receive(&mut self, buffer: &mut [Cell]) -> Option<usize> {
        let ring = ring(&self.mapping, self.side ^ 1);
        self.reader.prefetch(ring);
        let count = Some(self.reader.peek(ring)).filter(|&count| count > 0)?;
        // Only a broken peer writes more, and the link's checks then drop what follows.
        let count = count.min(buffer.len());
        self.reader.read(ring, &mut buffer[..count]);
        self.unanswered_sends = None;
        Some(count)
    }

    /// Asks for the doorbell at the next write, and returns false if there is something to read.
    pub fn may_sleep(&self) -> bool {
        self.reader.may_sleep(ring(&self.mapping, self.side ^ 1))
    }

    /// Whether it has hung up, and all that it wrote has been read.
    pub fn is_gone(&self) -> bool {
        self.has_hung_up && self.reader.peek(ring(&self.mapping, self.side ^ 1)) == 0
    }

    /// Silences the doorbell.
    pub fn on_doorbell(&mut self, has_hung_up: bool) {
        let _ = self.socket.read(&mut [0; 256]);
        self.has_hung_up |= has_hung_up;
    }
}

#[inline]
fn ring(mapping: &Mapping, side: usize) -> &Ring {
    &mapping.words().as_chunks().0[side]
}
