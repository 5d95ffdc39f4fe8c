//! Encrypted joins that wait for their turn. Each costs public-key operations, so they are taken at
//! a pace that leaves most of the time to open connections.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};

use crate::route::Route;
use crate::time::{MILLISECOND, NEVER, Nanos};
use crate::wire::Offer;

/// One join is taken in each `INTERVAL`, and up to `BURST` at once after a pause.
const INTERVAL: Nanos = MILLISECOND;
const BURST: u64 = 4;
/// So many more are taken at once for a layer whose own peers call together.
const MAX_EXTRA_BURST: usize = 28;
/// Joins beyond these limits are dropped, and their callers ask again. The second limit stops one
/// host from crowding the others out.
const MAX_JOINS: usize = 256;
const MAX_JOINS_PER_HOST: usize = 32;

/// A join from a caller that receives at its address.
#[derive(Clone, Copy)]
pub(in crate::proto) struct Join {
    pub route: Route,
    pub offer: Offer,
    pub choice: u8,
}

pub(in crate::proto) struct JoinQueue {
    /// Each with its Noise message.
    joins: VecDeque<(Join, Vec<u8>)>,
    /// The time up to which those that have been taken have used the allowance.
    spent_until: Nanos,
    due_at: Nanos,
    burst: u64,
}

impl JoinQueue {
    pub fn new(extra_peers: usize) -> Self {
        let burst = BURST + extra_peers.min(MAX_EXTRA_BURST) as u64;
        Self { joins: VecDeque::new(), spent_until: 0, due_at: NEVER, burst }
    }

    /// When the next can be taken.
    #[inline(always)]
    pub fn due_at(&self) -> Nanos {
        self.due_at
    }

    pub fn push(&mut self, join: Join, message: Vec<u8>) {
        let sender = join.route.remote;
        let senders = || self.joins.iter().map(|(other, _)| other.route.remote);
        if self.joins.len() < MAX_JOINS
            && senders().all(|other| other != sender)
            && senders().filter(|other| host(*other) == host(sender)).count() < MAX_JOINS_PER_HOST
        {
            self.joins.push_back((join, message));
            self.schedule();
        }
    }

    pub fn pop(&mut self, now: Nanos) -> Option<(Join, Vec<u8>)> {
        if now < self.due_at {
            return None;
        }
        let join = self.joins.pop_front();
        self.spent_until = self.spent_until.max(now) + INTERVAL;
        self.schedule();
        join
    }

    fn schedule(&mut self) {
        let allowed_at = self.spent_until.saturating_sub((self.burst - 1) * INTERVAL);
        self.due_at = if self.joins.is_empty() { NEVER } else { allowed_at };
    }
}

/// What tells one host from another. With IPv6, a host can send from a whole /64.
fn host(address: SocketAddr) -> IpAddr {
    match address.ip() {
        IpAddr::V6(ip) => IpAddr::V6((ip.to_bits() >> 64 << 64).into()),
        ip => ip,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_that_floods_gets_a_bounded_part_of_a_bounded_pace() {
        let mut queue = JoinQueue::new(0);
        let from = |host, port| Join {
            route: Route::to(([10, 0, 0, host], port).into()),
            offer: Offer::default(),
            choice: 0,
        };
        (0..1000).for_each(|port| queue.push(from(1, port / 2), Vec::new()));
        queue.push(from(2, 1), Vec::new());
        let mut taken = Vec::new();
        for now in (0..100).map(|millis| millis * MILLISECOND) {
            taken.extend(std::iter::from_fn(|| queue.pop(now)).map(|(join, _)| (now, join.route)));
        }
        assert_eq!((taken.len(), taken[3].0, taken[4].0), (33, 0, MILLISECOND));
        assert!(taken[32] == (29 * MILLISECOND, from(2, 1).route) && queue.due_at() == NEVER);

        for last in 0..100 {
            let route = Route::to(([0xFD00, 0, 0, 0, 0, 0, 0, last], 1).into());
            queue.push(Join { route, ..from(0, 0) }, Vec::new());
        }
        assert_eq!(queue.joins.len(), MAX_JOINS_PER_HOST);
        (0..10_000).for_each(|port| queue.push(from(port as u8, port), Vec::new()));
        assert_eq!(queue.joins.len(), MAX_JOINS);
    }
}
