//! Sharing an async server's running procedures fairly among its connections.
//!
//! Connections take turns for a free place, however many calls each has waiting. Some places are kept
//! back, and each connection can have one of those. So a client whose calls never end shuts nobody out.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// This part of a server's places is kept back.
const RESERVED_PART: usize = 8;

/// The places for a server's running procedures.
pub(super) struct Places {
    common: Arc<Semaphore>,
    reserved: Arc<Semaphore>,
}

/// What one connection needs in order to ask for a place.
pub(super) struct ConnectionTurns {
    /// Is held by the one call that waits for a common place.
    common: Semaphore,
    /// Is held by the one call that has a reserved place, or waits for one.
    reserved: Arc<Semaphore>,
    waiting: AtomicUsize,
}

impl ConnectionTurns {
    /// How many of its calls wait for a place.
    pub fn waiting(&self) -> usize {
        self.waiting.load(Ordering::Relaxed)
    }
}

/// Counts a call as waiting until it is dropped.
struct Waiting<'a>(&'a ConnectionTurns);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Default for ConnectionTurns {
    fn default() -> Self {
        Self { common: Semaphore::new(1), reserved: Arc::new(Semaphore::new(1)), waiting: 0.into() }
    }
}

/// A procedure's right to run, until it is dropped.
pub(super) struct Place {
    _permit: OwnedSemaphorePermit,
    _turn: Option<OwnedSemaphorePermit>,
}

impl Places {
    pub fn new(count: usize) -> Self {
        let count = count.min(Semaphore::MAX_PERMITS);
        let reserved = count / RESERVED_PART;
        Self {
            common: Arc::new(Semaphore::new(count - reserved)),
            reserved: Arc::new(Semaphore::new(reserved)),
        }
    }

    /// A place that nobody is waiting for.
    pub fn try_take(&self, turns: &ConnectionTurns) -> Option<Place> {
        if turns.common.available_permits() == 0 {
            return None;
        }
        let permit = Arc::clone(&self.common).try_acquire_owned().ok()?;
        Some(Place { _permit: permit, _turn: None })
    }

    pub async fn take(&self, turns: &ConnectionTurns) -> Place {
        turns.waiting.fetch_add(1, Ordering::Relaxed);
        let _waiting = Waiting(turns);
        let common = async {
            let _turn = turns.common.acquire().await.expect("it is never closed");
            Place { _permit: acquire(&self.common).await, _turn: None }
        };
        let reserved = async {
            let turn = acquire(&turns.reserved).await;
            Place { _permit: acquire(&self.reserved).await, _turn: Some(turn) }
        };
        tokio::select! {
            biased;
            place = common => place,
            place = reserved => place,
        }
    }
}

async fn acquire(semaphore: &Arc<Semaphore>) -> OwnedSemaphorePermit {
    Arc::clone(semaphore).acquire_owned().await.expect("it is never closed")
}
