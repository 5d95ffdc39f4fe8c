//! Teams: their members, their barriers, and splitting them.

use super::error::{Error, Result};
use super::roster::{Membership, Roster, Signature, WHOLE_JOB};
use crate::{Context, Endpoint, Peer, State};

/// Some of a job's ranks, numbered from 0, that call collectives together.
///
/// All members must call the same collectives in the same order, with the same roots and sizes.
/// If they do not, or if one is lost, they all get an [`Error`]. Handlers run during the calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Team {
    pub(super) key: State<Roster>,
    pub(super) id: u64,
    pub(super) rank: usize,
    pub(super) size: usize,
}

/// A barrier that this rank has entered, from [`Team::start_barrier`].
#[derive(Debug)]
#[must_use = "the barrier has been entered, but not waited for"]
pub struct Barrier(Team);

impl Barrier {
    /// Polls until all ranks have entered the barrier.
    ///
    /// # Errors
    /// As for any collective.
    pub fn wait(self, endpoint: &mut Endpoint) -> Result<()> {
        self.0.abort_on_error(endpoint, |endpoint| self.0.await_agreement(endpoint))
    }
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
        let roster = context.state(self.key)?;
        match roster.peers.get(self.job_rank(roster, rank)?) {
            Some(&Some(peer)) => Ok(peer),
            _ => Err(Error::NotJoined),
        }
    }

    /// The member that `peer` is connected to, if any.
    pub fn rank_of(self, context: &Context, peer: Peer) -> Option<usize> {
        let roster = context.state(self.key).ok()?;
        let rank = *roster.ranks.get(&peer)?;
        if self.id == WHOLE_JOB {
            Some(rank)
        } else {
            roster.teams.get(&self.id)?.members.iter().position(|&member| member == rank)
        }
    }

    #[inline]
    pub(super) fn job_rank(self, roster: &Roster, rank: usize) -> Result<usize> {
        self.check_rank(rank)?;
        if self.id == WHOLE_JOB {
            Ok(rank)
        } else {
            Ok(roster.teams.get(&self.id).ok_or(Error::NotJoined)?.members[rank])
        }
    }

    #[inline]
    pub(super) fn check_rank(self, rank: usize) -> Result<()> {
        if rank < self.size { Ok(()) } else { Err(Error::NoSuchRank { rank, size: self.size }) }
    }

    /// Polls until all ranks have called this. Requests sent before it may still be on their way;
    /// [`Job::quiesce`](super::Job::quiesce) waits for those too.
    ///
    /// # Errors
    /// As for any collective.
    pub fn barrier(self, endpoint: &mut Endpoint) -> Result<()> {
        self.start_barrier(endpoint)?.wait(endpoint)
    }

    /// Enters a barrier without waiting for the others. It makes progress in any poll, and the
    /// team's next collective completes it first.
    ///
    /// # Errors
    /// As for any collective.
    pub fn start_barrier(self, endpoint: &mut Endpoint) -> Result<Barrier> {
        self.abort_on_error(endpoint, |endpoint| {
            self.start_agreement(endpoint, Signature::new::<()>("barrier", 0, 0))
        })?;
        Ok(Barrier(self))
    }

    /// Makes a team of the ranks that give the same `color`, numbered by `order` and then by rank.
    ///
    /// # Errors
    /// As for any collective.
    pub fn split(self, endpoint: &mut Endpoint, color: u64, order: i64) -> Result<Self> {
        let all = self.all_gather_as("split", endpoint, &[[color, order as u64]])?;
        let mut chosen: Vec<_> = (0..self.size).filter(|&rank| all[rank][0] == color).collect();
        chosen.sort_by_key(|&rank| all[rank][1] as i64);
        let roster = endpoint.state_mut(self.key)?;
        let parent = roster.teams.get(&self.id).ok_or(Error::NotJoined)?;
        let id = [self.id, parent.started, color]
            .into_iter()
            .fold(1, |id: u64, word| fastrand::Rng::with_seed(id ^ word).u64(..));
        let members: Vec<_> = chosen.iter().map(|&rank| parent.members[rank]).collect();
        let rank = chosen.iter().position(|&rank| rank == self.rank).unwrap_or(0);
        let team = Self { id, rank, size: members.len(), ..self };
        roster.teams.insert(id, Membership { members, rank, started: 0, agreeing: None });
        Ok(team)
    }

    /// Frees this rank's record of a team from [`split`](Self::split), after its last collective.
    pub fn release(self, context: &mut Context) {
        if let Some(roster) = context.state_mut(self.key).ok().filter(|_| self.id != WHOLE_JOB) {
            for member in
                roster.teams.remove(&self.id).into_iter().flat_map(|membership| membership.members)
            {
                roster.inboxes.remove(&(self.id, member));
            }
        }
    }
}
