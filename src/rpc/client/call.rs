//! Calls that have yet to be made, and the ways to make them.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::calls::Calls;
use super::remote::Reader;
use super::stream::Stream;
use super::submit::{InboxTaker, Order, Taker};
use super::ticket::{Hold, Ticket};
use crate::rpc::codec::{Arguments, Decoder, Encoder, Message, Schema};
use crate::rpc::error::{Error, Result};
use crate::rpc::metadata::Metadata;
use crate::rpc::procedure::{NoArguments, PING, Procedure};
use crate::rpc::wire::NUMBER_BYTES;
use crate::rpc::{Rpc, wire};
use crate::{Context, Endpoint, Peer, State};

/// What is common to calls with one result and with many.
#[derive(Clone)]
pub(super) struct Plan<A> {
    pub terms: Terms,
    args: A,
    encoder: Encoder<A>,
}

/// The part of a plan that is the same for every type of arguments.
#[derive(Clone)]
pub(super) struct Terms {
    pub key: State<Calls>,
    pub peer: Peer,
    pub procedure: &'static Procedure,
    pub timeout: Option<Duration>,
    pub metadata: Metadata,
}

/// A call with arguments `A` and result `R`, from a service's client. Nothing is sent until one
/// of its methods says how.
#[must_use = "a call does nothing until `call`, `start` or another of its methods is used"]
pub struct Call<A, R>(pub(super) Plan<A>, pub(super) Decoder<R>);

/// A call of a `stream` procedure with items `T`, from a service's client.
#[must_use = "a call does nothing until `start` or another of its methods is used"]
pub struct StreamCall<A, T>(pub(super) Plan<A>, pub(super) Decoder<T>);

/// How a call is queued: by an endpoint, which can wait for room, or by a handler, which cannot.
enum CallSender<'a> {
    Endpoint(&'a mut Endpoint),
    Handler(&'a mut Context),
    /// A handler's call that has a callback. It waits for room in the backlog.
    Callback(&'a mut Context),
}

impl CallSender<'_> {
    #[inline]
    fn context(&mut self) -> &mut Context {
        match self {
            Self::Endpoint(endpoint) => endpoint,
            Self::Handler(context) | Self::Callback(context) => context,
        }
    }
}

impl<A: Serialize> Plan<A> {
    #[inline(always)]
    pub fn encode(&self, room: usize, message: &mut Message) -> Result<()> {
        (self.encoder)(&self.terms.procedure.arguments, &self.args, room, message)
            .map_err(Error::invalid_arguments)
    }

    /// Starts a call that has a ticket. A plain call (with no timeout, metadata,
    /// interceptor or backlog) is sent from here, and any other by [`Calls::submit`].
    #[inline(always)]
    fn start(&self, mut sender: CallSender, peer: Peer, deadline: Option<Instant>) -> Result<Hold> {
        let mut message = Message::new();
        self.encode(NUMBER_BYTES, &mut message)?;
        let may_wait = matches!(&sender, CallSender::Callback(context) if !context.has_room(peer));
        let Terms { key, procedure, .. } = &self.terms;
        let context = sender.context();
        let calls = context.state_mut(*key)?;
        if may_wait || !(self.terms.is_plain() && calls.is_plain()) {
            let number = self.terms.submit(&mut sender, peer, deadline, Taker::Ticket, &message)?;
            return Ok(Hold::new(number, Calls::remote(*key, sender.context())));
        }
        let Some(entry) = calls.table.open(peer, procedure.id.number()) else {
            return Err(Error::Busy);
        };
        let number = entry.number;
        let spare = entry.spare_remote.take();
        let remote = spare.unwrap_or_else(|| Calls::remote(*key, context));
        let message = message.numbered(number);
        let sent = match &mut sender {
            CallSender::Endpoint(endpoint) => endpoint.batch(peer, procedure.id, message),
            CallSender::Handler(context) | CallSender::Callback(context) => {
                context.post(peer, procedure.id, message)
            }
        };
        match sent {
            Ok(()) => Ok(Hold::new(number, remote)),
            Err(error) => {
                sender.context()[*key].withdraw(number);
                Err(Error::of_unsent(error))
            }
        }
    }

    fn send_one_way(&self, mut sender: CallSender) -> Result<()> {
        let mut message = Message::new();
        self.encode(NUMBER_BYTES, &mut message)?;
        let peer = self.terms.peer;
        let deadline = self.terms.deadline(sender.context());
        self.terms.submit(&mut sender, peer, deadline, Taker::Nobody, &message)?;
        if let CallSender::Endpoint(endpoint) = sender {
            endpoint.wait_sent(peer)?;
        }
        Ok(())
    }

    fn open_stream<T>(&self, mut sender: CallSender, decode: Decoder<T>) -> Result<Stream<T>> {
        let mut message = Message::new();
        let inbox = Arc::default();
        self.encode(NUMBER_BYTES, &mut message)?;
        let deadline = self.terms.deadline(sender.context());
        let taker = Taker::Inbox(InboxTaker::new(&inbox, true));
        self.terms.submit(&mut sender, self.terms.peer, deadline, taker, &message)?;
        let remote = Calls::remote(self.terms.key, sender.context());
        Ok(Stream::new(Reader { remote, inbox }, decode, deadline))
    }
}

impl Terms {
    #[inline(always)]
    fn is_plain(&self) -> bool {
        self.timeout.is_none() && self.metadata.is_empty()
    }

    /// The deadline of a call that is made now.
    #[inline(always)]
    fn deadline(&self, context: &Context) -> Option<Instant> {
        self.timeout.and_then(|timeout| context.now().checked_add(timeout))
    }

    #[inline(never)]
    fn submit(
        &self,
        sender: &mut CallSender,
        peer: Peer,
        deadline: Option<Instant>,
        taker: Taker,
        message: &Message,
    ) -> Result<u32> {
        let Self { key, procedure, .. } = *self;
        sender.context().state(key)?;
        if let CallSender::Endpoint(endpoint) = sender {
            wait_for_room(endpoint, key, peer, deadline, matches!(taker, Taker::Nobody))?;
        }
        let metadata = self.metadata.clone();
        let may_wait = matches!(sender, CallSender::Callback(_));
        let order = &mut Order { peer, procedure, metadata, deadline, taker, may_wait };
        let context = sender.context();
        let arguments = &message.bytes()[NUMBER_BYTES..];
        let number = context.with_state(key, |calls, cx| calls.submit(cx, order, arguments))??;
        if let (CallSender::Endpoint(endpoint), wire::LONG_BYTES..) = (sender, arguments.len()) {
            endpoint.flush();
        }
        Ok(number)
    }
}

/// Polls until a call would go straight into the window of `peer`, or would wait for it to connect.
fn wait_for_room(
    endpoint: &mut Endpoint,
    key: State<Calls>,
    peer: Peer,
    deadline: Option<Instant>,
    is_one_way: bool,
) -> Result<()> {
    let has_room = |context: &mut Context| {
        context.has_room(peer)
            && (!is_one_way || context[key].one_way.has_room(peer))
            && !(context[key].backlog.has(peer) && context.is_open(peer))
    };
    if has_room(endpoint) {
        return Ok(());
    }
    let left = deadline.map(|deadline| deadline.saturating_duration_since(endpoint.now()));
    let mut wait = endpoint.wait().on(peer).keep_returned();
    if let Some(left) = left {
        wait = wait.timeout(left);
    }
    wait.until(has_room).map_err(Error::of_unsent)
}

impl<A: Serialize, R> Call<A, R> {
    #[doc(hidden)]
    #[inline]
    pub fn new<L: Arguments<Tuple = A>>(
        rpc: Rpc,
        peer: Peer,
        procedure: &'static Procedure,
        args: A,
    ) -> Self
    where
        R: Serialize + DeserializeOwned,
    {
        let terms =
            Terms { key: rpc.calls, peer, procedure, timeout: None, metadata: Metadata::new() };
        Self(
            Plan { terms, args, encoder: Schema::encode_arguments::<L> },
            procedure.result.encoding().decoder(),
        )
    }

    /// Adds a pair to the call's [`Metadata`].
    pub fn metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.terms.metadata.insert(key, value);
        self
    }

    /// Fails the call with [`Error::TimedOut`] if it takes longer, counted from when it is made. The
    /// server is told how long is left, so clocks need not agree, and does not start it after that.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.terms.timeout = Some(timeout);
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
        let deadline = self.0.terms.deadline(endpoint);
        self.ticket(CallSender::Endpoint(endpoint), self.0.terms.peer, deadline)
    }

    /// As [`start`](Self::start), without waiting, so that handlers can use it.
    ///
    /// # Errors
    /// [`Error::Busy`] if the peer's post queue is full, and otherwise as for `start`.
    pub fn post(&self, context: &mut Context) -> Result<Ticket<R>> {
        let deadline = self.0.terms.deadline(context);
        self.ticket(CallSender::Handler(context), self.0.terms.peer, deadline)
    }

    /// [Posts](Self::post) the call, and has `callback` run with its result or any error, as a
    /// handler of its own. While the peer's post queue is full, the call waits its turn.
    pub fn then(
        &self,
        context: &mut Context,
        callback: impl FnOnce(&mut Context, Result<R>) + Send + 'static,
    ) where
        R: 'static,
    {
        let peer = self.0.terms.peer;
        let deadline = self.0.terms.deadline(context);
        let ticket = self.ticket(CallSender::Callback(context), peer, deadline);
        match ticket.or_else(|error| self.failed(context, error)) {
            Ok(ticket) => ticket.then(context, callback),
            Err(error) => callback(context, Err(error)),
        }
    }

    /// A ticket that holds `error`.
    fn failed(&self, context: &mut Context, error: Error) -> Result<Ticket<R>> {
        let Terms { key, peer, .. } = self.0.terms;
        let calls = context.state_mut(key)?;
        let number = calls.table.open(peer, 0).ok_or(Error::Busy)?.number;
        calls.close(number, Err(error));
        Ok(Ticket { hold: Hold::new(number, Calls::remote(key, context)), decode: self.1 })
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
        let deadline = self.0.terms.deadline(endpoint);
        let start = |peer| {
            // Posting first keeps one peer's full window from delaying the calls to the others.
            let started = match self.ticket(CallSender::Handler(endpoint), peer, deadline) {
                Err(Error::Busy) => self.ticket(CallSender::Endpoint(endpoint), peer, deadline),
                posted => posted,
            };
            started.or_else(|error| self.failed(endpoint, error))
        };
        peers.into_iter().map(start).collect()
    }

    /// Sends the call now, and asks for no result. It either runs or comes back, like any request: if
    /// it fails, it is [`Returned`](crate::Returned) with the reason. A close waits until it has begun.
    ///
    /// While 8,192 one-way calls to the peer, or 32 MiB of them, have not ended, this polls.
    ///
    /// # Errors
    /// As for [`start`](Self::start).
    pub fn one_way(&self, endpoint: &mut Endpoint) -> Result<()> {
        self.0.send_one_way(CallSender::Endpoint(endpoint))
    }

    /// As [`one_way`](Self::one_way), without waiting, so that handlers can use it.
    ///
    /// # Errors
    /// As for [`post`](Self::post), and [`Error::Busy`] at twice the limits at which `one_way` waits.
    pub fn post_one_way(&self, context: &mut Context) -> Result<()> {
        self.0.send_one_way(CallSender::Handler(context))
    }

    #[inline(always)]
    fn ticket(
        &self,
        sender: CallSender,
        peer: Peer,
        deadline: Option<Instant>,
    ) -> Result<Ticket<R>> {
        Ok(Ticket { hold: self.0.start(sender, peer, deadline)?, decode: self.1 })
    }
}

impl Call<(), ()> {
    /// A ping's answer has no value to decode.
    pub(in crate::rpc) fn ping(rpc: Rpc, peer: Peer) -> Self {
        Self(Self::new::<NoArguments>(rpc, peer, PING, ()).0, |_| Ok(()))
    }
}

impl<A: Serialize, T> StreamCall<A, T> {
    #[doc(hidden)]
    pub fn new<L: Arguments<Tuple = A>>(
        rpc: Rpc,
        peer: Peer,
        procedure: &'static Procedure,
        args: A,
    ) -> Self
    where
        T: Serialize + DeserializeOwned,
    {
        let Call(plan, decode) = Call::new::<L>(rpc, peer, procedure, args);
        Self(plan, decode)
    }

    /// Adds a pair to the call's [`Metadata`].
    pub fn metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.terms.metadata.insert(key, value);
        self
    }

    /// Fails the stream if all of it takes longer than this.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.terms.timeout = Some(timeout);
        self
    }

    /// As [`Call::start`].
    ///
    /// # Errors
    /// If the call cannot be sent.
    pub fn start(&self, endpoint: &mut Endpoint) -> Result<Stream<T>> {
        self.0.open_stream(CallSender::Endpoint(endpoint), self.1)
    }

    /// As [`Call::post`].
    ///
    /// # Errors
    /// If the call cannot be sent.
    pub fn post(&self, context: &mut Context) -> Result<Stream<T>> {
        self.0.open_stream(CallSender::Handler(context), self.1)
    }
}

impl<A: Clone, R> Clone for Call<A, R> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1)
    }
}

impl<A: Clone, T> Clone for StreamCall<A, T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1)
    }
}

impl<A, R> fmt::Debug for Call<A, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Call").field(&self.0.terms.procedure.id).field(&self.0.terms.peer).finish()
    }
}

impl<A, T> fmt::Debug for StreamCall<A, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StreamCall")
            .field(&self.0.terms.procedure.id)
            .field(&self.0.terms.peer)
            .finish()
    }
}
