//! Requests that come back to their sender.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::mem::take;

use super::args::{Args, RequestId};
use crate::peer::{Cause, Peer};

/// A request that was accepted for sending, and did not end with its answer handled.
#[derive(Clone, PartialEq, Eq)]
pub struct Returned {
    pub(super) peer: Peer,
    pub(super) handler: u32,
    pub(super) name: Option<&'static str>,
    pub(super) bytes: Vec<u8>,
    pub(super) failure: Failure,
    pub(super) outcome: Outcome,
    /// What a layer has said of the failure.
    pub(super) reason: Option<Box<str>>,
    pub(super) is_from_layer: bool,
}

/// Sending more of the same to a peer stops once its unread returned requests take this much memory.
const MAX_UNREAD_BYTES: usize = 1 << 20;
/// Sending them to any peer stops once those of all peers, past and present, take this much.
const MAX_TOTAL_UNREAD_BYTES: usize = 256 << 20;
/// If the unread requests were for more handlers than this, the limits hold for every handler.
const MAX_HANDLERS: usize = 1024;

/// The returned requests that no handler has taken, and no poll has reported yet.
#[derive(Default)]
pub(super) struct UnreadReturns {
    /// A wait on one peer need not look at the others'.
    by_peer: HashMap<Peer, Unread>,
    /// The handlers that they were for, and perhaps those of some that have been read.
    handlers: HashSet<u32>,
    count: u64,
    bytes: usize,
}

#[derive(Default)]
struct Unread {
    /// Each with its place in the order of return.
    requests: Vec<(u64, Returned)>,
    bytes: usize,
}

impl UnreadReturns {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// Whether too many are unread for `peer`. One peer's failures do not hold the others up.
    #[inline]
    pub fn is_over_limit(&self, peer: Peer) -> bool {
        self.bytes > MAX_UNREAD_BYTES
            && (self.bytes > MAX_TOTAL_UNREAD_BYTES
                || self.by_peer.get(&peer).is_some_and(|unread| unread.bytes > MAX_UNREAD_BYTES))
    }

    /// Whether more requests for `handler` would add to them. A layer claims its own as they return, so
    /// the program's failures never stop it.
    pub fn has_any_for(&self, handler: u32) -> bool {
        self.handlers.contains(&handler) || self.handlers.len() > MAX_HANDLERS
    }

    pub fn push(&mut self, returned: Returned) {
        self.handlers.insert(returned.handler);
        self.count += 1;
        self.bytes += returned.memory();
        let unread = self.by_peer.entry(returned.peer).or_default();
        unread.bytes += returned.memory();
        unread.requests.push((self.count, returned));
    }

    /// Takes those of one peer, or all, in the order that they came back.
    #[cold]
    pub fn take(&mut self, peer: Option<Peer>) -> Option<Vec<Returned>> {
        let mut taken = match peer {
            Some(peer) => self.by_peer.remove(&peer)?.requests,
            None => {
                Vec::from_iter(take(&mut self.by_peer).into_values().flat_map(|it| it.requests))
            }
        };
        taken.sort_by_key(|&(place, _)| place);
        self.bytes -= taken.iter().map(|(_, returned)| returned.memory()).sum::<usize>();
        if self.is_empty() {
            self.handlers = HashSet::new();
        }
        Some(taken.into_iter().map(|(_, returned)| returned).collect())
    }
}

/// The names of handlers that requests have lately gone to, for messages about those that return.
#[derive(Default)]
pub(super) struct Names([(u32, Option<&'static str>); 32]);

impl Names {
    #[inline]
    pub fn note<A: ?Sized>(&mut self, id: RequestId<A>) {
        self.0[id.number() as usize % self.0.len()] = (id.number(), id.name());
    }

    pub fn of(&self, handler: u32) -> Option<&'static str> {
        let (number, name) = self.0[handler as usize % self.0.len()];
        name.filter(|_| number == handler)
    }
}

/// Whether the handler of a [`Returned`] request ran.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    /// It did not, and never will, so sending the request again is safe.
    NotRun,
    /// It may have run, or may still, once.
    MayHaveRun,
    /// It ran, though perhaps not to its end.
    Ran,
}

/// Why a request was [`Returned`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// The peer has no handler with the request's ID.
    #[error("the peer has no such handler")]
    UnknownHandler,
    /// The arguments do not have the size of the handler's type.
    #[error("the peer's handler takes arguments of another size")]
    WrongSize,
    /// The handler panicked.
    #[error("the peer's handler panicked")]
    Panicked,
    /// The request is longer than the peer accepts.
    #[error("the peer accepts at most {limit} bytes")]
    #[non_exhaustive]
    TooLarge {
        /// The peer's limit in bytes.
        limit: usize,
    },
    /// The peer had no [memory to spare](crate::Builder::max_reassembly_bytes) for the request: it is
    /// longer than all of that, or stopped halfway for 10 s while others waited.
    #[error("the peer has no memory to spare for it; try again later")]
    Overloaded,
    /// The reply was longer than one of the two sides allows.
    #[error("its reply is over the limit of {limit} bytes")]
    #[non_exhaustive]
    ReplyTooLarge {
        /// The limit in bytes.
        limit: usize,
    },
    /// The reply stopped halfway for 10 s, while other messages waited for its memory.
    #[error("its reply stopped halfway for 10 s, while memory was short")]
    ReplyStalled,
    /// This endpoint has no handler with the reply's ID.
    #[error(
        "this endpoint has no handler for its reply; add one with `on_reply`, or `amcell_on_reply` in C"
    )]
    UnknownReplyHandler,
    /// The reply does not have the size of its handler's type.
    #[error("the handler for its reply takes arguments of another size")]
    WrongReplySize,
    /// The reply's handler panicked.
    #[error("the handler for its reply panicked")]
    ReplyHandlerPanicked,
    /// The connection ended before the answer came.
    #[error("{0}")]
    Disconnected(Cause),
    /// A layer has [returned](crate::Context::return_request) it, and can give a
    /// [reason](Returned::reason).
    #[error("a layer has returned it")]
    Declined,
}

impl Failure {
    /// The outcome, where the failure alone tells it.
    pub(super) fn outcome(self) -> Outcome {
        match self {
            Self::UnknownHandler | Self::WrongSize | Self::TooLarge { .. } | Self::Overloaded => {
                Outcome::NotRun
            }
            Self::Disconnected(_) => Outcome::MayHaveRun,
            _ => Outcome::Ran,
        }
    }
}

impl Returned {
    /// A request to `id` with these `bytes`, for a layer to [return](crate::Context::return_request).
    pub fn new<A: Args + ?Sized>(
        peer: Peer,
        id: RequestId<A>,
        bytes: Vec<u8>,
        failure: Failure,
        outcome: Outcome,
    ) -> Self {
        let handler = id.number();
        let name = id.name();
        Self { peer, handler, name, bytes, failure, outcome, reason: None, is_from_layer: true }
    }

    /// Adds the layer's own words for the failure.
    #[must_use]
    pub fn with_reason(self, reason: impl fmt::Display) -> Self {
        Self { reason: Some(reason.to_string().into()), ..self }
    }

    fn memory(&self) -> usize {
        size_of::<Self>() + self.bytes.len() + self.reason().map_or(0, str::len)
    }

    /// The peer that the request was for.
    pub fn peer(&self) -> Peer {
        self.peer
    }

    /// The [number](RequestId::number) of the request's handler.
    pub fn handler(&self) -> u32 {
        self.handler
    }

    /// The request's arguments, as bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The request's arguments, if it was sent to `id`. For slices, use [`slice`](Self::slice).
    pub fn args<T: bytemuck::Pod>(&self, id: RequestId<T>) -> Option<T> {
        <T as Args>::read(&self.bytes, |value| value).filter(|_| id.number() == self.handler)
    }

    /// A copy of the request's arguments, if it was sent to `id`.
    pub fn slice<T: bytemuck::Pod>(&self, id: RequestId<[T]>) -> Option<Vec<T>> {
        (id.number() == self.handler).then(|| <[T] as Args>::read(&self.bytes, <[T]>::to_vec))?
    }

    /// Why the request came back.
    pub fn failure(&self) -> Failure {
        self.failure
    }

    /// What the layer that has returned it says of the failure.
    pub fn reason(&self) -> Option<&str> {
        self.reason.as_deref()
    }

    /// Whether its handler ran.
    pub fn outcome(&self) -> Outcome {
        self.outcome
    }

    /// Whether a layer has [returned](crate::Context::return_request) it, and not the endpoint.
    pub fn is_from_layer(&self) -> bool {
        self.is_from_layer
    }
}

impl fmt::Debug for Returned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // An error that `main` returns is shown this way, so it has the words too.
        f.debug_struct("Returned")
            .field("message", &format_args!("{self}"))
            .field("peer", &self.peer)
            .field("handler", &self.handler)
            .field("failure", &self.failure)
            .field("outcome", &self.outcome)
            .finish_non_exhaustive()
    }
}

impl fmt::Display for Returned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name {
            Some(name) => write!(f, "a request for {name:?}")?,
            None => write!(f, "a request for handler {:#010x}", self.handler)?,
        }
        match self.reason() {
            Some(reason) => write!(f, " failed ({}): {reason}", self.outcome),
            None => write!(f, " failed ({}): {}", self.outcome, self.failure),
        }
    }
}

impl std::error::Error for Returned {}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotRun => "not run",
            Self::MayHaveRun => "may have run",
            Self::Ran => "ran",
        })
    }
}
