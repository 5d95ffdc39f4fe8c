//! Buffers that are kept for the next long message, but not for long.
//!
//! Fresh pages cost more than the copy into them, so a stream of long messages must reuse its
//! buffers. The pool has a lock of its own, so the keeper can free them whatever the program does.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use bytes::Bytes;

use crate::borrowed::Source;
use crate::unwind::{lock, shielded, try_lock};

/// The pool holds this much, and beyond that a few of the buffer that it is offered.
const USUAL_BYTES: usize = 16 << 20;
const LARGE_BUFFERS: usize = 4;
/// A buffer is freed when this many of the keeper's visits have found it unused: after a second.
const MAX_IDLE_VISITS: u64 = 40;
/// Buffers are sorted by size, into this many classes for each doubling.
const CLASSES_PER_DOUBLING: usize = 4;
const MIN_BYTES: usize = 256;

/// The spare buffers of one endpoint. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct Pool(Arc<Shared>);

#[derive(Default)]
struct Shared {
    spares: Mutex<Spares>,
    /// The program's shared buffers that have been sent, and whether there are any.
    retired: Mutex<Vec<Bytes>>,
    has_retired: AtomicBool,
}

/// The bytes of a long message.
#[derive(Debug)]
pub enum Buffer {
    Owned(Vec<u8>),
    Shared(Bytes),
    Borrowed(Source),
}

impl Buffer {
    #[inline(always)]
    pub fn read<R>(&self, body: impl FnOnce(&[u8]) -> R) -> R {
        let locked;
        body(match self {
            Self::Owned(bytes) => bytes,
            Self::Shared(bytes) => bytes,
            Self::Borrowed(source) => {
                locked = lock(source);
                &locked
            }
        })
    }
}

#[derive(Default)]
struct Spares {
    /// The empty buffers of each class, oldest first, each with the count of visits when it came.
    classes: Vec<Vec<(Vec<u8>, u64)>>,
    bytes: usize,
    visits: u64,
}

/// The largest class whose buffers have no more than `bytes`.
#[inline]
fn class_of(bytes: usize) -> usize {
    let doublings = (bytes / MIN_BYTES).ilog2();
    let steps = (bytes >> doublings) / (MIN_BYTES / CLASSES_PER_DOUBLING);
    doublings as usize * CLASSES_PER_DOUBLING + steps - CLASSES_PER_DOUBLING
}

impl Pool {
    /// The size of the smallest class whose buffers all have room for `bytes`.
    #[inline]
    pub fn rounded_up(bytes: usize) -> usize {
        let bytes = bytes.max(MIN_BYTES);
        bytes.next_multiple_of((1 << bytes.ilog2()) / CLASSES_PER_DOUBLING)
    }

    /// An empty buffer with room for `bytes`.
    #[inline]
    pub fn take(&self, bytes: usize) -> Vec<u8> {
        self.reuse(bytes).unwrap_or_else(|| Vec::with_capacity(Self::rounded_up(bytes)))
    }

    /// As [`Self::take`], if there is a spare that is not several times too large.
    #[inline]
    pub fn reuse(&self, bytes: usize) -> Option<Vec<u8>> {
        self.find(bytes, CLASSES_PER_DOUBLING + 1)
    }

    /// The smallest spare with room for `bytes`.
    pub fn reuse_at_least(&self, bytes: usize) -> Option<Vec<u8>> {
        self.find(bytes, usize::MAX)
    }

    fn find(&self, bytes: usize, classes: usize) -> Option<Vec<u8>> {
        let mut spares = lock(&self.0.spares);
        let fitting = spares.classes.iter_mut().skip(class_of(Self::rounded_up(bytes)));
        let (buffer, _) = fitting.take(classes).find_map(Vec::pop)?;
        spares.bytes -= buffer.capacity();
        Some(buffer)
    }

    /// Keeps the memory of `buffer`, if there is room for it.
    #[inline]
    pub fn put(&self, buffer: Vec<u8>) {
        if buffer.capacity() >= MIN_BYTES {
            self.keep(buffer);
        }
    }

    /// Takes a buffer that has been sent. Dropping a shared one can run the program's code, which must not
    /// happen under the engine's lock. So that waits for [`Self::drop_retired`].
    #[inline]
    pub fn retire(&self, buffer: Buffer) {
        match buffer {
            Buffer::Owned(bytes) => self.put(bytes),
            Buffer::Borrowed(_) => {}
            Buffer::Shared(bytes) => {
                lock(&self.0.retired).push(bytes);
                self.0.has_retired.store(true, Ordering::Release);
            }
        }
    }

    #[inline(always)]
    pub fn drop_retired(&self) {
        if self.0.has_retired.load(Ordering::Relaxed) {
            self.drop_each_retired();
        }
    }

    #[cold]
    fn drop_each_retired(&self) {
        self.0.has_retired.swap(false, Ordering::AcqRel);
        let retired = std::mem::take(&mut *lock(&self.0.retired));
        for bytes in retired {
            shielded(|| drop(bytes));
        }
    }

    fn keep(&self, mut buffer: Vec<u8>) {
        let bytes = buffer.capacity();
        let mut spares = lock(&self.0.spares);
        let class = class_of(bytes);
        let visits = spares.visits;
        // Smaller ones make way. Otherwise those that a message outgrows for want of a large one
        // would fill the pool, and keep that out for good.
        while spares.bytes >= bytes.saturating_mul(LARGE_BUFFERS).max(USUAL_BYTES) {
            let mut smaller = spares.classes.iter_mut().take(class);
            let Some((evicted, _)) = smaller.find_map(Vec::pop) else { return };
            spares.bytes -= evicted.capacity();
        }
        if spares.classes.len() <= class {
            spares.classes.resize_with(class + 1, Vec::new);
        }
        buffer.clear();
        spares.classes[class].push((buffer, visits));
        spares.bytes += bytes;
    }

    /// Frees the buffers that have been idle for too long. The keeper calls this at each visit.
    pub fn on_visit(&self) {
        // If the program has the lock, the pool is in use.
        let Some(mut spares) = try_lock(&self.0.spares) else { return };
        let Spares { classes, bytes, visits } = &mut *spares;
        *visits += 1;
        for class in classes {
            let idle = class.partition_point(|(_, since)| *visits - since >= MAX_IDLE_VISITS);
            class.drain(..idle).for_each(|(buffer, _)| *bytes -= buffer.capacity());
            class.shrink_to(4 * class.len() + 4);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_reused_only_for_a_need_near_its_size_and_only_for_a_while() {
        let pool = Pool::default();
        for bytes in (0..30).flat_map(|shift| [1, 3, 257].map(|odd| (odd << shift) % 50_000_000)) {
            let buffer = pool.take(bytes);
            assert!((bytes..=MIN_BYTES.max(bytes * 5 / 4)).contains(&buffer.capacity()));
            let address = buffer.as_ptr();
            pool.put(buffer);
            (1..MAX_IDLE_VISITS).for_each(|_| pool.on_visit());
            assert!(bytes < 4 * MIN_BYTES || pool.reuse(bytes / 4).is_none());
            let buffer = pool.reuse(bytes).unwrap();
            assert_eq!(buffer.as_ptr(), address);

            pool.put(buffer);
            (0..MAX_IDLE_VISITS).for_each(|_| pool.on_visit());
            assert_eq!((pool.reuse(bytes), lock(&pool.0.spares).bytes), (None, 0));
        }
    }

    #[test]
    fn buffers_that_nobody_takes_do_not_pile_up() {
        for (bytes, kept) in [(1 << 20, 16), (32 << 20, 4)] {
            let pool = Pool::default();
            (0..100).for_each(|_| pool.put(Vec::with_capacity(bytes)));
            assert_eq!(std::iter::from_fn(|| pool.reuse(bytes)).count(), kept);
        }
    }

    #[test]
    fn a_pool_that_is_full_of_small_buffers_makes_way_for_a_large_one() {
        let pool = Pool::default();
        (0..2000).for_each(|_| pool.put(Vec::with_capacity(16 << 10)));
        pool.put(Vec::with_capacity(1 << 20));
        assert!(
            lock(&pool.0.spares).bytes <= USUAL_BYTES + (1 << 20) && pool.reuse(1 << 20).is_some()
        );
    }
}
