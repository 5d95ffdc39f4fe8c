//! The provider's state in an endpoint: what sends and receives do, and the handlers that end them.

use std::collections::BTreeSet;
use std::sync::Arc;

use amcell::transfer::{
    self, Buffer, MAX_DEFERRED_BYTES, MAX_OPERATIONS, Mail, Mailbox, Message, Outcome, Transfers,
};
use amcell::{Builder, Cause, Context, Event, Failure, Peer, ReplyId, RequestId, Returned, State};
use rustc_hash::FxHashMap;

use super::abi::{
    CLAIM, DELIVERY_COMPLETE, DISCARD, INJECT, MATCH_COMPLETE, MSG, PEEK, RECV, Result, SEND,
    TAGGED, TRANSMIT_COMPLETE, complain,
};
use super::contacts::{Contacts, INTRODUCE};
use super::name::{Id, Name};
use super::operation::{Label, Memory, Operation, Report, Request};
use super::queue::{Entry, Fault, Queue};

/// These follow a short message whose completion is to mean that it has arrived. They have its ID.
const ASK: RequestId<u64> = RequestId::named("amcell.fabric.ask");
const ARRIVED: ReplyId<u64> = ReplyId::named("amcell.fabric.arrived");

/// A longer send waits for its receive. Over UDP, this is where Open MPI's own TCP starts to wait.
const MAX_SHORT_BYTES: usize = 64 << 10;
const MAX_SHORT_BYTES_IN_SHARED_MEMORY: usize = 16 << 10;
/// The credit that every sender has, and the more that the first few get.
const CREDIT_BYTES: usize = 65 << 10;
const EXTRA_CREDIT_BYTES: usize = 1 << 20;
const FAVOURED_CONTACTS: usize = 32;
/// Short messages that lack credit wait at their sender, as copies. Each counts so many bytes more.
const MAX_COPIED_BYTES: usize = 256 << 20;
const COPY_OVERHEAD_BYTES: usize = 512;
/// The receiver keeps an offer of each copy, so there are at most so many for one.
const MAX_COPIES: usize = 1 << 15;
/// The bits by which Open MPI's tags ask for an acknowledgement, and give one.
const SYNCHRONOUS: u64 = 1 << 32;
const ACKNOWLEDGED: u64 = 1 << 33;

pub struct Layer {
    pub contacts: Contacts,
    /// How many of them have had their extra credit.
    favoured: usize,
    mailbox: Mailbox<Label, Operation>,
    transfers: Transfers<u64>,
    /// The contexts and IDs of the receives that wait for a message, and so can be cancelled.
    posted: BTreeSet<(usize, u64)>,
    /// By the context of the peek.
    claimed: FxHashMap<usize, Message<Label>>,
    /// The short sends that wait to be told of their arrival, by their IDs.
    asked: FxHashMap<u64, Operation>,
    pub copied_bytes: usize,
    /// Where sends and where receives complete.
    pub queues: [Option<Arc<Queue>>; 2],
    is_closing: bool,
    pub is_open_mpis: bool,
}

impl transfer::Host for Layer {
    type Owner = u64;

    #[inline]
    fn transfers(&mut self) -> &mut Transfers<u64> {
        &mut self.transfers
    }

    fn on_ended(&mut self, context: &mut Context, id: u64) {
        let Some((operation, outcome)) = self.mailbox.take_ended(id) else { return };
        if outcome == Outcome::Done {
            return self.finish(operation);
        }
        let contact = &self.contacts.all[operation.contact.expect("a transfer has another end")];
        let cause = match (context.check_peer(contact.peer), context.check_peer(contact.incoming)) {
            (Err(amcell::Error::Disconnected { cause, .. }), _)
            | (_, Err(amcell::Error::Disconnected { cause, .. })) => cause,
            // Only an endpoint that is closing gives a transfer up.
            _ => Cause::Closed,
        };
        self.fail(operation, contact.loss.unwrap_or_else(|| fault_of(cause)));
    }

    #[inline]
    fn on_mail(&mut self, context: &mut Context, mail: Mail<'_>) {
        let peer = mail.peer;
        let Some(number) = self.contacts.number_of(peer) else {
            return context.disconnect_for(peer, Cause::ProtocolViolation);
        };
        let Some(message) = self.mailbox.read(number, mail) else { return };
        if self.is_closing {
            message.decline(context);
        } else if let Some((id, mut receive)) = self.mailbox.take_receive(&message) {
            self.posted.remove(&(receive.entry.context, id));
            receive.assign(&message);
            self.accept(context, (id, receive), &message, false);
        } else if !self.mailbox.keep(message) {
            let place = &self.contacts.all[number].place;
            complain(format_args!("the endpoint at {place} has sent more than its credit allows"));
            context.disconnect_for(peer, Cause::ProtocolViolation);
        }
    }
}

pub fn install(builder: &mut Builder, contacts: Contacts) -> State<Layer> {
    let key = builder.state(Layer {
        contacts,
        favoured: 0,
        mailbox: Mailbox::new(CREDIT_BYTES),
        transfers: Transfers::default(),
        posted: BTreeSet::new(),
        claimed: FxHashMap::default(),
        asked: FxHashMap::default(),
        copied_bytes: 0,
        queues: [None, None],
        is_closing: false,
        is_open_mpis: false,
    });
    // It comes first, so that a send which a departed peer has confirmed has ended before the others fail.
    transfer::install(builder, key);
    builder.on_request_with(INTRODUCE, key, |layer, mut request, ids| {
        let peer = request.peer();
        match layer.contacts.introduce(&request, peer, ids) {
            true => layer.favour(&mut request),
            false => request.disconnect_for(peer, Cause::ProtocolViolation),
        }
    });
    builder.on_request(ASK, |request, id| request.reply(ARRIVED, id));
    builder.on_reply_with(ARRIVED, key, |layer, _, id| {
        layer.asked.remove(&id).map(|send| layer.finish(send)).unwrap_or_default()
    });
    builder.on_wake_with(key, |layer, context| layer.contacts.watch(context));
    builder.on_returned_with(key, |layer, context, returned| layer.on_returned(context, &returned));
    builder.on_event_with(key, |layer, context, event| {
        if let Event::Disconnected(peer, cause) = event {
            layer.on_disconnected(context, peer, cause);
        }
    });
    key
}

fn fault_of(cause: Cause) -> Fault {
    let code = match cause {
        Cause::Silent => libc::ETIMEDOUT,
        Cause::Unreachable => libc::EHOSTUNREACH,
        Cause::Closed | Cause::Abandoned | Cause::Restarted | Cause::GivenUp => libc::ECONNRESET,
        _ => libc::ECONNREFUSED,
    };
    Fault::new(code, cause)
}

impl Layer {
    #[inline]
    fn queue(&self, flags: u64) -> Option<&Queue> {
        self.queues[usize::from(flags & SEND == 0)].as_deref()
    }

    #[inline]
    fn finish(&mut self, operation: Operation) {
        if let Memory::Copied(bytes) = &operation.memory {
            self.copied_bytes -= bytes.len() + COPY_OVERHEAD_BYTES;
            self.contacts.all[operation.contact.expect("a copy is for someone")].copies -= 1;
        }
        let is_wanted = match operation.report {
            Report::Always => true,
            Report::Failure => operation.entry.error != 0,
            Report::Never => false,
        };
        if let Some(queue) = self.queue(operation.entry.flags).filter(|_| is_wanted) {
            queue.push(operation.entry);
        }
    }

    #[cold]
    fn fail(&mut self, operation: Operation, fault: Fault) {
        self.finish(Operation { entry: operation.entry.failed(fault), ..operation });
    }

    /// Fails unless an operation in this `direction` can start.
    #[inline]
    fn check_room(&self, direction: u64) -> Result {
        let posted = self.posted.len();
        let count = if direction == RECV { posted } else { self.mailbox.under_way() - posted };
        let is_full = self.queue(direction).is_some_and(Queue::is_full) || count >= MAX_OPERATIONS;
        if is_full { Err(libc::EAGAIN) } else { Ok(()) }
    }

    #[inline]
    fn reach(
        &mut self,
        context: &mut Context,
        name: &(Id, Name),
    ) -> std::result::Result<usize, Fault> {
        let number = self.contacts.reach(context, name)?;
        self.favour(context);
        Ok(number)
    }

    /// Gives the newest contact its extra credit, if it is among the first.
    #[inline]
    fn favour(&mut self, context: &mut Context) {
        if let Some(contact) = self.contacts.all.get(self.favoured)
            && self.favoured < FAVOURED_CONTACTS
        {
            self.mailbox.grant(context, self.favoured, contact.peer, EXTRA_CREDIT_BYTES);
            self.favoured += 1;
        }
    }

    /// Starts a send, and returns whether it may be held up until the endpoint polls.
    #[inline]
    pub fn send(
        &mut self,
        context: &mut Context,
        request: &Request,
        to: &(Id, Name),
    ) -> Result<bool> {
        self.check_room(SEND)?;
        let reached = self.reach(context, to);
        self.send_to(context, request, reached)
    }

    #[inline]
    fn send_to(
        &mut self,
        context: &mut Context,
        request: &Request,
        reached: std::result::Result<usize, Fault>,
    ) -> Result<bool> {
        let mut send = request.operation(SEND);
        let number = match reached.and_then(|it| self.contacts.all[it].loss.map_or(Ok(it), Err)) {
            Ok(number) => number,
            // Open MPI crashes on an entry that has no context.
            Err(fault) if request.context == 0 => return Err(fault.0),
            Err(fault) => {
                self.fail(send, fault);
                return Ok(false);
            }
        };
        let peer = self.contacts.all[number].peer;
        let label = request.label();
        send.contact = Some(number);
        let most = match context.uses_shared_memory(peer) {
            true => MAX_SHORT_BYTES_IN_SHARED_MEMORY,
            false => MAX_SHORT_BYTES,
        };
        let is_short = request.length <= most && request.flags & MATCH_COMPLETE == 0;
        let must_arrive =
            request.flags & (TRANSMIT_COMPLETE | DELIVERY_COMPLETE | MATCH_COMPLETE) != 0;
        if must_arrive && self.asked.len() >= MAX_COPIED_BYTES / COPY_OVERHEAD_BYTES {
            return Err(libc::EAGAIN);
        }
        if is_short && self.mailbox.send_short(context, (number, peer), label, send.bytes()) {
            if must_arrive {
                let id = self.mailbox.new_id();
                self.asked.insert(id, send);
                _ = context.enqueue(peer, ASK, [bytemuck::bytes_of(&id)]);
            } else {
                self.finish(send);
            }
            // A program that only sends would otherwise never read its acknowledgements.
            return Ok(
                request.length > MAX_DEFERRED_BYTES || context.unconfirmed(peer).is_multiple_of(16)
            );
        }
        let cost = request.length + COPY_OVERHEAD_BYTES;
        let can_copy = self.copied_bytes + cost <= MAX_COPIED_BYTES
            && self.contacts.all[number].copies < MAX_COPIES;
        if can_copy && (is_short && !must_arrive || request.flags & INJECT != 0) {
            let copy = Memory::Copied(send.bytes().into());
            self.copied_bytes += cost;
            self.contacts.all[number].copies += 1;
            if !must_arrive {
                self.finish(Operation { memory: Memory::Lent(request.bytes, 0), ..send });
                send.report = Report::Never;
            }
            send.memory = copy;
        } else if request.flags & INJECT != 0 {
            return Err(libc::EAGAIN);
        }
        self.mailbox.offer((&mut self.transfers, context), peer, label, send);
        Ok(is_short)
    }

    /// Whether a peek would find nothing.
    pub fn misses(
        &mut self,
        context: &mut Context,
        request: &Request,
        from: Option<&(Id, Name)>,
    ) -> bool {
        let sender = from.map(|name| self.reach(context, name)).transpose();
        sender.is_ok_and(|sender| self.mailbox.peek(request.pattern(sender)).is_none())
    }

    /// Starts a receive, or peeks. A sender that is named is called, so that its loss is noticed.
    #[inline]
    pub fn receive(
        &mut self,
        context: &mut Context,
        request: &Request,
        from: Option<&(Id, Name)>,
    ) -> Result {
        self.check_room(RECV)?;
        let mut receive = request.operation(RECV);
        if request.flags & (PEEK | CLAIM) == CLAIM {
            let message = self.claimed.remove(&request.context).ok_or(libc::EINVAL)?;
            self.take_in(context, request, receive, &message);
            return Ok(());
        }
        receive.contact = match from.map(|name| self.reach(context, name)).transpose() {
            Ok(sender) => sender,
            Err(fault) => {
                self.fail(receive, fault);
                return Ok(());
            }
        };
        let pattern = request.pattern(receive.contact);
        if request.flags & (PEEK | CLAIM | DISCARD) == PEEK {
            if let Some(message) = self.mailbox.peek(pattern) {
                receive.describe(message);
                self.finish(receive);
                return Ok(());
            }
        } else if request.flags & CLAIM != 0 && self.claimed.contains_key(&request.context) {
            return Err(libc::EINVAL);
        } else if let Some(message) = self.mailbox.take(pattern) {
            if request.flags & (CLAIM | DISCARD) == CLAIM {
                receive.describe(&message);
                self.finish(receive);
                self.claimed.insert(request.context, message);
            } else {
                self.take_in(context, request, receive, &message);
            }
            return Ok(());
        }
        if let Some(fault) = receive.contact.and_then(|number| self.contacts.all[number].loss) {
            self.fail(receive, fault);
        } else if request.flags & PEEK != 0 {
            receive.entry.error = libc::ENOMSG;
            self.finish(receive);
        } else {
            let id = self.mailbox.new_id();
            self.posted.insert((request.context, id));
            self.mailbox.post(id, pattern, receive);
        }
        Ok(())
    }

    /// Receives or discards a message that has waited.
    #[inline]
    fn take_in(
        &mut self,
        context: &mut Context,
        request: &Request,
        mut receive: Operation,
        message: &Message<Label>,
    ) {
        if request.flags & DISCARD == 0 {
            receive.assign(message);
        } else {
            receive.describe(message);
            receive.memory = Memory::Lent(request.bytes, 0);
        }
        let id = self.mailbox.new_id();
        self.accept(context, (id, receive), message, request.flags & CLAIM != 0);
    }

    #[inline]
    fn accept(
        &mut self,
        context: &mut Context,
        (id, receive): (u64, Operation),
        message: &Message<Label, impl AsRef<[u8]>>,
        is_claimed: bool,
    ) {
        let Entry { tag, error, .. } = receive.entry;
        if let Some(done) =
            self.mailbox.accept((&mut self.transfers, context), (id, receive), message)
        {
            self.finish(done);
        }
        // Open MPI 4 forgets to acknowledge these, and their senders would wait for ever.
        if self.is_open_mpis && tag & SYNCHRONOUS != 0 && (is_claimed || error != 0) {
            let tag = tag ^ SYNCHRONOUS ^ ACKNOWLEDGED;
            let answer = Request { tag, flags: TAGGED, ..Request::default() };
            // This fails only if the sender has gone.
            _ = self.send_to(context, &answer, Ok(message.sender));
        }
    }

    /// Cancels the oldest receive with this context that has no message yet, if there is one.
    pub fn cancel(&mut self, context: usize) {
        let Some(&posted) = self.posted.range((context, 0)..=(context, u64::MAX)).next() else {
            return;
        };
        self.posted.remove(&posted);
        let receive = self.mailbox.remove(posted.1).expect("it is posted");
        self.fail(receive, Fault::new(libc::ECANCELED, "the receive was cancelled"));
    }

    fn on_returned(&mut self, context: &mut Context, returned: &Returned) {
        let Some(number) = self.contacts.number_of(returned.peer()) else { return };
        let contact = &mut self.contacts.all[number];
        contact.has_unconfirmed |= transfer::is_message(returned);
        // A refusal leaves a gap that nothing fills.
        if !matches!(returned.failure(), Failure::Disconnected(_)) {
            let place = &contact.place;
            complain(format_args!(
                "the endpoint at {place} refused a message: {}",
                returned.failure()
            ));
            context.disconnect_for(returned.peer(), Cause::ProtocolViolation);
        }
    }

    fn on_disconnected(&mut self, context: &mut Context, peer: Peer, cause: Cause) {
        let Some(number) = self.contacts.on_ended(peer) else { return };
        let contact = &self.contacts.all[number];
        let other = if peer == contact.peer { contact.incoming } else { contact.peer };
        // The last messages of an endpoint that closes may still come by its other connection.
        if self.contacts.number_of(other).is_some() {
            if cause == Cause::Closed {
                return;
            }
            self.contacts.on_ended(other);
            context.disconnect_for(other, cause);
        }
        let fault = fault_of(cause);
        let operations =
            self.mailbox.operations().chain(self.asked.iter().map(|(&id, it)| (id, it)));
        let mut failed =
            Vec::from_iter(operations.filter(|(_, it)| it.contact == Some(number)).map(|it| it.0));
        failed.sort_unstable();
        let mut is_told = false;
        let has_failed = !failed.is_empty();
        for id in failed {
            let operation = self.mailbox.remove(id).or_else(|| self.asked.remove(&id));
            let operation = operation.expect("it has just been listed");
            self.posted.remove(&(operation.entry.context, id));
            is_told |= operation.report != Report::Never;
            self.fail(operation, fault);
        }
        let contact = &mut self.contacts.all[number];
        contact.loss = Some(fault);
        let place = std::mem::take(&mut contact.place);
        let is_missing_any = contact.has_unconfirmed || has_failed;
        if cause != Cause::Closed && (is_missing_any || !self.is_closing) {
            complain(format_args!("lost the endpoint at {place}: {cause}"));
        }
        // A peer that may be alive would wait for ever for what the program takes for sent.
        let has_ended = matches!(
            cause,
            Cause::Closed | Cause::Abandoned | Cause::PortClosed | Cause::Restarted
        );
        if let Some(queue) = self.queue(SEND).filter(|_| is_missing_any && !is_told && !has_ended) {
            queue.push(Entry { flags: SEND | MSG, ..Entry::default() }.failed(fault));
        }
    }

    /// Gives the program its memory back, and fails the sends of peers. Only copies are still sent.
    pub fn start_closing(&mut self, context: &mut Context) {
        self.is_closing = true;
        let lent =
            self.mailbox.operations().filter(|(_, it)| matches!(it.memory, Memory::Lent(..)));
        for id in Vec::from_iter(lent.map(|(id, _)| id)) {
            self.mailbox.remove(id);
        }
        for message in self.mailbox.waiting().chain(self.claimed.values()) {
            message.decline(context);
        }
    }
}
