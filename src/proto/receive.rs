//! Taking each datagram of a read to its connection, or to the handshake.

use std::net::SocketAddr;

use super::Protocol;
use super::connection::Lone;
use crate::route::{DatagramSink, Fault, Route};
use crate::time::Nanos;
use crate::wire::cell::Cell;
use crate::wire::{Addressee, Datagram, Setup};

/// The one cell that answers a read which belongs to no connection.
#[must_use = "pass it to `send_response`"]
pub(crate) struct SetupResponse(Route, Setup);

impl Protocol {
    /// Takes in one read: any number of datagrams from one sender, end to end.
    ///
    /// There is at most one cell in response, so a stranger is never sent more than it sent. It is
    /// returned and not sent, because the transport is still lending out `read`.
    #[inline]
    pub fn on_read(
        &mut self,
        now: Nanos,
        route: Route,
        mut read: &mut [Cell],
    ) -> Option<SetupResponse> {
        let mut response = None;
        while let Some(datagram) = self.config.framing.next_datagram(&mut read) {
            let addressee = self.config.framing.addressee(&datagram);
            let slot = match addressee {
                Addressee::Id(id) => self.table.with_id(id),
                Addressee::Address => self.table.live_at(route.remote).next().map(|(slot, _)| slot),
                Addressee::Setup(_) | Addressee::Nobody => None,
            };
            match slot {
                Some(slot) => self.on_datagram(now, slot, datagram),
                None => response = self.on_stray(now, route, addressee, &datagram).or(response),
            }
        }
        response.map(|setup| SetupResponse(route, setup))
    }

    #[cold]
    pub fn send_response(
        &mut self,
        SetupResponse(route, setup): SetupResponse,
        sink: &mut dyn DatagramSink,
    ) {
        // The caller asks again if the response is lost.
        if self.handshake.send(&route, setup, sink, &mut self.strays).is_err() {
            self.strays.drops.unsent += 1;
        }
    }

    /// Takes in `read` by the [fast path](super::connection::fast_path), if it is a lone message
    /// and no other waits for its handler. If not, nothing has changed.
    #[inline(always)]
    pub fn take_lone<'a>(&mut self, now: Nanos, read: &'a mut [Cell]) -> Option<Lone<'a>> {
        if self.turns() > 0 {
            return None;
        }
        let datagram = Datagram::of_one_cell(read)?;
        let Addressee::Id(id) = self.config.framing.addressee(&datagram) else { return None };
        let slot = self.table.with_id(id)?;
        let entry = Some(&mut self.table[slot]).filter(|entry| !entry.must_announce)?;
        let lone = entry.connection.take_lone(now, datagram, &mut self.active_peers)?;
        self.mark_dirty(slot);
        Some(lone)
    }

    #[inline]
    fn on_datagram(&mut self, now: Nanos, slot: usize, datagram: Datagram<'_>) {
        let connection = &mut self.table[slot].connection;
        let Some(checked) = connection.check(datagram) else { return };
        if !connection.is_established() {
            // Only a peer that has had our welcome or our join can make a datagram that passes.
            self.open(now, slot);
        }
        self.table[slot].connection.on_datagram(now, checked, &mut self.active_peers);
        self.mark_dirty(slot);
        self.schedule(slot);
    }

    /// Takes in a datagram that belongs to no connection, and returns the response to it.
    #[cold]
    fn on_stray(
        &mut self,
        now: Nanos,
        route: Route,
        addressee: Addressee,
        datagram: &Datagram<'_>,
    ) -> Option<Setup> {
        if let Err(flaw) = datagram.check() {
            self.strays.drops.count(flaw);
            return None;
        }
        let id = match addressee {
            Addressee::Setup(setup) => return self.on_setup(now, route, &datagram.cells[0], setup),
            Addressee::Nobody => {
                self.on_malformed();
                return None;
            }
            Addressee::Id(id) => id,
            Addressee::Address => 0,
        };
        self.strays.drops.unknown_connection += 1;
        Some(Setup::Reset { id })
    }

    /// Counts a read that is not a whole number of cells.
    pub fn on_malformed(&mut self) {
        self.strays.drops.malformed += 1;
    }

    /// Takes in the network's report about datagrams to `remote`.
    #[cold]
    pub fn on_fault(&mut self, now: Nanos, remote: SocketAddr, fault: Fault) {
        for slot in self.table.live_slots_at(remote, |_| true) {
            self.mark_dirty(slot).on_fault(now, remote, fault);
        }
    }
}
