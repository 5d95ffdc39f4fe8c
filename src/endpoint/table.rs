//! The tables of handlers, and calling them so that a panic ends only the one.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::args::Args;
use super::context::Context;
use super::handlers::{Event, Reply, Request};
use super::returned::Returned;
use crate::cell::{Cell, Kind};
use crate::peer::Peer;

/// Handles a run, and returns `None` if it stopped at a message of the wrong size.
pub(super) type Handler = Box<dyn FnMut(&mut Context, &mut Run<'_>) -> Option<()> + Send>;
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

/// A message, and the one-cell messages for the same handler that follow it. The loop over them is
/// compiled into each handler, so they share one lookup, indirect call and loan of its state.
pub(super) struct Run<'a> {
    pub peer: Peer,
    pub id: u32,
    pub first: &'a [u8],
    /// The cells after it, of which the run is as many as fit.
    pub following: &'a [Cell],
    /// Requests stop once this many cells of answers have been made.
    pub reply_room: usize,
    /// How many handlers have returned.
    pub done: usize,
}

impl<'a> Run<'a> {
    #[inline(always)]
    pub fn of_one(peer: Peer, id: u32, bytes: &'a [u8]) -> Self {
        Self { peer, id, first: bytes, following: &[], reply_room: 0, done: 0 }
    }

    #[inline(always)]
    pub fn each_request<A: Args + ?Sized>(
        &mut self,
        context: &mut Context,
        mut handler: impl FnMut(Request<'_>, A::Value<'_>),
    ) -> Option<()> {
        let (peer, reply_room) = (self.peer, self.reply_room);
        self.each(Kind::Request, |bytes| {
            A::read(bytes, |args| handler(Request { context, peer }, args))?;
            context.answers.finish();
            Some(context.answers.cells.len() < reply_room)
        })
    }

    #[inline(always)]
    pub fn each_reply<A: Args + ?Sized>(
        &mut self,
        context: &mut Context,
        mut handler: impl FnMut(Reply<'_>, A::Value<'_>),
    ) -> Option<()> {
        let peer = self.peer;
        self.each(Kind::Reply, |bytes| {
            A::read(bytes, |args| handler(Reply { context, peer }, args)).map(|()| true)
        })
    }

    /// `handle` says whether to go on.
    #[inline(always)]
    fn each(&mut self, kind: Kind, mut handle: impl FnMut(&[u8]) -> Option<bool>) -> Option<()> {
        let (id, mut bytes, mut following, mut done) =
            (self.id, self.first, self.following.iter(), 0);
        loop {
            let goes_on = handle(bytes)?;
            done += 1;
            self.done = done;
            match following.next() {
                Some(cell) if goes_on && cell.ends(kind, id) => bytes = cell.payload(),
                _ => return Some(()),
            }
        }
    }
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

    /// Handles as much of `run` as it can. A miss is about the message after those done.
    #[inline(always)]
    pub fn run(&mut self, context: &mut Context, run: &mut Run<'_>) -> Result<(), Miss> {
        let id = run.id;
        if self.entries.get(self.last_used).is_none_or(|entry| entry.0 != id) {
            self.last_used = self
                .entries
                .binary_search_by_key(&id, |entry| entry.0)
                .map_err(|_| Miss::Unknown)?;
        }
        let handler = &mut self.entries[self.last_used].1;
        shielded(|| handler(context, run)).ok_or(Miss::Panicked)?.ok_or(Miss::WrongSize)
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
