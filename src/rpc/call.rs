//! Calls that have yet to be made, and the ways to make them.

use std::fmt;
use std::marker::PhantomData;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::calls::{Calls, TicketShared};
use super::codec::Message;
use super::error::{Error, Result};
use super::ticket::{CallId, Hold, Stream, Ticket};
use super::{Rpc, wire};
use crate::{Context, Endpoint, Peer, RequestId, State};

/// What is common to calls with one result and with many.
#[derive(Clone)]
pub(super) struct Plan<A> {
    key: State<Calls>,
    peer: Peer,
    procedure: RequestId<[u8]>,
    timeout: Option<Duration>,
    args: A,
}

/// A call with arguments `A` and result `R`, from a service's client. Nothing is sent until one
/// of its methods says how.
#[must_use = "a call does nothing until `call`, `start` or another of its methods is used"]
pub struct Call<A, R>(pub(super) Plan<A>, PhantomData<fn() -> R>);

/// A call of a `stream` procedure with items `T`, from a service's client.
#[must_use = "a call does nothing until `start` or another of its methods is used"]
pub struct StreamCall<A, T>(pub(super) Plan<A>, PhantomData<fn() -> T>);

/// How a call is queued: by an endpoint, which can wait for room, or by a handler, which cannot.
enum CallSender<'a> {
    Endpoint(&'a mut Endpoint),
    Handler(&'a mut Context),
}

impl CallSender<'_> {
    #[inline]
    fn context(&mut self) -> &mut Context {
        match self {
            Self::Endpoint(endpoint) => endpoint,
            Self::Handler(context) => context,
        }
    }
}

impl<A: Serialize> Plan<A> {
    #[inline(always)]
    fn send(&self, mut sender: CallSender, peer: Peer, is_stream: bool) -> Result<Hold> {
        let mut message = Message::new();
        let Some(()) = message.encode(&self.args) else { return Err(Error::BadArguments) };
        let deadline = self.timeout.and_then(|timeout| sender.context().now().checked_add(timeout));
        if let (Some(deadline), CallSender::Endpoint(endpoint)) = (deadline, &mut sender) {
            wait_for_room(endpoint, peer, deadline)?;
        }
        let context = sender.context();
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(context.now()));
        let (number, shared) = context.state_mut(self.key)?.open(peer, self.procedure.number())?;
        let shared = match shared {
            Some(shared) => shared,
            None => TicketShared::of(self.key, context),
        };
        let message = message.with_header(wire::header(number, wire::timeout_word(timeout)));

        let sent = match &mut sender {
            CallSender::Endpoint(endpoint) => endpoint.batch(peer, self.procedure, message),
            CallSender::Handler(context) => context.post(peer, self.procedure, message),
        };
        let id = CallId { key: self.key, number };
        if let Err(error) = sent {
            return Err(withdraw(sender.context(), id, error));
        } else if is_stream || deadline.is_some() {
            set_extras(sender.context(), id, is_stream, deadline);
        }
        Ok(Hold::new(number, shared))
    }

    fn send_one_way(&self, send: impl FnOnce(&[u8]) -> crate::Result<()>) -> Result<()> {
        let mut message = Message::new();
        message.encode(&self.args).ok_or(Error::BadArguments)?;
        let header = wire::header(wire::ONE_WAY, wire::timeout_word(self.timeout));
        send(message.with_header(header)).map_err(Error::of_unsent)
    }
}

#[cold]
fn withdraw(context: &mut Context, id: CallId, error: crate::Error) -> Error {
    context[id.key].withdraw(id.number);
    Error::of_unsent(error)
}

#[inline(never)]
fn set_extras(context: &mut Context, id: CallId, is_stream: bool, deadline: Option<Instant>) {
    let calls = &mut context[id.key];
    if is_stream {
        calls.set_stream(id.number);
    }
    if let Some(deadline) = deadline {
        calls.set_deadline(id.number, deadline);
        context.wake_at(deadline);
    }
}

/// A batch waits by itself, but knows no deadline.
#[inline(never)]
fn wait_for_room(endpoint: &mut Endpoint, peer: Peer, deadline: Instant) -> Result<()> {
    if endpoint.has_room(peer) {
        return Ok(());
    }
    let left = deadline.saturating_duration_since(endpoint.now());
    endpoint
        .wait()
        .on(peer)
        .keep_returned()
        .timeout(left)
        .until(|context| context.has_room(peer))
        .map_err(Error::of_unsent)
}

impl<A: Serialize, R: DeserializeOwned> Call<A, R> {
    #[doc(hidden)]
    #[inline]
    pub fn new(rpc: Rpc, peer: Peer, procedure: RequestId<[u8]>, args: A) -> Self {
        Self(Plan { key: rpc.calls, peer, procedure, timeout: None, args }, PhantomData)
    }

    /// Fails the call with [`Error::TimedOut`] if it takes longer. The server is told how
    /// long is left, so clocks need not agree.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.timeout = Some(timeout);
        self
    }

    /// Makes the call, and polls until it has ended.
    ///
    /// # Errors
    /// Any way that a call can [fail](Error).
    #[inline]
    pub fn call(&self, endpoint: &mut Endpoint) -> Result<R> {
        self.start(endpoint)?.wait(endpoint)
    }

    /// Adds the call to the peer's [batch](Endpoint::batch), which the next poll, wait or flush
    /// sends. While the peer's window is full it polls.
    ///
    /// # Errors
    /// If the call cannot be sent. It has then not run.
    #[inline(always)]
    pub fn start(&self, endpoint: &mut Endpoint) -> Result<Ticket<R>> {
        self.ticket(CallSender::Endpoint(endpoint), self.0.peer)
    }

    /// As [`start`](Self::start), without waiting, so that handlers can use it.
    ///
    /// # Errors
    /// [`Error::Busy`] if the peer's post queue is full, and otherwise as for `start`.
    pub fn post(&self, context: &mut Context) -> Result<Ticket<R>> {
        self.ticket(CallSender::Handler(context), self.0.peer)
    }

    /// [Posts](Self::post) the call, and has `callback` run with its result or any error, as a
    /// handler of its own.
    pub fn then(
        &self,
        context: &mut Context,
        callback: impl FnOnce(&mut Context, Result<R>) + Send + 'static,
    ) where
        R: 'static,
    {
        match self.post(context).or_else(|error| self.failed(context, error)) {
            Ok(ticket) => ticket.then(context, callback),
            Err(error) => callback(context, Err(error)),
        }
    }

    /// A ticket that holds `error`.
    fn failed(&self, context: &mut Context, error: Error) -> Result<Ticket<R>> {
        let key = self.0.key;
        let calls = context.state_mut(key)?;
        let (number, _) = calls.open(self.0.peer, 0)?;
        calls.close(number, Err(error));
        Ok(Ticket { hold: Hold::new(number, TicketShared::of(key, context)), result: PhantomData })
    }

    /// Starts the call to each of `peers`, in place of the client's own peer. A peer that cannot
    /// be called gets a ticket that holds the error.
    ///
    /// # Errors
    /// If the endpoint is not the client's, or has millions of calls pending.
    pub fn fan_out(
        &self,
        endpoint: &mut Endpoint,
        peers: impl IntoIterator<Item = Peer>,
    ) -> Result<Vec<Ticket<R>>> {
        let start =
            |peer| self.post_or_start(endpoint, peer).or_else(|error| self.failed(endpoint, error));
        peers.into_iter().map(start).collect()
    }

    /// Posting first keeps one peer's full window from delaying the calls to the others.
    fn post_or_start(&self, endpoint: &mut Endpoint, peer: Peer) -> Result<Ticket<R>> {
        match self.ticket(CallSender::Handler(endpoint), peer) {
            Err(Error::Busy) => self.ticket(CallSender::Endpoint(endpoint), peer),
            outcome => outcome,
        }
    }

    /// Sends the call now, and asks for no answer. If the procedure is unknown or panics, or the
    /// peer is lost, the request is [`Returned`](crate::Returned) like any other. A server that is
    /// busy or cannot decode the arguments only causes a warning in the caller's log.
    ///
    /// # Errors
    /// As for [`start`](Self::start).
    pub fn one_way(&self, endpoint: &mut Endpoint) -> Result<()> {
        self.0.send_one_way(|message| endpoint.request(self.0.peer, self.0.procedure, message))
    }

    /// As [`one_way`](Self::one_way), without waiting, so that handlers can use it.
    ///
    /// # Errors
    /// As for [`post`](Self::post).
    pub fn post_one_way(&self, context: &mut Context) -> Result<()> {
        self.0.send_one_way(|message| context.post(self.0.peer, self.0.procedure, message))
    }

    #[inline(always)]
    fn ticket(&self, sender: CallSender, peer: Peer) -> Result<Ticket<R>> {
        Ok(Ticket { hold: self.0.send(sender, peer, false)?, result: PhantomData })
    }
}

impl<A: Serialize, T: DeserializeOwned> StreamCall<A, T> {
    #[doc(hidden)]
    pub fn new(rpc: Rpc, peer: Peer, procedure: RequestId<[u8]>, args: A) -> Self {
        Self(Call::<A, T>::new(rpc, peer, procedure, args).0, PhantomData)
    }

    /// Fails the stream if all of it takes longer than this.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.timeout = Some(timeout);
        self
    }

    /// As [`Call::start`].
    ///
    /// # Errors
    /// If the call cannot be sent.
    pub fn start(&self, endpoint: &mut Endpoint) -> Result<Stream<T>> {
        Ok(Stream {
            hold: self.0.send(CallSender::Endpoint(endpoint), self.0.peer, true)?,
            item: PhantomData,
        })
    }

    /// As [`Call::post`].
    ///
    /// # Errors
    /// If the call cannot be sent.
    pub fn post(&self, context: &mut Context) -> Result<Stream<T>> {
        Ok(Stream {
            hold: self.0.send(CallSender::Handler(context), self.0.peer, true)?,
            item: PhantomData,
        })
    }
}

impl<A: Clone, R> Clone for Call<A, R> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<A: Clone, T> Clone for StreamCall<A, T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<A, R> fmt::Debug for Call<A, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Call").field(&self.0.procedure).field(&self.0.peer).finish()
    }
}

impl<A, T> fmt::Debug for StreamCall<A, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StreamCall").field(&self.0.procedure).field(&self.0.peer).finish()
    }
}
