//! One poll, from datagrams to handlers and back to datagrams.
//!
//! The engine is unlocked while handlers run, so the keeper can speak for a slow one.

use std::mem::take;
use std::sync::Mutex;

use super::assembly::{Assembly, Discard, Workshop};
use super::context::Context;
use super::engine::Engine;
use super::error::Result;
use super::handlers::{Event, Handlers, Miss};
use super::returned::{Failure, Outcome, Returned};
use crate::cell::{Cell, Kind};
use crate::circuit::message::Receipt;
use crate::circuit::{Orphan, REPLIES, REQUESTS};
use crate::peer::{Cause, Peer};
use crate::switchboard::{Connection, Turn};
use crate::time::{MILLISECOND, NEVER, Nanos};
use crate::transport::lock;

/// A poll starts no further handler after about this long, and serves at most this many peers.
const POLL_TIME: Nanos = MILLISECOND;
const POLL_TURNS: usize = 64;

pub(super) struct Dispatcher {
    pub context: Context,
    pub handlers: Handlers,
    pub workshop: Workshop,
}

/// What a poll did.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub started_at: Nanos,
    pub messages: usize,
    pub was_busy: bool,
}

/// The peer has answered a request that it was never sent.
struct Violation;

impl Dispatcher {
    #[inline]
    pub fn step(&mut self, shared: &Mutex<Engine>, patient: bool) -> Result<Step> {
        let mut engine = lock(shared);
        let mut now = engine.tick();
        engine.was_polled = true;
        let is_woken = engine.signal.take() || self.context.alarm <= now;
        let patient = patient && engine.switchboard.turns() == 0;
        if self.context.peers.has_staged() {
            self.flush(&mut engine, now);
        }
        let mut step = Step {
            started_at: now,
            messages: 0,
            was_busy: engine.take_in(now, patient && !is_woken)? || is_woken,
        };

        let stop_at = now + POLL_TIME;
        for _ in 0..engine.switchboard.turns().min(POLL_TURNS) {
            let Some(mut turn) = engine.switchboard.take_turn() else {
                break;
            };
            drop(engine);
            let verdict = self.run_turn(shared, &mut turn, stop_at, &mut step.messages);
            engine = lock(shared);
            // A lone message's answer does not wait for the clock. At worst a probe comes early.
            now = if turn.is_lone() && step.messages <= 1 { engine.now } else { engine.tick() };
            let (peer, ended) = (turn.peer, turn.ended);
            self.finish_turn(&mut engine, now, turn, verdict);
            if let Some(cause) = ended {
                let connection = engine.switchboard.remove(peer.index());
                drop(engine);
                self.part_with(peer, cause, connection);
                engine = lock(shared);
                now = engine.tick();
            }
            step.was_busy = true;
            if now >= stop_at {
                break;
            }
        }

        // A handler may have used the waker.
        if is_woken || engine.signal.take() {
            step.was_busy = true;
            drop(engine);
            self.context.alarm = NEVER;
            self.handlers.wake(&mut self.context);
            engine = lock(shared);
            now = engine.tick();
        }
        if self.context.peers.has_staged() || !step.was_busy || engine.switchboard.is_pressing(now)
        {
            self.flush(&mut engine, now);
        }
        Ok(step)
    }

    #[inline]
    pub fn flush(&mut self, engine: &mut Engine, now: Nanos) {
        self.context.peers.hand_over(&mut engine.switchboard);
        engine.transmit(now);
    }

    #[inline]
    fn run_turn(
        &mut self,
        shared: &Mutex<Engine>,
        turn: &mut Turn,
        stop_at: Nanos,
        messages: &mut usize,
    ) -> Result<(), Violation> {
        if let Some((address, their_limit)) = turn.opened {
            let limit = their_limit.min(self.workshop.max_message_bytes);
            let state = self.context.peers.ensure(turn.peer, address, limit);
            (state.is_open, state.address, state.max_message_bytes) = (true, address, limit);
            self.handlers.announce(&mut self.context, Event::Connected(turn.peer));
        }
        let Some(state) = self.context.peers.get_mut(turn.peer) else {
            return Ok(());
        };
        let [mut request, mut reply] = take(&mut state.assemblies);
        self.context.answers.max_reply_bytes = state.max_message_bytes;
        // A last turn must finish, since there is no next one.
        let stop_at = if turn.ended.is_some() { NEVER } else { stop_at };
        let verdict = self.run_answers(shared, turn, &mut reply, stop_at, messages);
        if verdict.is_ok() {
            self.run_requests(turn, &mut request, stop_at, messages);
        }
        if let Some(state) = self.context.peers.get_mut(turn.peer) {
            state.assemblies = [request, reply];
        }
        verdict
    }

    #[inline]
    fn run_requests(
        &mut self,
        turn: &mut Turn,
        assembly: &mut Assembly,
        stop_at: Nanos,
        messages: &mut usize,
    ) {
        let (cells, mut used, mut count) = (&turn.inboxes[REQUESTS], 0, 0);
        while used < cells.len() && !self.is_overtime(count, stop_at) {
            if turn.ended.is_some() {
                self.context.answers.cells.clear();
            } else if self.context.answers.cells.len() >= turn.reply_room {
                break;
            }
            let Some(outcome) = self.run_next(REQUESTS, turn.peer, cells, &mut used, assembly)
            else {
                break;
            };
            let answers = &mut self.context.answers;
            match outcome {
                Ok(Ok(())) => answers.finish(),
                Ok(Err(Miss::Unknown)) => answers.refuse(Receipt::UnknownHandler),
                Ok(Err(Miss::WrongSize)) => answers.refuse(Receipt::WrongSize),
                Ok(Err(Miss::Panicked)) => answers.refuse(Receipt::Panicked),
                Err(Discard::TooLarge) => {
                    answers.refuse(Receipt::TooLarge(self.workshop.max_message_bytes as u32))
                }
                Err(Discard::Overloaded) => answers.refuse(Receipt::Overloaded),
            }
            count += 1;
        }
        self.context.answers.close_silent_run();
        turn.used[REQUESTS] = used;
        *messages += count;
    }

    #[inline]
    fn run_answers(
        &mut self,
        shared: &Mutex<Engine>,
        turn: &mut Turn,
        assembly: &mut Assembly,
        stop_at: Nanos,
        messages: &mut usize,
    ) -> Result<(), Violation> {
        let (mut count, mut awaited) = (0, self.context.unconfirmed(turn.peer));
        while let Some(cell) = turn.inboxes[REPLIES].get(turn.used[REPLIES])
            && !self.is_overtime(count, stop_at)
        {
            let (requests, failure) = if cell.kind() == Kind::Receipt {
                turn.used[REPLIES] += 1;
                meaning_of(Receipt::decode(cell).filter(|_| assembly.is_idle()).ok_or(Violation)?)
            } else if awaited == 0 {
                return Err(Violation);
            } else {
                let (cells, used) = (&turn.inboxes[REPLIES], &mut turn.used[REPLIES]);
                let Some(outcome) = self.run_next(REPLIES, turn.peer, cells, used, assembly) else {
                    break;
                };
                *messages += 1;
                (1, self.reply_failure(outcome))
            };
            awaited = awaited.checked_sub(requests).ok_or(Violation)?;
            if let Some(failure) = failure {
                self.return_request(shared, turn, failure)?;
            }
            turn.confirmed += requests;
            count += 1;
        }
        Ok(())
    }

    /// Runs the handler of the next message in `cells`, unless the rest of it is yet to come.
    #[inline(always)]
    fn run_next(
        &mut self,
        lane: usize,
        peer: Peer,
        cells: &[Cell],
        used: &mut usize,
        assembly: &mut Assembly,
    ) -> Option<Result<Result<(), Miss>, Discard>> {
        let table =
            if lane == REQUESTS { &mut self.handlers.requests } else { &mut self.handlers.replies };
        let cell = &cells[*used];
        if !cell.is_continued() && assembly.is_idle() {
            *used += 1;
            return Some(Ok(table.run(cell.handler(), &mut self.context, peer, cell.payload())));
        }
        let (taken, message) = self.workshop.feed(assembly, &cells[*used..]);
        *used += taken;
        Some(message?.map(|bytes| {
            let outcome = table.run(cells[*used - 1].handler(), &mut self.context, peer, &bytes);
            self.workshop.recycle(bytes);
            outcome
        }))
    }

    /// Reads the clock after 1, 2, 4... messages and then every 64th, which costs a fast handler
    /// nothing and still catches a slow one.
    #[inline]
    fn is_overtime(&self, count: usize, stop_at: Nanos) -> bool {
        count > 0
            && (count.is_multiple_of(64) || count.is_power_of_two())
            && self.context.clock.now() >= stop_at
    }

    #[inline]
    fn reply_failure(&self, outcome: Result<Result<(), Miss>, Discard>) -> Option<Failure> {
        match outcome {
            Ok(Ok(())) => None,
            Ok(Err(Miss::Unknown)) => Some(Failure::UnknownReplyHandler),
            Ok(Err(Miss::WrongSize)) => Some(Failure::WrongReplySize),
            Ok(Err(Miss::Panicked)) => Some(Failure::ReplyHandlerPanicked),
            Err(Discard::TooLarge) => {
                Some(Failure::ReplyTooLarge { limit: self.workshop.max_message_bytes })
            }
            Err(Discard::Overloaded) => {
                Some(Failure::ReplyTooLarge { limit: self.workshop.max_total_bytes })
            }
        }
    }

    /// Gives back the oldest request that this turn has not confirmed.
    #[cold]
    fn return_request(
        &mut self,
        shared: &Mutex<Engine>,
        turn: &mut Turn,
        failure: Failure,
    ) -> Result<(), Violation> {
        let mut engine = lock(shared);
        let now = engine.tick();
        let circuit = &mut engine.switchboard.connection_mut(turn.peer).ok_or(Violation)?.circuit;
        let confirmed = circuit.confirm(now, turn.confirmed);
        self.context.peers.confirm(turn.peer, take(&mut turn.confirmed));
        let Orphan { handler, bytes, .. } =
            circuit.unconfirmed().next().filter(|_| confirmed).ok_or(Violation)?;
        drop(engine);
        let returned =
            Returned { peer: turn.peer, handler, bytes, failure, outcome: failure.outcome() };
        self.handlers.give_back(&mut self.context, returned);
        Ok(())
    }

    #[inline]
    fn finish_turn(
        &mut self,
        engine: &mut Engine,
        now: Nanos,
        mut turn: Turn,
        verdict: Result<(), Violation>,
    ) {
        let peer = turn.peer;
        if verdict.is_err() {
            turn.used[REPLIES] = turn.inboxes[REPLIES].len();
        }
        let has_output = self.context.peers.has_staged() || !self.context.answers.cells.is_empty();
        let is_last = turn.ended.is_some();
        self.context.peers.confirm(peer, turn.confirmed);
        turn.confirms_all = self.context.unconfirmed(peer) == 0;
        self.context.peers.hand_over(&mut engine.switchboard);
        let unconfirmed_cells = engine.switchboard.finish_turn(
            now,
            turn,
            &mut self.context.answers.cells,
            verdict.is_ok(),
        );
        if let Some(state) = self.context.peers.get_mut(peer) {
            state.unconfirmed_cells = unconfirmed_cells;
        }
        if has_output || is_last || engine.switchboard.turns() > 0 {
            engine.transmit(now);
        }
    }

    /// Returns a departed peer's unconfirmed requests, and then says that it has gone.
    #[cold]
    fn part_with(&mut self, peer: Peer, cause: Cause, connection: Option<Connection>) {
        for mut assembly in
            self.context.peers.remove(peer, cause).into_iter().flat_map(|state| state.assemblies)
        {
            self.workshop.discard(&mut assembly, Discard::Overloaded);
        }
        let Some(connection) = connection else { return };
        for Orphan { handler, bytes, end } in connection.circuit.unconfirmed() {
            let outcome =
                if connection.cannot_have_run(end) { Outcome::NotRun } else { Outcome::MayHaveRun };
            let returned =
                Returned { peer, handler, bytes, failure: Failure::Disconnected(cause), outcome };
            self.handlers.give_back(&mut self.context, returned);
        }
        self.handlers.announce(&mut self.context, Event::Disconnected(peer, cause));
    }
}

/// How many requests a receipt answers, and how they failed if they did.
#[inline]
fn meaning_of(receipt: Receipt) -> (usize, Option<Failure>) {
    let failure = match receipt {
        Receipt::Handled(count) => return (count as usize, None),
        Receipt::UnknownHandler => Failure::UnknownHandler,
        Receipt::WrongSize => Failure::WrongSize,
        Receipt::Panicked => Failure::Panicked,
        Receipt::TooLarge(limit) => Failure::TooLarge { limit: limit as usize },
        Receipt::Overloaded => Failure::Overloaded,
        Receipt::ReplyTooLarge(limit) => Failure::ReplyTooLarge { limit: limit as usize },
    };
    (1, Some(failure))
}
