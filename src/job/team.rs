//! Teams, and who is in them.

use super::collective::WHOLE_JOB;
use super::error::{Error, Result};
use super::layer::Layer;
use super::roster::Roster;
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

    /// The connection to a member, this rank included, for requests and RPC. The first call for a member
    /// starts to connect, and requests queue until that is done.
    ///
    /// # Errors
    /// [`Error::NoSuchRank`], [`Error::NotJoined`] with another endpoint, and [`Error::Endpoint`] if the
    /// member cannot be looked up or called.
    #[inline]
    pub fn peer(self, context: &Context, rank: usize) -> Result<Peer> {
        let layer = context.state(self.key)?;
        layer.roster.peer(context, self.job_rank(layer, rank)?)
    }

    /// The member that `peer` is connected to, if any. A member that has called this rank is known from its
    /// first request on.
    pub fn rank_of(self, context: &Context, peer: Peer) -> Option<usize> {
        let layer = context.state(self.key).ok()?;
        let rank = layer.roster.rank_of(peer)?;
        if self.id == WHOLE_JOB {
            Some(rank)
        } else {
            layer.teams.line(self.id).ok()?.member_of(rank)
        }
    }

    /// Whether a member is another rank on this host, and this rank offers shared memory. It makes no
    /// connection.
    pub fn is_neighbour(self, context: &Context, rank: usize) -> bool {
        context.state(self.key).is_ok_and(|layer| {
            let Roster { hosts, rank: own, offers_memory, .. } = &layer.roster;
            let is_near = |rank| rank != *own && hosts.get(rank) == hosts.get(*own);
            *offers_memory && self.job_rank(layer, rank).is_ok_and(is_near)
        })
    }

    #[inline]
    pub(super) fn job_rank(self, layer: &Layer, rank: usize) -> Result<usize> {
        if rank >= self.size {
            Err(Error::NoSuchRank { rank, size: self.size })
        } else if self.id == WHOLE_JOB {
            Ok(rank)
        } else {
            Ok(layer.teams.line(self.id)?.job_rank(rank))
        }
    }

    /// Frees this rank's record of a team from [`split`](Self::split) or [`part`](Self::part), after its last collective.
    pub fn release(self, context: &mut Context) {
        if let Some(layer) = context.state_mut(self.key).ok().filter(|_| self.id != WHOLE_JOB) {
            layer.teams.remove(self.id);
        }
    }
}
