//! When a transport that receives through a ring also reads its UDP socket.
//!
//! Looking at a ring takes no system call, and reading an empty socket does. So a quiet socket is
//! read only now and then, and one that has had traffic is read at every poll for a while.

use crate::time::{MICROSECOND, MILLISECOND, Nanos};

/// The longest that a quiet socket goes unread.
pub(super) const SOCKET_INTERVAL: Nanos = 100 * MICROSECOND;
/// How long a socket counts as active after traffic.
const ACTIVE_TIME: Nanos = MILLISECOND;
/// How often a read that may spin looks at a ring before it gives up: for a few microseconds.
pub(super) const SPIN_LOOKS: usize = 4096;

#[derive(Default)]
pub(super) struct SocketSchedule {
    due_at: Nanos,
    active_until: Nanos,
}

impl SocketSchedule {
    /// Whether the socket is to be read before the ring, so that a busy ring cannot starve it.
    #[inline(always)]
    pub fn is_due(&self, now: Nanos) -> bool {
        now >= self.due_at
    }

    /// Whether the socket is to be read when the ring is empty, in place of spinning on the ring.
    #[inline(always)]
    pub fn is_active(&self, now: Nanos) -> bool {
        now < self.active_until
    }

    #[inline(always)]
    pub fn on_read(&mut self, now: Nanos) {
        self.due_at = now + SOCKET_INTERVAL;
    }

    /// Notes that the socket has sent or received.
    #[inline(always)]
    pub fn on_traffic(&mut self, now: Nanos) {
        self.active_until = now + ACTIVE_TIME;
    }

    pub fn make_due(&mut self) {
        self.due_at = 0;
    }
}
