//! Regions and spread arrays, and their collective allocation.

use std::any::{TypeId, type_name};
use std::marker::PhantomData;

use bytemuck::Pod;

use super::Memory;
use super::access::PIECE_BYTES;
use super::error::{Error, Result};
use super::heap::Part;
use super::pointer::GlobalPtr;
use super::shared::Shared;
use crate::{Context, Endpoint, RequestId, State, job};

/// An array of `T` at every rank, from [`Memory::allocate`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region<T> {
    key: State<Shared>,
    number: u32,
    rank: usize,
    element: PhantomData<T>,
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
    /// [`Error::Freed`], or [`Error::OutOfRange`] if they are the same region.
    pub fn local_pair<U: Pod>(
        self,
        context: &mut Context,
        other: Region<U>,
    ) -> Result<(&mut [T], &mut [U])> {
        if self.number == other.number {
            return Err(Error::OutOfRange("a region cannot be borrowed twice".into()));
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

/// How a [`Spread`] array's elements are dealt to ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// One at a time, in turn.
    Cyclic,
    /// One run for each rank, all as long but the last ones.
    Blocked,
    /// This many at a time, in turn. 0 counts as 1.
    BlockCyclic(usize),
}

/// One array whose elements are dealt over all ranks, from [`Memory::spread`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spread<T> {
    region: Region<T>,
    length: usize,
    block: usize,
    ranks: usize,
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

    /// The region that holds the array, as to [free](Memory::free) it.
    pub fn region(self) -> Region<T> {
        self.region
    }
}

/// Allocation. These are collectives of the whole job, and fail at all ranks or none.
impl Memory {
    /// Allocates a region with `length` zeroed elements at this rank. Ranks' lengths may differ.
    pub fn allocate<T: Pod>(self, endpoint: &mut Endpoint, length: usize) -> Result<Region<T>> {
        self.allocate_agreeing(endpoint, length, [0; 2])
    }

    /// Allocates an array of `length` zeroed elements in all, dealt over the ranks.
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
        let (block, ranks) = (block.max(1), job.size());
        let (blocks, rest) = (length / block, length % block);
        let whole = blocks / ranks + usize::from(job.rank() < blocks % ranks);
        let own = whole * block + if job.rank() == blocks % ranks { rest } else { 0 };
        Ok(Spread {
            region: self.allocate_agreeing(endpoint, own, [length as u64, block as u64])?,
            length,
            block,
            ranks,
        })
    }

    fn allocate_agreeing<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        length: usize,
        shape: [u64; 2],
    ) -> Result<Region<T>> {
        let job = self.job(endpoint)?;
        let type_tag = RequestId::<()>::named(type_name::<T>()).number() ^ size_of::<T>() as u32;
        let is_suitable =
            (1..=PIECE_BYTES).contains(&size_of::<T>()) && align_of::<T>() <= align_of::<u128>();
        let bytes = length.checked_mul(size_of::<T>()).filter(|_| is_suitable);
        let words = bytes
            .and_then(|bytes| bytemuck::try_zeroed_vec(bytes.div_ceil(size_of::<u128>())).ok());
        let ours = [length as u64, words.is_some().into(), type_tag.into(), shape[0], shape[1]];

        // The part is in place before this rank speaks, as others may use it once they have heard.
        let heap = &mut endpoint[self.key].heap;
        let number = heap.last_region.checked_add(1).ok_or(Error::CannotAllocate)?;
        heap.last_region = number;
        let part = |words| Part {
            words,
            type_id: TypeId::of::<T>(),
            type_tag,
            element_bytes: size_of::<T>(),
            length,
            lengths: Vec::new(),
        };
        heap.parts.extend(words.map(|words| (number, part(words))));
        let lengths = job.all_gather(endpoint, &[ours]).map_err(Error::from).and_then(|all| {
            if all.iter().any(|theirs| theirs[2..] != ours[2..]) {
                return Err(job::Error::Mismatch(
                    "they allocate different types, lengths or layouts".into(),
                )
                .into());
            }
            all.iter()
                .map(|theirs| {
                    if theirs[1] == 1 { Ok(theirs[0] as usize) } else { Err(Error::CannotAllocate) }
                })
                .collect()
        });
        let parts = &mut endpoint[self.key].heap.parts;
        let lengths = lengths.inspect_err(|_| _ = parts.remove(&number))?;
        parts.entry(number).and_modify(|part| part.lengths = lengths);
        Ok(Region { key: self.key, number, rank: job.rank(), element: PhantomData })
    }

    /// Completes all ranks' accesses, and frees a region. Its pointers then give [`Error::Freed`].
    pub fn free<T: Pod>(self, endpoint: &mut Endpoint, region: Region<T>) -> Result<()> {
        let quiet = self.quiet(endpoint);
        let all = self.job(endpoint)?.all_gather(endpoint, &[region.number])?;
        if all.iter().any(|&number| number != region.number) {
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
}
