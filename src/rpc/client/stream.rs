//! The caller's end of a `stream` procedure.

use std::fmt;
use std::task::Poll;
use std::time::Instant;

use super::remote::Reader;
use crate::rpc::codec::Decoder;
use crate::rpc::error::Result;
use crate::{Context, Endpoint};

/// The results of a `stream` procedure. The server stops when it is 1 MiB ahead of the reader, or 64
/// items if it is polled and 1,024 if it is async.
///
/// Dropping it cancels the call.
#[must_use = "a dropped stream is cancelled"]
pub struct Stream<T> {
    pub(super) reader: Reader,
    pub(super) deadline: Option<Instant>,
    pub(super) decode: Decoder<T>,
}

impl<T> Stream<T> {
    pub(super) fn new(reader: Reader, decode: Decoder<T>, deadline: Option<Instant>) -> Self {
        Self { reader, deadline, decode }
    }

    /// Whether [`next`](Self::next) would return at once.
    pub fn is_ready(&self, context: &Context) -> bool {
        self.reader.inbox.is_ready() || context.state(self.reader.remote.key()).is_err()
    }

    /// Polls until there is an item, or the stream has ended.
    ///
    /// # Errors
    /// Any way that a call can [fail](crate::rpc::Error), after the items that came before.
    pub fn next(&mut self, endpoint: &mut Endpoint) -> Result<Option<T>> {
        endpoint.state(self.reader.remote.key())?;
        loop {
            endpoint.wait().keep_returned().until(|_| self.reader.inbox.is_ready())?;
            // Only a promise from `next_via` can have taken the item meanwhile.
            if let Poll::Ready(next) = self.reader.poll_next(self.decode, None) {
                // The server should not have to wait for this program's next poll for its credit.
                if self.reader.remote.notes.has_items() {
                    super::calls::update(
                        self.reader.remote.key(),
                        endpoint,
                        super::Calls::read_notes,
                    )?;
                }
                return next;
            }
        }
    }

    /// Has `callback` run with what [`next`](Self::next) would return, as
    /// [`Ticket::then`](super::Ticket::then) does.
    pub fn on_next(
        &mut self,
        context: &mut Context,
        callback: impl FnOnce(&mut Context, Result<Option<T>>) + Send + 'static,
    ) where
        T: 'static,
    {
        on_next(self.reader.clone(), self.decode, context, callback);
    }
}

fn on_next<T: 'static>(
    reader: Reader,
    decode: Decoder<T>,
    context: &mut Context,
    callback: impl FnOnce(&mut Context, Result<Option<T>>) + Send + 'static,
) {
    let calls = match context.state_mut(reader.remote.key()) {
        Ok(calls) => calls,
        Err(error) => return callback(context, Err(error.into())),
    };
    let waiting = calls.entry_of(&reader.inbox).filter(|_| !reader.inbox.is_ready());
    let number = waiting.map(|entry| entry.number);
    let deliver = move |context: &mut Context| match reader.poll_next(decode, None) {
        Poll::Ready(next) => callback(context, next),
        // An earlier callback has taken the item.
        Poll::Pending => on_next(reader, decode, context, callback),
    };
    calls.set_callback(number, Box::new(deliver));
}

impl<T> Drop for Stream<T> {
    fn drop(&mut self) {
        self.reader.cancel();
    }
}

impl<T> fmt::Debug for Stream<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.reader.inbox.number()).finish()
    }
}
