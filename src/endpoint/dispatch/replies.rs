//! The budget for long replies that their peers have not received yet.
//!
//! A reply's length is known only once its handler has run. So a connection that holds its share has no
//! more of its requests run, on any of its channels, until it has taken some of the replies.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::Waker;

use super::load::Stall;
use crate::account::{Account, Total};
use crate::peer::Peer;
use crate::proto::Messages;

/// A turn's replies are not counted if they have fewer cells, as the channel's window bounds those.
pub(super) const MIN_COUNTED_CELLS: usize = 400;
/// One connection can have this part of the budget.
const SHARE: usize = 4;
/// While the budget is used up, each can still have this part.
const LEAST_SHARE: usize = 256;

pub(in crate::endpoint) struct ReplyBudget {
    max_bytes: usize,
    total: Arc<Total>,
    /// The connections that have been made long replies, by their first channels.
    connections: BTreeMap<Peer, Holder>,
    /// The channels whose requests wait, by their connections.
    waiting: BTreeMap<Peer, BTreeSet<Peer>>,
}

struct Holder {
    account: Account,
    stall: Stall,
}

impl ReplyBudget {
    pub fn new(max_bytes: usize, waker: Waker) -> Self {
        let total = Total::new(waker);
        Self { max_bytes, total, connections: BTreeMap::new(), waiting: BTreeMap::new() }
    }

    pub(super) fn total_bytes(&self) -> usize {
        self.total.bytes()
    }

    /// Whether any connection may have to wait.
    #[inline(always)]
    pub(super) fn is_tight(&self) -> bool {
        self.total.bytes() > self.max_bytes / SHARE || !self.waiting.is_empty()
    }

    pub(super) fn charge(&mut self, connection: Peer, replies: &mut Messages) {
        let new = || Holder { account: Account::new(&self.total), stall: Stall::default() };
        replies.charge(&self.connections.entry(connection).or_insert_with(new).account);
    }

    fn has_room(&self, connection: Peer) -> bool {
        let Some(Holder { account, .. }) = self.connections.get(&connection) else { return true };
        let share = if self.total.bytes() > self.max_bytes { LEAST_SHARE } else { SHARE };
        let is_within = || account.bytes() <= self.max_bytes / share;
        if is_within() {
            return true;
        }
        // The keeper may free a reply at any moment, so this looks again once that would be noticed.
        account.watch();
        is_within()
    }

    /// Whether the requests of `channel` may run. If not, it is [resumed](Self::take_resumed) later.
    pub(super) fn admit(&mut self, connection: Peer, channel: Peer) -> bool {
        let has_room = self.has_room(connection);
        if !has_room {
            self.waiting.entry(connection).or_default().insert(channel);
        }
        has_room
    }

    /// The channels that have waited, and whose connections have room again.
    pub(super) fn take_resumed(&mut self) -> Vec<Peer> {
        if !self.total.take_news() {
            return Vec::new();
        }
        let ready = Vec::from_iter(self.waiting.keys().copied().filter(|&it| self.has_room(it)));
        ready.iter().filter_map(|connection| self.waiting.remove(connection)).flatten().collect()
    }

    /// Returns the connections that must give their shares up: the budget is used up, and they have long
    /// taken nothing. `delivered` counts the cells that one has received.
    pub(super) fn on_tick(&mut self, delivered: impl Fn(Peer) -> u64) -> Vec<Peer> {
        let mut stalled = Vec::new();
        for (&connection, Holder { account, stall }) in &mut self.connections {
            if account.bytes() <= self.max_bytes / LEAST_SHARE {
                *stall = Stall::default();
            } else if stall.on_tick(delivered(connection), 1) && self.total.bytes() > self.max_bytes
            {
                stalled.push(connection);
            }
        }
        stalled
    }

    /// Forgets a channel that has ended.
    pub(super) fn forget(&mut self, connection: Peer, channel: Peer) {
        if channel == connection {
            self.connections.remove(&connection);
            self.waiting.remove(&connection);
        } else if let Some(channels) = self.waiting.get_mut(&connection) {
            channels.remove(&channel);
        }
    }
}
