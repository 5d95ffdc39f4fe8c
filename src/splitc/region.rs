//! Regions and spread arrays.

use std::any::type_name;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;

use bytemuck::Pod;

use super::error::{Error, Result};
use super::pointer::GlobalPtr;
use super::shared::Shared;
use crate::{Context, State};

/// An array of `T` at every rank, from [`Memory::allocate`](super::Memory::allocate).
#[derive(Clone, Copy)]
pub struct Region<T> {
    pub(super) key: State<Shared>,
    pub(super) number: u32,
    pub(super) rank: usize,
    pub(super) element: PhantomData<T>,
}

impl<T: Pod> Region<T> {
    /// Element `index` of `rank`'s part. It is checked when it is used.
    #[inline]
    pub fn at(self, rank: usize, index: usize) -> GlobalPtr<T> {
        GlobalPtr::new(rank, self.number, index)
    }

    /// Element `index` of this rank's part.
    #[inline]
    pub fn here(self, index: usize) -> GlobalPtr<T> {
        self.at(self.rank, index)
    }

    /// This rank's part. It borrows the endpoint, so no other rank can change it meanwhile.
    ///
    /// # Errors
    /// [`Error::Freed`].
    pub fn local(self, context: &Context) -> Result<&[T]> {
        Ok(bytemuck::cast_slice(context.state(self.key)?.check(self.here(0), 0)?.bytes()))
    }

    /// This rank's part, to change.
    ///
    /// # Errors
    /// [`Error::Freed`].
    pub fn local_mut(self, context: &mut Context) -> Result<&mut [T]> {
        let part =
            context.state_mut(self.key)?.heap.parts.get_mut(&self.number).ok_or(Error::Freed)?;
        Ok(bytemuck::cast_slice_mut(part.bytes_mut()))
    }

    /// This rank's parts of two regions at once, as for computing one from the other.
    ///
    /// # Errors
    /// [`Error::Freed`], or [`Error::InvalidArgument`] if they are the same region.
    pub fn local_pair<U: Pod>(
        self,
        context: &mut Context,
        other: Region<U>,
    ) -> Result<(&mut [T], &mut [U])> {
        if self.number == other.number {
            return Err(Error::InvalidArgument("a region cannot be borrowed twice".into()));
        }
        self.local(context).and(other.local(context))?;
        let numbers = self.number.min(other.number)..=self.number.max(other.number);
        let mut parts = context
            .state_mut(self.key)?
            .heap
            .parts
            .range_mut(numbers)
            .map(|(_, part)| part.bytes_mut());
        let (low, high) = parts.next().zip(parts.next_back()).ok_or(Error::Freed)?;
        let (ours, theirs) = if self.number < other.number { (low, high) } else { (high, low) };
        Ok((bytemuck::cast_slice_mut(ours), bytemuck::cast_slice_mut(theirs)))
    }
}

/// An array of `T` at every rank, from [`Memory::allocate_mapped`](super::Memory::allocate_mapped).
///
/// Ranks on one host reach each other's parts directly, even while the owner computes, and other
/// ranks by messages. So a part can change at any time, and its owner too uses it by
/// [accesses](super::Memory::read), not as a slice. Elements of 1, 2, 4 or 8 bytes are read and
/// changed at once. Others have no atomics. In a child of `fork`, accesses to a region that neighbours
/// share fail with [`Error::Forked`].
#[derive(Clone, Copy)]
pub struct Mapped<T>(pub(super) Region<T>);

impl<T: Pod> Mapped<T> {
    /// Element `index` of `rank`'s part. It is checked when it is used.
    #[inline]
    pub fn at(self, rank: usize, index: usize) -> GlobalPtr<T> {
        self.0.at(rank, index)
    }

    /// Element `index` of this rank's part.
    #[inline]
    pub fn here(self, index: usize) -> GlobalPtr<T> {
        self.0.here(index)
    }

    /// Whether this rank reaches the part of `rank` without messages.
    pub fn is_direct(self, context: &Context, rank: usize) -> bool {
        let part = context.state(self.0.key).ok().and_then(|it| it.heap.parts.get(&self.0.number));
        let neighbour = (rank != self.0.rank).then_some(rank);
        part.is_some_and(|part| !part.is_inherited() && part.segment_of(neighbour).is_some())
    }
}

/// How a [`Spread`] array's elements are dealt to ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layout {
    /// One at a time, in turn.
    Cyclic,
    /// One run for each rank, all as long but the last ones.
    Blocked,
    /// This many at a time, in turn. 0 counts as 1.
    BlockCyclic(usize),
}

/// One array whose elements are dealt over all ranks, from
/// [`Memory::spread`](super::Memory::spread).
#[derive(Clone, Copy)]
pub struct Spread<T> {
    pub(super) region: Region<T>,
    pub(super) length: usize,
    pub(super) block: usize,
    pub(super) ranks: usize,
}

impl<T: Pod> Spread<T> {
    /// Element `index` of the whole array. Past the end, the pointer is out of range.
    #[inline]
    pub fn at(self, index: usize) -> GlobalPtr<T> {
        let (block, within) =
            if self.block == 1 { (index, 0) } else { (index / self.block, index % self.block) };
        self.region.at(block % self.ranks, block / self.ranks * self.block + within)
    }

    /// The index in the whole array of element `local_index` of this rank's part.
    pub fn global_index(self, local_index: usize) -> usize {
        let block =
            (local_index / self.block).saturating_mul(self.ranks).saturating_add(self.region.rank);
        block.saturating_mul(self.block).saturating_add(local_index % self.block)
    }

    /// How many elements the whole array has.
    pub fn len(self) -> usize {
        self.length
    }

    /// Whether it has none.
    pub fn is_empty(self) -> bool {
        self.length == 0
    }

    /// As [`Region::local`].
    pub fn local(self, context: &Context) -> Result<&[T]> {
        self.region.local(context)
    }

    /// As [`Region::local_mut`].
    pub fn local_mut(self, context: &mut Context) -> Result<&mut [T]> {
        self.region.local_mut(context)
    }

    /// The region that holds the array, as to [free](super::Memory::free) it.
    pub fn region(self) -> Region<T> {
        self.region
    }
}

/// Deriving these would ask the same of the elements, which floats do not have.
macro_rules! identified_by {
    ($name:ident, |$it:ident| $identity:expr) => {
        impl<T> $name<T> {
            fn identity(&self) -> (State<Shared>, u32) {
                let $it = self;
                $identity
            }
        }

        impl<T> PartialEq for $name<T> {
            fn eq(&self, other: &Self) -> bool {
                self.identity() == other.identity()
            }
        }

        impl<T> Eq for $name<T> {}

        impl<T> Hash for $name<T> {
            fn hash<H: Hasher>(&self, hasher: &mut H) {
                self.identity().hash(hasher);
            }
        }

        impl<T> fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}<{}>({})", stringify!($name), type_name::<T>(), self.identity().1)
            }
        }
    };
}

identified_by!(Region, |region| (region.key, region.number));
identified_by!(Spread, |spread| spread.region.identity());
identified_by!(Mapped, |mapped| mapped.0.identity());
