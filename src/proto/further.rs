//! A connection's further channels: opening them, and finding the one that a datagram is for.

use super::Protocol;
use super::channel::Channel;
use super::connection::Lookup;
use crate::logging::log_later;
use crate::peer::{Cause, Peer};
use crate::time::Nanos;
use crate::wire::cell::Cell;
use crate::wire::{FRAMED, Status};

impl Protocol {
    /// Opens another channel on the connection of `peer`, which has opened.
    pub fn open_channel(&mut self, now: Nanos, peer: Peer) -> Result<Peer, Cause> {
        let first = self.table[peer.index()].first;
        let has_room = self.has_room();
        let owner = self.table.channel_mut(first);
        let (format, _) = (owner.connection.terms())
            .filter(|_| !owner.channel.is_closing())
            .ok_or(owner.channel.ended().unwrap_or(Cause::Closed))?;
        if format.is_bare() {
            return Err(Cause::BareLink);
        } else if !has_room {
            return Err(Cause::TooManyPeers);
        }
        let number = owner.connection.directory().next_own().ok_or(Cause::TooManyChannels)?;
        let slot = self.add_channel(now, first, number);
        self.table[slot].channel.introduce();
        Ok(self.table[slot].channel.peer())
    }

    /// `peer` and, if it is a connection, its further channels.
    pub fn with_channels(&self, peer: Peer) -> Vec<Peer> {
        let further =
            self.channel(peer).into_iter().flat_map(|_| self.table.further_channels(peer.index()));
        [peer].into_iter().chain(further.map(|slot| self.table[slot].channel.peer())).collect()
    }

    fn add_channel(&mut self, now: Nanos, first: usize, number: u32) -> usize {
        let slot =
            self.table.insert_further(first, |peer| Channel::new(now, peer, number, &self.config));
        let entry = &mut self.table[slot];
        entry.is_known = true;
        entry.must_announce = true;
        let is_closing = self.table[first].channel.is_closing();
        let mut channel = self.mark_dirty(slot);
        channel.connection.directory().add(number, slot);
        channel.open();
        if is_closing {
            channel.close();
        }
        slot
    }

    /// The slot of the further channel `number` of the connection in `first`, which an authentic
    /// datagram with `cells` is for. If it has none, the datagram has been dealt with.
    #[inline(never)]
    pub(super) fn find_further(
        &mut self,
        now: Nanos,
        first: usize,
        number: u32,
        cells: &[Cell],
    ) -> Option<usize> {
        loop {
            let has_room = self.has_room_for_channel(first);
            let directory = self.table.channel_mut(first).connection.directory();
            match directory.find(number) {
                Lookup::Live(slot) => return Some(slot),
                Lookup::New => {
                    if let Some(next) = directory.next_of_peer(number, has_room) {
                        self.add_channel(now, first, next);
                    }
                }
                Lookup::Ended => {
                    let status = Status::decode(FRAMED, cells);
                    directory.on_straggler(number, status.and_then(|status| status.farewell));
                    self.mark_dirty(first);
                    return None;
                }
            }
        }
    }

    /// The connection in `first` has followed its peer to a new address.
    #[cold]
    pub(super) fn on_moved(&mut self, first: usize) {
        let connection = self.table.connection(first);
        let remote = connection.route().remote;
        let further = connection.directory.iter().flat_map(|directory| directory.live_slots());
        let slots = Vec::from_iter(further.chain([first]));
        log_later!(Info, "the peer at {} has moved to {remote}", self.table.addresses(first)[0]);
        self.table.set_addresses(first, vec![remote]);
        for slot in slots {
            self.table[slot].has_moved = true;
            // What was sent to the old address is lost, and the answer to a probe shows that.
            self.mark_dirty(slot).channel.request_probe();
        }
    }
}
