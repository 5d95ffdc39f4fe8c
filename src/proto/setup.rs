//! Making connections: what the [handshake](super::handshake) does to the table.

use super::Protocol;
use super::connection::Connection;
use super::handshake::{Dial, Verdict};
use crate::peer::{Cause, Peer};
use crate::route::Route;
use crate::time::Nanos;
use crate::wire::cell::Cell;
use crate::wire::{Offer, Refusal, Setup};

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
            .filter(|(_, connection)| !connection.is_closing())
            .max_by_key(|(_, connection)| connection.peer())
            .map(|(slot, _)| slot);
        let slot = match existing {
            Some(slot) => slot,
            None => self.add_connection(now, routes[0])?,
        };
        let entry = &mut self.table[slot];
        entry.is_known = true;
        let peer = entry.connection.peer();
        if existing.is_none() || entry.connection.is_accepted() {
            let addresses = routes.iter().map(|route| route.remote).collect();
            self.table.set_addresses(slot, addresses);
            self.mark_dirty(slot).dial(Dial::new(now, routes), is_to_self);
        }
        Ok(peer)
    }

    /// Adds a connection that must at once be dialed, or given the link of a join.
    fn add_connection(&mut self, now: Nanos, route: Route) -> Result<usize, Cause> {
        if self.table.len() >= self.config.max_peers {
            return Err(Cause::TooManyPeers);
        }
        let (id, nonce) = (self.random)().zip((self.random)()).ok_or(Cause::Unreachable)?;
        let offer = Offer { id, nonce, max_message_bytes: self.config.max_message_bytes };
        let slot = self.table.insert(|peer| Connection::new(now, peer, route, offer, &self.config));
        if !self.config.framing.has_connection_ids() {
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
                    Some(ours) => Setup::Welcome { to: offer.id, offer: ours },
                    None => Setup::Refusal { to: offer.id, reason: Refusal::Full, choice },
                });
            }
            Verdict::Challenge { to, cookie, choice } => {
                let slot = self.dialing(to)?;
                self.mark_dirty(slot).on_challenge(now, choice, cookie);
            }
            Verdict::Welcome { to, offer } => {
                let slot = self.dialing(to)?;
                let route =
                    Route { local: route.local, ..self.table[slot].connection.chosen_route()? };
                self.link(slot, route, offer);
                self.open(now, slot);
                // The probe shows the other side that our join was no replay.
                self.mark_dirty(slot).request_probe();
            }
            Verdict::Refused { to, cause } => {
                let slot = self.dialing(to)?;
                self.mark_dirty(slot).doubt(now, cause);
            }
            Verdict::Reset { id } => {
                for slot in self.table.live_slots_at(route.remote, |known| known.is_reset_by(id)) {
                    self.mark_dirty(slot).doubt(now, Cause::Restarted);
                }
            }
        }
        None
    }

    /// Whether this is our own offer, sent back by someone who needs no key for that.
    fn is_reflected(&mut self, offer: Offer) -> bool {
        self.table.with_id(offer.id).is_some_and(|slot| !self.table[slot].connection.is_to_self())
    }

    /// The slot of the connection `id`, if it is being dialed.
    fn dialing(&mut self, id: u64) -> Option<usize> {
        self.table.with_id(id).filter(|&slot| self.table[slot].connection.is_dialing())
    }

    /// Returns our side of the connection, or `None` if there is no room for it.
    fn on_join(&mut self, now: Nanos, route: Route, theirs: Offer) -> Option<Offer> {
        if let Some(repeated) = self.table.linked_to(theirs) {
            return Some(repeated.local_offer());
        }
        let here = || self.table.live_at(route.remote);
        // If we are dialing the caller too, both calls become one connection.
        let crossed = here().find(|(_, known)| known.is_dialing()).map(|(slot, _)| slot);
        let slot = match crossed {
            Some(slot) => slot,
            None if here().count() >= MAX_CONNECTIONS_PER_ADDRESS => return None,
            None => self.add_connection(now, route).ok()?,
        };
        self.link(slot, route, theirs);
        Some(self.mark_dirty(slot).local_offer())
    }

    /// Gives a connection that is not open yet its link to the side that offered `theirs`.
    fn link(&mut self, slot: usize, route: Route, theirs: Offer) {
        self.table.set_remote_id(slot, theirs.id);
        let connection = &mut self.table[slot].connection;
        let link = self.handshake.negotiate(connection.local_offer(), theirs);
        connection.set_link(link, route, theirs);
    }

    /// Opens a connection whose peer has shown that it holds our ID.
    #[cold]
    pub(super) fn open(&mut self, now: Nanos, slot: usize) {
        self.end_predecessors(slot);
        let entry = &mut self.table[slot];
        (entry.is_known, entry.must_announce) = (true, true);
        entry.connection.open(now, &self.config);
        let remote = entry.connection.route().remote;
        self.table.set_addresses(slot, vec![remote]);
        self.mark_dirty(slot);
        self.schedule(slot);
    }

    /// A new connection over the same route means that the peer has started afresh.
    fn end_predecessors(&mut self, slot: usize) {
        let successor = &self.table[slot].connection;
        let (route, peer) = (*successor.route(), successor.peer());
        let has_ids = self.config.framing.has_connection_ids();
        let is_replaced = |known: &Connection| {
            // One that was accepted earlier must not be opened later by a straggler.
            let is_older = known.is_established() || known.is_accepted() && known.peer() < peer;
            // Without IDs, the cells of two connections at one address could not be told apart.
            known.peer() != peer && (!has_ids || is_older && *known.route() == route)
        };
        for slot in self.table.live_slots_at(route.remote, is_replaced) {
            self.mark_dirty(slot).on_replaced();
            self.schedule(slot);
        }
    }
}
