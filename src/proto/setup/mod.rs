//! Making connections: what the [handshake](super::handshake) does to the table.

mod admission;
mod refusals;
mod room;

pub(super) use admission::Applicant;
pub(super) use refusals::RefusalLog;

use super::Protocol;
use super::channel::Channel;
use super::connection::{Connection, End};
use super::handshake::{Dial, Join, Session, Verdict};
use super::recovery::INITIAL_WINDOW;
use crate::key::{PublicKey, Secret};
use crate::peer::{Cause, Peer};
use crate::route::{DatagramSink, Route};
use crate::time::Nanos;
use crate::wire::cell::Cell;
use crate::wire::{self, Features, MIN_WINDOW_CELLS, Offer, Refusal, Setup};

/// Leaves room for a few restarts, and stops one socket from filling the table.
const MAX_CONNECTIONS_PER_ADDRESS: usize = 4;
/// The same limit, counting also the connections that have ended and wait for the program to poll.
/// Each join and each removal looks at all that its address has.
pub(super) const MAX_SLOTS_PER_ADDRESS: usize = 256;

/// Whose call a link comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Caller {
    We,
    They,
}

/// An endpoint that is to be called.
pub(crate) struct Callee {
    /// Any of these may lead to it.
    pub routes: Vec<Route>,
    /// Whether one of them leads to the caller itself.
    pub is_self: bool,
    /// Who must answer.
    pub identity: Option<PublicKey>,
    /// Its key, if that is not the caller's.
    pub key: Option<Secret>,
}

impl Protocol {
    /// Starts connecting to `callee`, unless there is a connection already that is not among those `ending`.
    pub fn dial(&mut self, now: Nanos, callee: Callee, ending: &[Peer]) -> Result<Peer, Cause> {
        let Callee { routes, is_self, identity, key } = callee;
        let is_for_callee = |&slot: &usize| {
            let known = self.table.connection(slot).own_handshake();
            known.is_none_or(|known| key.as_ref().is_some_and(|key| known.has_key(key)))
        };
        let existing = (routes.iter().flat_map(|route| self.table.live_at(route.remote)))
            .filter(|&slot| !self.table[slot].channel.is_closing())
            .filter(|&slot| self.table.connection(slot).identity() == identity)
            .filter(|&slot| !ending.contains(&self.table[slot].channel.peer()))
            .filter(is_for_callee)
            .max_by_key(|&slot| self.table[slot].channel.peer());
        let slot = match existing {
            Some(slot) => slot,
            None => {
                let offer = self.new_offer()?;
                self.add_connection(now, routes[0], offer)
            }
        };
        let entry = &mut self.table[slot];
        entry.is_known = true;
        let peer = entry.channel.peer();
        if existing.is_none() || self.table.connection(slot).is_accepted() {
            let addresses = routes.iter().map(|route| route.remote).collect();
            self.table.set_addresses(slot, addresses);
            let handshake = key.map(|key| self.handshake.with_key(key));
            let connection = self.mark_dirty(slot).connection;
            connection.dial(Dial::new(now, routes), is_self);
            connection.set_own_handshake(handshake);
            connection.set_identity(identity);
        }
        Ok(peer)
    }

    /// This side's offer for a new connection, if there is room for one.
    fn new_offer(&mut self) -> Result<Offer, Cause> {
        if !self.has_room() {
            return Err(Cause::TooManyPeers);
        }
        let (id, nonce) = (self.random)().zip((self.random)()).ok_or(Cause::Unreachable)?;
        let id = self.config.member.as_ref().map_or(id, |member| member.own(id));
        // A first window can be sent with no wait for credit, unless such windows could overrun the
        // socket's buffer together.
        let fitting = self.active_peers.cells_for_each_of(self.table.len() + 1);
        let credit =
            fitting.clamp(MIN_WINDOW_CELLS, INITIAL_WINDOW).min(self.config.window_cells[0]);
        let offer = Offer {
            id,
            nonce,
            max_message_bytes: self.config.max_message_bytes,
            version: self.handshake.framing.format().version,
            credit: credit as u16,
            // The handshake fills these in.
            features: Features::NONE,
        };
        Ok(offer.as_sent())
    }

    /// Adds a connection that must at once be dialed, or given the link of a join.
    pub(super) fn add_connection(&mut self, now: Nanos, route: Route, offer: Offer) -> usize {
        let connection = Connection::new(now, route, offer, &self.config);
        let slot = self.table.insert(connection, |peer| Channel::new(now, peer, 0, &self.config));
        if !self.handshake.framing.has_connection_ids() {
            self.end_predecessors(now, slot);
        }
        slot
    }

    /// Takes in a set-up cell with any that follow it, and returns the response to it.
    pub(super) fn on_setup(
        &mut self,
        now: Nanos,
        route: Route,
        cells: &[Cell],
        setup: Setup,
    ) -> Option<Setup> {
        self.strays.datagrams_received += 1;
        if let Some(refusal) = self.refuse_stranger(route, setup) {
            return Some(refusal);
        }
        let answered = match setup {
            Setup::Challenge { to, .. } | Setup::Welcome { to, .. } => self.table.with_id(to),
            _ => None,
        };
        let own = answered.and_then(|slot| self.table.connection(slot).own_handshake());
        match own.unwrap_or(&self.handshake).judge(now, route.remote, &cells[0], setup) {
            Verdict::Respond(response) => return Some(response),
            Verdict::Unauthenticated(response) => {
                self.strays.drops.unauthenticated += 1;
                return response;
            }
            Verdict::Unfit(reason, response) => {
                self.refusals.note(now, route.remote, reason, None);
                return Some(response);
            }
            Verdict::Join { offer, .. } if self.is_reflected(offer) => {}
            Verdict::Join { offer, choice } if setup.has_noise() => {
                match wire::noise_in(&cells[1..]) {
                    Some(message) => self.joins.push(Join { route, offer, choice }, message),
                    None => self.on_malformed(),
                }
            }
            // This side's own call has opened the connection, and a welcome would give it another key.
            Verdict::Join { offer, .. }
                if (self.table.linked_to(offer))
                    .is_some_and(|known| known.is_open() && known.own_handshake().is_some()) => {}
            Verdict::Join { offer, choice } => {
                return Some(match self.on_join(now, route, offer) {
                    Some(ours) => Setup::Welcome { to: offer.id, offer: ours.answering(offer) },
                    None => Setup::Refusal { to: offer.id, reason: Refusal::Full, choice },
                });
            }
            Verdict::Challenge { to, challenge } => {
                let slot = self.dialing(to)?;
                self.mark_dirty(slot);
                let connection = self.table.channel_mut(slot).connection;
                connection.on_challenge(now, challenge, &self.handshake, &mut self.random);
            }
            Verdict::Welcome { to, offer } => {
                let slot = self.dialing(to)?;
                let message = wire::noise_in(&cells[1..]);
                let connection = self.table.channel_mut(slot).connection;
                let (called, session) =
                    connection.on_welcome(offer, &message.unwrap_or_default())?;
                let routes = [Route { remote: called.remote, ..route }, route];
                self.link(slot, routes, offer.with_rings(false), session, Caller::We);
                if offer.features.has_rings() {
                    self.table.channel_mut(slot).connection.use_called_rings();
                }
                self.open(now, slot);
                // The probe shows the other side that our join was no replay.
                self.mark_dirty(slot).channel.request_probe();
            }
            Verdict::Refused { to, cause } => {
                let slot = self.dialing(to)?;
                self.mark_dirty(slot).connection.doubt(now, cause);
            }
            Verdict::Reset { id } => {
                let is_reset = |&slot: &usize| self.table.connection(slot).is_reset_by(id);
                for slot in Vec::from_iter(self.table.live_at(route.remote).filter(is_reset)) {
                    self.mark_dirty(slot).connection.doubt(now, Cause::Restarted);
                }
            }
        }
        None
    }

    /// Takes any rings that the caller at `route` has brought for the connection `id`, which is being
    /// welcomed. Returns whether there are some.
    pub(super) fn admit_rings(
        &mut self,
        id: u64,
        route: &Route,
        sink: &mut dyn DatagramSink,
    ) -> bool {
        let Some(slot) = self.table.with_id(id) else { return false };
        let connection = self.table.channel_mut(slot).connection;
        let Some(theirs) = connection.remote_offer() else { return false };
        if connection.ended().is_none() && !connection.has_admitted(theirs) {
            connection.keep_rings(sink.admit(route, theirs), theirs, sink);
        }
        connection.has_admitted(theirs)
    }

    /// The refusal of a call to an endpoint that accepts none. A call that crosses its own is answered.
    fn refuse_stranger(&self, route: Route, setup: Setup) -> Option<Setup> {
        let (to, choice) = match setup {
            _ if self.config.accepts_connections => return None,
            Setup::Hello { from, choice, .. } => (from, choice),
            Setup::Join { offer, choice, .. } => (offer.id, choice),
            _ => return None,
        };
        if self.table.live_at(route.remote).any(|slot| self.table.connection(slot).is_dialing()) {
            return None;
        }
        Some(Setup::Refusal { to, reason: Refusal::NotAccepting, choice })
    }

    /// Whether this is our own offer. Anyone can send a join back to its sender, even without the key.
    fn is_reflected(&mut self, offer: Offer) -> bool {
        self.table.with_id(offer.id).is_some_and(|slot| !self.table.connection(slot).is_to_self())
    }

    /// The slot of the connection `id`, if it is being dialed.
    fn dialing(&mut self, id: u64) -> Option<usize> {
        self.table.with_id(id).filter(|&slot| self.table.connection(slot).is_dialing())
    }

    /// Returns our side of the connection, or `None` if there is no room for it.
    fn on_join(&mut self, now: Nanos, route: Route, theirs: Offer) -> Option<Offer> {
        if let Some(repeated) = self.table.linked_to(theirs) {
            return Some(repeated.local_offer());
        }
        let (crossed, ours) = self.place_for(route, None)?;
        let slot = crossed.unwrap_or_else(|| self.add_connection(now, route, ours));
        self.link(slot, [route; 2], theirs, None, Caller::They);
        Some(self.mark_dirty(slot).connection.local_offer())
    }

    /// This side's offer to a new caller with this `identity`, or `None` if there is no room. If we
    /// are dialing the caller too, both calls become one connection, whose slot this also returns.
    pub(super) fn place_for(
        &mut self,
        route: Route,
        identity: Option<PublicKey>,
    ) -> Option<(Option<usize>, Offer)> {
        let here = || self.table.live_at(route.remote).map(|it| (it, self.table.connection(it)));
        let crossed = here().find(|(_, known)| known.is_dialing() && known.identity() == identity);
        match crossed {
            Some((slot, known)) => Some((Some(slot), known.local_offer())),
            None if here().count() >= MAX_CONNECTIONS_PER_ADDRESS => None,
            None if self.table.slots_at(route.remote).count() >= MAX_SLOTS_PER_ADDRESS => None,
            None if !self.has_room_for(route.remote.ip()) => None,
            None => Some((None, self.new_offer().ok()?)),
        }
    }

    /// Gives a connection that is not open yet its link to the side that offered `theirs`. The
    /// `routes` are the one to send to, and the one that the offer has come by.
    pub(super) fn link(
        &mut self,
        slot: usize,
        routes: [Route; 2],
        theirs: Offer,
        session: Option<Session>,
        caller: Caller,
    ) {
        self.table.set_remote_id(slot, theirs.id);
        let connection = self.table.channel_mut(slot).connection;
        let ours = connection.local_offer();
        let secrets = session.map(|Session { secrets: [outgoing, incoming], identity }| {
            connection.set_identity(identity);
            // A connection that is its own peer has one direction.
            let is_own_peer = connection.is_to_self() && ours.id == theirs.id;
            if is_own_peer { [outgoing.clone(), outgoing] } else { [outgoing, incoming] }
        });
        let own = connection.own_handshake().filter(|_| caller == Caller::We);
        let link = own.unwrap_or(&self.handshake).negotiate(ours, theirs, secrets);
        connection.set_link(link, routes, theirs);
    }

    /// Opens a connection whose peer has shown that it holds our ID.
    #[cold]
    pub(super) fn open(&mut self, now: Nanos, slot: usize) {
        self.end_predecessors(now, slot);
        let entry = &mut self.table[slot];
        entry.is_known = true;
        entry.must_announce = true;
        let mut first = self.table.channel_mut(slot);
        first.connection.open(now, &self.config);
        first.open();
        self.spare_rings.extend(first.connection.take_spare_rings());
        let remote = first.connection.route().remote;
        self.table.set_addresses(slot, vec![remote]);
        self.mark_dirty(slot);
        self.schedule(slot);
    }

    /// Ends every connection without a word, in a child that has taken the endpoint over. They are its
    /// parent's: the two would take each other's answers, and seal datagrams with the same nonces.
    pub fn end_inherited(&mut self) {
        self.applicants.clear();
        let mut all =
            Vec::from_iter(self.channels().map(|channel| (!channel.is_first(), channel.peer())));
        // A further channel has a farewell to say, unless its connection has ended before.
        all.sort_unstable();
        for (_, peer) in all {
            self.mark_dirty(peer.index()).end_in_child();
        }
    }

    /// A new connection over the same route means that the peer has started afresh. One with another
    /// identity does not speak for the peer, which is then asked.
    fn end_predecessors(&mut self, now: Nanos, slot: usize) {
        let route = *self.table.connection(slot).route();
        let peer = self.table[slot].channel.peer();
        let has_ids = self.handshake.framing.has_connection_ids();
        let is_replaced = |&other: &usize| {
            let known = self.table.connection(other);
            let known_peer = self.table[other].channel.peer();
            // One that was accepted earlier must not be opened later by a straggler.
            let is_older = known.is_open() || known.is_accepted() && known_peer < peer;
            // Without IDs, the cells of two connections at one address could not be told apart.
            known_peer != peer && (!has_ids || is_older && *known.route() == route)
        };
        let identity = self.table.connection(slot).identity();
        for slot in Vec::from_iter(self.table.live_at(route.remote).filter(is_replaced)) {
            let mut known = self.mark_dirty(slot);
            if known.connection.is_open() && known.connection.identity() != identity {
                known.connection.doubt(now, Cause::Restarted);
            } else {
                known.end(End::Replaced);
            }
            self.schedule(slot);
        }
    }
}
