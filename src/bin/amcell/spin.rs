//! Spinning on plain sockets, the way that the baselines do at both ends.

use std::cell::Cell;
use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

/// How long a baseline waits for its other end.
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// After this long without a message a spinning server usually blocks, and leaves the core to the
/// next row.
pub const SPIN_TIME: Duration = Duration::from_millis(2);

/// TCP's segment and UDP's payload on a path with an MTU of 1500. Bandwidth on loopback is measured
/// with these, as no network has loopback's own MTU.
pub const ETHERNET_MSS: u32 = 1460;
pub const ETHERNET_DATAGRAM_BYTES: usize = 1472;

pub const PAGE_BYTES: usize = 4096;
/// This many tries take about as long as an endpoint spins before it first yields.
const TRIES_BEFORE_YIELDING: u32 = 128;

/// A yield that takes this long has let another thread run.
const SHARED_YIELD: Duration = Duration::from_micros(4);

thread_local! {
    /// Whether the last wait ended because it gave the core to the other end.
    static SHARES_CORE: Cell<bool> = const { Cell::new(false) };
}

/// Repeats `attempt` while it would block, for up to `limit`. Like an endpoint, it soon starts
/// offering the core to others, and does so at once while both ends share one.
#[inline]
pub fn retry<T>(limit: Duration, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let mut tries = if SHARES_CORE.get() { TRIES_BEFORE_YIELDING } else { 0 };
    let mut started = None;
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
            let before = Instant::now();
            std::thread::yield_now();
            SHARES_CORE.set(before.elapsed() > SHARED_YIELD);
        }
    }
}

/// A non-blocking stream that spins where it would block.
pub struct Spinning<'a>(pub &'a TcpStream);

impl Read for Spinning<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        retry(TIMEOUT, || self.0.read(buffer))
    }
}

impl Write for Spinning<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        retry(TIMEOUT, || self.0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Sets what both ends of every TCP baseline have.
pub fn tune(stream: &TcpStream, spins: bool) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    stream.set_nonblocking(spins)
}

/// Bytes that start at a page boundary, which the kernel and the C library copy faster.
pub struct Buffer {
    memory: Vec<u8>,
    start: usize,
}

impl Buffer {
    pub fn zeroed(length: usize) -> Self {
        let mut memory = vec![0_u8; length + PAGE_BYTES];
        let start = memory.as_ptr().align_offset(PAGE_BYTES);
        memory.truncate(start + length);
        Self { memory, start }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.memory[self.start..]
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..]
    }
}
