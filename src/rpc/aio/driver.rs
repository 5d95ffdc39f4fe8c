//! An endpoint as a task.

use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::{Instant, Sleep};

use super::spinner::Spinner;
use crate::logging::log_now;
use crate::rpc::client::{Note, update};
use crate::rpc::intercept::Interceptors;
use crate::rpc::mailbox::Mailbox;
use crate::rpc::server::Pending;
use crate::rpc::{Result, Rpc};
use crate::unwind::lock;
use crate::{Endpoint, Error};

/// Calls are sent on after this many, so that the server starts on them while the rest are prepared.
const CALLS_PER_BATCH: usize = 256;
/// A list of notes keeps its memory if it has room for no more than this.
const KEPT_NOTES: usize = 1024;

pub(super) struct Driver {
    /// Declared first, so that it leaves the runtime before the endpoint closes its sockets. A simulated
    /// endpoint has none, and is polled at every tick of the timer.
    descriptor: Option<AsyncFd<OwnedFd>>,
    pub endpoint: Endpoint,
    pub rpc: Rpc,
    bell: Arc<Bell>,
    pub errands: Errands,
    /// It is empty between polls, and changes places with the mailbox's list.
    notes: Vec<Note>,
    timer: Pin<Box<Sleep>>,
    spinner: Spinner,
}

type Errand = Box<dyn FnOnce(&mut Endpoint, Rpc) + Send>;

/// The way for other tasks to look at the endpoint, or change it.
#[derive(Clone, Default)]
pub(super) struct Errands(Arc<Mailbox<Errand>>);

impl Errands {
    /// Runs `errand` between two polls. The result is `None` if the endpoint has stopped.
    pub async fn run<T: Send + 'static>(
        &self,
        errand: impl FnOnce(&mut Endpoint, Rpc) -> T + Send + 'static,
    ) -> Option<T> {
        let (sender, result) = tokio::sync::oneshot::channel();
        self.0.put(Box::new(move |endpoint, rpc| _ = sender.send(errand(endpoint, rpc))));
        result.await.ok()
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.errands.0.close();
    }
}

/// Wakes the task. The endpoint's own waker would do that too, but by way of the kernel.
#[derive(Default)]
struct Bell {
    is_rung: AtomicBool,
    task: Mutex<Option<Waker>>,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_rung.store(true, Ordering::SeqCst);
        let task = lock(&self.task).take();
        task.into_iter().for_each(Waker::wake);
    }
}

impl Bell {
    fn is_rung(&self, context: &Context) -> bool {
        lock(&self.task).get_or_insert_with(|| context.waker().clone()).clone_from(context.waker());
        self.is_rung.load(Ordering::SeqCst)
    }
}

impl Driver {
    /// Takes over a new endpoint. It polls for up to `spin` before it sleeps, and gives the calls
    /// that it serves to the `interceptors`.
    pub fn new(
        mut endpoint: Endpoint,
        rpc: Rpc,
        spin: Duration,
        interceptors: Interceptors,
    ) -> Result<Self> {
        let bell = Arc::<Bell>::default();
        endpoint[rpc.calls].attach(Arc::clone(&bell).into());
        endpoint[rpc.pending].attach(Arc::clone(&bell).into(), interceptors);
        let errands = Errands::default();
        errands.0.attach(|| Arc::clone(&bell).into());
        // Tokio objects to owners that can close or swap their descriptor, which this one cannot.
        #[allow(deprecated)]
        let descriptor = match endpoint.descriptor() {
            Err(Error::Io(error)) if error.kind() == std::io::ErrorKind::Unsupported => None,
            descriptor => Some(AsyncFd::with_interest(descriptor?, Interest::READABLE)?),
        };
        let timer = Box::pin(tokio::time::sleep(Duration::ZERO));
        Ok(Self {
            descriptor,
            endpoint,
            rpc,
            bell,
            errands,
            notes: Vec::new(),
            timer,
            spinner: Spinner::new(spin),
        })
    }

    /// Runs the endpoint until `done` says so. It can be dropped at any point, and called again.
    pub async fn run_until(&mut self, mut done: impl FnMut(&mut Endpoint) -> bool) -> Result<()> {
        loop {
            let (was_rung, handled) = self.poll()?;
            if done(&mut self.endpoint) {
                return Ok(());
            } else if was_rung || handled > 0 {
                self.spinner.on_work();
            }
            // The tasks that have been woken go first, so that their next calls can carry the
            // acknowledgements which a sleep would send alone.
            let goes_on = handled > 0 || self.spinner.spins(std::time::Instant::now);
            match if goes_on { Some(Duration::ZERO) } else { self.endpoint.prepare_to_sleep()? } {
                Some(Duration::ZERO) => self.give_way().await,
                timeout => self.sleep(timeout).await?,
            }
        }
    }

    /// Runs the endpoint while `other` is under way.
    pub async fn run_during<T>(&mut self, other: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            outcome = other => Ok(outcome),
            Err(error) = self.run_until(|_| false) => Err(error),
        }
    }

    /// Returns whether the bell had rung, and how many messages were handled.
    fn poll(&mut self) -> Result<(bool, usize)> {
        let endpoint = &mut self.endpoint;
        let rpc = self.rpc;
        let was_rung = self.bell.is_rung.swap(false, Ordering::SeqCst);
        if was_rung {
            // A poll would do this too, but only after a read.
            endpoint[rpc.calls].take_notes(&mut self.notes);
            let mut notes = self.notes.drain(..);
            while notes.len() > 0 {
                let batch = notes.by_ref().take(CALLS_PER_BATCH);
                update(rpc.calls, endpoint, |calls, context| calls.act_on(context, batch))?;
                endpoint.flush();
            }
            drop(notes);
            self.notes.shrink_to(KEPT_NOTES);
            endpoint.with_state(rpc.pending, Pending::read_mailbox)?;
            if self.errands.0.has_items() {
                self.errands.0.take().into_iter().for_each(|errand| errand(endpoint, rpc));
            }
            let now = endpoint.now();
            endpoint.wake_at(now);
        }
        match endpoint.poll() {
            Ok(handled) => Ok((was_rung, handled)),
            Err(error @ Error::Io(_)) => Err(error.into()),
            Err(error) => {
                log_now!(Warn, "{error}");
                Ok((was_rung, 1))
            }
        }
    }

    async fn give_way(&mut self) {
        let mut yielding = pin!(tokio::task::yield_now());
        let mut has_yielded = false;
        poll_fn(|context| {
            let is_rung = self.bell.is_rung(context) & std::mem::replace(&mut has_yielded, true);
            if is_rung { Poll::Ready(()) } else { yielding.as_mut().poll(context) }
        })
        .await;
        // A bell that rings at every turn must not keep the runtime from its other work.
        tokio::task::coop::consume_budget().await;
    }

    async fn sleep(&mut self, timeout: Option<Duration>) -> std::io::Result<()> {
        let timeout =
            if self.descriptor.is_some() { timeout } else { Some(Duration::from_nanos(1)) };
        // Resetting the timer costs more than a needless poll, so one that is due earlier stays.
        let until = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        if let Some(until) =
            until.filter(|&at| self.timer.is_elapsed() || at < self.timer.deadline())
        {
            self.timer.as_mut().reset(until);
        }
        poll_fn(|context| {
            if let Some(descriptor) = &self.descriptor
                && let Poll::Ready(ready) = descriptor.poll_read_ready(context)
            {
                return Poll::Ready(ready.map(|mut guard| guard.clear_ready()));
            }
            let is_due = until.is_some() && self.timer.as_mut().poll(context).is_ready();
            if is_due || self.bell.is_rung(context) { Poll::Ready(Ok(())) } else { Poll::Pending }
        })
        .await
    }

    /// Closes the connections that the endpoint has now, and then its port. A peer that has stopped is waited
    /// for only within `grace`, and only if it lacks something.
    pub async fn close(mut self, grace: Duration) -> Result<()> {
        let mut closing = self.endpoint.start_leaving(grace);
        let mut outcome = Ok(true);
        let is_over = |endpoint: &mut Endpoint| {
            outcome = closing.advance(endpoint);
            !matches!(outcome, Ok(false))
        };
        let closed = self.run_until(is_over).await.and(outcome.map(drop).map_err(Into::into));
        if self.descriptor.is_some() && self.endpoint.peers().next().is_some() {
            // Dropping the endpoint blocks until the remaining peers have what was sent to them.
            _ = tokio::task::spawn_blocking(move || drop(self)).await;
        }
        closed
    }
}
