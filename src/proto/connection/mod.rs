//! One connection, from set-up to its end.
//!
//! ```text
//!            dial                welcome, or the peer's first datagram
//!   New ------------> Dialing ------------------------+
//!    |                   ^                            v       close, on either side
//!    |    join           | dial                      Open -------------------------> Closing
//!    +------------> Accepted -------------------------^
//!                              the peer's first datagram        any state ----------> Ended
//! ```

mod closing;
pub(super) mod fast_path;
mod liveness;
mod opening;
mod path;
mod transfer;

use std::net::SocketAddr;
use std::time::Duration;

pub(crate) use fast_path::Lone;
pub(crate) use transfer::Confirmation;

use super::Config;
use super::handshake::{Dial, Handshake};
use super::lanes::{Activity, Lanes};
use super::link::Link;
use crate::counters::Counters;
use crate::peer::{Cause, Peer};
use crate::route::{DatagramSink, Fault, Route};
use crate::time::{NEVER, Nanos, SECOND};
use crate::wire::{Burst, Offer};
use closing::Ending;
use fast_path::FastPath;
use liveness::Liveness;
use path::Path;

/// A peer that is heard often is never quiet, so its buffers are trimmed this often anyway.
const TRIM_INTERVAL: Nanos = SECOND;

enum State {
    /// Only between two steps of one call: before it is dialed or accepted, or between two states.
    New,
    /// We are calling. `crossed` is the link from the peer's own call, if that has met ours.
    Dialing {
        dial: Dial,
        crossed: Option<Link>,
    },
    /// We have answered a join, which may be a replay until the caller sends a datagram.
    Accepted(Link),
    Open(Path),
    /// Our request lane is closed. `peer_end` is where the peer's ends, once it has said so.
    Closing {
        path: Path,
        peer_end: Option<u64>,
        /// How many cells of both lanes had been sent when it began to close.
        sent_before: u64,
    },
    Ended(Ending),
}

impl State {
    /// The way to the peer, in the two states in which cells cross.
    #[inline(always)]
    fn path(&self) -> Option<&Path> {
        match self {
            Self::Open(path) | Self::Closing { path, .. } => Some(path),
            _ => None,
        }
    }

    #[inline(always)]
    fn path_mut(&mut self) -> Option<&mut Path> {
        match self {
            Self::Open(path) | Self::Closing { path, .. } => Some(path),
            _ => None,
        }
    }

    fn take(&mut self) -> Self {
        std::mem::replace(self, Self::New)
    }
}

pub(crate) struct Connection {
    state: State,
    peer: Peer,
    route: Route,
    local_offer: Offer,
    remote_offer: Option<Offer>,
    /// Whether it was dialed to this endpoint's own address.
    is_to_self: bool,
    /// These outlive the states: requests queue before it opens, and handlers run after it ends.
    lanes: Lanes,
    liveness: Liveness,
    activity: Activity,
    fast_path: FastPath,
    counters: Counters,
    trim_at: Nanos,
}

impl Connection {
    pub(super) fn new(now: Nanos, peer: Peer, route: Route, offer: Offer, config: &Config) -> Self {
        Self {
            state: State::New,
            peer,
            route,
            local_offer: offer,
            remote_offer: None,
            is_to_self: false,
            lanes: Lanes::new(config.window_cells),
            liveness: Liveness::new(now, config.peer_timeout),
            activity: Activity::default(),
            fast_path: FastPath::new(config.has_fast_path),
            counters: Counters::default(),
            trim_at: now + TRIM_INTERVAL,
        }
    }

    #[inline]
    pub fn peer(&self) -> Peer {
        self.peer
    }

    #[inline]
    pub fn route(&self) -> &Route {
        &self.route
    }

    /// Whether it is open or closing.
    #[inline]
    pub(super) fn is_established(&self) -> bool {
        self.state.path().is_some()
    }

    pub fn counters(&self) -> Counters {
        let round_trip = self.state.path().and_then(|path| path.recovery.round_trip());
        Counters { round_trip: round_trip.map(Duration::from_nanos), ..self.counters }
    }

    /// Takes in what the system or the network has said of datagrams to `remote`.
    pub(super) fn on_fault(&mut self, now: Nanos, remote: SocketAddr, fault: Fault) {
        let cause = match fault {
            Fault::PortClosed => Cause::PortClosed,
            Fault::Unreachable => Cause::Unreachable,
            Fault::Dropped | Fault::TooLarge => return,
        };
        let is_fatal = match &mut self.state {
            State::Dialing { dial, .. } => dial.on_rejected(remote),
            // Routes come back, so a connection that has been made waits out an unreachable host.
            _ => fault == Fault::PortClosed,
        };
        if is_fatal {
            self.doubt(now, cause);
        }
    }

    /// Ends the connection for `cause` shortly, unless the peer is heard first.
    pub(super) fn doubt(&mut self, now: Nanos, cause: Cause) {
        self.liveness.doubt(now, cause);
    }

    /// Acts on whichever deadlines have passed.
    pub(super) fn on_timer(&mut self, now: Nanos, sink: &dyn DatagramSink) {
        if self.ended().is_some() {
            return;
        }
        self.apply_deferred();
        let is_closing = self.is_closing();
        if let Some(Path { recovery, .. }) = self.state.path_mut()
            && recovery.arm_probe_timer(now, &self.lanes.send, is_closing) <= now
        {
            recovery.on_probe_timeout(now, || sink.is_backed_up());
        }
        let is_quiet = self.liveness.deadline() <= now;
        if is_quiet || now >= self.trim_at {
            self.trim_at = now + TRIM_INTERVAL;
            self.lanes.trim();
            self.state.path_mut().into_iter().for_each(|path| path.recovery.trim());
        }
        if is_quiet {
            self.check_liveness(now, sink);
        }
    }

    /// Gives a quiet peer up, or asks whether it is there.
    fn check_liveness(&mut self, now: Nanos, sink: &dyn DatagramSink) {
        if let Err(cause) = self.liveness.check(now) {
            return self.on_peer_lost(cause);
        }
        if let State::Dialing { dial, .. } = &mut self.state {
            dial.retry_now(now);
        } else if let Some(Path { recovery, .. }) = self.state.path_mut() {
            recovery.on_idle(&self.lanes.send);
            if !(self.liveness.is_overdue() && sink.is_backed_up()) {
                recovery.request_probe();
            }
        }
    }

    /// Sends all that is due, and returns when to call [`Self::on_timer`].
    #[inline(never)]
    pub(super) fn transmit(
        &mut self,
        now: Nanos,
        handshake: &Handshake,
        burst: &mut Burst,
        sink: &mut dyn DatagramSink,
    ) -> Nanos {
        self.apply_deferred();
        if let State::Closing { .. } = self.state {
            self.advance_close();
        }
        let deadline = match self.state {
            State::Open(_) | State::Closing { .. } => self.send_bursts(now, burst, sink),
            State::Dialing { .. } => self.redial(now, handshake, sink),
            State::Accepted(_) => NEVER,
            State::Ended(_) => {
                self.say_farewell(now, burst, sink);
                return NEVER;
            }
            State::New => unreachable!("a new connection is dialed or accepted in the same call"),
        };
        deadline.min(self.liveness.deadline())
    }

    pub(super) fn assert_invariants(&self) {
        debug_assert!(!self.fast_path.has_deferred());
        self.lanes.assert_invariants();
        if let Some(path) = self.state.path() {
            path.recovery.assert_invariants(&self.lanes.send);
            let is_closing = matches!(self.state, State::Closing { .. });
            debug_assert_eq!(is_closing, self.lanes.send.requests.is_closed());
        }
    }
}
