//! The sending end of a stream's flow control. [`Inbox`](super::inbox::Inbox) is the other.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::task::Waker;

use crate::unwind::lock;

/// How many items of a polled server's stream may be unread.
pub(super) const POLLED_ITEMS: usize = 64;
/// How many items of an async server's stream, or of an upload, may be unread.
pub(super) const MAX_ITEMS: usize = 1024;
/// An item is sent only while those that are unread have fewer bytes than this.
pub(super) const MAX_BYTES: usize = 1 << 20;

/// The items that have been sent, and that the reader has not yet given credit for.
pub(super) struct Window(Mutex<State>);

struct State {
    sizes: VecDeque<usize>,
    bytes: usize,
    max_items: usize,
    /// The task that sends items, and the task that must hear of the call's end. Usually one task
    /// does both.
    wakers: Vec<Waker>,
}

impl Window {
    pub fn new(max_items: usize) -> Self {
        Self(Mutex::new(State { sizes: VecDeque::new(), bytes: 0, max_items, wakers: Vec::new() }))
    }

    pub fn has_room(&self) -> bool {
        let state = lock(&self.0);
        state.sizes.len() < state.max_items && state.bytes < MAX_BYTES
    }

    pub fn on_sent(&self, bytes: usize) {
        let mut state = lock(&self.0);
        state.sizes.push_back(bytes);
        state.bytes += bytes;
    }

    /// Takes the credit for `items`, or returns false if that is more than were sent.
    pub fn on_credit(&self, items: usize) -> bool {
        let mut state = lock(&self.0);
        if items > state.sizes.len() {
            return false;
        }
        state.bytes -= state.sizes.drain(..items).sum::<usize>();
        drop(state);
        self.wake();
        true
    }

    /// Gives room to a window that was made with none.
    pub fn open(&self) {
        lock(&self.0).max_items = MAX_ITEMS;
        self.wake();
    }

    /// Has `waker` woken at the next credit or [`Self::wake`].
    #[cfg(feature = "tokio")]
    pub fn watch(&self, waker: &Waker) {
        let wakers = &mut lock(&self.0).wakers;
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
    }

    pub fn wake(&self) {
        let wakers = std::mem::take(&mut lock(&self.0).wakers);
        wakers.into_iter().for_each(Waker::wake);
    }
}
