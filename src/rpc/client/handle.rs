//! An endpoint on a thread of its own, for other threads and async tasks to call through.

use std::sync::Arc;
use std::time::Instant;
use std::{fmt, io};

use serde::Serialize;

use super::call::{Call, Plan, StreamCall, Terms};
use super::calls::{Calls, update};
use super::driver::{Driver, HandleOwner};
use super::promise::{Promise, Resolver, Source};
use super::remote::Reader;
use super::stream::Stream;
use super::submit::{InboxTaker, Order, Taker};
use super::timer::Timer;
use crate::Endpoint;
use crate::rpc::codec::{Encoded, Message};
use crate::rpc::error::{Error, Result};
use crate::unwind::shielded;

const MAX_QUEUED_TASKS: usize = 1 << 16;

/// A cloneable way to use an endpoint that has its own thread. It needs no async runtime, and
/// works with any.
///
/// A tokio program is better served by the module `rpc::aio` (feature `tokio`), whose clients need no
/// thread of their own and also reconnect.
///
/// When the last clone is dropped, the thread drops the endpoint and ends.
#[derive(Clone)]
pub struct Handle(Arc<HandleOwner>);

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
        let owner = HandleOwner {
            shared: Arc::default(),
            remote: endpoint.find_state().map(|key| Calls::remote(key, &endpoint)),
            timer: Timer::new(endpoint.clock()),
            forks: crate::fork::forks(),
        };
        owner.shared.tasks.attach(|| endpoint.waker());
        let driver = Driver(Arc::clone(&owner.shared));
        (Self(Arc::new(owner)), move || driver.run(&mut endpoint))
    }

    /// Runs `task` on the endpoint's thread, as to connect or to read state. Other tasks wait
    /// while it runs. If it panics, the result is [`Error::Panicked`].
    pub fn run<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Endpoint) -> T + Send + 'static,
    ) -> Promise<T> {
        self.promise(None, move |endpoint| Ok(task(endpoint)))
    }

    fn promise<T: Send + 'static>(
        &self,
        deadline: Option<Instant>,
        task: impl FnOnce(&mut Endpoint) -> Result<T> + Send + 'static,
    ) -> Promise<T> {
        let (mut resolver, source) = Resolver::new();
        match self.check_room() {
            Ok(()) => self.0.shared.tasks.put(Box::new(move |it| resolver.resolve(task(it)))),
            Err(error) => resolver.resolve(Err(error)),
        }
        Promise::new(&self.0, source, deadline)
    }

    fn failed<T>(&self, error: Error) -> Promise<T> {
        let (mut resolver, source) = Resolver::new();
        resolver.resolve(Err(error));
        Promise::new(&self.0, source, None)
    }

    fn check_room(&self) -> Result<()> {
        Error::check_process(self.0.forks)?;
        if self.0.shared.tasks.len() < MAX_QUEUED_TASKS { Ok(()) } else { Err(Error::Busy) }
    }

    /// Encodes a call on the calling thread. Returns the order for the endpoint's thread, the
    /// encoded arguments, and the reader of the outcome.
    fn prepare<A: Serialize>(
        &self,
        plan: Plan<A>,
        is_stream: bool,
    ) -> Result<(Order, Encoded, Reader)> {
        let deadline =
            plan.terms.timeout.and_then(|timeout| self.0.timer.now().checked_add(timeout));
        let remote = self.0.remote.clone().filter(|remote| remote.key() == plan.terms.key);
        let remote = remote.ok_or(crate::Error::StateUnavailable)?;
        let mut message = Message::new();
        shielded(|| plan.encode(0, &mut message)).ok_or(Error::Panicked)??;
        let Terms { peer, procedure, metadata, .. } = plan.terms;
        let reader = Reader { remote, inbox: Arc::default() };
        let taker = Taker::Inbox(InboxTaker::new(&reader.inbox, is_stream));
        Ok((
            Order { peer, procedure, metadata, deadline, taker, may_wait: true },
            message.into_encoded(),
            reader,
        ))
    }
}

impl<A: Serialize + Send + 'static, R: Send + 'static> Call<A, R> {
    /// Makes the call from any thread or task, through the handle of the client's endpoint. While
    /// the peer's window is full, it waits its turn there.
    pub fn via(self, handle: &Handle) -> Promise<R> {
        let Self(plan, decode) = self;
        let (order, message, reader) =
            match handle.check_room().and_then(|()| handle.prepare(plan, false)) {
                Ok(prepared) => prepared,
                Err(error) => return handle.failed(error),
            };
        let key = reader.remote.key();
        let deadline = order.deadline;
        handle.0.shared.tasks.put(Box::new(move |endpoint| {
            _ = update(key, endpoint, |calls, context| {
                calls.submit_to_inbox(context, order, message)
            });
        }));
        let read = Box::new(move |reader: &Reader, waker: &_| reader.poll_result(decode, waker));
        Promise::new(&handle.0, Source::Call(reader, read), deadline)
    }
}

impl<A: Serialize + Send + 'static, T: 'static> StreamCall<A, T> {
    /// Starts the stream from any thread or task. Read it with [`Stream::next_via`].
    pub fn via(self, handle: &Handle) -> Promise<Stream<T>> {
        let Self(plan, decode) = self;
        let (mut order, message, reader) = match handle.prepare(plan, true) {
            Ok(prepared) => prepared,
            Err(error) => return handle.failed(error),
        };
        handle.promise(order.deadline, move |endpoint| {
            if order.deadline.is_some_and(|deadline| deadline <= endpoint.now()) {
                return Err(Error::TimedOut);
            }
            update(reader.remote.key(), endpoint, |calls, context| {
                calls.submit(context, &mut order, message)
            })??;
            Ok(Stream::new(reader, decode, order.deadline))
        })
    }
}

impl<T: Send + 'static> Stream<T> {
    /// As [`next`](Self::next), from any thread or task. The item is taken only when the promise
    /// gives it, so the promise can be dropped, as in a `select!`.
    pub fn next_via(&mut self, handle: &Handle) -> Promise<Option<T>> {
        if !handle.0.remote.as_ref().is_some_and(|it| Arc::ptr_eq(it, &self.reader.remote)) {
            return handle.failed(crate::Error::StateUnavailable.into());
        } else if let Err(error) = Error::check_process(handle.0.forks) {
            return handle.failed(error);
        }
        let decode = self.decode;
        let read =
            Box::new(move |reader: &Reader, waker: &_| reader.poll_next(decode, Some(waker)));
        Promise::new(&handle.0, Source::Item(self.reader.clone(), read), self.deadline)
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").finish_non_exhaustive()
    }
}
