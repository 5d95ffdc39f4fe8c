//! The layer's state in an endpoint: the heap, and the accesses that are under way.

use std::any::TypeId;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::{Index, IndexMut};

use bytemuck::{Contiguous, pod_read_unaligned};

use super::element::sealed::Coded;
use super::error::{AccessRefusal, Error, Result};
use super::heap::{Heap, Part};
use super::pointer::GlobalPtr;
use super::segment::Segment;
use super::wire::{ACCESS, AccessHeader, Action, DONE, HEADER_BYTES, REFUSED, SIGNALLED};
use crate::cell::PAYLOAD_BYTES;
use crate::job::{self, Job};
use crate::{Body, Builder, Event, Failure, Peer, Returned, State};

/// The counter of split-phase accesses through the handle from `Memory::install`.
pub(super) const PLAIN: u64 = 0;
/// The counter of the blocking access that is under way.
pub(super) const BLOCKING: u64 = 1;

/// Where what an access reads is to go.
#[derive(Clone, Copy)]
pub(super) enum Destination {
    Nowhere,
    /// On the end of [`Shared::fetched`].
    Fetched,
    /// In this rank's part of a region, at an offset in bytes.
    Local(u32, usize),
    /// From one address up to another, which the program has set aside until the access is done.
    Foreign(usize, usize),
}

impl Destination {
    #[inline]
    pub fn at(start: *mut u8, bytes: usize) -> Self {
        Self::Foreign(start.expose_provenance(), start.addr() + bytes)
    }
}

pub(super) struct AwaitedReply {
    counter: u64,
    destination: Destination,
    /// The [epoch](Shared::epoch) of the first access that this reply shows to be done.
    pub since: u64,
}

/// An access that has failed after its call had returned.
pub(super) struct Failed {
    pub error: Error,
    /// Whether a barrier has told the program of it.
    pub is_announced: bool,
}

/// The traffic to one rank.
pub(super) struct Target {
    pub peer: Peer,
    /// Accesses that will get replies, oldest first.
    pub awaited: VecDeque<AwaitedReply>,
    /// How many such accesses have ended.
    pub answered: u64,
    /// If the last accesses wanted no reply, so that nothing on its way will show that they are done: the
    /// [epoch](Shared::epoch) of the first of them.
    pub unfenced_since: Option<u64>,
}

/// The ranks that have been sent an access. Indexing by any other panics.
#[derive(Default)]
pub(super) struct Targets {
    by_rank: Vec<Option<Box<Target>>>,
    /// In the order of their first accesses.
    pub ranks: Vec<usize>,
    by_peer_index: Vec<usize>,
}

impl Targets {
    #[inline]
    pub fn get(&self, rank: usize) -> Option<&Target> {
        self.by_rank.get(rank)?.as_deref()
    }

    #[cold]
    pub fn add(&mut self, rank: usize, peer: Peer) {
        self.by_rank.resize_with(self.by_rank.len().max(rank + 1), || None);
        self.by_peer_index.resize(self.by_peer_index.len().max(peer.index() + 1), usize::MAX);
        let target = Target { peer, awaited: VecDeque::new(), answered: 0, unfenced_since: None };
        (self.by_rank[rank], self.by_peer_index[peer.index()]) = (Some(Box::new(target)), rank);
        self.ranks.push(rank);
    }
}

impl Index<usize> for Targets {
    type Output = Target;

    #[inline]
    fn index(&self, rank: usize) -> &Target {
        self.get(rank).expect("it has been sent an access")
    }
}

impl IndexMut<usize> for Targets {
    #[inline]
    fn index_mut(&mut self, rank: usize) -> &mut Target {
        self.by_rank[rank].as_mut().expect("it has been sent an access")
    }
}

#[derive(Default)]
pub(super) struct Shared {
    /// It is there from the first shared pages that ranks cannot simply map.
    #[cfg(target_os = "linux")]
    pub pager: Option<std::sync::Arc<super::pages::Pager>>,
    #[cfg(target_os = "linux")]
    pub shared_allocations: u64,
    pub heap: Heap,
    pub job: Option<Job>,
    /// Whether there has ever been a mapped region.
    pub has_mapped: bool,
    pub targets: Targets,
    /// How many elements each peer has put here for its next signal.
    signalled: HashMap<Peer, u64>,
    /// How many of the job's lost ranks have been unmapped.
    losses: usize,
    /// How many replies are awaited in all, by the blocking access, and by each own counter.
    pub awaited: usize,
    pub blocking: usize,
    pub counters: BTreeMap<u64, usize>,
    pub last_counter: u64,
    /// The first error of each counter, until a sync reports it.
    pub errors: BTreeMap<u64, Failed>,
    /// The number of the latest barrier that has begun. An access precedes the barriers after its epoch.
    pub epoch: u64,
    /// How many targets have unfenced accesses.
    pub unfenced: usize,
    pub fetched: Vec<u8>,
    pub message: Vec<u8>,
    /// A measure of the work done since the endpoint was last polled.
    pub unpolled: u32,
}

pub(super) fn install(builder: &mut Builder) -> State<Shared> {
    let key = builder.state(Shared { last_counter: BLOCKING, ..Shared::default() });
    let mut output = Vec::new();
    builder.on_request_landing(
        ACCESS,
        key,
        |shared, _, header| shared.heap.place_of(&header),
        move |shared, request, header: AccessHeader, body| {
            output.clear();
            let outcome = match body {
                Body::Landed(bytes) => shared.heap.on_landed(&header, bytes),
                Body::Unplaced(body) if header.action == Action::Signal as u8 => {
                    shared.signal(request.peer(), header, body)
                }
                Body::Unplaced(body) => shared.heap.execute(None, &header, body, &mut output),
            };
            if header.number == SIGNALLED && outcome.is_ok() {
                let signalled = shared.signalled.entry(request.peer()).or_default();
                *signalled = signalled.saturating_add(header.count.into());
            }
            match outcome {
                Ok(()) if header.wants_reply == 0 => {}
                Ok(()) if output.len() <= PAYLOAD_BYTES => request.reply(DONE, &output),
                Ok(()) => request.reply_from(DONE, &mut output),
                Err(refusal) => request.reply(REFUSED, [header.wants_reply, refusal as u8]),
            }
        },
    );
    builder.on_reply_landing(
        DONE,
        key,
        |shared, peer, ()| shared.place_of_answer(peer),
        |shared, reply, (), body| {
            let left = if let Body::Unplaced(bytes) = body { bytes } else { &[] };
            shared.on_answer(reply.peer(), true, Ok(left));
        },
    );
    builder.on_reply_with(REFUSED, key, |shared, reply, [wanted_reply, code]| {
        shared.on_answer(
            reply.peer(),
            wanted_reply != 0,
            Err(AccessRefusal::from_integer(code).unwrap_or(AccessRefusal::WrongType).into()),
        );
    });
    builder.on_event_with(key, |shared, _, event| {
        if let Event::Disconnected(peer, cause) = event
            && let Some(rank) = shared.rank_of(peer)
        {
            // Unanswered requests have been returned by now. Any access that is left got a wrong answer.
            while !shared.targets[rank].awaited.is_empty() {
                shared.on_answer(peer, true, Err(job::Error::RankLost { rank, cause }.into()));
            }
        }
    });
    builder.on_wake_with(key, |shared, context| {
        let lost = shared.job.map_or(&[][..], |job| job.lost_ranks(context));
        lost.iter().skip(shared.losses).for_each(|&(rank, _)| shared.heap.unmap(rank));
        shared.losses = shared.losses.max(lost.len());
    });
    builder.intercept_returned_with(key, |shared, _, returned| {
        let header = returned.bytes().get(..HEADER_BYTES).map(pod_read_unaligned::<AccessHeader>);
        let header = header.filter(|_| returned.handler() == ACCESS.number());
        header.map(|header| shared.on_returned(returned, header.wants_reply != 0)).is_some()
    });
    key
}

#[cold]
fn out_of_range(rank: usize, index: usize, extent: usize, length: Option<&usize>) -> Error {
    Error::OutOfRange(match length {
        Some(length) => {
            format!("{extent} elements from index {index}, where rank {rank} has {length}")
        }
        None => format!("there is no rank {rank}"),
    })
}

impl Shared {
    /// The part that `pointer` is into, if it has `extent` elements from there on. The owner checks
    /// too, but checking here keeps an access of several messages from being half done.
    #[inline]
    pub fn check<T: 'static>(&self, pointer: GlobalPtr<T>, extent: usize) -> Result<&Part> {
        let Some(part) = self.heap.parts.get(&pointer.region()) else { return Err(Error::Freed) };
        match part.lengths.get(pointer.rank()) {
            _ if part.type_id != TypeId::of::<T>() => Err(Error::WrongType),
            _ if part.is_inherited() => Err(Error::Forked),
            Some(&length) if pointer.index().saturating_add(extent) <= length => Ok(part),
            length => Err(out_of_range(pointer.rank(), pointer.index(), extent, length)),
        }
    }

    /// As [`Self::check`], for a pointer that must be to this rank.
    #[inline]
    pub fn check_local<T: 'static>(&self, pointer: GlobalPtr<T>, extent: usize) -> Result<&Part> {
        let part = self.check(pointer, extent)?;
        if self.job.is_some_and(|job| job.rank() == pointer.rank()) {
            Ok(part)
        } else {
            Err(Error::NotLocal)
        }
    }

    /// The mapped part that `pointer` is into, if this rank can reach it without overtaking its own
    /// messages.
    #[inline]
    pub fn segment<'a, T>(&self, part: &'a Part, pointer: GlobalPtr<T>) -> Option<&'a Segment> {
        let own = part.segment.as_ref().filter(|_| part.is_writable)?;
        let rank = pointer.rank();
        if self.job?.rank() == rank {
            return Some(own);
        }
        let is_idle =
            |target: &Target| target.awaited.is_empty() && target.unfenced_since.is_none();
        part.segment_of(Some(rank)).filter(|_| self.targets.get(rank).is_none_or(is_idle))
    }

    #[cold]
    fn signal(
        &mut self,
        peer: Peer,
        header: AccessHeader,
        expected: &[u8],
    ) -> Result<(), AccessRefusal> {
        if self.signalled.remove(&peer).unwrap_or(0).to_ne_bytes() != expected {
            return Err(AccessRefusal::Unsignalled);
        }
        let header = AccessHeader { action: Action::Add as u8, number: u64::CODE, ..header };
        self.heap.execute(None, &header, &1_u64.to_ne_bytes(), &mut Vec::new())
    }

    /// Notes that an access which wants no reply has been sent to `rank`.
    #[inline]
    pub fn note_unfenced(&mut self, rank: usize) {
        let since = &mut self.targets[rank].unfenced_since;
        if since.is_none() {
            *since = Some(self.epoch);
            self.unfenced += 1;
        }
    }

    /// Forgets the unfenced accesses to `rank`, and returns the epoch of the first.
    #[inline]
    pub fn take_unfenced(&mut self, rank: usize) -> Option<u64> {
        let since = self.targets[rank].unfenced_since.take()?;
        self.unfenced -= 1;
        Some(since)
    }

    /// Notes that an access which wants a reply has been sent to `rank`.
    #[inline]
    pub fn expect(&mut self, rank: usize, counter: u64, destination: Destination) {
        match counter {
            PLAIN => {}
            BLOCKING => self.blocking += 1,
            counter => *self.counters.entry(counter).or_default() += 1,
        }
        self.awaited += 1;
        let since = self.take_unfenced(rank).unwrap_or(self.epoch);
        self.targets[rank].awaited.push_back(AwaitedReply { counter, destination, since });
    }

    /// Keeps `error` for the counter's next sync, unless there is an earlier one.
    #[cold]
    pub fn fail(&mut self, counter: u64, error: Error) {
        let failed = self.errors.entry(counter).or_insert(Failed { error, is_announced: false });
        failed.is_announced = false;
    }

    /// Fails if an access on `counter` has since the last call.
    #[inline]
    pub fn report(&mut self, counter: u64) -> Result<()> {
        self.errors.remove(&counter).map_or(Ok(()), |failed| Err(failed.error))
    }

    #[inline]
    fn rank_of(&self, peer: Peer) -> Option<usize> {
        self.targets
            .by_peer_index
            .get(peer.index())
            .copied()
            .filter(|&rank| self.targets.get(rank).is_some_and(|target| target.peer == peer))
    }

    /// Where the answer to the oldest access to `peer` goes, if that is a get.
    #[inline]
    fn place_of_answer(&mut self, peer: Peer) -> Option<&mut [u8]> {
        let oldest = self.targets[self.rank_of(peer)?].awaited.front()?;
        self.place_of(oldest.destination)
    }

    #[inline]
    #[allow(unsafe_code)]
    fn place_of(&mut self, destination: Destination) -> Option<&mut [u8]> {
        match destination {
            Destination::Local(region, offset) => {
                let part = self.heap.parts.get_mut(&region)?;
                part.landing_place(offset..part.length * part.element_bytes)
            }
            // SAFETY: only unsafe calls name such a destination, and their callers vouch for it.
            Destination::Foreign(start, end) => Some(unsafe {
                std::slice::from_raw_parts_mut(
                    std::ptr::with_exposed_provenance_mut(start),
                    end - start,
                )
            }),
            Destination::Nowhere | Destination::Fetched => None,
        }
    }

    #[inline]
    fn on_answer(&mut self, peer: Peer, was_awaited: bool, answer: Result<&[u8]>) {
        let mut counter = PLAIN;
        let mut destination = Destination::Nowhere;
        if was_awaited
            && let Some(rank) = self.rank_of(peer)
            && let Some(awaited) = self.targets[rank].awaited.pop_front()
        {
            self.awaited -= 1;
            self.targets[rank].answered += 1;
            AwaitedReply { counter, destination, .. } = awaited;
        }
        match counter {
            PLAIN => {}
            BLOCKING => self.blocking -= 1,
            _ if self.counters.get(&counter) == Some(&1) => _ = self.counters.remove(&counter),
            _ => _ = self.counters.entry(counter).and_modify(|count| *count -= 1),
        }
        debug_assert!(self.blocking + self.counters.len() <= self.awaited);
        if let Err(error) = answer.and_then(|bytes| self.land(destination, bytes)) {
            self.fail(counter, error);
        }
    }

    #[inline]
    pub fn land(&mut self, destination: Destination, bytes: &[u8]) -> Result<()> {
        match destination {
            _ if bytes.is_empty() => {}
            Destination::Nowhere => {}
            Destination::Fetched => self.fetched.extend_from_slice(bytes),
            Destination::Local(region, offset) => {
                let part = self.heap.parts.get_mut(&region).ok_or(AccessRefusal::Freed)?;
                part.write(offset, bytes).ok_or(AccessRefusal::OutOfRange)?;
            }
            Destination::Foreign(..) => {
                let place = self.place_of(destination).and_then(|it| it.get_mut(..bytes.len()));
                place.ok_or(AccessRefusal::OutOfRange)?.copy_from_slice(bytes);
            }
        }
        Ok(())
    }

    fn on_returned(&mut self, returned: &Returned, was_awaited: bool) {
        let error = match (returned.failure(), self.rank_of(returned.peer())) {
            (Failure::Disconnected(cause), Some(rank)) => {
                job::Error::RankLost { rank, cause }.into()
            }
            _ => crate::Error::Returned(vec![returned.clone()]).into(),
        };
        self.on_answer(returned.peer(), was_awaited, Err(error));
    }
}
