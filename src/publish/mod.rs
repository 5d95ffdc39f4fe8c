//! Sending each message to many subscribers, of which none holds up the others.
//!
//! A subscriber needs nothing from this module. It is a peer with a handler for the topic's ID.

mod pace;
mod subscriber;
mod subscribers;

use std::fmt;

use subscribers::Subscribers;

use crate::{Args, Builder, Context, Event, Peer, RequestId, Result, State};

/// The subscribers to the messages for one handler. Publishing never waits, so handlers can do it.
///
/// Messages leave with the endpoint's next poll, wait or flush. No request to the topic's handler is
/// returned to the program. A subscriber that fails to handle one is disconnected, and a warning is logged. One
/// that is lost is forgotten, and its [event](Event::Disconnected) tells of it.
pub struct Topic<A: ?Sized> {
    id: RequestId<A>,
    key: State<Subscribers>,
}

impl<A: Args + ?Sized> Topic<A> {
    /// Adds a topic whose messages go to the handler `id`. A subscriber is disconnected if more than
    /// `max_behind_bytes` wait for it, beyond its window. A message counts as 40 bytes at least.
    pub fn install(builder: &mut Builder, id: RequestId<A>, max_behind_bytes: usize) -> Self {
        let key = builder.state(Subscribers::new(id, max_behind_bytes));
        builder.on_wake_with(key, Subscribers::send_waiting);
        builder.on_event_with(key, |subscribers, _, event| {
            if let Event::Disconnected(peer, _) = event {
                subscribers.remove(peer);
            }
        });
        builder.on_closing(move |context, peer| {
            _ = context.with_state(key, |subscribers, context| subscribers.send_all(context, peer));
        });
        builder.intercept_returned_with(key, Subscribers::on_returned);
        Self { id, key }
    }

    /// Has `peer` get the messages that are published from now on. Doing so twice changes nothing.
    ///
    /// # Errors
    /// [`Disconnected`](crate::Error::Disconnected) if the peer has gone, and
    /// [`StateUnavailable`](crate::Error::StateUnavailable) for another endpoint's context.
    pub fn subscribe(self, context: &mut Context, peer: Peer) -> Result<()> {
        context.check_peer(peer)?;
        context.state_mut(self.key)?.add(peer);
        Ok(())
    }

    /// Has `peer` get no more messages than those that have been published so far.
    ///
    /// # Errors
    /// If the context is another endpoint's.
    pub fn unsubscribe(self, context: &mut Context, peer: Peer) -> Result<()> {
        context.with_state(self.key, |subscribers, context| {
            subscribers.send_all(context, peer);
            subscribers.remove(peer);
        })
    }

    /// The subscribers, each with the bytes that wait for it beyond its window.
    ///
    /// # Errors
    /// If the context is another endpoint's.
    pub fn subscribers(self, context: &Context) -> Result<impl Iterator<Item = (Peer, usize)>> {
        Ok(context.state(self.key)?.iter().map(|each| (each.peer, each.behind_bytes(context))))
    }

    /// Sends a message that every subscriber gets, in order, unless it is disconnected. A long message is
    /// copied once, however many subscribers there are.
    ///
    /// # Errors
    /// [`TooLarge`](crate::Error::TooLarge) if it is over the limit of every subscriber, and then none gets it.
    /// If others can take it, a subscriber with a lower limit is disconnected.
    /// [`StateUnavailable`](crate::Error::StateUnavailable) for another endpoint's context.
    pub fn publish(self, context: &mut Context, args: A::Value<'_>) -> Result<()> {
        context
            .with_state(self.key, |all, context| all.publish(context, None, A::as_bytes(&args)))?
    }

    /// Sends a message that takes the place of an earlier one with the same `key`, for each subscriber that has
    /// not been sent that yet. The last one for a key always arrives.
    ///
    /// A subscriber is sent such messages only as fast as it handles them, so what it gets is fresh.
    ///
    /// # Errors
    /// As for [`publish`](Self::publish).
    pub fn publish_newest(self, context: &mut Context, key: u64, args: A::Value<'_>) -> Result<()> {
        let bytes = A::as_bytes(&args);
        context.with_state(self.key, |all, context| all.publish(context, Some(key), bytes))?
    }
}

impl<A: ?Sized> Clone for Topic<A> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<A: ?Sized> Copy for Topic<A> {}

impl<A: ?Sized> fmt::Debug for Topic<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Topic").field(&self.id).finish()
    }
}
