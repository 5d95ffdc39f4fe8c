//! The values that an endpoint owns for its handlers.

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

/// A value with its type's ID beside it. Asking `Any` for that is a virtual call, and a pipelined
/// remote call would make three.
struct AnyValue(TypeId, Box<dyn Any + Send>);

#[allow(unsafe_code)]
impl AnyValue {
    fn new<T: Send + 'static>(value: T) -> Self {
        Self(TypeId::of::<T>(), Box::new(value))
    }

    #[inline(always)]
    fn downcast_ref<T: 'static>(&self) -> Option<&T> {
        // SAFETY: the ID is that of the value's type.
        (self.0 == TypeId::of::<T>()).then(|| unsafe { &*(&raw const *self.1).cast() })
    }

    #[inline(always)]
    fn downcast_mut<T: 'static>(&mut self) -> Option<&mut T> {
        // SAFETY: as above.
        (self.0 == TypeId::of::<T>()).then(|| unsafe { &mut *(&raw mut *self.1).cast() })
    }
}

pub(super) struct States {
    owner: u64,
    /// `None` while a handler has the value.
    values: Vec<Option<AnyValue>>,
    /// The place of the first value of each type. A program has few types, however many values.
    types: Vec<(TypeId, usize)>,
}

/// A value that has been taken out, and its place.
pub(super) struct Lent(usize, AnyValue);

impl Lent {
    #[inline(always)]
    pub fn value<T: 'static>(&mut self) -> Option<&mut T> {
        self.1.downcast_mut()
    }
}

impl States {
    pub fn new() -> Self {
        static OWNERS: AtomicU64 = AtomicU64::new(0);
        Self {
            owner: OWNERS.fetch_add(1, Ordering::Relaxed),
            values: Vec::new(),
            types: Vec::new(),
        }
    }

    pub fn add<T: Send + 'static>(&mut self, value: T) -> State<T> {
        if self.find::<T>().is_none() {
            self.types.push((TypeId::of::<T>(), self.values.len()));
        }
        self.values.push(Some(AnyValue::new(value)));
        State { owner: self.owner, index: self.values.len() - 1, value: PhantomData }
    }

    pub fn find<T: 'static>(&self) -> Option<State<T>> {
        let &(_, index) = self.types.iter().find(|(known, _)| *known == TypeId::of::<T>())?;
        Some(State { owner: self.owner, index, value: PhantomData })
    }

    #[inline(always)]
    pub fn get<T: 'static>(&self, key: State<T>) -> Option<&T> {
        self.values.get(key.index).filter(|_| key.owner == self.owner)?.as_ref()?.downcast_ref()
    }

    #[inline(always)]
    pub fn get_mut<T: 'static>(&mut self, key: State<T>) -> Option<&mut T> {
        self.values.get_mut(key.index).filter(|_| key.owner == self.owner)?.as_mut()?.downcast_mut()
    }

    #[inline(always)]
    pub fn lend<T>(&mut self, key: State<T>) -> Option<Lent> {
        Some(Lent(
            key.index,
            self.values.get_mut(key.index).filter(|_| key.owner == self.owner)?.take()?,
        ))
    }

    #[inline(always)]
    pub fn restore(&mut self, Lent(index, value): Lent) {
        if let Some(slot @ None) = self.values.get_mut(index) {
            *slot = Some(value);
        }
    }
}
