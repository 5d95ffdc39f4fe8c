//! Sending one call, and again for as long as that is safe.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::backoff::Backoff;
use super::client::{Client, RetryLimit, UNIT_BYTES, UNITS};
use super::dialer::Connection;
use crate::rpc::answer::Answer;
use crate::rpc::client::{InboxTaker, Note, Order, Reader, Taker};
use crate::rpc::codec::Encoded;
use crate::rpc::procedure::Procedure;
use crate::rpc::window::Window;
use crate::rpc::wire::{AnswerCode, HEADER_BYTES, LONG_BYTES};
use crate::rpc::{Error, Metadata, Result};
use crate::unwind::{lock, shielded};
use crate::{Cause, Outcome, Peer};

/// Gives the next encoded item of an upload, after room for a header.
pub(super) type Items = Box<dyn FnMut(&mut Context) -> Poll<Option<Result<Vec<u8>>>> + Send>;

/// All of a call that its attempts have in common.
pub(super) struct Attempts {
    pub client: Client,
    pub procedure: &'static Procedure,
    /// The arguments.
    pub message: Encoded,
    pub metadata: Metadata,
    pub deadline: Option<std::time::Instant>,
    pub is_stream: bool,
    pub is_idempotent: bool,
    /// The items are taken only when a procedure has started. After that, nothing is tried again.
    pub upload: Option<Arc<Mutex<Option<Items>>>>,
    pub retry_limit: RetryLimit,
    /// Its room among the client's calls under way.
    pub permit: Option<OwnedSemaphorePermit>,
    /// An attempt that has been made ahead of [`Self::run`].
    pub first: Option<Attempt>,
}

/// A call that has been handed to the endpoint. Dropping it cancels that.
pub(super) struct Attempt {
    pub reader: Reader,
    uploader: Option<JoinHandle<()>>,
    /// The first channel of its connection.
    connection: Peer,
    /// Whether its result has been taken, so that there is nothing to cancel.
    pub is_done: bool,
    /// It keeps the endpoint running.
    _client: Client,
}

impl Drop for Attempt {
    fn drop(&mut self) {
        if !self.is_done {
            self.reader.cancel();
        }
        self.uploader.iter().for_each(JoinHandle::abort);
    }
}

impl Attempts {
    /// The limit that the call counts against, and how many of its units it takes.
    fn room(&self) -> (Arc<Semaphore>, u32) {
        let client = &self.client.0;
        let room = if self.is_long() { &client.long_calls } else { &client.short_calls };
        (Arc::clone(room), self.message.len().div_ceil(UNIT_BYTES).min(UNITS) as u32)
    }

    fn is_long(&self) -> bool {
        self.message.len() > LONG_BYTES
    }

    /// Makes the first attempt now, unless that has to wait for a connection or for room.
    pub fn try_start(&mut self) {
        let Some(connection) = self.client.0.current_connection() else { return };
        let (room, units) = self.room();
        self.permit = room.try_acquire_many_owned(units).ok();
        if self.permit.is_some() {
            self.first = Some(self.start(&connection));
        }
    }

    /// Returns the attempt whose result has come, or whose stream has begun.
    ///
    /// A call's future is moved several times, so rare waits are boxed to keep it small.
    pub async fn run(mut self) -> Result<Attempt> {
        let (client, mut backoff) = (Arc::clone(&self.client.0), Backoff::new());
        if self.permit.is_none() {
            let (room, units) = self.room();
            self.permit = room.acquire_many_owned(units).await.ok();
        }
        // Why a server was lost that may have run the procedure.
        let mut lost = None;
        let error = loop {
            let attempt = match self.first.take() {
                Some(attempt) => attempt,
                None => match client.connection(&mut self.retry_limit).await {
                    Ok(connection) => self.start(&connection),
                    Err(error) => break error,
                },
            };
            let inbox = &attempt.reader.inbox;
            let outcome = poll_fn(|context| inbox.poll_begun(context.waker())).await;
            let Err(error) = outcome else { return Ok(attempt) };
            let connection = attempt.connection;
            drop(attempt);
            if matches!(error, Error::Draining | Error::PeerLost { .. }) {
                client.retire(connection);
            }
            if let Error::PeerLost { cause, outcome: Outcome::MayHaveRun } = error {
                lost = Some(cause);
            }
            if !self.may_repeat(&error)
                || Instant::now() >= client.give_up_at(&mut self.retry_limit)
            {
                break error;
            } else if let Error::Busy = error {
                Box::pin(tokio::time::sleep(backoff.next())).await;
            }
        };
        Err(match lost {
            Some(cause) if error.is_safe_to_retry() => after_loss(cause, &error),
            _ => error,
        })
    }

    fn may_repeat(&self, error: &Error) -> bool {
        let has_items = self.upload.as_ref().is_none_or(|items| lock(items).is_some());
        has_items
            && match error {
                Error::Busy | Error::Draining => true,
                Error::PeerLost { outcome, .. } => {
                    *outcome == Outcome::NotRun || self.is_idempotent
                }
                _ => false,
            }
    }

    fn start(&self, connection: &Connection) -> Attempt {
        let (client, procedure) = (&self.client.0, self.procedure);
        let reader = Reader { remote: Arc::clone(&client.remote), inbox: Arc::default() };
        let mut taker = InboxTaker::new(&reader.inbox, self.is_stream);
        let uploader = self.upload.clone().map(|items| {
            let window = taker.upload.insert(Arc::new(Window::new(0)));
            tokio::spawn(upload(items, Arc::clone(window), reader.clone()))
        });
        let is_bulk = self.is_long() || self.is_stream || uploader.is_some();
        let order = Order {
            peer: if is_bulk { connection.bulk } else { connection.first },
            procedure,
            metadata: self.metadata.clone(),
            deadline: self.deadline,
            taker: Taker::Inbox(taker),
            may_wait: true,
        };
        client.remote.notes.put(Note::Order(order, self.message.clone()));
        let _client = self.client.clone();
        Attempt { reader, uploader, connection: connection.first, is_done: false, _client }
    }
}

/// The error of a call that may have run at a server that was lost for `cause`, and whose `last` attempt
/// has not run.
fn after_loss(cause: Cause, last: &Error) -> Error {
    match last {
        Error::Unavailable { .. } | Error::Busy | Error::Draining | Error::PeerLost { .. } => {
            Error::PeerLost { cause, outcome: Outcome::MayHaveRun }
        }
        _ => Error::Failed {
            reason: format!(
                "it may have run at a server that was lost ({cause}), and then: {last}"
            ),
        },
    }
}

/// Sends the items as the server gives credit for them.
async fn upload(items: Arc<Mutex<Option<Items>>>, window: Arc<Window>, reader: Reader) {
    let room = || {
        poll_fn(|context| {
            window.watch(context.waker());
            if window.has_room() { Poll::Ready(()) } else { Poll::Pending }
        })
    };
    let send = |item| reader.remote.notes.put(Note::Upload(Arc::clone(&reader.inbox), item));
    let fail = |reason: String| reader.fail(Error::Failed { reason });
    room().await;
    let taken = lock(&items).take();
    let Some(mut next) = taken else { return fail("the upload has been used up".into()) };
    loop {
        let item = poll_fn(|context| {
            shielded(|| next(context)).map_or(Poll::Ready(None), |item| item.map(Some))
        });
        match item.await {
            Some(Some(Ok(message))) => {
                window.on_sent(message.len() - HEADER_BYTES);
                send(Answer { code: AnswerCode::Item, message });
            }
            Some(None) => return send(Answer::bare(AnswerCode::End)),
            Some(Some(Err(error))) => return fail(format!("cannot upload an item: {error}")),
            None => return fail("the uploaded stream panicked".into()),
        }
        room().await;
        tokio::task::coop::consume_budget().await;
    }
}
