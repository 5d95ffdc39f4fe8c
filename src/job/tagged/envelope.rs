//! What a program says of the messages that it wants, and what it is told of them.

use std::any::type_name;

use bytemuck::{Pod, Zeroable};

use crate::job::element::tag_of;
use crate::job::error::Error;
use crate::job::roster::Roster;
use crate::transfer::{self, Message, Pattern};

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

/// What starts a message or its offer.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(in crate::job) struct Label {
    pub team: u64,
    pub from: u32,
    pub tag: u32,
    pub element: u32,
    pub element_bytes: u32,
}

impl transfer::Label for Label {
    #[inline]
    fn group(&self) -> u64 {
        self.team
    }

    #[inline]
    fn tag(&self) -> u64 {
        self.tag.into()
    }
}

/// The messages that a receive or a probe takes. `None` stands for any.
#[derive(Clone, Copy)]
pub(in crate::job) struct Wanted {
    pub team: u64,
    /// The sender's rank in the job.
    pub rank: Option<usize>,
    pub tag: Option<u32>,
}

impl Wanted {
    /// It is `None` for a rank that is no contact yet, from which nothing has come.
    #[inline]
    pub(super) fn pattern(self, roster: &Roster) -> Option<Pattern> {
        let sender = match self.rank {
            Some(rank) => Some(roster.contact(rank)?.number),
            None => None,
        };
        let ignored = if self.tag.is_some() { 0 } else { u64::MAX };
        Some(Pattern { group: self.team, sender, tag: self.tag.unwrap_or(0).into(), ignored })
    }

    #[inline]
    pub fn senders(self) -> Senders {
        self.rank.map_or(Senders::Team(self.team), Senders::Rank)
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

impl Envelope {
    #[inline]
    pub(super) fn of(label: Label, bytes: usize) -> Self {
        let count = bytes.checked_div(label.element_bytes as usize).unwrap_or(0);
        Self { from: label.from as usize, tag: label.tag, count }
    }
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

    pub fn at<B>(roster: &Roster, message: &Message<Label, B>) -> Self {
        let from = roster.rank_of_contact(message.sender) as u32;
        Self { to: roster.rank as u32, from, tag: message.label.tag }
    }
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

/// The ranks whose loss ends a send or receive.
#[derive(Clone, Copy)]
pub(in crate::job) enum Senders {
    /// One rank of the job.
    Rank(usize),
    /// All members of the team with this ID, for a receive from any.
    Team(u64),
}
