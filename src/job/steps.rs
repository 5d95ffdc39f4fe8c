//! The steps that collectives are made of: agreeing, sending, receiving and giving up.

use super::error::{Error, Result};
use super::roster::{PIECE, Roster, Signature};
use super::team::Team;
use crate::{Context, Endpoint};

/// Blocks are cut into messages of at most this size, so no collective meets the message limit.
const PIECE_BYTES: usize = 256 << 10;
const PIECE_HEADER_BYTES: usize = 9;

impl Team {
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

    pub(super) fn start_agreement(
        self,
        endpoint: &mut Endpoint,
        signature: Signature,
    ) -> Result<()> {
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

    pub(super) fn await_agreement(self, endpoint: &mut Endpoint) -> Result<()> {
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
            endpoint
                .batch(peer, PIECE, &message)
                .map_err(|error| Error::of_sending(rank, error))?;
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
                .inboxes
                .get_mut(&(self.id, from))
                .and_then(|inbox| inbox.blocks.pop_front())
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
