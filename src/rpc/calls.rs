//! The caller's table of calls.
//!
//! A call's number is reused only when its ticket is gone *and* its final answer has come, so a
//! late answer can never be taken for another call's.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use serde::de::DeserializeOwned;

use super::codec;
use super::entry::{Callback, Extras, Inflow, MAX_CALLS, NO_PLACE, place};
use super::error::{Error, Result};
use super::mailbox::Mailbox;
use super::outbox::Outbox;
use super::wire::{
    self, ANSWER, AnswerCode, CREDIT_OR_CANCEL, ITEM_MASK, LATE_ANSWER, STREAM_CREDIT,
};
use crate::{Builder, Cause, Context, Event, Outcome, Peer, Returned, State};

type CallEntry = super::entry::CallEntry<Arc<TicketShared>>;

pub(super) struct Calls {
    entries: Vec<CallEntry>,
    /// The last place to have been freed, which leads to the others.
    free: u32,
    deadlines: BTreeSet<(Instant, u32)>,
    outbox: Outbox,
    /// Callbacks to run after the current change, and at the next wake-up.
    callbacks: Vec<Callback>,
    next_wake: Vec<Callback>,
    shared: Arc<TicketShared>,
}

/// All that a ticket needs besides its number, so that it fits two registers.
#[derive(Default)]
pub(super) struct TicketShared {
    key: OnceLock<State<Calls>>,
    /// The numbers of calls whose tickets were dropped.
    dropped: Mailbox<u32>,
}

impl TicketShared {
    /// A new reference to what tickets share of the table behind `key`, which must be the
    /// context's.
    #[inline(never)]
    pub fn of(key: State<Calls>, context: &Context) -> Arc<Self> {
        let shared = Arc::clone(&context[key].shared);
        shared.key.get_or_init(|| key);
        shared.dropped.attach(context);
        shared
    }

    #[inline(never)]
    pub fn abandon(self: Arc<Self>, number: u32) {
        self.dropped.put(number);
    }

    /// The table's key. [`Self::of`] has set it, so this does not wait.
    #[inline(always)]
    pub fn key(&self) -> State<Calls> {
        *self.key.wait()
    }
}

pub(super) fn install(builder: &mut Builder) -> State<Calls> {
    let key = builder.state(Calls {
        entries: Vec::new(),
        free: NO_PLACE,
        deadlines: BTreeSet::new(),
        outbox: Outbox::new(CREDIT_OR_CANCEL),
        callbacks: Vec::new(),
        next_wake: Vec::new(),
        shared: Arc::default(),
    });
    builder.on_reply(ANSWER, move |mut reply, message| {
        on_message(key, reply.peer(), &mut reply, message)
    });
    builder.on_request(LATE_ANSWER, move |mut request, message| {
        on_message(key, request.peer(), &mut request, message)
    });
    builder.intercept_returned(move |context, returned| {
        update(key, context, |calls, _| calls.on_returned(returned)).unwrap_or(false)
    });
    builder.on_wake(move |context| _ = update(key, context, Calls::on_wake));
    builder.on_event(move |context, event| {
        if let Event::Disconnected(peer, cause) = event {
            _ = update(key, context, |calls, _| calls.on_lost(peer, cause));
        }
    });
    key
}

/// The table is not borrowed for a whole run of answers, since each callback must follow its own.
#[inline(always)]
fn on_message(key: State<Calls>, peer: Peer, context: &mut Context, message: &[u8]) {
    let Some((number, word, value)) = wire::split(message) else { return };
    match context[key].open_entry(peer, number) {
        Some(entry) if word == 0 && entry.extras.is_none() && entry.is_held => {
            entry.set_result(value);
            (entry.is_open, entry.has_ended) = (false, true);
        }
        _ => on_other_message(key, peer, context, message),
    }
}

#[inline(never)]
fn on_other_message(key: State<Calls>, peer: Peer, context: &mut Context, message: &[u8]) {
    let Some((number, word, value)) = wire::split(message) else { return };
    if context[key].open_entry(peer, number).is_some() {
        _ = update(key, context, |calls, context| calls.on_answer(context, number, word, value));
    } else {
        super::log(
            log::Level::Warn,
            format_args!("a one-way call failed: {}", AnswerCode::of(word).error()),
        );
    }
}

/// Changes the table, and then runs the callbacks that became due, which may make new calls.
pub(super) fn update<R>(
    key: State<Calls>,
    context: &mut Context,
    change: impl FnOnce(&mut Calls, &mut Context) -> R,
) -> Result<R> {
    let (outcome, callbacks) = context.with_state(key, |calls, context| {
        (change(calls, context), std::mem::take(&mut calls.callbacks))
    })?;
    for callback in callbacks {
        // The panic hook has reported it, and the other callbacks must still run.
        let _ = catch_unwind(AssertUnwindSafe(|| callback(context)));
    }
    Ok(outcome)
}

impl Calls {
    /// Enters a call. Returns its number, and a spare reference for its ticket if there is one.
    #[inline(always)]
    pub fn open(&mut self, peer: Peer, procedure: u32) -> Result<(u32, Option<Arc<TicketShared>>)> {
        if self.free == NO_PLACE {
            self.add_place(peer);
        }
        let Some(entry) = self.entries.get_mut(self.free as usize) else { return Err(Error::Busy) };
        self.free = entry.next_free;
        (entry.peer, entry.procedure, entry.is_open, entry.is_held) = (peer, procedure, true, true);
        Ok((entry.number, entry.spare_shared.take()))
    }

    #[cold]
    fn add_place(&mut self, peer: Peer) {
        if self.entries.len() == MAX_CALLS {
            return;
        }
        let number = self.entries.len() as u32;
        self.free = number;
        self.entries.push(CallEntry::new(number, peer));
    }

    /// Takes back a call that could not be sent.
    pub fn withdraw(&mut self, number: u32) {
        self.entries[place(number)].is_open = false;
        self.release(number);
    }

    fn extras(&mut self, number: u32) -> &mut Extras {
        self.entries[place(number)].extras.get_or_insert_default()
    }

    pub fn set_deadline(&mut self, number: u32, deadline: Instant) {
        self.extras(number).deadline = Some(deadline);
        self.deadlines.insert((deadline, number));
    }

    pub fn set_stream(&mut self, number: u32) {
        self.extras(number).stream = Some(Inflow::default());
    }

    /// Has `callback` run once the call [is ready](Self::is_ready), after any that is set already.
    pub fn set_callback(&mut self, number: u32, callback: Callback) {
        if self.is_ready(number) {
            // Not on the spot: the caller may hold state that it needs, or be retrying in a loop.
            self.next_wake.push(callback);
            return self.shared.dropped.wake();
        }
        let slot = &mut self.extras(number).callback;
        *slot = Some(match slot.take() {
            Some(earlier) => Box::new(|context| (earlier(context), callback(context)).1),
            None => callback,
        });
    }

    #[inline]
    fn held_entry(&self, number: u32) -> Option<&CallEntry> {
        self.entries.get(place(number)).filter(|entry| entry.number == number && entry.is_held)
    }

    #[inline(always)]
    fn open_entry(&mut self, peer: Peer, number: u32) -> Option<&mut CallEntry> {
        self.entries
            .get_mut(place(number))
            .filter(|entry| entry.is_open && (entry.number, entry.peer) == (number, peer))
    }

    /// Whether there is a result, an item or an error to take.
    #[inline]
    pub fn is_ready(&self, number: u32) -> bool {
        self.held_entry(number).is_none_or(|entry| {
            entry.has_ended
                || entry
                    .extras
                    .iter()
                    .flat_map(|extras| &extras.stream)
                    .any(|stream| !stream.items.is_empty())
        })
    }

    /// Whether the call has ended, for its ticket.
    #[inline(always)]
    pub fn has_ended(&self, number: u32) -> bool {
        self.entries[place(number)].has_ended
    }

    /// Takes the result of a call that has ended, and releases it with its ticket's reference.
    #[inline(always)]
    pub fn take<R: DeserializeOwned>(
        &mut self,
        number: u32,
        shared: Option<Arc<TicketShared>>,
    ) -> Result<R> {
        let entry = &mut self.entries[place(number)];
        if entry.has_ended
            && entry.extras.is_none()
            && let Some(value) = codec::decode(entry.short_result())
        {
            entry.spare_shared = shared;
            entry.vacate(&mut self.free);
            return Ok(value);
        }
        self.take_unusual(number)
    }

    #[inline(never)]
    fn take_unusual<R: DeserializeOwned>(&mut self, number: u32) -> Result<R> {
        let entry = &mut self.entries[place(number)];
        let result = entry.take_verdict().unwrap_or(Err(Error::Cancelled)).and_then(|()| {
            let long = entry.extras.as_ref().and_then(|extras| extras.long_result.as_deref());
            codec::decode(long.unwrap_or(entry.short_result())).ok_or(Error::BadResult)
        });
        self.release(number);
        result
    }

    /// Takes the next item of a stream that is ready. An error is given once, and then the end.
    pub fn take_item<T: DeserializeOwned>(
        &mut self,
        context: &mut Context,
        number: u32,
    ) -> Result<Option<T>> {
        let Some(peer) = self.held_entry(number).map(|entry| entry.peer) else {
            return Err(Error::Cancelled);
        };
        let stream = self.extras(number).stream.get_or_insert_default();
        let Some(item) = stream.items.pop_front() else {
            return self.entries[place(number)].take_verdict().unwrap_or(Ok(())).map(|()| None);
        };
        stream.read = (stream.read + 1) % (STREAM_CREDIT / 2);
        if stream.read == 0 && self.entries[place(number)].is_open {
            self.outbox.send(context, peer, &wire::header(number, STREAM_CREDIT / 2));
        }
        codec::decode(&item).map(Some).ok_or(Error::BadResult)
    }

    /// Lets go of the ticket's hold on a call.
    pub fn release(&mut self, number: u32) {
        self.entries[place(number)].is_held = false;
        self.recycle_if_done(number);
    }

    fn recycle_if_done(&mut self, number: u32) {
        let entry = &mut self.entries[place(number)];
        if entry.is_open || entry.is_held {
            return;
        }
        if let Some(deadline) = entry.extras.take().and_then(|extras| extras.deadline) {
            self.deadlines.remove(&(deadline, number));
        }
        entry.vacate(&mut self.free);
    }

    /// Ends a call for the caller, unless it has ended.
    fn conclude(&mut self, number: u32, verdict: Result<()>) {
        let entry = &mut self.entries[place(number)];
        if let (false, Err(error)) = (std::mem::replace(&mut entry.has_ended, true), verdict) {
            entry.extras.get_or_insert_default().error = Some(error);
        }
        self.callbacks.extend(entry.extras.as_mut().and_then(|extras| extras.callback.take()));
    }

    /// Ends a call with its final answer.
    pub fn close(&mut self, number: u32, verdict: Result<()>) {
        self.conclude(number, verdict);
        self.entries[place(number)].is_open = false;
        self.recycle_if_done(number);
    }

    /// Ends a call for the caller, and asks the server to stop.
    pub fn abort(&mut self, context: &mut Context, number: u32, error: Error) {
        let Some(entry) = self.entries.get(place(number)) else { return };
        if entry.number == number && entry.is_open && !entry.has_ended {
            self.outbox.send(context, entry.peer, &wire::header(number, 0));
            self.conclude(number, Err(error));
        }
    }

    fn on_answer(&mut self, context: &mut Context, number: u32, word: u32, value: &[u8]) {
        let entry = &mut self.entries[place(number)];
        let is_wanted = !entry.has_ended;
        let stream = entry.extras.as_mut().and_then(|extras| extras.stream.as_mut());
        // A wrong count means that an item was refused on its way here.
        let stream = stream.map(|stream| {
            Some(stream).filter(|stream| stream.received & ITEM_MASK == word & ITEM_MASK)
        });
        match (AnswerCode::of(word), stream) {
            (AnswerCode::Item, Some(Some(stream)))
                if is_wanted && stream.items.len() < STREAM_CREDIT as usize =>
            {
                stream.items.push_back(value.to_vec());
                stream.received = stream.received.wrapping_add(1);
                let callback = self.extras(number).callback.take();
                self.callbacks.extend(callback);
            }
            (AnswerCode::Item, _) => self.abort(context, number, Error::BadResult),
            (AnswerCode::End, Some(Some(_))) => self.close(number, Ok(())),
            (AnswerCode::Done, None) => {
                entry.set_result(value);
                self.close(number, Ok(()));
            }
            (status, _) => self.close(number, Err(status.error())),
        }
    }

    fn on_returned(&mut self, returned: &Returned) -> bool {
        let number = wire::split(returned.bytes()).map_or(wire::ONE_WAY, |(number, ..)| number);
        let is_call = self
            .open_entry(returned.peer(), number)
            .is_some_and(|entry| entry.procedure == returned.handler());
        if is_call {
            self.close(number, Err(Error::of_returned(returned)));
        }
        is_call || returned.handler() == CREDIT_OR_CANCEL.number()
    }

    fn on_lost(&mut self, peer: Peer, cause: Cause) {
        for place in 0..self.entries.len() {
            let number = self.entries[place].number;
            if self.open_entry(peer, number).is_some() {
                self.close(number, Err(Error::PeerLost { cause, outcome: Outcome::MayHaveRun }));
            }
        }
    }

    pub fn on_wake(&mut self, context: &mut Context) {
        self.callbacks.append(&mut self.next_wake);
        for number in self.shared.dropped.take() {
            // A dropped call runs on, but nobody is left to give a stream credit.
            if self.entries[place(number)]
                .extras
                .as_ref()
                .is_some_and(|extras| extras.stream.is_some())
            {
                self.abort(context, number, Error::Cancelled);
            }
            self.release(number);
        }
        while let Some(&(deadline, number)) = self.deadlines.first() {
            if deadline > context.now() {
                context.wake_at(deadline);
                break;
            }
            self.deadlines.pop_first();
            self.abort(context, number, Error::TimedOut);
        }
        self.outbox.retry(context);
    }
}
