//! The coming result of something that was started through a handle.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{self, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::Instant;

use super::calls::{Calls, update};
use super::driver::HandleOwner;
use super::remote::Reader;
use super::timer::Alarm;
use crate::rpc::error::{Error, Result};
use crate::unwind::lock;

/// The coming result of something started through a [`Handle`](crate::rpc::Handle): `.await` it, or
/// [`wait`](Self::wait). Dropping it does not cancel the work, and loses no item of a stream.
///
/// Any promise can also fail with [`Error::Busy`] if 65,536 tasks are queued for the handle's thread,
/// or with [`Error::Stopped`].
///
/// In a tokio program, prefer the calls of the module `rpc::aio` (feature `tokio`), which are futures
/// themselves.
#[must_use = "a dropped promise's result is thrown away"]
pub struct Promise<T> {
    source: Source<T>,
    deadline: Deadline,
}

pub(super) enum Source<T> {
    /// What a task on the endpoint's thread will give.
    Task(Arc<Mutex<Slot<T>>>),
    /// The result of a call, and the way to read it.
    Call(Reader, Read<T>),
    /// The next item of a stream, and the way to read it.
    Item(Reader, Read<T>),
}

type Read<T> = Box<dyn Fn(&Reader, &Waker) -> Poll<Result<T>> + Send + Sync>;

struct Deadline {
    /// It also keeps the endpoint's thread alive.
    handle: Arc<HandleOwner>,
    time: Option<Instant>,
    alarm: Option<Alarm>,
}

impl Drop for Deadline {
    fn drop(&mut self) {
        self.alarm.inspect(|&alarm| self.handle.timer.clear(alarm));
    }
}

impl<T> Promise<T> {
    pub(super) fn new(handle: &Arc<HandleOwner>, source: Source<T>, time: Option<Instant>) -> Self {
        Self { source, deadline: Deadline { handle: Arc::clone(handle), time, alarm: None } }
    }

    /// Looks for the result, and then checks the deadline. The endpoint checks the deadline too,
    /// but its thread may be busy with something else.
    fn look(&self, waker: &Waker) -> Poll<Result<T>> {
        let is_late =
            || self.deadline.time.is_some_and(|at| at <= self.deadline.handle.timer.now());
        match &self.source {
            Source::Task(slot) => {
                let mut slot = lock(slot);
                slot.waker = Some(waker.clone());
                let result =
                    slot.result.take().or_else(|| is_late().then_some(Err(Error::TimedOut)));
                result.map_or(Poll::Pending, Poll::Ready)
            }
            Source::Call(reader, read) | Source::Item(reader, read) => match read(reader, waker) {
                Poll::Pending if is_late() => {
                    reader.inbox.end(Err(Error::TimedOut));
                    read(reader, waker)
                }
                outcome => outcome,
            },
        }
    }
}

impl<T: Send + 'static> Promise<T> {
    /// Blocks this thread until there is a result. On the endpoint's own thread, that would be
    /// for ever.
    ///
    /// # Errors
    /// Any way that a call can [fail](Error).
    pub fn wait(self) -> Result<T> {
        struct Unpark(Thread);
        impl Wake for Unpark {
            fn wake(self: Arc<Self>) {
                self.0.unpark();
            }
        }
        let waker = Arc::new(Unpark(std::thread::current())).into();
        loop {
            match (self.look(&waker), self.deadline.time) {
                (Poll::Ready(result), _) => return result,
                (Poll::Pending, None) => std::thread::park(),
                (Poll::Pending, Some(time)) => {
                    let now = self.deadline.handle.timer.now();
                    std::thread::park_timeout(time.saturating_duration_since(now));
                }
            }
        }
    }

    /// Gives the call up, and tells the server.
    pub fn cancel(self) {
        if let Source::Call(reader, _) = self.source {
            // As a task, it keeps its place among the calls that were made before and after.
            let cancel = move |endpoint: &mut crate::Endpoint| {
                reader.cancel();
                _ = update(reader.remote.key(), endpoint, Calls::read_notes);
            };
            self.deadline.handle.shared.tasks.put(Box::new(cancel));
        }
    }
}

impl<T> Future for Promise<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<T>> {
        let outcome = self.look(context.waker());
        if let (Poll::Pending, Deadline { handle, time: Some(time), alarm }) =
            (&outcome, &mut self.deadline)
        {
            handle.timer.set(alarm, *time, context.waker());
        }
        outcome
    }
}

// All that it shares is behind locks.
impl<T> UnwindSafe for Promise<T> {}
impl<T> RefUnwindSafe for Promise<T> {}

impl<T> fmt::Debug for Promise<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Promise").finish_non_exhaustive()
    }
}

pub(super) struct Slot<T> {
    result: Option<Result<T>>,
    waker: Option<Waker>,
}

/// Fills a slot exactly once, if only by being dropped.
pub(super) struct Resolver<T>(Option<Arc<Mutex<Slot<T>>>>);

impl<T> Resolver<T> {
    pub fn new() -> (Self, Source<T>) {
        let slot = Arc::new(Mutex::new(Slot { result: None, waker: None }));
        (Self(Some(Arc::clone(&slot))), Source::Task(slot))
    }

    pub fn resolve(&mut self, result: Result<T>) {
        let Some(slot) = self.0.take() else { return };
        let mut slot = lock(&slot);
        slot.result = Some(result);
        let waker = slot.waker.take();
        drop(slot);
        waker.into_iter().for_each(Waker::wake);
    }
}

impl<T> Drop for Resolver<T> {
    fn drop(&mut self) {
        self.resolve(Err(if std::thread::panicking() { Error::Panicked } else { Error::Stopped }));
    }
}
