//! Sending one call, and again for as long as that is safe.

use std::future::poll_fn;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::backoff::Backoff;
use super::client::{Client, RetryLimit, UNIT_BYTES, UNITS};
use super::link::Link;
use crate::rpc::answer::Answer;
use crate::rpc::client::{InboxTaker, Note, Order, Reader, Taker};
use crate::rpc::codec::Encoded;
use crate::rpc::inbox::Inbox;
use crate::rpc::procedure::Procedure;
use crate::rpc::window::Window;
use crate::rpc::wire::{AnswerCode, HEADER_BYTES, LONG_BYTES};
use crate::rpc::{Error, Metadata, Refusal, Result};
use crate::unwind::{lock, shielded};
use crate::{Cause, Outcome};

/// A call is taken from servers that hang at most this often. Its own procedure may be what holds each up.
const MAX_MOVES: u8 = 2;
/// Timers count whole milliseconds, and either the endpoint's or tokio's can end a call.
const TIMER_SLACK: Duration = Duration::from_millis(2);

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
    /// When the call's own timer ends it, if it has not begun.
    pub start_by: Option<std::time::Instant>,
    pub moves: u8,
    /// Its room among the client's calls under way.
    pub permit: Option<OwnedSemaphorePermit>,
    /// An attempt that has been made ahead of [`Self::run`].
    pub first: Option<Attempt>,
}

/// A call that has been handed to the endpoint. Dropping it cancels that.
pub(super) struct Attempt {
    pub reader: Reader,
    uploader: Option<JoinHandle<()>>,
    link: Arc<Link>,
    /// When it was made, if the client balances.
    started_at: Option<Instant>,
    start_by: Option<std::time::Instant>,
    /// Whether its link counts it as unanswered.
    is_awaited: bool,
    /// Whether its result has been taken, so that there is nothing to cancel.
    pub is_done: bool,
    /// It keeps the endpoint running.
    _client: Client,
}

impl Attempt {
    /// Tells its link how it has ended, or that its stream has begun.
    pub fn on_outcome(&mut self, error: Option<&Error>) {
        if !std::mem::take(&mut self.is_awaited) {
            return;
        }
        self.link.awaited.fetch_sub(1, Ordering::SeqCst);
        match error {
            Some(Error::Cancelled | Error::PeerLost { .. }) => return,
            Some(Error::TimedOut) => _ = self.link.timeouts.fetch_add(1, Ordering::Relaxed),
            _ => self.link.on_answer(),
        }
        match (error, self.started_at) {
            (Some(error), Some(_)) if is_overload(error) => self.link.note_overload(),
            // A failure can be quick, and must not attract calls. An upload takes as long as its client likes.
            (None | Some(Error::TimedOut), Some(at)) if self.uploader.is_none() => {
                self.link.note_time(at.elapsed())
            }
            _ => {}
        }
    }
}

fn is_overload(error: &Error) -> bool {
    matches!(error, Error::Busy | Error::Refused { kind: Refusal::Overloaded, .. })
}

impl Drop for Attempt {
    fn drop(&mut self) {
        if self.is_awaited {
            let is_late = self.start_by.is_some_and(|at| super::now() + TIMER_SLACK >= at);
            self.on_outcome(Some(if is_late { &Error::TimedOut } else { &Error::Cancelled }));
        }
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
        let Some(link) = self.client.0.current_link(&[]) else { return };
        let (room, units) = self.room();
        self.permit = room.try_acquire_many_owned(units).ok();
        if self.permit.is_some() {
            self.first = Some(self.start(link));
        }
    }

    /// Returns the attempt whose result has come, or whose stream has begun. The `next` link is tried first.
    ///
    /// A call's future is moved several times, so rare waits are boxed to keep it small.
    pub async fn run(mut self, mut next: Option<Arc<Link>>) -> Result<Attempt> {
        let client = Arc::clone(&self.client.0);
        let mut backoff = Backoff::new();
        if self.permit.is_none() {
            let (room, units) = self.room();
            self.permit = room.acquire_many_owned(units).await.ok();
        }
        // Why a server was lost that may have run the procedure.
        let mut lost = None;
        // The servers that have been too busy for it since it last paused.
        let mut busy = Vec::new();
        let error = loop {
            let usable = next.take().filter(|link| !link.is_retired.load(Ordering::SeqCst));
            let mut attempt = match (self.first.take(), usable) {
                (Some(attempt), _) => attempt,
                (None, Some(link)) => self.start(link),
                (None, None) => match client.link(&mut self.retry_limit).await {
                    Ok(link) => self.start(link),
                    Err(error) => break error,
                },
            };
            let inbox = &attempt.reader.inbox;
            let outcome = poll_fn(|context| inbox.poll_begun(context.waker())).await;
            attempt.on_outcome(outcome.as_ref().err());
            let Err(error) = outcome else { return Ok(attempt) };
            match error {
                Error::PeerLost { cause: Cause::NotPolling, .. } => self.moves += 1,
                Error::Draining | Error::PeerLost { .. } => attempt.link.retire(),
                _ if is_overload(&error) => {
                    busy.push(attempt.link.first);
                    next = client.current_link(&busy);
                }
                _ => {}
            }
            drop(attempt);
            if let Error::PeerLost { cause, outcome: Outcome::MayHaveRun } = error {
                lost = Some(cause);
            }
            if !self.may_repeat(&error, next.is_some())
                || Instant::now() >= client.give_up_at(&mut self.retry_limit)
            {
                break error;
            } else if let (Error::Busy, None) = (&error, &next) {
                busy.clear();
                Box::pin(tokio::time::sleep(backoff.next())).await;
            }
        };
        Err(match lost {
            Some(cause) if error.is_safe_to_retry() => after_loss(cause, &error),
            _ => error,
        })
    }

    fn may_repeat(&self, error: &Error, has_other_server: bool) -> bool {
        let has_items = self.upload.as_ref().is_none_or(|items| lock(items).is_some());
        has_items
            && match error {
                Error::Busy | Error::Draining => true,
                Error::Refused { .. } => has_other_server,
                Error::PeerLost { outcome, .. } => {
                    *outcome == Outcome::NotRun || self.is_idempotent
                }
                _ => false,
            }
    }

    fn start(&self, link: Arc<Link>) -> Attempt {
        let client = &self.client.0;
        let procedure = self.procedure;
        let is_movable = self.is_idempotent && self.upload.is_none() && self.moves < MAX_MOVES;
        let inbox = Arc::new(Inbox::new(is_movable));
        let reader = Reader { remote: Arc::clone(&client.remote), inbox };
        let mut taker = InboxTaker::new(&reader.inbox, self.is_stream);
        let uploader = self.upload.clone().map(|items| {
            let window = taker.upload.insert(Arc::new(Window::new(0)));
            tokio::spawn(upload(items, Arc::clone(window), reader.clone()))
        });
        let is_bulk = self.is_long() || self.is_stream || uploader.is_some();
        // A test can pause tokio's clock or move it on, and the endpoint's knows nothing of that.
        let by_endpoint = |at: std::time::Instant| {
            client.clock.now() + at.saturating_duration_since(super::now())
        };
        let order = Order {
            peer: if is_bulk { link.bulk } else { link.first },
            procedure,
            metadata: self.metadata.clone(),
            deadline: self.deadline.map(by_endpoint),
            taker: Taker::Inbox(taker),
            may_wait: true,
        };
        link.on_start();
        client.remote.notes.put(Note::Order(order, self.message.clone()));
        Attempt {
            reader,
            uploader,
            link,
            started_at: client.balances.then(Instant::now),
            start_by: self.start_by,
            is_awaited: true,
            is_done: false,
            _client: self.client.clone(),
        }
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
