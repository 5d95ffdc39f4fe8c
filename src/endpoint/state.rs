//! The values that an endpoint owns for its handlers.
#![allow(unsafe_code)]

use std::any::{Any, TypeId};
use std::fmt;
use std::hash::{Hash, Hasher};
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

impl<T> Hash for State<T> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.owner, self.index).hash(hasher);
    }
}

impl<T> fmt::Debug for State<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "State<{}>({})", std::any::type_name::<T>(), self.index)
    }
}

/// The place of a value, with its type's ID. Asking `Any` for that is a virtual call, and a pipelined
/// remote call would make three.
struct Slot {
    type_id: TypeId,
    /// `None` while a handler has it.
    value: Option<Box<dyn Any + Send>>,
}

pub(super) struct States {
    owner: u64,
    slots: Vec<Slot>,
    /// The place of the first value of each type. A program has few types, however many values.
    types: Vec<(TypeId, usize)>,
}

/// A value that has been taken out, and its key.
pub(super) struct Lent<T>(State<T>, Box<dyn Any + Send>);

impl<T> Lent<T> {
    #[inline(always)]
    pub fn value(&mut self) -> &mut T {
        // SAFETY: `States::lend` has checked its type.
        unsafe { &mut *(&raw mut *self.1).cast() }
    }
}

impl States {
    pub fn new() -> Self {
        static OWNERS: AtomicU64 = AtomicU64::new(0);
        Self { owner: OWNERS.fetch_add(1, Ordering::Relaxed), slots: Vec::new(), types: Vec::new() }
    }

    pub fn add<T: Send + 'static>(&mut self, value: T) -> State<T> {
        if self.find::<T>().is_none() {
            self.types.push((TypeId::of::<T>(), self.slots.len()));
        }
        self.slots.push(Slot { type_id: TypeId::of::<T>(), value: Some(Box::new(value)) });
        State { owner: self.owner, index: self.slots.len() - 1, value: PhantomData }
    }

    pub fn find<T: 'static>(&self) -> Option<State<T>> {
        let &(_, index) = self.types.iter().find(|(known, _)| *known == TypeId::of::<T>())?;
        Some(State { owner: self.owner, index, value: PhantomData })
    }

    /// The place of the value behind `key`, if that is one of ours, and has the type `T`.
    #[inline(always)]
    fn place<T: 'static>(&mut self, key: State<T>) -> Option<&mut Option<Box<dyn Any + Send>>> {
        let slot = self.slots.get_mut(key.index)?;
        (key.owner == self.owner && slot.type_id == TypeId::of::<T>()).then_some(&mut slot.value)
    }

    #[inline(always)]
    pub fn get<T: 'static>(&self, key: State<T>) -> Option<&T> {
        let slot = self.slots.get(key.index)?;
        if key.owner != self.owner || slot.type_id != TypeId::of::<T>() {
            return None;
        }
        // SAFETY: its type has just been checked.
        slot.value.as_deref().map(|value| unsafe { &*(&raw const *value).cast() })
    }

    #[inline(always)]
    pub fn get_mut<T: 'static>(&mut self, key: State<T>) -> Option<&mut T> {
        // SAFETY: `place` has checked its type.
        self.place(key)?.as_deref_mut().map(|value| unsafe { &mut *(&raw mut *value).cast() })
    }

    #[inline(always)]
    pub fn lend<T: 'static>(&mut self, key: State<T>) -> Option<Lent<T>> {
        Some(Lent(key, self.place(key)?.take()?))
    }

    /// Puts a value back. A handler can swap two endpoints' contexts, and the value is then dropped.
    #[inline(always)]
    pub fn restore<T>(&mut self, Lent(key, value): Lent<T>) {
        if key.owner == self.owner {
            // The place is empty, and this spares the code that would drop its value.
            std::mem::forget(self.slots[key.index].value.replace(value));
        }
    }
}
