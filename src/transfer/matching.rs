//! Finding the first receive for a message, and the first message for a receive.

use std::collections::BTreeMap;

use bytemuck::{Pod, Zeroable};

use super::offer::Offer;
use super::small_map::SmallMap;

/// What starts a message or its offer.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Label {
    pub team: u64,
    pub from: u32,
    pub tag: u32,
    pub element: u32,
    pub element_bytes: u32,
}

/// The messages that a receive takes. `None` stands for any.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Pattern {
    pub team: u64,
    pub from: Option<u32>,
    pub tag: Option<u32>,
}

impl Pattern {
    #[inline]
    fn takes(self, label: Label) -> bool {
        self.team == label.team
            && self.from.is_none_or(|from| from == label.from)
            && self.tag.is_none_or(|tag| tag == label.tag)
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
}

/// The serial numbers of receives or of messages, by pattern and then oldest first.
#[derive(Default)]
pub(crate) struct Index(SmallMap<(Pattern, u64), ()>);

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
        if self.0.is_inline() {
            return self.0.remove_inline_if(|key| key.0.takes(label)).map(|key| key.1);
        }
        let (serial, pattern) =
            label.patterns().into_iter().filter_map(|it| Some((self.first(it)?, it))).min()?;
        self.remove(pattern, serial);
        Some(serial)
    }
}

/// A message, and its sender's number in the layer. `B` holds the bytes of a short one.
pub(crate) struct Message<B> {
    pub label: Label,
    pub rank: usize,
    pub content: Content<B>,
}

pub(crate) enum Content<B> {
    Short(B),
    Offer(Offer),
}

impl<B: AsRef<[u8]>> Message<B> {
    #[inline]
    pub fn bytes(&self) -> usize {
        match &self.content {
            Content::Short(bytes) => bytes.as_ref().len(),
            Content::Offer(offer) => offer.bytes,
        }
    }
}

/// The messages that have come before their receives.
#[derive(Default)]
pub(crate) struct Unexpected {
    messages: BTreeMap<u64, Message<Vec<u8>>>,
    index: Index,
    arrivals: u64,
}

impl Unexpected {
    pub fn push(&mut self, Message { label, rank, content }: Message<&[u8]>) {
        let content = match content {
            Content::Short(bytes) => Content::Short(bytes.to_vec()),
            Content::Offer(offer) => Content::Offer(offer),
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

    #[inline]
    pub fn take_first(&mut self, pattern: Pattern) -> Option<Message<Vec<u8>>> {
        let serial = self.index.first(pattern)?;
        let message = self.messages.remove(&serial).expect("the index has only waiting messages");
        message.label.patterns().into_iter().for_each(|it| self.index.remove(it, serial));
        Some(message)
    }
}
