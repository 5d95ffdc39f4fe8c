//! How things that hold no endpoint, on any thread, leave word for the dispatcher.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Waker;

pub(super) struct Mailbox<T> {
    items: Mutex<Vec<T>>,
    has_items: AtomicBool,
    /// A builder has no waker yet, so this is set when the mailbox is first handed out.
    waker: OnceLock<Waker>,
}

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        Self { items: Mutex::default(), has_items: false.into(), waker: OnceLock::new() }
    }
}

impl<T> Mailbox<T> {
    #[inline]
    pub fn attach(&self, context: &crate::Context) {
        self.waker.get_or_init(|| context.waker());
    }

    pub fn put(&self, item: T) {
        lock(&self.items).push(item);
        self.has_items.store(true, Ordering::SeqCst);
        self.wake();
    }

    pub fn wake(&self) {
        if let Some(waker) = self.waker.get() {
            waker.wake_by_ref();
        }
    }

    pub fn len(&self) -> usize {
        lock(&self.items).len()
    }

    #[inline]
    pub fn has_items(&self) -> bool {
        self.has_items.load(Ordering::SeqCst)
    }

    pub fn take(&self) -> Vec<T> {
        self.has_items.store(false, Ordering::SeqCst);
        std::mem::take(&mut lock(&self.items))
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
