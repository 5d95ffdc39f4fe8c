//! Arrays of which each rank has a whole copy.

use std::ops::{Deref, DerefMut, Range};

use bytemuck::Pod;

use super::error::{Error, Result};
use crate::Endpoint;
use crate::job::Job;

/// This rank's copy of an array, from [`Memory::allocate_replicated`](super::Memory::allocate_replicated).
///
/// It dereferences to a slice, and does not borrow the endpoint. The copies drift apart until a merge, which is a
/// collective, makes them the same again.
#[derive(Clone, Debug)]
pub struct Replicated<T> {
    job: Job,
    values: Vec<T>,
    /// How many elements each rank owns, in order.
    counts: Vec<usize>,
}

impl<T: Pod> Replicated<T> {
    pub(super) fn new(job: Job, values: Vec<T>) -> Self {
        let even = values.len() / job.size();
        let rest = values.len() % job.size();
        let counts = (0..job.size()).map(|rank| even + usize::from(rank < rest)).collect();
        Self { job, values, counts }
    }

    /// The indices that this rank owns. At first the array is divided evenly, in rank order.
    pub fn owned(&self) -> Range<usize> {
        let start = self.counts[..self.job.rank()].iter().sum();
        start..start + self.counts[self.job.rank()]
    }

    /// Makes rank `r` the owner of the next `counts[r]` elements, in rank order. All ranks must give the
    /// same counts.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] unless there is a count for each rank, and they cover the array.
    pub fn set_owners(&mut self, counts: &[usize]) -> Result<()> {
        let total = counts.iter().copied().fold(0, usize::saturating_add);
        let ranks = self.job.size();
        if (counts.len(), total) != (ranks, self.len()) {
            let given = counts.len();
            let length = self.len();
            return Err(Error::InvalidArgument(format!(
                "{given} counts that add up to {total} were given for {ranks} ranks and {length} elements"
            )));
        }
        self.counts.copy_from_slice(counts);
        Ok(())
    }

    /// Copies the elements that each rank [owns](Self::owned) to all other ranks.
    ///
    /// # Errors
    /// As for any collective.
    #[track_caller]
    pub fn merge_by_owner(&mut self, endpoint: &mut Endpoint) -> Result<()> {
        Ok(self.job.all_gather_parts_into(endpoint, &mut self.values, &self.counts)?)
    }

    /// Makes each element the combination of all its copies, as in [`all_reduce`](crate::job::Team::all_reduce).
    ///
    /// # Errors
    /// As for any collective.
    #[track_caller]
    pub fn merge_by(&mut self, endpoint: &mut Endpoint, op: impl Fn(T, T) -> T) -> Result<()> {
        Ok(self.job.all_reduce(endpoint, &mut self.values, op)?)
    }
}

impl<T> Deref for Replicated<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        &self.values
    }
}

impl<T> DerefMut for Replicated<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.values
    }
}
