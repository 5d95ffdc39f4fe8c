//! The handler tables, and the arguments that handlers are given.

use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::args::{Args, ReplyId};
use super::context::Context;
use super::returned::Returned;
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

    /// Sends the one reply. A request that gets none is acknowledged by itself.
    ///
    /// A reply over [`Context::max_message_bytes`] is not sent: the request goes back to its
    /// sender with [`Failure::ReplyTooLarge`](crate::Failure::ReplyTooLarge).
    #[inline]
    pub fn reply<A: Args + ?Sized>(self, id: ReplyId<A>, args: A::Value<'_>) {
        self.context.answers.reply(id.number(), A::as_bytes(&args));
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A connection has opened, whichever side called. This comes before any of its messages.
    Connected(Peer),
    /// A connection has ended, or could not be made. This comes after all of its messages and
    /// returned requests.
    Disconnected(Peer, Cause),
}

/// Returns `None` if the bytes have the wrong size.
pub(super) type Handler = Box<dyn FnMut(&mut Context, Peer, &[u8]) -> Option<()> + Send>;
pub(super) type EventHandler = Box<dyn FnMut(&mut Context, Event) + Send>;
pub(super) type WakeHandler = Box<dyn FnMut(&mut Context) + Send>;
pub(super) type ReturnedHandler = Box<dyn FnMut(&mut Context, Returned) + Send>;
pub(super) type Interceptor = Box<dyn FnMut(&mut Context, &Returned) -> bool + Send>;

/// Why a handler did not run to its end.
#[derive(Clone, Copy)]
pub(super) enum Miss {
    Unknown,
    WrongSize,
    Panicked,
}

/// Handlers sorted by ID.
#[derive(Default)]
pub(super) struct Table {
    entries: Vec<(u32, Handler)>,
    labels: Vec<String>,
    last_used: usize,
}

impl Table {
    /// Fails with a message if the ID is taken.
    pub fn insert(&mut self, id: u32, label: String, handler: Handler) -> Result<(), String> {
        match self.entries.binary_search_by_key(&id, |entry| entry.0) {
            Ok(index) if self.labels[index] == label => Err(format!("{label} has two handlers")),
            Ok(index) => {
                Err(format!("{label} and {} have the same number; rename one", self.labels[index]))
            }
            Err(index) => {
                self.entries.insert(index, (id, handler));
                self.labels.insert(index, label);
                Ok(())
            }
        }
    }

    #[inline(always)]
    pub fn run(
        &mut self,
        id: u32,
        context: &mut Context,
        peer: Peer,
        bytes: &[u8],
    ) -> Result<(), Miss> {
        if self.entries.get(self.last_used).is_none_or(|entry| entry.0 != id) {
            self.last_used = self
                .entries
                .binary_search_by_key(&id, |entry| entry.0)
                .map_err(|_| Miss::Unknown)?;
        }
        let handler = &mut self.entries[self.last_used].1;
        shielded(|| handler(context, peer, bytes)).ok_or(Miss::Panicked)?.ok_or(Miss::WrongSize)
    }
}

#[derive(Default)]
pub(super) struct Handlers {
    pub requests: Table,
    pub replies: Table,
    pub events: Vec<EventHandler>,
    pub wakes: Vec<WakeHandler>,
    pub interceptors: Vec<Interceptor>,
    pub returned: Option<ReturnedHandler>,
}

impl Handlers {
    pub fn announce(&mut self, context: &mut Context, event: Event) {
        for handler in &mut self.events {
            shielded(|| handler(context, event));
        }
    }

    pub fn wake(&mut self, context: &mut Context) {
        for handler in &mut self.wakes {
            shielded(|| handler(context));
        }
    }

    /// Offers a returned request to the layers, then to the program's handler, and else keeps it
    /// for the next poll's error.
    pub fn give_back(&mut self, context: &mut Context, returned: Returned) {
        let mut layers = self.interceptors.iter_mut();
        if layers.any(|claims| shielded(|| claims(context, &returned)) == Some(true)) {
            return;
        }
        match &mut self.returned {
            Some(handler) => shielded(|| handler(context, returned)).unwrap_or_default(),
            None => context.keep_returned(returned),
        }
    }
}

/// Runs the program's code so that its panic, which the panic hook has reported, ends only it.
#[inline]
fn shielded<R>(body: impl FnOnce() -> R) -> Option<R> {
    catch_unwind(AssertUnwindSafe(body)).ok()
}
