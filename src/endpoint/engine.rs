//! The switchboard joined to a transport: the part of an endpoint that the keeper can run too.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use crate::cell::Cell;
use crate::circuit::REQUESTS;
use crate::peer::Peer;
use crate::switchboard::{Lone, Switchboard};
use crate::time::{NEVER, Nanos};
use crate::transport::{Arrival, Clock, READ_CELLS, Tend, Transport};

/// One poll reads no more than this, and stops at about this many cells.
const MAX_READS: usize = 64;
const ENOUGH_CELLS: usize = 1024;
/// More lone messages than this without a gap are a stream, whose answers should share datagrams.
const MAX_LONE_READS: usize = 4;
/// How many polls' worth the keeper reads at a visit.
const KEEPER_ROUNDS: usize = 64;

pub(super) struct Engine {
    pub switchboard: Switchboard,
    pub transport: Box<dyn Transport>,
    pub signal: Arc<Signal>,
    pub clock: Clock,
    /// The last reading of the clock.
    pub now: Nanos,
    buffer: Vec<Cell>,
    /// Reads since one found nothing. After any, more is probably waiting.
    reads_in_a_row: usize,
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
            reads_in_a_row: 0,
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

    /// Makes one read, which [`Self::as_lone`] or [`Self::take_in_from`] must then take.
    #[inline(always)]
    pub fn read(&mut self, now: Nanos, patient: bool) -> io::Result<Option<Arrival>> {
        let arrival = self.transport.receive(now, &mut self.buffer, patient)?;
        self.reads_in_a_row =
            if arrival.is_some() { self.reads_in_a_row.saturating_add(1) } else { 0 };
        Ok(arrival)
    }

    /// Takes in the last read if it is a lone message, and not one of a stream.
    #[inline(always)]
    pub fn as_lone(&mut self, now: Nanos, arrival: Option<Arrival>) -> Option<Lone> {
        match arrival {
            Some(Arrival::Cells(2)) if self.reads_in_a_row <= MAX_LONE_READS => {
                self.switchboard.take_lone(now, self.buffer.first_chunk()?)
            }
            _ => None,
        }
    }

    /// Reads what has arrived and fires timers. Returns whether anything had arrived.
    pub fn take_in(&mut self, now: Nanos) -> io::Result<bool> {
        let first = self.read(now, false)?;
        self.take_in_from(now, first)
    }

    /// As [`Self::take_in`], after a first read.
    #[inline(never)]
    pub fn take_in_from(&mut self, now: Nanos, mut arrival: Option<Arrival>) -> io::Result<bool> {
        let (mut reads, mut cells) = (0, 0);
        while let Some(found) = arrival {
            let route = self.transport.origin();
            match found {
                Arrival::Cells(count) => {
                    let read = &mut self.buffer[..count.into()];
                    cells += read.len();
                    self.switchboard.on_cells(now, route, read, &mut *self.transport);
                }
                Arrival::Malformed => self.switchboard.on_malformed(),
                Arrival::Fault(fault) => self.switchboard.on_fault(now, route.remote, fault),
            }
            reads += 1;
            // After a pause, handlers run at once, not after a further read that finds nothing.
            if self.reads_in_a_row == 1 && self.switchboard.turns() > 0 {
                return Ok(true);
            } else if reads == MAX_READS || cells >= ENOUGH_CELLS {
                break;
            }
            arrival = self.read(now, false)?;
        }
        self.switchboard.on_timers(now, &mut *self.transport);
        Ok(reads > 0)
    }

    /// Sends a one-cell request if it can go alone, and reads the clock only then.
    #[inline(always)]
    pub fn send_lone_request(&mut self, peer: Peer, cell: &Cell) -> bool {
        let Self { switchboard, transport, clock, now, .. } = self;
        switchboard.send_lone(peer, REQUESTS, cell, &mut **transport, || {
            *now = clock.now();
            *now
        })
    }

    /// Sends all that can be sent, as of the last reading of the clock.
    #[inline(never)]
    pub fn transmit(&mut self) {
        self.switchboard.transmit(self.now, &mut *self.transport);
    }

    /// Sends the acknowledgements that were being held as well.
    fn transmit_with_acks(&mut self) {
        self.transmit();
        self.switchboard.hasten_acks(self.now);
        self.transmit();
    }

    /// Sends what must not wait for a sleep, and returns how long the sleep may be.
    pub fn prepare_to_sleep(&mut self, deadline: Nanos) -> Option<Duration> {
        let now = self.tick();
        self.transmit_with_acks();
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
        if std::mem::take(&mut engine.was_polled) && engine.reads_in_a_row == 0 {
            return;
        }
        let mut has_read = false;
        for _ in 0..KEEPER_ROUNDS {
            let now = engine.tick();
            // The program meets any error itself when it next polls.
            let received = engine.take_in(now).unwrap_or(false);
            engine.transmit_with_acks();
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
