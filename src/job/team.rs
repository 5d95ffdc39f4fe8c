//! Teams, and who is in them.

use super::collective::WHOLE_JOB;
use super::error::{Error, Result};
use super::layer::Layer;
use crate::{Context, Peer, State};

/// Some of a job's ranks, numbered from 0, that call collectives together and send each other
/// tagged messages.
///
/// All members must call the same collectives in the same order, with the same roots, types, sizes
/// and [operations](super::op). If they do not, or if one is lost, they all get an [`Error`]. Handlers run
/// during the calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Team {
    pub(super) key: State<Layer>,
    pub(super) id: u64,
    pub(super) rank: usize,
    pub(super) size: usize,
}

impl Team {
    /// This rank's number in the team.
    #[inline]
    pub fn rank(self) -> usize {
        self.rank
    }

    /// How many ranks the team has.
    #[inline]
    pub fn size(self) -> usize {
        self.size
    }

    /// The connection to a member, this rank included, for requests and RPC.
    ///
    /// # Errors
    /// [`Error::NoSuchRank`], or [`Error::NotJoined`] with another endpoint.
    #[inline]
    pub fn peer(self, context: &Context, rank: usize) -> Result<Peer> {
        let layer = context.state(self.key)?;
        match layer.roster.peers.get(self.job_rank(layer, rank)?) {
            Some(&Some(peer)) => Ok(peer),
            _ => Err(Error::NotJoined),
        }
    }

    /// The member that `peer` is connected to, if any.
    pub fn rank_of(self, context: &Context, peer: Peer) -> Option<usize> {
        let layer = context.state(self.key).ok()?;
        let rank = layer.roster.rank_of(peer)?;
        if self.id == WHOLE_JOB {
            Some(rank)
        } else {
            layer.teams.line(self.id).ok()?.job_ranks.iter().position(|&member| member == rank)
        }
    }

    #[inline]
    pub(super) fn job_rank(self, layer: &Layer, rank: usize) -> Result<usize> {
        if rank >= self.size {
            Err(Error::NoSuchRank { rank, size: self.size })
        } else if self.id == WHOLE_JOB {
            Ok(rank)
        } else {
            Ok(layer.teams.line(self.id)?.job_ranks[rank])
        }
    }

    /// Frees this rank's record of a team from [`split`](Self::split) or [`part`](Self::part), after its last collective.
    pub fn release(self, context: &mut Context) {
        if let Some(layer) = context.state_mut(self.key).ok().filter(|_| self.id != WHOLE_JOB) {
            layer.teams.remove(self.id);
        }
    }
}
