//! Calls that wait at the caller for room in their peer's window.
//!
//! Here they can still be taken back, and their timeouts are stated only when they leave.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::time::Instant;

use crate::rpc::codec::Encoded;
use crate::rpc::error::{Error, Result};
use crate::rpc::wire::{self, HAS_METADATA, HEADER_BYTES, NUMBER_BYTES};
use crate::{Context, Peer, RequestId};

/// Beyond either of these, calls fail with [`Error::Busy`].
const MAX_CALLS: usize = 1 << 20;
const MAX_BYTES: usize = 1 << 30;

/// Encoded arguments, which a call that has to wait keeps. Borrowed ones are copied for that.
pub(in crate::rpc) trait Keepable:
    Deref<Target = [u8]> + Clone + Into<Encoded>
{
}

impl<T: Deref<Target = [u8]> + Clone + Into<Encoded>> Keepable for T {}

/// A call that is ready to be sent. `B` holds its arguments.
pub(super) struct Unsent<B> {
    pub number: u32,
    pub id: RequestId<[u8]>,
    pub deadline: Option<Instant>,
    pub metadata: Vec<u8>,
    pub arguments: B,
}

impl<B: Keepable> Unsent<B> {
    /// Posts the call. [`crate::Error::Full`] means that it must wait.
    pub fn post(&self, context: &mut Context, peer: Peer) -> crate::Result<()> {
        context.check_peer(peer)?;
        if self.is_timed() && !(context.is_open(peer) && context.has_room(peer)) {
            return Err(crate::Error::Full);
        }
        self.with_message(context, |context, parts| context.post_from(peer, self.id, parts))
    }

    /// Queues the call, however long it may then wait.
    pub fn enqueue(&self, context: &mut Context, peer: Peer) -> crate::Result<()> {
        self.with_message(context, |context, parts| context.enqueue(peer, self.id, parts))
    }

    fn with_message(
        &self,
        context: &mut Context,
        send: impl FnOnce(&mut Context, [&[u8]; 3]) -> crate::Result<()>,
    ) -> crate::Result<()> {
        let metadata = &self.metadata[..];
        let timeout = self.deadline.map(|at| at.saturating_duration_since(context.now()));
        let word = wire::timeout_word(timeout) | if metadata.is_empty() { 0 } else { HAS_METADATA };
        let header = wire::header(self.number, word);
        let header = if word == 0 { &header[..NUMBER_BYTES] } else { &header };
        send(context, [header, metadata, &self.arguments])
    }

    /// Whether the call must wait in the backlog until it can leave at once, even if its caller would
    /// rather hear of a full queue. A timeout must be stated when the call really leaves.
    pub fn is_timed(&self) -> bool {
        self.deadline.is_some()
    }

    fn bytes(&self) -> usize {
        HEADER_BYTES + self.metadata.len() + self.arguments.len()
    }
}

#[derive(Default)]
pub(super) struct Backlog {
    /// By peer, and then in the order made.
    calls: BTreeMap<Peer, BTreeMap<u64, Unsent<Encoded>>>,
    count: usize,
    bytes: usize,
    last_key: u64,
}

impl Backlog {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn has(&self, peer: Peer) -> bool {
        self.calls.contains_key(&peer)
    }

    pub fn peers(&self) -> Vec<Peer> {
        self.calls.keys().copied().collect()
    }

    /// Adds a call, and returns its key.
    pub fn push(&mut self, peer: Peer, call: Unsent<impl Keepable>) -> Result<u64> {
        if self.count >= MAX_CALLS || self.bytes >= MAX_BYTES {
            return Err(Error::Busy);
        }
        self.count += 1;
        self.bytes += call.bytes();
        self.last_key += 1;
        let Unsent { number, id, deadline, metadata, arguments } = call;
        let call = Unsent { number, id, deadline, metadata, arguments: arguments.into() };
        self.calls.entry(peer).or_default().insert(self.last_key, call);
        Ok(self.last_key)
    }

    pub fn first(&self, peer: Peer) -> Option<(u64, &Unsent<Encoded>)> {
        self.calls.get(&peer)?.first_key_value().map(|(&key, call)| (key, call))
    }

    pub fn remove(&mut self, peer: Peer, key: u64) {
        let calls = self.calls.get_mut(&peer).expect("a key is used once");
        let call = calls.remove(&key).expect("a key is used once");
        self.count -= 1;
        self.bytes -= call.bytes();
        if calls.is_empty() {
            self.calls.remove(&peer);
        }
    }
}
