//! A queue to the thread that polls the endpoint, for tickets, responders and tasks on any thread.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};
use std::task::Waker;

use crate::unwind::{lock, shielded};

pub(super) struct Mailbox<T> {
    /// `None` once nobody will read it any more.
    items: Mutex<Option<Vec<T>>>,
    has_items: AtomicBool,
    /// A builder has no waker yet, so this is set when the mailbox is first handed out.
    waker: OnceLock<Waker>,
}

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        Self {
            items: Mutex::new(Some(Vec::new())),
            has_items: false.into(),
            waker: OnceLock::new(),
        }
    }
}

impl<T> Mailbox<T> {
    /// Sets the waker that a new item wakes, unless one is set.
    #[inline]
    pub fn attach(&self, waker: impl FnOnce() -> Waker) {
        self.waker.get_or_init(waker);
    }

    /// Adds an item, or drops it if the mailbox is closed.
    pub fn put(&self, item: T) {
        let mut items = lock(&self.items);
        let Some(list) = &mut *items else { return drop(items) };
        list.push(item);
        // The reader takes all at once, so only the first item needs to wake it.
        let is_first = list.len() == 1;
        self.has_items.store(true, Ordering::Release);
        drop(items);
        if is_first {
            self.wake();
        }
    }

    pub fn wake(&self) {
        if let Some(waker) = self.waker.get() {
            waker.wake_by_ref();
        }
    }

    pub fn len(&self) -> usize {
        lock(&self.items).as_ref().map_or(0, Vec::len)
    }

    #[inline]
    pub fn has_items(&self) -> bool {
        self.has_items.load(Ordering::Acquire)
    }

    pub fn take(&self) -> Vec<T> {
        let mut taken = Vec::new();
        self.swap(&mut taken);
        taken
    }

    /// Takes all items, and keeps the memory of `empty` for the next.
    pub fn swap(&self, empty: &mut Vec<T>) {
        debug_assert!(empty.is_empty());
        let mut items = lock(&self.items);
        self.has_items.store(false, Ordering::Relaxed);
        if let Some(items) = &mut *items {
            std::mem::swap(items, empty);
        }
    }

    /// Drops what it holds, and all that is put later.
    pub fn close(&self) {
        let items = lock(&self.items).take();
        items.into_iter().flatten().for_each(|item| _ = shielded(|| drop(item)));
    }
}
