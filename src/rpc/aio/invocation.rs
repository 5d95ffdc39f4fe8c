//! One run of an async procedure, from the bytes of its arguments to its answer.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, ready};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::caller::{DrainBy, Inheritance};
use super::{Caller, Incoming, Stream};
use crate::rpc::answer::Answer;
use crate::rpc::codec::Arguments;
use crate::rpc::inbox::Inbox;
use crate::rpc::procedure::Procedure;
use crate::rpc::server::Token;
use crate::rpc::turns::Place;
use crate::rpc::wire::{AnswerCode, is_one_way};

/// What the code from `service!` runs a procedure with.
#[expect(missing_debug_implementations, reason = "only the macro sees it")]
pub struct Invocation {
    pub(super) procedure: &'static Procedure,
    pub(super) token: Arc<Token>,
    /// The request, and where the arguments begin in it.
    pub(super) request: (Vec<u8>, usize),
    pub(super) upload: Option<Arc<Inbox>>,
    /// Its place among the procedures that may run at once.
    pub(super) place: Place,
    /// Tells the tower layers, if there are any, that the stream has begun.
    pub(super) has_begun: Option<Arc<AtomicBool>>,
    pub(super) drain_by: Arc<watch::Receiver<DrainBy>>,
}

impl Invocation {
    /// Decodes the arguments, or gives the answer that refuses them.
    pub fn arguments<A: Arguments>(&mut self) -> Result<A::Tuple, Answer> {
        let (request, at) = std::mem::take(&mut self.request);
        let arguments = self.procedure.arguments.decode_arguments::<A>(&request[at..]);
        arguments.map_err(Answer::invalid_arguments)
    }

    /// Says that the procedure is about to run, which the caller of a one-way call must know.
    pub fn begin(&self) {
        if is_one_way(self.token.number()) {
            self.token.send(Answer::bare(AnswerCode::Accepted));
        }
    }

    /// Tells the client to start its upload.
    pub fn incoming<T: Serialize + DeserializeOwned>(&mut self) -> Incoming<T> {
        self.token.send(Answer::credit(0));
        Incoming {
            inbox: self.upload.take().expect("the macro has declared the upload"),
            token: Arc::clone(&self.token),
            decode: self.procedure.arguments.encoding().decoder(),
        }
    }

    /// The answer of a procedure that has returned.
    pub fn result<R: Serialize>(self, result: R) -> Answer {
        Answer::result(self.token.number(), &self.procedure.result, &result)
    }

    /// Runs a procedure on the runtime's pool. It keeps its place even if its call is cancelled.
    pub async fn on_pool<R: Serialize>(
        self,
        caller: Caller,
        run: impl FnOnce(Caller) -> R + Send + 'static,
    ) -> Answer {
        let run = move || {
            if self.token.is_over() {
                return Answer::bare(AnswerCode::Cancelled);
            }
            self.begin();
            self.result(Inheritance::of(&caller).in_scope(|| run(caller)))
        };
        tokio::task::spawn_blocking(run)
            .await
            .unwrap_or_else(|_| Answer::bare(AnswerCode::Panicked))
    }

    /// Sends a procedure's stream as the client reads it, and gives its last answer.
    pub async fn stream<T: Serialize>(self, items: impl Stream<Item = T>) -> Answer {
        let Self { procedure, token, place, has_begun, drain_by, .. } = self;
        // Streams can last for ever, and would leave no places for other calls.
        drop(place);
        has_begun.inspect(|has_begun| has_begun.store(true, Ordering::Relaxed));
        token.send(Answer::bare(AnswerCode::Accepted));
        // Dropping the server wakes what waits for a drain, which can end a stream before the server does.
        let is_dropped = || drain_by.has_changed().is_err() && drain_by.borrow().is_none();
        let mut items = std::pin::pin!(items);
        let mut watcher = watch::Receiver::clone(&drain_by);
        let mut drain = std::pin::pin!(async move { _ = watcher.wait_for(Option::is_some).await });
        let mut is_draining = false;
        let mut held = None;
        while !token.is_cancelled() {
            let next = poll_fn(|context| {
                token.window.watch(context.waker());
                let has_room = token.has_room();
                // A drain may have ended a stream that nobody reads, which shows only when it is asked for more.
                if !has_room {
                    is_draining = is_draining || drain.as_mut().poll(context).is_ready();
                    if !is_draining || held.is_some() {
                        return Poll::Pending;
                    }
                }
                let next = match held.take() {
                    Some(item) => item,
                    None => match ready!(items.as_mut().poll_next(context)) {
                        Some(item) => Answer::item(&procedure.result, &item),
                        None if is_dropped() => {
                            Answer::failed("the server stopped before it ended")
                        }
                        None => Answer::bare(AnswerCode::End),
                    },
                };
                if has_room || next.code.is_final() {
                    return Poll::Ready(next);
                }
                held = Some(next);
                Poll::Pending
            });
            match next.await {
                last if last.code.is_final() => return last,
                item => token.send(item),
            }
            tokio::task::coop::consume_budget().await;
        }
        Answer::bare(AnswerCode::Cancelled)
    }
}
