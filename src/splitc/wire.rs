//! The messages of global memory. An access to one element of up to 16 bytes is one cell.

use bytemuck::{Contiguous, Pod, Zeroable};

use crate::{ReplyId, RequestId};

/// An [`AccessHeader`], then its selection's words, then any values.
pub(super) const ACCESS: RequestId<[u8]> = RequestId::named("amcell.splitc.access");
/// What was read, if anything. Replies come in order, so they need not say what they answer.
pub(super) const DONE: ReplyId<[u8]> = ReplyId::named("amcell.splitc.done");
/// Whether the access wanted a reply, and the refusal's code.
pub(super) const REFUSED: ReplyId<[u8; 2]> = ReplyId::named("amcell.splitc.refused");

pub(super) const HEADER_BYTES: usize = size_of::<AccessHeader>();

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct AccessHeader {
    pub action: u8,
    pub selection: u8,
    /// The [number type](super::Element) of an addition.
    pub number: u8,
    pub wants_reply: u8,
    pub region: u32,
    pub type_tag: u32,
    pub count: u32,
    pub index: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Contiguous)]
#[repr(u8)]
pub(super) enum Action {
    /// Does nothing. Its reply shows that all earlier accesses are done.
    Ping,
    Get,
    Put,
    /// A put that the owner counts.
    Store,
    Add,
    // These give the old value.
    FetchAdd,
    Swap,
    CompareAndSwap,
    FetchAnd,
    FetchOr,
    FetchXor,
    /// Adds 1 to a `u64`, if as many elements as its operand says have been put for it.
    Signal,
}

/// The whole of a [ping](Action::Ping).
pub(super) const PING: AccessHeader = AccessHeader {
    action: Action::Ping as u8,
    selection: CONTIGUOUS,
    number: 0,
    wants_reply: 1,
    region: 0,
    type_tag: 0,
    count: 0,
    index: 0,
};

/// In place of a number type, this marks a put that a [signal](Action::Signal) will follow.
pub(super) const SIGNALLED: u8 = u8::MAX;

/// `count` elements from `index` on.
pub(super) const CONTIGUOUS: u8 = 0;
/// `count` elements in blocks. Two words follow: a block's length, and the step between blocks.
pub(super) const STRIDED: u8 = 1;
/// `count` words follow, each an offset from `index`.
pub(super) const INDEXED: u8 = 2;
