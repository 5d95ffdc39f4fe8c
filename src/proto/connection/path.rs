//! What carries an open connection's channels: a link, and one pipe that they take turns in.

use std::collections::VecDeque;

use super::migration::Candidate;
use crate::proto::link::Link;
use crate::proto::recovery::Pipe;
use crate::record::RingId;
use crate::time::{NEVER, Nanos};
use crate::wire::PathCell;

pub(in crate::proto) struct Path {
    pub link: Link,
    pub pipe: Pipe,
    /// Set if cells go through shared memory. The pipe then only times probes.
    pub ring: Option<Ring>,
    /// The slots of the channels that wait for room in the pipe, in the order of their turns.
    pub waiting: VecDeque<usize>,
    /// A new address that the peer seems to have.
    pub(super) candidate: Option<Box<Candidate>>,
    /// The last challenge and the last size probe from the peer that have had no answer.
    owed_response: Option<u64>,
    owed_size_ack: Option<u8>,
    /// The size of a probe that is to be sent.
    size_probe: Option<u8>,
}

/// A connection's use of the ring that it writes to.
pub(in crate::proto) struct Ring {
    pub id: RingId,
    /// The connection ID that the peer chose.
    pub connection: u64,
    /// Whether a datagram has gone into it. The peer takes records only after a status that says so.
    pub is_introduced: bool,
    /// Whether the last write of this transmission has found no room.
    pub is_full: bool,
}

impl Path {
    pub(super) fn new(link: Link, pipe: Pipe, ring: Option<Ring>) -> Self {
        Self {
            link,
            pipe,
            ring,
            waiting: VecDeque::new(),
            candidate: None,
            owed_response: None,
            owed_size_ack: None,
            size_probe: None,
        }
    }

    /// The slot of the channel whose turn it is to send, and how many cells it may.
    #[inline]
    pub fn next_sender(&mut self, now: Nanos) -> Option<(usize, usize)> {
        let channels = Some(self.waiting.len()).filter(|&channels| channels > 0)?;
        if let Some(ring) = &self.ring {
            return if ring.is_full { None } else { Some((self.waiting.pop_front()?, usize::MAX)) };
        }
        let mut cells = Some(self.pipe.allowance(now, channels == 1)).filter(|&cells| cells > 0)?;
        if channels > 1 {
            cells = cells.div_ceil(channels).next_multiple_of(self.pipe.size.cells());
        }
        Some((self.waiting.pop_front()?, cells))
    }

    /// When the pacer lets the next channel send, if that is what it waits for.
    #[inline]
    pub fn next_turn_at(&self) -> Nanos {
        if self.waiting.is_empty() || self.ring.is_some() {
            NEVER
        } else {
            self.pipe.ready_at(self.waiting.len() == 1)
        }
    }

    /// Notes that a burst of `cells` has been sent, which may be a reason to try a larger size.
    #[inline]
    pub fn after_burst(&mut self, now: Nanos, cells: usize) {
        if let Some(size) = self.pipe.size_to_probe(now, cells) {
            self.size_probe = Some(size as u8);
        }
    }

    /// Takes in a datagram of `count` cells that starts with `cell`.
    pub(super) fn on_path_cell(&mut self, now: Nanos, cell: PathCell, count: usize) {
        match cell {
            PathCell::Challenge(token) => self.owed_response = Some(token),
            PathCell::Padding if count <= self.pipe.size.most() => {
                self.owed_size_ack = Some(count as u8)
            }
            PathCell::SizeAck(cells) => self.pipe.size.on_size_ack(now, cells),
            PathCell::Padding | PathCell::Response(_) => {}
        }
    }

    /// Whether [`Self::take_path_cell`] has one, or a new address is being checked.
    #[inline(always)]
    pub fn is_being_tested(&self) -> bool {
        self.candidate.is_some()
            || self.owed_response.is_some()
            || self.owed_size_ack.or(self.size_probe).is_some()
    }

    /// A cell to send to the peer's present address, and how many copies make its datagram.
    pub fn take_path_cell(&mut self) -> Option<(PathCell, usize)> {
        (self.owed_response.take().map(|token| (PathCell::Response(token), 1)))
            .or_else(|| Some((PathCell::SizeAck(self.owed_size_ack.take()?.into()), 1)))
            .or_else(|| Some((PathCell::Padding, self.size_probe.take()?.into())))
    }
}
