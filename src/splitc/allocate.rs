//! The collective allocation and release of regions.

use std::any::{TypeId, type_name};
use std::marker::PhantomData;

use bytemuck::Pod;

use super::Memory;
use super::access::PIECE_BYTES;
use super::error::{Error, Result};
use super::heap::Part;
use super::region::{Layout, Region, Spread};
use crate::{Endpoint, RequestId, job};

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
            if !is_suitable {
                return Err(Error::UnsuitableElement);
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
