//! Where the result of a non-blocking call waits for its caller.

use std::sync::{Arc, Mutex};

use super::error::Result;
use crate::unwind::lock;

/// The call and its caller each have one end, so the result is freed even if nobody asks for it.
pub(super) struct Delivery<R>(Arc<Mutex<Option<Result<R>>>>);

impl<R> Delivery<R> {
    pub fn pair() -> (Self, Self) {
        let shared = Arc::default();
        (Self(Arc::clone(&shared)), Self(shared))
    }

    pub fn give(self, result: Result<R>) {
        let earlier = lock(&self.0).replace(result);
        debug_assert!(earlier.is_none(), "a call has one result");
    }

    pub fn has_come(&self) -> bool {
        lock(&self.0).is_some()
    }

    pub fn take(self) -> Result<R> {
        lock(&self.0).take().expect("the call has ended")
    }
}
