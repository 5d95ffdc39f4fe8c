//! The cells that a send lane keeps. Long runs stay in the buffers that they were written in.

use std::collections::VecDeque;
use std::ops::Range;

use super::messages::{LongMessage, Messages};
use crate::wire::Piece;
use crate::wire::cell::Cell;

/// Fewer cells than this are copied, into chunks of about this size.
const SHORT_CELLS: usize = 256;
/// A buffer with more room than this is not used for copies.
const MAX_SHORT_CAPACITY: usize = 4 * SHORT_CELLS;
/// How many used buffers are kept, until the next trim.
const SPARE_CHUNKS: usize = 2;
/// The cells between two long messages take a buffer each time, so more of such tiny ones are kept.
const TINY_CAPACITY: usize = 16;
const SPARE_TINY_CHUNKS: usize = 64;

struct Chunk {
    /// How many cells were added before it. A long queue is searched by this.
    start: u64,
    content: Content,
}

enum Content {
    Cells(Vec<Cell>),
    Long(LongMessage),
}

impl Chunk {
    #[inline]
    fn cells(&self) -> usize {
        match &self.content {
            Content::Cells(cells) => cells.len(),
            Content::Long(long) => long.cells(),
        }
    }

    #[inline]
    fn end(&self) -> u64 {
        self.start + self.cells() as u64
    }
}

/// Queued cells that lie in one buffer.
pub(in crate::proto) struct Span<'a> {
    content: &'a Content,
    places: Range<usize>,
}

impl Span<'_> {
    #[inline(always)]
    pub fn read<R>(self, body: impl FnOnce(Piece<'_>) -> R) -> R {
        match self.content {
            Content::Cells(cells) => body(Piece::Cells(&cells[self.places])),
            Content::Long(long) => long.read(|piece| body(piece.slice(self.places))),
        }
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

    pub fn has_borrowed(&self) -> bool {
        self.chunks
            .iter()
            .any(|chunk| matches!(&chunk.content, Content::Long(long) if long.is_borrowed()))
    }

    /// Adds `messages`, and leaves them empty. A long run of cells is swapped for a spare buffer,
    /// not copied.
    #[inline(never)]
    pub fn append(&mut self, messages: &mut Messages) {
        let cells = &mut messages.cells;
        let mut added = 0;
        if messages.long_cells > 0 {
            for (place, long) in messages.long.drain(..) {
                self.extend(&cells[std::mem::replace(&mut added, place)..place]);
                self.push_chunk(Content::Long(long));
            }
            messages.long_cells = 0;
        }
        // A buffer that is mostly empty is copied too, as no window accounts for its spare room.
        if added > 0 || cells.len() < SHORT_CELLS || cells.len() < cells.capacity() / 4 {
            self.extend(&cells[added..]);
            return cells.clear();
        }
        let cells = std::mem::replace(cells, self.spare.pop().unwrap_or_default());
        self.push_chunk(Content::Cells(cells));
    }

    #[inline]
    fn extend(&mut self, cells: &[Cell]) {
        if !cells.is_empty() {
            self.open_chunk().extend_from_slice(cells);
            self.length += cells.len();
        }
    }

    #[inline]
    pub fn push(&mut self, cell: &Cell) {
        self.open_chunk().push(*cell);
        self.length += 1;
    }

    #[inline]
    fn open_chunk(&mut self) -> &mut Vec<Cell> {
        if !matches!(self.chunks.back().map(|last| &last.content), Some(Content::Cells(cells)) if cells.len() < SHORT_CELLS)
        {
            let is_short = |spare: &mut Vec<Cell>| spare.capacity() <= MAX_SHORT_CAPACITY;
            let cells = self.spare.pop_if(is_short).unwrap_or_default();
            self.push_chunk(Content::Cells(cells));
        }
        match self.chunks.back_mut().map(|last| &mut last.content) {
            Some(Content::Cells(cells)) => cells,
            _ => unreachable!("the last chunk is one of cells now"),
        }
    }

    fn push_chunk(&mut self, content: Content) {
        if self.length == 0 {
            self.pop_chunk();
        }
        let chunk = Chunk { start: self.dropped + self.length as u64, content };
        self.length += chunk.cells();
        self.chunks.push_back(chunk);
    }

    fn pop_chunk(&mut self) {
        if let Some(Content::Cells(mut cells)) = self.chunks.pop_front().map(|chunk| chunk.content)
        {
            let is_tiny = cells.capacity() <= TINY_CAPACITY;
            if self.spare.len() < if is_tiny { SPARE_TINY_CHUNKS } else { SPARE_CHUNKS } {
                cells.clear();
                self.spare.push(cells);
            }
        }
    }

    /// Drops the first `count` cells.
    #[inline]
    pub fn drop_front(&mut self, count: usize) {
        self.length -= count;
        self.dropped += count as u64;
        while self.chunks.front().is_some_and(|first| self.dropped >= first.end()) {
            if self.chunks.len() == 1
                && let Chunk { start, content: Content::Cells(cells) } = &mut self.chunks[0]
                && cells.capacity() <= MAX_SHORT_CAPACITY
            {
                *start = self.dropped;
                return cells.clear();
            }
            self.pop_chunk();
        }
    }

    /// The cells at the places in `range`.
    #[inline]
    pub fn spans(&self, range: Range<usize>) -> impl Iterator<Item = Span<'_>> {
        let [start, end] = [range.start, range.end].map(|place| self.dropped + place as u64);
        let first = self.chunks.partition_point(|chunk| chunk.end() <= start);
        self.chunks.range(first..).map_while(move |chunk| {
            let place = |at: u64| (at.clamp(chunk.start, chunk.end()) - chunk.start) as usize;
            let places = place(start)..place(end);
            (!places.is_empty()).then_some(Span { content: &chunk.content, places })
        })
    }

    /// Gives back the memory that is not in use.
    pub fn trim(&mut self) {
        self.spare = Vec::new();
        if self.length == 0 {
            if let Some(Content::Cells(cells)) = self.chunks.front_mut().map(|it| &mut it.content) {
                cells.shrink_to(super::IDLE_CELLS);
            }
            self.chunks.shrink_to(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pool::Pool;
    use crate::wire::cell::Kind;
    use crate::wire::push_message;

    fn cells_of(piece: Piece<'_>) -> Vec<Cell> {
        let mut cells = Vec::new();
        match piece {
            Piece::Cells(all) => cells.extend(all),
            Piece::Fragment(it) => {
                let (continued, last) = it.payloads();
                cells.extend(
                    continued.iter().map(|part| Cell::full(it.kind, it.handler, part, false)),
                );
                last.into_iter()
                    .for_each(|last| push_message(&mut cells, it.kind, it.handler, last));
            }
        }
        cells
    }

    #[test]
    fn agrees_with_a_plain_queue_of_cells_and_holds_little_more() {
        let (mut rng, pool) = (fastrand::Rng::with_seed(1), Pool::default());
        let (mut queue, mut plain, mut messages) =
            (Queue::default(), Vec::new(), Messages::default());
        for _ in 0..5000 {
            let count = rng.usize(1..2000) >> rng.u8(..10);
            if plain.len() > 4096 || rng.bool() {
                queue.drop_front(count.min(plain.len()));
                plain.drain(..count.min(plain.len()));
            } else {
                for handler in 0..=count as u32 {
                    let is_long = count < 20 && rng.bool();
                    let mut bytes = vec![0; if is_long { rng.usize(401..2000) } else { 8 }];
                    rng.fill(&mut bytes);
                    push_message(&mut plain, Kind::Reply, handler, &bytes);
                    if is_long {
                        messages.push_long(
                            Kind::Reply,
                            handler,
                            crate::pool::Buffer::Owned(bytes),
                            &pool,
                        );
                    } else {
                        push_message(&mut messages.cells, Kind::Reply, handler, &bytes);
                    }
                }
                queue.append(&mut messages);
            }
            assert_eq!((queue.len(), messages.len()), (plain.len(), 0));
            let start = rng.usize(..=queue.len());
            let range = start..rng.usize(start..=plain.len());
            assert!(
                queue
                    .spans(range.clone())
                    .flat_map(|span| span.read(cells_of))
                    .eq(plain[range].iter().copied())
            );
            let held = queue.chunks.iter().map(|chunk| match &chunk.content {
                Content::Cells(cells) => cells.capacity(),
                Content::Long(long) => long.cells(),
            });
            let dropped = queue.chunks.front().map_or(0, |first| queue.dropped - first.start);
            assert!(held.sum::<usize>() <= 4 * (dropped as usize + plain.len()) + 16 * SHORT_CELLS);
        }
    }
}
