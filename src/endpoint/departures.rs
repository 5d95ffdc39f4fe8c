//! How connections have ended, remembered in bounded memory for calls that name them later.
//!
//! Most end with a clean close. So an old handle of this endpoint's that has no record stands for
//! one, and only the other ends take memory for long.

use std::collections::{HashMap, VecDeque};

use crate::peer::{Cause, Owner, Peer};

/// At least this many of the latest ends of each kind have records.
const MIN_RECORDS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Departure {
    pub cause: Cause,
    /// Whether requests to the peer were returned because of it.
    pub had_unconfirmed: bool,
}

const CLEAN: Departure = Departure { cause: Cause::Closed, had_unconfirmed: false };
const UNKNOWN: Departure = Departure { cause: Cause::Unknown, had_unconfirmed: true };

pub(super) struct Departures {
    records: HashMap<Peer, Departure>,
    /// The peers that have records, oldest first.
    clean: VecDeque<Peer>,
    unclean: VecDeque<Peer>,
    max_unclean: usize,
    /// The newest handle whose unclean end has been forgotten. No handle up to it can be vouched
    /// for.
    forgotten: Option<Peer>,
    /// The mark that this endpoint's handles bear, once one has departed.
    owner: Option<Owner>,
    /// Peers whose `Disconnected` events have not been handled yet, each with its connection.
    under_way: HashMap<Peer, Peer>,
}

impl Departures {
    /// All of `max_peers` can be lost at once, and each will still be known by its cause.
    pub fn new(max_peers: usize) -> Self {
        Self {
            records: HashMap::new(),
            clean: VecDeque::new(),
            unclean: VecDeque::new(),
            max_unclean: max_peers.max(MIN_RECORDS),
            forgotten: None,
            owner: None,
            under_way: HashMap::new(),
        }
    }

    pub fn begin(&mut self, peer: Peer, connection: Peer, departure: Departure) {
        self.owner = Some(peer.owner());
        self.under_way.insert(peer, connection);
        self.records.insert(peer, departure);
        let (order, most) = match departure {
            CLEAN => (&mut self.clean, MIN_RECORDS),
            _ => (&mut self.unclean, self.max_unclean),
        };
        order.push_back(peer);
        if order.len() > most
            && let Some(oldest) = order.pop_front()
            && self.records.remove(&oldest) != Some(CLEAN)
        {
            self.forgotten = self.forgotten.max(Some(oldest));
        }
    }

    pub fn finish(&mut self, peer: Peer) {
        self.under_way.remove(&peer);
    }

    /// The connection of `peer`, if its departure is under way.
    pub fn connection_of(&self, peer: Peer) -> Option<Peer> {
        self.under_way.get(&peer).copied()
    }

    pub fn under_way(&self) -> impl Iterator<Item = Peer> {
        self.under_way.keys().copied()
    }

    /// How a peer that is not connected has left.
    #[cold]
    pub fn of(&self, peer: Peer) -> Departure {
        let can_vouch = self.owner == Some(peer.owner()) && self.forgotten < Some(peer);
        self.records.get(&peer).copied().unwrap_or(if can_vouch { CLEAN } else { UNKNOWN })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_end_is_known_rightly_or_not_at_all_and_clean_ones_take_no_memory() {
        const LOST: Departure = Departure { cause: Cause::Silent, ..CLEAN };
        let (owner, mut departures) = (Owner::default(), Departures::new(2000));
        let long_lived = Peer::new(owner, 1);
        let depart = |departures: &mut Departures, how| {
            let peer = Peer::new(owner, 0);
            departures.begin(peer, peer, how);
            departures.finish(peer);
            (peer, how)
        };
        let kinds = [CLEAN; 49].into_iter().chain([LOST]).cycle().take(100_000);
        let all = Vec::from_iter(kinds.map(|how| depart(&mut departures, how)));
        assert!(all.iter().all(|&(peer, how)| departures.of(peer) == how));
        assert_eq!(departures.records.len(), MIN_RECORDS + 2000);

        depart(&mut departures, LOST);
        assert_eq!([0, 49, 50].map(|index| departures.of(all[index].0)), [UNKNOWN, UNKNOWN, CLEAN]);
        departures.begin(long_lived, long_lived, CLEAN);
        assert_eq!(departures.of(long_lived), CLEAN);
        assert_eq!(departures.of(Peer::new(Owner::default(), 0)), UNKNOWN);
    }
}
