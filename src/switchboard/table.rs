//! The connections of an endpoint, found by slot, by connection ID or by address.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;

use super::connection::Connection;
use crate::link::packet::Offer;
use crate::link::{Key, Link};

/// A connection, with its place in the switchboard's lists.
pub(super) struct Entry {
    pub connection: Connection,
    pub is_dirty: bool,
    pub is_ready: bool,
    pub is_leaving: bool,
    /// Whether the endpoint knows of the connection, and so must hear of its end.
    pub is_known: bool,
    pub activity: super::share::Activity,
    addresses: Vec<SocketAddr>,
}

#[derive(Default)]
pub(super) struct Table {
    slots: Vec<Option<Box<Entry>>>,
    free: Vec<usize>,
    by_id: HashMap<u64, usize>,
    by_remote_id: HashMap<u64, usize>,
    by_address: BTreeSet<(SocketAddr, usize)>,
    /// Spares a run of datagrams from one peer the hashing.
    last_found: usize,
}

impl Table {
    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub fn insert(&mut self, make: impl FnOnce(usize) -> Connection) -> usize {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        let connection = make(slot);
        let remote = connection.route.remote;
        self.by_id.insert(connection.offer.id, slot);
        self.slots[slot] = Some(Box::new(Entry {
            connection,
            is_dirty: false,
            is_ready: false,
            is_leaving: false,
            is_known: false,
            activity: Default::default(),
            addresses: Vec::new(),
        }));
        self.set_addresses(slot, vec![remote]);
        slot
    }

    pub fn remove(&mut self, slot: usize) -> Option<Connection> {
        self.set_addresses(slot, Vec::new());
        self.unlink(slot);
        let entry = self.slots.get_mut(slot)?.take()?;
        self.by_id.remove(&entry.connection.offer.id);
        self.free.push(slot);
        Some(entry.connection)
    }

    /// Gives the connection its link to the side that offered `theirs`.
    pub fn link(&mut self, slot: usize, key: Option<&Key>, theirs: Offer) {
        self.unlink(slot);
        let Some(Entry { connection, .. }) = self.get_mut(slot) else { return };
        connection.link = Some(Link::new(key, connection.offer, theirs));
        self.by_remote_id.insert(theirs.id, slot);
    }

    fn unlink(&mut self, slot: usize) {
        let id = self.get(slot).and_then(|entry| Some(entry.connection.link.as_ref()?.remote.id));
        if let Some(id) = id.filter(|id| self.by_remote_id.get(id) == Some(&slot)) {
            self.by_remote_id.remove(&id);
        }
    }

    /// The live connection that `theirs` has made already, by whichever address.
    pub fn linked_to(&self, theirs: Offer) -> Option<&Connection> {
        let connection = &self.get(*self.by_remote_id.get(&theirs.id)?)?.connection;
        (connection.link.as_ref()?.remote == theirs && connection.ended().is_none())
            .then_some(connection)
    }

    /// Sets the addresses under which the connection is found. It has several while dialing.
    pub fn set_addresses(&mut self, slot: usize, addresses: Vec<SocketAddr>) {
        let Some(Some(entry)) = self.slots.get_mut(slot) else {
            return;
        };
        for address in std::mem::replace(&mut entry.addresses, addresses) {
            self.by_address.remove(&(address, slot));
        }
        self.by_address.extend(entry.addresses.iter().map(|&address| (address, slot)));
    }

    #[inline]
    pub fn get(&self, slot: usize) -> Option<&Entry> {
        self.slots.get(slot)?.as_deref()
    }

    #[inline]
    pub fn get_mut(&mut self, slot: usize) -> Option<&mut Entry> {
        self.slots.get_mut(slot)?.as_deref_mut()
    }

    #[inline]
    pub fn with_id(&mut self, id: u64) -> Option<usize> {
        if self.get(self.last_found).is_none_or(|entry| entry.connection.offer.id != id) {
            self.last_found = *self.by_id.get(&id)?;
        }
        Some(self.last_found)
    }

    /// The connections to `address` that have not ended.
    pub fn at(&self, address: SocketAddr) -> impl Iterator<Item = &Connection> {
        (self.by_address.range((address, 0)..=(address, usize::MAX)))
            .filter_map(|&(_, slot)| Some(&self.get(slot)?.connection))
            .filter(|connection| connection.ended().is_none())
    }

    pub fn connections(&self) -> impl Iterator<Item = &Connection> {
        self.slots.iter().flatten().map(|entry| &entry.connection)
    }
}
