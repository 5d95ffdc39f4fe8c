//! Making connections: what the [handshake](super::handshake) does to the table.

use super::Protocol;
use super::channel::Channel;
use super::connection::{Connection, End};
use super::handshake::{Dial, Verdict};
use super::recovery::INITIAL_WINDOW;
use crate::peer::{Cause, Peer};
use crate::route::Route;
use crate::time::Nanos;
use crate::wire::cell::Cell;
use crate::wire::{Format, MIN_WINDOW_CELLS, Offer, Refusal, Setup};

/// Leaves room for a few restarts, and stops one socket from filling the table.
const MAX_CONNECTIONS_PER_ADDRESS: usize = 4;

impl Protocol {
    /// Starts connecting to a host by any of `routes`, unless there is a connection already.
    /// `is_to_self` says that one of the routes leads to this endpoint.
    pub fn dial(
        &mut self,
        now: Nanos,
        routes: Vec<Route>,
        is_to_self: bool,
    ) -> Result<Peer, Cause> {
        let existing = (routes.iter().flat_map(|route| self.table.live_at(route.remote)))
            .filter(|&slot| !self.table[slot].channel.is_closing())
            .max_by_key(|&slot| self.table[slot].channel.peer());
        let slot = match existing {
            Some(slot) => slot,
            None => self.add_connection(now, routes[0])?,
        };
        let entry = &mut self.table[slot];
        entry.is_known = true;
        let peer = entry.channel.peer();
        if existing.is_none() || self.table.connection(slot).is_accepted() {
            let addresses = routes.iter().map(|route| route.remote).collect();
            self.table.set_addresses(slot, addresses);
            self.mark_dirty(slot).connection.dial(Dial::new(now, routes), is_to_self);
        }
        Ok(peer)
    }

    /// Adds a connection that must at once be dialed, or given the link of a join.
    fn add_connection(&mut self, now: Nanos, route: Route) -> Result<usize, Cause> {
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
            version: self.handshake.newest.version,
            credit: credit as u16,
        };
        let connection = Connection::new(now, route, offer, &self.config);
        let slot = self.table.insert(connection, |peer| Channel::new(now, peer, 0, &self.config));
        if !self.handshake.framing.has_connection_ids() {
            self.end_predecessors(slot);
        }
        Ok(slot)
    }

    /// Takes in a set-up cell, and returns the response to it.
    pub(super) fn on_setup(
        &mut self,
        now: Nanos,
        route: Route,
        cell: &Cell,
        setup: Setup,
    ) -> Option<Setup> {
        self.strays.datagrams_received += 1;
        match self.handshake.judge(now, route.remote, cell, setup) {
            Verdict::Respond(response) => return Some(response),
            Verdict::Unauthenticated(response) => {
                self.strays.drops.unauthenticated += 1;
                return response;
            }
            Verdict::Join { offer, .. } if self.is_reflected(offer) => {}
            Verdict::Join { offer, choice } => {
                return Some(match self.on_join(now, route, offer) {
                    Some(ours) => Setup::Welcome {
                        to: offer.id,
                        offer: ours.in_format(Format::up_to(offer.version)),
                    },
                    None => Setup::Refusal { to: offer.id, reason: Refusal::Full, choice },
                });
            }
            Verdict::Challenge { to, cookie, choice, format } => {
                let slot = self.dialing(to)?;
                self.mark_dirty(slot).connection.on_challenge(now, choice, cookie, format);
            }
            Verdict::Welcome { to, offer } => {
                let slot = self.dialing(to)?;
                let called =
                    Route { remote: self.table.connection(slot).chosen_route()?.remote, ..route };
                self.link(slot, [called, route], offer);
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

    /// Whether this is our own offer, sent back by someone who needs no key for that.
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
        let here = || self.table.live_at(route.remote);
        // If we are dialing the caller too, both calls become one connection.
        let crossed = here().find(|&slot| self.table.connection(slot).is_dialing());
        let slot = match crossed {
            Some(slot) => slot,
            None if here().count() >= MAX_CONNECTIONS_PER_ADDRESS => return None,
            None => self.add_connection(now, route).ok()?,
        };
        self.link(slot, [route; 2], theirs);
        Some(self.mark_dirty(slot).connection.local_offer())
    }

    /// Gives a connection that is not open yet its link to the side that offered `theirs`. The
    /// `routes` are the one to send to, and the one that the offer has come by.
    fn link(&mut self, slot: usize, routes: [Route; 2], theirs: Offer) {
        self.table.set_remote_id(slot, theirs.id);
        let connection = self.table.channel_mut(slot).connection;
        let link = self.handshake.negotiate(connection.local_offer(), theirs);
        connection.set_link(link, routes, theirs);
    }

    /// Opens a connection whose peer has shown that it holds our ID.
    #[cold]
    pub(super) fn open(&mut self, now: Nanos, slot: usize) {
        self.end_predecessors(slot);
        let entry = &mut self.table[slot];
        (entry.is_known, entry.must_announce) = (true, true);
        let mut first = self.table.channel_mut(slot);
        first.connection.open(now, &self.config);
        first.open();
        let remote = first.connection.route().remote;
        self.table.set_addresses(slot, vec![remote]);
        self.mark_dirty(slot);
        self.schedule(slot);
    }

    /// A new connection over the same route means that the peer has started afresh.
    fn end_predecessors(&mut self, slot: usize) {
        let (route, peer) = (*self.table.connection(slot).route(), self.table[slot].channel.peer());
        let has_ids = self.handshake.framing.has_connection_ids();
        let is_replaced = |&other: &usize| {
            let (known, known_peer) =
                (self.table.connection(other), self.table[other].channel.peer());
            // One that was accepted earlier must not be opened later by a straggler.
            let is_older = known.is_open() || known.is_accepted() && known_peer < peer;
            // Without IDs, the cells of two connections at one address could not be told apart.
            known_peer != peer && (!has_ids || is_older && *known.route() == route)
        };
        for slot in Vec::from_iter(self.table.live_at(route.remote).filter(is_replaced)) {
            self.mark_dirty(slot).end(End::Replaced);
            self.schedule(slot);
        }
    }
}
