//! The switchboard joined to a transport: the part of an endpoint that the keeper can run too.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use crate::cell::Cell;
use crate::switchboard::Switchboard;
use crate::time::{NEVER, Nanos};
use crate::transport::{Arrival, Clock, READ_CELLS, Tend, Transport};

/// One poll reads no more than this, and stops at about this many cells.
const MAX_READS: usize = 64;
const ENOUGH_CELLS: usize = 1024;
/// How many such rounds the keeper does at a visit.
const KEEPER_ROUNDS: usize = 64;

pub(super) struct Engine {
    pub switchboard: Switchboard,
    pub transport: Box<dyn Transport>,
    pub signal: Arc<Signal>,
    pub clock: Clock,
    /// The last reading of the clock.
    pub now: Nanos,
    buffer: Vec<Cell>,
    /// The last read found something, so more is probably waiting.
    is_behind: bool,
    /// The program has polled since the keeper last looked.
    pub was_polled: bool,
    /// Dropped last, so its end shows that the sockets are closed.
    life: Arc<()>,
}

/// Waits, as it is dropped, until its engine is gone. The keeper may hold that a moment longer
/// than the endpoint does, and the port must be free when the endpoint's drop returns.
pub(super) struct Release(Weak<()>);

impl Drop for Release {
    fn drop(&mut self) {
        while self.0.strong_count() > 0 {
            std::thread::yield_now();
        }
    }
}

impl Engine {
    pub fn new(switchboard: Switchboard, transport: Box<dyn Transport>) -> Self {
        Self {
            signal: Arc::new(Signal {
                is_raised: false.into(),
                is_awaited: false.into(),
                interrupt: transport.waker(),
            }),
            clock: transport.clock(),
            now: 0,
            switchboard,
            transport,
            buffer: bytemuck::zeroed_vec(READ_CELLS),
            is_behind: false,
            was_polled: true,
            life: Arc::new(()),
        }
    }

    pub fn release(&self) -> Release {
        Release(Arc::downgrade(&self.life))
    }

    /// Reads the clock.
    #[inline]
    pub fn tick(&mut self) -> Nanos {
        self.now = self.clock.now();
        self.now
    }

    /// Reads what has arrived and fires timers. Returns whether anything had arrived.
    #[inline]
    pub fn take_in(&mut self, now: Nanos, patient: bool) -> io::Result<bool> {
        // A lone message goes to its handler at once, not after a further read that finds nothing.
        let drain = self.is_behind;
        let (mut reads, mut cells) = (0, 0);
        while reads < MAX_READS && cells < ENOUGH_CELLS {
            let arrival = self.transport.receive(now, &mut self.buffer, patient && reads == 0)?;
            self.is_behind = arrival.is_some();
            match arrival {
                None => break,
                Some(Arrival::Cells(route, count)) => {
                    cells += count;
                    self.switchboard.on_cells(
                        now,
                        route,
                        &mut self.buffer[..count],
                        &mut *self.transport,
                    );
                }
                Some(Arrival::Malformed) => self.switchboard.on_malformed(),
                Some(Arrival::Fault(remote, fault)) => {
                    self.switchboard.on_fault(now, remote, fault)
                }
            }
            reads += 1;
            if !drain && self.switchboard.turns() > 0 {
                return Ok(true);
            }
        }
        self.switchboard.on_timers(now, &mut *self.transport);
        Ok(reads > 0)
    }

    #[inline]
    pub fn transmit(&mut self, now: Nanos) {
        self.switchboard.transmit(now, &mut *self.transport);
    }

    /// Sends the acknowledgements that were being held as well.
    fn transmit_with_acks(&mut self, now: Nanos) {
        self.transmit(now);
        self.switchboard.hasten_acks(now);
        self.transmit(now);
    }

    /// Sends what must not wait for a sleep, and returns how long the sleep may be.
    pub fn prepare_to_sleep(&mut self, deadline: Nanos) -> Option<Duration> {
        let now = self.tick();
        self.transmit_with_acks(now);
        let until = deadline.min(self.switchboard.next_timer());
        (until != NEVER).then(|| Duration::from_nanos(until.saturating_sub(now)))
    }
}

impl Tend for Mutex<Engine> {
    fn tend(&self) {
        // A program that sleeps in the endpoint holds the lock, and needs no help.
        let Ok(mut engine) = self.try_lock() else {
            return;
        };
        if std::mem::take(&mut engine.was_polled) && !engine.is_behind {
            return;
        }
        let mut has_read = false;
        for _ in 0..KEEPER_ROUNDS {
            let now = engine.tick();
            // The program meets any error itself when it next polls.
            let received = engine.take_in(now, false).unwrap_or(false);
            engine.transmit_with_acks(now);
            has_read |= received;
            if !received && engine.switchboard.next_timer() > now {
                break;
            }
        }
        // Another event loop may be asleep on readiness that has just been used up.
        if has_read || engine.switchboard.turns() > 0 {
            engine.signal.interrupt_sleep();
        }
    }
}

/// A wake-up flag that costs a system call only when someone is asleep.
pub(super) struct Signal {
    is_raised: AtomicBool,
    is_awaited: AtomicBool,
    interrupt: Waker,
}

impl Signal {
    /// Says that a sleep is about to begin, and returns false if it should not.
    pub fn may_sleep(&self) -> bool {
        self.is_awaited.store(true, Ordering::SeqCst);
        !self.is_raised.load(Ordering::SeqCst)
    }

    /// Says that we are awake, and returns whether the flag was raised.
    #[inline]
    pub fn take(&self) -> bool {
        self.is_awaited.store(false, Ordering::Relaxed);
        self.is_raised.load(Ordering::Relaxed) && self.is_raised.swap(false, Ordering::SeqCst)
    }

    fn interrupt_sleep(&self) {
        if self.is_awaited.load(Ordering::SeqCst) {
            self.interrupt.wake_by_ref();
        }
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_raised.swap(true, Ordering::SeqCst) {
            self.interrupt_sleep();
        }
    }
}
