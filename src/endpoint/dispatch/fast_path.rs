//! The dispatcher's end of the fast path: a lone message is handled without a turn, and a lone
//! request is sent without a queue. `proto/channel/fast_path.rs` decides what qualifies.

use std::slice::from_ref;

use super::Dispatcher;
use super::deliver::Delivery;
use super::table::Run;
use crate::peer::Peer;
use crate::route::DatagramSink;
use crate::runtime::{Engine, Locked, SharedEngine};
use crate::wire::Lane;
use crate::wire::cell::{Cell, Kind};

impl Dispatcher {
    /// Runs a lone message's handler, and takes the lock again.
    ///
    /// A reply is stamped with the poll's start time, to save a clock read. Its probe timer may
    /// therefore fire a little early.
    #[inline(always)]
    pub(super) fn run_lone<'a>(
        &mut self,
        shared: &'a SharedEngine,
        peer: Peer,
        cell: &Cell,
        messages: &mut usize,
    ) -> Locked<'a> {
        self.lone_messages += 1;
        let run = Run::of_one(peer, cell.handler(), cell.payload());
        let mut delivery = Delivery::new(peer);
        let lane = if cell.kind() == Kind::Request { Lane::Requests } else { Lane::Replies };
        let is_long = self.reassembler.is_mid_message(peer, lane);
        if lane == Lane::Requests {
            self.context.answers.max_reply_bytes = self.context.max_message_bytes(peer);
            if is_long {
                let verdict = self.run_long(Lane::Requests, shared, &mut delivery, from_ref(cell));
                debug_assert!(verdict.is_ok(), "only answers can break the protocol");
            } else {
                self.run_requests(run);
            }
            *messages += 1;
            self.context.answers.close_silent_run();
            self.charge_replies(peer);
            // If the handler has posted requests, the answer can share a datagram with them.
            self.holds_receipt = self.context.answers.can_wait();
            let is_all = !self.context.peers.has_staged();
            let mut engine = shared.lock();
            let Engine { protocol, transport, now, .. } = &mut *engine;
            let (mut channel, burst) = protocol.known_channel_and_burst(peer);
            let answers = &mut self.context.answers;
            if !self.holds_receipt {
                let outlet = is_all.then_some((burst, &mut **transport as &mut dyn DatagramSink));
                answers.hand_over(|answer| channel.finish_lone_request(*now, answer, outlet));
            } else if answers.hand_over(|receipt| channel.let_receipt_wait(*now, receipt)) {
                engine.stay_on_fast_path();
            }
            return engine;
        }
        let verdict = if cell.kind() == Kind::Receipt {
            self.on_receipt(shared, &mut delivery, cell)
        } else if is_long {
            let last = from_ref(cell);
            self.awaited(&delivery)
                .and_then(|_| self.run_long(lane, shared, &mut delivery, last).map(drop))
        } else {
            self.awaited(&delivery).and_then(|_| self.run_replies(shared, &mut delivery, run))
        };
        *messages += delivery.messages;
        let answered = self.context.peers.confirm(peer, delivery.confirmed, verdict.is_ok());
        let mut engine = shared.lock();
        let now = engine.now;
        let backlog = engine.protocol.known_channel(peer).finish_lone_answer(now, answered);
        self.context.peers.set_backlog(peer, backlog);
        engine
    }

    /// Sends the staged requests if they are for one peer and can go alone. The clock is read only
    /// afterwards, and for shared memory not at all.
    #[inline(always)]
    pub(super) fn send_lone_request(&mut self, engine: &mut Engine) -> bool {
        let Some((peer, staged)) = self.context.peers.only_staged() else { return false };
        let Some(cell) = staged.only_cell() else { return self.send_long_request(engine) };
        let (protocol, transport, read_clock) = engine.split();
        let mut channel = protocol.known_channel(peer);
        let is_sent = channel.send_lone(Lane::Requests, cell, transport, read_clock);
        if is_sent {
            self.context.peers.hand_over_by(|_, cells| {
                cells.clear();
                channel.backlog()
            });
        }
        is_sent
    }

    /// Hands the one peer's staged requests over, whether or not they can go alone.
    #[inline(never)]
    fn send_long_request(&mut self, engine: &mut Engine) -> bool {
        let mut is_sent = false;
        self.context.peers.hand_over_by(|peer, requests| {
            let (protocol, transport, read_clock) = engine.split();
            let (mut channel, burst) = protocol.known_channel_and_burst(peer);
            is_sent = channel.send_long(Lane::Requests, requests, (burst, transport), read_clock);
            channel.queue_requests(requests)
        });
        is_sent
    }
}
