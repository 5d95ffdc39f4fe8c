//! The dispatcher's end of the fast path: a lone message is handled without a turn, and a lone
//! request is sent without a queue. `proto/channel/fast_path.rs` decides what qualifies.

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
        let (run, mut delivery) =
            (Run::of_one(peer, cell.handler(), cell.payload()), Delivery::new(peer));
        if cell.kind() == Kind::Request {
            self.context.answers.max_reply_bytes = self.context.max_message_bytes(peer);
            *messages += self.run_requests(run);
            self.context.answers.close_silent_run();
            // If the handler has posted requests, the answer can share a datagram with them.
            let is_all = !self.context.peers.has_staged();
            let mut engine = shared.lock();
            let Engine { protocol, transport, now, .. } = &mut *engine;
            let sink = is_all.then_some(&mut **transport as &mut dyn DatagramSink);
            self.context.answers.hand_over(|answer| {
                protocol.known_channel(peer).finish_lone_request(*now, answer, sink);
            });
            return engine;
        }
        let verdict = if cell.kind() == Kind::Receipt {
            self.on_receipt(shared, &mut delivery, cell)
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

    /// Sends the staged request if it is the only one, has one cell and can go alone. The clock is
    /// read only afterwards.
    #[inline(always)]
    pub(super) fn send_lone_request(&mut self, engine: &mut Engine) -> bool {
        let Some((peer, cell)) = self.context.peers.only_staged() else { return false };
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
}
