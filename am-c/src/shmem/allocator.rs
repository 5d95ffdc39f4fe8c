//! Dealing out the symmetric heap. Every PE makes the same calls, and so gets the same offsets.

use std::collections::{BTreeMap, BTreeSet};

/// Blocks are multiples of this, which suits every C type.
const GRAIN: usize = 16;

#[derive(Default)]
pub struct Allocator {
    /// The lengths of the blocks by their offsets.
    used: BTreeMap<usize, usize>,
    free: BTreeMap<usize, usize>,
    /// The free ones again, by length and then offset.
    by_length: BTreeSet<(usize, usize)>,
}

impl Allocator {
    pub fn new(bytes: usize) -> Self {
        let mut allocator = Self::default();
        allocator.add_free(0, bytes);
        allocator
    }

    fn add_free(&mut self, offset: usize, length: usize) {
        if length > 0 {
            self.free.insert(offset, length);
            self.by_length.insert((length, offset));
        }
    }

    fn take_free(&mut self, offset: usize) -> usize {
        let length = self.free.remove(&offset).unwrap_or(0);
        self.by_length.remove(&(length, offset));
        length
    }

    /// Takes `length` bytes at `offset`, if they are free.
    fn claim(&mut self, offset: usize, length: usize) -> Option<usize> {
        let (&start, &room) = self.free.range(..=offset).next_back()?;
        let left = (start + room).checked_sub(offset.checked_add(length)?)?;
        self.take_free(start);
        self.add_free(start, offset - start);
        self.add_free(offset + length, left);
        self.used.insert(offset, length);
        Some(offset)
    }

    /// Takes the smallest free block that has room.
    pub fn allocate(&mut self, bytes: usize, alignment: usize) -> Option<usize> {
        let length = bytes.checked_next_multiple_of(GRAIN)?;
        let aligned = |&(room, start): &(usize, usize)| {
            Some(start.next_multiple_of(alignment)).filter(|offset| offset + length <= start + room)
        };
        let roomy =
            self.by_length.range((length.saturating_add(alignment.saturating_sub(GRAIN)), 0)..);
        let offset = roomy.take(1).chain(self.by_length.range((length, 0)..)).find_map(aligned)?;
        self.claim(offset, length)
    }

    /// Frees the block at `offset`, and returns its length.
    pub fn free(&mut self, offset: usize) -> Option<usize> {
        let length = self.used.remove(&offset)?;
        let before =
            self.free.range(..offset).next_back().filter(|(start, room)| *start + *room == offset);
        let start = before.map_or(offset, |(&start, _)| start);
        let joined = self.take_free(start) + length + self.take_free(offset + length);
        self.add_free(start, joined);
        Some(length)
    }

    /// Gives the block at `offset` another size. Returns its old length and, unless there is no room,
    /// its new offset. The two places can overlap.
    pub fn resize(&mut self, offset: usize, bytes: usize) -> Option<(usize, Option<usize>)> {
        let length = self.free(offset)?;
        let in_place =
            bytes.checked_next_multiple_of(GRAIN).and_then(|length| self.claim(offset, length));
        let moved = in_place.or_else(|| self.allocate(bytes, GRAIN));
        if moved.is_none() {
            self.claim(offset, length);
        }
        Some((length, moved))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_aligned_never_overlap_and_all_come_back() {
        const BYTES: usize = 1 << 20;
        let (mut heap, mut rng) = (Allocator::new(BYTES), fastrand::Rng::with_seed(1));
        let (mut blocks, mut refusals) = (Vec::<(usize, usize)>::new(), 0);
        for _ in 0..5000 {
            let (bytes, alignment) =
                (1 + (rng.usize(..BYTES / 4) >> rng.u8(..16)), 1 << rng.u8(..14));
            let old = (!blocks.is_empty() && rng.bool())
                .then(|| blocks.swap_remove(rng.usize(..blocks.len())));
            let new = match old {
                Some((offset, _)) if rng.bool() => heap.free(offset).and(None),
                Some(old) => {
                    Some(heap.resize(old.0, bytes).unwrap().1.map_or(old, |it| (it, bytes)))
                }
                None => {
                    let offset = heap.allocate(bytes, alignment);
                    refusals += usize::from(offset.is_none());
                    offset
                        .inspect(|it| assert_eq!(it % alignment.max(GRAIN), 0))
                        .map(|it| (it, bytes))
                }
            };
            if let Some((start, length)) = new {
                assert!(
                    start + length <= BYTES
                        && blocks.iter().all(|it| it.0 >= start + length || start >= it.0 + it.1)
                );
                blocks.push((start, length));
            }
        }
        assert!(
            refusals > 0
                && blocks.iter().all(|it| heap.free(it.0).is_some() && heap.free(it.0).is_none())
        );
        assert_eq!((heap.allocate(usize::MAX, 1), heap.allocate(BYTES, 4096)), (None, Some(0)));
    }
}
