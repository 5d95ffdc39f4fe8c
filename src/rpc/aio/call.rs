//! A call of an async client, from its arguments to its result.

use std::fmt;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::attempts::{Attempt, Attempts, Items};
use super::caller::inherited_deadline;
use super::client::RetryLimit;
use super::{BoxFuture, Client, Stream, Streaming};
use crate::rpc::codec::Schema;
use crate::rpc::intercept::Observation;
use crate::rpc::procedure::Procedure;
use crate::rpc::wire::HEADER_BYTES;
use crate::rpc::{CallInfo, Error, Metadata, Result};

/// A call from a service's async client, which gives `T` when it is awaited. For a `stream`
/// procedure, that is a [`Streaming`], as soon as the procedure has begun it.
///
/// It borrows nothing, so it can be spawned. Dropping it cancels the call, and stops its procedure.
#[must_use = "a call does nothing until it is awaited"]
pub struct Call<T> {
    draft: Option<Draft>,
    start: fn(Draft) -> BoxFuture<Result<T>>,
    running: Option<BoxFuture<Result<T>>>,
}

impl<T> Call<T> {
    /// Fails the call with [`Error::TimedOut`] if it takes longer, counted from when it is first
    /// awaited. That includes connecting, waiting and trying again, and all of a stream. A call that a
    /// procedure makes also ends at that procedure's own deadline. If the time goes by with no server
    /// to send the call to, the error is [`Error::Unavailable`], which says why.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.draft.iter_mut().for_each(|draft| draft.timeout = Some(timeout));
        self
    }

    /// Adds a pair to the call's [`Metadata`].
    pub fn metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        if let Some(draft) = &mut self.draft {
            draft.metadata.insert(key, value);
        }
        self
    }

    /// Marks this call as safe to repeat, as `idempotent` does for all of a procedure's. It is then
    /// sent again if its server is lost, though it may have run.
    pub fn idempotent(mut self) -> Self {
        self.draft.iter_mut().for_each(|draft| draft.is_idempotent = true);
        self
    }
}

impl<T> Future for Call<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        if let Some(draft) = self.draft.take() {
            self.running = Some((self.start)(draft));
        }
        self.running.as_mut().map_or(Poll::Pending, |running| running.as_mut().poll(context))
    }
}

impl<T> fmt::Debug for Call<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Call").field(&self.draft.as_ref().map(|it| it.procedure.name)).finish()
    }
}

/// A call that has not been awaited yet.
#[expect(missing_debug_implementations, reason = "only the macro sees it")]
pub struct Draft {
    client: Client,
    procedure: &'static Procedure,
    message: Result<Vec<u8>>,
    upload: Option<Items>,
    metadata: Metadata,
    timeout: Option<Duration>,
    /// That of the procedure which makes the call. It is read here, as the call may be spawned.
    inherited: Option<Instant>,
    is_idempotent: bool,
}

impl Draft {
    /// Encodes the arguments.
    pub fn new(
        client: &Client,
        procedure: &'static Procedure,
        is_idempotent: bool,
        arguments: impl Serialize,
    ) -> Self {
        Self {
            client: client.clone(),
            procedure,
            message: procedure.arguments.to_vec(&arguments, 0).map_err(Error::invalid_arguments),
            upload: None,
            metadata: Metadata::new(),
            timeout: None,
            inherited: inherited_deadline(),
            is_idempotent,
        }
    }

    /// Adds a stream to send after them.
    pub fn upload<T: Serialize + DeserializeOwned>(
        mut self,
        items: impl Stream<Item = T> + Send + 'static,
    ) -> Self {
        let (mut items, schema) =
            (Box::pin(items), Schema::of::<T>(self.procedure.arguments.encoding()));
        let encode =
            move |item: T| schema.to_vec(&item, HEADER_BYTES).map_err(Error::invalid_arguments);
        self.upload =
            Some(Box::new(move |cx| items.as_mut().poll_next(cx).map(|it| it.map(encode))));
        self
    }

    /// The call of a procedure that has one result.
    pub fn with_result<R: Serialize + DeserializeOwned + 'static>(self) -> Call<R> {
        let start = |draft: Self| -> BoxFuture<Result<R>> {
            let decode = draft.procedure.result.encoding().decoder();
            Box::pin(async move {
                let (attempt, mut observation) = draft.begin(false).await?;
                let result =
                    poll_fn(|context| attempt.reader.poll_result(decode, context.waker())).await;
                observation.finish_with(result.as_ref().err());
                result
            })
        };
        Call { draft: Some(self), start, running: None }
    }

    /// The call of a `stream` procedure.
    pub fn with_stream<T: Serialize + DeserializeOwned + 'static>(self) -> Call<Streaming<T>> {
        let start = |draft: Self| -> BoxFuture<Result<Streaming<T>>> {
            let decode = draft.procedure.result.encoding().decoder();
            Box::pin(async move { Ok(Streaming::new(draft.begin(true).await?, decode)) })
        };
        Call { draft: Some(self), start, running: None }
    }

    /// Takes the call through the interceptors, the layers and its attempts.
    async fn begin(self, is_stream: bool) -> Result<(Attempt, Observation)> {
        let Self { client, procedure, message, upload, metadata, is_idempotent, .. } = self;
        let shared = Arc::clone(&client.0);
        let timeout = self.timeout.or(shared.timeout);
        let started_at = (timeout.is_some() || !shared.interceptors.is_empty()).then(super::now);
        let own = started_at.zip(timeout).and_then(|(now, timeout)| now.checked_add(timeout));
        let earliest =
            |own| [own, self.inherited, inherited_deadline()].into_iter().flatten().min();
        // The client's timeout is only for the start of what can rightly last for any time.
        let may_last = self.timeout.is_none() && (is_stream || upload.is_some());
        let (start_by, deadline) = (earliest(own), earliest(own.filter(|_| !may_last)));
        let answer_by = if upload.is_some() { deadline } else { start_by };

        let mut retry_limit = RetryLimit::Untried(start_by);
        let connection = match &message {
            Ok(_) => shared.connection(&mut retry_limit).await.map(Some),
            Err(_) => Ok(None),
        };
        let known = connection.as_ref().ok().copied().flatten();
        let mut info = CallInfo {
            procedure: procedure.name,
            is_incoming: false,
            peer: known.map(|connection| connection.first),
            peer_addr: known.map(|connection| connection.address),
            peer_identity: known.and_then(|connection| connection.identity),
            deadline,
            metadata,
            trace: Default::default(),
        };
        let start = || (shared.clock.clone(), started_at.unwrap_or_else(super::now));
        let begun = shared.interceptors.begin(&mut info, start);
        let mut observation = begun.map_err(|reason| Error::Refused { reason })?;
        let outcome = match connection.and(message) {
            Ok(message) => {
                let (message, upload) =
                    (Arc::new(message), upload.map(|it| Arc::new(Mutex::new(Some(it)))));
                let attempts = Attempts {
                    client,
                    procedure,
                    message,
                    is_stream,
                    is_idempotent,
                    upload,
                    retry_limit,
                };
                if shared.layers.is_empty() {
                    within(answer_by, pin!(attempts.run(info))).await
                } else {
                    let mut run = Box::pin(shared.layers.around(info, |info| attempts.run(info)));
                    within(answer_by, run.as_mut()).await
                }
            }
            Err(error) => Err(error),
        };
        let attempt = outcome.inspect_err(|error| observation.finish_with(Some(error)))?;
        Ok((attempt, observation))
    }
}

/// As [`tokio::time::timeout_at`], but the timer is made only if `work` has to wait.
fn within<T>(
    deadline: Option<Instant>,
    mut work: Pin<&mut impl Future<Output = Result<T>>>,
) -> impl Future<Output = Result<T>> {
    let mut timer = None;
    poll_fn(move |context| match (work.as_mut().poll(context), deadline) {
        (Poll::Pending, Some(at)) => {
            let timer = timer.get_or_insert_with(|| Box::pin(tokio::time::sleep_until(at.into())));
            timer.as_mut().poll(context).map(|()| Err(Error::TimedOut))
        }
        (outcome, _) => outcome,
    })
}
