//! What a server holds for each connection, with all of its channels, and how much it may.
//!
//! Any thread can answer a call, so the counts are atomic, and each amount is a [`Charge`] that takes
//! itself off when it is dropped.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};

use super::token::{Command, Token};
use crate::rpc::mailbox::Mailbox;
use crate::unwind::lock;

/// The default limits on one connection's pending calls, and on their bytes.
pub(in crate::rpc) const DEFAULT_MAX_CALLS: usize = 1 << 14;
pub(in crate::rpc) const DEFAULT_MAX_BYTES: usize = 256 << 20;
/// All connections together may have this many times one's calls, and its bytes.
const CALLS_OF_ALL: usize = 16;
const BYTES_OF_ALL: usize = 4;
/// When they have that much, they share a further part of it equally. So no crowd shuts a newcomer out.
const RESERVED_PART: usize = 16;

/// Beyond that, each may hold this much and its longest message. One call can need that: for the window of
/// its stream or upload, or for the last result, whose receipt is still on its way.
const BYTES_OF_ONE_CALL: usize = 1 << 20;

/// A connection's streams stop while this many bytes wait to be sent to it.
pub(super) const STREAMS_STOP_AT: usize = 4 << 20;
/// Streams and procedures that have stopped go on when fewer bytes than this wait.
const RESUME_BELOW: usize = 2 << 20;

#[derive(Default)]
struct Counts {
    /// The responders, sinks and tasks that services hold. Cancelled ones count, as they take memory.
    calls: AtomicUsize,
    /// Kept requests, and unsent answers.
    bytes: AtomicUsize,
    /// Uploaded items that the procedures have yet to read.
    unread: Arc<AtomicUsize>,
}

impl Counts {
    fn bytes(&self) -> usize {
        self.bytes.load(SeqCst) + self.unread.load(SeqCst)
    }
}

/// The load of all of an endpoint's connections, and the limits.
pub(in crate::rpc) struct ServerLoad {
    counts: Counts,
    connections: AtomicUsize,
    pub max_calls: AtomicUsize,
    pub max_bytes: AtomicUsize,
    pub(super) mailbox: Mailbox<Command>,
}

impl ServerLoad {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self {
            counts: Counts::default(),
            connections: 0.into(),
            max_calls: DEFAULT_MAX_CALLS.into(),
            max_bytes: DEFAULT_MAX_BYTES.into(),
            mailbox: Mailbox::default(),
        })
    }

    pub fn calls_and_bytes(&self) -> [usize; 2] {
        [self.counts.calls.load(SeqCst), self.counts.bytes()]
    }
}

/// The load of one connection.
pub(in crate::rpc) struct Load {
    pub(super) server: Arc<ServerLoad>,
    counts: Counts,
    /// The part of its bytes that is answers.
    unsent: AtomicUsize,
    longest_message: AtomicUsize,
    /// The calls that have stopped because too much is unsent, in that order.
    stopped: Mutex<Stopped>,
    #[cfg(feature = "tokio")]
    pub turns: crate::rpc::turns::ConnectionTurns,
}

#[derive(Default)]
struct Stopped {
    calls: VecDeque<Weak<Token>>,
    /// The server has been told that they can go on, and has not yet woken them all.
    is_resuming: bool,
}

impl Load {
    pub(super) fn new(server: &Arc<ServerLoad>) -> Arc<Self> {
        server.connections.fetch_add(1, SeqCst);
        Arc::new(Self {
            server: Arc::clone(server),
            counts: Counts::default(),
            unsent: 0.into(),
            longest_message: 0.into(),
            stopped: Mutex::default(),
            #[cfg(feature = "tokio")]
            turns: Default::default(),
        })
    }

    #[cfg(feature = "tokio")]
    pub fn calls_and_bytes(&self) -> [usize; 2] {
        [self.counts.calls.load(SeqCst), self.counts.bytes()]
    }

    pub(super) fn unsent(&self) -> usize {
        self.unsent.load(SeqCst)
    }

    /// The counts that an upload's unread items belong in.
    pub(super) fn unread(&self) -> [Arc<AtomicUsize>; 2] {
        [&self.counts, &self.server.counts].map(|counts| Arc::clone(&counts.unread))
    }

    pub(super) fn note_message(&self, bytes: usize) {
        if bytes > self.longest_message.load(SeqCst) {
            self.longest_message.fetch_max(bytes, SeqCst);
        }
    }

    /// Whether it has over its part of the reserve, while all together have their limit.
    fn is_crowded_out(&self, own: usize, total: usize, limit_of_all: usize) -> bool {
        total >= limit_of_all
            && own > limit_of_all / RESERVED_PART / self.server.connections.load(SeqCst)
    }

    /// Whether it has as many calls or bytes here as it may.
    pub(super) fn is_full(&self) -> bool {
        let [own, total] = [&self.counts, &self.server.counts].map(|it| it.calls.load(SeqCst));
        let limit = self.server.max_calls.load(SeqCst);
        own >= limit
            || self.is_crowded_out(own, total, limit.saturating_mul(CALLS_OF_ALL))
            || self.has_bytes(1)
    }

    /// Whether it has twice the bytes at which its new calls are refused.
    pub(super) fn is_overfull(&self) -> bool {
        self.has_bytes(2)
    }

    fn has_bytes(&self, times: usize) -> bool {
        let own = self.counts.bytes();
        let limit = self.server.max_bytes.load(SeqCst).saturating_mul(times);
        let beyond_one_call =
            own.saturating_sub(times * (BYTES_OF_ONE_CALL + self.longest_message.load(SeqCst)));
        own >= limit
            || self.is_crowded_out(
                beyond_one_call,
                self.server.counts.bytes(),
                limit.saturating_mul(BYTES_OF_ALL),
            )
    }

    /// How many unsent bytes pause its procedures that are under way. That is before its calls would be
    /// refused, as results that come together must not take it past its limit.
    #[cfg(feature = "tokio")]
    pub fn procedures_pause_at(&self) -> usize {
        let half = self.server.max_bytes.load(SeqCst) / 2;
        if self.server.counts.bytes() >= half.saturating_mul(BYTES_OF_ALL) {
            return STREAMS_STOP_AT;
        }
        half.max(STREAMS_STOP_AT)
    }

    /// Whether fewer than `limit` bytes are unsent. If not, the call of `token` is woken when few are.
    pub fn has_room(&self, limit: usize, token: &Arc<Token>) -> bool {
        debug_assert!(limit >= RESUME_BELOW);
        if self.unsent() < limit {
            return true;
        }
        let mut stopped = lock(&self.stopped);
        // A charge that is dropped after this test finds the call in the list.
        if self.unsent() < limit {
            return true;
        }
        if !token.is_stopped.swap(true, SeqCst) {
            // Calls that have ended are swept out before the list grows.
            if stopped.calls.len() == stopped.calls.capacity() {
                stopped.calls.retain(|call| call.strong_count() > 0);
                let live = stopped.calls.len();
                stopped.calls.reserve(live);
            }
            stopped.calls.push_back(Arc::downgrade(token));
        }
        false
    }

    /// The next of the calls that have stopped, while there is room for them.
    pub(super) fn next_to_resume(&self) -> Option<Arc<Token>> {
        let mut stopped = lock(&self.stopped);
        while self.unsent() < RESUME_BELOW
            && let Some(call) = stopped.calls.pop_front()
        {
            if let Some(token) = call.upgrade() {
                token.is_stopped.store(false, SeqCst);
                return Some(token);
            }
        }
        stopped.is_resuming = false;
        None
    }

    /// The calls whose procedures are paused.
    pub(super) fn paused(&self) -> Vec<Arc<Token>> {
        let stopped = lock(&self.stopped);
        let calls = stopped.calls.iter().filter_map(Weak::upgrade);
        calls.filter(|token| token.is_paused.load(SeqCst)).collect()
    }

    /// Counts a call, of whose request the server keeps `bytes`.
    pub(super) fn charge_call(self: &Arc<Self>, bytes: usize) -> Charge {
        self.note_message(bytes);
        Charge::new(self, Kind::Call, bytes)
    }

    pub(super) fn charge_unsent(self: &Arc<Self>, bytes: usize) -> Charge {
        Charge::new(self, Kind::Unsent, bytes)
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        debug_assert_eq!(self.counts.calls.load(SeqCst), 0);
        debug_assert_eq!(self.counts.bytes.load(SeqCst), 0);
        self.server.connections.fetch_sub(1, SeqCst);
    }
}

#[derive(Clone, Copy)]
enum Kind {
    Call,
    Unsent,
}

/// Counts against a connection and its server, until it is dropped.
pub(super) struct Charge {
    load: Arc<Load>,
    kind: Kind,
    pub bytes: usize,
}

impl Charge {
    fn new(load: &Arc<Load>, kind: Kind, bytes: usize) -> Self {
        let charge = Self { load: Arc::clone(load), kind, bytes };
        charge.apply(|count, amount| count.fetch_add(amount, SeqCst));
        charge
    }

    fn apply(&self, change: impl Fn(&AtomicUsize, usize) -> usize) {
        for counts in [&self.load.counts, &self.load.server.counts] {
            change(&counts.bytes, self.bytes);
            if let Kind::Call = self.kind {
                change(&counts.calls, 1);
            }
        }
        if let Kind::Unsent = self.kind {
            change(&self.load.unsent, self.bytes);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.apply(|count, amount| count.fetch_sub(amount, SeqCst));
        let Self { load, kind: Kind::Unsent, .. } = self else { return };
        if load.unsent() >= RESUME_BELOW {
            return;
        }
        let mut stopped = lock(&load.stopped);
        if !stopped.calls.is_empty() && !stopped.is_resuming {
            stopped.is_resuming = true;
            drop(stopped);
            load.server.mailbox.put(Command::Room(Arc::clone(load)));
        }
    }
}
