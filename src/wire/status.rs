//! The status cell: probes, their answers, selective acknowledgements and farewells.

use std::ops::Range;

use super::cell::Cell;
use super::control::STATUS;
use super::lane::Lane;
use super::link_cell::{Acks, acks_at, put_acks};

/// How many ranges of cells beyond a gap one status cell can report.
pub(crate) const MAX_SACK_RANGES: usize = 6;

const PROBE: u8 = 1;
const ECHO: u8 = 2;
const CLOSING: u8 = 4;
const GONE: u8 = 8;
const DUPLICATE: u8 = 16;

const PROBE_AT: usize = 7;
const ECHO_AT: usize = 9;
const ACKS_AT: usize = 11;
const END_AT: usize = 23;
const RANGES_AT: usize = 27;

/// The full number whose low 32 bits are `low`, taken at or after `floor`. A number that was
/// before `floor` comes out billions too high, which callers reject as never sent.
#[inline]
pub(crate) fn widen(low: u32, floor: u64) -> u64 {
    floor + u64::from(low.wrapping_sub(floor as u32))
}

/// Cells that arrived beyond a gap: a selective acknowledgement, as in RFC 2018. An unused entry
/// has a length of 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SackRange {
    pub lane: Lane,
    /// Counted from the lane's cumulative acknowledgement.
    pub offset: u16,
    pub length: u16,
}

impl SackRange {
    /// The numbers of the cells, given how many the lane has `received` without a gap.
    pub fn cells(&self, received: u64) -> Range<u64> {
        let start = received + u64::from(self.offset);
        start..start + u64::from(self.length)
    }
}

/// How the sender of a status is leaving. Both forms hold a count of request cells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Farewell {
    /// It will send no request cell past this one.
    Closing(u32),
    /// It has left, and none of the peer's request cells past this one will run.
    Gone(u32),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Status {
    /// Asks for a status that echoes this number.
    pub probe: Option<u16>,
    /// The number of the probe that this answers.
    pub echo: Option<u16>,
    pub acks: Acks,
    pub farewell: Option<Farewell>,
    /// A cell arrived twice, so perhaps it was resent too hastily.
    pub saw_duplicate: bool,
    /// Each lane's first ranges, in order. A lane that needs them gets at least half.
    pub ranges: [SackRange; MAX_SACK_RANGES],
}

impl Status {
    pub fn ranges_of(&self, lane: Lane) -> impl Iterator<Item = &SackRange> {
        self.ranges.iter().filter(move |range| range.length > 0 && range.lane == lane)
    }

    /// The first cell of `lane` that this status may be silent about for lack of room.
    pub fn horizon(&self, lane: Lane, received: u64) -> u64 {
        let reported = self.ranges_of(lane).count();
        if self.ranges[MAX_SACK_RANGES - 1].length == 0 || reported < MAX_SACK_RANGES / 2 {
            return u64::MAX;
        }
        self.ranges_of(lane).last().map_or(received, |range| range.cells(received).end)
    }

    pub fn encode(&self) -> Cell {
        let (farewell, end) = match self.farewell {
            None => (0, 0),
            Some(Farewell::Closing(end)) => (CLOSING, end),
            Some(Farewell::Gone(end)) => (GONE, end),
        };
        let flags = self.probe.map_or(0, |_| PROBE)
            | self.echo.map_or(0, |_| ECHO)
            | if self.saw_duplicate { DUPLICATE } else { 0 }
            | farewell;
        let mut cell = Cell::control(STATUS, flags);
        cell.put(PROBE_AT, self.probe.unwrap_or(0).to_be_bytes());
        cell.put(ECHO_AT, self.echo.unwrap_or(0).to_be_bytes());
        put_acks(&mut cell, ACKS_AT, self.acks);
        cell.put(END_AT, end.to_be_bytes());
        for (index, range) in self.ranges.iter().enumerate() {
            let at = RANGES_AT + 4 * index;
            cell.put(at, ((range.lane as u16) << 15 | range.offset).to_be_bytes());
            cell.put(at + 2, range.length.to_be_bytes());
        }
        cell
    }

    #[inline]
    pub fn decode(cell: &Cell) -> Option<Self> {
        let (STATUS, flags) = cell.control_fields()? else {
            return None;
        };
        let half = |at| u16::from_be_bytes(cell.field(at));
        let end = u32::from_be_bytes(cell.field(END_AT));
        let farewell = if flags & GONE != 0 {
            Some(Farewell::Gone(end))
        } else {
            (flags & CLOSING != 0).then_some(Farewell::Closing(end))
        };
        Some(Self {
            probe: (flags & PROBE != 0).then(|| half(PROBE_AT)),
            echo: (flags & ECHO != 0).then(|| half(ECHO_AT)),
            acks: acks_at(cell, ACKS_AT),
            farewell,
            saw_duplicate: flags & DUPLICATE != 0,
            ranges: std::array::from_fn(|index| {
                let at = RANGES_AT + 4 * index;
                let lane = Lane::BOTH[usize::from(half(at) >> 15)];
                SackRange { lane, offset: half(at) & 0x7FFF, length: half(at + 2) }
            }),
        })
    }
}
