//! The thread that polls a [shared endpoint](super::SharedEndpoint) while the program does not.
//!
//! It keeps away while the program is busy with the endpoint, as every message would wake it.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, fence};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};

use super::Endpoint;
use crate::io::Spin;
use crate::logging::log_now;
use crate::unwind::try_lock;

/// How long the thread keeps away after the program has used the endpoint.
const REST: Duration = Duration::from_micros(200);
/// A wake-up takes the core from the program for some microseconds. So while the program uses the endpoint at
/// least this often, each rest is an eighth longer than the last, up to the second of these.
const BUSY_INTERVAL: Duration = Duration::from_micros(20);
const MAX_REST: Duration = Duration::from_micros(1500);
/// After finding the endpoint taken this often in a row, it sleeps until that is given up.
const MAX_MISSES: u32 = 5;

/// How the program's threads wake that thread.
pub(super) struct Bell {
    /// It is in a sleep that may not end by itself. Any use of the endpoint can change what it must watch.
    is_asleep: AtomicBool,
    /// About how often the program has given the endpoint up.
    uses: AtomicU32,
    ringing: UnixStream,
    hearing: UnixStream,
}

impl Bell {
    pub fn new() -> io::Result<Self> {
        let (ringing, hearing) = UnixStream::pair()?;
        ringing.set_nonblocking(true)?;
        hearing.set_nonblocking(true)?;
        Ok(Self { is_asleep: false.into(), uses: 0.into(), ringing, hearing })
    }

    /// Is called whenever a thread of the program's has given the endpoint up.
    #[inline]
    pub fn on_unlocked(&self) {
        self.uses.store(self.uses.load(Relaxed).wrapping_add(1), Relaxed);
        fence(SeqCst);
        if self.is_asleep.load(Relaxed) && self.is_asleep.swap(false, SeqCst) {
            // This fails only if the socket is full, and the bell is then ringing anyway.
            _ = (&self.ringing).write(&[1]);
        }
    }

    /// The thread's work, which lasts until the endpoint is taken out.
    pub fn serve(&self, slot: &Mutex<Option<Endpoint>>, descriptor: &OwnedFd) {
        let mut misses = 0;
        loop {
            let Some(mut guard) = try_lock(slot) else {
                misses += 1;
                if misses >= MAX_MISSES {
                    self.is_asleep.store(true, SeqCst);
                    if try_lock(slot).is_none() {
                        self.sleep(None, None);
                    }
                    self.is_asleep.store(false, SeqCst);
                    misses = 0;
                }
                self.keep_away(slot);
                continue;
            };
            let Some(endpoint) = guard.as_mut() else { return };
            // Returned requests are left for the program.
            let polled = endpoint.dispatcher.step(&endpoint.engine, Spin::No);
            let timeout = match polled.and_then(|_| endpoint.time_to_sleep()) {
                Ok(timeout) => timeout,
                // The program's next poll fails in the same way.
                Err(error) => return log_now!(Warn, "the progress thread has stopped: {error}"),
            };
            self.is_asleep.store(true, SeqCst);
            drop(guard);
            misses = 0;
            self.sleep(Some(descriptor), timeout);
            if !self.is_asleep.swap(false, SeqCst) {
                self.keep_away(slot);
            }
        }
    }

    /// Rests, for as long as the program is busy with the endpoint. It polls between rests, in case the
    /// program only sends.
    fn keep_away(&self, slot: &Mutex<Option<Endpoint>>) {
        let mut rest = REST;
        loop {
            let before = self.uses.load(Relaxed);
            std::thread::sleep(rest);
            if BUSY_INTERVAL * self.uses.load(Relaxed).wrapping_sub(before) < rest {
                return;
            }
            if let Some(Some(endpoint)) = try_lock(slot).as_deref_mut()
                && endpoint.dispatcher.step(&endpoint.engine, Spin::No).is_err()
            {
                return;
            }
            rest = MAX_REST.min(rest + rest / 8);
        }
    }

    /// Sleeps until the bell rings, `descriptor` is readable, or `timeout` has passed.
    fn sleep(&self, descriptor: Option<&OwnedFd>, timeout: Option<Duration>) {
        let bell = self.hearing.as_fd();
        let mut watched = [bell, descriptor.map_or(bell, AsFd::as_fd)]
            .map(|each| PollFd::from_borrowed_fd(each, PollFlags::IN));
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        // Whatever ends the sleep, the caller looks again.
        _ = rustix::event::poll(&mut watched, timeout.as_ref());
        if !watched[0].revents().is_empty() {
            _ = (&self.hearing).read(&mut [0; 64]);
        }
    }
}
