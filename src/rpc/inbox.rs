//! What has arrived for a reader that may be on another thread: a stream's items, or one result.
//!
//! A value leaves the inbox only when its reader is polled and can return it. That is what makes
//! the futures over it safe to drop.

use std::collections::VecDeque;
use std::mem::take;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Poll, Waker};

use super::codec::Encoded;
use super::error::{Error, Result};
use super::window::{MAX_BYTES, MAX_ITEMS};
use super::wire::ITEM_MASK;
use crate::unwind::{lock, shielded};

/// The reader gives credit when it has read this many items or bytes. Both are well within every
/// sender's window, so one that has run out is always given more.
const CREDIT_ITEMS: u32 = 32;
const CREDIT_BYTES: usize = MAX_BYTES / 4;

pub(super) struct Inbox {
    state: Mutex<State>,
    /// The number of its call, once that has one. No call has the highest.
    number: AtomicU32,
}

#[derive(Default)]
struct State {
    items: VecDeque<Vec<u8>>,
    /// The one result of a call that has no stream.
    result: Option<Encoded>,
    bytes: usize,
    received: u32,
    /// The items and bytes that have been read since credit was last given.
    read: (u32, usize),
    is_accepted: bool,
    /// Its call may be taken from a server that hangs, to be made again.
    #[cfg(feature = "tokio")]
    is_movable: bool,
    has_ended: bool,
    /// The reader gets this once, after the items.
    error: Option<Box<Error>>,
    /// The first that waits, which is usually the only one, and the others.
    waker: Option<Waker>,
    more_wakers: Vec<Waker>,
    meter: Option<Box<Meter>>,
}

/// Counts the memory of an upload's unread items towards a server's limits, until it is dropped.
struct Meter {
    /// The count for the uploading peer, and the count for all peers.
    counts: [Arc<AtomicUsize>; 2],
    bytes: usize,
}

impl Meter {
    fn set(&mut self, bytes: usize) {
        // Atomic addition wraps, so this also subtracts.
        let change = bytes.wrapping_sub(std::mem::replace(&mut self.bytes, bytes));
        self.counts.iter().for_each(|count| _ = count.fetch_add(change, Ordering::Relaxed));
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// A value, and how many items its reader must now give credit for.
pub(super) type Item = (Encoded, u32);

impl Default for Inbox {
    fn default() -> Self {
        Self { state: Mutex::default(), number: u32::MAX.into() }
    }
}

/// The dispatcher's end.
impl Inbox {
    /// Has the memory of the unread items added to both `counts`, from the next item on.
    pub fn count_in(&self, counts: [Arc<AtomicUsize>; 2]) {
        lock(&self.state).meter = Some(Box::new(Meter { counts, bytes: 0 }));
    }

    pub fn set_number(&self, number: u32) {
        self.number.store(number, Ordering::Relaxed);
    }

    pub fn number(&self) -> u32 {
        self.number.load(Ordering::Relaxed)
    }

    /// Whether the count in an answer's second `word` equals the items that have come. If not, the
    /// endpoint has refused an item, as for lack of memory, and the stream has a gap.
    pub fn is_in_step(&self, word: u32) -> bool {
        lock(&self.state).received & ITEM_MASK == word & ITEM_MASK
    }

    /// Adds an item, or returns false if its sender had no credit for it.
    pub fn push(&self, value: &[u8]) -> bool {
        let mut state = lock(&self.state);
        if state.items.len() >= MAX_ITEMS || state.bytes >= MAX_BYTES {
            return false;
        }
        state.received = state.received.wrapping_add(1);
        if !state.has_ended {
            state.items.push_back(value.to_vec());
            state.bytes += value.len();
            state.update_meter();
        }
        wake(state);
        true
    }

    pub fn accept(&self) {
        let mut state = lock(&self.state);
        state.is_accepted = true;
        wake(state);
    }

    /// Ends it with a result, none or an error, unless it has ended.
    pub fn end(&self, verdict: Result<Option<&[u8]>>) {
        let mut state = lock(&self.state);
        if !std::mem::replace(&mut state.has_ended, true) {
            match verdict {
                Ok(value) => state.result = value.map(Encoded::from),
                Err(error) => state.error = Some(Box::new(error)),
            }
        }
        wake(state);
    }

    #[cfg(feature = "tokio")]
    pub fn is_movable(&self) -> bool {
        let state = lock(&self.state);
        state.is_movable && !state.is_accepted && state.received == 0
    }

    pub fn has_ended(&self) -> bool {
        lock(&self.state).has_ended
    }
}

/// The reader's end.
impl Inbox {
    #[cfg(feature = "tokio")]
    pub fn new(is_movable: bool) -> Self {
        Self {
            state: Mutex::new(State { is_movable, ..State::default() }),
            number: u32::MAX.into(),
        }
    }

    pub fn is_ready(&self) -> bool {
        let state = lock(&self.state);
        state.has_ended || !state.items.is_empty()
    }

    /// The next value, or the end. If there is neither, a `waker` is woken when there is.
    pub fn poll_next(&self, waker: Option<&Waker>) -> Poll<Result<Option<Item>>> {
        let state = &mut *lock(&self.state);
        let Some(value) = state.items.pop_front() else {
            if state.has_ended {
                let result = state.result.take().map(|value| (value, 0));
                return Poll::Ready(state.take_error().map(|()| result));
            }
            state.watch(waker);
            return Poll::Pending;
        };
        state.bytes -= value.len();
        state.update_meter();
        state.read = (state.read.0 + 1, state.read.1 + value.len());
        let is_due = state.read.0 >= CREDIT_ITEMS || state.read.1 >= CREDIT_BYTES;
        let credit = if is_due && !state.has_ended { take(&mut state.read).0 } else { 0 };
        Poll::Ready(Ok(Some((value.into(), credit))))
    }

    /// Is ready when there is a result or the stream has begun, or the call has failed before that.
    #[cfg(feature = "tokio")]
    pub fn poll_begun(&self, waker: &Waker) -> Poll<Result<()>> {
        let state = &mut *lock(&self.state);
        if state.is_accepted || state.received > 0 {
            Poll::Ready(Ok(()))
        } else if state.has_ended {
            Poll::Ready(state.take_error())
        } else {
            state.watch(Some(waker));
            Poll::Pending
        }
    }

    /// Is ready when the call has ended, with its result if it has one. An error stays here.
    #[cfg(feature = "tokio")]
    pub fn poll_ended(&self, waker: &Waker) -> Poll<Option<Encoded>> {
        let state = &mut *lock(&self.state);
        if state.has_ended {
            return Poll::Ready(state.result.take());
        }
        state.watch(Some(waker));
        Poll::Pending
    }

    /// Throws the unread items away, and ends it as cancelled. Returns whether it was still open.
    pub fn discard(&self) -> bool {
        let mut state = lock(&self.state);
        let was_open = !std::mem::replace(&mut state.has_ended, true);
        state.items = VecDeque::new();
        state.result = None;
        state.bytes = 0;
        state.error = Some(Box::new(Error::Cancelled));
        wake(state);
        was_open
    }
}

impl State {
    fn take_error(&mut self) -> Result<()> {
        self.error.take().map_or(Ok(()), |error| Err(*error))
    }

    fn update_meter(&mut self) {
        if let Some(meter) = &mut self.meter {
            meter.set(self.bytes + self.items.len() * size_of::<Vec<u8>>());
        }
    }

    fn watch(&mut self, waker: Option<&Waker>) {
        /// A stream has one reader, but it can have made several promises, for several tasks.
        const MAX_WAKERS: usize = 1024;
        let Some(waker) = waker else { return };
        let Some(first) = &self.waker else { return self.waker = Some(waker.clone()) };
        if !self.more_wakers.iter().chain([first]).any(|known| known.will_wake(waker)) {
            if self.more_wakers.len() == MAX_WAKERS {
                // Most are of tasks that have ended. The others will poll again.
                self.more_wakers.drain(..).for_each(Waker::wake);
            }
            self.more_wakers.push(waker.clone());
        }
    }
}

fn wake(mut state: MutexGuard<'_, State>) {
    let Some(first) = state.waker.take() else { return };
    let others = take(&mut state.more_wakers);
    drop(state);
    shielded(|| first.wake());
    for waker in others {
        shielded(|| waker.wake());
    }
}
