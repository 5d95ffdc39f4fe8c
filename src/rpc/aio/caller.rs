//! What an async procedure knows of its call, and what the calls that it makes inherit.

use std::fmt;
use std::future::poll_fn;
use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use crate::rpc::CallInfo;
use crate::rpc::server::Token;
use crate::rpc::trace::Trace;

tokio::task_local! {
    static DEADLINE: Option<Instant>;
}

/// The deadline of the procedure that is running, if any.
pub(super) fn inherited_deadline() -> Option<Instant> {
    DEADLINE.try_with(|deadline| *deadline).ok().flatten()
}

/// A call's deadline and trace, for the calls that its procedure makes.
pub(super) struct Inheritance(Option<Instant>, Trace);

impl Inheritance {
    pub fn of(call: &CallInfo) -> Self {
        Self(call.deadline, call.trace.clone())
    }

    #[inline]
    pub fn in_scope<R>(&self, body: impl FnOnce() -> R) -> R {
        DEADLINE.sync_scope(self.0, || self.1.in_scope(body))
    }

    pub async fn scope<F: Future>(self, future: F) -> F::Output {
        let mut future = std::pin::pin!(future);
        poll_fn(|context| self.in_scope(|| future.as_mut().poll(context))).await
    }
}

/// When a server must have finished draining. It is `None` until that begins.
pub(super) type DrainBy = Option<tokio::time::Instant>;

/// The call that an async procedure is serving. It dereferences to [`CallInfo`], which has the
/// peer, the deadline and the metadata.
#[derive(Clone)]
pub struct Caller {
    pub(super) info: CallInfo,
    pub(super) token: Arc<Token>,
    pub(super) drain_by: Arc<watch::Receiver<DrainBy>>,
}

impl Caller {
    /// How much of the call's timeout is left, if it has one.
    pub fn time_left(&self) -> Option<Duration> {
        self.deadline().map(|deadline| deadline.saturating_duration_since(super::now()))
    }

    /// Whether the call has ended: by its answer, a cancellation, its deadline or the caller's loss.
    /// An `async fn` is dropped then, but a `blocking fn` or a spawned task has to ask.
    pub fn is_cancelled(&self) -> bool {
        self.token.is_over()
    }

    /// Is ready once the server [drains](super::Server::drain). An endless stream should end then,
    /// as with `stream.take_until(caller.draining())`, or the drain waits for it. It is also ready if the
    /// server is dropped, and the stream's client then gets an error.
    pub fn draining(&self) -> impl Future<Output = ()> + Send + use<> {
        let mut drain_by = watch::Receiver::clone(&self.drain_by);
        async move { _ = drain_by.wait_for(Option::is_some).await }
    }

    /// Has the calls that `future` makes inherit this call's deadline and trace, as those of the
    /// procedure itself do. It is for a future that is spawned.
    pub fn scope<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        Inheritance::of(&self.info).scope(future)
    }
}

impl Deref for Caller {
    type Target = CallInfo;

    fn deref(&self) -> &CallInfo {
        &self.info
    }
}

impl fmt::Debug for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Caller").field(&self.info).finish()
    }
}
