//! The server's table of calls that have not been answered yet, and its limits.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Instant;

use super::token::{CallKey, Charge, Command, ItemSource, Line, ReplyHandle, Token};
use crate::rpc::answer::Answer;
use crate::rpc::error::Error;
use crate::rpc::inbox::Inbox;
use crate::rpc::intercept::{Interceptor, Interceptors, Observation};
use crate::rpc::mailbox::Mailbox;
use crate::rpc::outbox::Outbox;
use crate::rpc::unwind::shielded;
use crate::rpc::window::Window;
use crate::rpc::wire::{AnswerCode, ONE_WAY};
use crate::{Context, Peer};

/// The default limits on one peer's pending calls, and on their bytes.
pub(in crate::rpc) const DEFAULT_MAX_CALLS: usize = 1 << 14;
pub(in crate::rpc) const DEFAULT_MAX_BYTES: usize = 256 << 20;
/// All peers together may have this many times one peer's pending calls, and its bytes.
const PEERS_AT_THE_LIMIT: usize = 16;
const PEERS_AT_THE_BYTE_LIMIT: usize = 4;

pub(in crate::rpc) struct Pending {
    pub(super) entries: BTreeMap<CallKey, PendingCall>,
    pub(super) deadlines: BTreeSet<(Instant, CallKey)>,
    /// The fed streams that may be able to send, which take turns.
    pub(super) feeds: VecDeque<CallKey>,
    pub(super) peers: BTreeMap<Peer, PeerLoad>,
    total: Held,
    /// The bytes of unsent answers and of unread uploaded items, for all peers.
    total_queued: Arc<AtomicUsize>,
    pub max_calls: usize,
    pub max_bytes: usize,
    pub(super) mailbox: Arc<Mailbox<Command>>,
    pub(super) outbox: Outbox<Charge>,
    pub(super) interceptors: Interceptors,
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
    pub source: Option<ItemSource>,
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

/// The responders, sinks and tasks that a service holds. Cancelled ones count, as they take memory.
#[derive(Clone, Copy, Default)]
struct Held {
    calls: usize,
    bytes: usize,
}

pub(super) struct PeerLoad {
    pub line: Arc<Line>,
    held: Held,
    /// The bytes of uploaded items that the procedures have yet to read.
    unread: Arc<AtomicUsize>,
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
            peers: BTreeMap::new(),
            total: Held::default(),
            total_queued: Arc::default(),
            max_calls: DEFAULT_MAX_CALLS,
            max_bytes: DEFAULT_MAX_BYTES,
            mailbox: Arc::default(),
            outbox: Outbox::new(),
            interceptors: Interceptors::default(),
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
        self.mailbox.attach(|| waker);
        self.is_plain.store(interceptors.is_empty(), Ordering::Relaxed);
        self.interceptors = interceptors;
    }

    pub fn start_draining(&mut self) {
        self.is_draining = true;
        self.is_plain.store(false, Ordering::Relaxed);
    }

    /// Whether every answer that has been given has been posted.
    pub fn has_posted_all(&self) -> bool {
        self.outbox.is_empty() && !self.mailbox.has_items()
    }

    /// Whether every call has been answered.
    pub fn is_drained(&self) -> bool {
        self.entries.is_empty() && self.has_posted_all()
    }

    /// The record of a peer that is connected.
    pub(super) fn load(&mut self, peer: Peer) -> &mut PeerLoad {
        self.peers.entry(peer).or_insert_with(|| PeerLoad {
            line: Line::new(peer, &self.mailbox, &self.total_queued),
            held: Held::default(),
            unread: Arc::default(),
            long_answers: None,
            is_closing: false,
        })
    }

    /// Whether `peer`, or all peers together, have as many bytes here as they may.
    pub(super) fn has_max_bytes(&mut self, peer: Peer) -> bool {
        self.has_bytes(peer, self.max_bytes)
    }

    /// Whether `peer` has `limit` bytes here, or all peers together have their multiple of that.
    pub(super) fn has_bytes(&mut self, peer: Peer, limit: usize) -> bool {
        let total = self.total.bytes + self.total_queued.load(Ordering::Relaxed);
        let PeerLoad { held, line, unread, .. } = self.load(peer);
        held.bytes + line.unsent() + unread.load(Ordering::Relaxed) >= limit
            || total >= limit.saturating_mul(PEERS_AT_THE_BYTE_LIMIT)
    }

    /// Makes the token for a call that may be answered later, or the answer that refuses it. The
    /// server keeps `kept_bytes` of its request, and its stream may have `max_items` unread.
    pub fn reserve(
        &mut self,
        context: &mut Context,
        key @ (peer, _): CallKey,
        kept_bytes: usize,
        max_items: usize,
    ) -> Result<Arc<Token>, Answer> {
        if self.mailbox.has_items() {
            self.read_mailbox(context);
        }
        self.mailbox.attach(|| context.waker());
        let is_full = self.has_max_bytes(peer)
            || self.load(peer).held.calls >= self.max_calls
            || self.total.calls >= self.max_calls.saturating_mul(PEERS_AT_THE_LIMIT);
        if self.load(peer).is_closing {
            return Err(Answer::draining());
        } else if is_full || self.entries.contains_key(&key) {
            return Err(Answer::bare(AnswerCode::Busy));
        }
        let window = Window::new(max_items);
        let line = Arc::clone(&self.load(peer).line);
        Ok(Arc::new(Token { line, key, kept_bytes, window, is_over: false.into() }))
    }

    /// Enters a call whose token has just been [reserved](Self::reserve).
    pub fn enter(
        &mut self,
        context: &mut Context,
        token: Arc<Token>,
        deadline: Option<Instant>,
        observation: Observation,
        upload: Option<Arc<Inbox>>,
    ) -> ReplyHandle {
        let (key, bytes) = (token.key, token.kept_bytes);
        let add =
            |held: &mut Held| *held = Held { calls: held.calls + 1, bytes: held.bytes + bytes };
        add(&mut self.load(key.0).held);
        add(&mut self.total);
        if let Some(inbox) = &upload {
            inbox.count_in([Arc::clone(&self.load(key.0).unread), Arc::clone(&self.total_queued)]);
        }
        if let Some(deadline) = deadline {
            self.deadlines.insert((deadline, key));
            context.wake_at(deadline);
        }
        let handle = ReplyHandle::new(Arc::clone(&token));
        let (items, source, is_in_feeds) = (0, None, false);
        let call = PendingCall { token, deadline, observation, items, source, is_in_feeds, upload };
        let earlier = self.entries.insert(key, call);
        debug_assert!(earlier.is_none(), "`reserve` refuses a number that is in use");
        handle
    }

    /// Notes that the service no longer holds anything for a call.
    pub(super) fn let_go(&mut self, token: &Token) {
        let loads = self.peers.get_mut(&token.key.0).map(|load| &mut load.held);
        for held in loads.into_iter().chain([&mut self.total]) {
            *held = Held { calls: held.calls - 1, bytes: held.bytes - token.kept_bytes };
        }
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
        self.outbox.forget(peer);
        self.peers.remove(&peer);
    }

    /// Whether all that is ready for `peer` has been posted. From now on its streams get no more
    /// credit, and calls that would be answered late are refused.
    pub(super) fn may_close(&mut self, context: &mut Context, peer: Peer) -> bool {
        self.load(peer).is_closing = true;
        self.read_mailbox(context);
        let is_drawn =
            |(_, call): (_, &PendingCall)| call.source.is_some() && call.token.window.has_room();
        !self.outbox.is_backed_up(peer) && !self.entries.range(calls_of(peer)).any(is_drawn)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.mailbox.close();
    }
}
