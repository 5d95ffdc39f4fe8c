//! Finding the first receive for a message, and the first message for a receive.

use std::any::type_name;
use std::collections::BTreeMap;

use bytemuck::{Pod, Zeroable};

use super::small_map::SmallMap;
use crate::job::element::tag_of;
use crate::job::error::Error;

/// Which sender, or which tag, a receive wants. A plain number converts to [`Only`](Self::Only).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Match<T> {
    /// Any will do, as with MPI's `MPI_ANY_SOURCE` and `MPI_ANY_TAG`.
    Any,
    /// Only this one.
    Only(T),
}

impl<T> From<T> for Match<T> {
    #[inline]
    fn from(only: T) -> Self {
        Self::Only(only)
    }
}

impl<T> Match<T> {
    #[inline]
    pub(in crate::job) fn only(self) -> Option<T> {
        if let Self::Only(only) = self { Some(only) } else { None }
    }
}

/// What is known of a tagged message besides its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Envelope {
    /// The sender's rank in the team.
    pub from: usize,
    /// The tag that it was sent with.
    pub tag: u32,
    /// How many values it has.
    pub count: usize,
}

/// A message that no receive will take. The ranks are those in the job.
#[derive(Clone, Copy, PartialEq, PartialOrd, Pod, Zeroable)]
#[repr(C)]
pub(in crate::job) struct Unreceived {
    pub to: u32,
    pub from: u32,
    pub tag: u32,
}

impl Unreceived {
    /// It sorts after any real one.
    pub const LAST: Self = Self { to: u32::MAX, from: u32::MAX, tag: u32::MAX };
}

impl From<Unreceived> for Error {
    fn from(Unreceived { to, from, tag }: Unreceived) -> Self {
        Self::Unreceived { from: from as usize, to: to as usize, tag }
    }
}

/// The type of a message's values.
#[derive(Clone, Copy)]
pub(in crate::job) struct ElementType {
    pub tag: u32,
    pub bytes: u32,
    pub name: &'static str,
}

impl ElementType {
    #[inline]
    pub fn of<T>() -> Self {
        Self { tag: tag_of::<T>(), bytes: size_of::<T>() as u32, name: type_name::<T>() }
    }
}

/// What starts a message or its offer.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Label {
    pub team: u64,
    pub from: u32,
    pub tag: u32,
    pub element: u32,
    pub element_bytes: u32,
}

/// The messages that a receive takes. `None` stands for any.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::job) struct Pattern {
    pub team: u64,
    pub from: Option<u32>,
    pub tag: Option<u32>,
}

/// The ranks whose loss ends a transfer.
#[derive(Clone, Copy)]
pub(in crate::job) enum Senders {
    /// One rank of the job.
    Rank(usize),
    /// All members of the team with this ID, for a receive from any.
    Team(u64),
}

impl Senders {
    #[inline]
    pub fn new(job_rank: Option<usize>, team: u64) -> Self {
        job_rank.map_or(Self::Team(team), Self::Rank)
    }
}

impl Label {
    /// All the patterns that take it.
    #[inline]
    fn patterns(self) -> [Pattern; 4] {
        let (team, from, tag) = (self.team, Some(self.from), Some(self.tag));
        [(from, tag), (from, None), (None, tag), (None, None)].map(|(from, tag)| Pattern {
            team,
            from,
            tag,
        })
    }

    #[inline]
    pub fn envelope(self, bytes: usize) -> Envelope {
        let count = bytes.checked_div(self.element_bytes as usize).unwrap_or(0);
        Envelope { from: self.from as usize, tag: self.tag, count }
    }
}

/// The serial numbers of receives or of messages, by pattern and then oldest first.
#[derive(Default)]
pub(super) struct Index(SmallMap<(Pattern, u64), ()>);

impl Index {
    #[inline]
    pub fn insert(&mut self, pattern: Pattern, serial: u64) {
        self.0.insert((pattern, serial), ());
    }

    #[inline]
    pub fn remove(&mut self, pattern: Pattern, serial: u64) {
        let removed = self.0.remove(&(pattern, serial));
        debug_assert!(removed.is_some(), "it was in the index");
    }

    #[inline]
    fn first(&self, pattern: Pattern) -> Option<u64> {
        self.0.first_key_from((pattern, 0)).filter(|it| it.0 == pattern).map(|it| it.1)
    }

    /// Takes out the oldest entry whose pattern matches `label`.
    #[inline]
    pub fn take_first_for(&mut self, label: Label) -> Option<u64> {
        let patterns = label.patterns();
        if self.0.is_inline() {
            return self.0.remove_inline_if(|key| patterns.contains(&key.0)).map(|key| key.1);
        }
        let (serial, pattern) =
            patterns.into_iter().filter_map(|it| Some((self.first(it)?, it))).min()?;
        self.remove(pattern, serial);
        Some(serial)
    }
}

/// A message from a job rank. `B` holds the bytes of a short one.
pub(super) struct Message<B> {
    pub label: Label,
    pub rank: usize,
    pub content: Content<B>,
}

pub(super) enum Content<B> {
    Short(B),
    Offer { bytes: usize, id: u64 },
}

impl<B: AsRef<[u8]>> Message<B> {
    pub fn unreceived_at(&self, job_rank: usize) -> Unreceived {
        Unreceived { to: job_rank as u32, from: self.rank as u32, tag: self.label.tag }
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        match &self.content {
            Content::Short(bytes) => bytes.as_ref().len(),
            Content::Offer { bytes, .. } => *bytes,
        }
    }
}

/// The messages that have come before their receives.
#[derive(Default)]
pub(super) struct Unexpected {
    messages: BTreeMap<u64, Message<Vec<u8>>>,
    index: Index,
    arrivals: u64,
}

impl Unexpected {
    pub fn push(&mut self, Message { label, rank, content }: Message<&[u8]>) {
        let content = match content {
            Content::Short(bytes) => Content::Short(bytes.to_vec()),
            Content::Offer { bytes, id } => Content::Offer { bytes, id },
        };
        self.arrivals += 1;
        self.messages.insert(self.arrivals, Message { label, rank, content });
        label.patterns().into_iter().for_each(|it| self.index.insert(it, self.arrivals));
    }

    #[inline]
    pub fn first(&self, pattern: Pattern) -> Option<&Message<Vec<u8>>> {
        self.messages.get(&self.index.first(pattern)?)
    }

    /// All of them, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &Message<Vec<u8>>> {
        self.messages.values()
    }

    pub fn take_first(&mut self, pattern: Pattern) -> Option<Message<Vec<u8>>> {
        let serial = self.index.first(pattern)?;
        let message = self.messages.remove(&serial).expect("the index has only waiting messages");
        message.label.patterns().into_iter().for_each(|it| self.index.remove(it, serial));
        Some(message)
    }
}
