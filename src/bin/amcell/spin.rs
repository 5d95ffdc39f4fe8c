//! Spinning on plain sockets, the way that the baselines do at both ends.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

/// How long a baseline waits for its other end.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// The segment size of TCP on a path with an MTU of 1500.
pub const ETHERNET_MSS: u32 = 1460;

/// Tries that take about as long as an endpoint spins before it first yields.
const TRIES_BEFORE_YIELDING: u32 = 128;

/// Repeats `attempt` while it would block, for up to `limit`. Like an endpoint, it soon starts
/// offering the core to others, so both ends can share one.
#[inline]
pub fn retry<T>(limit: Duration, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let (mut tries, mut started) = (0, None);
    loop {
        match attempt() {
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            outcome => return outcome,
        }
        if tries < TRIES_BEFORE_YIELDING {
            tries += 1;
        } else if started.get_or_insert_with(Instant::now).elapsed() > limit {
            return Err(ErrorKind::TimedOut.into());
        } else {
            std::thread::yield_now();
        }
    }
}

/// A non-blocking stream that spins where it would block.
pub struct Spinning<'a>(pub &'a TcpStream);

impl Read for Spinning<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        retry(PATIENCE, || self.0.read(buffer))
    }
}

impl Write for Spinning<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        retry(PATIENCE, || self.0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Sets what both ends of every TCP baseline have.
pub fn tune(stream: &TcpStream, spins: bool) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    stream.set_nonblocking(spins)
}
