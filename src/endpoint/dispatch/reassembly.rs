//! Putting long messages back together, within one limit on memory for all peers.
//!
//! While there is room, a message takes what it needs. When there is none, each has a right to an
//! equal share, and the newest of those that hold more is dropped. So peers that stop halfway
//! cannot shut the others out, and under overload the oldest messages still finish.

use crate::peer::Peer;
use crate::pool::Pool;
use crate::proto::Payloads;
use crate::wire::cell::Cell;
use crate::wire::{Lane, PerLane};

/// One buffer of up to this size is kept at hand. Others go to the pool.
const MAX_SPARE_BYTES: usize = 8 << 10;
/// Only the bytes in use count against the limit, so just this many unfinished messages may have a
/// used buffer, which can be larger than they need.
const MAX_REUSING: usize = 4;

/// The lane that a message comes in.
type PeerLane = (Peer, Lane);

/// A message of several cells, or what has arrived of one.
#[derive(Debug, PartialEq, Eq)]
pub(in crate::endpoint) struct Message {
    pub handler: u32,
    /// All of it but the part that has landed.
    pub bytes: Vec<u8>,
    /// How many bytes after its head are in their [place](super::placing) already.
    pub landed: usize,
}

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
    message: Message,
    owner: PeerLane,
    /// Counts messages in the order that they began.
    serial: u64,
}

pub(in crate::endpoint) struct Reassembler {
    max_message_bytes: usize,
    max_total_bytes: usize,
    /// By the peer's index.
    progress: Vec<PerLane<Progress>>,
    partials: Vec<Partial>,
    /// The sum of their buffers' lengths.
    total_bytes: usize,
    begun: u64,
    /// The owner of the unfinished message that grew last.
    latest: Option<PeerLane>,
    spare: Vec<u8>,
    pool: Pool,
    /// How much the last buffer came to hold, which is the best guess for the next.
    last_length: usize,
}

impl Reassembler {
    pub fn new(max_message_bytes: usize, max_total_bytes: usize, pool: Pool) -> Self {
        Self {
            max_message_bytes,
            max_total_bytes,
            progress: Vec::new(),
            partials: Vec::new(),
            total_bytes: 0,
            begun: 0,
            latest: None,
            spare: Vec::new(),
            pool,
            last_length: 0,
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

    #[inline]
    fn progress(&mut self, (peer, lane): PeerLane) -> &mut Progress {
        &mut self.progress[peer.index()][lane]
    }

    /// The owner's unfinished message, unless that is being discarded.
    #[inline]
    fn partial(&mut self, owner: PeerLane) -> Option<&mut Message> {
        let Progress::Keeping(place) = *self.progress(owner) else { return None };
        Some(&mut self.partials[place as usize].message)
    }

    /// Takes `cells` up to the end of a message. Returns how many it took, and the message if that
    /// is the end. Its buffer should come back by [`Self::recycle`].
    #[inline]
    pub(super) fn feed(
        &mut self,
        peer: Peer,
        lane: Lane,
        cells: &[Cell],
    ) -> (usize, Option<Result<Message, Discard>>) {
        let full = cells.iter().take_while(|cell| cell.is_continued()).count();
        let (payloads, owner, handler) =
            (Payloads::Cells(&cells[..full]), (peer, lane), cells[0].handler());
        let Some(last) = cells.get(full) else {
            self.extend(owner, handler, payloads);
            return (full, None);
        };
        let added = payloads.len() + last.payload().len();
        let append = |bytes: &mut Vec<u8>| {
            payloads.append_to(bytes);
            bytes.extend_from_slice(last.payload());
        };
        if !self.is_mid_message(peer, lane) {
            if added <= self.max_message_bytes.min(self.max_total_bytes - self.total_bytes) {
                // All of it is here, so it is never among the partial messages.
                let mut bytes = self.used_buffer(added).unwrap_or_else(|| self.pool.take(added));
                append(&mut bytes);
                return (full + 1, Some(Ok(Message { handler, bytes, landed: 0 })));
            }
            self.begin(owner, handler);
        }
        self.make_room(owner, added).map(append);
        (full + 1, Some(self.end(owner, Progress::Between)))
    }

    /// Adds to the owner's unfinished message, or begins one for `handler`.
    #[inline]
    pub(super) fn extend(
        &mut self,
        owner @ (peer, lane): PeerLane,
        handler: u32,
        payloads: Payloads<'_>,
    ) {
        if !self.is_mid_message(peer, lane) {
            self.begin(owner, handler);
        }
        if let Some(bytes) = self.make_room(owner, payloads.len()) {
            payloads.append_to(bytes);
            self.latest = Some(owner);
        }
    }

    /// The lane and the handler of the unfinished message that grew last.
    #[inline(always)]
    pub(super) fn latest_handler(&mut self) -> Option<(Lane, u32)> {
        let owner = self.latest?;
        Some((owner.1, self.partial(owner)?.handler))
    }

    /// That message. It is not offered again before it has grown, or has [landed](Self::on_landed).
    pub(super) fn take_latest(&mut self) -> Option<(PeerLane, &Message)> {
        let owner = self.latest.take()?;
        Some((owner, self.partial(owner)?))
    }

    /// Notes that all that has arrived after the head of the owner's message is in its place.
    pub(super) fn on_landed(&mut self, owner: PeerLane, head_bytes: usize) {
        let message = self.partial(owner).expect("it has just been taken");
        let moved = message.bytes.drain(head_bytes..).len();
        message.landed += moved;
        (self.total_bytes, self.latest) = (self.total_bytes - moved, Some(owner));
    }

    /// Counts `bytes` that go straight to their place, or returns false if they must not.
    #[inline]
    pub(super) fn count_landed(&mut self, owner: PeerLane, bytes: usize) -> bool {
        let limit = self.max_message_bytes;
        let fitting = self.partial(owner).filter(|it| it.landed + it.bytes.len() + bytes <= limit);
        fitting.map(|message| message.landed += bytes).is_some()
    }

    /// Drops what a peer that has gone has left unfinished.
    pub(super) fn forget(&mut self, peer: Peer) {
        for lane in Lane::BOTH {
            if self.is_mid_message(peer, lane) {
                self.drop_message((peer, lane), Progress::Between);
            }
        }
    }

    #[inline]
    pub(super) fn recycle(&mut self, mut bytes: Vec<u8>) {
        if (self.spare.capacity() + 1..=MAX_SPARE_BYTES).contains(&bytes.capacity()) {
            bytes.clear();
            std::mem::swap(&mut self.spare, &mut bytes);
        }
        self.pool.put(bytes);
    }

    /// An empty buffer with room for `bytes`, if there is one of about that size.
    #[inline]
    fn used_buffer(&mut self, bytes: usize) -> Option<Vec<u8>> {
        if bytes <= self.spare.capacity() {
            Some(std::mem::take(&mut self.spare))
        } else {
            self.pool.reuse(bytes)
        }
    }

    fn begin(&mut self, owner @ (peer, _): PeerLane, handler: u32) {
        if self.progress.len() <= peer.index() {
            self.progress.resize(peer.index() + 1, PerLane::default());
        }
        *self.progress(owner) = Progress::Keeping(self.partials.len() as u32);
        self.begun += 1;
        let message = Message { handler, bytes: Vec::new(), landed: 0 };
        self.partials.push(Partial { message, owner, serial: self.begun });
    }

    /// Charges `added` bytes to the owner's message, and returns its buffer unless it is discarded.
    #[inline]
    fn make_room(&mut self, owner: PeerLane, added: usize) -> Option<&mut Vec<u8>> {
        loop {
            let Message { bytes, landed, .. } = self.partial(owner)?;
            let (length, has_room) =
                (*landed + bytes.len(), bytes.capacity() - bytes.len() >= added);
            let (victim, why) = if length + added > self.max_message_bytes {
                (owner, Discard::TooLarge)
            } else if added > self.max_total_bytes - self.total_bytes {
                (self.newest_over_its_share(owner, added), Discard::Overloaded)
            } else {
                self.total_bytes += added;
                if !has_room {
                    self.grow(owner, added);
                }
                return Some(&mut self.partial(owner)?.bytes);
            };
            self.drop_message(victim, Progress::Discarding(why));
        }
    }

    /// Gives the owner's message room for `added` more bytes, in a used buffer if it may have one.
    fn grow(&mut self, owner: PeerLane, added: usize) -> Option<()> {
        let held = self.partial(owner)?.bytes.len();
        let used = match held {
            _ if self.partials.len() > MAX_REUSING => None,
            0 => self.used_buffer(added.max(self.last_length)),
            // It is longer than was guessed, and nothing says by how much.
            _ => self.pool.reuse_at_least(held + added),
        };
        let bytes = &mut self.partial(owner)?.bytes;
        let Some(mut used) = used else {
            // The sizes that the pool sorts by, so that it finds this buffer for the next message.
            bytes.reserve_exact(Pool::rounded_up((held + added).max(2 * held)) - held);
            return Some(());
        };
        used.extend_from_slice(bytes);
        let outgrown = std::mem::replace(bytes, used);
        self.recycle(outgrown);
        Some(())
    }

    /// There is one, as together they would hold more than the limit.
    #[cold]
    fn newest_over_its_share(&self, growing: PeerLane, added: usize) -> PeerLane {
        let share = self.max_total_bytes / self.partials.len();
        let holds = |partial: &Partial| {
            partial.message.bytes.len() + if partial.owner == growing { added } else { 0 }
        };
        let over = self.partials.iter().filter(|partial| holds(partial) > share);
        over.max_by_key(|partial| partial.serial).map_or(growing, |partial| partial.owner)
    }

    /// The buffer is freed, as the reason may be that memory is short.
    fn drop_message(&mut self, owner: PeerLane, next: Progress) {
        let _ = self.end(owner, next);
    }

    /// Takes out what there is of the owner's message, and moves its lane on to `next`.
    fn end(&mut self, owner: PeerLane, next: Progress) -> Result<Message, Discard> {
        let place = match std::mem::replace(self.progress(owner), next) {
            Progress::Keeping(place) => place,
            Progress::Discarding(why) => return Err(why),
            Progress::Between => unreachable!("only a message that has begun is ended"),
        };
        let message = self.partials.swap_remove(place as usize).message;
        if let Some(&Partial { owner, .. }) = self.partials.get(place as usize) {
            *self.progress(owner) = Progress::Keeping(place);
        }
        debug_assert!(self.total_bytes <= self.max_total_bytes);
        self.total_bytes -= message.bytes.len();
        self.last_length = message.bytes.len();
        self.latest.take_if(|latest| *latest == owner);
        Ok(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::cell::Kind;
    use crate::wire::push_message;

    fn cells(bytes: &[u8]) -> Vec<Cell> {
        let mut cells = Vec::new();
        push_message(&mut cells, Kind::Request, 7, bytes);
        cells
    }

    fn peers<const N: usize>() -> [Peer; N] {
        std::array::from_fn(|index| Peer::new(crate::peer::Owner::default(), index))
    }

    #[test]
    fn peers_that_stop_just_short_give_way_to_one_that_is_within_its_share() {
        let (mut reassembler, peers) =
            (Reassembler::new(4000, 16_000, Pool::default()), peers::<5>());
        let message = cells(&[1; 4000]);
        for &peer in &peers[..4] {
            assert_eq!(reassembler.feed(peer, Lane::Requests, &message[..99]), (99, None));
        }
        let mut feed = |peer: usize, cells| {
            let (_, end) = reassembler.feed(peers[peer], Lane::Requests, cells);
            end.map(|message| message.map(|message| message.bytes))
        };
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
            if let Some(Ok(Message { bytes, .. })) = message {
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
