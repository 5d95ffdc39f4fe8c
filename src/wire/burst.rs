//! The buffer in which a batch of datagrams is laid out for one send call.

use super::cell::{Cell, HeaderBytes, copy_sealed};
use super::format::MAX_CARRIED_CELLS;
use super::framing::Framing;

/// 45 full datagrams are the most that fit the 65,507 bytes of one segmented send.
const MAX_DATAGRAMS: usize = 45;

/// Datagrams end to end. Each framed one has a gap at its head, which the link fills last.
pub(crate) struct Burst {
    buffer: Vec<Cell>,
    length: usize,
    /// Where the datagram that is being filled will end.
    datagram_end: usize,
    carried: usize,
    per_datagram: usize,
    /// How many cells at the head of each datagram are the link's: 1, or 0 on a bare link.
    link_cells: usize,
    header: HeaderBytes,
}

impl Burst {
    /// The most cells that a burst can carry.
    pub const MAX_CELLS: usize = MAX_DATAGRAMS * MAX_CARRIED_CELLS;

    pub fn new() -> Self {
        Self {
            buffer: bytemuck::zeroed_vec(MAX_DATAGRAMS + Self::MAX_CELLS),
            length: 0,
            datagram_end: 0,
            carried: 0,
            per_datagram: 1,
            link_cells: 0,
            header: Framing::DATA_HEADER,
        }
    }

    /// Empties the burst, for datagrams that each carry up to `carried_per_datagram` cells.
    #[inline]
    pub fn restart(&mut self, framing: Framing, carried_per_datagram: usize) {
        debug_assert!((1..=MAX_CARRIED_CELLS).contains(&carried_per_datagram));
        (self.link_cells, self.header) = match framing {
            Framing::Framed => (1, Framing::DATA_HEADER),
            Framing::Bare { outgoing, .. } => (0, outgoing),
        };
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

    /// Appends and seals cells of one lane, the first of which is number `first` there.
    #[inline]
    pub fn push_run(&mut self, mut cells: &[Cell], first: u64) {
        debug_assert!(cells.len() <= self.room());
        let mut sequence = first as u16;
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
