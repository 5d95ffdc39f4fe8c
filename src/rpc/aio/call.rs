//! A call of an async client, from its arguments to its result.

use std::fmt;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::attempts::{Attempt, Attempts, Items};
use super::caller::inherited_deadline;
use super::client::RetryLimit;
use super::timer::Timer;
use super::{BoxFuture, Client, Stream, Streaming};
use crate::rpc::client::read_value;
use crate::rpc::codec::{Decoder, Encoded, Message};
use crate::rpc::intercept::{Observation, Time};
use crate::rpc::procedure::Procedure;
use crate::rpc::wire::HEADER_BYTES;
use crate::rpc::{CallInfo, Error, Metadata, Result};
use crate::unwind::lock;

/// A call from a service's async client, which gives `T` when it is awaited. For a `stream`
/// procedure, that is a [`Streaming`], as soon as the procedure has begun it.
///
/// It borrows nothing, so it can be spawned. Dropping it cancels the call, and stops its procedure.
#[must_use = "a call does nothing until it is awaited"]
pub struct Call<T> {
    draft: Option<Draft>,
    /// For a procedure that has one result.
    decode: Option<Decoder<T>>,
    start: fn(Draft) -> BoxFuture<Result<T>>,
    running: Option<BoxFuture<Result<T>>>,
}

impl<T> Call<T> {
    /// Fails the call with [`Error::TimedOut`] if it takes longer, counted from when it is first
    /// awaited. That includes connecting, waiting and trying again, and all of a stream. A call that a
    /// procedure makes also ends at that procedure's own deadline. If the time goes by with no server
    /// to send the call to, the error is [`Error::Unavailable`], which says why.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        if let Some(draft) = self.unsent() {
            draft.timeout = Some(timeout);
        }
        self
    }

    /// Adds a pair to the call's [`Metadata`].
    pub fn metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        if let Some(draft) = self.unsent() {
            draft.attempts.metadata.insert(key, value);
        }
        self
    }

    /// Marks this call as safe to repeat, as `idempotent` does for all of a procedure's. It is then
    /// sent again if its server is lost, though it may have run.
    pub fn idempotent(mut self) -> Self {
        if let Some(draft) = self.unsent() {
            draft.attempts.is_idempotent = true;
        }
        self
    }

    fn unsent(&mut self) -> Option<&mut Draft> {
        self.draft.as_mut().filter(|draft| !draft.is_awaited)
    }
}

impl<T> Future for Call<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let call = &mut *self;
        if let Some(draft) = &mut call.draft {
            if !draft.is_awaited {
                draft.set_off();
            }
            if let Some(decode) = call.decode
                && let Some(outcome) = ready!(draft.poll_first_attempt(context))
            {
                call.draft = None;
                return Poll::Ready(outcome.and_then(|result| read_value(decode, &result)));
            }
            call.running = call.draft.take().map(call.start);
        }
        call.running.as_mut().map_or(Poll::Pending, |running| running.as_mut().poll(context))
    }
}

impl<T> fmt::Debug for Call<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.draft.as_ref().map(|draft| draft.attempts.procedure.name);
        f.debug_tuple("Call").field(&name).finish()
    }
}

/// A call that has needed no future of its own yet. Most end so, as their first attempt has a result.
#[expect(missing_debug_implementations, reason = "only the macro sees it")]
pub struct Draft {
    attempts: Attempts,
    /// Why its arguments could not be encoded.
    flaw: Option<Box<Error>>,
    timeout: Option<Duration>,
    is_awaited: bool,
    /// When it was first awaited, if anything needs that.
    started_at: Option<Instant>,
    timer: Timer,
}

impl Draft {
    /// Encodes the arguments.
    #[inline]
    pub fn new(
        client: &Client,
        procedure: &'static Procedure,
        is_idempotent: bool,
        arguments: impl Serialize,
    ) -> Self {
        let mut message = Message::new();
        let flaw = procedure.arguments.encode(&arguments, 0, &mut message).err();
        let attempts = Attempts {
            client: client.clone(),
            procedure,
            message: message.into_encoded(),
            metadata: Metadata::new(),
            // That of the procedure which makes the call is read here, as the call may be spawned.
            deadline: inherited_deadline(),
            is_stream: false,
            is_idempotent,
            upload: None,
            retry_limit: RetryLimit::Untried(None),
            start_by: None,
            moves: 0,
            permit: None,
            first: None,
        };
        Self {
            attempts,
            flaw: flaw.map(|flaw| Box::new(Error::invalid_arguments(flaw))),
            timeout: None,
            is_awaited: false,
            started_at: None,
            timer: Timer::default(),
        }
    }

    /// Adds a stream to send after them.
    pub fn upload<T: Serialize + DeserializeOwned>(
        mut self,
        items: impl Stream<Item = T> + Send + 'static,
    ) -> Self {
        let mut items = Box::pin(items);
        let schema = self.attempts.procedure.arguments.of_upload::<T>();
        let encode =
            move |item: T| schema.to_vec(&item, HEADER_BYTES).map_err(Error::invalid_arguments);
        let items: Items =
            Box::new(move |cx| items.as_mut().poll_next(cx).map(|it| it.map(encode)));
        self.attempts.upload = Some(Arc::new(Mutex::new(Some(items))));
        self
    }

    /// The call of a procedure that has one result.
    #[inline]
    pub fn with_result<R: Serialize + DeserializeOwned + 'static>(self) -> Call<R> {
        let start = |draft: Self| -> BoxFuture<Result<R>> {
            let decode = draft.decoder();
            Box::pin(async move {
                let (attempt, mut observation) = draft.begin().await?;
                let result =
                    poll_fn(|context| attempt.reader.poll_result(decode, context.waker())).await;
                observation.finish_with(result.as_ref().err());
                result
            })
        };
        Call { decode: Some(self.decoder()), draft: Some(self), start, running: None }
    }

    /// The call of a `stream` procedure.
    pub fn with_stream<T: Serialize + DeserializeOwned + 'static>(mut self) -> Call<Streaming<T>> {
        self.attempts.is_stream = true;
        let start = |draft: Self| -> BoxFuture<Result<Streaming<T>>> {
            let decode = draft.decoder();
            let timer = Timer::new(draft.attempts.deadline);
            Box::pin(async move { Ok(Streaming::new(draft.begin().await?, timer, decode)) })
        };
        Call { draft: Some(self), decode: None, start, running: None }
    }

    fn decoder<T: Serialize + DeserializeOwned>(&self) -> Decoder<T> {
        self.attempts.procedure.result.encoding().decoder()
    }

    /// Starts the call's time, and sends it if nothing has to see it first.
    fn set_off(&mut self) {
        self.is_awaited = true;
        let attempts = &mut self.attempts;
        let shared = &attempts.client.0;
        let has_upload = attempts.upload.is_some();
        let timeout = self.timeout.or(shared.timeout);
        self.started_at = (timeout.is_some() || !shared.interceptors.is_empty()).then(super::now);
        let own = self.started_at.zip(timeout).and_then(|(now, timeout)| now.checked_add(timeout));
        let inherited = earliest(attempts.deadline, inherited_deadline());
        let start_by = earliest(own, inherited);
        // The client's timeout is only for the start of what can rightly last for any time.
        let may_last = self.timeout.is_none() && (attempts.is_stream || has_upload);
        attempts.deadline = if may_last { inherited } else { start_by };
        attempts.retry_limit = RetryLimit::Untried(start_by);
        attempts.start_by = start_by;
        self.timer = Timer::new(start_by);
        if let Some(items) = attempts.upload.clone().filter(|_| may_last) {
            self.timer.extend_if(Box::new(move || lock(&items).is_none()), inherited);
        }
        if self.flaw.is_none() && shared.interceptors.is_empty() && shared.layers.is_empty() {
            attempts.try_start();
        }
    }

    /// Gives the result of an attempt that has been made at once, or `None` if [`Self::begin`] must go on.
    fn poll_first_attempt(&mut self, context: &mut Context) -> Poll<Option<Result<Encoded>>> {
        let Some(attempt) = &mut self.attempts.first else { return Poll::Ready(None) };
        let Poll::Ready(result) = attempt.reader.inbox.poll_ended(context.waker()) else {
            return self.timer.poll(context).map(|()| Some(Err(Error::TimedOut)));
        };
        if result.is_some() {
            attempt.is_done = true;
            attempt.on_outcome(None);
        }
        Poll::Ready(result.map(Ok))
    }

    /// Takes the call through the interceptors, the layers and its attempts.
    async fn begin(self) -> Result<(Attempt, Observation)> {
        let Self { mut attempts, flaw, started_at, mut timer, .. } = self;
        if attempts.first.is_some() {
            return Ok((timer.limit(pin!(attempts.run(None))).await?, Observation::default()));
        }
        let shared = Arc::clone(&attempts.client.0);
        let link = match flaw {
            None => shared.link(&mut attempts.retry_limit).await,
            Some(error) => Err(*error),
        };
        let metadata = std::mem::take(&mut attempts.metadata);
        let mut info = CallInfo::new(attempts.procedure.name, false, metadata);
        info.deadline = attempts.deadline;
        if let Ok(link) = &link {
            info.peer = Some(link.first);
            info.peer_addr = Some(link.address);
            info.peer_identity = link.identity;
        }
        let start = || (Time::Tokio, started_at.unwrap_or_else(super::now));
        let mut observation = shared.interceptors.begin(&mut info, start)?;
        let chosen = link.as_ref().ok().cloned();
        let run = move |info: CallInfo| {
            attempts.metadata = info.metadata;
            attempts.deadline = info.deadline;
            attempts.run(chosen)
        };
        let outcome = match link.map(drop) {
            Err(error) => Err(error),
            Ok(()) if shared.layers.is_empty() => timer.limit(pin!(run(info))).await,
            Ok(()) => timer.limit(Box::pin(shared.layers.around(info, run)).as_mut()).await,
        };
        let attempt = outcome.inspect_err(|error| observation.finish_with(Some(error)))?;
        Ok((attempt, observation))
    }
}

fn earliest(first: Option<Instant>, second: Option<Instant>) -> Option<Instant> {
    match (first, second) {
        (Some(first), Some(second)) => Some(first.min(second)),
        _ => first.or(second),
    }
}
