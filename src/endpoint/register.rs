//! Adding state and handlers to a builder.
//!
//! Each kind of handler has two forms. The `_with` form takes a state key, and gets that value as
//! its first argument.

use super::args::{Args, ReplyId, RequestId};
use super::builder::Builder;
use super::context::Context;
use super::dispatch::Handler;
use super::error::Error;
use super::handlers::{Event, Reply, Request};
use super::returned::Returned;
use super::state::State;
use crate::peer::Peer;

impl Builder {
    /// Gives the endpoint a value to own, and returns the key to it.
    pub fn state<T: Send + 'static>(&mut self, value: T) -> State<T> {
        self.states.add(value)
    }

    /// The key of the first state of type `T`, by which a layer can tell that it is installed.
    pub fn find_state<T: 'static>(&self) -> Option<State<T>> {
        self.states.find()
    }

    /// The value behind `key`, if that is this builder's.
    pub fn state_mut<T: 'static>(&mut self, key: State<T>) -> Option<&mut T> {
        self.states.get_mut(key)
    }

    /// Runs `handler` for each request to `id`.
    ///
    /// If it panics, the request goes back to its sender and the endpoint carries on.
    pub fn on_request<A: Args + ?Sized>(
        &mut self,
        id: RequestId<A>,
        mut handler: impl FnMut(Request<'_>, A::Value<'_>) + Send + 'static,
    ) -> &mut Self {
        self.add_request(
            id,
            Box::new(move |context, run| run.each_request::<A>(context, &mut handler)),
        )
    }

    /// As [`on_request`](Self::on_request), with state.
    pub fn on_request_with<A: Args + ?Sized, S: 'static>(
        &mut self,
        id: RequestId<A>,
        key: State<S>,
        mut handler: impl FnMut(&mut S, Request<'_>, A::Value<'_>) + Send + 'static,
    ) -> &mut Self {
        let handler: Handler = Box::new(move |context, run| {
            lend(context, key, |state, context| {
                run.each_request::<A>(context, |request, args| handler(state, request, args))
            })
        });
        self.check(key).add_request(id, handler)
    }

    /// Runs `handler` for each reply to `id`.
    pub fn on_reply<A: Args + ?Sized>(
        &mut self,
        id: ReplyId<A>,
        mut handler: impl FnMut(Reply<'_>, A::Value<'_>) + Send + 'static,
    ) -> &mut Self {
        self.add_reply(id, Box::new(move |context, run| run.each_reply::<A>(context, &mut handler)))
    }

    /// As [`on_reply`](Self::on_reply), with state.
    pub fn on_reply_with<A: Args + ?Sized, S: 'static>(
        &mut self,
        id: ReplyId<A>,
        key: State<S>,
        mut handler: impl FnMut(&mut S, Reply<'_>, A::Value<'_>) + Send + 'static,
    ) -> &mut Self {
        let handler: Handler = Box::new(move |context, run| {
            lend(context, key, |state, context| {
                run.each_reply::<A>(context, |reply, args| handler(state, reply, args))
            })
        });
        self.check(key).add_reply(id, handler)
    }

    /// Runs `handler` when a peer connects or disconnects. There can be any number of these.
    pub fn on_event(
        &mut self,
        handler: impl FnMut(&mut Context, Event) + Send + 'static,
    ) -> &mut Self {
        self.handlers.events.push(Box::new(handler));
        self
    }

    /// As [`on_event`](Self::on_event), with state.
    pub fn on_event_with<S: 'static>(
        &mut self,
        key: State<S>,
        mut handler: impl FnMut(&mut S, &mut Context, Event) + Send + 'static,
    ) -> &mut Self {
        self.check(key).on_event(move |context, event| {
            lend(context, key, |state, context| handler(state, context, event))
        })
    }

    /// Runs `handler` for each request that comes back. Without one, polls and waits report them
    /// as [`Error::Returned`].
    pub fn on_returned(
        &mut self,
        handler: impl FnMut(&mut Context, Returned) + Send + 'static,
    ) -> &mut Self {
        let earlier = self.handlers.returned.replace(Box::new(handler));
        self.note(earlier.map(|_| {
            "there are two `on_returned` handlers; layers use `intercept_returned`".into()
        }))
    }

    /// As [`on_returned`](Self::on_returned), with state.
    pub fn on_returned_with<S: 'static>(
        &mut self,
        key: State<S>,
        mut handler: impl FnMut(&mut S, &mut Context, Returned) + Send + 'static,
    ) -> &mut Self {
        self.check(key).on_returned(move |context, returned| {
            lend(context, key, |state, context| handler(state, context, returned))
        })
    }

    /// Lets a layer take its own returned requests before the program sees them: `handler`
    /// returns true for those. There can be any number of these.
    pub fn intercept_returned(
        &mut self,
        handler: impl FnMut(&mut Context, &Returned) -> bool + Send + 'static,
    ) -> &mut Self {
        self.handlers.interceptors.push(Box::new(handler));
        self
    }

    /// As [`intercept_returned`](Self::intercept_returned), with state.
    pub fn intercept_returned_with<S: 'static>(
        &mut self,
        key: State<S>,
        mut handler: impl FnMut(&mut S, &mut Context, &Returned) -> bool + Send + 'static,
    ) -> &mut Self {
        self.check(key).intercept_returned(move |context, returned| {
            lend(context, key, |state, context| handler(state, context, returned))
        })
    }

    /// Runs `handler` in the first poll after the [`waker`](Context::waker) is used or a
    /// [`wake_at`](Context::wake_at) time comes. There can be any number of these, and all run at
    /// every wake-up.
    pub fn on_wake(&mut self, handler: impl FnMut(&mut Context) + Send + 'static) -> &mut Self {
        self.handlers.wakes.push(Box::new(handler));
        self
    }

    /// As [`on_wake`](Self::on_wake), with state.
    pub fn on_wake_with<S: 'static>(
        &mut self,
        key: State<S>,
        mut handler: impl FnMut(&mut S, &mut Context) + Send + 'static,
    ) -> &mut Self {
        self.check(key).on_wake(move |context| lend(context, key, &mut handler))
    }

    /// Lets a layer send what it still holds for a peer, before [`close`](crate::Endpoint::close),
    /// `close_all` or `start_leaving` stops requests to it. They poll, and ask `handler` again, until it returns
    /// true or the close times out. There can be any number of these.
    pub fn before_close(
        &mut self,
        handler: impl FnMut(&mut Context, Peer) -> bool + Send + 'static,
    ) -> &mut Self {
        self.handlers.closes.push(Box::new(handler));
        self
    }

    /// Lets a layer queue what it is holding back for a peer. `handler` runs just before any kind of close
    /// stops requests to that peer, and also when the endpoint is dropped. There can be any number of these.
    pub fn on_closing(
        &mut self,
        handler: impl FnMut(&mut Context, Peer) + Send + 'static,
    ) -> &mut Self {
        self.handlers.closings.push(Box::new(handler));
        self
    }

    pub(super) fn add_request<A: ?Sized>(
        &mut self,
        id: RequestId<A>,
        handler: Handler,
    ) -> &mut Self {
        let added = self.handlers.requests.insert(id.number(), format!("{id:?}"), handler);
        self.note(added.err())
    }

    pub(super) fn add_reply<A: ?Sized>(&mut self, id: ReplyId<A>, handler: Handler) -> &mut Self {
        let added = self.handlers.replies.insert(id.number(), format!("{id:?}"), handler);
        self.note(added.err())
    }

    pub(super) fn check<S: 'static>(&mut self, key: State<S>) -> &mut Self {
        let foreign = self.states.get(key).is_none();
        self.note(foreign.then(|| format!("{key:?} comes from another builder")))
    }

    fn note(&mut self, mistake: Option<String>) -> &mut Self {
        self.mistake = self.mistake.take().or(mistake);
        self
    }
}

/// Binding checks the key and handlers do not nest, so the value is always there.
#[inline]
pub(super) fn lend<S: 'static, R: Default>(
    context: &mut Context,
    key: State<S>,
    body: impl FnOnce(&mut S, &mut Context) -> R,
) -> R {
    let outcome = context.with_state(key, body);
    debug_assert!(outcome.is_ok(), "a handler's state is missing");
    outcome.unwrap_or_else(|_: Error| R::default())
}
