//! The connections of an endpoint, found by slot, by connection ID or by address.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::ops::{Index, IndexMut};

use super::connection::Connection;
use crate::peer::{Owner, Peer};
use crate::wire::Offer;

/// A connection, with its place in the protocol's lists.
pub(super) struct TableEntry {
    pub connection: Connection,
    /// Whether its slot is in the list for the next transmission.
    pub is_dirty: bool,
    /// Whether the dispatcher has its turn at this moment.
    pub is_in_turn: bool,
    /// Whether the endpoint has, or is about to get, its [`Peer`], and so must hear of its end.
    pub is_known: bool,
    /// It has opened, and the endpoint has yet to hear of that.
    pub must_announce: bool,
    addresses: Vec<SocketAddr>,
    remote_id: Option<u64>,
}

/// Indexing by a slot that holds no connection is a bug, and panics. Every list of slots drops a
/// connection's slot before the connection is removed.
#[derive(Default)]
pub(super) struct ConnectionTable {
    owner: Owner,
    slots: Vec<Option<Box<TableEntry>>>,
    free: Vec<usize>,
    by_id: HashMap<u64, usize>,
    by_remote_id: HashMap<u64, usize>,
    by_address: BTreeSet<(SocketAddr, usize)>,
    /// Spares a run of datagrams from one peer the hashing.
    last_found: usize,
}

impl ConnectionTable {
    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// Adds the connection that `make` builds around a new handle, and returns its slot.
    pub fn insert(&mut self, make: impl FnOnce(Peer) -> Connection) -> usize {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        let connection = make(Peer::new(self.owner, slot));
        let remote = connection.route().remote;
        self.by_id.insert(connection.local_offer().id, slot);
        self.slots[slot] = Some(Box::new(TableEntry {
            connection,
            is_dirty: false,
            is_in_turn: false,
            is_known: false,
            must_announce: false,
            addresses: Vec::new(),
            remote_id: None,
        }));
        self.set_addresses(slot, vec![remote]);
        slot
    }

    pub fn remove(&mut self, slot: usize) -> Box<TableEntry> {
        self.set_addresses(slot, Vec::new());
        self.clear_remote_id(slot);
        let entry = self.slots[slot].take().expect(NO_CONNECTION);
        self.by_id.remove(&entry.connection.local_offer().id);
        self.free.push(slot);
        entry
    }

    /// Sets the peer's ID, by which a repeated join finds the connection.
    pub fn set_remote_id(&mut self, slot: usize, id: u64) {
        self.clear_remote_id(slot);
        self[slot].remote_id = Some(id);
        self.by_remote_id.insert(id, slot);
    }

    fn clear_remote_id(&mut self, slot: usize) {
        // The peer chooses its ID, so a later connection may have taken it over.
        if let Some(id) = self[slot].remote_id.take()
            && self.by_remote_id.get(&id) == Some(&slot)
        {
            self.by_remote_id.remove(&id);
        }
    }

    /// The live connection that `theirs` has made already, by whichever address.
    pub fn linked_to(&self, theirs: Offer) -> Option<&Connection> {
        Some(&self[*self.by_remote_id.get(&theirs.id)?].connection)
            .filter(|known| known.remote_offer() == Some(theirs) && known.ended().is_none())
    }

    /// Sets the addresses under which the connection is found. It has several while dialing.
    pub fn set_addresses(&mut self, slot: usize, addresses: Vec<SocketAddr>) {
        for address in std::mem::take(&mut self[slot].addresses) {
            self.by_address.remove(&(address, slot));
        }
        self.by_address.extend(addresses.iter().map(|&address| (address, slot)));
        self[slot].addresses = addresses;
    }

    pub fn addresses(&self, slot: usize) -> &[SocketAddr] {
        &self[slot].addresses
    }

    #[inline]
    pub fn get(&self, slot: usize) -> Option<&TableEntry> {
        self.slots.get(slot)?.as_deref()
    }

    /// The slot of the connection to which this side has given `id`.
    #[inline]
    pub fn with_id(&mut self, id: u64) -> Option<usize> {
        if self.get(self.last_found).is_none_or(|entry| entry.connection.local_offer().id != id) {
            self.last_found = *self.by_id.get(&id)?;
        }
        Some(self.last_found)
    }

    /// The slots of all connections to `address`.
    pub fn slots_at(&self, address: SocketAddr) -> impl Iterator<Item = usize> {
        self.by_address.range((address, 0)..=(address, usize::MAX)).map(|&(_, slot)| slot)
    }

    /// The connections to `address` that have not ended, with their slots.
    pub fn live_at(&self, address: SocketAddr) -> impl Iterator<Item = (usize, &Connection)> {
        (self.slots_at(address).map(|slot| (slot, &self[slot].connection)))
            .filter(|(_, connection)| connection.ended().is_none())
    }

    /// The slots of those that are `wanted`, for a caller that will change them.
    pub fn live_slots_at(
        &self,
        address: SocketAddr,
        wanted: impl Fn(&Connection) -> bool,
    ) -> Vec<usize> {
        self.live_at(address).filter(|(_, known)| wanted(known)).map(|(slot, _)| slot).collect()
    }

    pub fn connections(&self) -> impl Iterator<Item = &Connection> {
        self.slots.iter().flatten().map(|entry| &entry.connection)
    }
}

const NO_CONNECTION: &str = "a list holds the slot of a connection that has been removed";

impl Index<usize> for ConnectionTable {
    type Output = TableEntry;

    #[inline(always)]
    fn index(&self, slot: usize) -> &TableEntry {
        self.slots[slot].as_deref().expect(NO_CONNECTION)
    }
}

impl IndexMut<usize> for ConnectionTable {
    #[inline(always)]
    fn index_mut(&mut self, slot: usize) -> &mut TableEntry {
        self.slots[slot].as_deref_mut().expect(NO_CONNECTION)
    }
}
