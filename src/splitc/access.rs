//! Turning an access into messages, or doing it on the spot if the memory is this rank's.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bytemuck::{Pod, Zeroable, bytes_of};

use super::Memory;
use super::element::adder;
use super::error::{Error, Result};
use super::heap::apply;
use super::pointer::GlobalPtr;
use super::shared::{BLOCKING, Destination, PLAIN, Shared};
use super::wire::{ACCESS, AccessHeader, Action, CONTIGUOUS, HEADER_BYTES, INDEXED, PING, STRIDED};
use crate::cell::PAYLOAD_BYTES;
use crate::{Context, Endpoint};

/// Long accesses are cut into messages of about this size, which overlap on the wire.
pub(super) const PIECE_BYTES: usize = 256 << 10;

/// A rank polls after this much work, so that it serves others while it only issues accesses.
/// A remote access counts 1, as a poll would cut its batch short, and a local one counts 4.
const POLL_AFTER: u32 = 4096;

/// Blocks of elements at equal distances, such as a column or a tile of a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stride {
    /// How many blocks there are.
    pub blocks: usize,
    /// How many elements each has.
    pub length: usize,
    /// How many elements it is from the start of one block to the start of the next.
    pub step: usize,
}

/// Which elements, counted from a pointer.
#[derive(Clone, Copy)]
pub(super) enum Shape<'a> {
    Contiguous(usize),
    Strided(Stride),
    Indexed(&'a [usize]),
}

impl Shape<'_> {
    #[inline]
    pub fn count(self) -> usize {
        match self {
            Self::Contiguous(count) => count,
            Self::Strided(stride) => stride.blocks.saturating_mul(stride.length),
            Self::Indexed(offsets) => offsets.len(),
        }
    }

    /// One more than the greatest offset.
    #[inline]
    pub fn extent(self) -> usize {
        match self {
            _ if self.count() == 0 => 0,
            Self::Contiguous(count) => count,
            Self::Strided(Stride { blocks, length, step }) => {
                (blocks - 1).saturating_mul(step).saturating_add(length)
            }
            Self::Indexed(offsets) => offsets.iter().max().map_or(0, |last| last.saturating_add(1)),
        }
    }

    /// Appends the words for up to `most` elements from the `done`-th, and fills in the header.
    #[inline]
    fn describe(self, done: usize, most: usize, header: &mut AccessHeader, words: &mut Vec<u8>) {
        let mut push = |word: usize| words.extend_from_slice(&(word as u64).to_ne_bytes());
        let left = (self.count() - done).min(most);
        let (selection, offset, count) = match self {
            Self::Contiguous(_) => (CONTIGUOUS, done, left),
            Self::Strided(Stride { length, step, .. }) if length > most => {
                (CONTIGUOUS, done / length * step + done % length, left.min(length - done % length))
            }
            Self::Strided(Stride { length, step, .. }) => {
                [length, step].into_iter().for_each(&mut push);
                (STRIDED, done / length * step, left - left % length)
            }
            Self::Indexed(offsets) => {
                offsets[done..done + left].iter().copied().for_each(push);
                (INDEXED, 0, left)
            }
        };
        header.selection = selection;
        header.count = count as u32;
        header.index += offset as u64;
    }
}

pub(super) struct Access<'a, T> {
    pub action: Action,
    pub at: GlobalPtr<T>,
    pub shape: Shape<'a>,
    /// The operands, for all the elements.
    pub values: &'a [T],
    /// The code of the number type, for an addition.
    pub number: u8,
    pub destination: Destination,
}

impl<'a, T> Access<'a, T> {
    #[inline]
    pub fn new(action: Action, at: GlobalPtr<T>, shape: Shape<'a>, values: &'a [T]) -> Self {
        Self { action, at, shape, values, number: 0, destination: Destination::Nowhere }
    }

    /// Stores and signals always go by message, because their owner must count or check them.
    #[inline]
    fn may_be_direct(&self) -> bool {
        !matches!(self.action, Action::Store | Action::Signal)
    }
}

impl Memory {
    /// The fast path: does an access to one whole word of a mapped part, and returns its old value.
    /// If it returns `None`, nothing has happened.
    #[inline(always)]
    pub(super) fn try_on_word<T: Pod>(
        self,
        context: &mut Context,
        access: &Access<'_, T>,
    ) -> Option<T> {
        if size_of::<T>() != 8
            || !matches!(access.shape, Shape::Contiguous(1))
            || !access.may_be_direct()
        {
            return None;
        }
        let shared = context
            .state_mut(self.key)
            .ok()
            .filter(|it| it.has_mapped && it.unpolled < POLL_AFTER)?;
        let segment = shared.segment(shared.check(access.at, 1).ok()?, access.at)?;
        let index = access.at.index();
        let operand = bytemuck::cast_slice(access.values);
        let old = match access.action {
            Action::Get => segment.words()[index].load(SeqCst).to_ne_bytes(),
            action => segment
                .update(8 * index, 8, |it| apply(action, adder(access.number, 8), it, operand)),
        };
        shared.unpolled += 1;
        Some(bytemuck::pod_read_unaligned(&old))
    }

    /// Starts an access on this handle's counter.
    #[inline]
    pub(super) fn issue<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        mut access: Access<'_, T>,
    ) -> Result<()> {
        let rank = access.at.rank();
        let count = access.shape.count();
        let size = size_of::<T>();
        let shared = endpoint.state_mut(self.key)?;
        let part = shared.check(access.at, access.shape.extent())?;
        let type_tag = part.type_tag;
        let is_direct = access.may_be_direct() && shared.segment(part, access.at).is_some();
        let is_local = shared.job.is_some_and(|job| job.rank() == rank);
        let mut message = std::mem::take(&mut shared.message);
        let peer = match shared.targets.get(rank) {
            _ if is_local || is_direct => None,
            Some(target) => Some(target.peer),
            None => Some(self.add_target(endpoint, rank)?),
        };
        let wants_reply =
            self.counter != PLAIN || !matches!(access.destination, Destination::Nowhere);
        let most = match count {
            0 | 1 => 1,
            _ => {
                (peer
                    .map_or(PIECE_BYTES, |peer| self.message_bytes(endpoint, peer))
                    .clamp(HEADER_BYTES + 16, PIECE_BYTES)
                    - HEADER_BYTES
                    - 16)
                    / if let Shape::Indexed(_) = access.shape { size + 8 } else { size.max(1) }
            }
        };
        let operands = access.values.len() / count.max(1);
        let mut done = 0;
        while done < count {
            let action = access.action as u8;
            let index = access.at.index() as u64;
            let number = access.number;
            let wants_reply = wants_reply.into();
            let region = access.at.region();
            let mut header = AccessHeader {
                action,
                number,
                wants_reply,
                region,
                type_tag,
                index,
                ..AccessHeader::zeroed()
            };
            message.clear();
            message.extend_from_slice(&[0; HEADER_BYTES]);
            access.shape.describe(done, most.max(1), &mut header, &mut message);
            message[..HEADER_BYTES].copy_from_slice(bytes_of(&header));
            let piece = done..done + header.count as usize;
            debug_assert!(!piece.is_empty() && piece.end <= count);
            let values = &access.values[piece.start * operands..piece.end * operands];
            let mut values: &[u8] = bytemuck::cast_slice(values);
            // The values of a bulk access are not copied, unless they follow a selection's words.
            if values.len() <= PAYLOAD_BYTES || message.len() > HEADER_BYTES {
                message.extend_from_slice(std::mem::take(&mut values));
            }
            if let Some(peer) = peer {
                let message = [&message, values];
                let wants_reply = header.wants_reply == 1;
                self.send(endpoint, rank, peer, message, wants_reply, access.destination)?;
            } else {
                let neighbour = Some(rank).filter(|_| !is_local);
                let body = if values.is_empty() { &message[HEADER_BYTES..] } else { values };
                let shared = endpoint.state_mut(self.key)?;
                shared.execute_here(neighbour, &header, body, access.destination)?;
            }
            if let Destination::Local(_, offset) | Destination::Foreign(offset, _) =
                &mut access.destination
            {
                *offset += piece.len() * size;
            }
            done = piece.end;
        }
        let shared = endpoint.state_mut(self.key)?;
        shared.message = message;
        shared.unpolled += if is_local || is_direct {
            4 + (count / 16).min(POLL_AFTER as usize) as u32
        } else {
            1
        };
        if shared.unpolled >= POLL_AFTER { self.poll(endpoint) } else { Ok(()) }
    }

    #[cold]
    fn add_target(self, endpoint: &mut Endpoint, rank: usize) -> Result<crate::Peer> {
        let peer = self.job(endpoint)?.peer(endpoint, rank)?;
        // The index of a peer that has gone may be another's by now.
        endpoint.check_peer(peer).map_err(|error| Error::of_sending(rank, error))?;
        endpoint[self.key].targets.add(rank, peer);
        Ok(peer)
    }

    /// The longest message to `peer`. Until it is connected, its own limit is not known.
    #[inline]
    fn message_bytes(self, endpoint: &Endpoint, peer: crate::Peer) -> usize {
        match endpoint[self.key].job.filter(|_| !endpoint.is_open(peer)) {
            Some(job) => job.max_message_bytes(endpoint),
            None => endpoint.max_message_bytes(peer),
        }
    }

    /// The batch would wait too, but a hang report could then not say for what.
    #[cold]
    fn wait_for_room(self, endpoint: &mut Endpoint, peer: crate::Peer) -> Result<()> {
        const WHAT: &str = "an access to another rank's memory";
        let job = self.job(endpoint)?;
        job.start_waiting(endpoint, WHAT);
        // The batch meets the same error.
        _ = endpoint.wait().on(peer).keep_returned().until(|context| context.has_room(peer));
        job.stop_waiting(endpoint, WHAT);
        Ok(())
    }

    #[inline]
    fn send(
        self,
        endpoint: &mut Endpoint,
        rank: usize,
        peer: crate::Peer,
        [head, values]: [&[u8]; 2],
        wants_reply: bool,
        destination: Destination,
    ) -> Result<()> {
        if !endpoint.has_room(peer) {
            self.wait_for_room(endpoint, peer)?;
        }
        // A batch runs handlers only before it takes the message, so the reply cannot come first.
        let batched = match values {
            [] => endpoint.batch(peer, ACCESS, head),
            _ => endpoint.batch_from(peer, ACCESS, [head, values]),
        };
        batched.map_err(|error| Error::of_sending(rank, error))?;
        let shared = endpoint.state_mut(self.key)?;
        if wants_reply {
            shared.expect(rank, self.counter, destination);
        } else {
            shared.note_unfenced(rank);
        }
        Ok(())
    }

    #[cold]
    fn poll(self, endpoint: &mut Endpoint) -> Result<()> {
        endpoint.state_mut(self.key)?.unpolled = 0;
        Ok(endpoint.poll_for(Duration::ZERO)?)
    }

    /// Does an access from start to end, and copies what it reads into `output`.
    #[inline]
    #[track_caller]
    pub(super) fn complete<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        access: Access<'_, T>,
        output: &mut [T],
    ) -> Result<()> {
        let owner = Some(access.at.rank());
        let issued = Self { counter: BLOCKING, ..self }
            .issue(endpoint, Access { destination: Destination::Fetched, ..access });
        if endpoint.state(self.key)?.blocking > 0 {
            self.await_until(endpoint, "an access", owner, |shared, _| Ok(shared.blocking == 0))?;
        }
        let shared = endpoint.state_mut(self.key)?;
        let output = bytemuck::cast_slice_mut(output);
        let outcome = match issued.and(shared.report(BLOCKING)).err() {
            Some(error) => Err(error),
            None if shared.fetched.len() != output.len() => Err(Error::WrongType),
            None => Ok(()),
        };
        if outcome.is_ok() {
            output.copy_from_slice(&shared.fetched);
        }
        shared.fetched.clear();
        shared.fetched.shrink_to(PIECE_BYTES);
        outcome
    }

    /// Polls until `is_done` says so, or fails. `what` and `rank` are for a report on a hang.
    #[inline]
    #[track_caller]
    pub(super) fn await_until(
        self,
        endpoint: &mut Endpoint,
        what: &'static str,
        rank: Option<usize>,
        mut is_done: impl FnMut(&Shared, &Context) -> Result<bool>,
    ) -> Result<()> {
        let job = match endpoint.state(self.key)?.job {
            Some(job) => job,
            None if is_done(&endpoint[self.key], endpoint)? => return Ok(()),
            None => self.job(endpoint)?,
        };
        job.wait_until(endpoint, what, rank, |context| is_done(&context[self.key], context))
    }

    /// Asks `rank` for a reply, if its last access will give none.
    #[inline]
    pub(super) fn ping(self, endpoint: &mut Endpoint, rank: usize) -> Result<()> {
        let target = endpoint[self.key].targets.get(rank);
        let Some(target) = target.filter(|it| it.unfenced_since.is_some()) else { return Ok(()) };
        let plain = Self { counter: PLAIN, ..self };
        let peer = target.peer;
        // Sending may poll, so a barrier must still find the accesses unfenced until it has returned.
        let sent =
            plain.send(endpoint, rank, peer, [bytes_of(&PING), &[]], true, Destination::Nowhere);
        sent.inspect_err(|_| _ = endpoint[self.key].take_unfenced(rank))
    }
}

impl Shared {
    #[inline]
    fn execute_here(
        &mut self,
        neighbour: Option<usize>,
        header: &AccessHeader,
        body: &[u8],
        destination: Destination,
    ) -> Result<()> {
        let mut read = std::mem::take(&mut self.fetched);
        let mut outcome =
            self.heap.execute(neighbour, header, body, &mut read).map_err(Error::from);
        if !matches!(destination, Destination::Fetched) {
            outcome = outcome.and_then(|()| self.land(destination, &read));
            read.clear();
        }
        self.fetched = read;
        outcome
    }
}
