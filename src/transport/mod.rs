//! Moving datagrams, and waiting for them.

mod keeper;
#[cfg(target_os = "linux")]
mod shm;
pub mod sim;
mod udp;

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

pub(crate) use keeper::Tend;
pub(crate) use udp::Udp;

use crate::cell::Cell;
use crate::route::{Fault, Outlet, Route};
use crate::time::{Nanos, nanos};

/// The cells that the largest read can hold: 64 KiB, rounded up.
pub(crate) const READ_CELLS: usize = 1237;

/// What a read found. Where from is [apart](Transport::origin), so that this fits a register.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Arrival {
    /// This many cells: one datagram, or several from one sender end to end.
    Cells(u16),
    /// A datagram that is not a whole number of cells.
    Malformed,
    Fault(Fault),
}

impl Arrival {
    #[inline]
    fn of_bytes(bytes: usize) -> Self {
        let cells = bytes / size_of::<Cell>();
        if cells > 0 && bytes == cells * size_of::<Cell>() {
            Self::Cells(cells as u16)
        } else {
            Self::Malformed
        }
    }
}

pub(crate) trait Transport: Outlet + Send {
    /// Reads into `buffer`, which has [`READ_CELLS`] cells, without sleeping. A `patient` read
    /// may spin for a few microseconds.
    fn receive(
        &mut self,
        now: Nanos,
        buffer: &mut [Cell],
        patient: bool,
    ) -> io::Result<Option<Arrival>>;

    /// Who sent the cells that the last read found, or whom its fault is about.
    fn origin(&self) -> Route;

    /// Sleeps until there may be something to read, the waker is used, or the time is up.
    /// Returns whether there may be something to read.
    fn wait(&mut self, timeout: Option<Duration>) -> io::Result<bool>;

    /// The way to `remote`, if this transport can reach that kind of address.
    fn route_to(&mut self, remote: SocketAddr) -> Option<Route>;

    fn is_shared_memory(&self, _route: &Route) -> bool {
        false
    }

    fn local_addr(&self) -> SocketAddr;

    fn clock(&self) -> Clock;

    /// Ends a [`Self::wait`] from another thread.
    fn waker(&self) -> Waker;

    /// A descriptor that becomes readable when [`Self::wait`] would return.
    fn descriptor(&self) -> io::Result<OwnedFd>;

    /// Has `endpoint` tended at regular intervals for as long as it lives.
    fn keep(&self, endpoint: Weak<dyn Tend>) -> io::Result<()>;
}

/// UDP, with shared memory to neighbours if that is wanted and the system has it.
pub(crate) fn on_host(udp: Udp, shared_memory: bool) -> Box<dyn Transport> {
    match shared_memory {
        #[cfg(target_os = "linux")]
        true => shm::SharedMemory::around(udp),
        _ => Box::new(udp),
    }
}

/// The real clock, or a simulation's.
#[derive(Clone, Debug)]
pub(crate) struct Clock {
    origin: Instant,
    simulated: Option<Arc<AtomicU64>>,
}

impl Clock {
    pub fn real() -> Self {
        Self { origin: Instant::now(), simulated: None }
    }

    #[inline]
    pub fn now(&self) -> Nanos {
        match &self.simulated {
            None => {
                let elapsed = self.origin.elapsed();
                elapsed.as_secs() * crate::time::SECOND + Nanos::from(elapsed.subsec_nanos())
            }
            Some(now) => now.load(Ordering::Relaxed),
        }
    }

    /// Simulated time passes only during a sleep, so spinning there would never end.
    pub fn is_simulated(&self) -> bool {
        self.simulated.is_some()
    }

    pub fn to_instant(&self, time: Nanos) -> Instant {
        self.origin + Duration::from_nanos(time)
    }

    pub fn to_nanos(&self, instant: Instant) -> Nanos {
        nanos(instant.saturating_duration_since(self.origin))
    }
}

/// Locks a mutex whether or not a thread has panicked with it: no user code runs under ours.
pub(crate) fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
