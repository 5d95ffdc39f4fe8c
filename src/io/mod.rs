//! Transports: they move datagrams and wait for them, and know nothing of what is in them.
//!
//! To add one, implement [`Transport`], and choose it in `Builder::bind`. One that serves only some
//! peers wraps [`Udp`] for the rest, as shared memory does. The simulated network is a third.

mod readiness;
#[cfg(target_os = "linux")]
mod shm;
#[cfg(target_os = "linux")]
mod socket_schedule;
mod udp;

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::task::Waker;
use std::time::Duration;

pub(crate) use udp::{Port, Udp};

use crate::record::Record;
use crate::route::{DatagramSink, Fault, Route};
use crate::time::{MILLISECOND, Nanos};
use crate::wire::cell::{CELL_BYTES, Cell};

/// The cells that the largest read can hold: 64 KiB, rounded up.
const READ_CELLS: usize = 1237;

/// Two ticks of the slowest clock that Linux is built with.
pub(crate) const MAX_NAP: Nanos = 20 * MILLISECOND;

/// Whether a read that finds nothing may try again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Spin {
    /// It must return at once, and may be the last for a while.
    No,
    /// There has just been work, and if this read finds nothing, the next will spin. A transport whose
    /// answers come sooner than that may spin already.
    Next,
    /// It may try for a few microseconds.
    Now,
}

/// What a read has found. The transport lends it out until its next call.
pub(crate) enum Arrival<'a> {
    /// One datagram, or several from one sender end to end.
    Cells(&'a Route, &'a mut [Cell]),
    /// What a neighbour has written to its ring, other than a datagram, and whether the read had
    /// to wait for it.
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    Record(&'a Route, Record<'a>, bool),
    /// The neighbour has let go of these rings, and all that it wrote has been read.
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    HangUp(&'a Route),
    /// A datagram that is not a whole number of cells.
    Malformed,
    /// A datagram that was sent only to end a sleep.
    Bell,
    /// The network's report about datagrams that were sent to this address.
    Fault(SocketAddr, Fault),
}

impl<'a> Arrival<'a> {
    /// The arrival of the first `bytes` of `buffer`.
    #[inline(always)]
    pub fn of_bytes(route: &'a Route, buffer: &'a mut [Cell], bytes: usize) -> Self {
        match buffer.get_mut(..bytes / CELL_BYTES) {
            Some(cells) if bytes > 0 && bytes == size_of_val(cells) => Self::Cells(route, cells),
            _ => Self::Malformed,
        }
    }
}

/// A way to reach peers. Every call is made under the engine's lock, by the program's thread or the
/// keeper, so none may run the program's code, and only [`wait`](Self::wait) and
/// [`nap`](Self::nap) may block.
pub(crate) trait Transport: DatagramSink + Send {
    /// The way to `remote`, or why this transport has none.
    fn route_to(&mut self, remote: SocketAddr) -> io::Result<Route>;

    /// Reads once. An error means that the transport is broken for good.
    fn receive(&mut self, now: Nanos, spin: Spin) -> io::Result<Option<Arrival<'_>>>;

    /// Sleeps until there may be something to read, the waker is used, or the time is up. Returns
    /// whether there may be something to read.
    fn wait(&mut self, timeout: Option<Duration>) -> io::Result<bool>;

    /// As [`wait`](Self::wait), for a caller that reads next, and that can now and then bear to
    /// sleep for up to [`MAX_NAP`] whatever the `timeout`.
    fn nap(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        self.wait(timeout).map(drop)
    }

    /// Ends a [`wait`](Self::wait) from another thread.
    fn waker(&self) -> Waker;

    /// A descriptor that becomes readable when [`wait`](Self::wait) would return.
    fn descriptor(&self) -> io::Result<OwnedFd>;

    fn local_addr(&self) -> SocketAddr;

    /// Called in a child of `fork` before anything else. Stops using what belongs to the parent's
    /// connections, and leaves that as it is.
    fn leave_parent(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// How many bytes from the network can wait to be read. The protocol divides that among the
    /// peers as credit.
    fn buffer_bytes(&self) -> usize;

    /// The most cells that may follow a link cell. Only a transport that never fragments a datagram
    /// can find out whether a larger one than usual fits the path.
    fn max_carried_cells(&self) -> usize;
}

/// How an endpoint shares memory.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub(crate) struct Sharing {
    /// The number of its door, or 0 if it only calls at others.
    pub door: u64,
    /// Whether neighbours may read each other's long messages.
    pub trusts_neighbours: bool,
}

/// UDP, with shared memory to neighbours if that is wanted and the system has it.
pub(crate) fn on_host(udp: Udp, sharing: Option<Sharing>) -> Box<dyn Transport> {
    match sharing {
        #[cfg(target_os = "linux")]
        Some(sharing) => shm::SharedMemory::around(udp, sharing),
        _ => Box::new(udp),
    }
}
