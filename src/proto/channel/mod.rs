//! One channel of a connection: four lanes, with loss recovery for them. Each is a [`Peer`] to the
//! program. A connection has its first channel from the start, and can be given more.

mod closing;
mod fast_long;
pub(super) mod fast_path;
mod records;
mod sending;
mod transfer;
mod upkeep;

pub(crate) use fast_path::Lone;
pub(super) use sending::Outlet;
pub(crate) use transfer::{Backlog, Confirmation};

use super::Config;
use super::connection::Connection;
use super::lanes::{Activity, Lanes};
use super::recovery::{AckState, Recovery};
use crate::counters::Counters;
use crate::peer::{Cause, Peer};
use crate::time::Nanos;
use crate::wire::PerLane;
use fast_path::FastPath;

#[derive(Clone, Copy)]
enum State {
    /// A channel is in this state from the start, even before its connection opens.
    Open,
    /// Our request lane is closed. `peer_end` is where the peer's ends, once it has said so.
    Closing {
        peer_end: Option<u64>,
        /// How many cells of both lanes had been sent when it began to close.
        sent_before: u64,
    },
    Ended {
        cause: Cause,
        /// From this cell on, the peer has said that our requests will not run.
        not_run_from: u64,
    },
}

pub(crate) struct Channel {
    state: State,
    peer: Peer,
    /// Its number on the wire, which is 0 for a connection's first.
    number: u32,
    /// These outlive the states: requests queue before it opens, and handlers run after it ends.
    lanes: Lanes,
    recovery: Recovery,
    acks: AckState,
    /// The next burst must have a status, for the sake of the farewell in it.
    wants_status: bool,
    /// Whether it is among the channels that wait for room in the pipe.
    is_waiting: bool,
    /// Whether its last write has found the ring full, so that the peer lacks its acknowledgements.
    owes_write: bool,
    /// Whether this side has opened it, and has not heard that the peer knows.
    is_unheard: bool,
    /// The lanes whose cells the dispatcher has no memory for at present.
    pub(super) is_held: PerLane<bool>,
    /// A datagram before this position has been overtaken on this channel, so its acknowledgements
    /// are out of date.
    next_position: u64,
    activity: Activity,
    fast_path: FastPath,
    pub(super) counters: Counters,
    /// When its buffers are next trimmed, and how many cells had crossed when they last were.
    trim_at: Nanos,
    trimmed_cells: u64,
}

/// A channel, borrowed together with its connection. Most changes to a channel need both.
pub(crate) struct ChannelMut<'a> {
    pub(super) channel: &'a mut Channel,
    pub(super) connection: &'a mut Connection,
}

impl Channel {
    pub(super) fn new(now: Nanos, peer: Peer, number: u32, config: &Config) -> Self {
        Self {
            state: State::Open,
            peer,
            number,
            lanes: Lanes::new(config.window_cells),
            recovery: Recovery::new(),
            acks: AckState::new(),
            wants_status: false,
            is_waiting: false,
            owes_write: false,
            is_unheard: false,
            is_held: PerLane::default(),
            next_position: 0,
            activity: Activity::default(),
            fast_path: FastPath::new(config.has_fast_path),
            counters: Counters::default(),
            trim_at: now + upkeep::TRIM_INTERVAL,
            trimmed_cells: 0,
        }
    }

    #[inline]
    pub fn peer(&self) -> Peer {
        self.peer
    }

    #[inline(always)]
    pub fn is_first(&self) -> bool {
        self.number == 0
    }

    /// Makes a channel that this side has opened send probes until the peer answers on it.
    pub(super) fn introduce(&mut self) {
        self.is_unheard = true;
        self.recovery.request_probe();
    }

    pub(super) fn request_probe(&mut self) {
        self.recovery.request_probe();
    }

    pub(super) fn in_flight(&self) -> usize {
        self.recovery.in_flight()
    }

    pub(super) fn assert_invariants(&self) {
        debug_assert!(!self.fast_path.has_deferred());
        self.lanes.assert_invariants();
        self.recovery.assert_invariants(&self.lanes.send);
        debug_assert!(!matches!(self.state, State::Closing { .. }) || self.is_closing());
    }
}

impl ChannelMut<'_> {
    /// Lets cells cross, on a connection that has opened. If the program has closed the channel
    /// meanwhile, it goes straight on to closing.
    pub(super) fn open(&mut self) {
        let (format, offers) = self.connection.terms().expect("its connection has opened");
        self.channel.lanes.open(format, offers);
        if self.channel.is_closing() {
            self.close();
        }
    }
}

#[cfg(test)]
impl ChannelMut<'_> {
    /// Puts a channel at rest where it would be after `cells` more in each lane.
    pub(super) fn skip(&mut self, cells: u64) {
        self.channel.lanes.send.for_each(|lane| lane.skip(cells));
        self.channel.lanes.receive.for_each(|lane| lane.skip(cells));
        let link = self.connection.path_mut().and_then(|path| path.link.framed()).unwrap();
        link.skip(2 * cells);
        link.skip_incoming(2 * cells);
    }
}
