//! The tables of handlers, and calling them so that a panic ends only the one.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::pace::BeatWatch;
use super::placing::Placers;
use super::reassembly::Message;
use crate::endpoint::args::Args;
use crate::endpoint::context::Context;
use crate::endpoint::handlers::{Event, Reply, Request};
use crate::endpoint::returned::Returned;
use crate::peer::Peer;
use crate::unwind::shielded;
use crate::wire::cell::{Cell, Kind};

/// Handles a run, and returns `None` if it stopped at a message of the wrong size.
pub(in crate::endpoint) type Handler =
    Box<dyn FnMut(&mut Context, &mut Run<'_>) -> Option<()> + Send>;
type EventHandler = Box<dyn FnMut(&mut Context, Event) + Send>;
type WakeHandler = Box<dyn FnMut(&mut Context) + Send>;
type CloseHandler = Box<dyn FnMut(&mut Context, Peer) -> bool + Send>;
type ClosingHandler = Box<dyn FnMut(&mut Context, Peer) + Send>;
type ReturnedHandler = Box<dyn FnMut(&mut Context, Returned) + Send>;
type Interceptor = Box<dyn FnMut(&mut Context, &Returned) -> bool + Send>;

/// Why a handler did not run to its end.
#[derive(Clone, Copy)]
pub(super) enum Miss {
    Unknown,
    WrongSize,
    Panicked,
}

/// A message, and the one-cell messages for the same handler that follow it. The loop over them is
/// compiled into each handler, so they share one lookup, indirect call and loan of its state.
pub(in crate::endpoint) struct Run<'a> {
    pub(super) peer: Peer,
    pub(super) id: u32,
    pub(super) first: &'a [u8],
    /// Takes the place of `first` if that message had several cells.
    pub(super) long: Option<&'a mut Message>,
    /// The cells after it, of which the run takes as many as fit, and as the pace has time for.
    pub(super) following: &'a [Cell],
    pub(super) watch: BeatWatch<'a>,
    /// How many handlers have returned.
    pub(super) done: usize,
}

impl<'a> Run<'a> {
    #[inline(always)]
    pub(super) fn of_one(peer: Peer, id: u32, bytes: &'a [u8]) -> Self {
        Self {
            peer,
            id,
            first: bytes,
            long: None,
            following: &[],
            watch: BeatWatch::unused(),
            done: 0,
        }
    }

    /// How many bytes of the first message have landed already.
    #[inline(always)]
    pub fn landed(&self) -> usize {
        self.long.as_ref().map_or(0, |message| message.landed)
    }

    /// Takes the first message's buffer, if it has one that is not far too large to keep.
    #[inline]
    pub fn take_buffer(&mut self) -> Option<Vec<u8>> {
        let bytes = &mut self.long.as_mut()?.bytes;
        (bytes.capacity() / 2 <= bytes.len()).then(|| std::mem::take(bytes))
    }

    #[inline(always)]
    pub fn each_request<A: Args + ?Sized>(
        &mut self,
        context: &mut Context,
        mut handler: impl FnMut(Request<'_>, A::Value<'_>),
    ) -> Option<()> {
        self.try_each_request(context, |it, bytes| A::read(bytes, |args| handler(it, args)))
    }

    /// `handler` gives `None` for a request of the wrong size.
    #[inline(always)]
    pub fn try_each_request(
        &mut self,
        context: &mut Context,
        mut handler: impl FnMut(Request<'_>, &[u8]) -> Option<()>,
    ) -> Option<()> {
        let peer = self.peer;
        self.each(Kind::Request, |bytes| {
            handler(Request { context, peer }, bytes)?;
            context.answers.finish();
            Some(context.answers.has_room())
        })
    }

    #[inline(always)]
    pub fn each_reply<A: Args + ?Sized>(
        &mut self,
        context: &mut Context,
        mut handler: impl FnMut(Reply<'_>, A::Value<'_>),
    ) -> Option<()> {
        self.try_each_reply(context, |it, bytes| A::read(bytes, |args| handler(it, args)))
    }

    #[inline(always)]
    pub fn try_each_reply(
        &mut self,
        context: &mut Context,
        mut handler: impl FnMut(Reply<'_>, &[u8]) -> Option<()>,
    ) -> Option<()> {
        let peer = self.peer;
        self.each(Kind::Reply, |bytes| handler(Reply { context, peer }, bytes).map(|()| true))
    }

    /// `handle` says whether to go on, or gives `None` for a message of the wrong size.
    #[inline(always)]
    fn each(&mut self, kind: Kind, mut handle: impl FnMut(&[u8]) -> Option<bool>) -> Option<()> {
        let mut bytes = self.long.as_ref().map_or(self.first, |message| &message.bytes);
        let id = self.id;
        let mut done = 0;
        let mut following = self.following.iter();
        let watch = self.watch;
        loop {
            let goes_on = handle(bytes)?;
            done += 1;
            // This is stored each time, as the next handler may panic.
            self.done = done;
            match following.next() {
                Some(cell) if goes_on && cell.ends(kind, id) && !watch.has_moved() => {
                    bytes = cell.payload()
                }
                _ => return Some(()),
            }
        }
    }
}

/// The handlers of requests, or those of replies.
#[derive(Default)]
pub(in crate::endpoint) struct HandlerTable {
    /// Sorted by ID from the time that the endpoint is bound.
    entries: Vec<(u32, Handler)>,
    /// How each ID was written, for the message if it is used again.
    labels: HashMap<u32, String>,
    last_used: usize,
}

impl HandlerTable {
    /// Fails with a message if the ID is taken.
    pub fn insert(&mut self, id: u32, label: String, handler: Handler) -> Result<(), String> {
        match self.labels.entry(id) {
            Entry::Occupied(taken) if *taken.get() == label => {
                Err(format!("{label} has two handlers"))
            }
            Entry::Occupied(taken) => {
                Err(format!("{label} and {} have the same number; rename one", taken.get()))
            }
            Entry::Vacant(free) => {
                free.insert(label);
                self.entries.push((id, handler));
                Ok(())
            }
        }
    }

    /// Handles as much of `run` as it can. A miss is about the message after those done.
    #[inline(always)]
    pub(super) fn run(&mut self, context: &mut Context, run: &mut Run<'_>) -> Result<(), Miss> {
        let id = run.id;
        if self.entries.get(self.last_used).is_none_or(|entry| entry.0 != id) {
            let found = self.entries.binary_search_by_key(&id, |entry| entry.0);
            self.last_used = found.map_err(|_| Miss::Unknown)?;
        }
        let handler = &mut self.entries[self.last_used].1;
        shielded(|| handler(context, run)).ok_or(Miss::Panicked)?.ok_or(Miss::WrongSize)
    }
}

#[derive(Default)]
pub(in crate::endpoint) struct Handlers {
    pub requests: HandlerTable,
    pub replies: HandlerTable,
    pub placers: Placers,
    pub events: Vec<EventHandler>,
    pub wakes: Vec<WakeHandler>,
    pub closes: Vec<CloseHandler>,
    pub closings: Vec<ClosingHandler>,
    pub interceptors: Vec<Interceptor>,
    pub returned: Option<ReturnedHandler>,
}

impl Handlers {
    /// Readies the tables for look-ups, once the last handler has been added.
    pub(super) fn sort(&mut self) {
        for table in [&mut self.requests, &mut self.replies] {
            table.entries.sort_unstable_by_key(|entry| entry.0);
            table.labels = HashMap::new();
        }
    }

    pub(super) fn announce(&mut self, context: &mut Context, event: Event) {
        for handler in &mut self.events {
            shielded(|| handler(context, event));
        }
    }

    pub(super) fn wake(&mut self, context: &mut Context) {
        for handler in &mut self.wakes {
            shielded(|| handler(context));
        }
    }

    /// Asks every handler, as each may have something to start. One that panics is not waited for.
    pub(super) fn may_close(&mut self, context: &mut Context, peer: Peer) -> bool {
        let answers = self.closes.iter_mut().map(|handler| shielded(|| handler(context, peer)));
        answers.filter(|&is_ready| is_ready == Some(false)).count() == 0
    }

    pub(super) fn on_closing(&mut self, context: &mut Context, peer: Peer) {
        for handler in &mut self.closings {
            shielded(|| handler(context, peer));
        }
    }

    /// Whether any handler looks at returned requests.
    pub(super) fn handles_returned(&self) -> bool {
        self.returned.is_some() || !self.interceptors.is_empty()
    }

    /// Offers a returned request to the layers and then to the program. Gives it back if none takes
    /// it.
    pub(super) fn offer_back(
        &mut self,
        context: &mut Context,
        returned: Returned,
    ) -> Option<Returned> {
        let mut layers = self.interceptors.iter_mut();
        if layers.any(|claims| shielded(|| claims(context, &returned)) == Some(true)) {
            return None;
        }
        let Some(handler) = &mut self.returned else { return Some(returned) };
        shielded(|| handler(context, returned));
        None
    }
}
