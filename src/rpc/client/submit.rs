//! The general way to make a call: with a timeout, metadata, interceptors, a stream, or from
//! another thread. `call.rs` has the fast path for calls with none of those.

use std::sync::Arc;
use std::time::Instant;

use super::backlog::{Keepable, Unsent};
use super::calls::Calls;
use super::entry::Upload;
use crate::rpc::codec::Encoded;
use crate::rpc::error::{Error, Result};
use crate::rpc::inbox::Inbox;
use crate::rpc::intercept::{CallInfo, Observation, Time};
use crate::rpc::metadata::Metadata;
use crate::rpc::procedure::{PING, Procedure};
use crate::rpc::window::Window;
use crate::rpc::wire::{self, HEADER_BYTES, NUMBER_BYTES, ONE_WAY};
use crate::{Context, Peer};

/// All of a call but its arguments.
pub(in crate::rpc) struct Order {
    pub peer: Peer,
    pub procedure: &'static Procedure,
    pub metadata: Metadata,
    pub deadline: Option<Instant>,
    pub taker: Taker,
    /// If the post queue is full, the call waits in the backlog and does not fail as busy.
    pub may_wait: bool,
}

/// Who takes a call's outcome.
pub(in crate::rpc) enum Taker {
    Nobody,
    Ticket,
    Inbox(InboxTaker),
}

pub(in crate::rpc) struct InboxTaker {
    pub inbox: Arc<Inbox>,
    pub is_stream: bool,
    pub upload: Option<Arc<Window>>,
}

impl InboxTaker {
    pub fn new(inbox: &Arc<Inbox>, is_stream: bool) -> Self {
        Self { inbox: Arc::clone(inbox), is_stream, upload: None }
    }
}

impl Drop for Order {
    fn drop(&mut self) {
        // Submitting takes the inbox out, so an order that still has one will never be sent.
        if let Taker::Inbox(taker) = &self.taker {
            taker.inbox.end(Err(Error::Stopped));
        }
    }
}

impl Calls {
    /// Makes a call, and returns its number. If that fails, the procedure does not run.
    pub(super) fn submit(
        &mut self,
        context: &mut Context,
        order: &mut Order,
        arguments: impl Keepable,
    ) -> Result<u32> {
        let is_observed = !self.interceptors.is_empty() && order.procedure.id != PING.id;
        let mut observation =
            if is_observed { self.intercept(context, order)? } else { Observation::default() };
        let sent = self.send(context, order, arguments);
        let (number, queued_as) = sent.inspect_err(|error| observation.finish_with(Some(error)))?;
        // Nobody waits for a one-way call, so only its server watches its deadline once it is sent.
        let deadline = order.deadline.filter(|_| !wire::is_one_way(number));
        let entry = self.entry(number);
        if is_observed || deadline.is_some() || queued_as.is_some() {
            let extras = entry.extras();
            extras.deadline = deadline;
            extras.queued_as = queued_as;
            extras.observation = observation;
        }
        if let Taker::Inbox(taker) = std::mem::replace(&mut order.taker, Taker::Nobody) {
            taker.inbox.set_number(number);
            entry.inbox = Some(taker.inbox);
            if taker.is_stream || taker.upload.is_some() {
                let extras = entry.extras();
                extras.is_stream = taker.is_stream;
                extras.upload = taker.upload.map(|window| Upload { window, items_sent: 0 });
            }
        }
        if let Some(deadline) = deadline {
            self.deadlines.insert((deadline, number));
            context.wake_at(deadline);
        }
        Ok(number)
    }

    /// Shows `order` to the interceptors, which can change its metadata.
    fn intercept(&self, context: &Context, order: &mut Order) -> Result<Observation> {
        let metadata = std::mem::take(&mut order.metadata);
        let mut info = CallInfo::new(order.procedure.name, false, metadata);
        info.set_peer(context, order.peer);
        info.deadline = order.deadline;
        let start = || (Time::Endpoint(context.clock()), context.now());
        let begun = self.interceptors.begin(&mut info, start);
        order.metadata = info.metadata;
        begun
    }

    /// As [`Self::submit`], for an order from another thread, which hears of a failure through its
    /// inbox.
    pub fn submit_to_inbox(
        &mut self,
        context: &mut Context,
        mut order: Order,
        arguments: impl Keepable,
    ) {
        let Taker::Inbox(InboxTaker { inbox, .. }) = &order.taker else {
            unreachable!("only the endpoint's own thread has tickets")
        };
        let submitted = match order.deadline {
            _ if inbox.has_ended() => return,
            Some(deadline) if deadline <= context.now() => Err(Error::TimedOut),
            _ => self.submit(context, &mut order, arguments),
        };
        if let (Err(error), Taker::Inbox(taker)) = (submitted, &order.taker) {
            taker.inbox.end(Err(error));
        }
    }

    /// Numbers a call, and posts it or puts it in the backlog. Returns its number and its key there.
    fn send(
        &mut self,
        context: &mut Context,
        order: &Order,
        arguments: impl Keepable,
    ) -> Result<(u32, Option<u64>)> {
        let peer = order.peer;
        let id = order.procedure.id;
        let metadata = order.metadata.encode()?;
        context.check_peer(peer).map_err(Error::of_unsent)?;
        let is_plain = order.deadline.is_none() && metadata.is_empty();
        let header_bytes = if is_plain { NUMBER_BYTES } else { HEADER_BYTES };
        if header_bytes + metadata.len() + arguments.len() > context.max_message_bytes(peer) {
            return Err(Error::ArgumentsTooLarge);
        }
        let is_one_way = matches!(order.taker, Taker::Nobody);
        if is_one_way && self.one_way.is_full(peer) {
            return Err(Error::Busy);
        }
        let entry = self.table.open(peer, id.number()).ok_or(Error::Busy)?;
        if is_one_way {
            entry.number |= ONE_WAY;
        }
        let number = entry.number;
        let call =
            Unsent { number, id, deadline: order.deadline, metadata, arguments: arguments.clone() };
        // A call must not overtake those that wait.
        let is_behind = self.backlog.has(peer);
        let posted = if is_behind { Err(crate::Error::Full) } else { call.post(context, peer) };
        let outcome = match posted {
            Err(crate::Error::Full) if is_behind || order.may_wait || call.is_timed() => {
                context.wake_on_room(peer);
                self.backlog.push(peer, call).map(Some)
            }
            posted => posted.map(|()| None).map_err(Error::of_unsent),
        };
        match (&outcome, &order.taker) {
            (Ok(_), Taker::Ticket) => {}
            (Ok(_), Taker::Nobody) => {
                self.one_way.add(peer, number, id, &arguments);
                self.release(number);
            }
            (Ok(_), Taker::Inbox(_)) => self.release(number),
            (Err(_), _) => self.withdraw(number),
        }
        Ok((number, outcome?))
    }

    /// Takes back a held call that could not be sent.
    #[cold]
    pub(super) fn withdraw(&mut self, number: u32) {
        self.entry(number).is_open = false;
        self.release(number);
    }

    /// Posts as many of the calls that wait for `peer` as it has room for.
    pub(super) fn post_backlog(&mut self, context: &mut Context, peer: Peer) {
        self.send_backlog(context, peer, Unsent::post);
    }

    /// Queues all calls for `peer`, as no later request could go to it.
    pub(super) fn on_closing(&mut self, context: &mut Context, peer: Peer) {
        self.read_notes(context);
        self.send_backlog(context, peer, Unsent::enqueue);
    }

    fn send_backlog(
        &mut self,
        context: &mut Context,
        peer: Peer,
        send: fn(&Unsent<Encoded>, &mut Context, Peer) -> crate::Result<()>,
    ) {
        while let Some((key, call)) = self.backlog.first(peer) {
            let number = call.number;
            let posted = match call.deadline {
                Some(deadline) if deadline <= context.now() => Err(crate::Error::TimedOut),
                _ => send(call, context, peer),
            };
            match posted {
                Ok(()) => {
                    self.backlog.remove(peer, key);
                    self.entry(number).extras().queued_as = None;
                }
                Err(crate::Error::Full) => return context.wake_on_room(peer),
                Err(error) => self.close(number, Err(Error::of_unsent(error))),
            }
        }
    }

    /// Sends the next item of an upload, or its end.
    #[cfg(feature = "tokio")]
    pub(super) fn upload(
        &mut self,
        context: &mut Context,
        inbox: &Arc<Inbox>,
        item: crate::rpc::answer::Answer,
    ) {
        let Some(entry) = self.entry_of(inbox).filter(|entry| !entry.has_ended) else { return };
        let peer = entry.peer;
        let number = entry.number;
        let upload = entry.extras().upload.as_mut().expect("only such a call is given items");
        let message = item.numbered(number, upload.items_sent);
        upload.items_sent = upload.items_sent.wrapping_add(1);
        if context.check_peer(peer).is_ok() && message.len() > context.max_message_bytes(peer) {
            let reason = "an item is too large; raise `max_message_bytes` on both sides".into();
            return self.abort(context, number, Error::Failed { reason });
        }
        // The upload's window bounds these, and the loss of the peer has its own event.
        _ = context.enqueue(peer, wire::UPLOAD, message);
    }

    /// Whether `peer` can be closed with no call left unsent, no one-way call still waiting to run, and
    /// no answer left behind there.
    pub(super) fn may_close(&mut self, context: &mut Context, peer: Peer) -> bool {
        self.read_notes(context);
        if self.backlog.has(peer) || !self.one_way.have_all_begun(peer) {
            return false;
        }
        if !self.closing.contains_key(&peer) {
            if self.table.open_calls(peer).into_iter().all(|number| self.has_ended(number)) {
                return true;
            }
            // Once the server hears of the close it can send no more late answers. A ping's answer
            // comes after those that it has ready.
            let inbox = self.ping(context, peer);
            self.closing.insert(peer, inbox);
        }
        self.closing[&peer].has_ended()
    }

    /// Calls [`PING`], and returns the inbox for its answer.
    pub fn ping(&mut self, context: &mut Context, peer: Peer) -> Arc<Inbox> {
        let inbox = Arc::default();
        let order = Order {
            peer,
            procedure: PING,
            metadata: Metadata::new(),
            deadline: None,
            taker: Taker::Inbox(InboxTaker::new(&inbox, false)),
            may_wait: true,
        };
        let arguments = PING.arguments.to_vec(&(), 0).expect("nothing can always be encoded");
        self.submit_to_inbox(context, order, &arguments[..]);
        inbox
    }
}
