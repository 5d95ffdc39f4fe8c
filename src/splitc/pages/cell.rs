//! Shared pages as a safe Rust program sees them.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use bytemuck::{Pod, bytes_of, bytes_of_mut, cast_slice, cast_slice_mut};

use super::pager::Pager;
use super::view::{Level, View};
use crate::splitc::error::{Error, Result};

/// An array that all ranks and their threads read and write directly, from
/// [`Memory::allocate_shared`](crate::splitc::Memory::allocate_shared). It dereferences to a slice of cells.
///
/// Ranks see each other's writes as threads do, where barriers and [locks](crate::splitc::Lock) order them. An
/// element that is read while another rank writes it may have any mix of the old and the new bytes.
pub struct SharedPages<T> {
    pub(super) view: Arc<View>,
    /// There is none if all ranks map the same memory.
    pub(super) pager: Option<Arc<Pager>>,
    /// Its place among the allocations, from 1 on.
    pub(super) number: u64,
    pub(super) length: usize,
    pub(super) element: PhantomData<fn(T) -> T>,
}

/// One element of [`SharedPages`].
#[repr(transparent)]
pub struct SharedCell<T>(UnsafeCell<T>);

// SAFETY: every access is atomic, and any bytes are a `T`.
unsafe impl<T: Pod> Sync for SharedCell<T> {}

/// Evaluates `$body` with a cell as `$units`: a slice of the widest atomics that its alignment allows.
macro_rules! with_units {
    ($cell:ident, $units:ident, $body:expr) => {
        match align_of::<T>() {
            1 => with_units!($cell, $units, $body, AtomicU8),
            2 => with_units!($cell, $units, $body, AtomicU16),
            4 => with_units!($cell, $units, $body, AtomicU32),
            _ => with_units!($cell, $units, $body, AtomicU64),
        }
    };
    ($cell:ident, $units:ident, $body:expr, $atomic:ty) => {{
        let start = $cell.as_ptr().cast::<$atomic>();
        let count = size_of::<T>() / size_of::<$atomic>();
        // SAFETY: the cell is so many of them, as a size is a multiple of the alignment.
        let $units = unsafe { std::slice::from_raw_parts(start, count) };
        $body
    }};
}

impl<T: Pod> SharedCell<T> {
    /// Reads the element, with plain loads.
    #[inline]
    pub fn get(&self) -> T {
        let mut value = T::zeroed();
        with_units!(self, units, {
            let parts = cast_slice_mut(bytes_of_mut(&mut value));
            parts.iter_mut().zip(units).for_each(|(part, unit)| *part = unit.load(Relaxed));
        });
        value
    }

    /// Writes the element, with plain stores.
    #[inline]
    pub fn set(&self, value: T) {
        with_units!(self, units, {
            let parts = cast_slice(bytes_of(&value));
            parts.iter().zip(units).for_each(|(&part, unit)| unit.store(part, Relaxed));
        });
    }

    /// Its address, which is the same at every rank.
    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.0.get()
    }
}

impl<T> Deref for SharedPages<T> {
    type Target = [SharedCell<T>];

    #[inline]
    fn deref(&self) -> &Self::Target {
        // SAFETY: the view has so many elements, and is aligned for them. A fault in it is served for as long as
        // this has the pager.
        unsafe {
            std::slice::from_raw_parts(
                std::ptr::with_exposed_provenance(self.view.start),
                self.length,
            )
        }
    }
}

impl<T> SharedPages<T> {
    /// Lets a system call read these `elements`, and write them if that is said. The kernel takes no fault on a
    /// program's behalf, so without this the call may fail with `EFAULT`.
    ///
    /// It holds until this rank next calls a collective or a lock, for the last 64 ranges, and for as many of those as
    /// fit a quarter of the cache.
    ///
    /// # Errors
    /// [`Error::OutOfRange`], and [`Error::InvalidArgument`] if this range alone does not fit.
    pub fn prepare(&self, elements: Range<usize>, is_written: bool) -> Result<()> {
        let Some(cells) = self.get(elements.clone()) else {
            return Err(Error::OutOfRange(format!(
                "{elements:?} is not within {} elements",
                self.length
            )));
        };
        let start = cells.as_ptr().addr();
        let level = if is_written { Level::Write } else { Level::Read };
        match &self.pager {
            Some(pager)
                if !cells.is_empty() && !pager.pin(start..start + size_of_val(cells), level) =>
            {
                let why = "the range needs over a quarter of the cache; take it in parts, or raise AMCELL_PAGE_CACHE_MIB";
                Err(Error::InvalidArgument(why.into()))
            }
            _ => Ok(()),
        }
    }
}

impl<T> fmt::Debug for SharedPages<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedPages").field("length", &self.length).finish_non_exhaustive()
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for SharedCell<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}
