//! An endpoint that threads share.
//!
//! One of the threads that wait is the *leader*, and polls for all. The others follow: they sleep until
//! handlers have run. The leader steps aside whenever another thread wants the endpoint.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::Duration;
use std::{fmt, io};

use super::progress::Bell;
use super::{Context, Endpoint, Error, Result};
use crate::time::{MILLISECOND, NEVER, Nanos, nanos};
use crate::unwind::{lock, try_lock};

/// A follower looks at its condition this often, as timers and lost peers can change that too.
const FOLLOWER_SLEEP: Nanos = 10 * MILLISECOND;

/// An endpoint that any thread can use, and that makes progress while none does.
///
/// A thread [locks](Self::lock) it to send or to reach its state, and waits with
/// [`EndpointGuard::wait_until`], which lets other threads in. About 0.2 ms after the last use, or up
/// to 3 ms after a long run of uses, a thread of its own takes over and runs the handlers. So peers are served while the program computes.
///
/// ```
/// # use amcell::{Endpoint, RequestId, SharedEndpoint};
/// const COUNT: RequestId<()> = RequestId::named("count");
/// let mut builder = Endpoint::builder();
/// let count = builder.state(0);
/// builder.on_request_with(COUNT, count, |count, _, ()| *count += 1);
/// let mut endpoint = builder.bind("127.0.0.1:0")?;
/// let peer = endpoint.connect(endpoint.local_addr())?;
///
/// let shared = SharedEndpoint::new(endpoint)?;
/// std::thread::scope(|scope| {
///     scope.spawn(|| shared.lock()?.request(peer, COUNT, ()));
///     shared.lock()?.wait_until(None, |context| context[count] == 1)
/// })?;
/// # Ok::<(), amcell::Error>(())
/// ```
pub struct SharedEndpoint(Arc<Inner>);

struct Inner {
    /// It is `None` once it has been taken out.
    endpoint: Mutex<Option<Endpoint>>,
    /// How many threads are blocked on that lock, and how many have had it after being blocked.
    blocked: AtomicUsize,
    handovers: AtomicUsize,
    /// How many threads have given the endpoint up in the middle of a wait.
    aside: AtomicUsize,
    is_taken: AtomicBool,
    waker: Waker,
    has_leader: AtomicBool,
    followers: AtomicUsize,
    /// Counts the times that the followers have had a reason to look again.
    news: Mutex<u64>,
    on_news: Condvar,
    bell: Bell,
    process: u32,
}

/// One thread's sole use of a [`SharedEndpoint`]. It dereferences to the [`Endpoint`], whose own waits
/// keep other threads out for as long as they last.
pub struct EndpointGuard<'a> {
    inner: &'a Inner,
    /// It is `None` only while the thread stands aside.
    slot: Option<MutexGuard<'a, Option<Endpoint>>>,
    /// Whether something may have changed that a follower waits for.
    has_news: bool,
}

impl SharedEndpoint {
    /// Shares `endpoint`, and starts its thread, which [takes no signals](crate::spawn_thread).
    ///
    /// # Errors
    /// [`Error::Io`] if the system has no thread or descriptor to spare, or the endpoint is simulated.
    pub fn new(endpoint: Endpoint) -> Result<Self> {
        let descriptor = endpoint.descriptor()?;
        let inner = Arc::new(Inner {
            waker: endpoint.waker(),
            endpoint: Mutex::new(Some(endpoint)),
            blocked: 0.into(),
            handovers: 0.into(),
            aside: 0.into(),
            is_taken: false.into(),
            has_leader: false.into(),
            followers: 0.into(),
            news: Mutex::new(0),
            on_news: Condvar::new(),
            bell: Bell::new()?,
            process: std::process::id(),
        });
        let own = Arc::clone(&inner);
        crate::spawn_thread("amcell-progress", move || own.bell.serve(&own.endpoint, &descriptor))?;
        Ok(Self(inner))
    }

    /// Gives this thread the endpoint. One that only waits gives it up at once.
    ///
    /// # Errors
    /// [`Error::Taken`], and [`Error::Io`] in a child of `fork` if another thread had it at the fork.
    #[inline]
    pub fn lock(&self) -> Result<EndpointGuard<'_>> {
        self.0.lock()
    }

    /// As [`lock`](Self::lock), if no other thread has the endpoint or wants it.
    #[inline]
    pub fn try_lock(&self) -> Option<EndpointGuard<'_>> {
        if self.0.blocked.load(Relaxed) > 0 {
            return None;
        }
        self.0.guard(try_lock(&self.0.endpoint)?).ok()
    }

    /// Takes the endpoint out, as to finish a job. Its thread ends, and waits and later calls fail.
    ///
    /// # Errors
    /// As for [`lock`](Self::lock).
    pub fn take(&self) -> Result<Endpoint> {
        let mut guard = self.lock()?;
        self.0.is_taken.store(true, Relaxed);
        // Each wait ends with the endpoint in hand, so that its caller can take back what it has lent.
        while self.0.aside.load(Relaxed) > 0 && std::process::id() == self.0.process {
            guard.has_news = true;
            _ = guard.stand_aside(|| std::thread::sleep(Duration::from_micros(100)));
        }
        guard.slot.as_mut().and_then(|slot| slot.take()).ok_or(Error::Taken)
    }
}

impl Drop for SharedEndpoint {
    fn drop(&mut self) {
        drop(self.take());
    }
}

impl Inner {
    #[inline]
    fn guard<'a>(&'a self, slot: MutexGuard<'a, Option<Endpoint>>) -> Result<EndpointGuard<'a>> {
        if self.is_taken.load(Relaxed) {
            return Err(Error::Taken);
        }
        Ok(EndpointGuard { inner: self, slot: Some(slot), has_news: true })
    }

    #[inline]
    fn lock(&self) -> Result<EndpointGuard<'_>> {
        match try_lock(&self.endpoint) {
            Some(slot) => self.guard(slot),
            None if std::process::id() == self.process => self.guard(self.lock_when_free()),
            None => Err(io::Error::other("another thread had the endpoint at the fork").into()),
        }
    }

    #[cold]
    fn lock_when_free(&self) -> MutexGuard<'_, Option<Endpoint>> {
        self.blocked.fetch_add(1, SeqCst);
        self.waker.wake_by_ref();
        let slot = lock(&self.endpoint);
        self.blocked.fetch_sub(1, SeqCst);
        self.handovers.fetch_add(1, SeqCst);
        slot
    }

    #[inline]
    fn tell_followers(&self) {
        if self.followers.load(SeqCst) > 0 {
            *lock(&self.news) += 1;
            self.on_news.notify_all();
        }
    }
}

/// A count that goes up whenever handlers run, and with each request that is confirmed.
#[inline]
fn arrivals(endpoint: &Endpoint) -> u64 {
    endpoint.dispatcher.handlers_run + endpoint.peers.requests_settled
}

impl EndpointGuard<'_> {
    /// Waits until `done` says so, and lets other threads use the endpoint meanwhile. `done` is asked
    /// first, and then after handlers have run. Returned requests are left for a later poll.
    ///
    /// # Errors
    /// [`Error::TimedOut`], [`Error::Taken`], and [`Error::Io`] if the socket is broken.
    #[inline]
    pub fn wait_until(
        &mut self,
        timeout: Option<Duration>,
        mut done: impl FnMut(&mut Context) -> bool,
    ) -> Result<()> {
        let mut deadline = None;
        while !done(self) {
            self.flush();
            let after = |timeout| self.clock.now().saturating_add(nanos(timeout));
            let deadline = *deadline.get_or_insert_with(|| timeout.map_or(NEVER, after));
            // The lock orders the changes of the flag.
            if !self.inner.has_leader.load(Relaxed) {
                return self.lead(deadline, done);
            }
            self.follow(deadline)?;
        }
        self.flush();
        self.has_news = true;
        Ok(())
    }

    #[inline]
    fn lead(&mut self, deadline: Nanos, mut done: impl FnMut(&mut Context) -> bool) -> Result<()> {
        /// Gives the lead up even if `done` panics. That is before the endpoint is unlocked.
        struct Lead<'a>(&'a AtomicBool);
        impl Drop for Lead<'_> {
            fn drop(&mut self) {
                self.0.store(false, Relaxed);
            }
        }
        let inner = self.inner;
        inner.has_leader.store(true, Relaxed);
        let _lead = Lead(&inner.has_leader);
        loop {
            let handled = arrivals(self);
            let mut is_done = false;
            let mut has_polled = false;
            self.has_news = true;
            self.drive(deadline, |endpoint, _| {
                // With no poll between them, a stream of senders would keep all answers out.
                if !std::mem::replace(&mut has_polled, true) {
                    return Ok(false);
                }
                is_done = done(endpoint);
                let has_news = arrivals(endpoint) != handled;
                Ok(is_done
                    || inner.blocked.load(Relaxed) > 0
                    || has_news && inner.followers.load(Relaxed) > 0)
            })?;
            if is_done {
                return Ok(());
            }
            self.flush();
            if self.clock.now() >= deadline {
                return Err(Error::TimedOut);
            }
            self.has_news = arrivals(self) != handled;
            let handovers = inner.handovers.load(SeqCst);
            self.stand_aside(|| {
                // The lock is not fair, so this thread could otherwise take it straight back.
                while inner.blocked.load(SeqCst) > 0 && inner.handovers.load(SeqCst) == handovers {
                    std::thread::yield_now();
                }
            })?;
        }
    }

    /// Sleeps until there is news.
    #[cold]
    fn follow(&mut self, deadline: Nanos) -> Result<()> {
        let left = deadline.checked_sub(self.clock.now()).filter(|&left| left > 0);
        let sleep = Duration::from_nanos(left.ok_or(Error::TimedOut)?.min(FOLLOWER_SLEEP));
        let inner = self.inner;
        // Whatever this thread has changed before its wait is news for the others.
        if std::mem::take(&mut self.has_news) {
            inner.tell_followers();
        }
        inner.followers.fetch_add(1, SeqCst);
        let seen = *lock(&inner.news);
        self.stand_aside(|| {
            let woken =
                inner.on_news.wait_timeout_while(lock(&inner.news), sleep, |news| *news == seen);
            drop(woken.unwrap_or_else(PoisonError::into_inner));
            inner.followers.fetch_sub(1, SeqCst);
        })
    }

    /// Lets other threads have the endpoint during `pause`. Fails if one of them wants to take it out.
    #[cold]
    fn stand_aside(&mut self, pause: impl FnOnce()) -> Result<()> {
        let inner = self.inner;
        inner.aside.fetch_add(1, Relaxed);
        self.unlock();
        pause();
        self.slot = Some(try_lock(&inner.endpoint).unwrap_or_else(|| inner.lock_when_free()));
        inner.aside.fetch_sub(1, Relaxed);
        if inner.is_taken.load(Relaxed) { Err(Error::Taken) } else { Ok(()) }
    }

    #[inline]
    fn unlock(&mut self) {
        self.slot = None;
        self.inner.bell.on_unlocked();
        if self.has_news {
            self.inner.tell_followers();
        }
    }
}

impl Deref for EndpointGuard<'_> {
    type Target = Endpoint;

    #[inline]
    fn deref(&self) -> &Endpoint {
        self.slot.as_ref().and_then(|slot| slot.as_ref()).expect("a guard has an endpoint")
    }
}

impl DerefMut for EndpointGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Endpoint {
        self.slot.as_mut().and_then(|slot| slot.as_mut()).expect("a guard has an endpoint")
    }
}

impl Drop for EndpointGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.unlock();
    }
}

impl fmt::Debug for SharedEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedEndpoint").finish_non_exhaustive()
    }
}

impl fmt::Debug for EndpointGuard<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Endpoint::fmt(self, f)
    }
}
