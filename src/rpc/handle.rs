//! An endpoint on a thread of its own, for other threads and async tasks to call through.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{self, Poll, Waker};
use std::{fmt, io};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::call::{Call, StreamCall};
use super::error::{Error, Result};
use super::mailbox::{Mailbox, lock};
use super::ticket::{CallId, Stream};
use crate::Endpoint;

const MAX_QUEUED_TASKS: usize = 1 << 16;

type QueuedTask = Box<dyn FnOnce(&mut Endpoint) + Send>;

#[derive(Default)]
struct HandleShared {
    tasks: Mailbox<QueuedTask>,
    is_stopping: AtomicBool,
}

/// A cloneable way to use an endpoint that has its own thread. It needs no async runtime, and
/// works with any.
///
/// When the last clone is dropped, the thread drops the endpoint and ends.
#[derive(Clone)]
pub struct Handle(Arc<HandleOwner>);

struct HandleOwner(Arc<HandleShared>);

impl Drop for HandleOwner {
    fn drop(&mut self) {
        self.0.is_stopping.store(true, Ordering::SeqCst);
        self.0.tasks.wake();
    }
}

impl Handle {
    /// Moves `endpoint` to a new thread, which polls it and so runs its handlers and services.
    ///
    /// That thread [takes no signals](crate::spawn_thread), and a process that a handler starts
    /// inherits that. Use [`with_driver`](Self::with_driver) for a thread of your own.
    ///
    /// # Errors
    /// If the system cannot start a thread.
    pub fn spawn(endpoint: Endpoint) -> io::Result<Self> {
        let (handle, drive) = Self::with_driver(endpoint);
        crate::spawn_thread("amcell-rpc", drive)?;
        Ok(handle)
    }

    /// As [`spawn`](Self::spawn), leaving the caller to run the returned function on a thread of
    /// its choice, or as a task of a [simulated network](crate::sim::Network::spawn).
    #[must_use = "the handle does nothing unless its driver is run"]
    pub fn with_driver(mut endpoint: Endpoint) -> (Self, impl FnOnce() + Send + 'static) {
        let owner = HandleOwner(Arc::default());
        owner.0.tasks.attach(&endpoint);
        let driver = Driver(Arc::clone(&owner.0));
        (Self(Arc::new(owner)), move || driver.run(&mut endpoint))
    }

    /// Runs `task` on the endpoint's thread, as to connect or to read state. Other tasks wait
    /// while it runs. If it panics, the result is [`Error::Panicked`].
    pub fn run<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Endpoint) -> T + Send + 'static,
    ) -> Promise<T> {
        self.submit(move |endpoint, resolver| resolver.resolve(Ok(task(endpoint))))
    }

    fn submit<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Endpoint, Resolver<T>) + Send + 'static,
    ) -> Promise<T> {
        let slot = Arc::new(Slot {
            state: Mutex::new(SlotState { result: None, waker: None, call: None }),
            filled: Condvar::new(),
        });
        let (resolver, shared) = (Resolver(Some(Arc::clone(&slot))), &self.0.0);
        if shared.tasks.len() >= MAX_QUEUED_TASKS {
            resolver.resolve(Err(Error::Busy));
        } else {
            shared.tasks.put(Box::new(move |endpoint| task(endpoint, resolver)));
        }
        if shared.is_stopping.load(Ordering::SeqCst) {
            drop(shared.tasks.take());
        }
        Promise { slot, handle: self.clone() }
    }
}

struct Driver(Arc<HandleShared>);

impl Driver {
    fn run(&self, endpoint: &mut Endpoint) {
        let is_stopping = || self.0.is_stopping.load(Ordering::SeqCst);
        while !is_stopping() || self.0.tasks.has_items() {
            // The first poll keeps a steady stream of tasks from starving the endpoint.
            let has_work = |_: &mut _| self.0.tasks.has_items() || is_stopping();
            match endpoint.poll().and_then(|_| endpoint.poll_until(has_work)) {
                Err(error @ crate::Error::Io(_)) => {
                    return super::log(
                        log::Level::Error,
                        format_args!("the endpoint has stopped: {error}"),
                    );
                }
                Err(error) => super::log(log::Level::Warn, format_args!("{error}")),
                Ok(()) => {}
            }
            for task in self.0.tasks.take() {
                // The task's resolver reports its panic.
                let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| task(endpoint)));
            }
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.0.is_stopping.store(true, Ordering::SeqCst);
        drop(self.0.tasks.take());
    }
}

struct Slot<T> {
    state: Mutex<SlotState<T>>,
    filled: Condvar,
}

struct SlotState<T> {
    result: Option<Result<T>>,
    waker: Option<Waker>,
    call: Option<CallId>,
}

/// Fills a slot exactly once, if only by being dropped.
struct Resolver<T>(Option<Arc<Slot<T>>>);

impl<T> Resolver<T> {
    fn resolve(mut self, result: Result<T>) {
        self.fill(result);
    }

    fn fill(&mut self, result: Result<T>) {
        let Some(slot) = self.0.take() else { return };
        let mut state = lock(&slot.state);
        // The call's number will be reused, so it must not be cancelled from now on.
        (state.result, state.call) = (Some(result), None);
        let waker = state.waker.take();
        drop(state);
        slot.filled.notify_one();
        waker.into_iter().for_each(Waker::wake);
    }
}

impl<T> Drop for Resolver<T> {
    fn drop(&mut self) {
        self.fill(Err(if std::thread::panicking() { Error::Panicked } else { Error::Stopped }));
    }
}

/// The coming result of something started through a [`Handle`]: `.await` it, or
/// [`wait`](Self::wait). Dropping it does not cancel the work.
///
/// Besides its own errors, any of them can be [`Error::Busy`] if 65,536 tasks are queued, or
/// [`Error::Stopped`].
#[must_use = "a dropped promise's result is thrown away"]
pub struct Promise<T> {
    slot: Arc<Slot<T>>,
    handle: Handle,
}

impl<T: Send + 'static> Promise<T> {
    /// Blocks this thread until there is a result. On the endpoint's own thread, that would be
    /// for ever.
    ///
    /// # Errors
    /// Any way that a call can [fail](Error).
    pub fn wait(self) -> Result<T> {
        let state =
            self.slot.filled.wait_while(lock(&self.slot.state), |state| state.result.is_none());
        state.unwrap_or_else(PoisonError::into_inner).result.take().unwrap_or(Err(Error::Stopped))
    }

    /// Gives the call up, and tells the server.
    pub fn cancel(self) {
        let slot = self.slot;
        drop(self.handle.run(move |endpoint| {
            let call = lock(&slot.state).call;
            call.map(|call| call.cancel(endpoint))
        }));
    }
}

impl<T> Future for Promise<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<T>> {
        let mut state = lock(&self.slot.state);
        state.waker = Some(context.waker().clone());
        state.result.take().map_or(Poll::Pending, Poll::Ready)
    }
}

impl<A: Serialize + Send + 'static, R: DeserializeOwned + Send + 'static> Call<A, R> {
    /// Makes the call from any thread or task, through the handle of the client's endpoint.
    pub fn via(self, handle: &Handle) -> Promise<R> {
        handle.submit(move |endpoint, resolver| match self.post(endpoint) {
            Ok(ticket) => {
                resolver.0.iter().for_each(|slot| lock(&slot.state).call = Some(ticket.hold.id()));
                ticket.then(endpoint, |_, result| resolver.resolve(result));
            }
            Err(error) => resolver.resolve(Err(error)),
        })
    }
}

impl<A: Serialize + Send + 'static, T: DeserializeOwned + 'static> StreamCall<A, T> {
    /// Starts the stream from any thread or task. Read it with [`Stream::next_via`].
    pub fn via(self, handle: &Handle) -> Promise<Stream<T>> {
        handle.submit(move |endpoint, resolver| resolver.resolve(self.post(endpoint)))
    }
}

impl<T: DeserializeOwned + Send + 'static> Stream<T> {
    /// As [`next`](Self::next), from any thread or task. Dropping the promise skips an item.
    pub fn next_via(&mut self, handle: &Handle) -> Promise<Option<T>> {
        let id = self.hold.id();
        handle.submit(move |endpoint, resolver| {
            id.on_next(endpoint, |_, item| resolver.resolve(item))
        })
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Promise<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Promise").finish_non_exhaustive()
    }
}
