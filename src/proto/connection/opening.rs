//! A connection before it is open.

use super::liveness::Liveness;
use super::path::{Path, Ring};
use super::{Connection, Directory, State};
use crate::counters::Counters;
use crate::key::PublicKey;
use crate::peer::Cause;
use crate::proto::handshake::{Challenge, Dial, Handshake, Session};
use crate::proto::link::Link;
use crate::proto::recovery::{PathSize, Pipe};
use crate::proto::{Config, Random};
use crate::route::{DatagramSink, Route};
use crate::time::{NEVER, Nanos, SECOND};
use crate::wire::{Format, Offer};

/// How long an accepted caller has to send its first datagram, even where peers have no timeout.
const ACCEPT_TIMEOUT: Nanos = 30 * SECOND;

impl Connection {
    #[inline]
    pub fn local_offer(&self) -> Offer {
        self.local_offer
    }

    pub fn remote_offer(&self) -> Option<Offer> {
        self.remote_offer
    }

    pub fn is_to_self(&self) -> bool {
        self.is_to_self
    }

    pub fn is_dialing(&self) -> bool {
        matches!(self.state, State::Dialing { .. })
    }

    pub fn is_accepted(&self) -> bool {
        matches!(self.state, State::Accepted(_))
    }

    pub fn was_dialed(&self) -> bool {
        self.was_dialed
    }

    pub fn identity(&self) -> Option<PublicKey> {
        self.identity.as_deref().copied()
    }

    pub fn set_identity(&mut self, identity: Option<PublicKey>) {
        self.identity = identity.map(Box::new);
    }

    pub fn own_handshake(&self) -> Option<&Handshake> {
        self.own_handshake.as_deref()
    }

    pub fn set_own_handshake(&mut self, handshake: Option<Handshake>) {
        self.own_handshake = handshake.map(Box::new);
    }

    pub fn welcome(&self) -> Option<&[u8]> {
        self.welcome.as_deref()
    }

    /// Keeps the Noise message of a welcome, as a repeated join must get the same one.
    pub fn keep_welcome(&mut self, message: Vec<u8>) {
        self.welcome = Some(message.into());
    }

    /// Starts calling. An accepted connection keeps its link, in case the peer's call is genuine.
    pub fn dial(&mut self, dial: Dial, is_to_self: bool) {
        let crossed = match self.state.take() {
            State::New => None,
            State::Accepted(link) => Some(link),
            _ => unreachable!("only a new or an accepted connection is dialed"),
        };
        self.state = State::Dialing { dial, crossed };
        self.is_to_self = is_to_self;
        self.was_dialed = true;
    }

    pub fn on_challenge(
        &mut self,
        now: Nanos,
        challenge: Challenge,
        handshake: &Handshake,
        random: &mut Random,
    ) {
        let server = self.identity();
        let handshake = self.own_handshake.as_deref().unwrap_or(handshake);
        let State::Dialing { dial, .. } = &mut self.state else { return };
        // What counts is where traffic will go, and not where the challenge says that it is from.
        let Some(route) = dial.route(challenge.choice) else { return };
        let challenge = match handshake.agree(route.remote, challenge.features) {
            Ok(features) => Challenge { features, ..challenge },
            Err(cause) => return self.doubt(now, cause),
        };
        let joining = challenge.applied_to(self.local_offer);
        if challenge.features.encrypts() && dial.initiator.is_none() {
            dial.initiator =
                handshake.credentials().initiate(joining, server, random).map(Box::new);
            if dial.initiator.is_none() {
                return self.doubt(now, server.map_or(Cause::Unreachable, |_| Cause::WrongServer));
            }
        }
        if dial.on_challenge(now, challenge) {
            self.set_up_at = now;
            self.liveness.on_heard(now);
        }
    }

    /// Returns `None` unless this welcome opens the connection. Otherwise it returns the route that
    /// was called, and the session if it is encrypted.
    pub fn on_welcome(
        &mut self,
        theirs: Offer,
        message: &[u8],
    ) -> Option<(Route, Option<Session>)> {
        // Two calls that cross can have two key exchanges, or two keys. If each side has answered the
        // other's, both keep the one that the higher ID has begun.
        let calls_differ = self.welcome.is_some() || self.own_handshake.is_some();
        let has_answered = calls_differ && self.remote_offer.is_some_and(|it| it.id == theirs.id);
        let State::Dialing { dial, .. } = &mut self.state else { return None };
        if has_answered && self.local_offer.id < theirs.id {
            return None;
        }
        Some((dial.chosen()?, dial.on_welcome(theirs, message)?))
    }

    /// Gives the connection the link that a join or a welcome from `source` has led to.
    pub fn set_link(&mut self, link: Link, [route, source]: [Route; 2], remote: Offer) {
        self.route = route;
        self.source = source;
        self.remote_offer = Some(remote);
        self.welcome = None;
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

    /// Opens a connection that has its link.
    pub fn open(&mut self, now: Nanos, config: &Config) {
        let (State::Accepted(link) | State::Dialing { crossed: Some(link), .. }) =
            self.state.take()
        else {
            unreachable!("only a connection that has a link is opened, and only once")
        };
        let most = if link.has_link_cells() { config.max_carried_cells } else { 1 };
        let size = PathSize::new(most);
        // The join or the welcome may have been repeated, so this is only an upper bound.
        let pipe = Pipe::new(link.format(), size, now - self.set_up_at);
        let ring = self.route.ring.zip(self.remote_offer).map(|(id, offer)| Ring {
            id,
            connection: offer.id,
            is_introduced: false,
            is_full: false,
        });
        self.state = State::Open(Path::new(link, pipe, ring));
        self.welcome = None;
        self.liveness = Liveness::new(now, config.peer_timeout);
    }

    /// The format of an open connection, and the offers of this side and the peer.
    pub fn terms(&self) -> Option<(&'static Format, [Offer; 2])> {
        Some((self.path()?.link.format(), [self.local_offer, self.remote_offer?]))
    }

    /// The further channels of a connection that has opened.
    pub fn directory(&mut self) -> &mut Directory {
        let offers = [self.local_offer, self.remote_offer.expect("it has had a link")];
        self.directory.get_or_insert_with(|| Box::new(Directory::new(offers)))
    }

    /// Sends the hellos or the join if they are due, and returns when they next are.
    #[cold]
    pub fn redial(
        &mut self,
        now: Nanos,
        handshake: &Handshake,
        sink: &mut dyn DatagramSink,
        counters: &mut Counters,
    ) -> Nanos {
        let State::Dialing { dial, .. } = &mut self.state else { return NEVER };
        if dial.retry_at() > now {
            return dial.retry_at();
        }
        if let Some((door, route)) = dial.take_door() {
            self.rings.called = sink.call(door, &route, self.local_offer);
        }
        let must_hold_back = dial.is_retry() && sink.is_backed_up();
        let attempts = dial
            .attempt(now, self.local_offer, handshake.policy)
            .into_iter()
            .filter(|_| !must_hold_back);
        let attempts =
            Vec::from_iter(attempts.map(|(route, it)| (route, it, dial.message_for(it))));
        let retry_at = dial.retry_at();
        for (route, setup, message) in attempts {
            let handshake = self.own_handshake().unwrap_or(handshake);
            if let Err(fault) = handshake.send(&route, setup, &message, sink, counters) {
                self.on_fault(now, route.remote, fault);
            }
        }
        retry_at
    }
}
