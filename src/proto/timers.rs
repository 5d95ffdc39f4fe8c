//! One timer for each channel, in a heap, so that idle peers cost a poll nothing.

use crate::time::{NEVER, Nanos};

const ABSENT: usize = usize::MAX;

/// A binary heap that knows where each slot's entry is. The standard one cannot move an entry,
/// and would fill with dead ones at a round trip every few microseconds.
#[derive(Default)]
pub(super) struct Timers {
    heap: Vec<(Nanos, usize)>,
    positions: Vec<usize>,
}

impl Timers {
    #[inline]
    pub fn earliest(&self) -> Nanos {
        self.heap.first().map_or(NEVER, |&(at, _)| at)
    }

    /// Makes `slot` come up no later than `at`. Coming up early is harmless. Returns when it
    /// will come up.
    #[inline]
    pub fn advance(&mut self, slot: usize, at: Nanos) -> Nanos {
        if self.positions.len() <= slot {
            self.positions.resize(slot + 1, ABSENT);
        }
        let mut position = self.positions[slot];
        let set_for = self.heap.get(position).map_or(NEVER, |&(set_for, _)| set_for);
        if set_for <= at {
            return set_for;
        }
        if position == ABSENT {
            position = self.heap.len();
            self.heap.push((at, slot));
        }
        self.rise(position, (at, slot), |parent| parent > at);
        at
    }

    /// Removes the timer of `slot`, if it has one.
    pub fn cancel(&mut self, slot: usize) {
        if self.positions.get(slot).is_some_and(|&position| position != ABSENT) {
            // It is moved to the top even if other timers are set for time 0, and taken from there.
            self.rise(self.positions[slot], (0, slot), |_| true);
            self.pop_due(0);
        }
    }

    /// Moves `entry` up from `position`, past each parent whose time it `must_pass`.
    #[inline]
    fn rise(
        &mut self,
        mut position: usize,
        entry: (Nanos, usize),
        must_pass: impl Fn(Nanos) -> bool,
    ) {
        while position > 0 && must_pass(self.heap[(position - 1) / 2].0) {
            self.place(position, self.heap[(position - 1) / 2]);
            position = (position - 1) / 2;
        }
        self.place(position, entry);
    }

    #[inline]
    pub fn pop_due(&mut self, now: Nanos) -> Option<usize> {
        let &(_, due) = self.heap.first().filter(|&&(at, _)| at <= now)?;
        let last = self.heap.pop()?;
        if !self.heap.is_empty() {
            let mut position = 0;
            while let Some(child) = self.earlier_child(position).filter(|&c| self.heap[c] < last) {
                self.place(position, self.heap[child]);
                position = child;
            }
            self.place(position, last);
        }
        self.positions[due] = ABSENT;
        Some(due)
    }

    fn earlier_child(&self, position: usize) -> Option<usize> {
        (2 * position + 1..self.heap.len()).take(2).min_by_key(|&child| self.heap[child])
    }

    fn place(&mut self, position: usize, entry: (Nanos, usize)) {
        self.heap[position] = entry;
        self.positions[entry.1] = position;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_plain_table() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut timers, mut table) = (Timers::default(), [NEVER; 50]);
        for now in 0..20_000 {
            let (slot, at) = (rng.usize(..50), now + rng.u64(..200));
            table[slot] = table[slot].min(at);
            assert_eq!(timers.advance(slot, at), table[slot]);
            if rng.u8(..8) == 0 {
                let slot = rng.usize(..50);
                timers.cancel(slot);
                table[slot] = NEVER;
            }
            while let Some(slot) = timers.pop_due(now) {
                assert!(std::mem::replace(&mut table[slot], NEVER) <= now);
            }
            assert_eq!(Some(timers.earliest()), table.iter().copied().min());
        }
    }
}
