//! The PE's endpoint, which its threads share, and how they wait.

use std::time::{Duration, Instant};

use amcell::job::Job;
use amcell::{Context, EndpointGuard, Error, SharedEndpoint};

use super::ending::{Call, leave_if_exiting};
use super::fork::refuse_child;

/// A wait that no message need end spins and gives way for the first of these, and then sleeps for the
/// second at a time. Only a wait that outlasts the first is named in hang reports.
const YIELD_TIME: Duration = Duration::from_millis(5);
const SLEEP_STEP: Duration = Duration::from_millis(1);
/// A poll can take a system call, and costs about as much as this many looks at a variable.
const LOOKS_PER_POLL: usize = 128;

pub struct Link {
    pub endpoint: SharedEndpoint,
    pub job: Job,
}

#[inline]
fn check<T>(call: Call, outcome: amcell::Result<T>) -> T {
    if let Err(Error::Taken) = outcome {
        call.fail("shmem_finalize has been called");
    }
    call.check(outcome)
}

impl Link {
    #[inline]
    pub fn lock(&self, call: Call) -> EndpointGuard<'_> {
        refuse_child(call);
        self.endpoint.try_lock().unwrap_or_else(|| {
            leave_if_exiting();
            check(call, self.endpoint.lock())
        })
    }

    /// Polls once, unless another thread is at it.
    pub fn poll(&self, call: Call) {
        refuse_child(call);
        if let Some(mut endpoint) = self.endpoint.try_lock() {
            call.check(endpoint.poll());
        }
    }

    /// Waits for something that a handler does.
    #[inline]
    pub fn wait(
        &self,
        call: Call,
        endpoint: &mut EndpointGuard<'_>,
        mut is_done: impl FnMut(&mut Context) -> bool,
    ) {
        match endpoint.wait_until(Some(YIELD_TIME), &mut is_done) {
            Err(Error::TimedOut) => {}
            outcome => return check(call, outcome),
        }
        self.job.set_waiting(endpoint, Some(call.name()));
        check(call, endpoint.wait_until(None, is_done));
        self.job.set_waiting(endpoint, None);
    }

    /// Waits for a change in memory, which another thread or a neighbour can make with no message.
    /// `is_done` must not use the endpoint.
    pub fn wait_for_memory(&self, call: Call, mut is_done: impl FnMut() -> bool) {
        if is_done() || self.spin(call, || (0..LOOKS_PER_POLL).any(|_| is_done())) {
            return;
        }
        self.wait_named(call, || {
            match self.lock(call).wait_until(Some(SLEEP_STEP), |_| is_done()) {
                Err(Error::TimedOut) => false,
                outcome => check(call, outcome.map(|()| true)),
            }
        });
    }

    /// Waits until `is_done`, which can use the endpoint, and lets other threads run meanwhile.
    pub fn wait_by_asking(&self, call: Call, mut is_done: impl FnMut() -> bool) {
        if is_done() || self.spin(call, &mut is_done) {
            return;
        }
        self.wait_named(call, || {
            leave_if_exiting();
            std::thread::sleep(SLEEP_STEP / 5);
            self.poll(call);
            is_done()
        });
    }

    /// Returns whether `is_done` has said so in time. It polls, as whoever holds this PE up may wait for it.
    fn spin(&self, call: Call, mut is_done: impl FnMut() -> bool) -> bool {
        let since = Instant::now();
        while since.elapsed() < YIELD_TIME {
            self.poll(call);
            if is_done() {
                return true;
            }
            leave_if_exiting();
            amcell::give_way(since);
        }
        false
    }

    fn wait_named(&self, call: Call, mut is_done: impl FnMut() -> bool) {
        self.job.set_waiting(&mut self.lock(call), Some(call.name()));
        while !is_done() {}
        self.job.set_waiting(&mut self.lock(call), None);
    }
}
