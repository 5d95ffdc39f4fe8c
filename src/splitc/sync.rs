//! Waiting for accesses, this rank's and others'.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::Memory;
use super::error::{Error, Result};
use super::pointer::GlobalPtr;
use super::shared::PLAIN;
use crate::{Context, Endpoint};

/// Completion and ordering. Waits fail with [`Error::Job`] if a rank that they depend on has gone.
impl Memory {
    /// A handle to the same memory with a counter of its own: its [`sync`](Self::sync) waits only
    /// for the accesses made through it. There is nothing to free.
    pub fn with_counter(self, context: &mut Context) -> Result<Self> {
        let shared = context.state_mut(self.key)?;
        shared.last_counter += 1;
        Ok(Self { counter: shared.last_counter, ..self })
    }

    /// Polls until the split-phase accesses made through this handle are done. On the handle from
    /// [`install`](Self::install), it is [`quiet`](Self::quiet).
    #[track_caller]
    pub fn sync(self, endpoint: &mut Endpoint) -> Result<()> {
        if self.counter == PLAIN {
            return self.quiet(endpoint);
        }
        self.await_until(endpoint, "sync", None, |shared, _| {
            Ok(!shared.counters.contains_key(&self.counter))
        })?;
        endpoint[self.key].report(self.counter)
    }

    /// Polls until every access that this rank has started is done, stores included. The errors
    /// of a handle with its own counter are left for its `sync`, or for a barrier.
    #[track_caller]
    pub fn quiet(self, endpoint: &mut Endpoint) -> Result<()> {
        let mut pinged = Ok(());
        for place in 0..endpoint.state(self.key)?.targets.ranks.len() {
            let rank = endpoint[self.key].targets.ranks[place];
            pinged = pinged.and(self.ping(endpoint, rank));
        }
        self.await_until(endpoint, "sync", None, |shared, _| Ok(shared.awaited == 0))?;
        endpoint[self.key].report(PLAIN).and(pinged)
    }

    /// Orders earlier accesses to each rank before later ones to the same rank. They always are
    /// in that order, so all this does is send what is batched.
    pub fn fence(self, endpoint: &mut Endpoint) {
        endpoint.flush();
    }

    /// The job's [`barrier`](crate::job::Team::barrier), with this module's error. After it, every rank
    /// sees what any rank did before it. One rank may call this where another calls the job's.
    #[track_caller]
    pub fn barrier(self, endpoint: &mut Endpoint) -> Result<()> {
        Ok(self.job(endpoint)?.barrier(endpoint)?)
    }

    /// Polls until `bytes` more bytes have been [stored](Self::store) into this rank.
    #[track_caller]
    pub fn store_sync(self, endpoint: &mut Endpoint, bytes: usize) -> Result<()> {
        let job = self.job(endpoint)?;
        self.await_until(endpoint, "store_sync", None, |shared, context| {
            Ok(shared.heap.stored_bytes >= bytes || job.check_ranks(context).map(|()| false)?)
        })?;
        endpoint[self.key].heap.stored_bytes -= bytes;
        Ok(())
    }

    /// A collective that polls until all ranks' stores are done, and resets their counts.
    #[track_caller]
    pub fn all_store_sync(self, endpoint: &mut Endpoint) -> Result<()> {
        /// Its type tells this collective from any other.
        #[derive(Clone, Copy, Pod, Zeroable)]
        #[repr(C)]
        struct AllStoreSync(u8);

        let quiet = self.quiet(endpoint);
        let job = self.job(endpoint)?;
        let met = job.all_reduce(endpoint, &mut [AllStoreSync(0)], |first, _| first);
        let done = quiet.and(met.map_err(Error::from));
        endpoint.state_mut(self.key)?.heap.stored_bytes = 0;
        // No rank may store again before all have reset.
        done.and(self.barrier(endpoint))
    }

    /// Polls until the element at `at`, which must be this rank's, meets `condition`. Returns it.
    #[track_caller]
    pub fn wait_until<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        at: GlobalPtr<T>,
        mut condition: impl FnMut(T) -> bool,
    ) -> Result<T> {
        let job = self.job(endpoint)?;
        let mut value = T::zeroed();
        job.wait_until(endpoint, "wait_until", None, |context| {
            let part = context[self.key].check_local(at, 1)?;
            part.read(at.index(), bytemuck::bytes_of_mut(&mut value));
            // A neighbour's write to a mapped part wakes nobody.
            if !part.neighbours.is_empty() {
                context.wake_at(context.now() + Duration::from_millis(1));
            }
            Ok::<_, Error>(condition(value) || job.check_ranks(context).map(|()| false)?)
        })?;
        Ok(value)
    }

    /// Runs `work` while a second thread polls the endpoint, so that other ranks are served during
    /// a long computation. `work` cannot reach the endpoint or global memory, so nothing can race.
    ///
    /// # Panics
    /// If the system cannot start a thread.
    pub fn serve_during<R>(self, endpoint: &mut Endpoint, work: impl FnOnce() -> R) -> R {
        /// Stops the second thread even if `work` panics.
        struct Stop<'a>(&'a AtomicBool, std::task::Waker);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.store(true, Ordering::SeqCst);
                self.1.wake_by_ref();
            }
        }
        let is_done = &AtomicBool::new(false);
        std::thread::scope(|scope| {
            let _stop = Stop(is_done, endpoint.waker());
            // A broken socket fails the program's next call too.
            scope.spawn(move || {
                // With a timeout, it is no wait to a hang report.
                let wait =
                    endpoint.wait().keep_returned().timeout(Duration::from_secs(u32::MAX.into()));
                wait.until(|_| is_done.load(Ordering::SeqCst)).is_ok()
            });
            work()
        })
    }
}
