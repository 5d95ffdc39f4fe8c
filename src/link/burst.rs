//! The buffer in which a batch of datagrams is laid out for one send call.

use super::framing::{Framing, MAX_DATAGRAM_CELLS};
use crate::cell::{Cell, HeaderBytes, copy_sealed};

/// 45 full datagrams are the most that fit the 65,507 bytes of one segmented send.
const MAX_DATAGRAMS: usize = 45;

/// Datagrams end to end, each with a gap at its head for the link cell.
pub(crate) struct Burst {
    buffer: Vec<Cell>,
    length: usize,
    datagram_end: usize,
    carried: usize,
    per_datagram: usize,
    link_cells: usize,
    header: HeaderBytes,
}

impl Burst {
    pub fn new(framing: &Framing) -> Self {
        Self {
            buffer: bytemuck::zeroed_vec(MAX_DATAGRAMS * MAX_DATAGRAM_CELLS),
            length: 0,
            datagram_end: 0,
            carried: 0,
            per_datagram: 1,
            link_cells: usize::from(!framing.bare),
            header: framing.data_header,
        }
    }

    /// Empties the burst, for a path that takes `carried_per_datagram` cells after the link cell.
    #[inline]
    pub fn restart(&mut self, carried_per_datagram: usize) {
        self.per_datagram = carried_per_datagram + self.link_cells;
        self.length = self.link_cells;
        self.datagram_end = self.per_datagram;
        self.carried = 0;
    }

    /// How many cells have been pushed.
    #[inline]
    pub fn carried(&self) -> usize {
        self.carried
    }

    /// How many more cells can be pushed.
    #[inline]
    pub fn room(&self) -> usize {
        MAX_DATAGRAMS * (self.per_datagram - self.link_cells) - self.carried
    }

    /// Appends cells of one lane, numbered from `sequence` and sealed. They must fit [`Self::room`].
    #[inline]
    pub fn push_run(&mut self, mut cells: &[Cell], mut sequence: u16) {
        while !cells.is_empty() {
            let header = self.header;
            let slots = self.claim(cells.len());
            let (now, later) = cells.split_at(slots.len());
            copy_sealed(slots, now, header, sequence);
            sequence = sequence.wrapping_add(now.len() as u16);
            cells = later;
        }
    }

    pub fn push_control(&mut self, cell: Cell) {
        self.claim(1)[0] = cell.sealed(self.header);
    }

    /// The next free cells of the current datagram, or of a new one if that is full.
    #[inline]
    fn claim(&mut self, wanted: usize) -> &mut [Cell] {
        if self.length == self.datagram_end {
            self.length += self.link_cells;
            self.datagram_end += self.per_datagram;
        }
        let start = self.length;
        self.length = self.datagram_end.min(start + wanted);
        self.carried += self.length - start;
        &mut self.buffer[start..self.length]
    }

    #[inline]
    pub fn datagrams(&self) -> usize {
        self.length.div_ceil(self.per_datagram)
    }

    #[inline]
    pub fn per_datagram(&self) -> usize {
        self.per_datagram
    }

    #[inline]
    pub fn cells(&mut self) -> &mut [Cell] {
        &mut self.buffer[..self.length]
    }
}
