//! Calls that have been started: tickets for one result, and streams of many.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::calls::{Calls, TicketShared, update};
use super::error::{Error, Result};
use crate::{Context, Endpoint, State};

/// Which call of which endpoint.
#[derive(Clone, Copy)]
pub(super) struct CallId {
    pub key: State<Calls>,
    pub number: u32,
}

impl CallId {
    #[inline]
    fn is_ready(self, context: &Context) -> bool {
        context.state(self.key).map_or(true, |calls| calls.is_ready(self.number))
    }

    #[inline(never)]
    fn wait(self, endpoint: &mut Endpoint) -> Result<()> {
        Ok(endpoint.wait().keep_returned().until(|context| self.is_ready(context))?)
    }

    pub fn cancel(self, context: &mut Context) -> Result<()> {
        update(self.key, context, |calls, context| {
            calls.abort(context, self.number, Error::Cancelled)
        })
    }

    /// Runs `callback` from a poll once the call is ready, or at once if the context is a
    /// stranger's.
    fn when_ready(
        self,
        context: &mut Context,
        callback: impl FnOnce(&mut Context) + Send + 'static,
    ) {
        match context.state_mut(self.key) {
            Ok(calls) => calls.set_callback(self.number, Box::new(callback)),
            Err(_) => callback(context),
        }
    }

    /// Gives `callback` a stream's next item once there is one.
    pub fn on_next<T: DeserializeOwned>(
        self,
        context: &mut Context,
        callback: impl FnOnce(&mut Context, Result<Option<T>>) + Send + 'static,
    ) {
        self.when_ready(context, move |context| {
            if self.is_ready(context) {
                let item = self.take_item(context);
                callback(context, item);
            } else {
                // An earlier callback has taken the item.
                self.on_next(context, callback);
            }
        });
    }

    fn take_item<T: DeserializeOwned>(self, context: &mut Context) -> Result<Option<T>> {
        context.with_state(self.key, |calls, context| calls.take_item(context, self.number))?
    }
}

/// A hold on a call, which tells the table when it is dropped.
pub(super) struct Hold {
    number: u32,
    /// Gone only when the call has been released.
    shared: Option<Arc<TicketShared>>,
}

impl Hold {
    #[inline(always)]
    pub fn new(number: u32, shared: Arc<TicketShared>) -> Self {
        Self { number, shared: Some(shared) }
    }

    #[inline(always)]
    pub fn id(&self) -> CallId {
        let shared = self.shared.as_ref().expect("taking the result uses the hold up");
        CallId { key: shared.key(), number: self.number }
    }

    #[inline(always)]
    fn take<R: DeserializeOwned>(mut self, calls: &mut Calls) -> Result<R> {
        let (number, shared) = (self.number, self.shared.take());
        // Its drop has nothing left to do, and would not be inlined.
        std::mem::forget(self);
        calls.take(number, shared)
    }
}

impl Drop for Hold {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(shared) = self.shared.take() {
            shared.abandon(self.number);
        }
    }
}

/// A call whose result is yet to be taken. It borrows nothing, so any number can be kept.
///
/// Dropping it does not cancel the call: the result is thrown away when it comes.
#[must_use = "a dropped ticket's result is thrown away"]
pub struct Ticket<R> {
    pub(super) hold: Hold,
    pub(super) result: PhantomData<fn() -> R>,
}

impl<R: DeserializeOwned> Ticket<R> {
    /// Whether [`wait`](Self::wait) would return at once.
    #[inline]
    pub fn is_ready(&self, context: &Context) -> bool {
        self.hold.id().is_ready(context)
    }

    /// Polls until the call has ended.
    ///
    /// # Errors
    /// Any way that a call can [fail](Error).
    #[inline(always)]
    pub fn wait(self, endpoint: &mut Endpoint) -> Result<R> {
        let CallId { key, number } = self.hold.id();
        let mut calls = endpoint.state_mut(key)?;
        if !calls.has_ended(number) {
            self.hold.id().wait(endpoint)?;
            calls = endpoint.state_mut(key)?;
        }
        self.hold.take(calls)
    }

    fn take(self, context: &mut Context) -> Result<R> {
        let calls = context.state_mut(self.hold.id().key)?;
        self.hold.take(calls)
    }

    /// Gives the call up, and tells the server. The procedure may have run, or may still.
    pub fn cancel(self, context: &mut Context) {
        // With another endpoint's context this is a plain drop.
        let _ = self.hold.id().cancel(context);
    }

    /// Has `callback` run with the result, from a poll and never on the spot. This is how a handler
    /// uses a call's result, since it cannot wait. Only the error for another endpoint's context
    /// comes at once.
    pub fn then(
        self,
        context: &mut Context,
        callback: impl FnOnce(&mut Context, Result<R>) + Send + 'static,
    ) where
        R: 'static,
    {
        self.hold.id().when_ready(context, move |context| {
            let result = self.take(context);
            callback(context, result);
        });
    }
}

/// Polls until one of `tickets` has ended, and removes it. Returns the index that it had and its
/// result, or `None` if there are no tickets. The others keep their order. If the endpoint itself
/// fails, the first ticket is given up with that error.
pub fn wait_any<R: DeserializeOwned>(
    endpoint: &mut Endpoint,
    tickets: &mut Vec<Ticket<R>>,
) -> Option<(usize, Result<R>)> {
    tickets.first()?;
    let mut index = 0;
    let waited = endpoint.wait().keep_returned().until(|context| {
        tickets
            .iter()
            .position(|ticket| ticket.is_ready(context))
            .inspect(|&ready| index = ready)
            .is_some()
    });
    let ticket = tickets.remove(index);
    Some((index, waited.map_err(Error::from).and_then(|()| ticket.take(endpoint))))
}

/// Polls until all of `tickets` have ended, and returns their results in the same order.
pub fn wait_all<R: DeserializeOwned>(
    endpoint: &mut Endpoint,
    tickets: impl IntoIterator<Item = Ticket<R>>,
) -> Vec<Result<R>> {
    tickets.into_iter().map(|ticket| ticket.wait(endpoint)).collect()
}

/// The results of a `stream` procedure. The server runs at most 64 items ahead of the reader.
///
/// Dropping it cancels the call.
#[must_use = "a dropped stream is cancelled"]
pub struct Stream<T> {
    pub(super) hold: Hold,
    pub(super) item: PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned> Stream<T> {
    /// Whether [`next`](Self::next) would return at once.
    pub fn is_ready(&self, context: &Context) -> bool {
        self.hold.id().is_ready(context)
    }

    /// Polls until there is an item, or the stream has ended.
    ///
    /// # Errors
    /// Any way that a call can [fail](Error), after the items that came before.
    pub fn next(&mut self, endpoint: &mut Endpoint) -> Result<Option<T>> {
        self.hold.id().wait(endpoint)?;
        self.hold.id().take_item(endpoint)
    }

    /// Has `callback` run with what [`next`](Self::next) would return, as [`Ticket::then`] does.
    pub fn on_next(
        &mut self,
        context: &mut Context,
        callback: impl FnOnce(&mut Context, Result<Option<T>>) + Send + 'static,
    ) {
        self.hold.id().on_next(context, callback);
    }
}

impl<R> fmt::Debug for Ticket<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ticket").field(&self.hold.number).finish()
    }
}

impl<T> fmt::Debug for Stream<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.hold.number).finish()
    }
}
