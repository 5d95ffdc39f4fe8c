//! The server's ends of calls that are answered later: responders and sinks.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use serde::Serialize;

use super::codec;
use super::mailbox::Mailbox;
use super::wire::{AnswerCode, HEADER_BYTES};
use crate::Peer;

/// What the dispatcher and the holder of a responder both know of a call.
pub(super) struct Token {
    pub peer: Peer,
    pub number: u32,
    pub is_over: AtomicBool,
    pub credit: AtomicU32,
}

/// Gives the next encoded item, with room for a header in front.
pub(super) type ItemSource = Box<dyn FnMut() -> Option<Result<Vec<u8>, AnswerCode>> + Send>;

pub(super) enum Word {
    /// A message with room for a header in front. Any but an item is the holder's last word.
    Answer(AnswerCode, Vec<u8>),
    Feed(ItemSource),
}

pub(super) type QueuedReply = (Arc<Token>, Word);

/// The right to answer a call, which is used up exactly once.
pub(super) struct ReplyHandle {
    pub token: Arc<Token>,
    pub mailbox: Arc<Mailbox<QueuedReply>>,
    pub last_word: Option<Word>,
}

impl Drop for ReplyHandle {
    fn drop(&mut self) {
        let silence =
            if std::thread::panicking() { AnswerCode::Panicked } else { AnswerCode::Abandoned };
        let word = self.last_word.take().unwrap_or_else(|| bare(silence));
        self.mailbox.put((Arc::clone(&self.token), word));
    }
}

fn bare(status: AnswerCode) -> Word {
    Word::Answer(status, vec![0; HEADER_BYTES])
}

fn encoded<T: Serialize>(value: &T) -> Result<Vec<u8>, AnswerCode> {
    codec::to_vec(value).ok_or(AnswerCode::BadResult)
}

/// Answers a `deferred` procedure, at any later time and from any thread.
///
/// If it is dropped instead, the caller gets [`Error::Abandoned`](super::Error::Abandoned).
#[must_use = "a dropped responder fails its call"]
pub struct Responder<R>(ReplyHandle, PhantomData<fn(R)>);

impl<R: Serialize> Responder<R> {
    pub(super) fn new(handle: ReplyHandle) -> Self {
        Self(handle, PhantomData)
    }

    /// Sends the result, with the endpoint's current or next poll.
    pub fn respond(mut self, result: R) {
        self.0.last_word = Some(
            encoded(&result).map_or_else(bare, |message| Word::Answer(AnswerCode::Done, message)),
        );
    }

    /// Whether nobody wants the result: the call is one-way, or the caller has cancelled, passed
    /// its deadline or gone. When that happens, the endpoint's [`on_wake`](crate::Builder::on_wake)
    /// handlers run.
    pub fn is_cancelled(&self) -> bool {
        self.0.token.is_over.load(Ordering::Relaxed)
    }
}

/// Sends the items of a `stream` procedure, at any later time and from any thread.
///
/// If it is dropped without [`finish`](Self::finish) or [`feed`](Self::feed), the caller gets the
/// items so far, and then [`Error::Abandoned`](super::Error::Abandoned).
#[must_use = "a dropped sink fails its call"]
pub struct Sink<T>(ReplyHandle, PhantomData<fn(T)>);

impl<T: Serialize> Sink<T> {
    pub(super) fn new(handle: ReplyHandle) -> Self {
        Self(handle, PhantomData)
    }

    /// Sends all of `items` and ends the stream. They are drawn only as the caller reads, so the
    /// iterator may be endless.
    pub fn feed(mut self, items: impl IntoIterator<Item = T, IntoIter: Send + 'static>) {
        let mut items = items.into_iter();
        self.0.last_word =
            Some(Word::Feed(Box::new(move || items.next().map(|item| encoded(&item)))));
    }

    /// Sends one item.
    ///
    /// # Errors
    /// Gives the item back if the call is cancelled, or the caller is 64 items behind. When either
    /// changes, the endpoint's [`on_wake`](crate::Builder::on_wake) handlers run.
    pub fn try_send(&mut self, item: T) -> Result<(), T> {
        let ReplyHandle { token, mailbox, .. } = &self.0;
        if self.is_cancelled() || token.credit.load(Ordering::Relaxed) == 0 {
            return Err(item);
        }
        token.credit.fetch_sub(1, Ordering::Relaxed);
        // An item with no room in front tells the dispatcher that it could not be encoded.
        mailbox.put((
            Arc::clone(token),
            Word::Answer(AnswerCode::Item, encoded(&item).unwrap_or_default()),
        ));
        Ok(())
    }

    /// Ends the stream.
    pub fn finish(mut self) {
        self.0.last_word = Some(bare(AnswerCode::End));
    }

    /// As [`Responder::is_cancelled`].
    pub fn is_cancelled(&self) -> bool {
        self.0.token.is_over.load(Ordering::Relaxed)
    }
}

impl<R> fmt::Debug for Responder<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Responder").field(&self.0.token.peer).field(&self.0.token.number).finish()
    }
}

impl<T> fmt::Debug for Sink<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sink").field(&self.0.token.peer).field(&self.0.token.number).finish()
    }
}
