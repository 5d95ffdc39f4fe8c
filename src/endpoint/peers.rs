//! The dispatcher's own record of each peer, with the requests that wait for the next flush.
//!
//! Keeping these apart from the switchboard lets a request be queued without taking its lock.

use std::collections::VecDeque;
use std::net::SocketAddr;

use super::args::{Args, RequestId};
use super::assembly::Assembly;
use super::error::{Error, Result};
use crate::cell::{Cell, Kind, PAYLOAD_BYTES};

use crate::circuit::message::push_message;
use crate::peer::{Cause, Peer};
use crate::switchboard::{Answered, Switchboard};

/// How many ended connections are remembered, so that errors can name the cause.
const REMEMBERED: usize = 1024;
const KEPT_CELLS: usize = 4;
const SPARE_BUFFERS: usize = 64;
/// Only one spare buffer may be larger than this.
const SPARE_CELLS: usize = 8192;

pub(super) struct PeerState {
    pub peer: Peer,
    pub address: SocketAddr,
    pub is_open: bool,
    pub max_message_bytes: usize,
    /// Requests whose answers have not been handled, staged ones included.
    pub unconfirmed: usize,
    /// The cells of those that are in the circuit.
    backlog: usize,
    pub confirmed: u64,
    staged: Vec<Cell>,
    /// Up to this many cells can be staged with no further check.
    quota: usize,
    pub assemblies: [Assembly; 2],
}

#[derive(Clone, Copy)]
pub(super) struct Departure {
    pub peer: Peer,
    pub cause: Cause,
    pub had_unconfirmed: bool,
}

#[derive(Default)]
pub(super) struct Peers {
    slots: Vec<Option<PeerState>>,
    departed: VecDeque<Departure>,
    with_staged: Vec<Peer>,
    /// Staging buffers are pooled, so an idle peer holds a few cells at most.
    spare: Vec<Vec<Cell>>,
    pub requests_sent: u64,
    /// Of those, how many have been confirmed or returned.
    pub requests_settled: u64,
}

impl Peers {
    pub fn ensure(
        &mut self,
        peer: Peer,
        address: SocketAddr,
        max_message_bytes: usize,
    ) -> &mut PeerState {
        if self.slots.len() <= peer.index() {
            self.slots.resize_with(peer.index() + 1, || None);
        }
        self.slots[peer.index()].get_or_insert_with(|| PeerState {
            peer,
            address,
            is_open: false,
            max_message_bytes,
            unconfirmed: 0,
            backlog: 0,
            confirmed: 0,
            staged: Vec::new(),
            quota: 0,
            assemblies: Default::default(),
        })
    }

    pub fn remove(&mut self, peer: Peer, cause: Cause) -> Option<PeerState> {
        let state = self.slots.get_mut(peer.index())?.take_if(|state| state.peer == peer)?;
        self.requests_settled += state.unconfirmed as u64;
        self.departed.truncate(REMEMBERED - 1);
        self.departed.push_front(Departure { peer, cause, had_unconfirmed: state.unconfirmed > 0 });
        Some(state)
    }

    #[inline]
    pub fn get(&self, peer: Peer) -> Option<&PeerState> {
        self.slots.get(peer.index())?.as_ref().filter(|state| state.peer == peer)
    }

    #[inline]
    pub fn get_mut(&mut self, peer: Peer) -> Option<&mut PeerState> {
        self.slots.get_mut(peer.index())?.as_mut().filter(|state| state.peer == peer)
    }

    pub fn iter(&self) -> impl Iterator<Item = &PeerState> {
        self.slots.iter().flatten()
    }

    /// How a peer that is no longer here left.
    #[cold]
    pub fn departure(&self, peer: Peer) -> Departure {
        let known = self.departed.iter().find(|departure| departure.peer == peer);
        known.copied().unwrap_or(Departure { peer, cause: Cause::Unknown, had_unconfirmed: true })
    }

    #[cold]
    pub fn gone(&self, peer: Peer) -> Error {
        Error::Disconnected { peer, cause: self.departure(peer).cause }
    }

    /// Queues a request if it is within the peer's quota, and returns how many cells are now staged.
    #[inline(always)]
    pub fn stage(&mut self, peer: Peer, handler: u32, bytes: &[u8]) -> Option<usize> {
        let state = self.slots.get_mut(peer.index())?.as_mut()?;
        if state.peer != peer
            || state.staged.len() >= state.quota
            || bytes.len() > PAYLOAD_BYTES && bytes.len() > state.max_message_bytes
        {
            return None;
        }
        push_message(&mut state.staged, Kind::Request, handler, bytes);
        let staged = state.staged.len();
        state.unconfirmed += 1;
        self.requests_sent += 1;
        Some(staged)
    }

    /// Stages one-cell requests within the quota, until `most` cells are staged. Returns the first
    /// of `all` that it did not stage.
    #[inline]
    pub fn stage_short<'a, A: Args + ?Sized>(
        &mut self,
        peer: Peer,
        id: RequestId<A>,
        all: &mut impl Iterator<Item = A::Value<'a>>,
        most: usize,
    ) -> Option<A::Value<'a>> {
        /// Holds the buffer where registers can, and puts it back even if the iterator panics.
        struct Loan<'a> {
            state: &'a mut PeerState,
            requests_sent: &'a mut u64,
            cells: Vec<Cell>,
            before: usize,
        }
        impl Drop for Loan<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                let added = self.cells.len() - self.before;
                self.state.staged = std::mem::take(&mut self.cells);
                self.state.unconfirmed += added;
                *self.requests_sent += added as u64;
            }
        }
        let state = self.slots.get_mut(peer.index()).and_then(Option::as_mut);
        let Some(state) = state.filter(|state| state.peer == peer) else { return all.next() };
        let (most, cells) = (most.min(state.quota), std::mem::take(&mut state.staged));
        let mut loan =
            Loan { before: cells.len(), cells, state, requests_sent: &mut self.requests_sent };
        loop {
            let args = all.next()?;
            let bytes = A::as_bytes(&args);
            if loan.cells.len() >= most.min(loan.cells.capacity()) || bytes.len() > PAYLOAD_BYTES {
                return Some(args);
            }
            push_message(&mut loan.cells, Kind::Request, id.number(), bytes);
        }
    }

    /// Makes the quota admit a request of `bytes`, and all that fit the window after it, unless
    /// `limit_cells` are unconfirmed. That request must then be staged.
    #[inline]
    pub fn admit(
        &mut self,
        peer: Peer,
        bytes: usize,
        window_cells: usize,
        limit_cells: usize,
    ) -> Result<()> {
        let state = self.slots.get_mut(peer.index()).and_then(Option::as_mut);
        let Some(state) = state.filter(|state| state.peer == peer) else {
            return Err(self.gone(peer));
        };
        if bytes > state.max_message_bytes {
            return Err(Error::TooLarge { bytes, limit: state.max_message_bytes });
        } else if !state.has_room(limit_cells) {
            return Err(Error::Full);
        }
        state.quota = window_cells.saturating_sub(state.backlog).max(state.staged.len() + 1);
        if state.staged.is_empty() {
            if state.staged.capacity() == 0 {
                state.staged = self.spare.pop().unwrap_or_default();
            }
            self.with_staged.push(peer);
        }
        Ok(())
    }

    /// Notes that the answers to `requests` have been handled.
    #[inline(always)]
    pub fn confirm(&mut self, peer: Peer, requests: usize, are_sound: bool) -> Answered {
        let mut answered = Answered { requests, are_all: false, are_short: false, are_sound };
        if let Some(state) = self.get_mut(peer) {
            answered.are_all = state.unconfirmed == requests;
            answered.are_short = state.unconfirmed == state.unconfirmed_cells();
            state.unconfirmed -= requests;
            state.confirmed += requests as u64;
            self.requests_settled += requests as u64;
        }
        answered
    }

    /// Notes how many cells of requests the peer's circuit still holds.
    #[inline(always)]
    pub fn set_backlog(&mut self, peer: Peer, cells: usize) {
        if let Some(state) = self.get_mut(peer) {
            state.backlog = cells;
        }
    }

    /// Offers `send` the staged request, if there is just one cell in all.
    #[inline(always)]
    pub fn offer_lone(&mut self, send: impl FnOnce(Peer, &Cell) -> bool) -> bool {
        let [peer] = *self.with_staged else { return false };
        let Some(state) = self.get_mut(peer) else { return false };
        let is_sent = matches!(&*state.staged, [cell] if send(peer, cell));
        if is_sent {
            // The peer keeps its buffer for the next one, unless that is a waste.
            state.staged.clear();
            (state.backlog, state.quota) = (state.backlog + 1, 0);
            if state.staged.capacity() > KEPT_CELLS {
                let cells = std::mem::take(&mut state.staged);
                self.recycle(cells);
            }
            self.with_staged.clear();
        }
        is_sent
    }

    fn recycle(&mut self, cells: Vec<Cell>) {
        if self.spare.is_empty()
            || self.spare.len() < SPARE_BUFFERS && cells.capacity() <= SPARE_CELLS
        {
            self.spare.push(cells);
        }
    }

    #[inline]
    pub fn has_staged(&self) -> bool {
        !self.with_staged.is_empty()
    }

    /// Moves all staged requests into their circuits.
    #[inline]
    pub fn hand_over(&mut self, switchboard: &mut Switchboard) {
        while let Some(peer) = self.with_staged.pop() {
            let Some(state) = self.get_mut(peer) else {
                continue;
            };
            let mut cells = std::mem::take(&mut state.staged);
            (state.backlog, state.quota) = (state.backlog + cells.len(), 0);
            if let Some(connection) = switchboard.connection_mut(peer) {
                connection.queue_requests(&mut cells);
                self.recycle(cells);
            }
        }
    }
}

impl PeerState {
    /// A second request is always let in, so that messages longer than the window overlap.
    #[inline]
    pub fn has_room(&self, limit_cells: usize) -> bool {
        self.unconfirmed_cells() < limit_cells || self.unconfirmed < 2
    }

    #[inline]
    fn unconfirmed_cells(&self) -> usize {
        self.backlog + self.staged.len()
    }
}
