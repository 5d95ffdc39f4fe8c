//! Waking an endpoint from another thread.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};

/// A flag that any thread can raise. That costs a system call only if the endpoint is asleep.
pub(super) struct WakeFlag {
    is_raised: AtomicBool,
    is_asleep: AtomicBool,
    /// Ends the transport's wait.
    interrupt: Interrupt,
}

/// A waker, and the one that has taken its place in a child of `fork`. A lock would not do here, as
/// another thread may hold it at the fork.
struct Interrupt(Waker, OnceLock<Box<Interrupt>>);

impl Interrupt {
    fn latest(&self) -> &Self {
        self.1.get().map_or(self, |next| next.latest())
    }
}

impl WakeFlag {
    pub fn new(interrupt: Waker) -> Self {
        Self {
            is_raised: false.into(),
            is_asleep: false.into(),
            interrupt: Interrupt(interrupt, OnceLock::new()),
        }
    }

    /// Has the flag end the sleeps of another transport.
    pub fn set_interrupt(&self, interrupt: Waker) {
        _ = self.interrupt.latest().1.set(Box::new(Interrupt(interrupt, OnceLock::new())));
    }

    /// Says that a sleep is about to begin, and returns false if it should not.
    pub fn may_sleep(&self) -> bool {
        self.is_asleep.store(true, Ordering::SeqCst);
        !self.is_raised.load(Ordering::SeqCst)
    }

    /// Says that the endpoint is awake, lowers the flag, and returns whether it was raised.
    #[inline]
    pub fn take(&self) -> bool {
        self.is_asleep.store(false, Ordering::Relaxed);
        self.is_raised.load(Ordering::Relaxed) && self.is_raised.swap(false, Ordering::SeqCst)
    }

    /// Ends a sleep without raising the flag, so the endpoint polls and runs no wake handler.
    pub fn interrupt_sleep(&self) {
        if self.is_asleep.load(Ordering::SeqCst) {
            self.interrupt.latest().0.wake_by_ref();
        }
    }
}

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_raised.swap(true, Ordering::SeqCst) {
            self.interrupt_sleep();
        }
    }
}
