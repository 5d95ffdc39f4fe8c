//! One direction between two neighbours: a ring of 64-byte slots, in which an entry takes one or
//! more in a row.
//!
//! The first word of an entry has a stamp that differs from lap to lap. The reader watches that
//! word, so a short entry crosses in one cache line, with no separate index to fetch. Each side
//! keeps its own position, and only compares what the other wrote against it.

use std::sync::atomic::{AtomicU64, Ordering, fence};

pub(super) const SLOT_WORDS: usize = 8;
pub(super) const MAX_RING_WORDS: usize = 256 * SLOT_WORDS;

// The first word of an entry: 8 bits of stamp, 8 for its count of slots, and 48 of tag.
const COUNT_SHIFT: u32 = 8;
const TAG_SHIFT: u32 = 16;
/// The tag of an entry that fills the slots at the end, which are too few for the next one.
const FILLER: u64 = 0;

// How the reader attends to a ring. In a ring whose memory has been given back, this word is 0.
const DORMANT: u64 = 0;
const WATCHING: u64 = 1;
const ASLEEP: u64 = 2;

type Line = [AtomicU64; SLOT_WORDS];

/// A ring's memory. Only the reader writes the lines before and after the slots.
#[derive(Clone, Copy)]
pub(super) struct Ring<'a> {
    read_position: &'a AtomicU64,
    slots: &'a [Line],
    attention: &'a AtomicU64,
    /// Set once the reader has mapped the writer's [blocks](super::blocks).
    pub reader_has_blocks: &'a AtomicU64,
}

impl<'a> Ring<'a> {
    #[inline(always)]
    pub fn new(words: &'a [AtomicU64]) -> Self {
        let [first, slots @ .., last]: &[Line] = words.as_chunks().0 else {
            unreachable!("a ring is at least a page")
        };
        let read_position = &first[0];
        let [attention, reader_has_blocks, ..] = last;
        Self { read_position, slots, attention, reader_has_blocks }
    }

    /// The most words that an entry may have, so that several fit.
    #[inline(always)]
    pub fn max_entry_words(self) -> usize {
        self.slots.len() / 4 * SLOT_WORDS
    }

    /// Whether the reader must be woken for what has been written. It says so once per sleep.
    #[inline(always)]
    pub fn must_wake(self) -> bool {
        fence(Ordering::SeqCst);
        self.attention.load(Ordering::Relaxed) != WATCHING
            && self.attention.swap(WATCHING, Ordering::Relaxed) != WATCHING
    }

    /// For a writer that has failed to wake the reader.
    #[cold]
    pub fn wake_at_next_write(self) {
        self.attention.store(ASLEEP, Ordering::Relaxed);
    }

    /// Whether the reader will leave the ring alone until it is woken.
    pub fn is_dormant(self) -> bool {
        self.attention.load(Ordering::Relaxed) == DORMANT
    }
}

/// Where one side's next entry begins.
#[derive(Default)]
struct Cursor {
    /// How many slots it has passed in all.
    position: u64,
    slot: usize,
    is_odd_lap: bool,
}

impl Cursor {
    #[inline(always)]
    fn stamp(&self) -> u8 {
        1 + u8::from(self.is_odd_lap)
    }

    #[inline(always)]
    fn advance(&mut self, ring: Ring<'_>, slots: usize) {
        self.position += slots as u64;
        self.slot += slots;
        if self.slot == ring.slots.len() {
            self.slot = 0;
            self.is_odd_lap = !self.is_odd_lap;
        }
    }
}

pub(super) struct Writer {
    next: Cursor,
    /// Where the reader was when we last looked.
    read: u64,
    /// The slots that were last in the middle of an entry, and so could look like the start of one.
    is_unstamped: [bool; MAX_RING_WORDS / SLOT_WORDS],
}

impl Writer {
    pub fn new() -> Self {
        Self { next: Cursor::default(), read: 0, is_unstamped: [false; _] }
    }

    /// Where the last entry ends.
    #[inline]
    pub fn position(&self) -> u64 {
        self.next.position
    }

    /// Whether the reader is done with everything before `position`.
    #[inline(always)]
    pub fn is_read(&mut self, ring: Ring<'_>, position: u64) -> bool {
        if self.read < position {
            let claimed = ring.read_position.load(Ordering::Acquire);
            self.read = claimed.clamp(self.read, self.next.position);
        }
        self.read >= position
    }

    /// Writes an entry of `words`, unless that would leave fewer than `spare_slots`. Its first word
    /// holds `tag`, which is not 0, and `fill` writes the others.
    #[inline(always)]
    pub fn write(
        &mut self,
        ring: Ring<'_>,
        (tag, words): (u64, usize),
        spare_slots: usize,
        fill: impl FnOnce(&[AtomicU64]),
    ) -> bool {
        debug_assert!(tag != FILLER && tag >> 48 == 0 && words <= ring.max_entry_words());
        let slots = words.div_ceil(SLOT_WORDS);
        let left = ring.slots.len() - self.next.slot;
        let filler = if slots > left { left } else { 0 };
        // The slot after the entry must be free too, as it may have to be cleared.
        let end = self.next.position + (filler + slots + 1 + spare_slots) as u64;
        if !self.is_read(ring, end.saturating_sub(ring.slots.len() as u64)) {
            return false;
        } else if filler > 0 {
            self.publish(ring, FILLER, filler);
        }
        fill(&ring.slots[self.next.slot..][..slots].as_flattened()[1..]);
        self.publish(ring, tag, slots);
        true
    }

    #[inline(always)]
    fn publish(&mut self, ring: Ring<'_>, tag: u64, slots: usize) {
        let word = tag << TAG_SHIFT | (slots as u64) << COUNT_SHIFT | u64::from(self.next.stamp());
        let first = self.next.slot;
        self.is_unstamped[first + 1..first + slots].fill(true);
        self.next.advance(ring, slots);
        if std::mem::take(&mut self.is_unstamped[self.next.slot]) {
            ring.slots[self.next.slot][0].store(0, Ordering::Relaxed);
        }
        ring.slots[first][0].store(word, Ordering::Release);
    }
}

#[derive(Default)]
pub(super) struct Reader {
    next: Cursor,
}

/// An entry that has been read. Its slots are the reader's until it [releases](Reader::release)
/// them.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub tag: u64,
    slot: u16,
    slots: u16,
}

impl Entry {
    /// The words after the first.
    #[inline(always)]
    pub fn words(self, ring: Ring<'_>) -> &[AtomicU64] {
        &ring.slots[self.slot.into()..][..self.slots.into()].as_flattened()[1..]
    }
}

/// The neighbour has written what no correct one does.
#[derive(Debug)]
pub(super) struct Corrupt;

impl Reader {
    /// The first word of the next entry, if that has been written.
    #[inline(always)]
    fn first_word(&self, ring: Ring<'_>) -> Option<u64> {
        let word = ring.slots[self.next.slot][0].load(Ordering::Acquire);
        (word as u8 == self.next.stamp()).then_some(word)
    }

    #[inline(always)]
    pub fn has_entry(&self, ring: Ring<'_>) -> bool {
        self.first_word(ring).is_some()
    }

    #[inline(always)]
    pub fn read(&mut self, ring: Ring<'_>) -> Result<Option<Entry>, Corrupt> {
        // A filler ends at the first slot, where no other can begin.
        for _ in 0..2 {
            let Some(word) = self.first_word(ring) else { return Ok(None) };
            let slot = self.next.slot;
            let slots = usize::from((word >> COUNT_SHIFT) as u8);
            if slots == 0 || slots > ring.slots.len() - slot {
                break;
            }
            self.next.advance(ring, slots);
            if word >> TAG_SHIFT != FILLER {
                let tag = word >> TAG_SHIFT;
                return Ok(Some(Entry { tag, slot: slot as u16, slots: slots as u16 }));
            }
        }
        Err(Corrupt)
    }

    /// Lets the writer use again all that has been read, and the blocks that it names.
    #[inline(always)]
    pub fn release(&self, ring: Ring<'_>) {
        ring.read_position.store(self.next.position, Ordering::Release);
    }

    /// Asks to be woken by the next write, and returns false if there is something to read already.
    pub fn may_sleep(&self, ring: Ring<'_>) -> bool {
        self.look_away(ring, ASLEEP)
    }

    /// As [`Self::may_sleep`], and the writer may give back the ring's memory meanwhile.
    pub fn may_lie_dormant(&self, ring: Ring<'_>) -> bool {
        self.look_away(ring, DORMANT)
    }

    fn look_away(&self, ring: Ring<'_>, attention: u64) -> bool {
        ring.attention.store(attention, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        !self.has_entry(ring)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn entries_cross_whole_and_in_order_even_if_their_words_look_like_stamps() {
        for ring_words in [MAX_RING_WORDS / 4, MAX_RING_WORDS] {
            let memory = Vec::from_iter((0..ring_words).map(|_| AtomicU64::new(0)));
            let (ring, mut rng) = (Ring::new(&memory), fastrand::Rng::with_seed(1));
            let (mut writer, mut reader) = (Writer::new(), Reader::default());
            let (mut sent, mut refused) = (VecDeque::new(), 0);
            for tag in 1..100_000 {
                if rng.bool() {
                    let words = 1 + (rng.usize(..ring.max_entry_words()) >> rng.u8(..8));
                    let word = tag << TAG_SHIFT | 1 << COUNT_SHIFT | rng.u64(1..=2);
                    let fill = |to: &[AtomicU64]| {
                        to.iter().for_each(|it| it.store(word, Ordering::Relaxed))
                    };
                    match writer.write(ring, (tag, words), rng.usize(..4), fill) {
                        true => sent.push_back((tag, vec![word; words.next_multiple_of(8) - 1])),
                        false => refused += 1,
                    }
                } else if sent.is_empty() && rng.u8(..8) == 0 {
                    // This is what giving the memory back does.
                    if writer.is_read(ring, writer.position()) {
                        memory.iter().for_each(|word| word.store(0, Ordering::Relaxed));
                        assert!(ring.is_dormant() && ring.must_wake() && !ring.must_wake());
                    }
                } else {
                    let read = reader.read(ring).unwrap().map(|entry| {
                        let words = entry.words(ring).iter().map(|it| it.load(Ordering::Relaxed));
                        (entry.tag, Vec::from_iter(words))
                    });
                    assert_eq!(read, sent.pop_front());
                    reader.release(ring);
                }
            }
            assert!((100..20_000).contains(&refused), "{refused}");
        }
    }
}
