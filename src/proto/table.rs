//! The channels of an endpoint by slot, and its connections by connection ID or by address. A
//! connection has the slot of its first channel.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::ops::{Index, IndexMut};

use super::channel::{Channel, ChannelMut};
use super::connection::Connection;
use crate::peer::{Owner, Peer};
use crate::wire::Offer;

/// A channel, with its place in the protocol's lists.
pub(super) struct TableEntry {
    pub channel: Channel,
    /// The slot of its connection.
    pub first: usize,
    /// Whether its slot is in the list for the next transmission.
    pub is_dirty: bool,
    /// Whether the dispatcher has its turn at this moment.
    pub is_in_turn: bool,
    /// Whether the endpoint has, or is about to get, its [`Peer`], and so must hear of its end.
    pub is_known: bool,
    /// It has opened, and the endpoint has yet to hear of that.
    pub must_announce: bool,
    /// Its peer has a new address, and the endpoint has yet to hear of that.
    pub has_moved: bool,
}

/// A connection, with the keys that it is found by.
struct ConnectionEntry {
    connection: Connection,
    addresses: Vec<SocketAddr>,
    remote_id: Option<u64>,
}

/// A connection lies behind its first channel, so that a message reaches both by one pointer. With
/// the channel at the start, both kinds of slot point to theirs.
#[repr(C)]
struct First(TableEntry, ConnectionEntry);

enum Slot {
    First(Box<First>),
    Further(Box<TableEntry>),
    Free,
}

/// Indexing by a slot that holds no channel is a bug, and panics. Every list of slots drops a
/// channel's slot before the channel is removed, and a connection's first channel is removed last.
#[derive(Default)]
pub(super) struct Table {
    owner: Owner,
    slots: Vec<Slot>,
    free: Vec<usize>,
    by_id: HashMap<u64, usize>,
    by_remote_id: HashMap<u64, usize>,
    by_address: BTreeSet<(SocketAddr, usize)>,
    /// Spares a run of datagrams from one peer the hashing.
    last_found: Option<(u64, usize)>,
}

impl Table {
    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// Adds `connection`, with the first channel that `make` builds around a new handle. Returns
    /// their slot.
    pub fn insert(&mut self, connection: Connection, make: impl FnOnce(Peer) -> Channel) -> usize {
        let entry = self.new_entry(None, make);
        let remote = connection.route().remote;
        let slot = entry.first;
        self.by_id.insert(connection.local_offer().id, slot);
        let connection = ConnectionEntry { connection, addresses: Vec::new(), remote_id: None };
        self.slots[slot] = Slot::First(Box::new(First(entry, connection)));
        self.set_addresses(slot, vec![remote]);
        slot
    }

    /// Adds a channel to the connection in `first`, and returns its slot.
    pub fn insert_further(&mut self, first: usize, make: impl FnOnce(Peer) -> Channel) -> usize {
        let entry = self.new_entry(Some(first), make);
        let slot = entry.channel.peer().index();
        self.slots[slot] = Slot::Further(Box::new(entry));
        slot
    }

    /// Takes a free slot, and makes the entry for it.
    fn new_entry(
        &mut self,
        first: Option<usize>,
        make: impl FnOnce(Peer) -> Channel,
    ) -> TableEntry {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(Slot::Free);
            self.slots.len() - 1
        });
        TableEntry {
            channel: make(Peer::new(self.owner, slot)),
            first: first.unwrap_or(slot),
            is_dirty: false,
            is_in_turn: false,
            is_known: false,
            must_announce: false,
            has_moved: false,
        }
    }

    pub fn remove(&mut self, slot: usize) {
        if self[slot].first == slot {
            debug_assert!(self.further_channels(slot).next().is_none());
            self.set_addresses(slot, Vec::new());
            self.clear_remote_id(slot);
            self.by_id.remove(&self.connection(slot).local_offer().id);
            self.last_found = None;
        } else {
            self.channel_mut(slot).connection.directory().in_table.remove(&slot);
        }
        self.free.push(slot);
        self.slots[slot] = Slot::Free;
    }

    /// The connection of the channel in `slot`.
    #[inline(always)]
    pub fn connection(&self, slot: usize) -> &Connection {
        let owner = self.owned_by(slot).or_else(|| self.owned_by(self[slot].first));
        &owner.expect(REMOVED).connection
    }

    /// The connection that the channel in `slot` is the first of.
    #[inline(always)]
    fn owned_by(&self, slot: usize) -> Option<&ConnectionEntry> {
        if let Slot::First(both) = &self.slots[slot] { Some(&both.1) } else { None }
    }

    #[inline(always)]
    pub fn channel_mut(&mut self, slot: usize) -> ChannelMut<'_> {
        if !matches!(self.slots[slot], Slot::First(_)) {
            return self.further_mut(slot);
        }
        let Slot::First(both) = &mut self.slots[slot] else { unreachable!() };
        ChannelMut { channel: &mut both.0.channel, connection: &mut both.1.connection }
    }

    #[cold]
    fn further_mut(&mut self, slot: usize) -> ChannelMut<'_> {
        let first = self[slot].first;
        let Ok([Slot::Further(entry), Slot::First(both)]) =
            self.slots.get_disjoint_mut([slot, first])
        else {
            panic!("{REMOVED}")
        };
        ChannelMut { channel: &mut entry.channel, connection: &mut both.1.connection }
    }

    /// The slots of the channels that must be removed before the one in `slot` can be.
    #[inline]
    pub fn further_channels(&self, slot: usize) -> impl Iterator<Item = usize> {
        let connection = self.owned_by(slot).map(|entry| &entry.connection);
        connection
            .and_then(|it| it.directory.as_ref())
            .into_iter()
            .flat_map(|it| it.in_table.iter().copied())
    }

    fn keys(&mut self, slot: usize) -> &mut ConnectionEntry {
        let Slot::First(both) = &mut self.slots[slot] else { panic!("{REMOVED}") };
        &mut both.1
    }

    /// Sets the peer's ID, by which a repeated join finds the connection.
    pub fn set_remote_id(&mut self, slot: usize, id: u64) {
        self.clear_remote_id(slot);
        self.keys(slot).remote_id = Some(id);
        self.by_remote_id.insert(id, slot);
    }

    fn clear_remote_id(&mut self, slot: usize) {
        // The peer chooses its ID, so a later connection may have taken it over.
        if let Some(id) = self.keys(slot).remote_id.take()
            && self.by_remote_id.get(&id) == Some(&slot)
        {
            self.by_remote_id.remove(&id);
        }
    }

    /// The live connection that `theirs` has made already, by whichever address.
    pub fn linked_to(&self, theirs: Offer) -> Option<&Connection> {
        Some(self.connection(*self.by_remote_id.get(&theirs.id)?))
            .filter(|known| known.remote_offer() == Some(theirs) && known.ended().is_none())
    }

    /// Sets the addresses under which the connection is found. It has several while dialing.
    pub fn set_addresses(&mut self, slot: usize, addresses: Vec<SocketAddr>) {
        for address in std::mem::take(&mut self.keys(slot).addresses) {
            self.by_address.remove(&(address, slot));
        }
        self.by_address.extend(addresses.iter().map(|&address| (address, slot)));
        self.keys(slot).addresses = addresses;
    }

    /// The addresses of the connection in `slot`. A further channel has none.
    pub fn addresses(&self, slot: usize) -> &[SocketAddr] {
        self.owned_by(slot).map_or(&[], |entry| &entry.addresses)
    }

    #[inline(always)]
    pub fn get(&self, slot: usize) -> Option<&TableEntry> {
        match self.slots.get(slot)? {
            Slot::First(both) => Some(&both.0),
            Slot::Further(entry) => Some(entry),
            Slot::Free => None,
        }
    }

    /// The slot of the connection to which this side has given `id`.
    #[inline]
    pub fn with_id(&mut self, id: u64) -> Option<usize> {
        if self.last_found.is_none_or(|(last, _)| last != id) {
            self.last_found = Some((id, *self.by_id.get(&id)?));
        }
        self.last_found.map(|(_, slot)| slot)
    }

    /// The slots of all connections to `address`.
    pub fn slots_at(&self, address: SocketAddr) -> impl Iterator<Item = usize> {
        self.by_address.range((address, 0)..=(address, usize::MAX)).map(|&(_, slot)| slot)
    }

    /// The slots of the connections to any port of the addresses from `first` to `last`.
    pub fn slots_between(&self, first: IpAddr, last: IpAddr) -> impl Iterator<Item = usize> {
        let range = (SocketAddr::new(first, 0), 0)..=(SocketAddr::new(last, u16::MAX), usize::MAX);
        self.by_address.range(range).map(|&(_, slot)| slot)
    }

    /// The slots of the connections to `address` that have not ended.
    pub fn live_at(&self, address: SocketAddr) -> impl Iterator<Item = usize> {
        self.slots_at(address).filter(|&slot| self.connection(slot).ended().is_none())
    }

    pub fn channels(&self) -> impl Iterator<Item = &Channel> {
        (0..self.slots.len()).filter_map(|slot| Some(&self.get(slot)?.channel))
    }

    pub fn assert_invariants(&self, slot: usize) {
        let channel = &self[slot].channel;
        let connection = self.connection(slot);
        channel.assert_invariants();
        debug_assert!(
            !channel.is_first() || channel.ended().is_some() == connection.ended().is_some()
        );
        if let Some(path) = connection.path() {
            let own = channel.in_flight();
            let all = path.pipe.in_flight();
            let is_alone = channel.is_first() && !connection.has_live_channels();
            debug_assert!(own == all || own < all && !is_alone, "{own} of {all} in flight");
        }
    }
}

const REMOVED: &str = "a list holds the slot of a channel that has been removed";

impl Index<usize> for Table {
    type Output = TableEntry;

    #[inline(always)]
    fn index(&self, slot: usize) -> &TableEntry {
        self.get(slot).expect(REMOVED)
    }
}

impl IndexMut<usize> for Table {
    #[inline(always)]
    fn index_mut(&mut self, slot: usize) -> &mut TableEntry {
        match &mut self.slots[slot] {
            Slot::First(both) => &mut both.0,
            Slot::Further(entry) => entry,
            Slot::Free => panic!("{REMOVED}"),
        }
    }
}
