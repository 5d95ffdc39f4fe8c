//! The cell at the head of each framed datagram, and the acknowledgements that it carries.

use super::cell::Cell;
use super::control::{FIRST_AT, LINK, SECOND_AT, THIRD_AT, Tag, set_tag, word};
use super::format::FRAMED;
use super::lane::{Base, Lane, PerLane};

/// Where a receiver stands in one lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ack {
    /// The low bits of the number of cells received without a gap.
    pub received: u32,
    /// How many cells past those may be sent.
    pub credit: u32,
}

pub(crate) type Acks = PerLane<Ack>;

/// Is added to the version in the link cell of an encrypted datagram.
pub(crate) const ENCRYPTED: u8 = 0x80;

/// What each lane has in a link cell.
const LANE_BYTES: usize = 6;
/// The channel follows the position.
const CHANNEL_AT: usize = SECOND_AT + 4;

/// Credit is stated as eight bits shifted left, and so is rounded down by under 1%.
#[inline(always)]
fn credit_shift(cells: u32) -> u32 {
    24 - (cells | 0xFF).leading_zeros()
}

/// One lane's 48 bits: 12 of base, 24 of cells received, and 12 of credit.
#[inline(always)]
fn pack(base: Base, ack: Ack) -> u64 {
    let shift = credit_shift(ack.credit);
    debug_assert!(shift < 16);
    u64::from(base.0) << 36
        | u64::from(ack.received & FRAMED.ack_mask) << 12
        | u64::from(shift << 8 | ack.credit >> shift)
}

/// Reads the low 48 bits of `bits`.
#[inline(always)]
fn unpack(bits: u64) -> (Base, Ack) {
    let received = (bits >> 12) as u32 & FRAMED.ack_mask;
    let credit = (bits as u32 & 0xFF) << (bits >> 8 & 0xF);
    (Base((bits >> 36) as u16 & 0xFFF), Ack { received, credit })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LinkCell {
    /// The format, and perhaps [`ENCRYPTED`].
    pub version: u8,
    /// The connection ID that the receiver chose.
    pub to: u64,
    /// How many cells of any kind were sent before this one. Only the low 32 bits are sent.
    pub position: u64,
    pub lanes: LaneFields,
}

/// What a link cell says about the lanes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct LaneFields {
    /// The channel that the whole datagram belongs to.
    pub channel: u32,
    pub acks: Acks,
    /// What the sequence numbers of the datagram's cells are counted from.
    pub bases: PerLane<Base>,
}

impl LinkCell {
    /// The cell, still without its header and checksums.
    #[inline(always)]
    pub fn encode(&self, tag: Tag) -> Cell {
        let LaneFields { channel, acks, bases } = self.lanes;
        let mut cell = Cell::control(LINK, self.version);
        cell.put(FIRST_AT, self.to.to_be_bytes());
        let requests = pack(bases.requests, acks.requests);
        let replies = pack(bases.replies, acks.replies);
        cell.put(SECOND_AT, (self.position << 32 | u64::from(channel)).to_be_bytes());
        cell.put(THIRD_AT, (requests << 16 | replies >> 32).to_be_bytes());
        cell.put(THIRD_AT + 8, (replies as u32).to_be_bytes());
        set_tag(&mut cell, tag);
        cell
    }

    /// The position is as it was sent. See [`Self::widen_position`].
    #[inline(always)]
    pub fn decode(cell: &Cell) -> Option<Self> {
        let (LINK, version) = cell.control_fields()? else { return None };
        if version & !ENCRYPTED != FRAMED.version {
            return None;
        }
        let to = word(cell, FIRST_AT);
        let second = word(cell, SECOND_AT);
        // Each word ends with the lane's six bytes.
        let requests = unpack(word(cell, THIRD_AT - 2));
        let replies = unpack(word(cell, THIRD_AT + LANE_BYTES - 2));
        let lanes = LaneFields {
            channel: second as u32,
            acks: PerLane { requests: requests.1, replies: replies.1 },
            bases: PerLane { requests: requests.0, replies: replies.0 },
        };
        Some(Self { version, to, position: second >> 32, lanes })
    }

    /// The channel that `cell` names, if it is a link cell.
    #[inline(always)]
    pub(super) fn channel_of(cell: &Cell) -> u32 {
        let has_channel =
            cell.flow() & !u16::from(ENCRYPTED) == Cell::control(LINK, FRAMED.version).flow();
        if has_channel { u32::from_be_bytes(cell.field(CHANNEL_AT)) } else { 0 }
    }

    /// The base of `lane` in a link cell.
    #[inline(always)]
    pub(super) fn base_of(cell: &Cell, lane: Lane) -> Base {
        Base(u16::from_be_bytes(cell.field(THIRD_AT + LANE_BYTES * lane as usize)) >> 4)
    }

    /// Takes a position of 32 bits for the one nearest to `expected` (RFC 9000, appendix A.3). The
    /// tag covers all 64, so a datagram for which this is wrong fails its check.
    #[inline(always)]
    pub fn widen_position(&mut self, expected: u64) {
        let ahead = (self.position as u32).wrapping_sub(expected as u32) as i32;
        self.position = expected.wrapping_add_signed(ahead.into());
    }

    /// The tag of a link that has no key: the whole position, and the sender's connection ID, which
    /// keeps the datagrams of two set-ups that crossed from being mixed up.
    #[inline(always)]
    pub fn plain_tag(&self, sender: u64) -> Tag {
        bytemuck::cast([self.position.to_be_bytes(), sender.to_be_bytes()])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_cell_keeps_every_field_and_widens_the_position_across_a_wrap() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let wanted = rng.u32(..=1 << 21) >> rng.u8(..22);
            let credit =
                unpack(pack(Base::default(), Ack { received: 0, credit: wanted })).1.credit;
            assert!(credit <= wanted && wanted - credit <= wanted / 128);
            let lanes = LaneFields {
                channel: rng.u32(..),
                acks: PerLane::from_fn(|_| Ack { received: rng.u32(..1 << 24), credit }),
                bases: PerLane::from_fn(|_| Base::of(rng.u64(..))),
            };
            let position = (3 << 32) + rng.u64(..2000) - 1000;
            let sent = LinkCell { version: 2, to: rng.u64(..), position, lanes };
            let mut read = LinkCell::decode(&sent.encode([7; 16])).unwrap();
            read.widen_position(position + rng.u64(..1 << 31) - (1 << 30));
            assert_eq!(read, sent);
        }
    }
}
