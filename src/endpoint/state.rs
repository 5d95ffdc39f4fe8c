//! The values that an endpoint owns for its handlers.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering};

/// The key to a value that an endpoint owns, from [`Builder::state`](crate::Builder::state).
///
/// Index the endpoint or a handler's context with it: `endpoint[key]`.
pub struct State<T> {
    owner: u64,
    index: usize,
    value: PhantomData<fn() -> T>,
}

impl<T> Clone for State<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for State<T> {}

impl<T> PartialEq for State<T> {
    fn eq(&self, other: &Self) -> bool {
        (self.owner, self.index) == (other.owner, other.index)
    }
}

impl<T> Eq for State<T> {}

impl<T> fmt::Debug for State<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "State<{}>({})", std::any::type_name::<T>(), self.index)
    }
}

/// Each entry is an `Option<Box<T>>`, empty while a handler has the value.
pub(super) struct States {
    owner: u64,
    entries: Vec<Box<dyn Any + Send>>,
}

impl States {
    pub fn new() -> Self {
        static OWNERS: AtomicU64 = AtomicU64::new(0);
        Self { owner: OWNERS.fetch_add(1, Ordering::Relaxed), entries: Vec::new() }
    }

    pub fn add<T: Send + 'static>(&mut self, value: T) -> State<T> {
        self.entries.push(Box::new(Some(Box::new(value))));
        State { owner: self.owner, index: self.entries.len() - 1, value: PhantomData }
    }

    pub fn find<T: 'static>(&self) -> Option<State<T>> {
        let index = self.entries.iter().position(|entry| entry.is::<Option<Box<T>>>())?;
        Some(State { owner: self.owner, index, value: PhantomData })
    }

    #[inline]
    pub fn get<T: 'static>(&self, key: State<T>) -> Option<&T> {
        let entry = self.entries.get(key.index).filter(|_| key.owner == self.owner)?;
        entry.downcast_ref::<Option<Box<T>>>()?.as_deref()
    }

    #[inline]
    pub fn slot<T: 'static>(&mut self, key: State<T>) -> Option<&mut Option<Box<T>>> {
        self.entries.get_mut(key.index).filter(|_| key.owner == self.owner)?.downcast_mut()
    }
}
