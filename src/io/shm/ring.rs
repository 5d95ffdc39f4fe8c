//! One direction of a channel: a ring with one cell to a 64-byte slot.
//!
//! The last word of a batch's first slot is its stamp: its position and its length. The reader
//! watches that word, so a message crosses without a separate index to fetch. Each side keeps its
//! own position, and only compares what the other wrote against it.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::wire::cell::{CELL_BYTES, Cell};

const SLOTS: usize = 8192;
const SLOT_WORDS: usize = 8;
const STAMP: usize = SLOT_WORDS - 1;

// The words before the slots, in cache lines of their own.
const READ_POSITION: usize = 0;
const READER_SLEEPS: usize = 16;
const HEADER_WORDS: usize = 32;

pub(super) const RING_WORDS: usize = HEADER_WORDS + SLOTS * SLOT_WORDS;

pub(super) type Ring = [AtomicU64; RING_WORDS];

#[inline]
fn slot(ring: &Ring, position: u64) -> &[AtomicU64] {
    &ring[HEADER_WORDS + position as usize % SLOTS * SLOT_WORDS..][..SLOT_WORDS]
}

#[derive(Default)]
pub(super) struct Writer {
    position: u64,
    /// Where the reader was when we last looked.
    read: u64,
}

impl Writer {
    /// Writes all of `cells`, or returns false if there is no room.
    #[inline]
    pub fn write(&mut self, ring: &Ring, cells: &[Cell]) -> bool {
        let end = self.position + cells.len() as u64;
        if end - self.read > SLOTS as u64 {
            self.read = ring[READ_POSITION].load(Ordering::Acquire).clamp(self.read, self.position);
            if end - self.read > SLOTS as u64 {
                return false;
            }
        }
        // The first slot is written last, so that the reader does not pull it back half done.
        for (position, cell) in
            (self.position..end).zip(cells).skip(1).chain([self.position].into_iter().zip(cells))
        {
            let slot = slot(ring, position);
            for (index, word) in slot[..STAMP].iter().enumerate() {
                word.store(u64::from_ne_bytes(cell.field(offset_of(index))), Ordering::Relaxed);
            }
            let stamp =
                if position == self.position { position << 16 | cells.len() as u64 } else { 0 };
            slot[STAMP].store(stamp, Ordering::Release);
        }
        self.position = end;
        true
    }

    /// Whether the reader must be woken for what has been written. It says so once per sleep.
    #[inline]
    pub fn must_wake(ring: &Ring) -> bool {
        std::sync::atomic::fence(Ordering::SeqCst);
        ring[READER_SLEEPS].load(Ordering::Relaxed) != 0
            && ring[READER_SLEEPS].swap(0, Ordering::Relaxed) != 0
    }
}

/// The last word overlaps the one before, since 53 is not a multiple of 8.
#[inline]
fn offset_of(word: usize) -> usize {
    (8 * word).min(CELL_BYTES - 8)
}

#[derive(Default)]
pub(super) struct Reader {
    position: u64,
    published: u64,
}

impl Reader {
    /// The length of the next batch, or 0 if it has not been written.
    #[inline]
    pub fn peek(&self, ring: &Ring) -> usize {
        let stamp = slot(ring, self.position)[STAMP].load(Ordering::Acquire);
        if stamp & !0xFFFF == self.position << 16 { stamp as usize & 0xFFFF } else { 0 }
    }

    /// Has the second slot fetched together with the first, as most batches have two.
    #[inline]
    pub fn prefetch(&self, ring: &Ring) {
        std::hint::black_box(slot(ring, self.position + 1)[STAMP].load(Ordering::Relaxed));
    }

    /// Reads the next batch, which must have the length of `cells`.
    #[inline]
    pub fn read(&mut self, ring: &Ring, cells: &mut [Cell]) {
        for cell in cells {
            for (index, word) in slot(ring, self.position)[..STAMP].iter().enumerate() {
                cell.put(offset_of(index), word.load(Ordering::Relaxed).to_ne_bytes());
            }
            self.position += 1;
        }
        if self.position - self.published >= 64 {
            self.published = self.position;
            ring[READ_POSITION].store(self.position, Ordering::Release);
        }
    }

    /// Asks to be woken by the next write, and returns false if there is something to read already.
    pub fn may_sleep(&self, ring: &Ring) -> bool {
        ring[READER_SLEEPS].store(1, Ordering::Relaxed);
        std::sync::atomic::fence(Ordering::SeqCst);
        self.peek(ring) == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ring() -> Box<Ring> {
        Vec::from_iter((0..RING_WORDS).map(|_| AtomicU64::new(0))).try_into().unwrap()
    }

    #[test]
    fn batches_cross_whole_and_in_order_lap_after_lap() {
        let (ring, mut rng) = (ring(), fastrand::Rng::with_seed(1));
        let (mut writer, mut reader, mut sent, mut refused) =
            (Writer::default(), Reader::default(), std::collections::VecDeque::new(), 0);
        for _ in 0..3000 {
            let mut cells = vec![Cell([0; 53]); rng.usize(1..1200)];
            if rng.bool() {
                rng.fill(bytemuck::cast_slice_mut(&mut cells));
                if writer.write(&ring, &cells) { sent.push_back(cells) } else { refused += 1 }
            } else {
                cells.resize(reader.peek(&ring), Cell([0; 53]));
                reader.read(&ring, &mut cells);
                assert!(cells == sent.pop_front().unwrap_or_default());
            }
        }
        assert!(refused > 0);
    }

    #[test]
    fn no_word_that_the_peer_writes_moves_us_out_of_bounds() {
        let (ring, mut rng) = (ring(), fastrand::Rng::with_seed(2));
        let (mut writer, mut reader) = (Writer::default(), Reader::default());
        for _ in 0..300 {
            ring[READ_POSITION].store(rng.u64(..) >> rng.u8(..64), Ordering::Relaxed);
            slot(&ring, reader.position)[STAMP]
                .store(reader.position << 16 | rng.u64(..1 << 16), Ordering::Relaxed);
            reader.read(&ring, &mut vec![Cell([0; 53]); reader.peek(&ring)]);
            writer.write(&ring, &[Cell([0; 53]); 1000]);
            assert!(
                writer.read <= writer.position && writer.position - writer.read <= SLOTS as u64
            );
        }
    }
}
