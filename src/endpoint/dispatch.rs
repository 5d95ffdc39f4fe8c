//! One poll, from datagrams to handlers and back to datagrams.
//!
//! The engine is unlocked while handlers run, so the keeper can speak for a slow one.

use std::sync::{Mutex, MutexGuard};

use super::deliver::{Delivery, Dispatcher, Pace};
use super::engine::Engine;
use super::error::Result;
use crate::cell::Kind;
use crate::circuit::REPLIES;
use crate::switchboard::{Lone, Turn};
use crate::time::{MILLISECOND, NEVER, Nanos};
use crate::transport::lock;

/// A poll starts no further handler after about this long, and serves at most this many peers.
const POLL_TIME: Nanos = MILLISECOND;
const POLL_TURNS: usize = 64;

/// What a poll did.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub started_at: Nanos,
    pub messages: usize,
    pub was_busy: bool,
}

type Locked<'a> = MutexGuard<'a, Engine>;

impl Dispatcher {
    #[inline]
    pub fn step(&mut self, shared: &Mutex<Engine>, patient: bool) -> Result<Step> {
        let mut engine = lock(shared);
        if self.context.peers.has_staged() {
            self.flush(&mut engine);
        }
        let now = engine.tick();
        engine.was_polled = true;
        let is_woken = engine.signal.take() || self.context.alarm <= now;
        let patient = patient && !is_woken && engine.switchboard.turns() == 0;
        let mut step = Step { started_at: now, messages: 0, was_busy: true };

        let arrival = engine.read(now, patient)?;
        if let Some(lone) = engine.as_lone(now, arrival) {
            drop(engine);
            engine = self.run_lone(shared, &lone, &mut step.messages);
        } else {
            step.was_busy = engine.take_in_from(now, arrival)? || engine.switchboard.turns() > 0;
            if engine.switchboard.turns() > 0 {
                engine = self.run_turns(shared, engine, &mut step.messages);
            }
        }

        // A handler may have used the waker.
        if is_woken || engine.signal.take() {
            step.was_busy = true;
            drop(engine);
            self.context.alarm = NEVER;
            self.handlers.wake(&mut self.context);
            engine = lock(shared);
            engine.tick();
        }
        // An acknowledgement that fell due during the handlers waits for what the program sends next.
        if self.context.peers.has_staged() {
            self.flush(&mut engine);
        } else if !step.was_busy || engine.switchboard.is_pressing(step.started_at) {
            engine.transmit();
        }
        Ok(step)
    }

    /// Sends the staged requests, and all else that can be sent.
    #[inline(never)]
    pub fn flush(&mut self, engine: &mut Engine) {
        if !self.context.peers.offer_lone(|peer, cell| engine.send_lone_request(peer, cell)) {
            engine.tick();
            self.context.peers.hand_over(&mut engine.switchboard);
        }
        engine.transmit();
    }

    /// Its answer does not wait for the clock. At worst a probe comes early.
    #[inline(always)]
    fn run_lone<'a>(
        &mut self,
        shared: &'a Mutex<Engine>,
        &Lone { peer, ref cell }: &Lone,
        messages: &mut usize,
    ) -> Locked<'a> {
        *messages += usize::from(cell.kind() != Kind::Receipt);
        if cell.kind() == Kind::Request {
            self.run_lone_request(peer, cell);
            let is_all = !self.context.peers.has_staged();
            let mut engine = lock(shared);
            let Engine { switchboard, transport, now, .. } = &mut *engine;
            let answer = &mut self.context.answers.cells;
            switchboard.finish_lone_request(*now, peer, answer, is_all, &mut **transport);
            if is_all {
                engine.transmit();
            }
            return engine;
        }
        let mut delivery = Delivery::new(peer);
        let verdict = self.run_lone_answer(shared, &mut delivery, cell);
        let answered = self.context.peers.confirm(peer, delivery.confirmed, verdict.is_ok());
        let mut engine = lock(shared);
        let now = engine.now;
        let backlog = engine.switchboard.finish_lone_answer(now, peer, answered);
        self.context.peers.set_backlog(peer, backlog);
        engine
    }

    /// Gives each peer that has cells for the handlers its turn.
    #[inline(never)]
    fn run_turns<'a>(
        &mut self,
        shared: &'a Mutex<Engine>,
        mut engine: Locked<'a>,
        messages: &mut usize,
    ) -> Locked<'a> {
        let stop_at = engine.now + POLL_TIME;
        for _ in 0..engine.switchboard.turns().min(POLL_TURNS) {
            let Some(mut turn) = engine.switchboard.take_turn() else {
                break;
            };
            drop(engine);
            let (peer, ended) = (turn.peer, turn.ended);
            let mut delivery = Delivery::new(peer);
            // A last turn must finish, since there is no next one.
            let pace = Pace::until(if ended.is_some() { NEVER } else { stop_at });
            let is_sound = self.run_turn(shared, &mut turn, &mut delivery, pace).is_ok();
            *messages += delivery.messages;
            engine = lock(shared);
            self.finish_turn(&mut engine, turn, delivery.confirmed, is_sound);
            if let Some(cause) = ended {
                let connection = engine.switchboard.remove(peer.index());
                drop(engine);
                self.part_with(peer, cause, connection);
                engine = lock(shared);
                engine.tick();
            }
            if engine.now >= stop_at {
                break;
            }
        }
        engine
    }

    fn finish_turn(
        &mut self,
        engine: &mut Engine,
        mut turn: Turn,
        confirmed: usize,
        is_sound: bool,
    ) {
        let (now, peer, peers) = (engine.tick(), turn.peer, &mut self.context.peers);
        if !is_sound {
            turn.used[REPLIES] = turn.inboxes[REPLIES].len();
        }
        let answers = &mut self.context.answers.cells;
        let is_urgent = peers.has_staged() || !answers.is_empty() || turn.ended.is_some();
        let answered = peers.confirm(peer, confirmed, is_sound);
        peers.hand_over(&mut engine.switchboard);
        let backlog = engine.switchboard.finish_turn(now, turn, answers, answered);
        peers.set_backlog(peer, backlog);
        if is_urgent || engine.switchboard.turns() > 0 {
            engine.transmit();
        }
    }
}
