//! One connection, from set-up to its end: all that its [channels](super::channel) have in common.
//!
//! ```text
//!            dial                welcome, or the peer's first datagram
//!   New ------------> Dialing ------------------------+
//!    |                   ^                            v
//!    |    join           | dial                      Open          any state ----------> Ended
//!    +------------> Accepted -------------------------^
//!                              the peer's first datagram
//! ```
//!
//! Its first channel does its timers and its sending, and the two end together.

mod directory;
mod liveness;
mod migration;
mod opening;
mod path;
mod rings;

use std::net::SocketAddr;

pub(crate) use directory::MAX_CHANNELS;
pub(super) use directory::{Directory, Lookup};
pub(super) use migration::Move;
pub(super) use path::{Path, Ring};

use super::Config;
use super::handshake::{Dial, Handshake};
use super::link::{Checked, Link, Rejection};
use crate::counters::Drops;
use crate::key::PublicKey;
use crate::peer::Cause;
use crate::route::{DatagramSink, Fault, Knock, Route};
use crate::time::{MILLISECOND, Nanos};
use crate::wire::{Datagram, Offer};
use liveness::Liveness;
use rings::Rings;

/// How long the peer has to show that a refusal, a reset or an ICMP error was false.
const GRACE: Nanos = 200 * MILLISECOND;
/// A firewall or a NAT on the way can reject datagrams for a moment. This outlasts that, and the
/// quarter of a second after which a peer that has moved asks why it hears nothing.
const NETWORK_ICMP_GRACE: Nanos = 600 * MILLISECOND;

#[expect(
    clippy::large_enum_variant,
    reason = "nearly all are open, and a box would cost each message"
)]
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
    /// The path is kept until the farewells have gone out.
    Ended(End, Option<Box<Path>>),
}

impl State {
    fn take(&mut self) -> Self {
        std::mem::replace(self, Self::New)
    }
}

/// How a channel, or a connection with all of its channels, has come to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    /// Both sides have handled everything.
    Agreed,
    /// The peer has said that it has gone. The cause is `Closed` unless it has given this side up, or has cut
    /// requests off on other channels.
    PeerLeft(Cause),
    /// The peer has no room for the channel.
    Refused,
    /// The peer has been given up. Requests that have arrived still run.
    Lost(Cause),
    /// The peer has made a new connection. There is no farewell, which on a bare link the new one
    /// would take for its own.
    Replaced,
    /// This process has it from a `fork`. Nothing more may be sent, and the parent runs what has come.
    Forked,
    /// This side has ended it, and runs no more of the peer's requests.
    Abandoned(Cause),
}

pub(super) struct Connection {
    state: State,
    route: Route,
    /// Where the peer's datagrams come from. A host with many addresses can answer from another
    /// than the one that was called.
    source: Route,
    rings: Rings,
    local_offer: Offer,
    remote_offer: Option<Offer>,
    /// Whether it was dialed to this endpoint's own address.
    is_to_self: bool,
    /// Whether this side has asked for it, or has only accepted it.
    was_dialed: bool,
    /// Who the peer is, or must be.
    identity: Option<Box<PublicKey>>,
    /// What takes the place of the endpoint's handshake, if this side has called with the callee's own key.
    own_handshake: Option<Box<Handshake>>,
    /// The Noise message of this side's welcome, until the connection opens.
    welcome: Option<Box<[u8]>>,
    /// When this side first sent its join or its welcome.
    set_up_at: Nanos,
    icmp_grace: Option<Nanos>,
    outlasts_stops: bool,
    /// The questions to a silent peer's host that have had no answer yet.
    knocks: Vec<Knock>,
    pub liveness: Liveness,
    /// Its further channels, once it has had any.
    pub directory: Option<Box<Directory>>,
}

impl Connection {
    pub fn new(now: Nanos, route: Route, offer: Offer, config: &Config) -> Self {
        Self {
            state: State::New,
            route,
            source: route,
            rings: Rings::default(),
            local_offer: offer,
            remote_offer: None,
            is_to_self: false,
            was_dialed: false,
            identity: None,
            own_handshake: None,
            welcome: None,
            set_up_at: now,
            icmp_grace: config.icmp_grace,
            outlasts_stops: config.outlasts_stops,
            knocks: Vec::new(),
            liveness: Liveness::new(now, config.peer_timeout),
            directory: None,
        }
    }

    #[inline]
    pub fn route(&self) -> &Route {
        &self.route
    }

    /// The way to the peer, while it is open.
    #[inline(always)]
    pub fn path(&self) -> Option<&Path> {
        if let State::Open(path) = &self.state { Some(path) } else { None }
    }

    #[inline(always)]
    pub fn path_mut(&mut self) -> Option<&mut Path> {
        if let State::Open(path) = &mut self.state { Some(path) } else { None }
    }

    /// The path with its route. Unlike [`Self::path_mut`], this is still there after the connection
    /// has ended, until its farewells have gone out.
    #[inline(always)]
    pub fn outlet(&mut self) -> Option<(&mut Path, &Route)> {
        match &mut self.state {
            State::Open(path) => Some((path, &self.route)),
            State::Ended(_, Some(path)) => Some((path, &self.route)),
            _ => None,
        }
    }

    /// The shared-memory ring that this side writes to, for as long as there is an
    /// [outlet](Self::outlet).
    #[inline(always)]
    pub fn ring(&mut self) -> Option<&mut Ring> {
        self.outlet()?.0.ring.as_mut()
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.path().is_some()
    }

    #[inline]
    pub fn ended(&self) -> Option<End> {
        if let State::Ended(end, _) = self.state { Some(end) } else { None }
    }

    pub fn end(&mut self, end: End) {
        let path =
            if let State::Open(path) = self.state.take() { Some(Box::new(path)) } else { None };
        self.state = State::Ended(end, path);
    }

    /// Drops the path of a connection that has ended, once nothing more is to be sent.
    pub fn hang_up(&mut self) {
        if let State::Ended(_, path) = &mut self.state {
            *path = None;
        }
    }

    /// Whether a further channel has not ended.
    #[inline]
    pub fn has_live_channels(&self) -> bool {
        self.directory.as_ref().is_some_and(|directory| directory.has_live())
    }

    /// Has the link check a datagram. One that fails is counted and dropped.
    #[inline]
    pub fn check<'a>(&mut self, datagram: Datagram<'a>, drops: &mut Drops) -> Option<Checked<'a>> {
        let link = match &mut self.state {
            State::Open(path) => &mut path.link,
            State::Accepted(link) => link,
            // Until the welcome, a cell that names no connection may be from an earlier one.
            State::Dialing { crossed: Some(link), .. } if link.has_link_cells() => link,
            _ => return None,
        };
        match link.check(datagram) {
            Ok(checked) => return Some(checked),
            Err(Rejection::Flaw(flaw)) => drops.count(flaw),
            Err(Rejection::Stale) => drops.stale += 1,
            Err(Rejection::Unauthenticated) => drops.unauthenticated += 1,
        }
        None
    }

    /// Whether a reset that names `id` is about this connection.
    pub fn is_reset_by(&self, id: u64) -> bool {
        self.path().is_some_and(|path| path.link.is_reset_by(id))
    }

    /// Takes in what the system or the network has said of datagrams to `remote`.
    pub fn on_fault(&mut self, now: Nanos, remote: SocketAddr, fault: Fault) {
        let cause = match fault {
            Fault::PortClosed => Cause::PortClosed,
            Fault::Unreachable => Cause::Unreachable,
            Fault::Dropped | Fault::TooLarge => return,
        };
        if let State::Dialing { dial, .. } = &mut self.state {
            if dial.on_rejected(remote) {
                self.doubt(now, cause);
            }
        } else if fault == Fault::PortClosed && !self.has_candidate() {
            // Routes come back, so a connection that has been made waits out an unreachable host.
            // And the old port of a peer that is moving is expected to be closed.
            let usual = if remote.ip().is_loopback() { GRACE } else { NETWORK_ICMP_GRACE };
            let grace = self.icmp_grace.unwrap_or(usual + self.time_to_answer());
            self.liveness.doubt(now, cause, grace);
        }
    }

    /// Ends the connection for `cause` shortly, unless the peer is heard first.
    pub fn doubt(&mut self, now: Nanos, cause: Cause) {
        self.liveness.doubt(now, cause, GRACE + self.time_to_answer());
    }

    /// Has a peer's silence not count while its host answers for it.
    pub fn ask_host(&mut self, sink: &dyn DatagramSink) {
        if !(self.outlasts_stops && self.liveness.is_long_silent()) {
            self.knocks = Vec::new();
        } else if self.knocks.is_empty() {
            let routes = match &self.state {
                State::Dialing { dial, .. } => dial.routes(),
                _ => std::slice::from_ref(&self.route),
            };
            self.knocks.extend(routes.iter().filter_map(|route| sink.knock(route.remote)));
        } else if self.knocks.iter().any(|has_answered| has_answered()) {
            self.liveness.excuse_silence();
            self.knocks.clear();
        }
    }

    /// Called when the peer has been quiet for too long. Unless this gives the peer up, an open
    /// connection's first channel sends it a probe.
    pub fn check_liveness(&mut self, now: Nanos) -> Result<(), Cause> {
        let is_elsewhere = self.has_candidate();
        let time_to_answer = self.time_to_answer();
        self.liveness
            .check(now, time_to_answer)
            .map_err(|cause| if is_elsewhere { Cause::AddressChanged } else { cause })?;
        match &mut self.state {
            State::Dialing { dial, .. } => dial.retry_now(now),
            State::Open(path) => {
                path.pipe.on_idle(now);
                path.waiting.shrink_to(4);
            }
            _ => {}
        }
        Ok(())
    }

    /// How long the peer can take to answer a probe, allowing for the loss of a first one.
    pub fn time_to_answer(&self) -> Nanos {
        self.path().map_or(0, |path| 2 * path.pipe.probe_timeout())
    }
}
