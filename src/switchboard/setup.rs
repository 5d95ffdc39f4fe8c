//! Making connections: hello, challenge, join, welcome.
//!
//! Each answer is one cell, as was the question, and nothing is stored before a join shows by its
//! cookie that the caller receives at its address.

use super::connection::{Connection, Phase};
use super::dial::Dial;
use super::{Switchboard, send_setup};
use crate::cell::Cell;
use crate::link::packet::{Offer, Refusal, Setup, VERSION};
use crate::peer::{Cause, Peer};
use crate::route::{Outlet, Route};
use crate::time::{Nanos, SECOND};

/// Leaves room for a few restarts, and stops one socket from filling the table.
const MAX_CONNECTIONS_PER_ADDRESS: usize = 4;
/// How long a welcomed caller has to send its first datagram.
const WELCOME_TIMEOUT: Nanos = 30 * SECOND;

impl Switchboard {
    /// Starts connecting to a host by any of `routes`, unless there is a connection already.
    pub fn dial(
        &mut self,
        now: Nanos,
        routes: Vec<Route>,
        is_to_self: bool,
        outlet: &mut dyn Outlet,
    ) -> Result<Peer, Cause> {
        let existing = (routes.iter().flat_map(|route| self.table.at(route.remote)))
            .filter(|connection| connection.circuit.farewell.is_none())
            .max_by_key(|connection| connection.peer)
            .map(|connection| connection.peer.index());
        let slot = match existing {
            Some(slot) => slot,
            None => self.admit(now, *routes.first().ok_or(Cause::Unreachable)?, outlet)?,
        };
        let entry = self.table.get_mut(slot).ok_or(Cause::Unknown)?;
        let peer = entry.connection.peer;
        entry.is_known = true;
        if matches!(entry.connection.phase, Phase::Welcomed) {
            let addresses = routes.iter().map(|route| route.remote).collect();
            entry.connection.phase = Phase::Dialing(Dial::new(now, routes));
            entry.connection.is_to_self = is_to_self;
            self.table.set_addresses(slot, addresses);
            self.touch(slot);
        }
        Ok(peer)
    }

    fn admit(&mut self, now: Nanos, route: Route, outlet: &mut dyn Outlet) -> Result<usize, Cause> {
        if self.table.len() >= self.limits.max_peers {
            return Err(Cause::TooManyPeers);
        }
        let (id, nonce) = outlet.random().zip(outlet.random()).ok_or(Cause::Unreachable)?;
        let offer = Offer { id, nonce, max_message_bytes: self.limits.max_message_bytes };
        let (limits, bare) = (&self.limits, self.gate.framing.bare);
        let slot = self
            .table
            .insert(|slot| Connection::new(now, Peer::new(slot), route, offer, limits, bare));
        if bare {
            // Bare cells carry no ID, so an address has one connection at a time.
            self.end_predecessors(slot);
        }
        Ok(slot)
    }

    /// Takes in a set-up cell, and returns the answer to it.
    #[cold]
    pub(super) fn on_setup(
        &mut self,
        now: Nanos,
        route: Route,
        cell: &Cell,
        setup: Setup,
        outlet: &mut dyn Outlet,
    ) -> Option<Setup> {
        let refuse = |to, choice, reason| Some(Setup::Refusal { to, reason, choice });
        match (setup, self.gate.authenticate(cell)) {
            (Setup::ForeignHello { from, choice }, _) => {
                refuse(from, choice, Refusal::Version(VERSION))
            }
            (Setup::Refusal { to, reason, .. }, _) => self.on_refusal(now, to, reason),
            (Setup::Reset { id }, _) => self.on_reset(now, route, id),
            (Setup::Hello { from, choice }, Err(reason)) => {
                self.strays.drops.unauthenticated += 1;
                refuse(from, choice, reason)
            }
            (_, Err(_)) => {
                self.strays.drops.unauthenticated += 1;
                None
            }
            (Setup::Join { offer, .. }, _) if self.is_reflected(offer) => None,
            (Setup::Join { cookie, offer, choice }, Ok(()))
                if self.gate.accepts(now, route.remote, offer.id, cookie) =>
            {
                match self.on_join(now, route, offer, outlet) {
                    Some(ours) => Some(Setup::Welcome { to: offer.id, offer: ours }),
                    None => refuse(offer.id, choice, Refusal::Full),
                }
            }
            (
                Setup::Hello { from, choice }
                | Setup::Join { offer: Offer { id: from, .. }, choice, .. },
                Ok(()),
            ) => {
                let cookie = self.gate.cookie(now, route.remote, from);
                Some(Setup::Challenge { to: from, cookie, choice })
            }
            (Setup::Challenge { to, cookie, choice }, Ok(())) => {
                let connection = self.dialing(to)?;
                if let Phase::Dialing(dial) = &mut connection.phase
                    && dial.on_challenge(now, choice, cookie)
                {
                    connection.liveness.on_heard(now);
                }
                None
            }
            (Setup::Welcome { to, offer }, Ok(())) => self.on_welcome(now, route, to, offer),
        }
    }

    /// Whether this is our own offer, sent back by someone who needs no key for that.
    fn is_reflected(&mut self, offer: Offer) -> bool {
        let ours = self.table.with_id(offer.id).and_then(|slot| self.table.get(slot));
        ours.is_some_and(|entry| !entry.connection.is_to_self)
    }

    /// The connection `id`, if it is being dialed. It is marked for transmission.
    fn dialing(&mut self, id: u64) -> Option<&mut Connection> {
        let slot = self.table.with_id(id)?;
        self.touch(slot).filter(|connection| matches!(connection.phase, Phase::Dialing(_)))
    }

    /// Returns our side of the connection, or `None` if there is no room for it.
    fn on_join(
        &mut self,
        now: Nanos,
        route: Route,
        theirs: Offer,
        outlet: &mut dyn Outlet,
    ) -> Option<Offer> {
        if let Some(repeated) = self.table.linked_to(theirs) {
            return Some(repeated.offer);
        }
        let here = || self.table.at(route.remote);
        // If we are dialing the caller too, both calls become one connection.
        let crossed = here().find(|known| matches!(known.phase, Phase::Dialing(_)));
        let slot = match crossed.map(|connection| connection.peer.index()) {
            Some(slot) => slot,
            None if here().count() >= MAX_CONNECTIONS_PER_ADDRESS => return None,
            None => self.admit(now, route, outlet).ok()?,
        };
        self.table.link(slot, self.gate.key.as_ref(), theirs);
        let connection = self.touch(slot)?;
        connection.route = route;
        if matches!(connection.phase, Phase::Welcomed) {
            connection.liveness.tighten(WELCOME_TIMEOUT);
        }
        Some(connection.offer)
    }

    fn on_welcome(&mut self, now: Nanos, arrival: Route, to: u64, theirs: Offer) -> Option<Setup> {
        let connection = self.dialing(to)?;
        let Phase::Dialing(dial) = &connection.phase else {
            return None;
        };
        connection.route = Route { local: arrival.local, ..dial.chosen()? };
        // The probe shows the other side that our join was no replay.
        connection.circuit.sender.wants_probe = true;
        let slot = connection.peer.index();
        self.table.link(slot, self.gate.key.as_ref(), theirs);
        self.open(now, slot);
        None
    }

    /// Opens a connection whose peer has shown that it holds our ID.
    #[cold]
    pub(super) fn open(&mut self, now: Nanos, slot: usize) {
        self.end_predecessors(slot);
        let Some(entry) = self.table.get_mut(slot) else {
            return;
        };
        entry.is_known = true;
        entry.connection.open(now, &self.limits);
        let remote = entry.connection.route.remote;
        self.table.set_addresses(slot, vec![remote]);
        self.touch(slot);
        self.enqueue_if_ready(slot);
    }

    /// A new connection over the same route means that the peer has started afresh.
    fn end_predecessors(&mut self, slot: usize) {
        let Some(&Connection { route, peer, .. }) =
            self.table.get(slot).map(|entry| &entry.connection)
        else {
            return;
        };
        let bare = self.gate.framing.bare;
        let old = |known: &Connection| {
            // One that was welcomed earlier must not be opened later by a straggler.
            let is_outdone =
                known.is_open() || matches!(known.phase, Phase::Welcomed) && known.peer < peer;
            known.peer != peer && (bare || is_outdone && known.route == route)
        };
        for slot in self.slots_at(route.remote, old) {
            if let Some(connection) = self.touch(slot) {
                connection.on_superseded();
            }
            self.enqueue_if_ready(slot);
        }
    }

    fn on_refusal(&mut self, now: Nanos, to: u64, reason: Refusal) -> Option<Setup> {
        let cause = match reason {
            Refusal::Version(theirs) => Cause::VersionMismatch { ours: VERSION, theirs },
            Refusal::KeyRequired => Cause::KeyRequired,
            Refusal::KeyUnexpected => Cause::KeyUnexpected,
            Refusal::WrongKey => Cause::WrongKey,
            Refusal::Full => Cause::TooManyPeers,
        };
        self.dialing(to)?.liveness.doubt(now, cause);
        None
    }

    fn on_reset(&mut self, now: Nanos, route: Route, id: u64) -> Option<Setup> {
        let bare = self.gate.framing.bare;
        let is_meant = |known: &Connection| {
            known.is_open()
                && (bare || known.link.as_ref().is_some_and(|link| link.remote.id == id))
        };
        for slot in self.slots_at(route.remote, is_meant) {
            self.touch(slot)?.liveness.doubt(now, Cause::Restarted);
        }
        None
    }

    pub(super) fn answer(&mut self, route: &Route, setup: Setup, outlet: &mut dyn Outlet) {
        // The caller asks again if the answer is lost.
        if send_setup(&self.gate, route, setup, outlet, &mut self.strays).is_err() {
            self.strays.drops.unsent += 1;
        }
    }
}
