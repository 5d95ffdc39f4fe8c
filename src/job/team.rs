//! Teams, their barriers, and the steps that their other collectives are made of.

use super::error::{Error, Result};
use super::roster::{Membership, PIECE, Roster, Signature, WHOLE_JOB};
use crate::{Context, Endpoint, Peer, State};

/// Blocks are cut into messages of at most this size, so no collective meets the message limit.
const PIECE_BYTES: usize = 256 << 10;
const PIECE_HEADER_BYTES: usize = 9;

/// Some of a job's ranks, numbered from 0, that call collectives together.
///
/// All members must call the same collectives in the same order, with the same roots and sizes.
/// If they do not, or if one is lost, they all get an [`Error`]. Handlers run during the calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    fn job_rank(self, roster: &Roster, rank: usize) -> Result<usize> {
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
                roster.channels.remove(&(self.id, member));
            }
        }
    }

    /// Runs `body` once all ranks are known to be calling the same.
    pub(super) fn collective<R>(
        self,
        endpoint: &mut Endpoint,
        signature: Signature,
        body: impl FnOnce(&mut Endpoint) -> Result<R>,
    ) -> Result<R> {
        self.abort_on_error(endpoint, |endpoint| {
            self.start_agreement(endpoint, signature)?;
            self.await_agreement(endpoint)?;
            body(endpoint)
        })
    }

    /// Tells the others of a failure, as they may be waiting for this rank.
    pub(super) fn abort_on_error<R>(
        self,
        endpoint: &mut Endpoint,
        body: impl FnOnce(&mut Endpoint) -> Result<R>,
    ) -> Result<R> {
        let outcome = body(endpoint);
        if let Err(error) = &outcome {
            let roster = endpoint.state_mut(self.key)?;
            let why = format!("at rank {}, {error}", roster.rank);
            let why = roster.failed_teams.entry(self.id).or_insert(why);
            let message = [&self.id.to_le_bytes(), why.as_bytes()].concat();
            let is_news = roster.aborted_teams.insert(self.id);
            let peers = (0..self.size)
                .filter(|_| is_news)
                .filter_map(|rank| self.peer(endpoint, rank).ok());
            let aborts: Vec<_> = peers.map(|peer| (peer, message.clone())).collect();
            endpoint.with_state(self.key, |roster, context| {
                roster.unsent_aborts.extend(aborts);
                roster.send_aborts(context);
            })?;
            endpoint.flush();
        }
        outcome
    }

    fn start_agreement(self, endpoint: &mut Endpoint, signature: Signature) -> Result<()> {
        self.await_agreement(endpoint)?;
        endpoint.with_state(self.key, |roster, context| {
            roster.check_team(self.id)?;
            let membership = roster.teams.get_mut(&self.id).ok_or(Error::NotJoined)?;
            membership.started += 1;
            membership.agreeing = (self.size > 1).then_some((signature, 1, false));
            roster.advance(context, self.id)
        })??;
        endpoint.flush();
        Ok(())
    }

    fn await_agreement(self, endpoint: &mut Endpoint) -> Result<()> {
        self.await_with(endpoint, |roster, context| {
            Ok(roster.advance(context, self.id)?.then_some(()))
        })
    }

    /// Polls until `look` finds something or fails.
    pub(super) fn await_with<R>(
        self,
        endpoint: &mut Endpoint,
        mut look: impl FnMut(&mut Roster, &mut Context) -> Result<Option<R>>,
    ) -> Result<R> {
        let mut found = None;
        endpoint.wait().keep_returned().until(|context| {
            found = context
                .with_state(self.key, &mut look)
                .unwrap_or(Err(Error::NotJoined))
                .transpose();
            found.is_some()
        })?;
        endpoint.flush();
        found.unwrap_or(Err(Error::NotJoined))
    }

    /// Sends a block to a member, which takes it with [`Self::receive`].
    pub(super) fn send(self, endpoint: &mut Endpoint, to: usize, mut block: &[u8]) -> Result<()> {
        let roster = endpoint.state(self.key)?;
        let rank = self.job_rank(roster, to)?;
        let peer = roster.live_peer(endpoint, rank)?;
        let room = endpoint.max_message_bytes(peer).min(PIECE_BYTES) - PIECE_HEADER_BYTES;
        loop {
            let (piece, rest) = block.split_at(block.len().min(room));
            let message = [&self.id.to_le_bytes()[..], &[rest.is_empty().into()], piece].concat();
            match endpoint.batch(peer, PIECE, &message) {
                Err(crate::Error::Disconnected { cause, .. }) => {
                    return Err(Error::RankLost { rank, cause });
                }
                sent => sent?,
            }
            endpoint.state_mut(self.key)?.own_requests += 1;
            if rest.is_empty() {
                endpoint.flush();
                return Ok(());
            }
            block = rest;
        }
    }

    pub(super) fn receive(self, endpoint: &mut Endpoint, from: usize) -> Result<Vec<u8>> {
        let from = self.job_rank(endpoint.state(self.key)?, from)?;
        self.await_with(endpoint, |roster, context| {
            match roster
                .channels
                .get_mut(&(self.id, from))
                .and_then(|channel| channel.blocks.pop_front())
            {
                None => roster
                    .check_team(self.id)
                    .and_then(|()| roster.live_peer(context, from))
                    .map(|_| None),
                block => Ok(block),
            }
        })
    }
}
