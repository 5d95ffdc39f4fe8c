//! Global pointers.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::ops::{Add, Sub};

use bytemuck::{Pod, Zeroable};

/// An element of global memory: a rank, a region and an index. It is 16 bytes of plain data, so
/// it can be sent in messages and stored in global memory. All zeros is a pointer to nothing.
#[derive(Pod, Zeroable)]
#[repr(transparent)]
pub struct GlobalPtr<T> {
    /// The rank above the region, and then the index.
    words: [u64; 2],
    element: PhantomData<T>,
}

impl<T> GlobalPtr<T> {
    #[inline]
    pub(super) fn new(rank: usize, region: u32, index: usize) -> Self {
        let rank = u32::try_from(rank).unwrap_or(u32::MAX);
        Self {
            words: [u64::from(rank) << 32 | u64::from(region), index as u64],
            element: PhantomData,
        }
    }

    /// The rank that owns the element.
    #[inline]
    pub fn rank(self) -> usize {
        (self.words[0] >> 32) as usize
    }

    /// The element's index in its rank's part of the region.
    #[inline]
    pub fn index(self) -> usize {
        usize::try_from(self.words[1]).unwrap_or(usize::MAX)
    }

    #[inline]
    pub(super) fn region(self) -> u32 {
        self.words[0] as u32
    }
}

/// The element so many further on at the same rank. It is checked when it is used.
impl<T> Add<usize> for GlobalPtr<T> {
    type Output = Self;

    #[inline]
    fn add(self, count: usize) -> Self {
        Self::new(self.rank(), self.region(), self.index().saturating_add(count))
    }
}

/// The element so many further back at the same rank. Before the first, it is out of range.
impl<T> Sub<usize> for GlobalPtr<T> {
    type Output = Self;

    #[inline]
    fn sub(self, count: usize) -> Self {
        Self::new(self.rank(), self.region(), self.index().checked_sub(count).unwrap_or(usize::MAX))
    }
}

impl<T> Clone for GlobalPtr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for GlobalPtr<T> {}

impl<T> PartialEq for GlobalPtr<T> {
    fn eq(&self, other: &Self) -> bool {
        self.words == other.words
    }
}

impl<T> Eq for GlobalPtr<T> {}

impl<T> Hash for GlobalPtr<T> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.words.hash(hasher);
    }
}

impl<T> fmt::Debug for GlobalPtr<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "GlobalPtr(rank {}, region {}, index {})",
            self.rank(),
            self.region(),
            self.index()
        )
    }
}
