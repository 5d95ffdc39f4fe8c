//! The status: probes, their answers, selective acknowledgements and farewells.
//!
//! On a bare link it is one cell. On a framed one, further cells can follow with more ranges.

use std::ops::Range;

use super::cell::Cell;
use super::control::{BARE_STATUS, MORE_RANGES, STATUS};
use super::format::Format;
use super::lane::{Lane, PerLane};
use super::link_cell::{Ack, Acks};
use crate::peer::Cause;

const PROBE: u8 = 1;
const ECHO: u8 = 2;
const CLOSING: u8 = 4;
const GONE: u8 = 8;
const DUPLICATE: u8 = 16;
const NO_CHANNEL: u8 = 32;
const CUT_OTHERS: u8 = 64;
const IN_RING: u8 = 128;

const PROBE_AT: usize = 7;
const ECHO_AT: usize = 9;
/// A `gone` is no probe, and has its cause in that place.
const CAUSE_AT: usize = PROBE_AT;

/// What a `gone` can give as its cause, by their numbers. The second stands for any other.
const CAUSES: [Cause; 5] =
    [Cause::Closed, Cause::GivenUp, Cause::TooSlow, Cause::Unhandled, Cause::UnknownClient];

/// Where a bare link has the other fields.
mod bare {
    /// The acknowledgement of the request lane, and that of the reply lane.
    pub const ACKS_AT: [usize; 2] = [11, 17];
    pub const END_AT: usize = 23;
    pub const RANGES_AT: [usize; 6] = [27, 31, 35, 39, 43, 47];
}

/// Where a framed link has them.
mod framed {
    pub const END_AT: usize = 11;
    pub const GONE_AT: usize = 15;
    pub const DUPLICATES_AT: usize = 19;
    pub const RANGES_AT: [usize; 5] = [21, 27, 33, 39, 45];
    pub const MORE_RANGES_AT: [usize; 7] = [9, 15, 21, 27, 33, 39, 45];
    /// A status is sent in at most this many cells, and no more of one are read.
    pub const MAX_CELLS: usize = 12;
}

/// The full number whose bits in `mask` are `low`, taken at or after `floor`. A number that was
/// before `floor` comes out far too high, which callers reject as never sent.
#[inline]
pub(crate) fn widen(low: u32, floor: u64, mask: u32) -> u64 {
    floor + u64::from(low.wrapping_sub(floor as u32) & mask)
}

/// Cells that arrived beyond a gap: a selective acknowledgement, as in RFC 2018.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SackRange {
    pub lane: Lane,
    /// Counted from the lane's cumulative acknowledgement.
    pub offset: u32,
    pub length: u32,
    /// Whether ranges just before this one were left out for lack of room. Only a framed link says so.
    pub follows_omission: bool,
}

impl SackRange {
    /// The numbers of the cells, given how many the lane has `received` without a gap.
    pub fn cells(&self, received: u64) -> Range<u64> {
        let start = received + u64::from(self.offset);
        start..start + u64::from(self.length)
    }
}

/// How the sender of a status is leaving its channel. The numbers count request cells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Farewell {
    /// It will send no request cell past this one.
    Closing(u32),
    /// It has left, and none of the peer's request cells from `not_run_from` on will run. A framed
    /// link also says where its own requests `end`, and on the first channel, whether it leaves requests
    /// undelivered on others. The `cause` is `Closed` unless it has given the peer up.
    Gone { not_run_from: u32, end: Option<u32>, has_cut_others: bool, cause: Cause },
    /// It has no such channel. This answers a `Gone`, or refuses a channel that is being opened.
    NoChannel,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Status {
    /// Asks for a status that echoes this number.
    pub probe: Option<u16>,
    /// The number of the probe that this answers.
    pub echo: Option<u16>,
    /// A bare link has them here, as it has no link cells.
    pub acks: Option<Acks>,
    pub farewell: Option<Farewell>,
    /// A cell has arrived twice since the last status, so perhaps it was resent too hastily.
    pub saw_duplicate: bool,
    /// The sender has written this datagram to shared memory, so nobody else can have put it there.
    pub is_in_ring: bool,
    /// The low bits of how many cells have ever arrived twice. Only a framed link has this.
    pub duplicates: u16,
    /// Each lane's ranges are in order. A lane that needs them gets at least half of the room.
    pub ranges: Vec<SackRange>,
}

impl Status {
    /// How many ranges fit a status in a datagram that carries `cells`.
    pub fn max_ranges(format: &Format, cells: usize) -> usize {
        if format.is_bare() {
            return bare::RANGES_AT.len();
        }
        framed::RANGES_AT.len() + (cells.min(framed::MAX_CELLS) - 1) * framed::MORE_RANGES_AT.len()
    }

    pub fn ranges_of(&self, lane: Lane) -> impl Iterator<Item = &SackRange> {
        self.ranges.iter().filter(move |range| range.length > 0 && range.lane == lane)
    }

    /// The first cell of `lane` that this status may be silent about for lack of room.
    pub fn horizon(&self, format: &Format, lane: Lane, received: u64) -> u64 {
        let lowest = || self.ranges_of(lane).take_while(|range| !range.follows_omission);
        // With too many ranges, a framed status keeps the highest as well as the lowest.
        let is_whole = if !format.is_bare() {
            self.ranges_of(lane).all(|range| !range.follows_omission)
        } else {
            self.ranges.len() < bare::RANGES_AT.len()
                || lowest().count() < bare::RANGES_AT.len() / 2
        };
        let end = lowest().last().map_or(received, |range| range.cells(received).end);
        if is_whole { u64::MAX } else { end }
    }

    /// Gives `push` its cells, still without headers and checksums.
    pub fn encode(&self, format: &Format, mut push: impl FnMut(Cell)) {
        let (farewell, end, not_run_from) = match self.farewell {
            None => (0, 0, 0),
            Some(Farewell::Closing(end)) => (CLOSING, end, 0),
            Some(Farewell::Gone { not_run_from, end, has_cut_others, .. }) => {
                (GONE | if has_cut_others { CUT_OTHERS } else { 0 }, end.unwrap_or(0), not_run_from)
            }
            Some(Farewell::NoChannel) => (NO_CHANNEL, 0, 0),
        };
        let flags = self.probe.map_or(0, |_| PROBE)
            | self.echo.map_or(0, |_| ECHO)
            | if self.saw_duplicate { DUPLICATE } else { 0 }
            | if self.is_in_ring { IN_RING } else { 0 }
            | farewell;
        let mut cell = Cell::control(if format.is_bare() { BARE_STATUS } else { STATUS }, flags);
        cell.put(PROBE_AT, self.probe.unwrap_or(0).to_be_bytes());
        cell.put(ECHO_AT, self.echo.unwrap_or(0).to_be_bytes());
        if let (None, Some(Farewell::Gone { cause, .. })) = (self.probe, self.farewell) {
            cell.put(
                CAUSE_AT,
                [CAUSES.iter().position(|&known| known == cause).unwrap_or(1) as u8],
            );
        }
        if format.is_bare() {
            let acks = self.acks.unwrap_or_default();
            for (at, ack) in bare::ACKS_AT.into_iter().zip([acks.requests, acks.replies]) {
                cell.put(at, ack.received.to_be_bytes());
                cell.put(at + 4, (ack.credit as u16).to_be_bytes());
            }
            cell.put(bare::END_AT, if farewell == GONE { not_run_from } else { end }.to_be_bytes());
            for (at, range) in bare::RANGES_AT.into_iter().zip(&self.ranges) {
                let bits = (range.lane as u32) << 31 | range.offset << 16 | range.length;
                cell.put(at, bits.to_be_bytes());
            }
            return push(cell);
        }
        cell.put(framed::END_AT, end.to_be_bytes());
        cell.put(framed::GONE_AT, not_run_from.to_be_bytes());
        cell.put(framed::DUPLICATES_AT, self.duplicates.to_be_bytes());
        let (first, more) = self.ranges.split_at(self.ranges.len().min(framed::RANGES_AT.len()));
        push(with_wide_ranges(cell, &framed::RANGES_AT, first));
        for ranges in more.chunks(framed::MORE_RANGES_AT.len()) {
            push(with_wide_ranges(Cell::control(MORE_RANGES, 0), &framed::MORE_RANGES_AT, ranges));
        }
    }

    /// Reads the status at the start of `cells`.
    pub fn decode(format: &Format, cells: &[Cell]) -> Option<Self> {
        let (cell, rest) = cells.split_first()?;
        let (code, flags) = cell.control_fields()?;
        if code != if format.is_bare() { BARE_STATUS } else { STATUS } {
            return None;
        }
        let half = |at| u16::from_be_bytes(cell.field(at));
        let number = |at| u32::from_be_bytes(cell.field(at));
        let mut status = Self {
            probe: (flags & PROBE != 0).then(|| half(PROBE_AT)),
            echo: (flags & ECHO != 0).then(|| half(ECHO_AT)),
            saw_duplicate: flags & DUPLICATE != 0,
            is_in_ring: flags & IN_RING != 0,
            ..Self::default()
        };
        let [code] = if flags & PROBE == 0 { cell.field(CAUSE_AT) } else { [0] };
        let cause = *CAUSES.get(usize::from(code)).unwrap_or(&Cause::GivenUp);
        let (end, gone);
        if format.is_bare() {
            end = number(bare::END_AT);
            gone = Farewell::Gone { not_run_from: end, end: None, has_cut_others: false, cause };
            let ack = |at| Ack { received: number(at), credit: half(at + 4).into() };
            let [requests, replies] = bare::ACKS_AT.map(ack);
            status.acks = Some(PerLane { requests, replies });
            let ranges = bare::RANGES_AT.into_iter().map(number).map(|bits| SackRange {
                lane: Lane::BOTH[(bits >> 31) as usize],
                offset: bits >> 16 & 0x7FFF,
                length: bits & 0xFFFF,
                follows_omission: false,
            });
            status.ranges.extend(ranges.filter(|range| range.length > 0));
        } else {
            end = number(framed::END_AT);
            gone = Farewell::Gone {
                not_run_from: number(framed::GONE_AT),
                end: Some(end),
                has_cut_others: flags & CUT_OTHERS != 0,
                cause,
            };
            status.duplicates = half(framed::DUPLICATES_AT);
            status.ranges.extend(wide_ranges(cell, &framed::RANGES_AT));
            let more = rest.iter().take(framed::MAX_CELLS - 1).map_while(Self::more_ranges);
            status.ranges.extend(more.flatten());
        }
        status.farewell = match flags {
            _ if flags & GONE != 0 => Some(gone),
            _ if flags & CLOSING != 0 => Some(Farewell::Closing(end)),
            _ => (flags & NO_CHANNEL != 0 && !format.is_bare()).then_some(Farewell::NoChannel),
        };
        Some(status)
    }

    /// The ranges in `cell`, if it is one that continues a status.
    pub(super) fn more_ranges(cell: &Cell) -> Option<impl Iterator<Item = SackRange>> {
        (cell.control_fields()?.0 == MORE_RANGES)
            .then(|| wide_ranges(cell, &framed::MORE_RANGES_AT))
    }
}

/// A range of a framed link has 48 bits: the lane, the mark of an omission, 22 of offset and 24 of
/// length.
fn with_wide_ranges(mut cell: Cell, places: &[usize], ranges: &[SackRange]) -> Cell {
    for (&at, range) in places.iter().zip(ranges) {
        let marks = (range.lane as u32) << 23 | u32::from(range.follows_omission) << 22;
        let [_, _, bytes @ ..] =
            (u64::from(marks | range.offset) << 24 | u64::from(range.length)).to_be_bytes();
        cell.put(at, bytes);
    }
    cell
}

fn wide_ranges(cell: &Cell, places: &[usize]) -> impl Iterator<Item = SackRange> {
    let ranges =
        places.iter().map(|at| u64::from_be_bytes(cell.field(at - 2))).map(|bits| SackRange {
            lane: Lane::BOTH[(bits >> 47 & 1) as usize],
            follows_omission: bits >> 46 & 1 == 1,
            offset: (bits >> 24) as u32 & 0x3F_FFFF,
            length: bits as u32 & 0xFF_FFFF,
        });
    ranges.filter(|range| range.length > 0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{BARE, FRAMED};

    #[test]
    fn a_framed_status_takes_as_many_cells_as_its_ranges_need() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (count, expected) in [(0, 1), (5, 1), (6, 2), (82, 12)] {
            let range = |_| SackRange {
                lane: Lane::BOTH[rng.usize(..2)],
                offset: rng.u32(..1 << 21),
                length: rng.u32(1..=1 << 21),
                follows_omission: rng.bool(),
            };
            let status = Status {
                echo: Some(9),
                farewell: Some(Farewell::Gone {
                    not_run_from: 1 << 31,
                    end: Some(77),
                    has_cut_others: true,
                    cause: Cause::Closed,
                }),
                duplicates: 65_535,
                ranges: (0..count).map(range).collect(),
                ..Status::default()
            };
            let mut cells = Vec::new();
            status.encode(FRAMED, |cell| cells.push(cell));
            assert!(cells.len() == expected && count <= Status::max_ranges(FRAMED, expected));
            cells.push(Cell([0; 53]));
            assert_eq!(Status::decode(FRAMED, &cells), Some(status));
            assert_eq!(Status::decode(BARE, &cells), None);
        }
    }
}
