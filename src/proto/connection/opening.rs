//! A connection before it is open.

use super::liveness::Liveness;
use super::path::Path;
use super::{Connection, State};
use crate::proto::Config;
use crate::proto::handshake::{Dial, Handshake};
use crate::proto::link::Link;
use crate::route::{DatagramSink, Route};
use crate::time::{NEVER, Nanos, SECOND};
use crate::wire::Offer;

/// How long an accepted caller has to send its first datagram, even where peers have no timeout.
const ACCEPT_TIMEOUT: Nanos = 30 * SECOND;

impl Connection {
    #[inline]
    pub(in crate::proto) fn local_offer(&self) -> Offer {
        self.local_offer
    }

    pub(in crate::proto) fn remote_offer(&self) -> Option<Offer> {
        self.remote_offer
    }

    pub(in crate::proto) fn is_to_self(&self) -> bool {
        self.is_to_self
    }

    pub(in crate::proto) fn is_dialing(&self) -> bool {
        matches!(self.state, State::Dialing { .. })
    }

    pub(in crate::proto) fn is_accepted(&self) -> bool {
        matches!(self.state, State::Accepted(_))
    }

    /// Starts calling. An accepted connection keeps its link, in case the peer's call is genuine.
    pub(in crate::proto) fn dial(&mut self, dial: Dial, is_to_self: bool) {
        let crossed = match self.state.take() {
            State::New => None,
            State::Accepted(link) => Some(link),
            _ => unreachable!("only a new or an accepted connection is dialed"),
        };
        (self.state, self.is_to_self) = (State::Dialing { dial, crossed }, is_to_self);
    }

    pub(in crate::proto) fn on_challenge(&mut self, now: Nanos, choice: u8, cookie: u64) {
        if let State::Dialing { dial, .. } = &mut self.state
            && dial.on_challenge(now, choice, cookie)
        {
            self.liveness.on_heard(now);
        }
    }

    /// The route that has answered our hello. A welcome before that is not for this call.
    pub(in crate::proto) fn chosen_route(&self) -> Option<Route> {
        if let State::Dialing { dial, .. } = &self.state { dial.chosen() } else { None }
    }

    /// Gives the connection the link that a join or a welcome has led to.
    pub(in crate::proto) fn set_link(&mut self, link: Link, route: Route, remote: Offer) {
        (self.route, self.remote_offer) = (route, Some(remote));
        match &mut self.state {
            State::New => {
                self.state = State::Accepted(link);
                self.liveness.limit_timeout(ACCEPT_TIMEOUT);
            }
            State::Dialing { crossed, .. } => {
                let replaced = crossed.replace(link);
                debug_assert!(replaced.is_none_or(|old| old.is_unused()), "a nonce could repeat");
            }
            _ => unreachable!("a link is keyed only before its first datagram"),
        }
    }

    /// Opens a connection that has its link. If the program has closed it meanwhile, it goes
    /// straight on to closing.
    pub(in crate::proto) fn open(&mut self, now: Nanos, config: &Config) {
        let (State::Accepted(link) | State::Dialing { crossed: Some(link), .. }) =
            self.state.take()
        else {
            unreachable!("only a connection that has a link is opened, and only once")
        };
        self.lanes.open(link.format());
        self.state = State::Open(Path::new(link));
        self.liveness = Liveness::new(now, config.peer_timeout);
        if self.lanes.send.requests.is_closed() {
            self.close();
        }
    }

    /// Sends the hellos or the join if they are due, and returns when they next are.
    #[cold]
    pub(super) fn redial(
        &mut self,
        now: Nanos,
        handshake: &Handshake,
        sink: &mut dyn DatagramSink,
    ) -> Nanos {
        let State::Dialing { dial, .. } = &mut self.state else { return NEVER };
        if dial.retry_at() > now {
            return dial.retry_at();
        }
        let must_hold_back = dial.is_retry() && sink.is_backed_up();
        let attempts = dial.attempt(now, self.local_offer);
        let retry_at = dial.retry_at();
        for (route, setup) in attempts.into_iter().filter(|_| !must_hold_back) {
            if let Err(fault) = handshake.send(&route, setup, sink, &mut self.counters) {
                self.on_fault(now, route.remote, fault);
            }
        }
        retry_at
    }
}
