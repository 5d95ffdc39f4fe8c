//! The caller's table of calls.
//!
//! A call's number is reused only when its ticket is gone *and* its final answer has come, so a
//! late answer can never be taken for another call's.

use std::collections::{BTreeSet, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use serde::de::DeserializeOwned;

use super::codec;
use super::error::{Error, Result};
use super::mailbox::Mailbox;
use super::outbox::Outbox;
use super::wire::{self, ANSWER, ITEM_MASK, LATE_ANSWER, STEER, STREAM_CREDIT, Status};
use crate::{Builder, Cause, Context, Event, Outcome, Peer, Returned, State};

/// The low bits of a call's number are its place. The rest count reuses, against a late `STEER`.
const PLACE_BITS: u32 = 22;
const MAX_CALLS: usize = (1 << PLACE_BITS) - 1;
/// The capacity that a place keeps for its next result.
const KEPT_BYTES: usize = 64;

pub(super) type Callback = Box<dyn FnOnce(&mut Context) + Send>;

struct Entry {
    number: u32,
    peer: Peer,
    procedure: u32,
    /// The server has yet to give its final answer.
    is_open: bool,
    /// A ticket still refers to the call.
    is_held: bool,
    /// How the call ended for the caller, which can be before the server knows.
    verdict: Option<Result<(), Box<Error>>>,
    result: Vec<u8>,
    extras: Option<Box<Extras>>,
}

/// What a plain call does not have.
#[derive(Default)]
struct Extras {
    deadline: Option<Instant>,
    callback: Option<Callback>,
    stream: Option<Inflow>,
}

#[derive(Default)]
struct Inflow {
    items: VecDeque<Vec<u8>>,
    received: u32,
    /// Items read since credit was last given.
    read: u32,
}

pub(super) struct Calls {
    entries: Vec<Entry>,
    free: Vec<u32>,
    deadlines: BTreeSet<(Instant, u32)>,
    outbox: Outbox,
    /// Callbacks to run after the current change, and at the next wake-up.
    callbacks: Vec<Callback>,
    next_wake: Vec<Callback>,
    /// The numbers of calls whose tickets were dropped.
    pub dropped: Arc<Mailbox<u32>>,
    /// The call being encoded.
    pub message: Vec<u8>,
}

#[inline]
fn place(number: u32) -> usize {
    number as usize & MAX_CALLS
}

pub(super) fn install(builder: &mut Builder) -> State<Calls> {
    let key = builder.state(Calls {
        entries: Vec::new(),
        free: Vec::new(),
        deadlines: BTreeSet::new(),
        outbox: Outbox::new(STEER),
        callbacks: Vec::new(),
        next_wake: Vec::new(),
        dropped: Arc::default(),
        message: Vec::new(),
    });
    builder.on_reply(ANSWER, move |mut reply, message| {
        on_answer(key, reply.peer(), &mut reply, message)
    });
    builder.on_request(LATE_ANSWER, move |mut request, message| {
        on_answer(key, request.peer(), &mut request, message)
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

#[inline]
fn on_answer(key: State<Calls>, peer: Peer, context: &mut Context, message: &[u8]) {
    let (Some((number, word, value)), Ok(calls)) = (wire::split(message), context.state_mut(key))
    else {
        return;
    };
    match calls.open_entry(peer, number) {
        Some(entry)
            if word == 0 && entry.extras.is_none() && entry.is_held && entry.verdict.is_none() =>
        {
            entry.result.extend_from_slice(value);
            (entry.is_open, entry.verdict) = (false, Some(Ok(())));
        }
        Some(_) => {
            _ = update(key, context, |calls, context| calls.on_answer(context, number, word, value))
        }
        None => log::warn!("a one-way call failed: {}", Status::of(word).error()),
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
    /// Enters a call, and returns its number.
    #[inline(always)]
    pub fn open(&mut self, peer: Peer, procedure: u32) -> Result<u32> {
        if let Some(number) = self.free.pop() {
            let entry = &mut self.entries[place(number)];
            (entry.peer, entry.procedure, entry.is_open, entry.is_held) =
                (peer, procedure, true, true);
            return Ok(number);
        }
        if self.entries.len() == MAX_CALLS {
            return Err(Error::Busy);
        }
        let number = self.entries.len() as u32;
        self.entries.push(Entry {
            number,
            peer,
            procedure,
            is_open: true,
            is_held: true,
            verdict: None,
            result: Vec::new(),
            extras: None,
        });
        Ok(number)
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
            return self.dropped.wake();
        }
        let slot = &mut self.extras(number).callback;
        *slot = Some(match slot.take() {
            Some(earlier) => Box::new(|context| (earlier(context), callback(context)).1),
            None => callback,
        });
    }

    #[inline]
    fn held_entry(&self, number: u32) -> Option<&Entry> {
        self.entries.get(place(number)).filter(|entry| entry.number == number && entry.is_held)
    }

    #[inline]
    fn open_entry(&mut self, peer: Peer, number: u32) -> Option<&mut Entry> {
        self.entries
            .get_mut(place(number))
            .filter(|entry| entry.is_open && (entry.number, entry.peer) == (number, peer))
    }

    /// Whether there is a result, an item or an error to take.
    #[inline]
    pub fn is_ready(&self, number: u32) -> bool {
        self.held_entry(number).is_none_or(|entry| {
            entry.verdict.is_some()
                || entry
                    .extras
                    .iter()
                    .flat_map(|extras| &extras.stream)
                    .any(|stream| !stream.items.is_empty())
        })
    }

    /// Takes the result of a call that is ready, and releases it.
    #[inline(always)]
    pub fn take<R: DeserializeOwned>(&mut self, number: u32) -> Result<R> {
        let entry = &mut self.entries[place(number)];
        let result = match entry.verdict.take() {
            Some(Ok(())) => match codec::decode(&entry.result) {
                Some(value) => Ok(value),
                None => Err(Error::BadResult),
            },
            Some(Err(error)) => Err(*error),
            None => Err(Error::Cancelled),
        };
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
            let verdict = self.entries[place(number)].verdict.replace(Ok(()));
            return verdict.unwrap_or(Ok(())).map(|()| None).map_err(|error| *error);
        };
        stream.read = (stream.read + 1) % (STREAM_CREDIT / 2);
        if stream.read == 0 && self.entries[place(number)].is_open {
            self.outbox.send(context, peer, &wire::header(number, STREAM_CREDIT / 2));
        }
        codec::decode(&item).map(Some).ok_or(Error::BadResult)
    }

    /// Lets go of the ticket's hold on a call.
    #[inline]
    pub fn release(&mut self, number: u32) {
        self.entries[place(number)].is_held = false;
        self.recycle_if_done(number);
    }

    #[inline]
    fn recycle_if_done(&mut self, number: u32) {
        let entry = &mut self.entries[place(number)];
        if entry.is_open || entry.is_held {
            return;
        }
        if let Some(deadline) = entry.extras.take().and_then(|extras| extras.deadline) {
            self.deadlines.remove(&(deadline, number));
        }
        entry.verdict = None;
        entry.result.clear();
        if entry.result.capacity() > KEPT_BYTES {
            entry.result = Vec::new();
        }
        entry.number = number.wrapping_add(1 << PLACE_BITS);
        self.free.push(entry.number);
    }

    /// Ends a call for the caller, unless it has ended.
    fn conclude(&mut self, number: u32, verdict: Result<()>) {
        let entry = &mut self.entries[place(number)];
        entry.verdict.get_or_insert(verdict.map_err(Box::new));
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
        if entry.number == number && entry.is_open && entry.verdict.is_none() {
            self.outbox.send(context, entry.peer, &wire::header(number, 0));
            self.conclude(number, Err(error));
        }
    }

    fn on_answer(&mut self, context: &mut Context, number: u32, word: u32, value: &[u8]) {
        let entry = &mut self.entries[place(number)];
        let is_wanted = entry.verdict.is_none();
        let stream = entry.extras.as_mut().and_then(|extras| extras.stream.as_mut());
        // A wrong count means that an item was refused on its way here.
        let stream = stream.map(|stream| {
            Some(stream).filter(|stream| stream.received & ITEM_MASK == word & ITEM_MASK)
        });
        match (Status::of(word), stream) {
            (Status::Item, Some(Some(stream)))
                if is_wanted && stream.items.len() < STREAM_CREDIT as usize =>
            {
                stream.items.push_back(value.to_vec());
                stream.received = stream.received.wrapping_add(1);
                let callback = self.extras(number).callback.take();
                self.callbacks.extend(callback);
            }
            (Status::Item, _) => self.abort(context, number, Error::BadResult),
            (Status::End, Some(Some(_))) => self.close(number, Ok(())),
            (Status::Done, None) => {
                entry.result.extend_from_slice(value);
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
        is_call || returned.handler() == STEER.number()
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
        for number in self.dropped.take() {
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
