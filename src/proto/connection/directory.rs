//! Which further channels a connection has, has had, and may still get.
//!
//! One side numbers its channels 1, 3, 5 and so on, and the other 2, 4, 6. No number is used twice,
//! so a late datagram cannot bring a channel back. As with QUIC's streams (RFC 9000, section 2.1),
//! the first datagram of a channel also opens those that the peer has opened before it.
//!
//! An idle channel sends nothing, so its end must not get lost. A side that has ended one repeats
//! its `Gone` until the peer has shown that it has ended it too.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};

use crate::time::{NEVER, Nanos, SECOND};
use crate::wire::{Farewell, Offer};

/// How many further channels each side of a connection can have open.
pub(crate) const MAX_CHANNELS: usize = 256;
/// The limit on a side's open channels plus those whose end the peer has not acknowledged.
const MAX_OWN_RECORDS: usize = MAX_CHANNELS + 64;
/// The same limit for the peer's channels. It is higher, as this side may still be repeating the
/// `Gone` of channels that the peer no longer counts.
const MAX_PEERS_RECORDS: usize = 2 * MAX_OWN_RECORDS;

const MAX_REPEAT_INTERVAL: Nanos = SECOND / 2;
/// Farewells are not paced, so only this many are repeated at a time.
const MAX_REPEATED: usize = 32;

/// The channels that one of the two sides has opened.
struct Opener {
    /// The number of its next one. It stops at the first that does not fit 32 bits.
    next: u64,
    live: usize,
    /// How many are live or in `gone`.
    records: usize,
}

pub(in crate::proto) struct Directory {
    own: Opener,
    peers: Opener,
    /// The slots of the channels that have not ended.
    live: BTreeMap<u32, usize>,
    /// The farewells that the peer has not acknowledged, and when to repeat them.
    gone: BTreeMap<u32, Farewell>,
    repeat_at: Nanos,
    repeats: u32,
    /// The number of the last one that was repeated.
    last_repeated: u32,
    /// The farewells for the next transmission.
    owed: BTreeMap<u32, Farewell>,
    /// The slots of all that are in the endpoint's table, ended ones included.
    pub in_table: BTreeSet<usize>,
    /// Whether one has ended with the connection before its requests were delivered.
    pub has_cut_requests: bool,
    /// Whether the live channels have been closed, because the connection is closing.
    pub is_closing: bool,
}

/// What a datagram's channel is to this side.
pub(in crate::proto) enum Lookup {
    Live(usize),
    /// The peer has opened it, and perhaps others before it. See [`Directory::next_of_peer`].
    New,
    Ended,
}

impl Directory {
    pub fn new([local, remote]: [Offer; 2]) -> Self {
        let opener = |next| Opener { next, live: 0, records: 0 };
        let own = if local.id <= remote.id { 1 } else { 2 };
        Self {
            own: opener(own),
            peers: opener(3 - own),
            live: BTreeMap::new(),
            gone: BTreeMap::new(),
            repeat_at: NEVER,
            repeats: 0,
            last_repeated: 0,
            owed: BTreeMap::new(),
            in_table: BTreeSet::new(),
            has_cut_requests: false,
            is_closing: false,
        }
    }

    fn opener(&mut self, number: u32) -> &mut Opener {
        if u64::from(number) % 2 == self.own.next % 2 { &mut self.own } else { &mut self.peers }
    }

    pub fn has_live(&self) -> bool {
        !self.live.is_empty()
    }

    pub fn live_slots(&self) -> Vec<usize> {
        self.live.values().copied().collect()
    }

    #[inline]
    pub fn find(&self, number: u32) -> Lookup {
        let is_new = u64::from(number).checked_sub(self.peers.next).is_some_and(|it| it % 2 == 0);
        self.live
            .get(&number)
            .map_or(if is_new { Lookup::New } else { Lookup::Ended }, |&slot| Lookup::Live(slot))
    }

    /// Takes the number for a channel that this side opens, unless it is at a limit.
    pub fn next_own(&mut self) -> Option<u32> {
        let has_room = self.own.live < MAX_CHANNELS && self.own.records < MAX_OWN_RECORDS;
        let number = u32::try_from(self.own.next).ok().filter(|_| has_room)?;
        self.own.next += 2;
        Some(number)
    }

    /// Takes the number of the peer's next channel, up to `last`. If this side is at its limit, or
    /// does not otherwise `have_room`, all of those are refused.
    pub fn next_of_peer(&mut self, last: u32, have_room: bool) -> Option<u32> {
        let number = u32::try_from(self.peers.next).ok().filter(|&next| next <= last)?;
        let is_taken = have_room
            && self.peers.live < MAX_OWN_RECORDS
            && self.peers.records < MAX_PEERS_RECORDS;
        self.peers.next = 2 + u64::from(if is_taken { number } else { last });
        is_taken.then_some(number)
    }

    pub fn add(&mut self, number: u32, slot: usize) {
        let opener = self.opener(number);
        opener.live += 1;
        opener.records += 1;
        self.live.insert(number, slot);
        self.in_table.insert(slot);
    }

    /// A live channel has ended, with this to say to the peer.
    pub fn on_ended(&mut self, number: u32, farewell: Option<Farewell>) {
        self.live.remove(&number);
        self.opener(number).live -= 1;
        self.owed.extend(farewell.map(|farewell| (number, farewell)));
        if let Some(gone @ Farewell::Gone { .. }) = farewell {
            self.gone.insert(number, gone);
            self.repeats = 0;
        } else {
            self.opener(number).records -= 1;
        }
    }

    /// Takes in a datagram on a channel that is [ended](Lookup::Ended), and what it `says`.
    pub fn on_straggler(&mut self, number: u32, says: Option<Farewell>) {
        let has_ended_too = matches!(says, Some(Farewell::Gone { .. } | Farewell::NoChannel));
        if has_ended_too && self.gone.remove(&number).is_some() {
            self.opener(number).records -= 1;
        }
        if says != Some(Farewell::NoChannel) {
            let farewell = self.gone.get(&number).copied();
            self.owed.insert(number, farewell.unwrap_or(Farewell::NoChannel));
        }
    }

    /// The farewells to send now. Those that need an answer get `timeout` for it.
    pub fn take_farewells(&mut self, now: Nanos, timeout: Nanos) -> BTreeMap<u32, Farewell> {
        if now >= self.repeat_at {
            let later = self.gone.range((Excluded(self.last_repeated), Unbounded));
            for (&number, &gone) in
                later.chain(self.gone.range(..=self.last_repeated)).take(MAX_REPEATED)
            {
                self.owed.insert(number, gone);
                self.last_repeated = number;
            }
            self.repeat_at = NEVER;
            self.repeats = (self.repeats + 1).min(16);
        }
        let interval = (timeout.min(MAX_REPEAT_INTERVAL) << self.repeats).min(MAX_REPEAT_INTERVAL);
        self.repeat_at = if self.gone.is_empty() {
            NEVER
        } else {
            self.repeat_at.min(now + interval.max(timeout))
        };
        std::mem::take(&mut self.owed)
    }

    /// Every `Gone` that the peer has not answered.
    pub fn unanswered(&self) -> Vec<(u32, Farewell)> {
        self.gone.iter().map(|(&number, &gone)| (number, gone)).collect()
    }

    pub fn repeat_at(&self) -> Nanos {
        self.repeat_at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GONE: Farewell = Farewell::Gone {
        not_run_from: 1,
        end: Some(2),
        has_cut_others: false,
        cause: crate::peer::Cause::Closed,
    };

    fn directory(ids: [u64; 2]) -> Directory {
        Directory::new(ids.map(|id| Offer { id, ..Offer::default() }))
    }

    #[test]
    fn a_peer_cannot_make_more_records_than_the_limit_however_far_it_counts() {
        let mut directory = directory([1, 2]);
        assert!(matches!(
            [3, 4].map(|number| directory.find(number)),
            [Lookup::Ended, Lookup::New]
        ));
        while let Some(number) = directory.next_of_peer(u32::MAX - 1, true) {
            directory.add(number, 0);
            directory.on_ended(number, Some(GONE));
        }
        assert_eq!(directory.take_farewells(0, 1).len(), MAX_PEERS_RECORDS);
        let repeated =
            (1..=20).flat_map(|second| directory.take_farewells(second * SECOND, 1).into_keys());
        assert!(repeated.eq((2..).step_by(2).take(20 * MAX_REPEATED)));
        assert!(matches!(directory.find(u32::MAX - 1), Lookup::Ended));
    }

    #[test]
    fn a_farewell_is_repeated_until_the_peer_has_ended_the_channel_too() {
        let mut directory = directory([2, 1]);
        let number = directory.next_own().unwrap();
        directory.add(number, 7);
        directory.on_ended(number, Some(GONE));
        let mut sent = |now, heard: Option<Option<Farewell>>| {
            heard.into_iter().for_each(|says| directory.on_straggler(2, says));
            directory.take_farewells(now, 10).get(&2).copied()
        };
        assert_eq!(
            [0, 9, 10, 29, 30].map(|now| sent(now, None).is_some()),
            [true, false, true, false, true]
        );
        assert_eq!(sent(31, Some(None)), Some(GONE));
        assert_eq!(sent(32, Some(Some(GONE))), Some(Farewell::NoChannel));
        assert_eq!(sent(9999, Some(Some(Farewell::NoChannel))), None);
    }

    #[test]
    fn numbers_run_out_and_do_not_wrap() {
        let mut directory = directory([1, 2]);
        directory.own.next = u32::MAX.into();
        assert_eq!([(); 2].map(|()| directory.next_own()), [Some(u32::MAX), None]);
    }
}
