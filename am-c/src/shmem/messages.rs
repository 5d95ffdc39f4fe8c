//! Accesses to memory that this process does not reach. They are those of amcell's global memory.

use std::collections::BTreeSet;
use std::ops::Range;
use std::ptr::{slice_from_raw_parts_mut, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use amcell::job::Job;
use amcell::splitc::{self, Element, Mapped, Mark};
use amcell::{Builder, Endpoint, EndpointGuard, SharedEndpoint, State};

use super::atomics::Atomic;
use super::ending::{Call, is_exiting};
use super::link::Link;
use super::memory::{Place, Use};

/// After a wait, this many accesses are each sent at once, for latency. Further ones are taken to be a
/// stream, and share datagrams.
const PROMPT_ACCESSES: u32 = 4;

/// A segment of symmetric memory as bytes, and as the words that atomics have.
struct Views(Mapped<u8>, Mapped<u32>, Mapped<u64>);

/// The layer, and the PEs whose accesses may not be complete.
pub type Installed = (splitc::Memory, State<BTreeSet<usize>>);

pub struct Messages {
    pub link: Link,
    pub memory: splitc::Memory,
    views: Vec<Views>,
    listed: State<BTreeSet<usize>>,
    has_listed: AtomicBool,
    /// Accesses since the last wait.
    streak: AtomicU32,
}

/// Accesses to one PE, which [`Batch::finish`] sends or queues.
pub struct Batch<'a> {
    messages: &'a Messages,
    endpoint: EndpointGuard<'a>,
    call: Call,
    rank: usize,
}

pub fn install(builder: &mut Builder) -> Installed {
    (splitc::Memory::install(builder), builder.state(BTreeSet::new()))
}

fn expose<T: Element>(
    memory: splitc::Memory,
    endpoint: &mut Endpoint,
    (range, most): &(Range<usize>, Use),
) -> splitc::Result<Mapped<T>> {
    let start = with_exposed_provenance_mut(range.start);
    let elements = slice_from_raw_parts_mut(start, range.len() / size_of::<T>());
    // SAFETY: a segment is whole words of the C program's, and lasts as long as the process.
    unsafe { memory.expose(endpoint, elements, *most == Use::Write) }
}

impl Messages {
    pub fn new(
        mut endpoint: Endpoint,
        job: Job,
        (memory, listed): Installed,
        segments: &[(Range<usize>, Use)],
    ) -> splitc::Result<Self> {
        let mut views = Vec::new();
        for segment in segments {
            let endpoint = &mut endpoint;
            views.push(Views(
                expose(memory, endpoint, segment)?,
                expose(memory, endpoint, segment)?,
                expose(memory, endpoint, segment)?,
            ));
        }
        let link = Link { endpoint: SharedEndpoint::new(endpoint)?, job };
        Ok(Self { link, memory, views, listed, has_listed: false.into(), streak: 0.into() })
    }

    #[inline]
    pub fn to(&self, call: Call, rank: usize) -> Batch<'_> {
        let mut endpoint = self.link.lock(call);
        endpoint[self.listed].insert(rank);
        self.has_listed.store(true, Ordering::Relaxed);
        Batch { messages: self, endpoint, call, rank }
    }

    #[inline]
    fn wait_for(&self, call: Call, endpoint: &mut EndpointGuard<'_>, mark: Mark) {
        self.end_streak();
        self.link.wait(call, endpoint, |context| call.check(mark.is_reached(context)));
    }

    /// Completes all accesses so far to the PEs that `is_chosen`.
    #[inline]
    pub fn complete(&self, call: Call, is_chosen: impl Fn(usize) -> bool) {
        if !self.has_listed.load(Ordering::Relaxed) || is_exiting() {
            return;
        }
        let mut endpoint = self.link.lock(call);
        let mut marks = Vec::new();
        let mut listed = std::mem::take(&mut endpoint[self.listed]);
        listed.retain(|&rank| {
            !is_chosen(rank)
                || call
                    .check(self.memory.mark(&mut endpoint, rank))
                    .map(|mark| marks.push(mark))
                    .is_some()
        });
        self.has_listed.store(!listed.is_empty(), Ordering::Relaxed);
        endpoint[self.listed] = listed;
        for mark in marks {
            self.wait_for(call, &mut endpoint, mark);
        }
    }

    /// Takes the accesses up to the next wait for a stream, or else sends those that are queued.
    pub fn set_batching(&self, call: Call, is_batching: bool) {
        self.streak.store(if is_batching { PROMPT_ACCESSES } else { 0 }, Ordering::Relaxed);
        if !is_batching && self.has_listed.load(Ordering::Relaxed) {
            self.link.lock(call).flush();
        }
    }

    /// Has the next few accesses go at once.
    #[inline]
    pub fn end_streak(&self) {
        self.streak.store(0, Ordering::Relaxed);
    }
}

impl Batch<'_> {
    #[inline]
    pub fn put(&mut self, place: Place, bytes: &[u8]) {
        let to = self.messages.views[place.segment].0.at(self.rank, place.offset);
        self.call.check(self.messages.memory.put_slice(&mut self.endpoint, to, bytes));
    }

    #[inline]
    pub fn get(&mut self, place: Place, into: *mut u8, bytes: usize) {
        let from = self.messages.views[place.segment].0.at(self.rank, place.offset);
        let into = slice_from_raw_parts_mut(into, bytes);
        // SAFETY: the program has given this memory until the access is complete.
        self.call.check(unsafe { self.messages.memory.start_get(&mut self.endpoint, into, from) });
    }

    /// The old value goes `into` there, unless that is null.
    #[inline]
    pub fn atomic(&mut self, place: Place, atomic: Atomic, into: *mut u8) {
        let Self { messages: Messages { memory, views, .. }, endpoint, rank, .. } = self;
        let Views(_, short, long) = views[place.segment];
        // SAFETY: as for a get.
        self.call.check(unsafe {
            match atomic.width {
                4 => memory.start_atomic(
                    endpoint,
                    short.at(*rank, place.offset / 4),
                    atomic.typed(),
                    into.cast(),
                ),
                _ => memory.start_atomic(
                    endpoint,
                    long.at(*rank, place.offset / 8),
                    atomic.typed(),
                    into.cast(),
                ),
            }
        });
    }

    /// Lets the accesses go, and waits for them if it `is_blocking`.
    #[inline]
    pub fn finish(self, is_blocking: bool) {
        let Self { messages, mut endpoint, call, rank } = self;
        let streak = messages.streak.load(Ordering::Relaxed);
        if is_blocking || streak < PROMPT_ACCESSES {
            messages.streak.store(streak + 1, Ordering::Relaxed);
            endpoint.flush();
        }
        if is_blocking && let Some(mark) = call.check(messages.memory.mark(&mut endpoint, rank)) {
            messages.wait_for(call, &mut endpoint, mark);
        }
    }
}
