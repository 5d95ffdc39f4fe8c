//! A rank's view of its job: who is who, where they are, and who has gone.

use super::accesses::Outstanding;
use super::error::{Error, Result};
use crate::transfer::Transfers;
use crate::{Cause, Context, Peer, RequestId};

/// The longest message in a job of `size` ranks, transfers aside. Large jobs use less, so that one from every
/// rank at once takes little memory.
pub(super) fn message_bytes(size: usize) -> usize {
    ((64 << 20) / size).clamp(32 << 10, 65 << 10)
}

/// What a transfer belongs to: a team's collective, or a tagged send or receive, by their IDs.
#[derive(Clone, Copy)]
pub(super) enum Owner {
    Team(u64),
    Tagged(u64),
}

#[derive(Default)]
pub(super) struct Roster {
    pub rank: usize,
    pub peers: Vec<Option<Peer>>,
    /// Ranks by [`Peer::index`].
    ranks: Vec<usize>,
    /// For each rank, a number that stands for its host.
    pub hosts: Vec<usize>,
    /// Whether ranks on one host talk through shared memory.
    pub shares_memory: bool,
    /// The longest message that every rank takes.
    pub message_bytes: usize,
    /// The ranks that have gone, in that order.
    pub lost: Vec<(usize, Cause)>,
    /// Requests of collectives and surveys, which are not the program's traffic.
    pub own_requests: u64,
    /// The accesses of other layers, which barriers complete.
    pub outstanding: Outstanding,
    pub transfers: Transfers<Owner>,
}

impl Roster {
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    /// Notes that `peer` is `rank`, unless that is known or there is no such rank.
    pub fn introduce(&mut self, rank: usize, peer: Peer) {
        if let Some(slot @ None) = self.peers.get_mut(rank) {
            *slot = Some(peer);
            self.ranks.resize(self.ranks.len().max(peer.index() + 1), usize::MAX);
            self.ranks[peer.index()] = rank;
        }
    }

    #[inline]
    pub fn rank_of(&self, peer: Peer) -> Option<usize> {
        let &rank = self.ranks.get(peer.index())?;
        (self.peers.get(rank) == Some(&Some(peer))).then_some(rank)
    }

    /// The connection to a rank, unless it has ended.
    #[inline]
    pub fn live_peer(&self, context: &Context, rank: usize) -> Result<Peer> {
        let Some(&Some(peer)) = self.peers.get(rank) else { return Err(Error::NotJoined) };
        context.check_peer(peer).map(|()| peer).map_err(|error| Error::of_sending(rank, error))
    }

    /// The error for a transfer with `rank` that has failed.
    #[cold]
    pub fn transfer_error(&self, context: &Context, rank: usize) -> Error {
        let given_up = || Error::Aborted(format!("rank {rank} has given up a transfer"));
        self.live_peer(context, rank).err().unwrap_or_else(given_up)
    }

    /// How many requests the program has sent, with its tagged messages and all transfers.
    pub fn program_requests(&self, context: &Context) -> u64 {
        context.requests_sent() - self.own_requests
    }

    /// Queues a request. One to a rank that has gone is dropped, as the loss has its own event.
    #[inline]
    pub fn post(&self, cx: &mut Context, to: usize, id: RequestId<[u8]>, parts: [&[u8]; 2]) {
        let peer = self.peers[to].expect("only ranks that have been introduced are sent anything");
        let queued = cx.enqueue(peer, id, parts);
        debug_assert!(matches!(queued, Ok(()) | Err(crate::Error::Disconnected { .. })));
    }
}
