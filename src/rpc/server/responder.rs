//! The server's ends of calls that are answered later: responders and sinks.

use std::fmt;
use std::marker::PhantomData;

use serde::Serialize;

use super::token::ReplyHandle;
use crate::rpc::answer::Answer;
use crate::rpc::codec::Schema;
use crate::rpc::wire::AnswerCode;

/// Answers a `deferred` procedure, at any later time and from any thread.
///
/// If it is dropped instead, the caller gets [`Error::Abandoned`](crate::rpc::Error::Abandoned).
#[must_use = "a dropped responder fails its call"]
pub struct Responder<R>(ReplyHandle, &'static Schema, PhantomData<fn(R)>);

impl<R: Serialize> Responder<R> {
    pub(super) fn new(handle: ReplyHandle, schema: &'static Schema) -> Self {
        Self(handle, schema, PhantomData)
    }

    /// Sends the result, with the endpoint's current or next poll. A close sends it first.
    pub fn respond(mut self, result: R) {
        let answer = Answer::result(self.0.token.number(), self.1, &result);
        self.0.finish(answer);
    }

    /// Whether nobody wants the result: the call is one-way, or the caller has cancelled, passed
    /// its deadline or gone. When that happens, the endpoint's [`on_wake`](crate::Builder::on_wake)
    /// handlers run.
    pub fn is_cancelled(&self) -> bool {
        self.0.token.is_cancelled()
    }
}

/// Sends the items of a `stream` procedure, at any later time and from any thread.
///
/// If it is dropped without [`finish`](Self::finish) or [`feed`](Self::feed), the caller gets the
/// items so far, and then [`Error::Abandoned`](crate::rpc::Error::Abandoned).
#[must_use = "a dropped sink fails its call"]
pub struct Sink<T>(ReplyHandle, &'static Schema, PhantomData<fn(T)>);

impl<T: Serialize> Sink<T> {
    pub(super) fn new(handle: ReplyHandle, schema: &'static Schema) -> Self {
        Self(handle, schema, PhantomData)
    }

    /// Sends all of `items` and ends the stream. They are drawn only as the caller reads, so the
    /// iterator may be endless.
    pub fn feed(mut self, items: impl IntoIterator<Item = T, IntoIter: Send + 'static>) {
        let mut items = items.into_iter();
        let schema = self.1;
        self.0.feed(Box::new(move || match items.next() {
            Some(item) => Answer::item(schema, &item),
            None => Answer::bare(AnswerCode::End),
        }));
    }

    /// Sends one item.
    ///
    /// # Errors
    /// Gives the item back if the call is cancelled, the caller is 64 items or 1 MiB behind, or
    /// 4 MiB wait to be sent to it. When that changes, the endpoint's
    /// [`on_wake`](crate::Builder::on_wake) handlers run.
    pub fn try_send(&mut self, item: T) -> Result<(), T> {
        if self.is_cancelled() || self.0.has_finished() || !self.0.token.has_room() {
            return Err(item);
        }
        match Answer::item(self.1, &item) {
            failure if failure.code.is_final() => self.0.finish(failure),
            item => self.0.token.send(item),
        }
        Ok(())
    }

    /// Ends the stream.
    pub fn finish(mut self) {
        self.0.finish(Answer::bare(AnswerCode::End));
    }

    /// As [`Responder::is_cancelled`].
    pub fn is_cancelled(&self) -> bool {
        self.0.token.is_cancelled()
    }
}

impl<R> fmt::Debug for Responder<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Responder").field(&self.0.token.key.0).field(&self.0.token.number()).finish()
    }
}

impl<T> fmt::Debug for Sink<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sink").field(&self.0.token.key.0).field(&self.0.token.number()).finish()
    }
}
