//! Order, credit, and the pairing of requests with their answers.
//!
//! Each direction has a request lane and a reply lane. Every request is answered in the reply lane,
//! by a reply or a receipt, so the n-th answer belongs to the n-th request. A request stays queued
//! until its answer has been handled, so that it can be returned if none comes.
//!
//! Nothing here knows about loss. That is [`recovery`](super::recovery), which shared memory does
//! without.

mod arrivals;
mod budget;
mod credit;
mod early;
mod messages;
mod pairing;
mod queue;
mod receive_lane;
mod send_lane;
mod windows;

pub(crate) use arrivals::Arrivals;
pub(super) use budget::Budget;
pub(super) use credit::{ActivePeers, Activity, BufferShare};
pub(crate) use messages::Messages;
pub(crate) use pairing::{UnconfirmedRequest, UnconfirmedRequests};
pub(super) use receive_lane::ReceiveLane;
pub(super) use send_lane::SendLane;
pub(super) use windows::{HOST_TIME, PathLoad};

use crate::time::Nanos;
use crate::wire::cell::Cell;
use crate::wire::{Acks, Base, Format, Lane, Offer, PerLane, run_length};
use windows::Windows;

/// The capacity that an idle peer's buffers keep.
const IDLE_CELLS: usize = 2;

/// The four lanes of one channel.
pub(super) struct Lanes {
    pub send: PerLane<SendLane>,
    pub receive: PerLane<ReceiveLane>,
    /// When the request cells that wait for the handlers arrived.
    pub arrivals: Arrivals,
    pub share: BufferShare,
    windows: Windows,
}

impl Lanes {
    /// Lanes in which requests can queue. Nothing crosses before they are [opened](Self::open).
    /// Each window has the first of `window_cells`, and can grow to the second.
    pub fn new([least, most]: [usize; 2]) -> Self {
        Self {
            send: PerLane::from_fn(|_| SendLane::new()),
            receive: PerLane::from_fn(|_| ReceiveLane::new()),
            arrivals: Arrivals::default(),
            share: BufferShare::new(),
            windows: Windows::new(least, most),
        }
    }

    /// Gives each lane the credit that its receiver has offered.
    pub fn open(&mut self, format: &'static Format, [local, remote]: [Offer; 2]) {
        self.windows.most = self.windows.most.min(format.max_window_cells);
        self.send.for_each(|lane| lane.open(remote.credit));
        self.receive.for_each(|lane| lane.open(format, local.credit, self.windows.least));
    }

    /// Sorts the cells of one datagram into their lanes, and returns how many were new.
    #[inline]
    pub fn accept(&mut self, mut cells: &[Cell], bases: PerLane<Base>) -> usize {
        let mut new = 0;
        while let Some(first) = cells.first() {
            let run;
            (run, cells) = cells.split_at(run_length(cells));
            if let Some(lane) = Lane::of(first) {
                new += self.receive[lane].accept(run, bases[lane]);
            }
        }
        new
    }

    /// Gives the time to the requests that have just come to wait for the handlers.
    #[inline]
    pub fn note_arrivals(&mut self, now: Nanos) {
        let lane = &self.receive.requests;
        if lane.received() > lane.consumed() {
            self.arrivals.note(now, lane.consumed(), lane.received());
        }
    }

    /// Says what has arrived in each lane, and grants the credit that there is room for.
    #[inline(always)]
    pub fn grant(&mut self) -> Acks {
        PerLane::from_fn(|lane| self.receive[lane].grant(self.share.cells()))
    }

    /// Whether the peer has used up so much of its credit that it should soon be given more.
    #[inline(always)]
    pub fn is_peer_short_of_credit(&self) -> bool {
        self.receive.any(|lane| lane.is_short_of_credit(self.share.cells()))
    }

    #[inline]
    pub fn has_gaps(&self) -> bool {
        self.receive.any(ReceiveLane::has_gaps)
    }

    /// Whether the peer holds credit that should be withdrawn.
    pub fn is_overcommitted(&self) -> bool {
        self.receive.any(ReceiveLane::is_overcommitted)
    }

    /// How many cells of `lane` may be queued and not yet confirmed or acknowledged.
    #[inline]
    pub fn send_window(&self, lane: Lane) -> usize {
        self.windows.send[lane]
    }

    /// How many more cells of answers may be made for the peer. A request runs only while this is
    /// above zero, and answers always run. That bounds memory, and rules out deadlock.
    #[inline]
    pub fn reply_room(&self) -> usize {
        self.windows.send.replies.saturating_sub(self.send.replies.backlog())
    }

    /// Gives back the memory that is not in use at this moment.
    pub fn trim(&mut self, budget: &mut Budget) {
        self.send.for_each(SendLane::trim);
        self.receive.for_each(ReceiveLane::trim);
        self.arrivals.trim();
        self.trim_windows(budget);
    }

    pub fn assert_invariants(&self) {
        for lane in Lane::BOTH {
            self.send[lane].assert_invariants();
            self.receive[lane].assert_invariants();
        }
    }
}
