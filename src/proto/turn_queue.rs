//! The order in which channels get their turns.

use std::collections::VecDeque;

/// A queue of slots, in which one that is waiting can be moved to the front in constant time.
#[derive(Default)]
pub(super) struct TurnQueue {
    /// Slots with their tickets. An entry whose slot has since been given another ticket is void.
    order: VecDeque<(usize, u64)>,
    /// By slot: the ticket of its entry, or 0 if it is not waiting.
    tickets: Vec<u64>,
    issued: u64,
    waiting: usize,
}

impl TurnQueue {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.waiting
    }

    #[inline]
    pub fn contains(&self, slot: usize) -> bool {
        self.tickets.get(slot).is_some_and(|&ticket| ticket != 0)
    }

    /// Whether `slot` has just been put first.
    #[inline]
    pub fn is_first(&self, slot: usize) -> bool {
        self.order
            .front()
            .is_some_and(|&(first, ticket)| first == slot && self.tickets[slot] == ticket)
    }

    #[inline]
    pub fn push_back(&mut self, slot: usize) {
        let entry = self.issue(slot);
        self.order.push_back(entry);
    }

    pub fn push_front(&mut self, slot: usize) {
        let entry = self.issue(slot);
        self.order.push_front(entry);
    }

    #[inline]
    fn issue(&mut self, slot: usize) -> (usize, u64) {
        if self.tickets.len() <= slot {
            self.tickets.resize(slot + 1, 0);
        }
        self.issued += 1;
        self.waiting += usize::from(std::mem::replace(&mut self.tickets[slot], self.issued) == 0);
        (slot, self.issued)
    }

    #[inline]
    pub fn pop(&mut self) -> Option<usize> {
        let (slot, _) = std::iter::from_fn(|| self.order.pop_front())
            .find(|&(slot, ticket)| self.tickets[slot] == ticket)?;
        self.tickets[slot] = 0;
        self.waiting -= 1;
        if self.waiting == 0 {
            self.order.clear();
        }
        Some(slot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_plain_queue() {
        let (mut rng, mut queue, mut plain) =
            (fastrand::Rng::with_seed(1), TurnQueue::default(), VecDeque::new());
        for _ in 0..10_000 {
            let slot = rng.usize(..20);
            match rng.u8(..5) {
                0 => {
                    queue.push_front(slot);
                    plain.retain(|&other| other != slot);
                    plain.push_front(slot);
                }
                1 | 2 if !plain.contains(&slot) => {
                    queue.push_back(slot);
                    plain.push_back(slot);
                }
                _ => assert_eq!(queue.pop(), plain.pop_front()),
            }
            assert_eq!((queue.len(), queue.contains(slot)), (plain.len(), plain.contains(&slot)));
        }
    }
}
