//! The cell at the head of each framed datagram, and the acknowledgements that it carries.

use super::cell::Cell;
use super::control::{FIRST_AT, LINK, SECOND_AT, THIRD_AT, Tag, set_tag, word};
use super::format::FORMAT_1;
use super::lane::PerLane;

/// Where a receiver stands in one lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ack {
    /// The low 32 bits of the number of cells received without a gap.
    pub received: u32,
    /// How many cells past those may be sent.
    pub credit: u16,
}

pub(crate) type Acks = PerLane<Ack>;

const ACK_BYTES: usize = 6;

#[inline(always)]
pub(super) fn put_acks(cell: &mut Cell, at: usize, acks: Acks) {
    for (at, ack) in [(at, acks.requests), (at + ACK_BYTES, acks.replies)] {
        cell.put(at, ack.received.to_be_bytes());
        cell.put(at + 4, ack.credit.to_be_bytes());
    }
}

#[inline(always)]
pub(super) fn acks_at(cell: &Cell, at: usize) -> Acks {
    let ack = |at| Ack {
        received: u32::from_be_bytes(cell.field(at)),
        credit: u16::from_be_bytes(cell.field(at + 4)),
    };
    PerLane { requests: ack(at), replies: ack(at + ACK_BYTES) }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LinkCell {
    /// The connection ID that the receiver chose.
    pub to: u64,
    /// How many cells of any kind were sent before this one.
    pub position: u64,
    pub acks: Acks,
}

impl LinkCell {
    /// The cell, still without its header and checksums.
    #[inline(always)]
    pub fn encode(&self, tag: Tag) -> Cell {
        let mut cell = Cell::control(LINK, FORMAT_1.version);
        cell.put(FIRST_AT, self.to.to_be_bytes());
        cell.put(SECOND_AT, self.position.to_be_bytes());
        put_acks(&mut cell, THIRD_AT, self.acks);
        set_tag(&mut cell, tag);
        cell
    }

    #[inline(always)]
    pub fn decode(cell: &Cell) -> Option<Self> {
        (cell.control_fields()? == (LINK, FORMAT_1.version)).then(|| Self {
            to: word(cell, FIRST_AT),
            position: word(cell, SECOND_AT),
            acks: acks_at(cell, THIRD_AT),
        })
    }

    /// The tag of a link that has no key: the sender's connection ID. It keeps the datagrams of two
    /// set-ups that crossed from being mixed up.
    #[inline(always)]
    pub fn plain_tag(sender: u64) -> Tag {
        u128::from(sender).to_be_bytes()
    }
}
