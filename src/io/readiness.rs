//! Telling mio which descriptors to watch.
//!
//! The methods of mio's `Registry` write to the `log` facade if any crate in the program turns that
//! feature on, and a transport runs under the engine's lock. The source's own methods do not.

use std::io;
use std::os::fd::RawFd;

use mio::event::Source;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

/// Has `fd` announced under `token` each time that it becomes readable.
pub(super) fn watch(registry: &Registry, fd: RawFd, token: Token) -> io::Result<()> {
    SourceFd(&fd).register(registry, token, Interest::READABLE)
}

/// Ends the watch. Closing `fd` does not, while a child of `fork` has a copy.
#[cfg(target_os = "linux")]
pub(super) fn unwatch(registry: &Registry, fd: RawFd) {
    let _ = SourceFd(&fd).deregister(registry);
}

/// Has epoll watch a socket only while the endpoint sleeps often. Being watched slows each arrival.
#[derive(Default)]
pub(super) struct WatchForSleep {
    /// How many reads there have been since the last sleep, or `None` if epoll is not watching.
    reads: Option<u32>,
}

impl WatchForSleep {
    const MAX_READS: u32 = 32;

    pub fn before_sleep(&mut self, registry: &Registry, fd: RawFd, token: Token) -> io::Result<()> {
        if self.reads.is_none() {
            watch(registry, fd, token)?;
        }
        self.reads = Some(0);
        Ok(())
    }

    /// Ends the watch if many reads have followed each other with no sleep between.
    #[inline(always)]
    pub fn before_read(&mut self, registry: &Registry, fd: RawFd) {
        if self.reads >= Some(Self::MAX_READS) {
            self.end(registry, fd);
        }
    }

    /// Counts a read that has found something.
    #[inline(always)]
    pub fn after_read(&mut self) {
        self.reads = self.reads.map(|reads| reads.saturating_add(1));
    }

    #[cold]
    pub fn end(&mut self, registry: &Registry, fd: RawFd) {
        if self.reads.is_some() {
            self.reads = SourceFd(&fd).deregister(registry).is_err().then_some(0);
        }
    }

    #[cfg(all(feature = "xdp", target_os = "linux"))]
    pub fn is_on(&self) -> bool {
        self.reads.is_some()
    }
}
