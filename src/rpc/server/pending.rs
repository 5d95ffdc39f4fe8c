//! The server's table of calls that have not been answered yet.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use super::load::{Charge, Load, ServerLoad};
use super::token::{CallKey, ItemSource, ReplyHandle, Token};
use crate::rpc::answer::Answer;
use crate::rpc::error::Error;
use crate::rpc::inbox::Inbox;
use crate::rpc::intercept::{Interceptor, Interceptors, Observation};
use crate::rpc::procedure::Procedure;
use crate::rpc::window::Window;
use crate::rpc::wire::{AnswerCode, ONE_WAY};
use crate::unwind::shielded;
use crate::{Context, Peer};

pub(in crate::rpc) struct Pending {
    pub(super) entries: BTreeMap<CallKey, PendingCall>,
    pub(super) deadlines: BTreeSet<(Instant, CallKey)>,
    /// The fed streams that may be able to send, which take turns.
    pub(super) feeds: VecDeque<CallKey>,
    pub(super) channels: BTreeMap<Peer, Channel>,
    pub load: Arc<ServerLoad>,
    pub(super) backed_up: BTreeMap<Peer, Excess>,
    /// The connections that have room again, and calls that may not have been woken yet.
    pub(super) resuming: Vec<Arc<Load>>,
    pub(super) interceptors: Interceptors,
    /// All that the endpoint serves.
    pub procedures: Vec<&'static Procedure>,
    pub(super) is_draining: bool,
    /// Whether there is no interceptor and no draining. It is all that `serve_fn`'s fast path
    /// reads of this table.
    pub(super) is_plain: Arc<AtomicBool>,
}

pub(super) struct PendingCall {
    pub token: Arc<Token>,
    pub deadline: Option<Instant>,
    pub observation: Observation,
    /// How many items it has sent.
    pub items: u32,
    /// The iterator that feeds its stream, and the charge for the call while that is held.
    pub source: Option<(ItemSource, Charge)>,
    pub is_in_feeds: bool,
    pub upload: Option<Arc<Inbox>>,
}

impl Drop for PendingCall {
    fn drop(&mut self) {
        self.token.end();
        self.upload.iter().for_each(|inbox| inbox.end(Err(Error::Cancelled)));
        shielded(|| self.source = None);
    }
}

/// The answers that wait in a channel's queue, beyond what that usually holds.
pub(super) struct Excess {
    pub charge: Charge,
    /// When its client will have taken none of them for too long.
    pub stalls_at: Instant,
}

pub(super) struct Channel {
    /// That of its connection.
    pub load: Arc<Load>,
    /// The channel that it wants long results on.
    pub long_answers: Option<Peer>,
    /// It is about to be closed, after which no late answer can be sent.
    pub is_closing: bool,
}

/// The keys of all the calls of `peer`.
pub(super) fn calls_of(peer: Peer) -> RangeInclusive<CallKey> {
    (peer, 0)..=(peer, u32::MAX)
}

impl Pending {
    pub(super) fn new() -> Self {
        Self {
            entries: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            feeds: VecDeque::new(),
            channels: BTreeMap::new(),
            load: ServerLoad::new(),
            backed_up: BTreeMap::new(),
            resuming: Vec::new(),
            interceptors: Interceptors::default(),
            procedures: Vec::new(),
            is_draining: false,
            is_plain: Arc::new(true.into()),
        }
    }

    pub fn intercept(&mut self, interceptor: impl Interceptor) {
        self.interceptors.add(interceptor);
        self.is_plain.store(false, Ordering::Relaxed);
    }

    /// Sets the interceptors, and has answers wake `waker` in place of the endpoint's own. Call this
    /// before any call is served.
    #[cfg(feature = "tokio")]
    pub fn attach(&mut self, waker: std::task::Waker, interceptors: Interceptors) {
        self.load.mailbox.attach(|| waker);
        self.is_plain.store(interceptors.is_empty(), Ordering::Relaxed);
        self.interceptors = interceptors;
    }

    pub fn start_draining(&mut self) {
        self.is_draining = true;
        self.is_plain.store(false, Ordering::Relaxed);
    }

    /// Whether every answer that has been given has been posted.
    pub fn has_posted_all(&self) -> bool {
        self.backed_up.is_empty() && !self.load.mailbox.has_items()
    }

    /// Whether every call has been answered.
    pub fn is_drained(&self) -> bool {
        self.entries.is_empty() && self.has_posted_all()
    }

    /// What the server holds for a connection, if it has held anything.
    #[cfg(feature = "tokio")]
    pub fn load_of(&self, connection: Peer) -> Option<&Load> {
        self.channels.get(&connection).map(|channel| &*channel.load)
    }

    /// The record of a channel that is connected.
    pub(super) fn channel(&mut self, context: &Context, peer: Peer) -> &mut Channel {
        if !self.channels.contains_key(&peer) {
            let load = match context.connection_of(peer).filter(|&first| first != peer) {
                Some(first) => Arc::clone(&self.channel(context, first).load),
                None => Load::new(&self.load),
            };
            self.channels.insert(peer, Channel { load, long_answers: None, is_closing: false });
        }
        self.channels.get_mut(&peer).expect("it has just been added")
    }

    /// Makes the token for a call that may be answered later, or the answer that refuses it. Its stream
    /// may have `max_items` unread.
    pub fn reserve(
        &mut self,
        context: &mut Context,
        key @ (peer, _): CallKey,
        max_items: usize,
    ) -> Result<Arc<Token>, Answer> {
        if self.load.mailbox.has_items() {
            self.read_mailbox(context);
        }
        self.load.mailbox.attach(|| context.waker());
        let is_in_use = self.entries.contains_key(&key);
        let Channel { load, is_closing, .. } = self.channel(context, peer);
        if *is_closing {
            return Err(Answer::draining());
        } else if is_in_use || load.is_full() {
            return Err(Answer::bare(AnswerCode::Busy));
        }
        let load = Arc::clone(load);
        let window = Window::new(max_items);
        Ok(Arc::new(Token {
            load,
            key,
            window,
            is_over: false.into(),
            is_stopped: false.into(),
            is_paused: false.into(),
        }))
    }

    /// Enters a call whose token has just been [reserved](Self::reserve). The server keeps `kept_bytes`
    /// of its request.
    pub fn enter(
        &mut self,
        context: &mut Context,
        token: Arc<Token>,
        kept_bytes: usize,
        deadline: Option<Instant>,
        observation: Observation,
        upload: Option<Arc<Inbox>>,
    ) -> ReplyHandle {
        let key = token.key;
        if let Some(inbox) = &upload {
            inbox.count_in(token.load.unread());
        }
        if let Some(deadline) = deadline {
            self.deadlines.insert((deadline, key));
            context.wake_at(deadline);
        }
        let handle = ReplyHandle::new(Arc::clone(&token), kept_bytes);
        let items = 0;
        let source = None;
        let is_in_feeds = false;
        let call = PendingCall { token, deadline, observation, items, source, is_in_feeds, upload };
        let earlier = self.entries.insert(key, call);
        debug_assert!(earlier.is_none(), "`reserve` refuses a number that is in use");
        handle
    }

    /// Ends all calls, for a server whose time to drain has run out. Returns how many there were.
    pub fn cut_all_short(&mut self, context: &mut Context) -> usize {
        self.read_mailbox(context);
        let calls = self.entries.len();
        while let Some((&call, _)) = self.entries.first_key_value() {
            self.cut_short(context, call, Answer::failed("the server stopped before it ended"));
        }
        calls
    }

    /// Cancels the calls of a peer that has gone. One-way calls run on, as nobody waits for them.
    pub(super) fn on_lost(&mut self, context: &mut Context, peer: Peer) {
        let wanted = (peer, 0)..(peer, ONE_WAY);
        while let Some((&call, _)) = self.entries.range(wanted.clone()).next() {
            self.cut_short(context, call, Answer::bare(AnswerCode::Cancelled));
        }
        self.backed_up.remove(&peer);
        self.channels.remove(&peer);
    }

    /// Whether all that is ready for `peer` has been posted. From now on its streams get no more
    /// credit, and calls that would be answered late are refused.
    pub(super) fn may_close(&mut self, context: &mut Context, peer: Peer) -> bool {
        self.channel(context, peer).is_closing = true;
        self.read_mailbox(context);
        let is_drawn =
            |(_, call): (_, &PendingCall)| call.source.is_some() && call.token.window.has_room();
        !self.entries.range(calls_of(peer)).any(is_drawn)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.load.mailbox.close();
    }
}
