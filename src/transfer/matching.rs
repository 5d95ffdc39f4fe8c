//! Finding the first receive for a message, and the first message for a receive.
//!
//! Patterns of one *shape* leave the same things open, so a message fits just one pattern of each shape. An
//! index by pattern therefore takes one look-up for each shape that is in use, and MPI has four.

use std::collections::{BTreeMap, BTreeSet};

use bytemuck::Pod;

use super::offer::Offer;
use super::small_map::SmallMap;
use crate::Peer;

/// So few waiting messages are searched in order.
const MAX_UNINDEXED_MESSAGES: usize = 16;
/// Each index of waiting messages takes memory, so patterns of further shapes are searched for in order too.
const MAX_INDEXED_SHAPES: usize = 4;

/// What starts a layer's message. With up to 28 bytes, an offer takes one cell.
pub trait Label: Pod + Send {
    /// What a receive must name exactly, such as a team.
    fn group(&self) -> u64;

    /// What a receive may name in part.
    fn tag(&self) -> u64;
}

/// The messages that a receive takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pattern {
    /// The [group](Label::group) of their labels.
    pub group: u64,
    /// Their [sender](Message::sender), or `None` for any.
    pub sender: Option<usize>,
    /// Their [tag](Label::tag).
    pub tag: u64,
    /// The bits of the tag that do not matter.
    pub ignored: u64,
}

/// Whether a pattern names a sender, and which bits it ignores.
type Shape = (bool, u64);

impl Pattern {
    #[inline]
    fn shape(self) -> Shape {
        (self.sender.is_some(), self.ignored)
    }

    /// The form in which it equals every pattern that takes the same messages.
    #[inline]
    fn normalized(self) -> Self {
        Self { tag: self.tag & !self.ignored, ..self }
    }

    #[inline]
    fn takes<L: Label, B>(self, message: &Message<L, B>) -> bool {
        self.normalized() == message.pattern(self.shape())
    }
}

/// A message that has come. `B` holds the bytes of a short one.
#[derive(Debug)]
pub struct Message<L, B = Vec<u8>> {
    /// What its sender has said of it.
    pub label: L,
    /// Its sender's number in the layer.
    pub sender: usize,
    /// The connection that it has come by.
    pub peer: Peer,
    pub(super) content: Content<B>,
}

#[derive(Debug)]
pub(super) enum Content<B> {
    Short(B),
    Offer(Offer),
}

impl<L: Label, B> Message<L, B> {
    /// The pattern of this `shape` that takes it.
    #[inline]
    fn pattern(&self, (has_sender, ignored): Shape) -> Pattern {
        let group = self.label.group();
        let tag = self.label.tag() & !ignored;
        Pattern { group, sender: has_sender.then_some(self.sender), tag, ignored }
    }

    /// How many bytes it has.
    #[inline]
    pub fn bytes(&self) -> usize
    where
        B: AsRef<[u8]>,
    {
        match &self.content {
            Content::Short(bytes) => bytes.as_ref().len(),
            Content::Offer(offer) => offer.bytes,
        }
    }
}

/// The IDs of the receives that wait for a message.
#[derive(Default)]
pub(super) struct Posted {
    ids: SmallMap<(Pattern, u64), ()>,
    /// How many of them have each shape.
    shapes: SmallMap<Shape, usize>,
}

impl Posted {
    #[inline]
    pub fn insert(&mut self, pattern: Pattern, id: u64) {
        self.ids.insert((pattern.normalized(), id), ());
        *self.shapes.get_or_insert_with(pattern.shape(), || 0) += 1;
    }

    #[inline]
    pub fn remove(&mut self, pattern: Pattern, id: u64) {
        let removed = self.ids.remove(&(pattern.normalized(), id));
        debug_assert!(removed.is_some(), "it was in the index");
        match self.shapes.get_mut(&pattern.shape()) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = self.shapes.remove(&pattern.shape()),
        }
    }

    /// The oldest that takes `message`.
    #[inline]
    pub fn first_for<L: Label, B>(&self, message: &Message<L, B>) -> Option<u64> {
        if self.ids.is_inline() {
            let (&(pattern, id), ()) = self.ids.inline()?;
            return pattern.takes(message).then_some(id);
        }
        let first_of = |(&shape, _)| {
            let wanted = message.pattern(shape);
            let (pattern, id) = self.ids.first_key_from((wanted, 0))?;
            (pattern == wanted).then_some(id)
        };
        self.shapes.iter().filter_map(first_of).min()
    }
}

/// The messages that have come before their receives, by their serial numbers.
pub(super) struct Unexpected<L> {
    messages: BTreeMap<u64, Message<L>>,
    arrivals: u64,
    /// Each message is there under its pattern of each of the `shapes`.
    index: BTreeSet<(Pattern, u64)>,
    shapes: Vec<Shape>,
}

impl<L> Default for Unexpected<L> {
    fn default() -> Self {
        Self { messages: BTreeMap::new(), arrivals: 0, index: BTreeSet::new(), shapes: Vec::new() }
    }
}

impl<L: Label> Unexpected<L> {
    pub fn push(&mut self, Message { label, sender, peer, content }: Message<L, &[u8]>) {
        let content = match content {
            Content::Short(bytes) => Content::Short(bytes.to_vec()),
            Content::Offer(offer) => Content::Offer(offer),
        };
        let message = Message { label, sender, peer, content };
        self.arrivals += 1;
        self.index.extend(self.shapes.iter().map(|&shape| (message.pattern(shape), self.arrivals)));
        self.messages.insert(self.arrivals, message);
    }

    /// The serial number of the oldest that `pattern` takes.
    #[inline]
    fn find(&mut self, pattern: Pattern) -> Option<u64> {
        let (&oldest, message) = self.messages.first_key_value()?;
        if pattern.takes(message) { Some(oldest) } else { self.search(pattern) }
    }

    fn search(&mut self, pattern: Pattern) -> Option<u64> {
        let shape = pattern.shape();
        if !self.shapes.contains(&shape) {
            let mut messages = self.messages.iter();
            if messages.len() <= MAX_UNINDEXED_MESSAGES || self.shapes.len() == MAX_INDEXED_SHAPES {
                return messages.find(|(_, it)| pattern.takes(it)).map(|(&serial, _)| serial);
            }
            self.index.extend(messages.map(|(&serial, message)| (message.pattern(shape), serial)));
            self.shapes.push(shape);
        }
        let wanted = pattern.normalized();
        self.index.range((wanted, 0)..=(wanted, u64::MAX)).next().map(|&(_, serial)| serial)
    }

    #[inline]
    pub fn first(&mut self, pattern: Pattern) -> Option<&Message<L>> {
        self.find(pattern).map(|serial| &self.messages[&serial])
    }

    /// All of them, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &Message<L>> {
        self.messages.values()
    }

    #[inline]
    pub fn take_first(&mut self, pattern: Pattern) -> Option<Message<L>> {
        let serial = self.find(pattern)?;
        let message = self.messages.remove(&serial).expect("the index has only waiting messages");
        for &shape in &self.shapes {
            self.index.remove(&(message.pattern(shape), serial));
        }
        if self.messages.is_empty() {
            debug_assert!(self.index.is_empty());
            self.shapes.clear();
        }
        Some(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Label for [u64; 3] {
        fn group(&self) -> u64 {
            self[0]
        }

        fn tag(&self) -> u64 {
            self[1]
        }
    }

    #[test]
    fn any_masks_match_as_a_search_in_order_does() {
        let peer = Peer::new(Default::default(), 0);
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
            let (mut receives, mut messages) = (Vec::new(), Vec::new());
            let fits = |it: Pattern, ([group, tag, _], sender): ([u64; 3], usize)| {
                it.group == group
                    && it.sender.is_none_or(|wanted| wanted == sender)
                    && (it.tag ^ tag) & !it.ignored == 0
            };
            for id in 0..600 {
                let (group, tag, sender) = (rng.u64(..2), rng.u64(..16), rng.usize(..3));
                // Messages and receives take turns to pile up.
                if rng.u64(..10) < [2, 8][(id / 150 % 2) as usize] {
                    let label = [group, tag, id];
                    let message = Message { label, sender, peer, content: Content::Short(&[][..]) };
                    let at = receives.iter().position(|&(it, _)| fits(it, (label, sender)));
                    let taker = at.map(|at| receives.remove(at));
                    assert_eq!(posted.first_for(&message), taker.map(|(_, id)| id));
                    match taker {
                        Some((pattern, id)) => posted.remove(pattern, id),
                        None => {
                            messages.push((label, sender));
                            unexpected.push(message);
                        }
                    }
                } else {
                    let (sender, ignored) = (rng.bool().then_some(sender), rng.u64(..=seed % 16));
                    let pattern = Pattern { group, sender, tag, ignored };
                    let at = messages.iter().position(|&message| fits(pattern, message));
                    let taken = unexpected.take_first(pattern).map(|it| (it.label, it.sender));
                    assert_eq!(taken, at.map(|at| messages.remove(at)));
                    if taken.is_none() {
                        receives.push((pattern, id));
                        posted.insert(pattern, id);
                    }
                }
            }
        }
    }
}
