//! What handlers are given: requests, replies and events.

use std::ops::{Deref, DerefMut};
use std::time::Instant;

use super::args::{Args, ReplyId};
use super::context::Context;
use super::payload::Payload;
use crate::peer::{Cause, Peer};

/// A request being handled. It dereferences to the endpoint's [`Context`].
///
/// [`reply`](Self::reply) consumes it, so a second reply does not compile:
///
/// ```compile_fail,E0382
/// # use amcell::{Endpoint, ReplyId, RequestId};
/// const PONG: ReplyId<u32> = ReplyId::new(1);
/// Endpoint::builder().on_request(RequestId::<u32>::new(1), |request, n| {
///     request.reply(PONG, n);
///     request.reply(PONG, n);
/// });
/// ```
#[derive(Debug)]
pub struct Request<'a> {
    pub(super) context: &'a mut Context,
    pub(super) peer: Peer,
}

impl Request<'_> {
    /// Who sent the request.
    #[inline]
    pub fn peer(&self) -> Peer {
        self.peer
    }

    /// When the endpoint had all of the request, which may have waited for its turn since. While
    /// handlers keep the program busy, the socket is read only every 25 ms, so it can have reached
    /// the host a little sooner. One that came while the whole process was stopped, as by a debugger,
    /// counts from the beginning of that stop.
    pub fn arrived_at(&self) -> Instant {
        self.context.clock.to_instant(self.context.stops.earliest_arrival(self.context.arrived_at))
    }

    /// Says that this request gets no reply, and that the program is likely to send its peer one soon.
    /// The confirmation then shares that one's datagram or, in shared memory, waits for others. At the
    /// latest it leaves when a poll finds nothing to do or, if the program computes, in about 50 ms.
    #[inline]
    pub fn confirm_later(self) {
        self.context.answers.deferrable += 1;
    }

    /// Sends the one reply. A request that gets none is acknowledged by itself.
    ///
    /// A reply over [`Context::max_message_bytes`] is not sent: the request goes back to its
    /// sender with [`Failure::ReplyTooLarge`](crate::Failure::ReplyTooLarge).
    #[inline(always)]
    pub fn reply<A: Args + ?Sized>(self, id: ReplyId<A>, args: A::Value<'_>) {
        self.context.answers.reply(id.number(), A::as_bytes(&args));
    }

    /// As [`reply`](Self::reply), from any [`Payload`].
    pub fn reply_from<A: Args + ?Sized>(self, id: ReplyId<A>, payload: impl Payload) {
        self.context.answers.reply_from(id.number(), payload);
    }
}

/// A reply being handled. It dereferences to the endpoint's [`Context`], and cannot be replied to:
///
/// ```compile_fail,E0599
/// # use amcell::{Endpoint, ReplyId};
/// const PONG: ReplyId<u32> = ReplyId::new(1);
/// Endpoint::builder().on_reply(PONG, |reply, n| reply.reply(PONG, n));
/// ```
#[derive(Debug)]
pub struct Reply<'a> {
    pub(super) context: &'a mut Context,
    pub(super) peer: Peer,
}

impl Reply<'_> {
    /// Who sent the reply.
    #[inline]
    pub fn peer(&self) -> Peer {
        self.peer
    }
}

macro_rules! deref_to_context {
    ($($name:ident),*) => {$(
        impl Deref for $name<'_> {
            type Target = Context;

            #[inline]
            fn deref(&self) -> &Context {
                self.context
            }
        }

        impl DerefMut for $name<'_> {
            #[inline]
            fn deref_mut(&mut self) -> &mut Context {
                self.context
            }
        }
    )*};
}

deref_to_context!(Request, Reply);

/// A change in an endpoint's peers.
///
/// Each [channel](crate::Endpoint::open_channel) has events of its own. To count each client once, take
/// only the peers for which [`connection_of`](Context::connection_of) gives the peer itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Event {
    /// A connection has opened, whichever side called. This comes before any of its messages.
    Connected(Peer),
    /// A connection has ended, or could not be made. This comes after all of its messages and
    /// returned requests.
    Disconnected(Peer, Cause),
}
