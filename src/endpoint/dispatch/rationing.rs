//! Which long messages may grow while memory for putting them together is short.
//!
//! The first half of the limit is for anyone. The second is shared equally among the connections that
//! want more. A message that may not grow waits: its cells stay in their lane, so its sender gets no more
//! credit. One request and one reply can always go on to their end, so waiting cannot deadlock.
//! Every other time, that is one whose connection has no other, so that a modest peer does not queue behind
//! all the channels of greedy ones.

use std::collections::{BTreeMap, VecDeque};

use crate::peer::Peer;
use crate::wire::{Lane, PerLane};

pub(super) struct Rationing {
    max_bytes: usize,
    lanes: PerLane<LaneRations>,
    /// What the messages that have asked hold, by their connections.
    by_connection: BTreeMap<Peer, Holding>,
    /// The channels whose messages may ask again.
    resumed: Vec<Peer>,
}

#[derive(Default)]
struct LaneRations {
    /// The unfinished messages that have asked, by their channels.
    messages: BTreeMap<Peer, Ration>,
    /// Those that wait, in that order. Some may have ended since.
    waiting: VecDeque<Peer>,
    /// Those of them that were their connections' only unfinished messages, and whether one is next to finish.
    modest: VecDeque<Peer>,
    is_modest_next: bool,
    /// The one that may go on to its end.
    finishing: Option<Peer>,
}

struct Ration {
    connection: Peer,
    bytes: usize,
    is_waiting: bool,
    /// It may take in one turn's cells, whatever its connection holds.
    has_pass: bool,
}

#[derive(Default)]
struct Holding {
    messages: usize,
    bytes: usize,
}

impl Rationing {
    pub fn new(max_bytes: usize) -> Self {
        let lanes = PerLane::default();
        Self { max_bytes, lanes, by_connection: BTreeMap::new(), resumed: Vec::new() }
    }

    #[inline(always)]
    pub fn is_active(&self) -> bool {
        !self.by_connection.is_empty()
    }

    pub fn has_waiting(&self) -> bool {
        self.lanes.any(|lane| !lane.waiting.is_empty())
    }

    pub fn is_waiting(&self, channel: Peer, lane: Lane) -> bool {
        self.lanes[lane].messages.get(&channel).is_some_and(|ration| ration.is_waiting)
    }

    pub fn is_finishing(&self, channel: Peer, lane: Lane) -> bool {
        self.lanes[lane].finishing == Some(channel)
    }

    /// Whether a message that holds `bytes` may grow, while all hold `total`. If not, its channel is
    /// [resumed](Self::take_resumed) later.
    pub fn may_grow(
        &mut self,
        (channel, lane): (Peer, Lane),
        connection: Peer,
        bytes: usize,
        total: usize,
    ) -> bool {
        let rations = &mut self.lanes[lane];
        let holding = self.by_connection.entry(connection).or_default();
        let ration = rations.messages.entry(channel).or_insert_with(|| {
            holding.messages += 1;
            Ration { connection, bytes: 0, is_waiting: false, has_pass: false }
        });
        holding.bytes = holding.bytes - ration.bytes + bytes;
        ration.bytes = bytes;

        let held = holding.bytes;
        let half = self.max_bytes / 2;
        let is_modest = holding.messages == 1;
        let has_right = ration.has_pass || held < half / self.by_connection.len();
        if total <= half || total < self.max_bytes && has_right {
            ration.is_waiting = false;
            return true;
        }
        if *rations.finishing.get_or_insert(channel) == channel {
            ration.is_waiting = false;
            return true;
        }
        if !ration.is_waiting {
            ration.is_waiting = true;
            rations.waiting.push_back(channel);
            rations.modest.extend(is_modest.then_some(channel));
        }
        false
    }

    /// Uses up the pass of a message that has had a turn.
    pub fn end_turn(&mut self, channel: Peer, lane: Lane) {
        if let Some(ration) = self.lanes[lane].messages.get_mut(&channel) {
            ration.has_pass = false;
        }
    }

    /// Forgets a message that has ended, after which all hold `total`.
    #[cold]
    pub fn on_end(&mut self, channel: Peer, lane: Lane, total: usize) {
        let rations = &mut self.lanes[lane];
        if let Some(Ration { connection, bytes, is_waiting, .. }) =
            rations.messages.remove(&channel)
        {
            let holding = self.by_connection.get_mut(&connection).expect("it has a message");
            holding.messages -= 1;
            holding.bytes -= bytes;
            if holding.messages == 0 {
                debug_assert_eq!(holding.bytes, 0);
                self.by_connection.remove(&connection);
            }
            self.resumed.extend(is_waiting.then_some(channel));
        }
        if rations.finishing == Some(channel) {
            rations.is_modest_next = !rations.is_modest_next;
            let modest =
                rations.is_modest_next.then(|| rations.take_first_modest(&self.by_connection));
            rations.finishing = modest.flatten().or_else(|| rations.take_first_waiting());
            self.resumed.extend(rations.finishing);
        }
        // Resuming all whenever there is any room would take time that grows with their square.
        if total <= self.max_bytes / 4 {
            self.resume_all(false);
        }
    }

    /// Lets every waiting message take in what has come for it. That shows whether its sender is still
    /// there, so that many which have stopped are found out together.
    pub fn on_tick(&mut self, total: usize) {
        if total < self.max_bytes {
            self.resume_all(true);
        }
    }

    fn resume_all(&mut self, has_pass: bool) {
        for lane in Lane::BOTH {
            let rations = &mut self.lanes[lane];
            rations.modest.clear();
            while let Some(channel) = rations.take_first_waiting() {
                rations.messages.get_mut(&channel).expect("it was waiting").has_pass = has_pass;
                self.resumed.push(channel);
            }
        }
    }

    pub fn take_resumed(&mut self) -> Vec<Peer> {
        std::mem::take(&mut self.resumed)
    }

    #[inline(always)]
    pub fn has_resumed(&self) -> bool {
        !self.resumed.is_empty()
    }
}

impl LaneRations {
    fn take_first_modest(&mut self, by_connection: &BTreeMap<Peer, Holding>) -> Option<Peer> {
        while let Some(channel) = self.modest.pop_front() {
            if let Some(ration) = self.messages.get_mut(&channel)
                && ration.is_waiting
                && by_connection[&ration.connection].messages == 1
            {
                ration.is_waiting = false;
                return Some(channel);
            }
        }
        None
    }

    fn take_first_waiting(&mut self) -> Option<Peer> {
        while let Some(channel) = self.waiting.pop_front() {
            if let Some(ration) = self.messages.get_mut(&channel).filter(|it| it.is_waiting) {
                ration.is_waiting = false;
                return Some(channel);
            }
        }
        None
    }
}
