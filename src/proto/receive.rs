//! Taking each datagram of a read to its connection, or to the handshake.

use std::net::SocketAddr;

use super::Protocol;
use super::assembly::ShortCut;
use super::channel::Lone;
use super::connection::Lookup;
use super::link::Checked;
use crate::record::{Content, Record};
use crate::route::{DatagramSink, Fault, Route};
use crate::time::Nanos;
use crate::wire::cell::Cell;
use crate::wire::{Addressee, Datagram, FRAMED, Setup, Status};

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
        mut short_cut: Option<&mut ShortCut<'_>>,
    ) -> Option<SetupResponse> {
        let mut response = None;
        while let Some(datagram) = self.handshake.framing.next_datagram(&mut read) {
            let addressee = self.handshake.framing.addressee(&datagram);
            let slot = match addressee {
                Addressee::Id(id) => self.table.with_id(id),
                Addressee::Address => self.table.live_at(route.remote).next(),
                Addressee::Setup(_) | Addressee::Nobody => None,
            };
            match slot {
                Some(slot) => {
                    self.on_datagram(now, route, slot, datagram, short_cut.as_deref_mut())
                }
                None => response = self.on_stray(now, route, addressee, &datagram).or(response),
            }
        }
        response.map(|setup| SetupResponse(route, setup))
    }

    /// Takes in a record that has come by `route`.
    pub fn on_record(
        &mut self,
        now: Nanos,
        route: &Route,
        record: &Record<'_>,
        short_cut: Option<&mut ShortCut<'_>>,
    ) {
        let Some(first) = self.table.with_id(record.label.connection) else {
            self.strays.drops.unknown_connection += 1;
            return;
        };
        if !self.table.connection(first).takes_records_from(route) {
            self.strays.drops.unauthenticated +=
                u64::from(self.table.connection(first).ended().is_none());
            return;
        }
        let slot = match record.label.channel {
            0 => Some(first),
            number => self.find_further(now, first, number, &[]),
        };
        if let Some(slot) = slot {
            let short_cut = self.short_cut_for(slot, short_cut);
            self.mark_dirty(slot).on_record(now, record, short_cut);
            self.schedule(slot);
        }
    }

    #[cold]
    pub fn send_response(
        &mut self,
        SetupResponse(route, mut setup): SetupResponse,
        sink: &mut dyn DatagramSink,
    ) {
        if let Setup::Welcome { offer, .. } = &mut setup {
            *offer = offer.with_rings(self.admit_rings(offer.id, &route, sink));
        }
        self.send_setup(&route, setup, &[], sink);
    }

    /// Responds to a set-up cell. If the response is lost, the caller asks again.
    pub(super) fn send_setup(
        &mut self,
        route: &Route,
        setup: Setup,
        noise: &[u8],
        sink: &mut dyn DatagramSink,
    ) {
        if self.handshake.send(route, setup, noise, sink, &mut self.strays).is_err() {
            self.strays.drops.unsent += 1;
        }
    }

    /// Takes in `read` by the [fast path](super::channel::fast_path), if it is a lone message
    /// and no other waits for its handler. If not, nothing has changed.
    #[inline(always)]
    pub fn take_lone<'a>(
        &mut self,
        now: Nanos,
        from: &Route,
        read: &'a mut [Cell],
    ) -> Option<Lone<'a>> {
        let datagram = Datagram::of_one_cell(read)?;
        let Addressee::Id(id) = self.handshake.framing.addressee(&datagram) else { return None };
        let slot = self.slot_for_lone(id, datagram.channel())?;
        let mut channel =
            Some(self.table.channel_mut(slot)).filter(|it| it.connection.is_settled_at(from))?;
        let lone = channel.take_lone(now, datagram, &mut self.active_peers)?;
        self.mark_dirty(slot);
        Some(lone)
    }

    /// As [`Self::take_lone`], for a record.
    #[inline(always)]
    pub fn take_lone_record<'a>(
        &mut self,
        now: Nanos,
        from: &Route,
        Record { label, content }: &Record<'a>,
    ) -> Option<Lone<'a>> {
        let Content::Cells([cell]) = *content else { return None };
        let slot = self.slot_for_lone(label.connection, label.channel)?;
        let channel = Some(self.table.channel_mut(slot));
        let mut channel = channel.filter(|it| it.connection.takes_records_from(from))?;
        let lone = channel.take_lone_record(now, label, cell)?;
        self.mark_dirty(slot);
        Some(lone)
    }

    /// The slot of a `channel` of the connection `id`, if nothing must be handled before a message
    /// on it.
    #[inline(always)]
    fn slot_for_lone(&mut self, id: u64, channel: u32) -> Option<usize> {
        let mut slot = self.table.with_id(id).filter(|_| self.turns() == 0)?;
        if channel > 0 {
            let Lookup::Live(further) =
                self.table.connection(slot).directory.as_ref()?.find(channel)
            else {
                return None;
            };
            slot = further;
        }
        (!self.table[slot].must_announce).then_some(slot)
    }

    /// The short cut, as far as the channel in `slot` may use it: not before the channel has been
    /// announced, and not for a message's last cell while other channels wait for the handlers.
    #[inline(always)]
    fn short_cut_for<'a, 'b>(
        &self,
        slot: usize,
        short_cut: Option<&'a mut ShortCut<'b>>,
    ) -> Option<&'a mut ShortCut<'b>> {
        let short_cut = short_cut.filter(|_| !self.table[slot].must_announce)?;
        short_cut.may_end &= self.turns() == 0;
        Some(short_cut)
    }

    /// Takes in a datagram for the connection in `first`.
    #[inline]
    fn on_datagram(
        &mut self,
        now: Nanos,
        from: Route,
        first: usize,
        datagram: Datagram<'_>,
        short_cut: Option<&mut ShortCut<'_>>,
    ) {
        let owner = self.table.channel_mut(first);
        let Some(checked) = owner.connection.check(datagram, &mut owner.channel.counters.drops)
        else {
            return;
        };
        if let Some(ring) = from.ring
            && checked.is_newest
            && Status::decode(FRAMED, checked.cells).is_some_and(|status| status.is_in_ring)
        {
            owner.connection.set_peers_ring(ring);
        }
        if !(owner.connection.is_open() && owner.connection.is_settled_at(&from)) {
            self.on_news_of_peer(now, from, first, &checked);
        }
        let slot = match checked.lanes.channel {
            0 => Some(first),
            number => self.find_further(now, first, number, checked.cells),
        };
        if let Some(slot) = slot {
            let short_cut = self.short_cut_for(slot, short_cut);
            let mut channel = self.table.channel_mut(slot);
            channel.on_datagram(now, from, checked, &mut self.active_peers, short_cut);
            self.mark_dirty(slot);
            self.schedule(slot);
        }
    }

    /// Takes in a connection's first datagram, or one that bears on its peer's address.
    #[cold]
    fn on_news_of_peer(&mut self, now: Nanos, from: Route, first: usize, checked: &Checked<'_>) {
        if !self.table.connection(first).is_open() {
            // Only a peer that has had our welcome or our join can make a datagram that passes.
            self.open(now, first);
        }
        let owner = self.table.channel_mut(first);
        let must_encrypt = self.handshake.policy.towards(from.remote).encrypts();
        if owner.connection.on_source(now, from, must_encrypt, checked, &mut self.random) {
            owner.channel.request_probe();
        }
        self.mark_dirty(first);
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
            // Rings belong to one connection, and its end hangs them up.
            _ if route.ring.is_some() => {
                self.strays.drops.unknown_connection += 1;
                return None;
            }
            Addressee::Setup(setup) => return self.on_setup(now, route, datagram.cells, setup),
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

    /// Notes that a read has found nothing.
    #[inline]
    pub fn on_drained(&mut self, now: Nanos) {
        self.active_peers.on_drained(now);
    }

    /// Counts a read that is not a whole number of cells.
    pub fn on_malformed(&mut self) {
        self.strays.drops.malformed += 1;
    }

    /// Takes in that a neighbour has let go of the rings in `route`, or has died.
    #[cold]
    pub fn on_hang_up(&mut self, now: Nanos, route: Route) {
        for slot in Vec::from_iter(self.table.live_at(route.remote)) {
            if route.ring.is_some_and(|ring| self.table.connection(slot).uses_ring(ring)) {
                self.mark_dirty(slot).connection.on_fault(now, route.remote, Fault::PortClosed);
            }
        }
    }

    /// Takes in the network's report about datagrams to `remote`.
    #[cold]
    pub fn on_fault(&mut self, now: Nanos, remote: SocketAddr, fault: Fault) {
        for slot in Vec::from_iter(self.table.live_at(remote)) {
            self.mark_dirty(slot).connection.on_fault(now, remote, fault);
        }
    }
}
