//! What OpenSHMEM needs of global memory, which is no part of the API: memory that was allocated elsewhere, results that land
//! at any address, and waits that let other threads in.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::slice::from_ref;

use super::Memory;
use super::access::{Access, Shape};
use super::element::Element;
use super::error::{Error, Result};
use super::heap::Part;
use super::pointer::GlobalPtr;
use super::region::{Mapped, Region};
use super::segment::{Foreign, Segment};
use super::shared::{Destination, PLAIN, Shared};
use super::wire::Action;
use crate::{Context, Endpoint, State};

/// What [`Memory::start_atomic`] does to an element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic<T> {
    /// Only reads it.
    Fetch,
    /// Sets it.
    Swap(T),
    /// Sets it to the second if it is the first.
    CompareAndSwap([T; 2]),
    /// Adds to it.
    Add(T),
    /// ANDs bits into it.
    And(T),
    /// ORs bits into it.
    Or(T),
    /// XORs bits into it.
    Xor(T),
}

/// Stands for all accesses to one rank up to some moment, from [`Memory::mark`].
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    key: State<Shared>,
    rank: usize,
    answers: u64,
}

#[doc(hidden)]
impl Memory {
    /// Makes a region of the program's own `elements`, with no collective. All ranks must expose and allocate
    /// in one order, and meet before the first access. Each part is taken to be as long as this one.
    ///
    /// # Safety
    /// The memory must start and end at multiples of 8, and outlive the endpoint. It must be writable if
    /// that is said, and no Rust reference to it may be in use.
    pub unsafe fn expose<T: Element>(
        self,
        context: &mut Context,
        elements: *mut [T],
        is_writable: bool,
    ) -> Result<Mapped<T>> {
        let job = self.job(context)?;
        // SAFETY: the caller has promised that.
        let segment = unsafe { Foreign::new(elements.cast(), elements.len() * size_of::<T>()) };
        let mut part = Part::new::<T>(elements.len(), Vec::new(), Some(Segment::Foreign(segment)));
        part.lengths = vec![elements.len(); job.size()];
        part.is_writable = is_writable;
        let heap = &mut context[self.key].heap;
        let number = heap.next_region().ok_or(Error::CannotAllocate)?;
        heap.parts.insert(number, part);
        Ok(Mapped(Region { key: self.key, number, rank: job.rank(), element: PhantomData }))
    }

    /// As [`get_slice`](Self::get_slice), into any memory.
    ///
    /// # Safety
    /// `into` must be writable, and otherwise unused, until the access is done or the endpoint dropped.
    #[inline]
    pub unsafe fn start_get<T: Element>(
        self,
        endpoint: &mut Endpoint,
        into: *mut [T],
        from: GlobalPtr<T>,
    ) -> Result<()> {
        let access = Access::new(Action::Get, from, Shape::Contiguous(into.len()), &[]);
        let destination = Destination::at(into.cast(), into.len() * size_of::<T>());
        self.issue(endpoint, Access { destination, ..access })
    }

    /// Starts an atomic access. The element's old value lands at `old`, unless that is null.
    ///
    /// # Safety
    /// As for [`start_get`](Self::start_get). `old` need not be aligned.
    #[inline]
    pub unsafe fn start_atomic<T: Element>(
        self,
        endpoint: &mut Endpoint,
        at: GlobalPtr<T>,
        atomic: Atomic<T>,
        old: *mut T,
    ) -> Result<()> {
        let (action, operands) = match &atomic {
            Atomic::Fetch => (Action::Get, &[][..]),
            Atomic::Swap(value) => (Action::Swap, from_ref(value)),
            Atomic::CompareAndSwap(both) => (Action::CompareAndSwap, &both[..]),
            Atomic::Add(value) => (Action::FetchAdd, from_ref(value)),
            Atomic::And(value) => (Action::FetchAnd, from_ref(value)),
            Atomic::Or(value) => (Action::FetchOr, from_ref(value)),
            Atomic::Xor(value) => (Action::FetchXor, from_ref(value)),
        };
        let mut access = Access::new(action, at, Shape::Contiguous(1), operands);
        access.number = T::CODE;
        if !old.is_null() {
            access.destination = Destination::at(old.cast(), size_of::<T>());
        }
        self.issue(endpoint, access)
    }

    /// Brings this rank's writes to shared pages to their homes, as a layer's own unlock must first.
    pub fn release_pages(self, context: &Context) {
        context.state(self.key).into_iter().for_each(Shared::release_pages);
    }

    /// Has this rank see what others have [released](Self::release_pages), as a layer's own lock must once it
    /// is held.
    pub fn acquire_pages(self, context: &Context) {
        context.state(self.key).into_iter().for_each(Shared::acquire_pages);
    }

    /// Starts completing the accesses that have been made to `rank`. Returns `None` if all are done.
    #[inline]
    pub fn mark(self, endpoint: &mut Endpoint, rank: usize) -> Result<Option<Mark>> {
        let size = self.job(endpoint)?.size();
        if rank >= size {
            return Err(crate::job::Error::NoSuchRank { rank, size }.into());
        }
        self.ping(endpoint, rank)?;
        let busy = endpoint[self.key].targets.get(rank).filter(|it| !it.awaited.is_empty());
        let Some(answers) = busy.map(|it| it.answered + it.awaited.len() as u64) else {
            return endpoint[self.key].report(PLAIN).map(|()| None);
        };
        Ok(Some(Mark { key: self.key, rank, answers }))
    }
}

impl Mark {
    /// Whether those accesses are done. It fails as [`Memory::quiet`] does.
    #[inline]
    pub fn is_reached(self, context: &mut Context) -> Result<bool> {
        let shared = context.state_mut(self.key)?;
        if shared.targets[self.rank].answered < self.answers {
            return Ok(false);
        }
        shared.report(PLAIN).map(|()| true)
    }
}
