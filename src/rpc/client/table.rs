//! The caller's table of calls, by number.
//!
//! A call's place is reused only when its ticket is gone *and* its final answer has come, so a late
//! answer can never be taken for another call's.

use std::collections::BTreeMap;

use super::entry::Entry;
use crate::Peer;
use crate::rpc::wire::ONE_WAY;

/// The low bits of a call's number are its place in the table. The next count how often that place
/// has been used, so that a late message about an earlier call is not taken for one about this.
/// The top bit is [`ONE_WAY`].
const PLACE_BITS: u32 = 22;
const MAX_CALLS: usize = (1 << PLACE_BITS) - 1;
const NO_PLACE: u32 = u32::MAX;
/// A table never shrinks below this, which is enough for the calls of a full window.
const KEPT_PLACES: usize = 8192;

#[inline(always)]
fn place(number: u32) -> usize {
    number as usize & MAX_CALLS
}

pub(super) struct CallTable {
    entries: Vec<Entry>,
    /// Calls whose places lie beyond `entries`, because they were pending when it shrank.
    stragglers: BTreeMap<usize, Entry>,
    /// The head of the list of free places, which `Entry::next_free` links.
    free: u32,
    /// How many of `entries` are in use.
    used: usize,
    /// The table shrinks when `used` falls below this.
    shrinks_below: usize,
    /// How often it has shrunk. New places count their uses from this.
    shrinks: u32,
    index: Option<Box<Index>>,
}

/// The numbers of the calls to each peer, among which are all that are open. It is made when a peer is
/// lost or closed, so that the loss of many takes one pass over the table. Other calls pay nothing.
#[derive(Default)]
struct Index {
    numbers: BTreeMap<Peer, Vec<u32>>,
    /// It is dropped after this many more calls, which have then paid for the next pass.
    calls_left: usize,
}

impl CallTable {
    pub fn new() -> Self {
        Self {
            entries: Vec::new(),
            stragglers: BTreeMap::new(),
            free: NO_PLACE,
            used: 0,
            shrinks_below: 0,
            shrinks: 0,
            index: None,
        }
    }

    /// Enters a call that is open and held, unless the table is full.
    #[inline(always)]
    pub fn open(&mut self, peer: Peer, procedure: u32) -> Option<&mut Entry> {
        if self.free == NO_PLACE {
            self.grow(peer);
        }
        let entry = self.entries.get_mut(self.free as usize)?;
        self.free = entry.next_free;
        self.used += 1;
        entry.peer = peer;
        entry.procedure = procedure;
        entry.is_open = true;
        entry.is_held = true;
        entry.has_ended = false;
        if self.index.is_some() {
            add_to_index(&mut self.index, peer, entry.number);
        }
        Some(entry)
    }

    #[cold]
    fn grow(&mut self, peer: Peer) {
        while let Some(straggler) = self.stragglers.remove(&self.entries.len()) {
            self.entries.push(straggler);
            self.used += 1;
        }
        if self.entries.len() < MAX_CALLS {
            self.free = self.entries.len() as u32;
            let number = (self.free | self.shrinks << PLACE_BITS) & !ONE_WAY;
            self.entries.push(Entry::new(number, peer, NO_PLACE));
        }
        self.set_threshold();
    }

    fn set_threshold(&mut self) {
        let places = self.entries.len();
        self.shrinks_below = if places > KEPT_PLACES { places / 16 } else { 0 };
    }

    /// The call `number`, if it is still in the table.
    #[inline(always)]
    pub fn get(&self, number: u32) -> Option<&Entry> {
        let entry = self.entries.get(place(number)).or_else(|| self.stragglers.get(&place(number)));
        entry.filter(|entry| entry.number == number)
    }

    /// As [`Self::get`].
    #[inline(always)]
    pub fn get_mut(&mut self, number: u32) -> Option<&mut Entry> {
        let entry = match self.entries.get_mut(place(number)) {
            Some(entry) => entry,
            None => straggler(&mut self.stragglers, number)?,
        };
        Some(entry).filter(|entry| entry.number == number)
    }

    /// The numbers of the open calls to `peer`.
    pub fn open_calls(&mut self, peer: Peer) -> Vec<u32> {
        let mut index = self.index.take().unwrap_or_else(|| self.new_index());
        let listed = index.numbers.remove(&peer).unwrap_or_default();
        // A call is marked as one-way only after it has been listed.
        let entries =
            listed.into_iter().filter_map(|it| self.get(it).or_else(|| self.get(it | ONE_WAY)));
        let mut open = Vec::from_iter(
            entries.filter(|entry| entry.is_open && entry.peer == peer).map(|entry| entry.number),
        );
        // Numbers come round again, so one can have been listed twice.
        open.sort_unstable();
        open.dedup();
        if !open.is_empty() {
            index.numbers.insert(peer, open.clone());
        }
        self.index = Some(index);
        open
    }

    fn new_index(&self) -> Box<Index> {
        let calls_left = self.entries.len() + self.stragglers.len();
        let mut index = Box::new(Index { calls_left, ..Index::default() });
        for entry in self.entries.iter().chain(self.stragglers.values()) {
            if entry.is_open {
                index.numbers.entry(entry.peer).or_default().push(entry.number);
            }
        }
        index
    }

    /// Frees the place of a call that is neither open nor held, and has no extras.
    #[inline(always)]
    pub fn vacate(&mut self, number: u32) {
        let Some(entry) = self.entries.get_mut(place(number)) else {
            return self.remove_straggler(number);
        };
        debug_assert!(entry.number == number && entry.is_free() && entry.extras.is_none());
        entry.next_free = std::mem::replace(&mut self.free, place(number) as u32);
        entry.number = number.wrapping_add(1 << PLACE_BITS) & !ONE_WAY;
        self.used -= 1;
        if self.used < self.shrinks_below {
            self.shrink();
        }
    }

    #[cold]
    fn remove_straggler(&mut self, number: u32) {
        self.stragglers.remove(&place(number));
    }

    /// Gives back most of its memory. That takes a pass over it, which its growth has paid for.
    #[cold]
    fn shrink(&mut self) {
        let beyond = self.entries.drain(KEPT_PLACES..).filter(|entry| !entry.is_free());
        self.stragglers.extend(beyond.map(|entry| (place(entry.number), entry)));
        self.entries.shrink_to_fit();
        self.free = NO_PLACE;
        self.used = 0;
        self.shrinks = self.shrinks.wrapping_add(1);
        for (place, entry) in self.entries.iter_mut().enumerate().rev() {
            if entry.is_free() {
                entry.next_free = std::mem::replace(&mut self.free, place as u32);
            } else {
                self.used += 1;
            }
        }
        self.set_threshold();
    }
}

#[cold]
fn straggler(stragglers: &mut BTreeMap<usize, Entry>, number: u32) -> Option<&mut Entry> {
    stragglers.get_mut(&place(number))
}

#[cold]
fn add_to_index(slot: &mut Option<Box<Index>>, peer: Peer, number: u32) {
    match slot {
        Some(index) if index.calls_left > 0 => {
            index.calls_left -= 1;
            index.numbers.entry(peer).or_default().push(number);
        }
        _ => *slot = None,
    }
}
