//! The protocol joined to a transport: the part of an endpoint that the keeper can run too.

use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::clock::Clock;
use super::stops::Stops;
use super::wake::WakeFlag;
use crate::io::{Arrival, Spin, Transport};
use crate::logging::{self, Line};
use crate::peer::Peer;
use crate::proto::{Assembly, Lone, MAX_ACK_DELAY, Protocol, SetupResponse, ShortCut};
use crate::record::{Content, Record};
use crate::time::{MILLISECOND, NEVER, Nanos};
use crate::wire::cell::{Cell, PAYLOAD_BYTES};

/// One poll makes no more reads than this, and stops at about this many cells.
const MAX_READS: usize = 64;
const ENOUGH_CELLS: usize = 1024;
/// More lone messages than this without a gap are a stream, whose answers should share datagrams.
const MAX_LONE_READS: usize = 4;
/// How many polls' worth the keeper reads at a visit.
const KEEPER_POLLS: usize = 64;
/// The system rounds a sleep up to a multiple of this.
const SLEEP_STEP: Nanos = MILLISECOND;

pub(crate) struct Engine {
    pub protocol: Protocol,
    pub transport: Box<dyn Transport>,
    /// The last reading of the clock.
    pub now: Nanos,
    pub stops: Arc<Stops>,
    pub(super) clock: Clock,
    pub(super) wake_flag: Arc<WakeFlag>,
    /// Reads in a row that have found something. While this is not 0, more may be waiting.
    reads_in_a_row: usize,
    /// Whether the program has polled since the keeper last looked.
    was_polled: bool,
    /// What the keeper had to log, which waits for the program's thread.
    keeper_lines: Vec<Line>,
}

/// What a poll has read.
pub(crate) enum Intake {
    Nothing,
    /// Datagrams or faults, which may have given connections turns.
    Some,
    /// A message from this peer that has come by the fast path, and must now be handled.
    Lone(Peer),
}

/// What is left to do for a read once the transport has its buffer back.
struct Read {
    cells: usize,
    response: Option<SetupResponse>,
}

impl Engine {
    pub fn new(protocol: Protocol, transport: Box<dyn Transport>, clock: Clock) -> Self {
        Self {
            wake_flag: Arc::new(WakeFlag::new(transport.waker())),
            protocol,
            transport,
            now: 0,
            stops: Arc::new(Stops::new(clock.now())),
            clock,
            reads_in_a_row: 0,
            was_polled: true,
            keeper_lines: Vec::new(),
        }
    }

    /// Ends the endpoint's sleep from any thread, and makes [`Self::take_wake_up`] true.
    pub fn waker(&self) -> Waker {
        Arc::clone(&self.wake_flag).into()
    }

    /// Whether the waker has been used since this was last asked.
    #[inline]
    pub fn take_wake_up(&self) -> bool {
        self.wake_flag.take()
    }

    #[inline]
    pub fn read_clock(&mut self) -> Nanos {
        let before = std::mem::replace(&mut self.now, self.clock.now());
        debug_assert!(before <= self.now, "the protocol's time never goes back");
        self.now
    }

    /// The protocol, with a way to read the clock later and the transport, for the fast path.
    #[inline(always)]
    pub fn split(&mut self) -> (&mut Protocol, &mut dyn Transport, impl FnOnce() -> Nanos) {
        let Self { protocol, transport, clock, now, .. } = self;
        (protocol, &mut **transport, || {
            *now = clock.now();
            *now
        })
    }

    /// Reads what has arrived for a poll of the program's, and fires timers.
    ///
    /// A lone message is copied to `lone_cell`. As part of the result it would be copied twice
    /// more, and each such copy stalls the CPU.
    #[inline(always)]
    pub fn take_in(
        &mut self,
        spin: Spin,
        lone_cell: &mut Cell,
        assembly: &mut dyn Assembly,
    ) -> io::Result<Intake> {
        self.begin_poll();
        let mut arrival = self.transport.receive(self.now, spin)?;
        if let Some(Arrival::Record(_, _, true)) = arrival {
            self.reads_in_a_row = 0;
        }
        let lone = match &mut arrival {
            _ if self.reads_in_a_row >= MAX_LONE_READS => None,
            Some(Arrival::Cells(from, read)) => self.protocol.take_lone(self.now, from, read),
            Some(Arrival::Record(from, it, _)) => {
                self.protocol.take_lone_record(self.now, from, it)
            }
            _ => None,
        };
        if let Some(Lone { peer, cell }) = lone {
            self.reads_in_a_row += 1;
            *lone_cell = *cell;
            return Ok(Intake::Lone(peer));
        }
        let may_end = self.reads_in_a_row < MAX_LONE_READS;
        let mut short_cut = ShortCut { assembly, may_end, lone: None };
        let first = arrival.map(|it| feed(&mut self.protocol, self.now, it, Some(&mut short_cut)));
        let has_read = self.take_in_from(first, Some(&mut short_cut))?;
        if let Some((peer, cell)) = short_cut.lone {
            *lone_cell = cell;
            return Ok(Intake::Lone(peer));
        }
        Ok(if has_read { Intake::Some } else { Intake::Nothing })
    }

    /// As [`Self::take_in`], with no fast path: all that arrives waits for its peer's turn.
    #[cold]
    pub fn take_in_for_turns(&mut self, spin: Spin) -> io::Result<Intake> {
        self.begin_poll();
        let arrival = self.transport.receive(self.now, spin)?;
        let first = arrival.map(|arrival| feed(&mut self.protocol, self.now, arrival, None));
        Ok(if self.take_in_from(first, None)? { Intake::Some } else { Intake::Nothing })
    }

    #[inline(always)]
    fn begin_poll(&mut self) {
        self.was_polled = true;
        if !self.keeper_lines.is_empty() {
            self.keeper_lines.drain(..).for_each(logging::note);
        }
        self.stops.on_read(self.now);
    }

    /// Says that the last lone message has cost no answer of its own, so that nothing is gained by
    /// reading the next ones together. A timer that is due still needs the general path.
    #[inline(always)]
    pub fn stay_on_fast_path(&mut self) {
        if self.protocol.next_timer() > self.now {
            self.reads_in_a_row = 1;
        }
    }

    /// As [`Self::take_in`], for a caller that runs no handler. Returns whether anything had
    /// arrived.
    pub fn take_in_without_handlers(&mut self) -> io::Result<bool> {
        self.stops.on_read(self.now);
        let first = self.read(None)?;
        self.take_in_from(first, None)
    }

    #[inline(always)]
    fn read(&mut self, short_cut: Option<&mut ShortCut<'_>>) -> io::Result<Option<Read>> {
        let arrival = self.transport.receive(self.now, Spin::No)?;
        Ok(arrival.map(|arrival| feed(&mut self.protocol, self.now, arrival, short_cut)))
    }

    /// Goes on reading after a first read, and then fires timers.
    #[inline(never)]
    fn take_in_from(
        &mut self,
        mut last: Option<Read>,
        mut short_cut: Option<&mut ShortCut<'_>>,
    ) -> io::Result<bool> {
        let mut reads = 0;
        let mut cells = 0;
        loop {
            let Some(read) = last else {
                self.reads_in_a_row = 0;
                self.protocol.on_drained(self.now);
                self.stops.on_drained(self.now);
                break;
            };
            if let Some(response) = read.response {
                self.protocol.send_response(response, &mut *self.transport);
            }
            self.reads_in_a_row = self.reads_in_a_row.saturating_add(1);
            reads += 1;
            cells += read.cells;
            // After a pause, handlers run at once, and not after a further read that finds nothing.
            let has_lone = short_cut.as_ref().is_some_and(|it| it.lone.is_some());
            if has_lone || self.reads_in_a_row == 1 && self.protocol.turns() > 0 {
                return Ok(true);
            } else if reads == MAX_READS || cells >= ENOUGH_CELLS {
                break;
            }
            last = self.read(short_cut.as_deref_mut())?;
        }
        self.protocol.on_timers(self.now, &*self.transport);
        Ok(reads > 0)
    }

    /// Sends all that can be sent, as of the last reading of the clock.
    #[inline(never)]
    pub fn transmit(&mut self) {
        self.protocol.transmit(self.now, &mut *self.transport);
    }

    /// Also sends the acknowledgements that would be due `within` this time.
    fn transmit_with_acks(&mut self, within: Nanos) {
        self.transmit();
        self.protocol.hasten_acks(self.now, within);
        self.transmit();
    }

    /// Sends what must not wait for a sleep, and returns how long the sleep may be.
    pub fn prepare_to_sleep(&mut self, deadline: Nanos) -> Option<Duration> {
        let now = self.read_clock();
        self.transmit_with_acks(SLEEP_STEP);
        let until = deadline.min(self.protocol.next_timer());
        (until != NEVER).then(|| Duration::from_nanos(until.saturating_sub(now)))
    }

    /// Says that a sleep is about to begin, and returns false if there is work for the handlers.
    pub fn may_sleep(&self) -> bool {
        self.wake_flag.may_sleep() && self.protocol.turns() == 0 && !self.protocol.has_applicants()
    }

    /// Lets go of all that a child of `fork` must not share with its parent.
    pub(super) fn leave_parent(&mut self) -> io::Result<()> {
        self.protocol.end_inherited();
        let left = self.transport.leave_parent();
        self.wake_flag.set_interrupt(self.transport.waker());
        left
    }

    /// The keeper's visit: runs the protocol, unless the program is keeping up with it.
    pub(super) fn make_progress(&mut self) {
        if std::mem::take(&mut self.was_polled) && self.reads_in_a_row == 0 {
            return;
        }
        let mut has_read = false;
        for _ in 0..KEEPER_POLLS {
            let now = self.read_clock();
            // The program meets any error itself when it next polls.
            let received = self.take_in_without_handlers().unwrap_or(false);
            self.transmit_with_acks(MAX_ACK_DELAY);
            has_read |= received;
            if !received && self.protocol.next_timer() > now {
                break;
            }
        }
        logging::keep(&mut self.keeper_lines, logging::take());
        // Another event loop may be asleep on readiness that has just been used up.
        if has_read || self.protocol.turns() > 0 || self.protocol.has_applicants() {
            self.wake_flag.interrupt_sleep();
        }
    }
}

/// Gives the protocol what one read has found.
#[inline(never)]
fn feed(
    protocol: &mut Protocol,
    now: Nanos,
    arrival: Arrival<'_>,
    short_cut: Option<&mut ShortCut<'_>>,
) -> Read {
    match arrival {
        Arrival::Cells(&route, read) => {
            let cells = read.len();
            return Read { cells, response: protocol.on_read(now, route, read, short_cut) };
        }
        Arrival::Record(route, record @ Record { content, .. }, _) => {
            let cells = match content {
                Content::Cells(cells) => cells.len(),
                // The next message can be copied straight to its place once this one has run.
                Content::Fragment(it) if it.is_last && short_cut.is_some() => ENOUGH_CELLS,
                Content::Fragment(it) => it.bytes.len() / PAYLOAD_BYTES,
            };
            protocol.on_record(now, route, &record, short_cut);
            return Read { cells, response: None };
        }
        Arrival::HangUp(&route) => protocol.on_hang_up(now, route),
        Arrival::Bell => {}
        Arrival::Malformed => protocol.on_malformed(),
        Arrival::Fault(remote, fault) => protocol.on_fault(now, remote, fault),
    }
    Read { cells: 0, response: None }
}
