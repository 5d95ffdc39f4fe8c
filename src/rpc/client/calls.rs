//! An endpoint's calls to others, from when they are made until they have ended.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use super::backlog::Backlog;
use super::entry::{Callback, Entry};
use super::one_way::OneWayCalls;
use super::remote::{Note, Remote};
use super::table::CallTable;
use crate::rpc::codec::Decoder;
use crate::rpc::error::{Error, Result};
use crate::rpc::inbox::Inbox;
use crate::rpc::intercept::Interceptors;
use crate::rpc::wire::{self, CREDIT_OR_CANCEL};
use crate::unwind::shielded;
use crate::{Context, Peer, State};

pub(in crate::rpc) struct Calls {
    pub(super) table: CallTable,
    pub(super) backlog: Backlog,
    pub(super) one_way: OneWayCalls,
    pub interceptors: Interceptors,
    pub(super) deadlines: BTreeSet<(Instant, u32)>,
    /// Callbacks that [`update`] runs when the current change is complete.
    pub(super) callbacks: Vec<Callback>,
    /// Callbacks that run at the next wake-up.
    next_wake: Vec<Callback>,
    /// The peers that are being closed, each with the inbox of a ping that ends when the peer's
    /// last answers have come.
    pub(super) closing: BTreeMap<Peer, Arc<Inbox>>,
    /// The procedures that have had late answers. Such an answer can overtake the confirmation of its
    /// request, which then comes back if the peer is lost, though the call has ended.
    pub(super) answered_late: BTreeSet<u32>,
    /// Changes whenever a call ends, so that a wait for any of many can skip its search.
    pub(super) endings: u32,
    remote: Arc<Remote>,
}

/// Changes the calls, and then runs the callbacks that became due, which may make new ones.
pub(in crate::rpc) fn update<R>(
    key: State<Calls>,
    context: &mut Context,
    change: impl FnOnce(&mut Calls, &mut Context) -> R,
) -> Result<R> {
    let (outcome, callbacks) = context.with_state(key, |calls, context| {
        (change(calls, context), std::mem::take(&mut calls.callbacks))
    })?;
    for callback in callbacks {
        shielded(|| callback(context));
    }
    Ok(outcome)
}

impl Calls {
    pub(super) fn new() -> Self {
        Self {
            table: CallTable::new(),
            backlog: Backlog::default(),
            one_way: OneWayCalls::default(),
            interceptors: Interceptors::default(),
            deadlines: BTreeSet::new(),
            callbacks: Vec::new(),
            next_wake: Vec::new(),
            closing: BTreeMap::new(),
            answered_late: BTreeSet::new(),
            endings: 0,
            remote: Arc::default(),
        }
    }

    /// A new reference to the remote of the calls behind `key`, which must be the context's.
    #[inline(never)]
    pub fn remote(key: State<Self>, context: &Context) -> Arc<Remote> {
        let remote = Arc::clone(&context[key].remote);
        remote.key.get_or_init(|| key);
        remote.notes.attach(|| context.waker());
        remote
    }

    /// Has notes wake `waker`, in place of the endpoint's own. Call this before any call is made.
    #[cfg(feature = "tokio")]
    pub fn attach(&self, waker: std::task::Waker) {
        self.remote.notes.attach(|| waker);
    }

    /// Whether a call that has no timeout or metadata can go straight to its peer's batch.
    #[inline(always)]
    pub(super) fn is_plain(&self) -> bool {
        self.backlog.is_empty() && self.interceptors.is_empty()
    }

    /// Whether every call and note has been posted.
    pub fn has_posted_all(&self) -> bool {
        self.backlog.is_empty() && !self.remote.notes.has_items()
    }

    /// The entry of a call that is known to be open or held.
    #[inline(always)]
    pub(super) fn entry(&mut self, number: u32) -> &mut Entry {
        self.table.get_mut(number).expect("a call stays in the table while it is open or held")
    }

    /// The open call that fills `inbox`.
    pub(super) fn entry_of(&mut self, inbox: &Arc<Inbox>) -> Option<&mut Entry> {
        let entry = self.table.get_mut(inbox.number())?;
        Arc::ptr_eq(entry.inbox.as_ref()?, inbox).then_some(entry)
    }

    /// Has `callback` run at the next change of the call `number`, after any that is set already.
    /// Without a number, it runs at the next wake-up: the caller may hold state that it needs, or
    /// be retrying in a loop.
    pub(super) fn set_callback(&mut self, number: Option<u32>, callback: Callback) {
        let Some(number) = number else {
            self.next_wake.push(callback);
            return self.remote.notes.wake();
        };
        let slot = &mut self.entry(number).extras().callback;
        *slot = Some(match slot.take() {
            Some(earlier) => Box::new(|context| {
                shielded(|| earlier(context));
                callback(context)
            }),
            None => callback,
        });
    }

    /// Whether the call of a ticket has ended.
    #[inline(always)]
    pub(super) fn has_ended(&self, number: u32) -> bool {
        self.table.get(number).is_none_or(|entry| entry.has_ended)
    }

    /// Takes the result of a ticket's call and releases it, if that is short and has come.
    #[inline(always)]
    pub(super) fn take_plain<R>(
        &mut self,
        number: u32,
        decode: Decoder<R>,
        remote: &mut Option<Arc<Remote>>,
    ) -> Option<R> {
        let entry = self.table.get_mut(number).filter(|it| it.has_ended && it.extras.is_none())?;
        let value = decode(entry.short_result()).ok()?;
        entry.is_held = false;
        entry.spare_remote = remote.take();
        self.table.vacate(number);
        Some(value)
    }

    /// Takes the result of any ticket's call that has ended, and releases it.
    #[inline(never)]
    pub(super) fn take<R>(&mut self, number: u32, decode: Decoder<R>) -> Result<R> {
        let entry = self.entry(number);
        debug_assert!(entry.has_ended);
        let extras = entry.extras();
        let error = extras.error.take();
        let long = extras.long_result.take();
        let bytes = long.unwrap_or_else(|| entry.short_result().to_vec());
        self.release(number);
        error.map_or(Ok(()), Err)?;
        decode(&bytes).map_err(Error::invalid_result)
    }

    /// Lets go of the ticket's hold on a call.
    pub(super) fn release(&mut self, number: u32) {
        self.entry(number).is_held = false;
        self.recycle_if_done(number);
    }

    fn recycle_if_done(&mut self, number: u32) {
        let entry = self.entry(number);
        if entry.is_free() {
            entry.extras = None;
            self.table.vacate(number);
        }
    }

    /// Ends a call for the caller, unless it has ended. A result is `Some`, and a stream's end
    /// `None`.
    fn conclude(&mut self, number: u32, verdict: Result<Option<&[u8]>>) {
        let entry = self.entry(number);
        if std::mem::replace(&mut entry.has_ended, true) {
            return;
        }
        let mut callback = None;
        let mut deadline = None;
        if let Some(extras) = &mut entry.extras {
            extras.observation.finish_with(verdict.as_ref().err());
            callback = extras.callback.take();
            deadline = extras.deadline;
        }
        match (entry.inbox.take(), verdict) {
            (Some(inbox), verdict) => inbox.end(verdict),
            (None, Ok(value)) => entry.set_result(value.unwrap_or_default()),
            (None, Err(error)) => entry.extras().error = Some(error),
        }
        if let Some(deadline) = deadline {
            self.deadlines.remove(&(deadline, number));
        }
        if let Some(callback) = callback {
            self.callbacks.push(callback);
        }
        self.endings = self.endings.wrapping_add(1);
    }

    /// Ends a call with its final answer, or because it will have none.
    pub(super) fn close(&mut self, number: u32, verdict: Result<Option<&[u8]>>) {
        if wire::is_one_way(number) {
            self.end_one_way(number, verdict.as_ref().err());
        }
        self.conclude(number, verdict);
        let entry = self.entry(number);
        entry.is_open = false;
        if let Some(key) = entry.extras.as_mut().and_then(|extras| extras.queued_as.take()) {
            let peer = entry.peer;
            self.backlog.remove(peer, key);
        }
        self.recycle_if_done(number);
    }

    /// Has a one-way call come back if it has failed.
    fn end_one_way(&mut self, number: u32, error: Option<&Error>) {
        let entry = self.entry(number);
        let peer = entry.peer;
        let was_sent = entry.extras().queued_as.is_none();
        if let Some(returned) = self.one_way.end(peer, number, was_sent, error) {
            self.callbacks.push(Box::new(|context| context.return_request(returned)));
        }
    }

    /// Ends a call for the caller, and asks the server to stop.
    pub(super) fn abort(&mut self, context: &mut Context, number: u32, error: Error) {
        let Some(entry) = self.table.get_mut(number).filter(|it| it.is_open && !it.has_ended)
        else {
            return;
        };
        if entry.extras().queued_as.is_some() {
            return self.close(number, Err(error));
        }
        let peer = entry.peer;
        send_credit_or_cancel(context, peer, number, 0);
        self.conclude(number, Err(error));
    }

    /// How many calls to `peer` have not ended, pings aside.
    #[cfg(feature = "tokio")]
    pub fn under_way(&mut self, peer: Peer) -> usize {
        let is_counted = |entry: &&Entry| {
            !entry.has_ended && entry.procedure != crate::rpc::procedure::PING.id.number()
        };
        let numbers = self.table.open_calls(peer);
        numbers.into_iter().filter_map(|number| self.table.get(number)).filter(is_counted).count()
    }

    /// Gives up those calls to `peer` that can be made again at another server, as this one does not poll.
    #[cfg(feature = "tokio")]
    pub fn move_from(&mut self, context: &mut Context, peer: Peer) {
        for number in self.table.open_calls(peer) {
            if self.entry(number).inbox.as_ref().is_some_and(|inbox| inbox.is_movable()) {
                let cause = crate::Cause::NotPolling;
                let outcome = crate::Outcome::MayHaveRun;
                self.abort(context, number, Error::PeerLost { cause, outcome });
            }
        }
    }

    pub(super) fn on_wake(&mut self, context: &mut Context) {
        self.callbacks.append(&mut self.next_wake);
        while let Some(&(deadline, number)) = self.deadlines.first()
            && deadline <= context.now()
        {
            debug_assert!(!self.has_ended(number), "a call's deadline is removed when it ends");
            self.abort(context, number, Error::TimedOut);
        }
        for peer in self.backlog.peers() {
            self.post_backlog(context, peer);
        }
        self.read_notes(context);
        self.deadlines.first().inspect(|&&(deadline, _)| context.wake_at(deadline));
    }

    pub fn read_notes(&mut self, context: &mut Context) {
        if self.remote.notes.has_items() {
            self.act_on(context, self.remote.notes.take().into_iter());
        }
    }

    /// Moves all notes to the empty list `notes`, for a caller that will [act on](Self::act_on) them.
    #[cfg(feature = "tokio")]
    pub fn take_notes(&self, notes: &mut Vec<Note>) {
        self.remote.notes.swap(notes);
    }

    pub fn act_on(&mut self, context: &mut Context, notes: impl Iterator<Item = Note>) {
        for note in notes {
            match note {
                Note::Dropped(number) => self.release(number),
                Note::Credit(inbox, items) => {
                    if let Some(&mut Entry { peer, number, .. }) = self.entry_of(&inbox) {
                        send_credit_or_cancel(context, peer, number, items);
                    }
                }
                Note::Cancel(inbox) => {
                    if self.entry_of(&inbox).is_some() {
                        self.abort(context, inbox.number(), Error::Cancelled);
                    }
                }
                #[cfg(feature = "tokio")]
                Note::Order(order, arguments) => self.submit_to_inbox(context, order, arguments),
                #[cfg(feature = "tokio")]
                Note::Upload(inbox, item) => self.upload(context, &inbox, item),
            }
        }
    }
}

/// A `credit` of 0 cancels the call. A peer that has gone needs neither.
fn send_credit_or_cancel(context: &mut Context, peer: Peer, number: u32, credit: u32) {
    _ = context.enqueue(peer, CREDIT_OR_CANCEL, [&wire::header(number, credit)[..]]);
}

impl Drop for Calls {
    fn drop(&mut self) {
        self.remote.notes.close();
    }
}
