//! The accesses that programs make.

use std::slice;

use bytemuck::Pod;

use super::Memory;
use super::access::{Access, Shape, Stride};
use super::element::Element;
use super::error::{Error, Result};
use super::pointer::GlobalPtr;
use super::shared::Destination;
use super::wire::{Action, SIGNALLED};
use crate::Endpoint;

/// Blocking accesses, which are done when they return.
///
/// Every access fails with [`Error::OutOfRange`], [`Error::Freed`] or [`Error::WrongType`] for a
/// bad pointer, and with [`Error::Job`] if the owner has gone.
impl Memory {
    /// The element at `from`.
    #[inline]
    #[track_caller]
    pub fn read<T: Pod>(self, endpoint: &mut Endpoint, from: GlobalPtr<T>) -> Result<T> {
        self.fetch(endpoint, Access::new(Action::Get, from, Shape::Contiguous(1), &[]))
    }

    /// Fills `values` with the elements from `from` on.
    #[track_caller]
    pub fn read_slice<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        from: GlobalPtr<T>,
        values: &mut [T],
    ) -> Result<()> {
        self.complete(
            endpoint,
            Access::new(Action::Get, from, Shape::Contiguous(values.len()), &[]),
            values,
        )
    }

    /// Sets the element at `to`.
    #[inline]
    #[track_caller]
    pub fn write<T: Pod>(self, endpoint: &mut Endpoint, to: GlobalPtr<T>, value: T) -> Result<()> {
        match self.try_on_word(endpoint, &run(Action::Put, to, &[value])) {
            Some(_) => Ok(()),
            None => self.write_slice(endpoint, to, &[value]),
        }
    }

    /// Sets the elements from `to` on.
    #[inline]
    #[track_caller]
    pub fn write_slice<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        to: GlobalPtr<T>,
        values: &[T],
    ) -> Result<()> {
        self.complete(endpoint, run(Action::Put, to, values), &mut [])
    }

    /// Adds to the element at `at`, and returns its old value.
    #[inline]
    #[track_caller]
    pub fn fetch_add<T: Element>(
        self,
        endpoint: &mut Endpoint,
        at: GlobalPtr<T>,
        value: T,
    ) -> Result<T> {
        self.fetch(endpoint, Access { number: T::CODE, ..run(Action::FetchAdd, at, &[value]) })
    }

    /// Sets the element at `at`, and returns its old value.
    #[track_caller]
    pub fn swap<T: Pod>(self, endpoint: &mut Endpoint, at: GlobalPtr<T>, value: T) -> Result<T> {
        self.fetch(endpoint, run(Action::Swap, at, &[value]))
    }

    /// Sets the element at `at` to `new` if it has the bytes of `expected`. Returns its old value.
    #[track_caller]
    pub fn compare_and_swap<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        at: GlobalPtr<T>,
        expected: T,
        new: T,
    ) -> Result<T> {
        self.fetch(
            endpoint,
            Access::new(Action::CompareAndSwap, at, Shape::Contiguous(1), &[expected, new]),
        )
    }

    /// ANDs the bits of `value` into the element at `at`, and returns its old value.
    #[track_caller]
    pub fn fetch_and<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        at: GlobalPtr<T>,
        value: T,
    ) -> Result<T> {
        self.fetch(endpoint, run(Action::FetchAnd, at, &[value]))
    }

    /// ORs the bits of `value` into the element at `at`, and returns its old value.
    #[track_caller]
    pub fn fetch_or<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        at: GlobalPtr<T>,
        value: T,
    ) -> Result<T> {
        self.fetch(endpoint, run(Action::FetchOr, at, &[value]))
    }

    /// XORs the bits of `value` into the element at `at`, and returns its old value.
    #[track_caller]
    pub fn fetch_xor<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        at: GlobalPtr<T>,
        value: T,
    ) -> Result<T> {
        self.fetch(endpoint, run(Action::FetchXor, at, &[value]))
    }

    #[inline(always)]
    #[track_caller]
    fn fetch<T: Pod>(self, endpoint: &mut Endpoint, access: Access<'_, T>) -> Result<T> {
        if let Some(old) = self.try_on_word(endpoint, &access) {
            return Ok(old);
        }
        let mut value = T::zeroed();
        self.complete(endpoint, access, slice::from_mut(&mut value)).map(|()| value)
    }
}

/// Split-phase accesses, which are batched, and are done after [`sync`](Self::sync).
///
/// A get lands at `into`, which must be this rank's own memory, and may overlap what it reads. A put has
/// copied its values when it returns. Bad pointers fail at once, and a lost owner may fail the `sync` instead.
impl Memory {
    /// Starts copying one element.
    #[inline]
    pub fn get<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        into: GlobalPtr<T>,
        from: GlobalPtr<T>,
    ) -> Result<()> {
        self.get_shape(endpoint, into, from, Shape::Contiguous(1))
    }

    /// Starts copying `count` elements.
    pub fn get_slice<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        into: GlobalPtr<T>,
        from: GlobalPtr<T>,
        count: usize,
    ) -> Result<()> {
        self.get_shape(endpoint, into, from, Shape::Contiguous(count))
    }

    /// Starts copying blocks from `from` on, to lie end to end at `into`.
    pub fn get_strided<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        into: GlobalPtr<T>,
        from: GlobalPtr<T>,
        stride: Stride,
    ) -> Result<()> {
        self.get_shape(endpoint, into, from, Shape::Strided(stride))
    }

    /// Starts copying the elements at `offsets` from `from`, to lie end to end at `into`.
    pub fn get_indexed<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        into: GlobalPtr<T>,
        from: GlobalPtr<T>,
        offsets: &[usize],
    ) -> Result<()> {
        self.get_shape(endpoint, into, from, Shape::Indexed(offsets))
    }

    #[inline]
    fn get_shape<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        into: GlobalPtr<T>,
        from: GlobalPtr<T>,
        shape: Shape,
    ) -> Result<()> {
        endpoint.state(self.key)?.check_local(into, shape.count())?;
        let offset = into.index() * size_of::<T>();
        if shape.count() > 1 && overlaps(into, from, shape) {
            // A long get is done in pieces, and one piece could land on what a later one has to read.
            let mut values = bytemuck::zeroed_vec::<T>(shape.count());
            self.complete(endpoint, Access::new(Action::Get, from, shape, &[]), &mut values)?;
            let destination = Destination::Local(into.region(), offset);
            return endpoint[self.key].land(destination, bytemuck::cast_slice(&values));
        }
        let destination = Destination::Local(into.region(), offset);
        self.issue(endpoint, Access { destination, ..Access::new(Action::Get, from, shape, &[]) })
    }

    /// Starts setting one element.
    #[inline]
    pub fn put<T: Pod>(self, endpoint: &mut Endpoint, to: GlobalPtr<T>, value: T) -> Result<()> {
        match self.try_on_word(endpoint, &run(Action::Put, to, &[value])) {
            Some(_) => Ok(()),
            None => self.put_slice(endpoint, to, &[value]),
        }
    }

    /// Starts setting the elements from `to` on.
    #[inline]
    pub fn put_slice<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        to: GlobalPtr<T>,
        values: &[T],
    ) -> Result<()> {
        self.issue(endpoint, run(Action::Put, to, values))
    }

    /// Starts copying `count` elements of this rank's own memory, such as a halo row, to `to`.
    pub fn put_from<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        to: GlobalPtr<T>,
        from: GlobalPtr<T>,
        count: usize,
    ) -> Result<()> {
        let part = endpoint.state(self.key)?.check_local(from, count)?;
        // Sending may poll, and so change the part.
        let mut values = bytemuck::zeroed_vec::<T>(count);
        part.read(from.index(), bytemuck::cast_slice_mut(&mut values));
        self.put_slice(endpoint, to, &values)
    }

    /// Starts setting blocks from `to` on. `values` must be exactly enough for them.
    pub fn put_strided<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        to: GlobalPtr<T>,
        stride: Stride,
        values: &[T],
    ) -> Result<()> {
        self.put_shape(endpoint, to, Shape::Strided(stride), values)
    }

    /// Starts setting the elements at `offsets` from `to`. There must be a value for each.
    pub fn put_indexed<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        to: GlobalPtr<T>,
        offsets: &[usize],
        values: &[T],
    ) -> Result<()> {
        self.put_shape(endpoint, to, Shape::Indexed(offsets), values)
    }

    fn put_shape<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        to: GlobalPtr<T>,
        shape: Shape,
        values: &[T],
    ) -> Result<()> {
        if shape.count() == values.len() {
            self.issue(endpoint, Access::new(Action::Put, to, shape, values))
        } else {
            Err(Error::InvalidArgument(format!(
                "{} values for {} elements",
                values.len(),
                shape.count()
            )))
        }
    }

    /// Starts adding to one element.
    #[inline]
    pub fn accumulate<T: Element>(
        self,
        endpoint: &mut Endpoint,
        to: GlobalPtr<T>,
        value: T,
    ) -> Result<()> {
        self.accumulate_slice(endpoint, to, &[value])
    }

    /// Starts adding to the elements from `to` on.
    #[inline]
    pub fn accumulate_slice<T: Element>(
        self,
        endpoint: &mut Endpoint,
        to: GlobalPtr<T>,
        values: &[T],
    ) -> Result<()> {
        self.issue(endpoint, Access { number: T::CODE, ..run(Action::Add, to, values) })
    }

    /// Puts `values`, and then adds 1 to `signal`, which must be at the same rank. Whoever sees the
    /// signal there sees the values. If the owner refuses them, the signal is not raised, and the next
    /// `sync` here fails. It is sent at once.
    pub fn put_with_signal<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        to: GlobalPtr<T>,
        values: &[T],
        signal: GlobalPtr<u64>,
    ) -> Result<()> {
        endpoint.state(self.key)?.check(signal, 1)?;
        if signal.rank() != to.rank() {
            return Err(Error::InvalidArgument(
                "the signal is at another rank than the values".into(),
            ));
        }
        let shared = endpoint.state(self.key)?;
        let is_sent = shared.segment(shared.check(to, values.len())?, to).is_none()
            && shared.check_local(to, 0).is_err();
        if is_sent && !values.is_empty() {
            self.issue(endpoint, Access { number: SIGNALLED, ..run(Action::Put, to, values) })?;
            self.issue(endpoint, run(Action::Signal, signal, &[values.len() as u64]))?;
        } else {
            self.put_slice(endpoint, to, values)?;
            self.accumulate(endpoint, signal, 1)?;
        }
        endpoint.flush();
        Ok(())
    }

    /// A put whose bytes the *owner* counts, and waits for with [`store_sync`](Self::store_sync).
    #[inline]
    pub fn store<T: Pod>(self, endpoint: &mut Endpoint, to: GlobalPtr<T>, value: T) -> Result<()> {
        self.store_slice(endpoint, to, &[value])
    }

    /// As [`store`](Self::store), for the elements from `to` on.
    #[inline]
    pub fn store_slice<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        to: GlobalPtr<T>,
        values: &[T],
    ) -> Result<()> {
        self.issue(endpoint, run(Action::Store, to, values))
    }
}

/// Whether a get of `shape` at `from` may read some of the elements that it writes at `into`.
#[inline]
fn overlaps<T>(into: GlobalPtr<T>, from: GlobalPtr<T>, shape: Shape) -> bool {
    into.rank() == from.rank()
        && into.region() == from.region()
        && from.index() < into.index() + shape.count()
        && into.index() < from.index().saturating_add(shape.extent())
}

/// An access to a run of elements, with a value for each.
#[inline]
fn run<T>(action: Action, at: GlobalPtr<T>, values: &[T]) -> Access<'_, T> {
    Access::new(action, at, Shape::Contiguous(values.len()), values)
}
