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

/// Has a watched `fd` announced again if it is readable now.
#[cfg(target_os = "linux")]
pub(super) fn watch_afresh(registry: &Registry, fd: RawFd, token: Token) -> io::Result<()> {
    SourceFd(&fd).reregister(registry, token, Interest::READABLE)
}

pub(super) fn unwatch(registry: &Registry, fd: RawFd) -> io::Result<()> {
    SourceFd(&fd).deregister(registry)
}
