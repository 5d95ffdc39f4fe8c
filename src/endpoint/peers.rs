//! The endpoint's own record of each peer.
//!
//! The protocol has one too, under the engine's lock. This one lets a request be checked against
//! its window and staged without taking that lock.

use std::cell::RefCell;
use std::net::SocketAddr;

use elsa::FrozenMap;

use super::args::Args;
use super::departures::{Departure, Departures};
use super::error::{Error, Result};
use super::outgoing::{Staged, Staging};
use super::payload::Payload;
use crate::peer::{Cause, Peer};
use crate::pool::Pool;
use crate::proto::{Backlog, Confirmation, Messages, Protocol};
use crate::wire::cell::PAYLOAD_BYTES;

pub(super) struct PeerState {
    pub peer: Peer,
    /// The first channel of its connection.
    pub connection: Peer,
    pub address: SocketAddr,
    pub is_open: bool,
    /// The program has called `disconnect`, and so has been promised the end at its next poll.
    pub is_disconnected: bool,
    /// The wake handlers are to run at its next confirmation.
    pub wants_room: bool,
    pub is_encrypted: bool,
    pub uses_shared_memory: bool,
    pub max_message_bytes: usize,
    /// Requests whose answers have not been handled, staged ones included.
    pub unconfirmed: usize,
    pub confirmed: u64,
    /// How many requests had been made at the last hand-over.
    handed_over: u64,
    /// The cells of those that the protocol has. It is never below the request lane's own count.
    backlog: usize,
    /// How many cells may be unconfirmed, as the protocol last said.
    window: usize,
    staged: Staged,
}

/// The handler and the bytes of a request that says who is calling.
pub(super) type Greeting = (u32, Vec<u8>);

pub(super) struct Peers {
    slots: Vec<Option<PeerState>>,
    /// The peers that have been dialed, which takes no `&mut`, and have not been given their slots yet.
    dialed: FrozenMap<Peer, Box<PeerState>>,
    /// The dials since the last adoption, in their order.
    dials: RefCell<Vec<(Peer, Option<Greeting>)>>,
    /// How many greetings have been staged.
    greetings: u64,
    /// The window of a peer that the protocol has said nothing of yet.
    first_window: usize,
    staging: Staging,
    pub departures: Departures,
    /// How many requests have been handed over. Staged ones are added then, to keep staging short.
    requests_handed_over: u64,
    /// Of those, how many have been confirmed or returned.
    pub requests_settled: u64,
    /// A peer whose room was wanted has confirmed requests since the wake handlers last ran.
    pub has_new_room: bool,
}

/// Borrows only the slots, so that the caller can use the other fields.
#[inline(always)]
fn find(slots: &mut [Option<PeerState>], peer: Peer) -> Option<&mut PeerState> {
    slots.get_mut(peer.index())?.as_mut().filter(|state| state.peer == peer)
}

impl Peers {
    pub fn new(pool: Pool, max_peers: usize, first_window: usize) -> Self {
        Self {
            slots: Vec::new(),
            dialed: FrozenMap::new(),
            dials: RefCell::default(),
            greetings: 0,
            first_window,
            staging: Staging::new(pool),
            departures: Departures::new(max_peers),
            requests_handed_over: 0,
            requests_settled: 0,
            has_new_room: false,
        }
    }

    /// Makes a record of a `peer` that has been dialed, unless there is one.
    pub fn note_dialed(
        &self,
        peer: Peer,
        address: SocketAddr,
        max_message_bytes: usize,
        greeting: Option<Greeting>,
    ) {
        if self.get(peer).is_none() {
            let state = PeerState::new(peer, address, max_message_bytes, self.first_window);
            self.dialed.insert(peer, Box::new(state));
        } else if greeting.is_none() {
            return;
        }
        self.dials.borrow_mut().push((peer, greeting));
    }

    /// Gives the peers that have been dialed their slots, and stages their greetings.
    #[inline(always)]
    pub fn adopt_dialed(&mut self) {
        if !self.dials.get_mut().is_empty() {
            self.adopt_each();
        }
    }

    #[cold]
    fn adopt_each(&mut self) {
        for (peer, greeting) in self.dials.take() {
            if let Some(state) = self.dialed.as_mut().remove(&peer) {
                let earlier = self.slot(peer).replace(*state);
                debug_assert!(
                    earlier.is_none(),
                    "a slot is reused only after its peer has departed"
                );
            }
            if let Some((handler, bytes)) = greeting
                && self.make_room_for_one(peer, bytes.len(), usize::MAX).is_ok()
            {
                self.stage_allowed(peer, handler, [&bytes[..]]);
                self.greetings += 1;
            }
        }
    }

    fn slot(&mut self, peer: Peer) -> &mut Option<PeerState> {
        if self.slots.len() <= peer.index() {
            self.slots.resize_with(peer.index() + 1, || None);
        }
        &mut self.slots[peer.index()]
    }

    /// The record of `peer`, which is made if there is none.
    pub fn ensure(
        &mut self,
        peer: Peer,
        address: SocketAddr,
        max_message_bytes: usize,
    ) -> &mut PeerState {
        self.adopt_dialed();
        let window = self.first_window;
        let new = || PeerState::new(peer, address, max_message_bytes, window);
        let state = self.slot(peer).get_or_insert_with(new);
        debug_assert_eq!(state.peer, peer, "a slot is reused only after its peer has departed");
        state
    }

    /// Forgets a peer whose staged requests have been handed over, and starts its departure.
    pub fn remove(&mut self, peer: Peer, cause: Cause) -> Option<PeerState> {
        let state = self.slots.get_mut(peer.index())?.take_if(|state| state.peer == peer)?;
        debug_assert!(state.staged.messages().len() == 0);
        let had_unconfirmed = state.unconfirmed > 0;
        self.departures.begin(peer, state.connection, Departure { cause, had_unconfirmed });
        Some(state)
    }

    #[inline]
    pub fn get(&self, peer: Peer) -> Option<&PeerState> {
        match self.slots.get(peer.index()) {
            Some(Some(state)) if state.peer == peer => Some(state),
            _ => self.get_dialed(peer),
        }
    }

    #[cold]
    fn get_dialed(&self, peer: Peer) -> Option<&PeerState> {
        self.dialed.get(&peer)
    }

    #[inline]
    pub fn get_mut(&mut self, peer: Peer) -> Option<&mut PeerState> {
        self.adopt_dialed();
        find(&mut self.slots, peer)
    }

    /// Those that have slots.
    pub fn iter(&self) -> impl Iterator<Item = &PeerState> {
        self.slots.iter().flatten()
    }

    /// Whether the program has been told all about the end of `peer`.
    #[inline]
    pub fn has_departed(&self, peer: Peer) -> bool {
        self.get(peer).is_none() && self.departures.connection_of(peer).is_none()
    }

    /// The error for a call that names a peer that is no longer here.
    #[cold]
    pub fn gone(&self, peer: Peer) -> Error {
        Error::Disconnected { peer, cause: self.departures.of(peer).cause }
    }

    /// Stages a request if it is within the peer's quota, and returns how many cells are now
    /// staged. If it is not, [`Self::make_room`] tells why.
    #[inline(always)]
    pub fn stage(&mut self, peer: Peer, handler: u32, bytes: &[u8]) -> Option<usize> {
        let state = find(&mut self.slots, peer).filter(|state| state.staged.is_within_quota())?;
        // Every limit allows one cell, so only a longer message is compared with the peer's.
        if bytes.len() <= PAYLOAD_BYTES {
            state.staged.push(handler, bytes);
        } else if bytes.len() <= state.max_message_bytes {
            self.staging.push_payload(&mut state.staged, handler, [bytes]);
        } else {
            return None;
        }
        state.unconfirmed += 1;
        Some(state.staged.messages().len())
    }

    /// Stages the request that [`Self::make_room`] has just allowed, and returns how many cells are
    /// now staged.
    #[inline]
    pub fn stage_allowed(&mut self, peer: Peer, handler: u32, payload: impl Payload) -> usize {
        let state = find(&mut self.slots, peer).expect("room has just been made for it");
        self.staging.push_payload(&mut state.staged, handler, payload);
        state.unconfirmed += 1;
        state.staged.messages().len()
    }

    /// Stages one-cell requests within the quota, until `most` cells are staged. Returns the first
    /// of `all` that it did not stage.
    #[inline]
    pub fn stage_short<'a, A: Args + ?Sized>(
        &mut self,
        peer: Peer,
        handler: u32,
        all: &mut impl Iterator<Item = A::Value<'a>>,
        most: usize,
    ) -> Option<A::Value<'a>> {
        let Some(state) = find(&mut self.slots, peer) else { return all.next() };
        state.staged.push_short::<A>(handler, all, most, |count| state.unconfirmed += count)
    }

    /// Allows a request of `bytes` to be staged, and then more until the window is full. It fails
    /// if that and `extra_cells` are unconfirmed already. If it succeeds, the request must be
    /// staged.
    #[inline]
    pub fn make_room(&mut self, peer: Peer, bytes: usize, extra_cells: usize) -> Result<()> {
        self.adopt_dialed();
        let Some(state) = find(&mut self.slots, peer) else { return Err(self.gone(peer)) };
        if bytes > state.max_message_bytes {
            return Err(Error::TooLarge { bytes, limit: state.max_message_bytes });
        } else if !state.has_room(extra_cells) {
            return Err(Error::Full);
        }
        self.staging.set_quota(peer, &mut state.staged, state.window.saturating_sub(state.backlog));
        Ok(())
    }

    /// As [`Self::make_room`], for just one request.
    pub fn make_room_for_one(
        &mut self,
        peer: Peer,
        bytes: usize,
        extra_cells: usize,
    ) -> Result<()> {
        self.make_room(peer, bytes, extra_cells)?;
        find(&mut self.slots, peer).expect("room has just been made for it").staged.allow_one();
        Ok(())
    }

    #[inline]
    pub fn has_staged(&self) -> bool {
        !self.staging.peers().is_empty()
    }

    /// How many requests have been accepted, for all peers past and present.
    pub fn requests_sent(&self) -> u64 {
        let with_staged = self.staging.peers().iter().filter_map(|&peer| self.get(peer));
        self.requests_handed_over
            + with_staged.map(|state| state.requests_sent() - state.handed_over).sum::<u64>()
            - self.greetings
    }

    /// Whether every request has been confirmed or returned.
    pub fn is_settled(&self) -> bool {
        !self.has_staged() && self.requests_settled == self.requests_handed_over
    }

    /// The staged requests, if just one peer has any.
    #[inline(always)]
    pub fn only_staged(&self) -> Option<(Peer, &Messages)> {
        let &[peer] = self.staging.peers() else { return None };
        Some((peer, self.get(peer)?.staged.messages()))
    }

    /// Moves all staged requests into their request lanes.
    #[inline]
    pub fn hand_over(&mut self, protocol: &mut Protocol) {
        self.hand_over_by(|peer, cells| protocol.known_channel(peer).queue_requests(cells));
    }

    /// Gives each peer's staged requests to `queue`. That must leave them empty, and return what
    /// the request lane then holds.
    #[inline(always)]
    pub fn hand_over_by(&mut self, mut queue: impl FnMut(Peer, &mut Messages) -> Backlog) {
        while let Some(peer) = self.staging.pop() {
            let state =
                find(&mut self.slots, peer).expect("a peer is removed only after a hand-over");
            self.requests_handed_over += state.requests_sent() - state.handed_over;
            state.handed_over = state.requests_sent();
            state.backlog += state.staged.messages().len();
            let in_lane = self.staging.hand_over(&mut state.staged, |cells| queue(peer, cells));
            debug_assert!(state.backlog >= in_lane.unconfirmed);
            state.window = in_lane.window;
        }
    }

    /// Notes that the answers to `requests` have been handled.
    #[inline(always)]
    pub fn confirm(&mut self, peer: Peer, requests: usize, are_sound: bool) -> Confirmation {
        let state = find(&mut self.slots, peer).expect("a peer with answers has not departed");
        debug_assert!(requests <= state.unconfirmed, "an answer is counted only for a request");
        let are_all = state.unconfirmed == requests;
        let are_short = state.unconfirmed == state.unconfirmed_cells();
        state.unconfirmed -= requests;
        state.confirmed += requests as u64;
        self.requests_settled += requests as u64;
        debug_assert!(self.requests_settled <= self.requests_handed_over);
        if state.wants_room && requests > 0 {
            state.wants_room = false;
            self.has_new_room = true;
        }
        Confirmation { requests, are_all, are_short, are_sound }
    }

    /// Notes what the peer's request lane still holds.
    #[inline(always)]
    pub fn set_backlog(&mut self, peer: Peer, backlog: Backlog) {
        if let Some(state) = self.get_mut(peer) {
            state.backlog = backlog.unconfirmed;
            state.window = backlog.window;
        }
    }
}

impl PeerState {
    fn new(peer: Peer, address: SocketAddr, max_message_bytes: usize, window: usize) -> Self {
        Self {
            peer,
            connection: peer,
            address,
            is_open: false,
            is_disconnected: false,
            wants_room: false,
            is_encrypted: false,
            uses_shared_memory: false,
            max_message_bytes,
            unconfirmed: 0,
            confirmed: 0,
            handed_over: 0,
            backlog: 0,
            window,
            staged: Staged::default(),
        }
    }

    #[inline]
    pub fn requests_sent(&self) -> u64 {
        self.confirmed + self.unconfirmed as u64
    }

    /// A second request is always let in, so that messages longer than the window overlap.
    #[inline]
    pub fn has_room(&self, extra_cells: usize) -> bool {
        self.unconfirmed_cells() < self.window.saturating_add(extra_cells) || self.unconfirmed < 2
    }

    /// How many of its unconfirmed cells lie beyond the window.
    #[inline]
    pub fn excess_cells(&self) -> usize {
        self.unconfirmed_cells().saturating_sub(self.window)
    }

    #[inline]
    fn unconfirmed_cells(&self) -> usize {
        self.backlog + self.staged.messages().len()
    }
}
