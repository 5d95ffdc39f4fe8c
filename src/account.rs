//! Counting the bytes that are held for each connection, and for all of an endpoint's.
//!
//! The keeper can be the one that frees them, so the counts are atomic, and each amount is a
//! [`Charge`] that takes itself off when it is dropped.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::task::Waker;

/// The sum of an endpoint's accounts.
pub(crate) struct Total {
    bytes: AtomicUsize,
    /// A watched account has shrunk.
    has_news: AtomicBool,
    waker: Waker,
}

impl Total {
    /// `waker` is woken when a watched account shrinks.
    pub fn new(waker: Waker) -> Arc<Self> {
        Arc::new(Self { bytes: 0.into(), has_news: false.into(), waker })
    }

    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.bytes.load(SeqCst)
    }

    /// Whether a watched account has shrunk since this was last asked.
    pub fn take_news(&self) -> bool {
        self.has_news.swap(false, SeqCst)
    }
}

/// What is held for one connection. Clones share it.
#[derive(Clone)]
pub(crate) struct Account(Arc<Balance>);

struct Balance {
    bytes: AtomicUsize,
    is_watched: AtomicBool,
    total: Arc<Total>,
}

impl Account {
    pub fn new(total: &Arc<Total>) -> Self {
        let total = Arc::clone(total);
        Self(Arc::new(Balance { bytes: 0.into(), is_watched: false.into(), total }))
    }

    pub fn bytes(&self) -> usize {
        self.0.bytes.load(SeqCst)
    }

    /// Has its next shrinking be [news](Total::take_news).
    pub fn watch(&self) {
        self.0.is_watched.store(true, SeqCst);
    }

    pub fn charge(&self, bytes: usize) -> Charge {
        self.0.bytes.fetch_add(bytes, SeqCst);
        self.0.total.bytes.fetch_add(bytes, SeqCst);
        Charge { account: self.clone(), bytes }
    }
}

/// Counts against an account until it is dropped.
pub(crate) struct Charge {
    account: Account,
    bytes: usize,
}

impl Drop for Charge {
    fn drop(&mut self) {
        let Balance { bytes, is_watched, total } = &*self.account.0;
        total.bytes.fetch_sub(self.bytes, SeqCst);
        let before = bytes.fetch_sub(self.bytes, SeqCst);
        debug_assert!(before >= self.bytes);
        if is_watched.swap(false, SeqCst) {
            total.has_news.store(true, SeqCst);
            total.waker.wake_by_ref();
        }
    }
}
