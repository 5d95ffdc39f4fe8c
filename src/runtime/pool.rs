//! Large buffers that are kept for the next long message, but not for long.
//!
//! Fresh pages cost more than the copy into them, so a stream of long messages must reuse its
//! buffers. A pool has a lock of its own, so the keeper can free them whatever the program does.

use std::sync::{Arc, Mutex};

use crate::unwind::lock;
use crate::wire::cell::Cell;

/// A buffer with more room than this belongs in a pool when it is not in use.
const LARGE_BYTES: usize = 512 << 10;
const MAX_BUFFERS: usize = 2;
/// A buffer is freed when this many of the keeper's visits have found it unused: after a second.
const MAX_IDLE_VISITS: u32 = 40;

/// The pools of one endpoint.
#[derive(Clone, Default)]
pub(crate) struct Pools {
    /// For messages that are being sent.
    pub cells: Pool<Cell>,
    /// For messages that are being put together.
    pub bytes: Pool<u8>,
}

/// Clones share their buffers.
#[derive(Clone)]
pub(crate) struct Pool<T>(Arc<Mutex<Vec<Spare<T>>>>);

/// An empty buffer, and how many visits have found it unused.
type Spare<T> = (Vec<T>, u32);

impl<T> Default for Pool<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Copy> Pool<T> {
    /// Whether a buffer with room for `capacity` items belongs in a pool.
    #[inline(always)]
    pub fn is_large(capacity: usize) -> bool {
        capacity > LARGE_BYTES / size_of::<T>()
    }

    /// Makes room for `additional` items. A buffer that would become large is first swapped for one
    /// from the pool.
    #[inline]
    pub fn reserve(&self, buffer: &mut Vec<T>, additional: usize) {
        let needed = buffer.len() + additional;
        if needed > buffer.capacity() {
            if Self::is_large(needed) && !Self::is_large(buffer.capacity()) {
                self.swap_in(buffer);
            }
            buffer.reserve(additional);
        }
    }

    /// Moves the contents of `buffer` into the pool's last used buffer, if it has one.
    #[cold]
    pub fn swap_in(&self, buffer: &mut Vec<T>) {
        let spare = lock(&self.0).pop();
        if let Some((mut spare, _)) = spare {
            spare.extend_from_slice(buffer);
            *buffer = spare;
        }
    }

    /// Takes the memory of an empty `buffer` if it is large, and leaves it as it is if not.
    #[inline(always)]
    pub fn reclaim(&self, buffer: &mut Vec<T>) {
        debug_assert!(buffer.is_empty());
        if Self::is_large(buffer.capacity()) {
            self.put(std::mem::take(buffer));
        }
    }

    #[cold]
    fn put(&self, buffer: Vec<T>) {
        let mut buffers = lock(&self.0);
        if buffers.len() == MAX_BUFFERS {
            buffers.remove(0);
        }
        buffers.push((buffer, 0));
    }

    /// Frees the buffers that have been idle for too long.
    pub(super) fn on_visit(&self) {
        // If the program has the lock, the pool is in use.
        if let Ok(mut buffers) = self.0.try_lock() {
            buffers.iter_mut().for_each(|(_, visits)| *visits += 1);
            buffers.retain(|&(_, visits)| visits < MAX_IDLE_VISITS);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_buffer_is_reused_only_for_a_large_need_and_only_for_a_while() {
        let (pool, mut buffer) = (Pool::<u8>::default(), Vec::with_capacity(8 * LARGE_BYTES));
        pool.reclaim(&mut buffer);
        pool.reserve(&mut buffer, 100);
        pool.reclaim(&mut buffer);
        assert!((100..LARGE_BYTES).contains(&buffer.capacity()));

        (1..MAX_IDLE_VISITS).for_each(|_| pool.on_visit());
        buffer.push(7);
        pool.reserve(&mut buffer, LARGE_BYTES);
        assert_eq!((buffer.pop(), buffer.capacity()), (Some(7), 8 * LARGE_BYTES));

        pool.reclaim(&mut buffer);
        (0..MAX_IDLE_VISITS).for_each(|_| pool.on_visit());
        pool.swap_in(&mut buffer);
        assert_eq!(buffer.capacity(), 0);
    }
}
