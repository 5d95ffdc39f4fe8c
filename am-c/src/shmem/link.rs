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
        self.job.start_waiting(endpoint, call.name());
        check(call, endpoint.wait_until(None, is_done));
        self.job.stop_waiting(endpoint, call.name());
    }

    /// Waits for a change in memory, which another thread or a neighbour can make with no message.
    /// `is_done` must not use the endpoint.
    pub fn wait_for_memory(&self, call: Call, mut is_done: impl FnMut() -> bool) {
        if is_done() {
            return;
        }
        let since = Instant::now();
        while since.elapsed() < YIELD_TIME {
            // Whoever holds this PE up may be waiting for it.
            self.poll(call);
            if (0..LOOKS_PER_POLL).any(|_| is_done()) {
                return;
            }
            leave_if_exiting();
            amcell::give_way(since);
        }
        self.job.start_waiting(&mut self.lock(call), call.name());
        loop {
            match self.lock(call).wait_until(Some(SLEEP_STEP), |_| is_done()) {
                Err(Error::TimedOut) => {}
                outcome => break check(call, outcome),
            }
        }
        self.job.stop_waiting(&mut self.lock(call), call.name());
    }
}
