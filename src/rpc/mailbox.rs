//! How things that hold no endpoint, on any thread, leave word for the dispatcher.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Waker;

pub(super) struct Mailbox<T> {
    letters: Mutex<Vec<T>>,
    has_letters: AtomicBool,
    /// A builder has no waker yet, so this is set when the mailbox is first handed out.
    waker: OnceLock<Waker>,
}

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        Self { letters: Mutex::default(), has_letters: false.into(), waker: OnceLock::new() }
    }
}

impl<T> Mailbox<T> {
    #[inline]
    pub fn attach(&self, context: &crate::Context) {
        self.waker.get_or_init(|| context.waker());
    }

    pub fn put(&self, letter: T) {
        lock(&self.letters).push(letter);
        self.has_letters.store(true, Ordering::SeqCst);
        self.wake();
    }

    pub fn wake(&self) {
        if let Some(waker) = self.waker.get() {
            waker.wake_by_ref();
        }
    }

    pub fn len(&self) -> usize {
        lock(&self.letters).len()
    }

    #[inline]
    pub fn has_letters(&self) -> bool {
        self.has_letters.load(Ordering::SeqCst)
    }

    pub fn take(&self) -> Vec<T> {
        self.has_letters.store(false, Ordering::SeqCst);
        std::mem::take(&mut lock(&self.letters))
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
