//! The collective allocation and release of regions.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

use super::Memory;
use super::access::PIECE_BYTES;
use super::error::{Error, Result};
use super::heap::{Part, type_tag};
use super::region::{Layout, Mapped, Region, Spread};
use super::replicated::Replicated;
use super::segment::{Process, Segment};
use crate::{Endpoint, Locator, job};

/// What a rank says as it allocates. The type also tells this collective from any other.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Allocate {
    /// What all must agree on: the type, the kind of region, and a spread array's length and block.
    terms: [u64; 4],
    length: u64,
    has_memory: u64,
    locator: Locator,
}

/// As [`Allocate`], for saying that a rank has opened its neighbours' parts.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Opened(u8);

/// As [`Allocate`], for the number of a region that is freed.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Free(u32);

/// As [`Allocate`], for the length and the type of a replicated region.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Replicate {
    terms: [u64; 2],
    has_memory: u64,
}

fn disagreement() -> Error {
    job::Error::Mismatch("they allocate different types, lengths or layouts".into()).into()
}

/// Allocation. These are collectives of the whole job, and fail at all ranks or none.
impl Memory {
    /// Allocates a region with `length` zeroed elements at this rank. Ranks' lengths may differ.
    #[track_caller]
    pub fn allocate<T: Pod>(self, endpoint: &mut Endpoint, length: usize) -> Result<Region<T>> {
        self.allocate_agreeing(endpoint, length, false, [0; 2])
    }

    /// As [`allocate`](Self::allocate), for a region that ranks on one host reach directly.
    #[track_caller]
    pub fn allocate_mapped<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        length: usize,
    ) -> Result<Mapped<T>> {
        self.allocate_agreeing(endpoint, length, true, [0; 2]).map(Mapped)
    }

    /// Allocates an array of `length` zeroed elements, of which each rank has a whole copy. Dropping a
    /// copy frees it.
    #[track_caller]
    pub fn allocate_replicated<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        length: usize,
    ) -> Result<Replicated<T>> {
        let job = self.job(endpoint)?;
        let values = bytemuck::try_zeroed_vec(length).ok();
        let ours = Replicate {
            terms: [length as u64, type_tag::<T>().into()],
            has_memory: values.is_some().into(),
        };
        let all = job.all_gather(endpoint, &[ours])?;
        if all.iter().any(|theirs| theirs.terms != ours.terms) {
            return Err(disagreement());
        }
        let values = values.filter(|_| all.iter().all(|&theirs| theirs == ours));
        Ok(Replicated::new(job, values.ok_or(Error::CannotAllocate)?))
    }

    /// Allocates an array of `length` zeroed elements in all, dealt over the ranks.
    #[track_caller]
    pub fn spread<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        length: usize,
        layout: Layout,
    ) -> Result<Spread<T>> {
        let job = self.job(endpoint)?;
        let block = match layout {
            Layout::Cyclic => 1,
            Layout::Blocked => length.div_ceil(job.size()),
            Layout::BlockCyclic(block) => block.min(length),
        };
        let block = block.max(1);
        let ranks = job.size();
        let blocks = length / block;
        let rest = length % block;
        let whole = blocks / ranks + usize::from(job.rank() < blocks % ranks);
        let own = whole * block + if job.rank() == blocks % ranks { rest } else { 0 };
        Ok(Spread {
            region: self.allocate_agreeing(endpoint, own, false, [length as u64, block as u64])?,
            length,
            block,
            ranks,
        })
    }

    #[track_caller]
    fn allocate_agreeing<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        length: usize,
        is_mapped: bool,
        shape: [u64; 2],
    ) -> Result<Region<T>> {
        let job = self.job(endpoint)?;
        let type_tag = type_tag::<T>();
        let is_suitable =
            (1..=PIECE_BYTES).contains(&size_of::<T>()) && align_of::<T>() <= align_of::<u128>();
        let bytes = length.checked_mul(size_of::<T>()).filter(|_| is_suitable);
        let has_neighbours =
            is_mapped && (0..job.size()).any(|rank| job.is_neighbour(endpoint, rank));
        let mut file = None;
        let part = bytes.and_then(|bytes| {
            if !is_mapped {
                let words = bytemuck::try_zeroed_vec(bytes.div_ceil(size_of::<u128>())).ok()?;
                return Some(Part::new::<T>(length, words, None));
            }
            let segment;
            (segment, file) = Segment::new(bytes, has_neighbours)?;
            let shared_by = has_neighbours.then(Process::current);
            Some(Part { shared_by, ..Part::new::<T>(length, Vec::new(), Some(segment)) })
        });
        let locator = file.as_ref().and_then(|file| Locator::of(file).ok()).unwrap_or_default();
        let terms = [type_tag.into(), is_mapped.into(), shape[0], shape[1]];
        let ours =
            Allocate { terms, length: length as u64, has_memory: part.is_some().into(), locator };

        // The part is in place before this rank speaks, as others may use it once they have heard.
        let heap = &mut endpoint[self.key].heap;
        let number = heap.next_region().ok_or(Error::CannotAllocate)?;
        heap.parts.extend(part.map(|part| (number, part)));
        let has_memory = |theirs: &Allocate| {
            theirs.has_memory != 0 && theirs.length <= (isize::MAX as usize / size_of::<T>()) as u64
        };
        let all = job.all_gather(endpoint, &[ours]).map_err(Error::from).and_then(|all| {
            if all.iter().any(|theirs| theirs.terms != terms) {
                Err(disagreement())
            } else if !is_suitable {
                Err(Error::UnsuitableElement)
            } else if !all.iter().all(has_memory) {
                Err(Error::CannotAllocate)
            } else {
                Ok(all)
            }
        });
        let all = all.inspect_err(|_| _ = endpoint[self.key].heap.parts.remove(&number))?;
        let open = |(rank, theirs): (usize, &Allocate)| {
            job.is_neighbour(endpoint, rank)
                .then(|| Segment::open(theirs.locator, theirs.length as usize * size_of::<T>()))?
        };
        let neighbours = all.iter().enumerate().filter(|_| has_neighbours).map(open).collect();
        let lengths = all.iter().map(|theirs| theirs.length as usize).collect();
        let shared = &mut endpoint[self.key];
        shared
            .heap
            .parts
            .entry(number)
            .and_modify(|it| (it.lengths, it.neighbours) = (lengths, neighbours));
        if is_mapped {
            shared.has_mapped = true;
            // The file stays open until every neighbour has used it. A barrier would not do here, as
            // it can fail at one rank alone, for an earlier access.
            job.all_reduce(endpoint, &mut [Opened(0)], |first, _| first)
                .inspect_err(|_| _ = endpoint[self.key].heap.parts.remove(&number))?;
        }
        Ok(Region { key: self.key, number, rank: job.rank(), element: PhantomData })
    }

    /// Completes all ranks' accesses, and frees a region. Its pointers then give [`Error::Freed`].
    #[track_caller]
    pub fn free<T: Pod>(self, endpoint: &mut Endpoint, region: Region<T>) -> Result<()> {
        let quiet = self.quiet(endpoint);
        let all = self.job(endpoint)?.all_gather(endpoint, &[Free(region.number)])?;
        if all.iter().any(|theirs| theirs.0 != region.number) {
            return Err(job::Error::Mismatch("they free different regions".into()).into());
        }
        endpoint
            .state_mut(region.key)?
            .heap
            .parts
            .remove(&region.number)
            .ok_or(Error::Freed)
            .and(quiet)
    }

    /// As [`free`](Self::free), for a mapped region.
    #[track_caller]
    pub fn free_mapped<T: Pod>(self, endpoint: &mut Endpoint, region: Mapped<T>) -> Result<()> {
        self.free(endpoint, region.0)
    }
}
