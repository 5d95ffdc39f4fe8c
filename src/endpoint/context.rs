//! What handlers can do: all of an endpoint that neither polls nor waits.

use std::collections::HashMap;
use std::fmt;
use std::net::SocketAddr;
use std::ops::{Index, IndexMut};
use std::panic::Location;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use super::args::{Args, RequestId};
use super::dial::Dialer;
use super::error::{Error, Result};
use super::outgoing::Answers;
use super::payload::Payload;
use super::peers::Peers;
use super::returned::{Names, Returned, UnreadReturns};
use super::state::{Lent, State, States};
use crate::key::PublicKey;
use crate::peer::{Cause, Peer};
use crate::runtime::{Clock, Stops};
use crate::time::{NEVER, Nanos};
use crate::wire::cell::PAYLOAD_BYTES;

/// The part of an endpoint that handlers can use: its state, its peers, [`post`](Self::post) and
/// [`start_connect`](Self::start_connect).
///
/// [`Endpoint`](crate::Endpoint), [`Request`](crate::Request) and [`Reply`](crate::Reply) all
/// dereference to it, so a function that takes `&mut Context` can be called from anywhere. It
/// cannot poll or wait, and so neither can a handler:
///
/// ```compile_fail,E0599
/// # use amcell::{Endpoint, RequestId};
/// Endpoint::builder().on_request(RequestId::<u32>::new(1), |mut request, _| {
///     request.poll();
/// });
/// ```
pub struct Context {
    /// It comes first, so that the port is free before the program's state is dropped.
    pub(super) dialer: Dialer,
    pub(super) states: States,
    pub(super) peers: Peers,
    /// Those of the peers that have one. Each stays until its peer's end has been announced.
    pub(super) identities: HashMap<Peer, PublicKey>,
    pub(super) answers: Answers,
    pub(super) names: Names,
    pub(super) clock: Clock,
    /// When the wake handlers are due.
    pub(super) alarm: Nanos,
    /// When the request that is being handled was read.
    pub(super) arrived_at: Nanos,
    pub(super) stops: Arc<Stops>,
    pub(super) post_cells: usize,
    pub(super) waiting_at: Option<&'static Location<'static>>,
    /// What layers have returned since the wake handlers last ran.
    pub(super) returned_by_layers: Vec<Returned>,
    /// The peers that are to be disconnected when the running handler has returned, and why.
    pub(super) disconnects: Vec<(Peer, Cause)>,
    waker: Waker,
    unread: UnreadReturns,
}

impl Context {
    pub(super) fn new(
        dialer: Dialer,
        states: States,
        peers: Peers,
        answers: Answers,
        stops: Arc<Stops>,
        waker: Waker,
        post_cells: usize,
    ) -> Self {
        let clock = dialer.engine.clock();
        Self {
            dialer,
            states,
            peers,
            answers,
            identities: HashMap::new(),
            names: Names::default(),
            clock,
            alarm: NEVER,
            arrived_at: 0,
            stops,
            waiting_at: None,
            returned_by_layers: Vec::new(),
            disconnects: Vec::new(),
            post_cells,
            waker,
            unread: UnreadReturns::default(),
        }
    }

    /// Queues a request without waiting. It is sent when the handler has returned or, outside a
    /// handler, by the next poll or flush. Requests to one peer keep their order however they
    /// were made.
    ///
    /// # Errors
    /// [`Error::Full`] if the peer's [post queue](crate::Builder::post_queue_cells) is full, and
    /// otherwise as for [`Endpoint::request`](crate::Endpoint::request).
    #[inline]
    pub fn post<A: Args + ?Sized>(
        &mut self,
        peer: Peer,
        id: RequestId<A>,
        args: A::Value<'_>,
    ) -> Result<()> {
        self.stage(peer, id, A::as_bytes(&args), self.post_cells)
    }

    /// As [`post`](Self::post), from any [`Payload`].
    ///
    /// # Errors
    /// As for [`post`](Self::post).
    pub fn post_from<A: Args + ?Sized>(
        &mut self,
        peer: Peer,
        id: RequestId<A>,
        payload: impl Payload,
    ) -> Result<()> {
        self.make_room(peer, id, payload.length(), self.post_cells)?;
        self.peers.stage_allowed(peer, id.number(), payload);
        Ok(())
    }

    /// As [`post_from`](Self::post_from), however full the queue is. This is for a layer's messages
    /// that must not be refused, such as answers and credit. The layer must bound their number itself,
    /// and [`excess_bytes`](Self::excess_bytes) tells it when to make no more.
    ///
    /// # Errors
    /// As for [`post`](Self::post), but never [`Error::Full`].
    #[inline]
    pub fn enqueue<A: Args + ?Sized>(
        &mut self,
        peer: Peer,
        id: RequestId<A>,
        payload: impl Payload,
    ) -> Result<()> {
        self.make_room(peer, id, payload.length(), usize::MAX)?;
        self.peers.stage_allowed(peer, id.number(), payload);
        Ok(())
    }

    /// How many bytes of unconfirmed requests to `peer` lie beyond its window.
    #[inline]
    pub fn excess_bytes(&self, peer: Peer) -> usize {
        self.peers.get(peer).map_or(0, |state| state.excess_cells() * PAYLOAD_BYTES)
    }

    /// [Disconnects](crate::Endpoint::disconnect) a peer when the running handler has returned, or else at the
    /// next poll. None of its further requests runs.
    pub fn disconnect(&mut self, peer: Peer) {
        self.disconnect_for(peer, Cause::Closed);
    }

    /// As [`disconnect`](Self::disconnect), for a peer that must not take this for a clean close. This side's event
    /// has the `cause`. The peer's has [`TooSlow`](Cause::TooSlow) or [`Unhandled`](Cause::Unhandled) too, and
    /// [`GivenUp`](Cause::GivenUp) for most others.
    pub fn disconnect_for(&mut self, peer: Peer, cause: Cause) {
        if self.peers.get(peer).is_some() {
            self.disconnects.push((peer, cause));
            // This ends the current turn, which may be the peer's.
            self.answers.room = 0;
            self.waker.wake_by_ref();
        }
    }

    /// Gives back a buffer that a handler has [kept](crate::Builder::on_request_owned), so that a later
    /// long message needs no fresh pages.
    #[inline]
    pub fn recycle(&mut self, buffer: Vec<u8>) {
        self.answers.pool.put(buffer);
    }

    /// Stages a request if fewer cells are unconfirmed than the window and `extra_cells`.
    #[inline(always)]
    pub(super) fn stage<A: ?Sized>(
        &mut self,
        peer: Peer,
        id: RequestId<A>,
        bytes: &[u8],
        extra_cells: usize,
    ) -> Result<()> {
        while self.peers.stage(peer, id.number(), bytes).is_none() {
            self.make_room(peer, id, bytes.len(), extra_cells)?;
        }
        Ok(())
    }

    /// Lets the next request to `peer` be staged, or says why it cannot be.
    #[inline(always)]
    pub(super) fn make_room<A: ?Sized>(
        &mut self,
        peer: Peer,
        id: RequestId<A>,
        bytes: usize,
        extra_cells: usize,
    ) -> Result<()> {
        self.names.note(id);
        self.make_room_by_number(peer, id.number(), bytes, extra_cells)
    }

    #[inline(never)]
    fn make_room_by_number(
        &mut self,
        peer: Peer,
        handler: u32,
        bytes: usize,
        extra_cells: usize,
    ) -> Result<()> {
        if !self.unread.is_over_limit(peer) {
            return self.peers.make_room(peer, bytes, extra_cells);
        }
        if self.unread.has_any_for(handler) && self.peers.get(peer).is_some() {
            return Err(Error::ReturnedUnread);
        }
        self.peers.make_room_for_one(peer, bytes, extra_cells)
    }

    /// The value behind `key`. Indexing does the same, and panics where this fails.
    ///
    /// # Errors
    /// [`Error::StateUnavailable`] if the key is another endpoint's, or the running handler has
    /// the value as its argument.
    #[inline]
    pub fn state<T: 'static>(&self, key: State<T>) -> Result<&T> {
        match self.states.get(key) {
            Some(value) => Ok(value),
            None => Err(Error::StateUnavailable),
        }
    }

    /// The value behind `key`, to change.
    ///
    /// # Errors
    /// As for [`state`](Self::state).
    #[inline(always)]
    pub fn state_mut<T: 'static>(&mut self, key: State<T>) -> Result<&mut T> {
        match self.states.get_mut(key) {
            Some(value) => Ok(value),
            None => Err(Error::StateUnavailable),
        }
    }

    /// Lends `body` a value and the context together, as a handler has them.
    ///
    /// # Errors
    /// As for [`state`](Self::state).
    #[inline]
    pub fn with_state<T: 'static, R>(
        &mut self,
        key: State<T>,
        body: impl FnOnce(&mut T, &mut Self) -> R,
    ) -> Result<R> {
        /// Puts the value back even if `body` panics.
        struct StateLoan<'a, T>(&'a mut Context, Option<Lent<T>>);
        impl<T> StateLoan<'_, T> {
            #[inline(always)]
            fn repay(&mut self) {
                if let Some(lent) = self.1.take() {
                    self.0.states.restore(lent);
                }
            }
        }
        impl<T> Drop for StateLoan<'_, T> {
            fn drop(&mut self) {
                self.repay();
            }
        }
        let lent = self.states.lend(key);
        let mut loan = StateLoan(self, lent);
        let Some(value) = loan.1.as_mut().map(Lent::value) else {
            return Err(Error::StateUnavailable);
        };
        let outcome = body(value, loan.0);
        // Doing this here keeps the drop, which is not inlined, off the path of every message.
        loan.repay();
        std::mem::forget(loan);
        Ok(outcome)
    }

    /// The key of the first state of type `T`. With a private type, a layer can find its own
    /// state from any context.
    pub fn find_state<T: 'static>(&self) -> Option<State<T>> {
        self.states.find()
    }

    /// The peers that are connected. Each further [channel](crate::Endpoint::open_channel) is one.
    pub fn peers(&self) -> impl Iterator<Item = Peer> {
        self.peers.iter().filter(|state| state.is_open).map(|state| state.peer)
    }

    /// Succeeds while `peer` is connected, or being connected to.
    ///
    /// # Errors
    /// [`Error::Disconnected`], with the cause.
    #[inline]
    pub fn check_peer(&self, peer: Peer) -> Result<()> {
        if self.peers.get(peer).is_some() { Ok(()) } else { Err(self.peers.gone(peer)) }
    }

    /// The connection that `peer` is a further [channel](crate::Endpoint::open_channel) of, or
    /// `peer` itself if it is a connection. It is known until the handlers of the peer's
    /// [`Event::Disconnected`](crate::Event::Disconnected) have returned.
    pub fn connection_of(&self, peer: Peer) -> Option<Peer> {
        let connected = self.peers.get(peer).map(|state| state.connection);
        connected.or_else(|| self.peers.departures.connection_of(peer))
    }

    /// The peer's address, until its [`Event::Disconnected`](crate::Event::Disconnected). It
    /// changes if the peer moves.
    pub fn peer_addr(&self, peer: Peer) -> Option<SocketAddr> {
        self.peers.get(peer).map(|state| state.address)
    }

    /// Who `peer` has proved to be, if it has an [identity](crate::Builder::identity). It is known
    /// from its [`Event::Connected`](crate::Event::Connected) until the handlers of its
    /// [`Event::Disconnected`](crate::Event::Disconnected) have returned.
    #[inline]
    pub fn peer_identity(&self, peer: Peer) -> Option<PublicKey> {
        self.identities.get(&peer).copied()
    }

    /// Whether `peer` is connected with [encryption](crate::Builder::encrypt).
    pub fn is_encrypted(&self, peer: Peer) -> bool {
        self.peers.get(peer).is_some_and(|state| state.is_encrypted)
    }

    /// Whether `peer` is connected through [shared memory](crate::Builder::shared_memory).
    pub fn uses_shared_memory(&self, peer: Peer) -> bool {
        self.peers.get(peer).is_some_and(|state| state.uses_shared_memory)
    }

    /// The longest message that can go to `peer`: the lower of the two sides' limits, or 0 if it
    /// is not connected.
    #[inline]
    pub fn max_message_bytes(&self, peer: Peer) -> usize {
        self.peers.get(peer).map_or(0, |state| state.max_message_bytes)
    }

    /// How many requests to `peer` have not yet been handled and had their replies handled.
    #[inline]
    pub fn unconfirmed(&self, peer: Peer) -> usize {
        self.peers.get(peer).map_or(0, |state| state.unconfirmed)
    }

    /// How many requests to `peer` have been confirmed or returned. Together with those that are
    /// [unconfirmed](Self::unconfirmed), that is the place of the latest among all that it has been sent.
    #[inline]
    pub fn confirmed(&self, peer: Peer) -> u64 {
        self.peers.get(peer).map_or(0, |state| state.confirmed)
    }

    /// Whether every request to every peer has been confirmed or returned.
    pub fn is_settled(&self) -> bool {
        self.peers.is_settled()
    }

    /// How many requests this endpoint has accepted for sending, to all peers.
    pub fn requests_sent(&self) -> u64 {
        self.peers.requests_sent()
    }

    /// The line of the program whose wait is running this handler, if that wait has no timeout.
    pub fn waiting_at(&self) -> Option<&'static Location<'static>> {
        self.waiting_at
    }

    /// Whether a request to `peer` would be taken without waiting for its window.
    #[inline(always)]
    pub fn has_room(&self, peer: Peer) -> bool {
        self.peers.get(peer).is_some_and(|state| state.has_room(0))
    }

    /// Whether the connection to `peer` has been made, and its end has not been announced yet.
    #[inline]
    pub fn is_open(&self, peer: Peer) -> bool {
        self.peers.get(peer).is_some_and(|state| state.is_open)
    }

    /// Whether `peer` has stopped answering, and has not been given up yet. Its process is then stopped, or the
    /// network drops its datagrams. A program that only computes does answer.
    pub fn is_silent(&self, peer: Peer) -> bool {
        self.dialer.engine.lock().protocol.is_overdue(peer)
    }

    /// The endpoint's time: the real one, or that of its [simulated network](crate::sim).
    pub fn now(&self) -> Instant {
        self.clock.to_instant(self.clock.now())
    }

    /// A way for any thread to read [the endpoint's time](Self::now).
    pub fn clock(&self) -> super::Clock {
        super::Clock(self.clock.clone())
    }

    /// Has the [`on_wake`](crate::Builder::on_wake) handlers run once, when `peer` next confirms a
    /// request. That is when a full window or post queue can have room again.
    pub fn wake_on_room(&mut self, peer: Peer) {
        if let Some(state) = self.peers.get_mut(peer) {
            state.wants_room = true;
        }
    }

    /// Has the [`on_wake`](crate::Builder::on_wake) handlers run at `time`, if not before.
    ///
    /// Only the earliest time is kept, and any wake-up clears it, so a handler that still needs a
    /// time sets it again.
    pub fn wake_at(&mut self, time: Instant) {
        self.alarm = self.alarm.min(self.clock.to_nanos(time));
    }

    /// A waker that any thread can use to end the endpoint's sleep. The endpoint then runs its
    /// [`on_wake`](crate::Builder::on_wake) handlers, and a wait looks at its condition again.
    pub fn waker(&self) -> Waker {
        self.waker.clone()
    }

    /// Has a request come back like one that the endpoint returns, in this poll or else the next. It
    /// is for a layer that learns of a failure only after the request has been confirmed.
    pub fn return_request(&mut self, returned: Returned) {
        self.returned_by_layers.push(returned);
        self.waker.wake_by_ref();
    }

    pub(super) fn has_returned(&self) -> bool {
        !self.unread.is_empty()
    }

    pub(super) fn keep_returned(&mut self, returned: Returned) {
        self.unread.push(returned);
    }

    /// Hands over the returned requests of one peer, or of all, as an error.
    #[inline(always)]
    pub(super) fn report_returned(&mut self, peer: Option<Peer>) -> Result<()> {
        if self.unread.is_empty() {
            return Ok(());
        }
        self.unread.take(peer).map_or(Ok(()), |requests| Err(Error::Returned(requests)))
    }
}

impl<T: 'static> Index<State<T>> for Context {
    type Output = T;

    #[inline(always)]
    #[track_caller]
    fn index(&self, key: State<T>) -> &T {
        match self.state(key) {
            Ok(value) => value,
            Err(error) => panic!("{key:?}: {error}"),
        }
    }
}

impl<T: 'static> IndexMut<State<T>> for Context {
    #[inline(always)]
    #[track_caller]
    fn index_mut(&mut self, key: State<T>) -> &mut T {
        match self.state_mut(key) {
            Ok(value) => value,
            Err(error) => panic!("{key:?}: {error}"),
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("peers", &self.peers().count()).finish_non_exhaustive()
    }
}
