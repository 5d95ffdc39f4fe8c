//! One poll, from datagrams to handlers and back to datagrams.
//!
//! The engine is unlocked while handlers run, so the keeper can run the protocol during a slow one.
//! This folder is the only place where the program's handlers are called.

mod admitting;
mod deliver;
mod ending;
mod fast_path;
mod load;
mod pace;
mod placing;
mod rationing;
mod reassembly;
mod replies;
mod table;

use std::collections::HashMap;

use bytemuck::Zeroable;

pub(super) use admitting::Admitter;
pub(super) use placing::Placer;
pub(super) use reassembly::Reassembler;
pub(super) use replies::ReplyBudget;
pub(super) use table::{Handler, Handlers};

use super::context::Context;
use super::error::Result;
use crate::io::Spin;
use crate::logging;
use crate::peer::Peer;
use crate::proto::{Turn, TurnInput};
use crate::runtime::{Engine, Intake, Locked, SharedEngine};
use crate::time::{MILLISECOND, NEVER, Nanos};
use crate::wire::cell::Cell;
use deliver::Delivery;
use ending::Returning;
use placing::{Assembler, Place};

/// A poll starts no further handler after about this long, and serves at most this many peers.
const POLL_TIME: Nanos = MILLISECOND;
const POLL_TURNS: usize = 64;

pub(super) struct Dispatcher {
    pub context: Context,
    pub reassembler: Reassembler,
    replies: ReplyBudget,
    /// When it next looks for peers that have stalled, if memory is short.
    next_tick: Nanos,
    handlers: Handlers,
    admitter: Option<Admitter>,
    /// The ended connections whose requests have not all been returned yet.
    returning: HashMap<Peer, Returning>,
    /// This poll has made a receipt that waits for the program's next request.
    holds_receipt: bool,
    /// How many messages have come by the fast path, for tests to show that it has run.
    pub lone_messages: u64,
    /// How many requests, replies and wake-ups all polls have handled.
    pub handlers_run: u64,
}

/// What a poll did.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub started_at: Nanos,
    /// How many requests and replies it handled.
    pub messages: usize,
    /// Whether it found anything to do.
    pub was_busy: bool,
}

impl Dispatcher {
    pub fn new(
        context: Context,
        mut handlers: Handlers,
        reassembler: Reassembler,
        replies: ReplyBudget,
        admitter: Option<Admitter>,
    ) -> Self {
        handlers.sort();
        Self {
            context,
            reassembler,
            replies,
            next_tick: 0,
            handlers,
            admitter,
            returning: HashMap::new(),
            holds_receipt: false,
            lone_messages: 0,
            handlers_run: 0,
        }
    }

    /// Polls once.
    pub fn step(&mut self, shared: &SharedEngine, spin: Spin) -> Result<Step> {
        logging::flush();
        let mut engine = shared.lock();
        if self.context.peers.has_staged() {
            self.flush(&mut engine);
        }
        self.apply_disconnects(&mut engine);
        if let Some(admitter) = &self.admitter {
            engine = admitter.run(shared, engine);
        }
        let was_tight = self.is_tight();
        let mut assembler = Assembler { reassembler: &mut self.reassembler, place: None };
        if assembler
            .reassembler
            .latest_handler()
            .is_some_and(|(lane, id)| self.handlers.placers[lane].contains_key(&id))
        {
            drop(engine);
            let states = &mut self.context.states;
            assembler.place =
                Place::of_latest(assembler.reassembler, &self.handlers.placers, states);
            engine = shared.lock();
        }
        let now = engine.read_clock();
        let is_woken = engine.take_wake_up() || self.context.alarm <= now;
        // Timers fire only after a read that has found nothing.
        let has_work =
            is_woken || engine.protocol.turns() > 0 || engine.protocol.next_timer() <= now;
        let spin = if has_work { Spin::No } else { spin };
        let mut step = Step { started_at: now, messages: 0, was_busy: true };

        let mut lone_cell = Cell::zeroed();
        let intake = if was_tight {
            engine.take_in_for_turns(spin)?
        } else {
            engine.take_in(spin, &mut lone_cell, &mut assembler)?
        };
        match intake {
            Intake::Lone(peer) => {
                drop(engine);
                self.context.arrived_at = now;
                engine = self.run_lone(shared, peer, &lone_cell, &mut step.messages);
            }
            _ if engine.protocol.turns() > 0 => {
                engine = self.run_turns(shared, engine, &mut step.messages)
            }
            intake => step.was_busy = matches!(intake, Intake::Some),
        }

        // A handler may have used the waker.
        if is_woken || engine.take_wake_up() || self.context.peers.has_new_room {
            step.was_busy = true;
            drop(engine);
            self.context.alarm = NEVER;
            self.context.peers.has_new_room = false;
            self.handlers.wake(&mut self.context);
            self.handlers_run += 1;
            self.offer_back_for_layers();
            engine = shared.lock();
            engine.read_clock();
            self.apply_disconnects(&mut engine);
            if let Some(admitter) = &self.admitter {
                engine = admitter.run(shared, engine);
            }
        }
        if was_tight || self.is_tight() {
            self.tend_load(&mut engine);
        }
        // An acknowledgement that fell due during the handlers is left for the program's next
        // request to carry. If there is none, the next poll finds nothing to do, and sends it.
        let holds_receipt = std::mem::take(&mut self.holds_receipt) && !is_woken;
        if self.context.peers.has_staged() {
            self.flush(&mut engine);
        } else if !step.was_busy && spin != Spin::Next
            || !holds_receipt && engine.protocol.must_transmit(step.started_at)
        {
            engine.transmit();
        }
        drop(engine);
        self.context.answers.pool.drop_retired();
        self.handlers_run += step.messages as u64;
        Ok(step)
    }

    fn offer_back_for_layers(&mut self) {
        for returned in std::mem::take(&mut self.context.returned_by_layers) {
            if let Some(unclaimed) = self.handlers.offer_back(&mut self.context, returned) {
                self.context.keep_returned(unclaimed);
            }
        }
    }

    /// Whether every layer has sent `peer` all that it must before a close.
    pub fn may_close(&mut self, peer: Peer) -> bool {
        self.handlers.may_close(&mut self.context, peer)
    }

    /// Has the layers queue what they hold back for `peers`, which are about to take no more requests.
    pub fn on_closing(&mut self, peers: &[Peer]) {
        for &peer in peers {
            if self.context.peers.get(peer).is_some() {
                self.handlers.on_closing(&mut self.context, peer);
            }
        }
    }

    /// Ends the connections and channels that [`Context::disconnect`] has been asked to.
    #[inline(always)]
    pub fn apply_disconnects(&mut self, engine: &mut Engine) {
        if !self.context.disconnects.is_empty() {
            self.disconnect_each(engine);
        }
    }

    #[cold]
    fn disconnect_each(&mut self, engine: &mut Engine) {
        self.context.peers.adopt_dialed();
        self.flush(engine);
        for (peer, cause) in std::mem::take(&mut self.context.disconnects) {
            let all = engine.protocol.with_channels(peer);
            for &each in &all {
                if let Some(mut channel) = engine.protocol.channel_mut(each) {
                    channel.abandon(cause);
                }
            }
            engine.read_clock();
            engine.transmit();
            for each in all.into_iter().rev() {
                let state = self.context.peers.get_mut(each);
                if let Some(state) = state.filter(|state| !state.is_disconnected) {
                    state.is_disconnected = true;
                    engine.protocol.serve_first(each);
                }
            }
        }
    }

    /// Sends the staged requests, and all else that can be sent.
    #[inline(never)]
    pub fn flush(&mut self, engine: &mut Engine) {
        if self.send_lone_request(engine) && !engine.protocol.must_transmit(engine.now) {
            return;
        }
        engine.read_clock();
        self.context.peers.hand_over(&mut engine.protocol);
        engine.transmit();
    }

    /// Gives each peer that is waiting for one a turn, as far as the poll's time allows.
    #[inline(never)]
    fn run_turns<'a>(
        &mut self,
        shared: &'a SharedEngine,
        mut engine: Locked<'a>,
        messages: &mut usize,
    ) -> Locked<'a> {
        let stop_at = engine.now + POLL_TIME;
        // A peer that has just had its last cells handled gets one more turn, for its end.
        let mut turns = engine.protocol.turns().min(POLL_TURNS);
        while let Some(turn) = (turns > 0).then(|| engine.protocol.take_turn()).flatten() {
            turns -= 1;
            match turn {
                Turn::Input(mut cells) => {
                    if cells.opened.is_some() {
                        self.context.identities.extend(
                            engine.protocol.identity(cells.peer).map(|it| (cells.peer, it)),
                        );
                    }
                    drop(engine);
                    let peer = cells.peer;
                    let mut delivery = Delivery::new(cells.peer);
                    let stop_at = self.deadline_for(peer, stop_at);
                    let is_sound =
                        self.run_cells(shared, &mut cells, &mut delivery, stop_at).is_ok();
                    *messages += delivery.messages;
                    engine = shared.lock();
                    self.finish_turn(&mut engine, cells, delivery.confirmed, is_sound);
                    self.apply_disconnects(&mut engine);
                    // A turn has at most an inbox of answers, and after `disconnect` all are due.
                    let is_hurried = stop_at == NEVER && engine.protocol.serve_first(peer);
                    if is_hurried || engine.protocol.is_end_next(peer) {
                        turns += 1;
                        continue;
                    }
                }
                Turn::End(peer, cause) => {
                    let is_hurried = self.deadline_for(peer, stop_at) == NEVER;
                    engine = self.run_end(shared, engine, peer, cause, stop_at);
                    self.apply_disconnects(&mut engine);
                    // The ends of its connection and that one's other channels may be next.
                    if is_hurried {
                        turns += 1;
                        continue;
                    }
                }
            }
            if engine.now >= stop_at {
                break;
            }
        }
        engine
    }

    /// When a turn of `peer` must stop. There is no deadline after `disconnect`, which promises
    /// that the next poll returns all of the peer's requests.
    fn deadline_for(&self, peer: Peer, stop_at: Nanos) -> Nanos {
        if self.context.peers.get(peer).is_some_and(|state| state.is_disconnected) {
            NEVER
        } else {
            stop_at
        }
    }

    fn finish_turn(
        &mut self,
        engine: &mut Engine,
        cells: TurnInput,
        confirmed: usize,
        is_sound: bool,
    ) {
        self.charge_replies(cells.peer);
        let Context { peers, answers, .. } = &mut self.context;
        let now = engine.read_clock();
        let peer = cells.peer;
        self.holds_receipt = answers.can_wait() && !peers.has_staged();
        let has_output = peers.has_staged() || answers.len() > 0 && !self.holds_receipt;
        let answered = peers.confirm(peer, confirmed, is_sound);
        peers.hand_over(&mut engine.protocol);
        let backlog =
            answers.hand_over(|answers| engine.protocol.finish_turn(now, cells, answers, answered));
        peers.set_backlog(peer, backlog);
        // Nothing should wait for the next peer's handlers, which may be slow.
        if has_output || engine.protocol.turns() > 0 {
            engine.transmit();
        }
    }
}
