//! How tickets, streams and tasks, on any thread, reach their endpoint's calls.

use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};

use super::calls::Calls;
use crate::State;
use crate::rpc::codec::Decoder;
use crate::rpc::error::{Error, Result};
use crate::rpc::inbox::Inbox;
use crate::rpc::mailbox::Mailbox;
use crate::unwind::shielded;

/// The key to an endpoint's calls, and their mailbox.
#[derive(Default)]
pub(in crate::rpc) struct Remote {
    pub(super) key: OnceLock<State<Calls>>,
    pub notes: Mailbox<Note>,
}

pub(in crate::rpc) enum Note {
    /// The ticket of the call with this number has been dropped.
    Dropped(u32),
    /// This many more of the inbox's items have been read.
    Credit(Arc<Inbox>, u32),
    /// The inbox has been ended by its reader.
    Cancel(Arc<Inbox>),
    /// A call to make, and its arguments.
    #[cfg(feature = "tokio")]
    Order(super::Order, crate::rpc::codec::Encoded),
    /// The next item of the call's upload, or its end.
    #[cfg(feature = "tokio")]
    Upload(Arc<Inbox>, crate::rpc::answer::Answer),
}

impl Remote {
    #[inline(never)]
    pub(super) fn abandon(self: Arc<Self>, number: u32) {
        self.notes.put(Note::Dropped(number));
    }

    /// The key to the calls. [`Calls::remote`] sets it before handing this out, so nothing waits.
    #[inline(always)]
    pub(super) fn key(&self) -> State<Calls> {
        *self.key.wait()
    }
}

/// Decodes a result or an item, with the program's code.
#[inline]
pub(in crate::rpc) fn read_value<T>(decode: Decoder<T>, bytes: &[u8]) -> Result<T> {
    shielded(|| decode(bytes)).ok_or(Error::Panicked)?.map_err(Error::invalid_result)
}

/// Reads the values of one call from its inbox.
#[derive(Clone)]
pub(in crate::rpc) struct Reader {
    pub remote: Arc<Remote>,
    pub inbox: Arc<Inbox>,
}

impl Reader {
    /// The next value, or the end. If there is neither, a `waker` is woken when there is.
    pub fn poll_next<T>(
        &self,
        decode: Decoder<T>,
        waker: Option<&Waker>,
    ) -> Poll<Result<Option<T>>> {
        self.inbox.poll_next(waker).map(|next| {
            let Some((bytes, credit)) = next? else { return Ok(None) };
            if credit > 0 {
                self.remote.notes.put(Note::Credit(Arc::clone(&self.inbox), credit));
            }
            read_value(decode, &bytes).map(Some)
        })
    }

    /// The one result of a call.
    pub fn poll_result<T>(&self, decode: Decoder<T>, waker: &Waker) -> Poll<Result<T>> {
        self.poll_next(decode, Some(waker)).map(|next| next?.ok_or(Error::Stopped))
    }

    /// Gives the call up, and tells the server unless it has ended.
    pub fn cancel(&self) {
        if self.inbox.discard() {
            self.remote.notes.put(Note::Cancel(Arc::clone(&self.inbox)));
        }
    }

    /// Ends the call with `error` after the items that have come, and tells the server.
    #[cfg(feature = "tokio")]
    pub fn fail(&self, error: Error) {
        self.inbox.end(Err(error));
        self.remote.notes.put(Note::Cancel(Arc::clone(&self.inbox)));
    }
}
