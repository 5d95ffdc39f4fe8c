//! What a program says of the messages that it wants, and what it is told of them.

use std::any::type_name;

use bytemuck::{Pod, Zeroable};

use crate::job::element::tag_of;
use crate::job::error::Error;
use crate::transfer::{Label, Message};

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

    pub fn at<B>(job_rank: usize, message: &Message<B>) -> Self {
        Self { to: job_rank as u32, from: message.rank as u32, tag: message.label.tag }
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

impl Senders {
    #[inline]
    pub fn new(job_rank: Option<usize>, team: u64) -> Self {
        job_rank.map_or(Self::Team(team), Self::Rank)
    }
}
