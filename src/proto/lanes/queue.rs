//! The cells that a send lane keeps. Long runs stay in the buffers that they were written in.

use std::collections::VecDeque;
use std::ops::Range;

use crate::wire::cell::Cell;

/// Fewer cells than this are copied, into chunks of about this size.
const SHORT_CELLS: usize = 256;
/// A buffer with more room than this is not used for copies.
const MAX_SHORT_CAPACITY: usize = 4 * SHORT_CELLS;
/// How many used buffers are kept, until the next trim.
const SPARE_CHUNKS: usize = 2;

struct Chunk {
    /// How many cells were added before it. A long queue is searched by this.
    start: u64,
    cells: Vec<Cell>,
}

impl Chunk {
    #[inline]
    fn end(&self) -> u64 {
        self.start + self.cells.len() as u64
    }
}

#[derive(Default)]
pub(super) struct Queue {
    /// No chunk is empty, except that the only one may be, while it waits for more cells.
    chunks: VecDeque<Chunk>,
    /// How many cells have ever been dropped.
    dropped: u64,
    length: usize,
    spare: Vec<Vec<Cell>>,
}

impl Queue {
    #[inline]
    pub fn len(&self) -> usize {
        self.length
    }

    /// Adds `cells`, and leaves that vector empty. A long one is swapped for a spare, not copied.
    #[inline(never)]
    pub fn append(&mut self, cells: &mut Vec<Cell>) {
        // A buffer that is mostly empty is copied too, as no window accounts for its spare room.
        if cells.len() < SHORT_CELLS || cells.len() < cells.capacity() / 4 {
            self.open_chunk().extend_from_slice(cells);
            self.length += cells.len();
            return cells.clear();
        }
        if self.length == 0 {
            self.chunks.clear();
        }
        let start = self.dropped + self.length as u64;
        self.length += cells.len();
        let cells = std::mem::replace(cells, self.spare.pop().unwrap_or_default());
        self.chunks.push_back(Chunk { start, cells });
    }

    #[inline]
    pub fn push(&mut self, cell: &Cell) {
        self.open_chunk().push(*cell);
        self.length += 1;
    }

    #[inline]
    fn open_chunk(&mut self) -> &mut Vec<Cell> {
        if self.chunks.back().is_none_or(|last| last.cells.len() >= SHORT_CELLS) {
            let is_short = |spare: &mut Vec<Cell>| spare.capacity() <= MAX_SHORT_CAPACITY;
            let cells = self.spare.pop_if(is_short).unwrap_or_default();
            self.chunks.push_back(Chunk { start: self.dropped + self.length as u64, cells });
        }
        let last = self.chunks.len() - 1;
        &mut self.chunks[last].cells
    }

    /// Drops the first `count` cells.
    #[inline]
    pub fn drop_front(&mut self, count: usize) {
        self.length -= count;
        self.dropped += count as u64;
        while let Some(first) = self.chunks.front_mut()
            && self.dropped >= first.end()
        {
            let is_short = first.cells.capacity() <= MAX_SHORT_CAPACITY;
            first.cells.clear();
            first.start = self.dropped;
            if self.chunks.len() == 1 && is_short {
                return;
            }
            let first = self.chunks.pop_front();
            if self.spare.len() < SPARE_CHUNKS {
                self.spare.extend(first.map(|chunk| chunk.cells));
            }
        }
    }

    /// The cells at the places in `range`, piece by piece.
    #[inline]
    pub fn pieces(&self, range: Range<usize>) -> impl Iterator<Item = &[Cell]> {
        let [start, end] = [range.start, range.end].map(|place| self.dropped + place as u64);
        let first = self.chunks.partition_point(|chunk| chunk.end() <= start);
        let pieces = self.chunks.range(first..).map_while(move |chunk| {
            let place = |at: u64| (at.clamp(chunk.start, chunk.end()) - chunk.start) as usize;
            (chunk.start < end).then(|| &chunk.cells[place(start)..place(end)])
        });
        pieces.filter(|piece| !piece.is_empty())
    }

    /// Gives back the memory that is not in use.
    pub fn trim(&mut self) {
        self.spare = Vec::new();
        if self.length == 0 {
            self.chunks.iter_mut().for_each(|chunk| chunk.cells.shrink_to(super::IDLE_CELLS));
            self.chunks.shrink_to(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_plain_queue_and_holds_little_more() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut queue, mut plain, mut cells) = (Queue::default(), VecDeque::new(), Vec::new());
        for _ in 0..5000 {
            let count = rng.usize(1..2000) >> rng.u8(..10);
            if plain.len() > 4096 || rng.bool() {
                queue.drop_front(count.min(plain.len()));
                plain.drain(..count.min(plain.len()));
            } else {
                cells.extend((0..count.max(1)).map(|_| Cell([rng.u8(..); 53])));
                plain.extend(cells.iter().copied());
                queue.append(&mut cells);
            }
            let start = rng.usize(..=queue.len());
            let range = start..rng.usize(start..=plain.len());
            assert!(queue.pieces(range.clone()).flatten().eq(plain.range(range)));
            let held: usize = queue.chunks.iter().map(|chunk| chunk.cells.capacity()).sum();
            let dropped = queue.chunks.front().map_or(0, |first| queue.dropped - first.start);
            assert!(held <= 4 * (dropped as usize + plain.len()) + 8 * SHORT_CELLS);
        }
    }
}
