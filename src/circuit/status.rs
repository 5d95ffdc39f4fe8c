//! Acknowledgements: the cumulative ones in every datagram, and the status cell.

use std::ops::Range;

use crate::cell::Cell;
use crate::link::packet::{AckBytes, STATUS};

/// How many runs of cells beyond a gap one status cell can report.
pub(crate) const MAX_ISLANDS: usize = 6;

const PROBE: u8 = 1;
const ECHO: u8 = 2;
const CLOSING: u8 = 4;
const GONE: u8 = 8;
const DUPLICATE: u8 = 16;

const PROBE_AT: usize = 7;
const ECHO_AT: usize = 9;
const ACKS_AT: usize = 11;
const END_AT: usize = 23;
const ISLANDS_AT: usize = 27;

/// Where a receiver stands in one lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ack {
    /// The low 32 bits of the number of cells received without a gap.
    pub received: u32,
    /// How many cells past those may be sent.
    pub credit: u16,
}

#[inline]
pub(crate) fn encode_acks(acks: [Ack; 2]) -> AckBytes {
    let mut bytes = AckBytes::default();
    for (field, ack) in bytes.as_chunks_mut::<6>().0.iter_mut().zip(acks) {
        field[..4].copy_from_slice(&ack.received.to_be_bytes());
        field[4..].copy_from_slice(&ack.credit.to_be_bytes());
    }
    bytes
}

#[inline]
pub(crate) fn decode_acks(bytes: &AckBytes) -> [Ack; 2] {
    [0, 6].map(|at| Ack {
        received: u32::from_be_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]]),
        credit: u16::from_be_bytes([bytes[at + 4], bytes[at + 5]]),
    })
}

/// The full number whose low 32 bits are `low`, taken at or after `floor`. A number that was
/// before `floor` comes out billions too high, which callers reject as never sent.
#[inline]
pub(crate) fn widen(low: u32, floor: u64) -> u64 {
    floor + u64::from(low.wrapping_sub(floor as u32))
}

/// Cells that arrived beyond a gap. Unused entries have no length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Island {
    pub lane: u8,
    /// Counted from the lane's [`Ack::received`].
    pub offset: u16,
    pub length: u16,
}

impl Island {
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
    pub echo: Option<u16>,
    pub acks: AckBytes,
    pub farewell: Option<Farewell>,
    /// A cell arrived twice, so perhaps it was resent too hastily.
    pub saw_duplicate: bool,
    /// Each lane's first islands, in order. A lane that needs them gets at least half.
    pub islands: [Island; MAX_ISLANDS],
}

impl Status {
    pub fn islands_of(&self, lane: usize) -> impl Iterator<Item = &Island> {
        self.islands
            .iter()
            .filter(move |island| island.length > 0 && usize::from(island.lane) == lane)
    }

    /// The first cell of `lane` that this status may be silent about for lack of room.
    pub fn horizon(&self, lane: usize, received: u64) -> u64 {
        let reported = self.islands_of(lane).count();
        if self.islands[MAX_ISLANDS - 1].length == 0 || reported < MAX_ISLANDS / 2 {
            return u64::MAX;
        }
        self.islands_of(lane).last().map_or(received, |island| island.cells(received).end)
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
        cell.put(ACKS_AT, self.acks);
        cell.put(END_AT, end.to_be_bytes());
        for (index, island) in self.islands.iter().enumerate() {
            let at = ISLANDS_AT + 4 * index;
            cell.put(at, (u16::from(island.lane) << 15 | island.offset).to_be_bytes());
            cell.put(at + 2, island.length.to_be_bytes());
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
            acks: cell.field(ACKS_AT),
            farewell,
            saw_duplicate: flags & DUPLICATE != 0,
            islands: std::array::from_fn(|index| {
                let at = ISLANDS_AT + 4 * index;
                let lane = (half(at) >> 15) as u8;
                Island { lane, offset: half(at) & 0x7FFF, length: half(at + 2) }
            }),
        })
    }
}
