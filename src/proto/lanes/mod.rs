//! Order, credit, and the pairing of requests with their answers.
//!
//! Each direction has a request lane and a reply lane. Every request is answered in the reply lane,
//! by a reply or a receipt, so the n-th answer belongs to the n-th request. A request stays queued
//! until its answer has been handled, so that it can be returned if none comes.
//!
//! Nothing here knows about loss. That is [`recovery`](super::recovery), which a transport that
//! loses nothing could do without.

mod credit;
mod pairing;
mod queue;
mod receive_lane;
mod send_lane;

pub(super) use credit::{ActivePeers, Activity, BufferShare};
pub(crate) use pairing::{UnconfirmedRequest, UnconfirmedRequests};
pub(super) use receive_lane::ReceiveLane;
pub(super) use send_lane::SendLane;

use crate::wire::cell::Cell;
use crate::wire::{Acks, Format, Lane, PerLane, run_length};

/// The capacity that an idle peer's buffers keep.
const IDLE_CELLS: usize = 8;

/// The four lanes of one connection.
pub(super) struct Lanes {
    pub send: PerLane<SendLane>,
    pub receive: PerLane<ReceiveLane>,
    pub share: BufferShare,
    window_cells: usize,
}

impl Lanes {
    /// Lanes in which requests can queue. Nothing crosses before they are [opened](Self::open).
    pub fn new(window_cells: usize) -> Self {
        Self {
            send: PerLane::from_fn(|_| SendLane::new()),
            receive: PerLane::default(),
            share: BufferShare::new(),
            window_cells,
        }
    }

    /// Gives each lane the credit that `format` starts it with.
    pub fn open(&mut self, format: &Format) {
        self.window_cells = self.window_cells.min(format.max_window_cells);
        self.send.for_each(|lane| lane.open(format));
        self.receive.for_each(|lane| lane.open(format, self.window_cells));
    }

    /// Sorts the cells of one datagram into their lanes, and returns how many were new.
    #[inline]
    pub fn accept(&mut self, mut cells: &[Cell]) -> usize {
        let mut new = 0;
        while let Some(first) = cells.first() {
            let run;
            (run, cells) = cells.split_at(run_length(cells));
            if let Some(lane) = Lane::of(first) {
                new += self.receive[lane].accept(run);
            }
        }
        new
    }

    /// Says what has arrived in each lane, and grants the credit that there is room for.
    #[inline]
    pub fn grant(&mut self) -> Acks {
        PerLane::from_fn(|lane| self.receive[lane].grant(self.share.cells()))
    }

    /// Whether the peer has used up so much of its credit that it should soon be given more.
    #[inline]
    pub fn is_peer_short_of_credit(&self) -> bool {
        self.receive.any(|lane| lane.is_short_of_credit(self.share.cells()))
    }

    #[inline]
    pub fn has_gaps(&self) -> bool {
        self.receive.any(ReceiveLane::has_gaps)
    }

    pub fn window_cells(&self) -> usize {
        self.window_cells
    }

    /// How many more cells of answers may be made for the peer. A request runs only while this is
    /// above zero, and answers always run. That bounds memory, and rules out deadlock.
    #[inline]
    pub fn reply_room(&self) -> usize {
        self.window_cells.saturating_sub(self.send.replies.backlog())
    }

    /// Gives back the memory that is not in use at this moment.
    pub fn trim(&mut self) {
        self.send.for_each(SendLane::trim);
        self.receive.for_each(ReceiveLane::trim);
    }

    pub fn assert_invariants(&self) {
        for lane in Lane::BOTH {
            self.send[lane].assert_invariants();
            self.receive[lane].assert_invariants();
        }
    }
}
