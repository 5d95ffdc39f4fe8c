//! The channels of an endpoint by slot, and its connections by connection ID or by address. A
//! connection has the slot of its first channel.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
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

/// Indexing by a slot that holds no channel is a bug, and panics. Every list of slots drops a
/// channel's slot before the channel is removed, and a connection's first channel is removed last.
#[derive(Default)]
pub(super) struct Table {
    owner: Owner,
    slots: Vec<Option<Box<TableEntry>>>,
    connections: Vec<Option<Box<ConnectionEntry>>>,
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
        let (slot, remote) = (self.insert_further(0, make), connection.route().remote);
        self[slot].first = slot;
        self.by_id.insert(connection.local_offer().id, slot);
        self.connections[slot] =
            Some(Box::new(ConnectionEntry { connection, addresses: Vec::new(), remote_id: None }));
        self.set_addresses(slot, vec![remote]);
        slot
    }

    /// Adds a channel to the connection in `first`, and returns its slot.
    pub fn insert_further(&mut self, first: usize, make: impl FnOnce(Peer) -> Channel) -> usize {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.connections.push(None);
            self.slots.len() - 1
        });
        self.slots[slot] = Some(Box::new(TableEntry {
            channel: make(Peer::new(self.owner, slot)),
            first,
            is_dirty: false,
            is_in_turn: false,
            is_known: false,
            must_announce: false,
            has_moved: false,
        }));
        slot
    }

    pub fn remove(&mut self, slot: usize) -> Box<TableEntry> {
        if self[slot].first == slot {
            debug_assert!(self.further_channels(slot).next().is_none());
            self.set_addresses(slot, Vec::new());
            self.clear_remote_id(slot);
            let ConnectionEntry { connection, .. } = *self.connections[slot].take().expect(REMOVED);
            self.by_id.remove(&connection.local_offer().id);
            self.last_found = None;
        } else {
            self.channel_mut(slot).connection.directory().in_table.remove(&slot);
        }
        self.free.push(slot);
        self.slots[slot].take().expect(REMOVED)
    }

    /// The connection of the channel in `slot`.
    #[inline(always)]
    pub fn connection(&self, slot: usize) -> &Connection {
        &self.connections[self[slot].first].as_ref().expect(REMOVED).connection
    }

    #[inline(always)]
    pub fn channel_mut(&mut self, slot: usize) -> ChannelMut<'_> {
        let entry = self.slots[slot].as_deref_mut().expect(REMOVED);
        let connection = &mut self.connections[entry.first].as_mut().expect(REMOVED).connection;
        ChannelMut { channel: &mut entry.channel, connection }
    }

    /// The slots of the channels that must be removed before the one in `slot` can be.
    #[inline]
    pub fn further_channels(&self, slot: usize) -> impl Iterator<Item = usize> {
        let connection = self.connections[slot].as_ref().map(|entry| &entry.connection);
        connection
            .and_then(|it| it.directory.as_ref())
            .into_iter()
            .flat_map(|it| it.in_table.iter().copied())
    }

    fn keys(&mut self, slot: usize) -> &mut ConnectionEntry {
        self.connections[slot].as_mut().expect(REMOVED)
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
        self.connections[slot].as_ref().map_or(&[], |entry| &entry.addresses)
    }

    #[inline]
    pub fn get(&self, slot: usize) -> Option<&TableEntry> {
        self.slots.get(slot)?.as_deref()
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

    /// The slots of those that have not ended.
    pub fn live_at(&self, address: SocketAddr) -> impl Iterator<Item = usize> {
        self.slots_at(address).filter(|&slot| self.connection(slot).ended().is_none())
    }

    pub fn channels(&self) -> impl Iterator<Item = &Channel> {
        self.slots.iter().flatten().map(|entry| &entry.channel)
    }

    pub fn assert_invariants(&self, slot: usize) {
        let (channel, connection) = (&self[slot].channel, self.connection(slot));
        channel.assert_invariants();
        debug_assert!(
            !channel.is_first() || channel.ended().is_some() == connection.ended().is_some()
        );
        if let Some(path) = connection.path() {
            let (own, all) = (channel.in_flight(), path.pipe.in_flight());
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
        self.slots[slot].as_deref().expect(REMOVED)
    }
}

impl IndexMut<usize> for Table {
    #[inline(always)]
    fn index_mut(&mut self, slot: usize) -> &mut TableEntry {
        self.slots[slot].as_deref_mut().expect(REMOVED)
    }
}
