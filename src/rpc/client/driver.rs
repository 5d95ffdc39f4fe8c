//! The thread behind a handle, and its queue of tasks.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::remote::Remote;
use super::timer::Timer;
use crate::Endpoint;
use crate::logging::log_now;
use crate::rpc::mailbox::Mailbox;
use crate::unwind::shielded;

/// How long a stopping thread goes on while calls still wait for room.
const STOP_TIME: Duration = Duration::from_secs(10);

pub(super) type QueuedTask = Box<dyn FnOnce(&mut Endpoint) + Send>;

#[derive(Default)]
pub(super) struct HandleShared {
    pub tasks: Mailbox<QueuedTask>,
    is_stopping: AtomicBool,
}

/// What all clones of a handle, and their promises, share. The thread stops when it is dropped.
pub(super) struct HandleOwner {
    pub shared: Arc<HandleShared>,
    /// It is `None` if the endpoint has no RPC layer.
    pub remote: Option<Arc<Remote>>,
    pub timer: Timer,
    pub forks: u64,
}

impl Drop for HandleOwner {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, Ordering::SeqCst);
        self.shared.tasks.wake();
    }
}

pub(super) struct Driver(pub Arc<HandleShared>);

impl Driver {
    pub fn run(&self, endpoint: &mut Endpoint) {
        let is_stopping = || self.0.is_stopping.load(Ordering::SeqCst);
        while !is_stopping() || self.0.tasks.has_items() {
            // The first poll keeps a steady stream of tasks from starving the endpoint.
            let has_work = |_: &mut _| self.0.tasks.has_items() || is_stopping();
            match endpoint.poll().and_then(|_| endpoint.poll_until(has_work)) {
                Err(error @ crate::Error::Io(_)) => {
                    log_now!(Error, "the endpoint has stopped: {error}");
                    return;
                }
                Err(error) => log_now!(Warn, "{error}"),
                Ok(()) => {}
            }
            for task in self.0.tasks.take() {
                // The task's resolver reports its panic.
                shielded(|| task(endpoint));
            }
        }
        // A dropped endpoint takes no replies, so a peer would not get through more than a window of calls.
        let wait = endpoint.wait().keep_returned().timeout(STOP_TIME);
        if let Err(error) = wait.until(|context| crate::rpc::has_posted_all(context)) {
            log_now!(Warn, "the endpoint stops with calls or answers unsent: {error}");
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.0.tasks.close();
    }
}
