//! Running the futures of procedures: each as a task, or the quick ones in a row.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use tokio::runtime::Handle;

use super::BoxFuture;
use super::caller::Inheritance;
use crate::rpc::answer::Answer;
use crate::rpc::server::ReplyHandle;
use crate::rpc::wire::AnswerCode;
use crate::unwind::{lock, shielded};

/// A procedure whose first poll takes longer is worth a task of its own, which can run on another core.
const QUICK: Duration = Duration::from_micros(30);
/// One task begins no more calls than this, so that other tasks get their turns.
const CALLS_PER_TASK: usize = 128;

/// A procedure's future, whose panics fail only its own call.
pub(super) struct Work {
    pub future: Option<BoxFuture<Answer>>,
    /// It is `None` if the future sees to that itself.
    pub inheritance: Option<Inheritance>,
    /// The procedure's name, if the server keeps metrics.
    #[cfg(feature = "metrics")]
    pub metered: Option<&'static str>,
}

impl Work {
    pub fn poll(&mut self, context: &mut Context) -> Poll<Answer> {
        let future = self.future.as_mut().expect("it is there until it is dropped");
        #[cfg(feature = "metrics")]
        let _timer = self.metered.map(crate::rpc::metrics::PollTimer::start);
        let outcome = shielded(|| match &self.inheritance {
            Some(inheritance) => inheritance.in_scope(|| future.as_mut().poll(context)),
            None => future.as_mut().poll(context),
        });
        outcome.unwrap_or_else(|| Poll::Ready(Answer::bare(AnswerCode::Panicked)))
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        shielded(|| self.future = None);
    }
}

/// A call that is answered after its handler has returned.
pub(super) struct Running {
    /// It is dropped before the answer is given.
    pub work: Work,
    pub handle: ReplyHandle,
    /// Whether its procedure's latest first poll was [`QUICK`].
    pub is_quick: Arc<AtomicBool>,
    pub has_begun: bool,
}

impl Running {
    /// It pauses while its client is far behind with the answers, as nothing else keeps many long results from
    /// coming at once.
    fn poll(&mut self, context: &mut Context) -> Poll<Answer> {
        let token = &self.handle.token;
        token.window.watch(context.waker());
        if token.is_over() {
            return Poll::Ready(Answer::bare(AnswerCode::Cancelled));
        }
        let has_room = token.load.has_room(token.load.procedures_pause_at(), token);
        token.is_paused.store(!has_room, Ordering::SeqCst);
        if !has_room {
            return Poll::Pending;
        }
        let began_at = (!std::mem::replace(&mut self.has_begun, true)).then(Instant::now);
        let outcome = self.work.poll(context);
        if let Some(is_quick) = began_at.map(|at| at.elapsed() < QUICK)
            && is_quick != self.is_quick.load(Ordering::Relaxed)
        {
            self.is_quick.store(is_quick, Ordering::Relaxed);
        }
        outcome
    }

    fn finish(self, answer: Answer) {
        let Self { work, mut handle, .. } = self;
        drop(work);
        handle.finish(answer);
    }

    pub fn spawn(mut self, runtime: &Handle) {
        runtime.spawn(async move {
            let answer = poll_fn(|context| self.poll(context)).await;
            self.finish(answer);
        });
    }
}

/// The quick calls that have yet to begin. One task begins them in a row, so their answers leave together, which
/// they would not if each call's own task woke the endpoint's.
#[derive(Default)]
pub(super) struct Starter(Mutex<Queue>);

#[derive(Default)]
struct Queue {
    calls: VecDeque<Running>,
    /// Whether a task has been spawned for them, and has not run yet. While calls wait there always is one, which
    /// takes over if a call blocks in place.
    has_standby: bool,
}

impl Starter {
    pub fn start(self: &Arc<Self>, call: Running, runtime: &Handle) {
        if !call.is_quick.load(Ordering::Relaxed) {
            return call.spawn(runtime);
        }
        self.change(runtime, |queue| queue.calls.push_back(call));
    }

    fn change<T>(self: &Arc<Self>, runtime: &Handle, change: impl FnOnce(&mut Queue) -> T) -> T {
        let mut queue = lock(&self.0);
        let outcome = change(&mut queue);
        if !queue.calls.is_empty() && !std::mem::replace(&mut queue.has_standby, true) {
            drop(queue);
            let starter = Arc::clone(self);
            runtime.spawn(async move { starter.begin_calls(&Handle::current()) });
        }
        outcome
    }

    fn begin_calls(self: &Arc<Self>, runtime: &Handle) {
        for count in 0..CALLS_PER_TASK {
            let next = self.change(runtime, |queue| {
                queue.has_standby &= count > 0;
                queue.calls.pop_front()
            });
            let Some(mut call) = next else { return };
            let is_quick = call.is_quick.load(Ordering::Relaxed);
            match is_quick.then(|| call.poll(&mut Context::from_waker(Waker::noop()))) {
                Some(Poll::Ready(answer)) => call.finish(answer),
                _ => call.spawn(runtime),
            }
        }
    }
}
