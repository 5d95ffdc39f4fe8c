//! The server's table of calls that have not been answered yet.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use super::mailbox::Mailbox;
use super::outbox::Outbox;
use super::responder::{ItemSource, QueuedReply, ReplyHandle, Token, Word};
use super::wire::{
    self, AnswerCode, CREDIT_OR_CANCEL, HEADER_BYTES, LATE_ANSWER, ONE_WAY, STREAM_CREDIT,
};
use crate::{Builder, Context, Event, Failure, Peer, Returned, State};

/// All peers together may have this many times one peer's pending calls.
const PEERS_AT_THE_LIMIT: usize = 16;

type CallKey = (Peer, u32);

struct PendingCall {
    token: Arc<Token>,
    deadline: Option<Instant>,
    items: u32,
    source: Option<ItemSource>,
}

pub(super) struct Pending {
    entries: BTreeMap<CallKey, PendingCall>,
    deadlines: BTreeSet<(Instant, CallKey)>,
    /// Responders and sinks that the service holds. Cancelled ones count, as they take memory.
    held: BTreeMap<Peer, usize>,
    total_held: usize,
    pub max_per_peer: usize,
    mailbox: Arc<Mailbox<QueuedReply>>,
    outbox: Outbox,
}

pub(super) fn install(builder: &mut Builder) -> State<Pending> {
    let key = builder.state(Pending {
        entries: BTreeMap::new(),
        deadlines: BTreeSet::new(),
        held: BTreeMap::new(),
        total_held: 0,
        max_per_peer: 1 << 14,
        mailbox: Arc::default(),
        outbox: Outbox::new(LATE_ANSWER),
    });
    builder.on_request_with(CREDIT_OR_CANCEL, key, |pending, mut request, message| {
        if let Some((number, credit, _)) = wire::split(message) {
            pending.on_credit_or_cancel((request.peer(), number), credit, &mut request);
        }
    });
    builder.on_wake_with(key, Pending::on_wake);
    builder.intercept_returned_with(key, Pending::on_returned);
    builder.on_event_with(key, |pending, context, event| {
        let Event::Disconnected(peer, _) = event else { return };
        while let Some((&call, _)) = pending.entries.range((peer, 0)..=(peer, u32::MAX)).next() {
            pending.cut_short(context, call, AnswerCode::Cancelled);
        }
    });
    key
}

impl Pending {
    /// Enters a call, unless there are too many.
    pub fn enter(
        &mut self,
        context: &mut Context,
        call @ (peer, number): CallKey,
        deadline: Option<Instant>,
    ) -> Option<ReplyHandle> {
        if self.mailbox.has_items() {
            self.read_mailbox(context);
        }
        let is_full = self.held.get(&peer).copied().unwrap_or(0) >= self.max_per_peer
            || self.total_held >= self.max_per_peer.saturating_mul(PEERS_AT_THE_LIMIT);
        if is_full || self.outbox.is_backed_up(peer) || self.entries.contains_key(&call) {
            return None;
        }
        *self.held.entry(peer).or_default() += 1;
        self.total_held += 1;
        let token = Arc::new(Token {
            peer,
            number,
            is_over: (number == ONE_WAY).into(),
            credit: STREAM_CREDIT.into(),
        });
        if number != ONE_WAY {
            self.entries.insert(
                call,
                PendingCall { token: Arc::clone(&token), deadline, items: 0, source: None },
            );
            self.deadlines.extend(deadline.map(|deadline| (deadline, call)));
            deadline.inspect(|&deadline| context.wake_at(deadline));
        }
        self.mailbox.attach(context);
        Some(ReplyHandle { token, mailbox: Arc::clone(&self.mailbox), last_word: None })
    }

    fn let_go(&mut self, peer: Peer) {
        self.total_held -= 1;
        if self.held.get_mut(&peer).is_some_and(|held| std::mem::replace(held, *held - 1) == 1) {
            self.held.remove(&peer);
        }
    }

    fn on_wake(&mut self, context: &mut Context) {
        self.outbox.retry(context);
        self.read_mailbox(context);
        while let Some(&(deadline, call)) = self.deadlines.first() {
            if deadline > context.now() {
                return context.wake_at(deadline);
            }
            self.cut_short(context, call, AnswerCode::TimedOut);
        }
    }

    fn read_mailbox(&mut self, context: &mut Context) {
        for (token, word) in self.mailbox.take() {
            let call = (token.peer, token.number);
            // The number may be a newer call's by now.
            match (
                self.entries.get_mut(&call).filter(|entry| Arc::ptr_eq(&entry.token, &token)),
                word,
            ) {
                (None, Word::Answer(AnswerCode::Item, _)) => {}
                (None, _) => self.let_go(token.peer),
                (Some(entry), Word::Feed(source)) => {
                    entry.source = Some(source);
                    self.draw(context, call);
                }
                (Some(_), Word::Answer(status, message)) => {
                    self.answer(context, call, status, message);
                    if status != AnswerCode::Item {
                        self.let_go(token.peer);
                    }
                }
            }
        }
    }

    /// Sends items from a call's iterator while it has credit.
    fn draw(&mut self, context: &mut Context, call: CallKey) {
        while let Some(PendingCall { token, source: Some(source), .. }) =
            self.entries.get_mut(&call)
            && token.credit.load(Ordering::Relaxed) > 0
        {
            token.credit.fetch_sub(1, Ordering::Relaxed);
            match catch_unwind(AssertUnwindSafe(source)).unwrap_or(Some(Err(AnswerCode::Panicked)))
            {
                Some(Ok(message)) => self.answer(context, call, AnswerCode::Item, message),
                Some(Err(status)) => self.answer(context, call, status, vec![0; HEADER_BYTES]),
                None => self.answer(context, call, AnswerCode::End, vec![0; HEADER_BYTES]),
            }
        }
    }

    fn answer(
        &mut self,
        context: &mut Context,
        call @ (peer, number): CallKey,
        mut status: AnswerCode,
        mut message: Vec<u8>,
    ) {
        let Some(entry) = self.entries.get_mut(&call) else { return };
        if message.len() < HEADER_BYTES {
            (status, message) = (AnswerCode::BadResult, vec![0; HEADER_BYTES]);
        } else if message.len() > context.max_message_bytes(peer).max(HEADER_BYTES) {
            (status, message) = (AnswerCode::ResultTooLarge, vec![0; HEADER_BYTES]);
        }
        message[..HEADER_BYTES].copy_from_slice(&status.header(number, entry.items));
        entry.items = entry.items.wrapping_add(1);
        self.outbox.send(context, peer, &message);
        if status != AnswerCode::Item
            && let Some(entry) = self.entries.remove(&call)
        {
            entry.token.is_over.store(true, Ordering::Relaxed);
            entry.deadline.inspect(|&deadline| _ = self.deadlines.remove(&(deadline, call)));
            if entry.source.is_some() {
                self.let_go(peer);
            }
        }
    }

    /// Ends a call without its procedure, and lets the service know.
    fn cut_short(&mut self, context: &mut Context, call: CallKey, status: AnswerCode) {
        self.answer(context, call, status, vec![0; HEADER_BYTES]);
        self.mailbox.wake();
    }

    fn on_credit_or_cancel(&mut self, call: CallKey, credit: u32, context: &mut Context) {
        let Some(entry) = self.entries.get(&call) else { return };
        // A caller that gives credit for items still waiting here would make them pile up.
        let has = entry.token.credit.load(Ordering::Relaxed);
        let is_greedy = credit > STREAM_CREDIT - has
            || self.outbox.waiting_for(call.0)
                > self.max_per_peer.saturating_mul(STREAM_CREDIT as usize);
        if credit == 0 || is_greedy {
            return self.cut_short(context, call, AnswerCode::Cancelled);
        }
        entry.token.credit.fetch_add(credit, Ordering::Relaxed);
        self.draw(context, call);
        self.mailbox.wake();
    }

    /// An answer that the caller had no room for must not leave it waiting.
    fn on_returned(&mut self, context: &mut Context, returned: &Returned) -> bool {
        let is_ours = returned.handler() == LATE_ANSWER.number();
        if let Some((number, word, _)) = wire::split(returned.bytes()).filter(|_| is_ours)
            && returned.failure() == Failure::Overloaded
        {
            match AnswerCode::of(word) {
                AnswerCode::Done => self.outbox.send(
                    context,
                    returned.peer(),
                    &AnswerCode::ResultTooLarge.header(number, 0),
                ),
                _ => self.cut_short(context, (returned.peer(), number), AnswerCode::ResultTooLarge),
            }
        }
        is_ours
    }
}
