//! Giving one peer's cells to the handlers, with the engine unlocked.

use super::Dispatcher;
use super::pace::Pace;
use super::reassembly::Discard;
use super::table::{Miss, Run};
use crate::endpoint::handlers::Event;
use crate::endpoint::returned::{Failure, Outcome, Returned};
use crate::logging::log_now;
use crate::peer::Peer;
use crate::proto::{Opened, TurnInput, UnconfirmedRequest};
use crate::runtime::SharedEngine;
use crate::time::Nanos;
use crate::wire::cell::{Cell, Kind};
use crate::wire::{Lane, Receipt};

/// What has come of one peer's cells so far.
pub(super) struct Delivery {
    peer: Peer,
    /// Requests and replies that were handled.
    pub messages: usize,
    /// Our requests whose answers were handled, and which the protocol has yet to forget.
    pub confirmed: usize,
}

impl Delivery {
    #[inline(always)]
    pub fn new(peer: Peer) -> Self {
        Self { peer, messages: 0, confirmed: 0 }
    }
}

/// The peer has sent an answer that no correct endpoint sends, such as one to no request.
pub(super) struct Violation;

impl Dispatcher {
    /// Handles a turn's cells until `stop_at`. Answers go first, as they free the peer's window.
    pub(super) fn run_cells(
        &mut self,
        shared: &SharedEngine,
        cells: &mut TurnInput,
        delivery: &mut Delivery,
        stop_at: Nanos,
    ) -> Result<(), Violation> {
        let peer = cells.peer;
        self.context.answers.room = cells.reply_room;
        if let Some(opened @ Opened { address, max_message_bytes, connection, .. }) = cells.opened {
            let limit = max_message_bytes.min(self.reassembler.max_message_bytes());
            let state = self.context.peers.ensure(peer, address, limit);
            state.is_open = true;
            state.address = address;
            state.max_message_bytes = limit;
            state.connection = connection;
            state.is_encrypted = opened.is_encrypted;
            state.uses_shared_memory = opened.uses_shared_memory;
            if connection == peer {
                log_now!(Info, "connected to {address}");
            }
            self.handlers.announce(&mut self.context, Event::Connected(peer));
        }
        if let Some((address, state)) = cells.new_address.zip(self.context.peers.get_mut(peer)) {
            state.address = address;
        }
        self.context.answers.max_reply_bytes = self.context.max_message_bytes(peer);
        // Each lane has a pace of its own, so each gets at least one message handled.
        self.run_lane(Lane::Replies, shared, cells, delivery, stop_at)?;
        if self.replies.is_tight() && self.must_wait_for_replies(cells) {
            cells.is_held.requests = true;
        } else {
            self.run_lane(Lane::Requests, shared, cells, delivery, stop_at)?;
        }
        self.context.answers.close_silent_run();
        Ok(())
    }

    /// Whether the turn's requests must wait until their connection has taken some of its replies.
    #[cold]
    fn must_wait_for_replies(&mut self, cells: &TurnInput) -> bool {
        let connection = self.context.connection_of(cells.peer).expect("it is having a turn");
        !cells.has_ended
            && !cells.inboxes.requests.is_empty()
            && !self.replies.admit(connection, cells.peer)
    }

    /// Whether the unfinished message in `lane` must wait for memory. One whose end has come never does.
    #[cold]
    fn must_wait_for_memory(&mut self, lane: Lane, cells: &TurnInput) -> bool {
        let connection = self.context.connection_of(cells.peer).expect("it is having a turn");
        !cells.has_ended
            && cells.inboxes[lane][cells.used[lane]..].iter().all(Cell::is_continued)
            && !self.reassembler.may_grow((cells.peer, lane), connection)
    }

    #[inline(always)]
    fn run_lane(
        &mut self,
        lane: Lane,
        shared: &SharedEngine,
        cells: &mut TurnInput,
        delivery: &mut Delivery,
        stop_at: Nanos,
    ) -> Result<(), Violation> {
        if cells.inboxes[lane].is_empty() {
            return Ok(());
        }
        let peer = cells.peer;
        let mut pace = Pace::new(&self.context.clock, stop_at);
        while let rest @ [first, ..] = &cells.inboxes[lane][cells.used[lane]..]
            && (lane == Lane::Replies || self.context.answers.has_room())
            && let Some(mut most) = pace.allowance()
        {
            let is_mid_message = self.reassembler.is_mid_message(peer, lane);
            let before = delivery.messages;
            let mut rest = rest;
            if lane == Lane::Replies {
                most = most.min(self.awaited(delivery)?);
            } else {
                // The cells that are handled at once must share their time of arrival.
                let (arrived_at, together) = cells.next_arrival();
                self.context.arrived_at = arrived_at;
                rest = &rest[..together.min(rest.len())];
            }
            if first.kind() == Kind::Receipt {
                if is_mid_message {
                    return Err(Violation);
                }
                cells.used[lane] += 1;
                pace.count(1);
                self.on_receipt(shared, delivery, first)?;
                continue;
            }
            if is_mid_message
                && self.reassembler.is_tight()
                && self.must_wait_for_memory(lane, cells)
            {
                cells.is_held[lane] = true;
                break;
            }
            if is_mid_message || first.is_continued() {
                cells.used[lane] += self.run_long(lane, shared, delivery, rest)?;
            } else {
                let run = Run {
                    following: &rest[1..most.min(rest.len())],
                    watch: pace.watch(),
                    ..Run::of_one(peer, first.handler(), first.payload())
                };
                self.run(lane, shared, delivery, run)?;
                cells.used[lane] += delivery.messages - before;
            }
            pace.count(delivery.messages - before);
        }
        self.reassembler.end_turn(peer, lane);
        Ok(())
    }

    /// Takes in the cells of a long message that are at the start of `cells`, and handles it if it
    /// is then whole. Returns how many cells it took.
    pub(super) fn run_long(
        &mut self,
        lane: Lane,
        shared: &SharedEngine,
        delivery: &mut Delivery,
        cells: &[Cell],
    ) -> Result<usize, Violation> {
        let (taken, message) = self.reassembler.feed(delivery.peer, lane, cells);
        match message {
            None => {}
            Some(Ok(mut message)) => {
                let run = Run::of_one(delivery.peer, message.handler, &[]);
                let verdict =
                    self.run(lane, shared, delivery, Run { long: Some(&mut message), ..run });
                self.reassembler.recycle(message.bytes);
                verdict?;
            }
            Some(Err(why)) => {
                delivery.messages += 1;
                self.on_discarded(lane, shared, delivery, why)?;
            }
        }
        Ok(taken)
    }

    #[inline(always)]
    fn run(
        &mut self,
        lane: Lane,
        shared: &SharedEngine,
        delivery: &mut Delivery,
        run: Run<'_>,
    ) -> Result<(), Violation> {
        match lane {
            Lane::Requests => delivery.messages += self.run_requests(run),
            Lane::Replies => self.run_replies(shared, delivery, run)?,
        }
        Ok(())
    }

    /// Handles and answers a run of requests, up to one that fails. Returns how many that was.
    #[inline(always)]
    pub(super) fn run_requests(&mut self, mut run: Run<'_>) -> usize {
        self.context.answers.begin();
        let Err(miss) = self.handlers.requests.run(&mut self.context, &mut run) else {
            return run.done;
        };
        self.context.answers.refuse(match miss {
            Miss::Unknown => Receipt::UnknownHandler,
            Miss::WrongSize => Receipt::WrongSize,
            Miss::Panicked => Receipt::Panicked,
        });
        run.done + 1
    }

    /// Handles a run of replies, up to one that fails. The request of that one is returned.
    #[inline(always)]
    pub(super) fn run_replies(
        &mut self,
        shared: &SharedEngine,
        delivery: &mut Delivery,
        mut run: Run<'_>,
    ) -> Result<(), Violation> {
        let outcome = self.handlers.replies.run(&mut self.context, &mut run);
        delivery.messages += run.done + usize::from(outcome.is_err());
        delivery.confirmed += run.done;
        let failure = match outcome {
            Ok(()) => return Ok(()),
            Err(Miss::Unknown) => Failure::UnknownReplyHandler,
            Err(Miss::WrongSize) => Failure::WrongReplySize,
            Err(Miss::Panicked) => Failure::ReplyHandlerPanicked,
        };
        self.return_request(shared, delivery, failure)
    }

    /// Fails the request that a long message, which could not be kept, was or was the reply to.
    #[cold]
    fn on_discarded(
        &mut self,
        lane: Lane,
        shared: &SharedEngine,
        delivery: &mut Delivery,
        why: Discard,
    ) -> Result<(), Violation> {
        let limit = self.reassembler.limit(why);
        if lane == Lane::Replies {
            let failure = match why {
                Discard::Stalled => Failure::ReplyStalled,
                Discard::TooLarge | Discard::Overloaded => Failure::ReplyTooLarge { limit },
            };
            return self.return_request(shared, delivery, failure);
        }
        self.context.answers.begin();
        self.context.answers.refuse(match why {
            Discard::TooLarge => Receipt::TooLarge(limit as u32),
            Discard::Overloaded | Discard::Stalled => Receipt::Overloaded,
        });
        Ok(())
    }

    /// How many of our requests have no answer yet. An answer needs at least one.
    #[inline(always)]
    pub(super) fn awaited(&self, delivery: &Delivery) -> Result<usize, Violation> {
        let awaited = self.context.unconfirmed(delivery.peer) - delivery.confirmed;
        if awaited > 0 { Ok(awaited) } else { Err(Violation) }
    }

    pub(super) fn on_receipt(
        &mut self,
        shared: &SharedEngine,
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
        shared: &SharedEngine,
        delivery: &mut Delivery,
        failure: Failure,
    ) -> Result<(), Violation> {
        let peer = delivery.peer;
        let mut engine = shared.lock();
        let now = engine.read_clock();
        let request = engine.protocol.known_channel(peer).failed_request(now, delivery.confirmed);
        drop(engine);
        let request = request.ok_or(Violation)?;
        self.context.peers.confirm(peer, std::mem::replace(&mut delivery.confirmed, 1), true);
        if let Some(unclaimed) = self.offer_back(peer, request, failure, failure.outcome()) {
            self.context.keep_returned(unclaimed);
        }
        Ok(())
    }

    /// Shows a returned request to the handlers for those, and gives it back if none takes it.
    pub(super) fn offer_back(
        &mut self,
        peer: Peer,
        UnconfirmedRequest { handler, bytes, .. }: UnconfirmedRequest,
        failure: Failure,
        outcome: Outcome,
    ) -> Option<Returned> {
        let name = self.context.names.of(handler);
        self.handlers.offer_back(
            &mut self.context,
            Returned {
                peer,
                handler,
                name,
                bytes,
                failure,
                outcome,
                reason: None,
                is_from_layer: false,
            },
        )
    }
}
