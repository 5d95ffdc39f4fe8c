//! Putting long messages back together, within one limit on memory for all peers.
//!
//! While there is room, a message takes what it needs. When there is none, each has a right to an
//! equal share, and the newest of those that hold more is dropped. So peers that stop halfway
//! cannot shut the others out, and under overload the oldest messages still finish.

use crate::peer::Peer;
use crate::runtime::Pool;
use crate::wire::cell::{Cell, PAYLOAD_BYTES};
use crate::wire::{Lane, PerLane};

/// Why a message was thrown away as it arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Discard {
    TooLarge,
    Overloaded,
}

/// Where one lane is in its current message.
#[derive(Clone, Copy, Default)]
enum Progress {
    #[default]
    Between,
    /// The message so far is at this place in the list of partial ones.
    Keeping(u32),
    /// The rest of the message is read and dropped.
    Discarding(Discard),
}

struct Partial {
    bytes: Vec<u8>,
    /// The peer's index, and the lane.
    owner: (usize, Lane),
    /// Counts messages in the order that they began.
    serial: u64,
}

pub(in crate::endpoint) struct Reassembler {
    max_message_bytes: usize,
    max_total_bytes: usize,
    /// By the peer's index.
    progress: Vec<PerLane<Progress>>,
    partials: Vec<Partial>,
    /// The sum of their lengths.
    total_bytes: usize,
    begun: u64,
    /// The last small buffer used. Large ones go to the pool.
    spare: Vec<u8>,
    pool: Pool<u8>,
    /// Whether the last message needed a large buffer, as the next then probably does.
    was_large: bool,
}

impl Reassembler {
    pub fn new(max_message_bytes: usize, max_total_bytes: usize, pool: Pool<u8>) -> Self {
        Self {
            max_message_bytes,
            max_total_bytes,
            progress: Vec::new(),
            partials: Vec::new(),
            total_bytes: 0,
            begun: 0,
            spare: Vec::new(),
            pool,
            was_large: false,
        }
    }

    pub fn max_message_bytes(&self) -> usize {
        self.max_message_bytes
    }

    /// The limit that a discarded message ran into.
    pub(super) fn limit(&self, why: Discard) -> usize {
        match why {
            Discard::TooLarge => self.max_message_bytes,
            Discard::Overloaded => self.max_total_bytes,
        }
    }

    #[inline]
    pub(super) fn is_mid_message(&self, peer: Peer, lane: Lane) -> bool {
        self.progress
            .get(peer.index())
            .is_some_and(|lanes| !matches!(lanes[lane], Progress::Between))
    }

    /// Takes `cells` up to the end of a message. Returns how many it took, and the message if that
    /// is the end. Its buffer should come back by [`Self::recycle`].
    #[inline]
    pub(super) fn feed(
        &mut self,
        peer: Peer,
        lane: Lane,
        cells: &[Cell],
    ) -> (usize, Option<Result<Vec<u8>, Discard>>) {
        let full = cells.iter().take_while(|cell| cell.is_continued()).count();
        let (last, owner) = (cells.get(full), (peer.index(), lane));
        let tail = last.map_or(&[][..], Cell::payload);
        let added = full * PAYLOAD_BYTES + tail.len();
        let append = |bytes: &mut Vec<u8>| {
            bytes.extend(cells[..full].iter().flat_map(Cell::padded_payload));
            bytes.extend_from_slice(tail);
        };
        if !self.is_mid_message(peer, lane) {
            let room = self.max_message_bytes.min(self.max_total_bytes - self.total_bytes);
            if last.is_some() && added <= room {
                // All of it is here, so it is never among the partial messages.
                let mut bytes = std::mem::take(&mut self.spare);
                bytes.reserve(added);
                append(&mut bytes);
                return (full + 1, Some(Ok(bytes)));
            }
            self.begin(owner);
        }
        self.make_room(owner, added).map(append);
        let whole = last.map(|_| self.end(owner, Progress::Between));
        debug_assert!(self.total_bytes <= self.max_total_bytes);
        (full + usize::from(last.is_some()), whole)
    }

    /// Drops what a peer that has gone has left unfinished.
    pub(super) fn forget(&mut self, peer: Peer) {
        for lane in Lane::BOTH {
            if self.is_mid_message(peer, lane) {
                self.drop_message((peer.index(), lane), Progress::Between);
            }
        }
    }

    #[inline]
    pub(super) fn recycle(&mut self, mut bytes: Vec<u8>) {
        self.was_large = Pool::<u8>::is_large(bytes.len());
        bytes.clear();
        self.pool.reclaim(&mut bytes);
        if bytes.capacity() > self.spare.capacity() {
            self.spare = bytes;
        }
    }

    fn begin(&mut self, owner @ (index, lane): (usize, Lane)) {
        // Only the bytes in use are charged, so just one unfinished message may have a spare
        // buffer.
        let mut bytes = Vec::new();
        if self.partials.is_empty() {
            if self.was_large {
                self.pool.swap_in(&mut bytes)
            } else {
                bytes = std::mem::take(&mut self.spare)
            }
        }
        if self.progress.len() <= index {
            self.progress.resize(index + 1, PerLane::default());
        }
        self.progress[index][lane] = Progress::Keeping(self.partials.len() as u32);
        self.begun += 1;
        self.partials.push(Partial { bytes, owner, serial: self.begun });
    }

    /// Charges `added` bytes to the owner's message, and returns its buffer unless it is discarded.
    fn make_room(
        &mut self,
        owner @ (index, lane): (usize, Lane),
        added: usize,
    ) -> Option<&mut Vec<u8>> {
        loop {
            let Progress::Keeping(place) = self.progress[index][lane] else { return None };
            let (victim, why) =
                if self.partials[place as usize].bytes.len() + added > self.max_message_bytes {
                    (owner, Discard::TooLarge)
                } else if added > self.max_total_bytes - self.total_bytes {
                    (self.newest_over_its_share(owner, added), Discard::Overloaded)
                } else {
                    self.total_bytes += added;
                    let is_alone = self.partials.len() == 1;
                    let bytes = &mut self.partials[place as usize].bytes;
                    if is_alone {
                        self.pool.reserve(bytes, added)
                    } else {
                        bytes.reserve(added)
                    }
                    return Some(bytes);
                };
            self.drop_message(victim, Progress::Discarding(why));
        }
    }

    /// There is one, as together they would hold more than the limit.
    #[cold]
    fn newest_over_its_share(&self, growing: (usize, Lane), added: usize) -> (usize, Lane) {
        let share = self.max_total_bytes / self.partials.len();
        let holds = |partial: &Partial| {
            partial.bytes.len() + if partial.owner == growing { added } else { 0 }
        };
        let over = self.partials.iter().filter(|partial| holds(partial) > share);
        over.max_by_key(|partial| partial.serial).map_or(growing, |partial| partial.owner)
    }

    fn drop_message(&mut self, owner: (usize, Lane), next: Progress) {
        if let Ok(bytes) = self.end(owner, next) {
            self.recycle(bytes);
        }
    }

    /// Takes out what there is of the owner's message, and moves its lane on to `next`.
    fn end(&mut self, (index, lane): (usize, Lane), next: Progress) -> Result<Vec<u8>, Discard> {
        let place = match std::mem::replace(&mut self.progress[index][lane], next) {
            Progress::Keeping(place) => place,
            Progress::Discarding(why) => return Err(why),
            Progress::Between => unreachable!("only a message that has begun is ended"),
        };
        let bytes = self.partials.swap_remove(place as usize).bytes;
        if let Some(&Partial { owner: (index, lane), .. }) = self.partials.get(place as usize) {
            self.progress[index][lane] = Progress::Keeping(place);
        }
        self.total_bytes -= bytes.len();
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::peer::Owner;
    use crate::wire::cell::Kind;
    use crate::wire::push_message;

    fn cells(bytes: &[u8]) -> Vec<Cell> {
        let mut cells = Vec::new();
        push_message(&mut cells, Kind::Request, 7, bytes);
        cells
    }

    fn peers<const N: usize>() -> [Peer; N] {
        std::array::from_fn(|index| Peer::new(Owner::default(), index))
    }

    #[test]
    fn peers_that_stop_just_short_give_way_to_one_that_is_within_its_share() {
        let (mut reassembler, peers) =
            (Reassembler::new(4000, 16_000, Pool::default()), peers::<5>());
        let message = cells(&[1; 4000]);
        for &peer in &peers[..4] {
            assert_eq!(reassembler.feed(peer, Lane::Requests, &message[..99]), (99, None));
        }
        let mut feed = |peer: usize, cells| reassembler.feed(peers[peer], Lane::Requests, cells).1;
        assert_eq!(
            [feed(4, &message[..50]), feed(4, &message[50..])],
            [None, Some(Ok(vec![1; 4000]))]
        );
        let ends =
            [0, 1, 2, 3].map(|peer| feed(peer, &message[99..]).unwrap().map(|bytes| bytes.len()));
        assert_eq!(ends, [Ok(4000), Ok(4000), Ok(4000), Err(Discard::Overloaded)]);
    }

    #[test]
    fn under_constant_overload_every_peer_gets_messages_through_and_each_is_whole() {
        let (mut reassembler, peers) =
            (Reassembler::new(4000, 8000, Pool::default()), peers::<20>());
        let (mut rng, mut places, mut through) = (fastrand::Rng::with_seed(1), [0; 20], [0; 20]);
        let messages = peers.map(|peer| cells(&[peer.index() as u8; 4000]));
        for _ in 0..200_000 {
            let index = rng.usize(..20);
            let piece = &messages[index][places[index]..100.min(places[index] + rng.usize(1..9))];
            let (taken, message) = reassembler.feed(peers[index], Lane::Replies, piece);
            places[index] = (places[index] + taken) % 100;
            if let Some(Ok(bytes)) = message {
                assert!(bytes == [index as u8; 4000]);
                through[index] += 1;
                reassembler.recycle(bytes);
            }
        }
        assert!(through.iter().all(|&count| count > 5), "{through:?}");
        peers.into_iter().for_each(|peer| reassembler.forget(peer));
        assert_eq!((reassembler.total_bytes, reassembler.partials.len()), (0, 0));
    }
}
