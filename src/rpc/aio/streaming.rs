//! The reading ends of streams: a client's, and a procedure's.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::Stream;
use super::attempts::Attempt;
use super::timer::Timer;
use crate::rpc::answer::Answer;
use crate::rpc::codec::Decoder;
use crate::rpc::inbox::Inbox;
use crate::rpc::intercept::Observation;
use crate::rpc::server::Token;
use crate::rpc::{Error, Result};

/// The items of a `stream` procedure, at its client. An error is its last item.
///
/// The server stops when it is 1,024 items or 1 MiB ahead of the reader. Dropping this cancels the
/// call.
#[must_use = "a dropped stream is cancelled"]
pub struct Streaming<T> {
    /// `None` once it has ended.
    call: Option<(Attempt, Observation)>,
    timer: Timer,
    decode: Decoder<T>,
}

impl<T> Streaming<T> {
    pub(super) fn new(call: (Attempt, Observation), timer: Timer, decode: Decoder<T>) -> Self {
        Self { call: Some(call), timer, decode }
    }

    /// The next item, as `StreamExt::next` gives it. Dropping the future loses none.
    pub async fn next(&mut self) -> Option<Result<T>> {
        poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }
}

impl<T> Stream for Streaming<T> {
    type Item = Result<T>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        let Self { call, timer, decode } = &mut *self;
        let Some((attempt, observation)) = call else { return Poll::Ready(None) };
        let next = match attempt.reader.poll_next(*decode, Some(context.waker())) {
            Poll::Ready(next) => next,
            Poll::Pending => ready!(timer.poll(context).map(|()| Err(Error::TimedOut))),
        };
        if !matches!(next, Ok(Some(_))) {
            observation.finish_with(next.as_ref().err());
            self.call = None;
        }
        Poll::Ready(next.transpose())
    }
}

/// The items that a client uploads, at the procedure. It ends without an error only if the client's
/// stream has ended, and all of it is here.
///
/// The client stops when it is 1,024 items or 1 MiB ahead of the reader.
pub struct Incoming<T> {
    pub(super) inbox: Arc<Inbox>,
    pub(super) token: Arc<Token>,
    pub(super) decode: Decoder<T>,
}

impl<T> Incoming<T> {
    /// The next item, as `StreamExt::next` gives it. Dropping the future loses none.
    pub async fn next(&mut self) -> Option<Result<T>> {
        poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }
}

impl<T> Stream for Incoming<T> {
    type Item = Result<T>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        let next = ready!(self.inbox.poll_next(Some(context.waker())));
        Poll::Ready(next.transpose().map(|item| {
            let (bytes, credit) = item?;
            if credit > 0 {
                self.token.send(Answer::credit(credit));
            }
            let invalid = |flaw| Error::Failed { reason: format!("invalid uploaded item: {flaw}") };
            (self.decode)(&bytes).map_err(invalid)
        }))
    }
}

impl<T> fmt::Debug for Streaming<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Streaming").finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Incoming<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Incoming").finish_non_exhaustive()
    }
}
