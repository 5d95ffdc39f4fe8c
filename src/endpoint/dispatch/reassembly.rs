//! Putting long messages back together, within one limit on memory for all peers.
//!
//! When that runs short, [`Rationing`] has some messages wait. One whose sender has stopped is then
//! dropped, so that it cannot keep the others waiting.

use super::load::Stall;
use super::rationing::Rationing;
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
/// Those few get a new buffer of the last message's length if there is no used one, up to this.
const MAX_GUESSED_BYTES: usize = 128 << 10;

/// A message that has less than this part of the limit never waits, and is never dropped.
const SMALL_PART: usize = 4096;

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
    /// It would take more than the limit for all messages.
    Overloaded,
    Stalled,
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
    stall: Stall,
}

pub(in crate::endpoint) struct Reassembler {
    max_message_bytes: usize,
    max_total_bytes: usize,
    /// By the peer's index.
    progress: Vec<PerLane<Progress>>,
    partials: Vec<Partial>,
    /// The sum of their buffers' lengths.
    total_bytes: usize,
    rationing: Rationing,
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
            rationing: Rationing::new(max_total_bytes),
            latest: None,
            spare: Vec::new(),
            pool,
            last_length: 0,
        }
    }

    pub(super) fn total_bytes(&self) -> usize {
        self.total_bytes
    }

    pub fn max_message_bytes(&self) -> usize {
        self.max_message_bytes
    }

    /// The limit that a discarded message ran into.
    pub(super) fn limit(&self, why: Discard) -> usize {
        match why {
            Discard::TooLarge => self.max_message_bytes,
            Discard::Overloaded | Discard::Stalled => self.max_total_bytes,
        }
    }

    /// Whether a message may have to wait, or has been waiting.
    #[inline(always)]
    pub(super) fn is_tight(&self) -> bool {
        self.total_bytes > self.max_total_bytes / 2
            || self.rationing.is_active()
            || self.rationing.has_resumed()
    }

    /// Whether the owner's unfinished message may take more cells. If not, its channel is
    /// [resumed](Self::take_resumed) later.
    pub(super) fn may_grow(&mut self, owner: PeerLane, connection: Peer) -> bool {
        let bytes = self.partial(owner).map_or(0, |message| message.bytes.len());
        bytes <= self.max_total_bytes / SMALL_PART
            || self.rationing.may_grow(owner, connection, bytes, self.total_bytes)
    }

    #[inline(always)]
    pub(super) fn end_turn(&mut self, peer: Peer, lane: Lane) {
        if self.rationing.is_active() {
            self.rationing.end_turn(peer, lane);
        }
    }

    pub(super) fn take_resumed(&mut self) -> Vec<Peer> {
        self.rationing.take_resumed()
    }

    /// Drops the messages whose senders have stopped, if others wait.
    pub(super) fn on_tick(&mut self) {
        let small = self.max_total_bytes / SMALL_PART;
        let mut stalled = Vec::new();
        for Partial { message, owner, stall } in &mut self.partials {
            let length = (message.landed + message.bytes.len()) as u64;
            if self.rationing.is_waiting(owner.0, owner.1) {
                *stall = Stall::default();
            } else if stall.on_tick(length, small as u64 + 1) {
                // Even a small one must make way if it is the one that may finish.
                let has_say = self.rationing.is_finishing(owner.0, owner.1);
                stalled.extend((has_say || message.bytes.len() > small).then_some(*owner));
            }
        }
        if self.rationing.has_waiting() {
            for owner in stalled {
                self.drop_message(owner, Progress::Discarding(Discard::Stalled));
            }
        }
        self.rationing.on_tick(self.total_bytes);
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
        let payloads = Payloads::Cells(&cells[..full]);
        let owner = (peer, lane);
        let handler = cells[0].handler();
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
            if added <= self.max_message_bytes.min(self.max_total_bytes) {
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
        self.total_bytes -= moved;
        self.latest = Some(owner);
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
        let message = Message { handler, bytes: Vec::new(), landed: 0 };
        self.partials.push(Partial { message, owner, stall: Stall::default() });
    }

    /// Charges `added` bytes to the owner's message, and returns its buffer unless it is discarded.
    #[inline]
    fn make_room(&mut self, owner: PeerLane, added: usize) -> Option<&mut Vec<u8>> {
        let Message { bytes, landed, .. } = self.partial(owner)?;
        let held = bytes.len();
        let landed = *landed;
        let has_room = bytes.capacity() - bytes.len() >= added;
        if landed + held + added > self.max_message_bytes {
            self.drop_message(owner, Progress::Discarding(Discard::TooLarge));
        } else if held + added > self.max_total_bytes {
            self.drop_message(owner, Progress::Discarding(Discard::Overloaded));
        } else {
            self.total_bytes += added;
            if !has_room {
                self.grow(owner, added);
            }
        }
        Some(&mut self.partial(owner)?.bytes)
    }

    /// Gives the owner's message room for `added` more bytes, in a used buffer if it may have one.
    fn grow(&mut self, owner: PeerLane, added: usize) -> Option<()> {
        let held = self.partial(owner)?.bytes.len();
        let used = match held {
            _ if self.partials.len() > MAX_REUSING => None,
            0 => self.used_buffer(added.max(self.last_length)).or_else(|| {
                // Handlers that keep their buffers leave none to use again.
                let guess = added.max(self.last_length.min(MAX_GUESSED_BYTES));
                Some(Vec::with_capacity(Pool::rounded_up(guess)))
            }),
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
        self.total_bytes -= message.bytes.len();
        if self.rationing.is_active() {
            self.rationing.on_end(owner.0, owner.1, self.total_bytes);
        }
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
    fn under_constant_overload_every_message_gets_through_whole_within_the_limit() {
        let (mut reassembler, peers) =
            (Reassembler::new(4000, 8000, Pool::default()), peers::<20>());
        let (mut rng, mut places, mut through) = (fastrand::Rng::with_seed(1), [0; 20], [0; 20]);
        let messages = peers.map(|peer| cells(&[peer.index() as u8; 4000]));
        let mut is_held = [false; 20];
        for _ in 0..200_000 {
            for peer in reassembler.take_resumed() {
                is_held[peer.index()] = false;
            }
            assert!(is_held.contains(&false));
            let index = rng.usize(..20);
            let peer = peers[index];
            let piece = &messages[index][places[index]..100.min(places[index] + rng.usize(1..9))];
            is_held[index] = is_held[index]
                || places[index] > 0 && !reassembler.may_grow((peer, Lane::Replies), peer);
            if is_held[index] {
                continue;
            }
            let (taken, message) = reassembler.feed(peer, Lane::Replies, piece);
            places[index] = (places[index] + taken) % 100;
            // The limit, the message that may finish, and the first cells of each.
            assert!(reassembler.total_bytes <= 8000 + 4000 + 20 * 8 * 40);
            if let Some(message) = message {
                let Message { bytes, .. } = message.unwrap();
                assert!(bytes == [index as u8; 4000]);
                through[index] += 1;
                reassembler.recycle(bytes);
            }
        }
        assert!(through.iter().all(|&count| count > 5), "{through:?}");
        peers.into_iter().for_each(|peer| reassembler.forget(peer));
        reassembler.take_resumed();
        assert_eq!((reassembler.total_bytes, reassembler.partials.len()), (0, 0));
        assert!(!reassembler.is_tight());
    }
}
