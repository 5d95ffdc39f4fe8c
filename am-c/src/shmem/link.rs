//! The PE's endpoint, which the program's threads share with one that serves other PEs.
//!
//! A thread that waits polls for all. The serving thread takes over when none does, so that accesses
//! complete while the program computes. It keeps away while the program is busy with the endpoint,
//! as it would be woken by every message.

use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicUsize, fence};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use amcell::{Endpoint, Error};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};

use super::ending::{Call, leave_if_exiting};
use super::fork::refuse_child;

/// How long the serving thread keeps away after the program has used the endpoint.
const REST: Duration = Duration::from_micros(200);
/// After finding the endpoint taken this often in a row, it sleeps until that is given up.
const MAX_MISSES: u32 = 5;
/// A wait that no message need end spins for the first of these, yields until the second, and then
/// sleeps for the third at a time.
const SPIN_TIME: Duration = Duration::from_micros(10);
const YIELD_TIME: Duration = Duration::from_millis(5);
const SLEEP_STEP: Duration = Duration::from_millis(1);

/// The serving thread is running, or in a short sleep that ends by itself.
const RESTING: u8 = 0;
/// It sleeps until a message comes or a timer is due. Any poll or send can change what it must watch.
const WATCHING: u8 = 1;
/// It sleeps until the program gives the endpoint up.
const PARKED: u8 = 2;

pub struct Link {
    /// It is taken out at the end.
    endpoint: Mutex<Option<Endpoint>>,
    /// How many threads need the endpoint to send. One that only waits gives it up for them.
    senders: AtomicUsize,
    waker: Waker,
    server: AtomicU8,
    bell: OwnedFd,
}

/// One thread's exclusive use of the endpoint.
pub struct Turn<'a> {
    link: &'a Link,
    endpoint: Option<MutexGuard<'a, Option<Endpoint>>>,
    /// Giving the turn up wakes the serving thread if that is in this state or a deeper one.
    wakes: u8,
}

impl Link {
    pub fn new(endpoint: Endpoint) -> std::io::Result<Self> {
        let bell = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let (waker, endpoint) = (endpoint.waker(), Mutex::new(Some(endpoint)));
        Ok(Self {
            endpoint,
            senders: AtomicUsize::new(0),
            waker,
            server: AtomicU8::new(RESTING),
            bell,
        })
    }

    #[inline]
    fn turn<'a>(&'a self, call: Call, endpoint: MutexGuard<'a, Option<Endpoint>>) -> Turn<'a> {
        if endpoint.is_none() {
            call.fail("shmem_finalize has been called");
        }
        Turn { link: self, endpoint: Some(endpoint), wakes: WATCHING }
    }

    #[inline]
    pub fn lock(&self, call: Call) -> Turn<'_> {
        refuse_child(call);
        let endpoint = self.endpoint.try_lock().unwrap_or_else(|_| {
            leave_if_exiting();
            self.senders.fetch_add(1, SeqCst);
            self.waker.wake_by_ref();
            let endpoint = self.endpoint.lock().unwrap_or_else(PoisonError::into_inner);
            self.senders.fetch_sub(1, SeqCst);
            endpoint
        });
        self.turn(call, endpoint)
    }

    #[inline]
    fn try_lock(&self, call: Call) -> Option<Turn<'_>> {
        refuse_child(call);
        if self.senders.load(Relaxed) > 0 {
            return None;
        }
        Some(self.turn(call, self.endpoint.try_lock().ok()?))
    }

    /// Polls once, unless another thread is at it.
    pub fn poll(&self, call: Call) {
        if let Some(mut turn) = self.try_lock(call) {
            call.check(turn.poll());
        }
    }

    /// Waits for something that a handler does. It polls, unless another thread is at it.
    #[inline]
    pub fn wait(&self, call: Call, mut is_done: impl FnMut() -> bool) {
        let (mut since, mut has_ended) = (None, is_done());
        while !has_ended {
            if let Some(mut turn) = self.try_lock(call) {
                call.check(turn.poll_until(|_| {
                    has_ended = is_done();
                    has_ended || self.senders.load(Relaxed) > 0
                }));
            } else {
                pause(since.get_or_insert_with(Instant::now).elapsed());
                has_ended = is_done();
            }
        }
    }

    /// Waits for a change in memory, which another thread or a neighbour can make with no message.
    pub fn wait_for_memory(&self, call: Call, mut is_done: impl FnMut() -> bool) {
        let (mut since, mut has_ended) = (None, is_done());
        while !has_ended {
            let waited = since.get_or_insert_with(Instant::now).elapsed();
            if let Some(mut turn) = (waited > YIELD_TIME).then(|| self.try_lock(call)).flatten() {
                let polled = turn.wait().timeout(SLEEP_STEP).until(|_| {
                    has_ended = is_done();
                    has_ended || self.senders.load(Relaxed) > 0
                });
                if !matches!(polled, Err(Error::TimedOut)) {
                    call.check(polled);
                }
            } else {
                self.poll(call);
                has_ended = (0..16).any(|_| is_done());
                if !has_ended && waited > SPIN_TIME {
                    pause(waited);
                }
            }
        }
    }

    /// Ends the serving thread, and returns the endpoint.
    pub fn close(&self, call: Call) -> Option<Endpoint> {
        self.lock(call).endpoint.as_mut()?.take()
    }

    /// The serving thread.
    pub fn serve(&self, descriptor: OwnedFd) {
        let mut misses = 0;
        loop {
            let Ok(mut guard) = self.endpoint.try_lock() else {
                misses += 1;
                if misses >= MAX_MISSES {
                    self.server.store(PARKED, SeqCst);
                    if self.endpoint.try_lock().is_err() {
                        self.sleep(None, None);
                    }
                    self.server.store(RESTING, SeqCst);
                    misses = 0;
                }
                std::thread::sleep(REST);
                continue;
            };
            let Some(endpoint) = guard.as_mut() else { return };
            let timeout =
                Call::SERVING.check(endpoint.poll().and_then(|_| endpoint.prepare_to_sleep()));
            self.server.store(WATCHING, SeqCst);
            drop(guard);
            misses = 0;
            self.sleep(Some(&descriptor), timeout);
            if self.server.swap(RESTING, SeqCst) == RESTING {
                std::thread::sleep(REST);
            }
        }
    }

    /// Sleeps until the bell rings, `descriptor` is readable, or `timeout` has passed.
    fn sleep(&self, descriptor: Option<&OwnedFd>, timeout: Option<Duration>) {
        let mut watched =
            [&self.bell, descriptor.unwrap_or(&self.bell)].map(|fd| PollFd::new(fd, PollFlags::IN));
        // Whatever ends the sleep, the caller looks again.
        let _ = rustix::event::poll(
            &mut watched,
            timeout.and_then(|it| Timespec::try_from(it).ok()).as_ref(),
        );
        if !watched[0].revents().is_empty() {
            let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        }
    }
}

/// Lets other threads run, in a wait that has lasted for this long.
pub fn pause(waited: Duration) {
    leave_if_exiting();
    if waited < YIELD_TIME { std::thread::yield_now() } else { std::thread::sleep(REST) }
}

impl Turn<'_> {
    /// Gives up a turn that has neither polled nor sent, so that a watching thread can sleep on.
    #[inline]
    pub fn release_unused(mut self) {
        self.wakes = PARKED;
    }
}

impl Deref for Turn<'_> {
    type Target = Endpoint;

    #[inline]
    fn deref(&self) -> &Endpoint {
        self.endpoint.as_ref().and_then(|it| it.as_ref()).expect("`turn` has checked")
    }
}

impl DerefMut for Turn<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Endpoint {
        self.endpoint.as_mut().and_then(|it| it.as_mut()).expect("`turn` has checked")
    }
}

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        self.endpoint = None;
        fence(SeqCst);
        let Link { server, bell, .. } = self.link;
        if server.load(Relaxed) >= self.wakes && server.swap(RESTING, SeqCst) != RESTING {
            // This fails only if the counter is full, and the bell is then ringing anyway.
            let _ = rustix::io::write(bell, &1_u64.to_ne_bytes());
        }
    }
}
