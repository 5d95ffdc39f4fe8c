//! Giving one peer's cells to the handlers, with the engine unlocked.

use std::mem::take;
use std::sync::Mutex;

use super::assembly::{Assembly, Discard, Workshop};
use super::context::Context;
use super::engine::Engine;
use super::handlers::Event;
use super::returned::{Failure, Outcome, Returned};
use super::table::{Handlers, Miss, Run, Table};
use crate::cell::{Cell, Kind};
use crate::circuit::message::Receipt;
use crate::circuit::{Orphan, REPLIES, REQUESTS};
use crate::peer::{Cause, Peer};
use crate::switchboard::{Connection, Turn};
use crate::time::Nanos;
use crate::transport::{Clock, lock};

pub(super) struct Dispatcher {
    pub context: Context,
    pub handlers: Handlers,
    pub workshop: Workshop,
}

/// What has come of one peer's cells so far.
pub(super) struct Delivery {
    peer: Peer,
    /// Requests and replies that were handled.
    pub messages: usize,
    /// Our requests whose answers were handled, and which the circuit has yet to forget.
    pub confirmed: usize,
}

impl Delivery {
    #[inline(always)]
    pub fn new(peer: Peer) -> Self {
        Self { peer, messages: 0, confirmed: 0 }
    }
}

/// The peer has answered a request that it was never sent.
pub(super) struct Violation;

/// Reads the clock after 1, 2, 4... messages and then every 128th, which costs a fast handler
/// nothing and still catches a slow one.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    stop_at: Nanos,
    done: usize,
    look_after: usize,
}

impl Pace {
    pub fn until(stop_at: Nanos) -> Self {
        Self { stop_at, done: 0, look_after: 1 }
    }

    /// How many messages may be handled before asking again, or `None` if time is up.
    #[inline]
    fn allowance(&mut self, clock: &Clock) -> Option<usize> {
        if self.done >= self.look_after {
            (clock.now() < self.stop_at).then_some(())?;
            self.look_after = self.done + self.done.min(128);
        }
        Some(self.look_after - self.done)
    }
}

/// What became of the next messages of a lane.
struct Handled {
    /// How many handlers returned.
    done: usize,
    /// What was wrong with the message after those.
    mishap: Option<Mishap>,
}

#[derive(Clone, Copy)]
enum Mishap {
    Miss(Miss),
    Discard(Discard),
}

impl Handled {
    #[inline(always)]
    fn by(table: &mut Table, context: &mut Context, mut run: Run<'_>) -> Self {
        let mishap = table.run(context, &mut run).err().map(Mishap::Miss);
        Self { done: run.done, mishap }
    }

    #[inline]
    fn messages(&self) -> usize {
        self.done + usize::from(self.mishap.is_some())
    }
}

impl Dispatcher {
    #[inline(always)]
    pub fn run_lone_request(&mut self, peer: Peer, cell: &Cell) {
        self.context.answers.max_reply_bytes = self.context.max_message_bytes(peer);
        self.context.answers.begin();
        let mut run = Run::of_one(peer, cell.handler(), cell.payload());
        if let Err(miss) = self.handlers.requests.run(&mut self.context, &mut run) {
            self.refuse(Mishap::Miss(miss));
        }
        self.context.answers.close_silent_run();
    }

    #[inline(always)]
    pub fn run_lone_answer(
        &mut self,
        shared: &Mutex<Engine>,
        delivery: &mut Delivery,
        cell: &Cell,
    ) -> Result<(), Violation> {
        if cell.kind() == Kind::Receipt {
            return self.on_receipt(shared, delivery, cell);
        }
        self.awaited(delivery)?;
        let run = Run::of_one(delivery.peer, cell.handler(), cell.payload());
        let handled = Handled::by(&mut self.handlers.replies, &mut self.context, run);
        self.on_replies(shared, delivery, handled)
    }

    pub fn run_turn(
        &mut self,
        shared: &Mutex<Engine>,
        turn: &mut Turn,
        delivery: &mut Delivery,
        pace: Pace,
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
        let verdict = self.run_answers(shared, turn, &mut reply, delivery, pace);
        if verdict.is_ok() {
            delivery.messages += self.run_requests(turn, &mut request, pace);
        }
        if let Some(state) = self.context.peers.get_mut(turn.peer) {
            state.assemblies = [request, reply];
        }
        verdict
    }

    /// Returns how many it ran.
    fn run_requests(&mut self, turn: &mut Turn, assembly: &mut Assembly, mut pace: Pace) -> usize {
        while turn.used[REQUESTS] < turn.inboxes[REQUESTS].len()
            && let Some(most) = pace.allowance(&self.context.clock)
        {
            if turn.ended.is_some() {
                self.context.answers.cells.clear();
            } else if self.context.answers.cells.len() >= turn.reply_room {
                break;
            }
            self.context.answers.begin();
            let handled = self.run_next(REQUESTS, turn, assembly, most);
            pace.done += handled.messages();
            handled.mishap.inspect(|&mishap| self.refuse(mishap));
        }
        self.context.answers.close_silent_run();
        pace.done
    }

    fn run_answers(
        &mut self,
        shared: &Mutex<Engine>,
        turn: &mut Turn,
        assembly: &mut Assembly,
        delivery: &mut Delivery,
        mut pace: Pace,
    ) -> Result<(), Violation> {
        while let Some(cell) = turn.inboxes[REPLIES].get(turn.used[REPLIES])
            && let Some(most) = pace.allowance(&self.context.clock)
        {
            if cell.kind() == Kind::Receipt {
                assembly.is_idle().then_some(()).ok_or(Violation)?;
                turn.used[REPLIES] += 1;
                pace.done += 1;
                self.on_receipt(shared, delivery, cell)?;
            } else {
                let handled =
                    self.run_next(REPLIES, turn, assembly, most.min(self.awaited(delivery)?));
                pace.done += handled.messages();
                self.on_replies(shared, delivery, handled)?;
            }
        }
        Ok(())
    }

    /// Runs the handler of a lane's next messages: up to `most` short ones, or a long one once all
    /// of it has come.
    #[inline(always)]
    fn run_next(
        &mut self,
        lane: usize,
        turn: &mut Turn,
        assembly: &mut Assembly,
        most: usize,
    ) -> Handled {
        let table =
            if lane == REQUESTS { &mut self.handlers.requests } else { &mut self.handlers.replies };
        let cells = &turn.inboxes[lane][turn.used[lane]..];
        if !cells[0].is_continued() && assembly.is_idle() {
            let run = Run {
                following: &cells[1..most.min(cells.len())],
                reply_room: turn.reply_room,
                ..Run::of_one(turn.peer, cells[0].handler(), cells[0].payload())
            };
            let handled = Handled::by(table, &mut self.context, run);
            turn.used[lane] += handled.messages();
            return handled;
        }
        let (taken, message) = self.workshop.feed(assembly, cells);
        turn.used[lane] += taken;
        match message {
            None => Handled { done: 0, mishap: None },
            Some(Err(why)) => Handled { done: 0, mishap: Some(Mishap::Discard(why)) },
            Some(Ok(bytes)) => {
                let run = Run::of_one(turn.peer, cells[taken - 1].handler(), &bytes);
                let handled = Handled::by(table, &mut self.context, run);
                self.workshop.recycle(bytes);
                handled
            }
        }
    }

    #[cold]
    fn refuse(&mut self, mishap: Mishap) {
        self.context.answers.refuse(match mishap {
            Mishap::Miss(Miss::Unknown) => Receipt::UnknownHandler,
            Mishap::Miss(Miss::WrongSize) => Receipt::WrongSize,
            Mishap::Miss(Miss::Panicked) => Receipt::Panicked,
            Mishap::Discard(Discard::TooLarge) => {
                Receipt::TooLarge(self.workshop.max_message_bytes as u32)
            }
            Mishap::Discard(Discard::Overloaded) => Receipt::Overloaded,
        });
    }

    /// How many of our requests have no answer yet. An answer needs at least one.
    #[inline(always)]
    fn awaited(&self, delivery: &Delivery) -> Result<usize, Violation> {
        let awaited = self.context.unconfirmed(delivery.peer) - delivery.confirmed;
        if awaited > 0 { Ok(awaited) } else { Err(Violation) }
    }

    #[inline(always)]
    fn on_replies(
        &mut self,
        shared: &Mutex<Engine>,
        delivery: &mut Delivery,
        handled: Handled,
    ) -> Result<(), Violation> {
        delivery.messages += handled.messages();
        delivery.confirmed += handled.done;
        let Some(mishap) = handled.mishap else { return Ok(()) };
        let failure = match mishap {
            Mishap::Miss(Miss::Unknown) => Failure::UnknownReplyHandler,
            Mishap::Miss(Miss::WrongSize) => Failure::WrongReplySize,
            Mishap::Miss(Miss::Panicked) => Failure::ReplyHandlerPanicked,
            Mishap::Discard(Discard::TooLarge) => {
                Failure::ReplyTooLarge { limit: self.workshop.max_message_bytes }
            }
            Mishap::Discard(Discard::Overloaded) => {
                Failure::ReplyTooLarge { limit: self.workshop.max_total_bytes }
            }
        };
        self.return_request(shared, delivery, failure)
    }

    fn on_receipt(
        &mut self,
        shared: &Mutex<Engine>,
        delivery: &mut Delivery,
        cell: &Cell,
    ) -> Result<(), Violation> {
        let awaited = self.awaited(delivery)?;
        let failure = match Receipt::decode(cell).ok_or(Violation)? {
            Receipt::Handled(count) if count as usize > awaited => return Err(Violation),
            Receipt::Handled(count) => {
                delivery.confirmed += count as usize;
                return Ok(());
            }
            Receipt::UnknownHandler => Failure::UnknownHandler,
            Receipt::WrongSize => Failure::WrongSize,
            Receipt::Panicked => Failure::Panicked,
            Receipt::TooLarge(limit) => Failure::TooLarge { limit: limit as usize },
            Receipt::Overloaded => Failure::Overloaded,
            Receipt::ReplyTooLarge(limit) => Failure::ReplyTooLarge { limit: limit as usize },
        };
        self.return_request(shared, delivery, failure)
    }

    /// Gives back the oldest request that has had no answer, and counts it as confirmed.
    #[cold]
    fn return_request(
        &mut self,
        shared: &Mutex<Engine>,
        delivery: &mut Delivery,
        failure: Failure,
    ) -> Result<(), Violation> {
        let (peer, earlier) = (delivery.peer, take(&mut delivery.confirmed));
        let mut engine = lock(shared);
        let now = engine.tick();
        let connection = engine.switchboard.connection_mut(peer).ok_or(Violation)?;
        connection.circuit.confirm(now, earlier, false).then_some(()).ok_or(Violation)?;
        self.context.peers.confirm(peer, earlier, true);
        let oldest = connection.circuit.unconfirmed().next();
        let orphan = oldest.filter(|orphan| connection.has_sent(orphan.end)).ok_or(Violation)?;
        drop(engine);
        self.give_back(peer, orphan, failure, failure.outcome());
        delivery.confirmed = 1;
        Ok(())
    }

    fn give_back(&mut self, peer: Peer, orphan: Orphan, failure: Failure, outcome: Outcome) {
        let Orphan { handler, bytes, .. } = orphan;
        let name = self.context.names.of(handler);
        let returned = Returned { peer, handler, name, bytes, failure, outcome };
        self.handlers.give_back(&mut self.context, returned);
    }

    /// Returns a departed peer's unconfirmed requests, and then says that it has gone.
    #[cold]
    pub fn part_with(&mut self, peer: Peer, cause: Cause, connection: Option<Connection>) {
        for mut assembly in
            self.context.peers.remove(peer, cause).into_iter().flat_map(|state| state.assemblies)
        {
            self.workshop.discard(&mut assembly, Discard::Overloaded);
        }
        let Some(connection) = connection else { return };
        for orphan in connection.circuit.unconfirmed() {
            let outcome = if connection.cannot_have_run(orphan.end) {
                Outcome::NotRun
            } else {
                Outcome::MayHaveRun
            };
            self.give_back(peer, orphan, Failure::Disconnected(cause), outcome);
        }
        self.handlers.announce(&mut self.context, Event::Disconnected(peer, cause));
    }
}
