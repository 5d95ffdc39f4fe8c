//! Sending the late answers and the streams of pending calls, and taking what their callers say.

use std::time::Duration;

use super::pending::{Excess, Pending, PendingCall};
use super::token::{CallKey, Command};
use crate::rpc::answer::Answer;
use crate::rpc::wire::{self, AnswerCode, HEADER_BYTES, LATE_ANSWER, LONG_BYTES};
use crate::unwind::shielded;
use crate::{Context, Failure, Peer, Returned};

/// Iterators are drawn from for about this long at a time. Then their items are sent.
const DRAW_TIME: Duration = Duration::from_millis(1);

/// How many of a connection's stopped calls are woken at a time. Waking all would take time that grows
/// with their square, as most would find the room gone again.
const RESUMED_AT_ONCE: usize = 32;
/// Paused procedures are ended when their client has taken no answer for this long.
const STALL_TIME: Duration = Duration::from_secs(30);

impl Pending {
    pub(super) fn on_wake(&mut self, context: &mut Context) {
        for channel in Vec::from_iter(self.backed_up.keys().copied()) {
            self.charge_queue(context, channel);
            self.end_if_stalled(context, channel);
        }
        self.read_mailbox(context);
        self.resume(context);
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
        for command in self.load.mailbox.take() {
            // A call that is over must not be answered: its number may belong to a newer call now.
            match command {
                Command::Answer(token, answer, _bytes, _call) => {
                    if !token.is_over() {
                        self.answer(context, token.key, answer);
                    }
                }
                Command::Feed(token, source, _call) if token.is_cancelled() => {
                    if !token.is_over() {
                        self.answer(context, token.key, Answer::bare(AnswerCode::End));
                    }
                    shielded(|| drop(source));
                }
                Command::Feed(token, source, call) => {
                    let entry = self.entries.get_mut(&token.key).expect("it is not over");
                    entry.source = Some((source, call));
                    self.schedule(context, token.key);
                }
                Command::Room(load) => {
                    self.resuming.push(load);
                    context.wake_at(context.now());
                }
            }
        }
    }

    /// Wakes some of the calls that have stopped, on each connection that has room for them.
    fn resume(&mut self, context: &mut Context) {
        for load in std::mem::take(&mut self.resuming) {
            let mut count = 0;
            for token in std::iter::from_fn(|| load.next_to_resume()).take(RESUMED_AT_ONCE) {
                self.schedule(context, token.key);
                count += 1;
            }
            if count == RESUMED_AT_ONCE {
                self.resuming.push(load);
                context.wake_at(context.now());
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
            let Some(PendingCall { token, source: Some((source, _)), is_in_feeds, .. }) =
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
            self.answer(context, call, answer);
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
    ) {
        let Some(entry) = self.entries.get_mut(&call) else { return };
        answer.fit(context.max_message_bytes(peer));
        let code = answer.code;
        let count = match code {
            AnswerCode::Credit => wire::split(&answer.message).map_or(0, |(_, items, _)| items),
            _ => entry.items,
        };
        entry.items = entry.items.wrapping_add((code == AnswerCode::Item).into());
        if code.is_final() {
            entry.observation.finish(|| answer.error());
            entry.deadline.inspect(|&deadline| _ = self.deadlines.remove(&(deadline, call)));
            self.entries.remove(&call);
        }
        let is_long = code == AnswerCode::Done && answer.message.len() > LONG_BYTES;
        let to = self.long_answers(context, peer).filter(|_| is_long).unwrap_or(peer);
        self.post(context, to, answer.numbered(number, count));
    }

    /// The channel that `peer` has asked for long results on, while that can be used.
    pub(super) fn long_answers(&self, context: &Context, peer: Peer) -> Option<Peer> {
        let first = self.channels.get(&peer).filter(|first| !first.is_closing)?;
        first.long_answers.filter(|&channel| context.check_peer(channel).is_ok())
    }

    /// Sends a late answer. A channel that has gone needs none.
    pub(super) fn post(&mut self, context: &mut Context, channel: Peer, message: Vec<u8>) {
        if message.len() > LONG_BYTES && context.check_peer(channel).is_ok() {
            self.channel(context, channel).load.note_message(message.len());
        }
        _ = context.enqueue(channel, LATE_ANSWER, message);
        self.charge_queue(context, channel);
    }

    /// Brings the charge for a channel's queue up to date, and has that done again as it drains.
    fn charge_queue(&mut self, context: &mut Context, channel: Peer) {
        let bytes = context.excess_bytes(channel);
        if bytes == 0 {
            self.backed_up.remove(&channel);
            return;
        }
        let charge = self.channel(context, channel).load.charge_unsent(bytes);
        let stalls_at = match self.backed_up.get(&channel) {
            Some(before) if before.charge.bytes <= bytes => before.stalls_at,
            _ => context.now() + STALL_TIME,
        };
        self.backed_up.insert(channel, Excess { charge, stalls_at });
        context.wake_on_room(channel);
        context.wake_at(stalls_at);
    }

    /// Ends the paused procedures of a client that has stopped, as other clients may need their locks.
    fn end_if_stalled(&mut self, context: &mut Context, channel: Peer) {
        let Some(excess) = self.backed_up.get_mut(&channel) else { return };
        if excess.stalls_at > context.now() {
            return;
        }
        excess.stalls_at = context.now() + STALL_TIME;
        for token in self.channel(context, channel).load.paused() {
            if !token.is_over() {
                let reason = "the client had much to read, and read nothing for 30 s";
                self.cut_short(context, token.key, Answer::failed(reason));
            }
        }
    }

    /// Ends a call without its procedure, and lets the service know.
    pub(super) fn cut_short(&mut self, context: &mut Context, call: CallKey, answer: Answer) {
        self.answer(context, call, answer);
        context.wake_at(context.now());
    }

    pub(super) fn on_credit_or_cancel(
        &mut self,
        context: &mut Context,
        call: CallKey,
        credit: u32,
    ) {
        let Some(entry) = self.entries.get(&call) else { return };
        if credit > 0 && self.channels.get(&call.0).is_some_and(|channel| channel.is_closing) {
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
        let Some(PendingCall { token, upload: Some(inbox), .. }) = self.entries.get(&call) else {
            return;
        };
        // At the limit itself new calls are refused, which usually keeps those under way below this.
        token.load.note_message(value.len());
        let is_overfull = token.load.is_overfull();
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
        let peer = returned.peer();
        let is_ours = returned.handler() == LATE_ANSWER.number();
        if let Some((number, word, _)) = wire::split(returned.bytes()).filter(|_| is_ours)
            && returned.failure() == Failure::Overloaded
            && returned.bytes().len() > HEADER_BYTES
        {
            // This fits one cell, which takes no memory to put together.
            let reason = "the caller had no memory for it";
            match AnswerCode::of(word) {
                AnswerCode::Item => self.cut_short(context, (peer, number), Answer::failed(reason)),
                AnswerCode::Done => {
                    self.post(context, peer, Answer::failed(reason).numbered(number, 0))
                }
                code => self.post(context, peer, Answer::bare(code).numbered(number, 0)),
            }
        }
        is_ours
    }
}
