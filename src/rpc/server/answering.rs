//! Sending the late answers and the streams of pending calls, and taking what their callers say.

use std::sync::Arc;
use std::time::Duration;

use super::pending::{Pending, PendingCall, calls_of};
use super::token::{CallKey, Charge, Command};
use crate::rpc::answer::Answer;
use crate::rpc::unwind::shielded;
use crate::rpc::wire::{self, AnswerCode, HEADER_BYTES, LATE_ANSWER, LONG_BYTES};
use crate::{Context, Failure, Peer, Returned};

/// Iterators are drawn from for about this long at a time. Then their items are sent.
const DRAW_TIME: Duration = Duration::from_millis(1);

impl Pending {
    pub(super) fn on_wake(&mut self, context: &mut Context) {
        self.outbox.retry(context);
        self.read_mailbox(context);
        while let Some(&(deadline, call)) = self.deadlines.first() {
            if deadline > context.now() {
                context.wake_at(deadline);
                break;
            }
            debug_assert!(self.entries.contains_key(&call), "a deadline is removed with its call");
            self.cut_short(context, call, Answer::bare(AnswerCode::TimedOut));
        }
        self.draw(context);
    }

    pub fn read_mailbox(&mut self, context: &mut Context) {
        for command in self.mailbox.take() {
            // A call that is over must not be answered: its number may belong to a newer call now.
            match command {
                Command::Answer(token, answer, charge) => {
                    if answer.code.is_final() {
                        self.let_go(&token);
                    }
                    if !token.is_over() {
                        self.answer(context, token.key, answer, Some(charge));
                    }
                }
                Command::Feed(token, source) if token.is_cancelled() => {
                    self.let_go(&token);
                    if !token.is_over() {
                        self.answer(context, token.key, Answer::bare(AnswerCode::End), None);
                    }
                    shielded(|| drop(source));
                }
                Command::Feed(token, source) => {
                    self.entries.get_mut(&token.key).expect("it is not over").source = Some(source);
                    self.schedule(context, token.key);
                }
                Command::Room(peer) => {
                    for call in
                        Vec::from_iter(self.entries.range(calls_of(peer)).map(|(&key, _)| key))
                    {
                        self.schedule(context, call);
                    }
                }
            }
        }
    }

    /// Lets whatever makes a call's items know that it may be able to go on.
    fn schedule(&mut self, context: &mut Context, call: CallKey) {
        let Some(entry) = self.entries.get_mut(&call) else { return };
        entry.token.window.wake();
        if entry.source.is_some() && !std::mem::replace(&mut entry.is_in_feeds, true) {
            self.feeds.push_back(call);
        }
        // This is for the iterators, and for the service's own wake handlers.
        context.wake_at(context.now());
    }

    /// Sends items from the iterators that have room, which take turns.
    fn draw(&mut self, context: &mut Context) {
        let mut stop_at = None;
        while let Some(call) = self.feeds.pop_front() {
            let Some(PendingCall { token, source: Some(source), is_in_feeds, .. }) =
                self.entries.get_mut(&call)
            else {
                continue;
            };
            *is_in_feeds = token.has_room();
            if !*is_in_feeds {
                continue;
            }
            let stop_at = *stop_at.get_or_insert_with(|| context.now() + DRAW_TIME);
            let answer = shielded(source).unwrap_or_else(|| Answer::bare(AnswerCode::Panicked));
            token.count(&answer);
            self.feeds.push_back(call);
            self.answer(context, call, answer, None);
            if context.now() >= stop_at {
                return context.wake_at(stop_at);
            }
        }
    }

    /// Sends one answer of a call, and ends the call if that is final.
    fn answer(
        &mut self,
        context: &mut Context,
        call @ (peer, number): CallKey,
        mut answer: Answer,
        charge: Option<Charge>,
    ) {
        let Some(entry) = self.entries.get_mut(&call) else { return };
        answer.fit(context.max_message_bytes(peer));
        let (code, charge) =
            (answer.code, charge.unwrap_or_else(|| entry.token.line.charge(&answer)));
        let count = match code {
            AnswerCode::Credit => wire::split(&answer.message).map_or(0, |(_, items, _)| items),
            _ => entry.items,
        };
        entry.items = entry.items.wrapping_add((code == AnswerCode::Item).into());
        if code.is_final() {
            entry.observation.finish(|| answer.error());
            entry.deadline.inspect(|&deadline| _ = self.deadlines.remove(&(deadline, call)));
            if let Some(entry) = self.entries.remove(&call).filter(|it| it.source.is_some()) {
                self.let_go(&entry.token);
            }
        }
        let is_long = code == AnswerCode::Done && answer.message.len() > LONG_BYTES;
        let to = self.long_answers(context, peer).filter(|_| is_long).unwrap_or(peer);
        self.outbox.send(context, to, LATE_ANSWER, answer.numbered(number, count), charge);
    }

    /// The channel that `peer` has asked for long results on, while that can be used.
    pub(super) fn long_answers(&self, context: &Context, peer: Peer) -> Option<Peer> {
        let load = self.peers.get(&peer).filter(|load| !load.is_closing)?;
        load.long_answers.filter(|&channel| context.check_peer(channel).is_ok())
    }

    /// Sends the answer of a call that has no entry, as a late one, to `to`.
    pub(super) fn post(
        &mut self,
        context: &mut Context,
        [peer, to]: [Peer; 2],
        number: u32,
        answer: Answer,
    ) {
        let charge = self.load(peer).line.charge(&answer);
        self.outbox.send(context, to, LATE_ANSWER, answer.numbered(number, 0), charge);
    }

    /// Ends a call without its procedure, and lets the service know.
    pub(super) fn cut_short(&mut self, context: &mut Context, call: CallKey, answer: Answer) {
        self.answer(context, call, answer, None);
        context.wake_at(context.now());
    }

    pub(super) fn on_credit_or_cancel(
        &mut self,
        context: &mut Context,
        call: CallKey,
        credit: u32,
    ) {
        let Some(entry) = self.entries.get(&call) else { return };
        if credit > 0 && self.peers.get(&call.0).is_some_and(|load| load.is_closing) {
            // The credit is ignored, or an endless stream would keep the close waiting.
        } else if credit > 0 && entry.token.window.on_credit(credit as usize) {
            self.schedule(context, call);
        } else {
            self.cut_short(context, call, Answer::bare(AnswerCode::Cancelled));
        }
    }

    pub(super) fn on_upload(
        &mut self,
        context: &mut Context,
        call: CallKey,
        word: u32,
        value: &[u8],
    ) {
        let Some(inbox) =
            self.entries.get(&call).and_then(|entry| entry.upload.as_ref().map(Arc::clone))
        else {
            return;
        };
        // At the limit itself new calls are refused, which usually keeps those under way below this.
        let is_overfull = self.has_bytes(call.0, self.max_bytes.saturating_mul(2));
        match AnswerCode::of(word) {
            AnswerCode::Item if is_overfull => {
                let reason = "the server holds too many unread items; see `max_pending_bytes`";
                self.cut_short(context, call, Answer::failed(reason))
            }
            AnswerCode::Item if inbox.is_in_step(word) && inbox.push(value) => {}
            AnswerCode::End if inbox.is_in_step(word) => inbox.end(Ok(None)),
            _ => self.cut_short(context, call, Answer::failed("an uploaded item was not taken")),
        }
    }

    /// Replaces a late answer that the caller had no memory for by a short one, so that the call
    /// ends. Returns whether the returned request is this layer's.
    pub(super) fn on_returned(&mut self, context: &mut Context, returned: &Returned) -> bool {
        let (peer, is_ours) = (returned.peer(), returned.handler() == LATE_ANSWER.number());
        if let Some((number, word, _)) = wire::split(returned.bytes()).filter(|_| is_ours)
            && returned.failure() == Failure::Overloaded
            && returned.bytes().len() > HEADER_BYTES
        {
            let too_large = Answer::bare(AnswerCode::ResultTooLarge);
            match AnswerCode::of(word) {
                AnswerCode::Item => self.cut_short(context, (peer, number), too_large),
                AnswerCode::Done => self.post(context, [peer; 2], number, too_large),
                code => self.post(context, [peer; 2], number, Answer::bare(code)),
            }
        }
        is_ours
    }
}
