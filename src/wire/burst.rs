//! The buffer in which a batch of datagrams is laid out for one send call.

use std::ops::Range;

use bytemuck::Zeroable;

use super::cell::{Body, CELL_BYTES, Cell, HeaderBytes, copy_sealed, seal_continued};
use super::format::{ETHERNET_CELLS, MAX_CARRIED_CELLS};
use super::framing::Framing;
use super::lane::{Base, Lane, PerLane};
use super::message::{Fragment, Piece};
use super::packing::Packed;

/// One segmented send takes 65,507 bytes, which is 45 datagrams for an MTU of 1500.
const BUFFER_CELLS: usize = 65_507 / CELL_BYTES;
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
    /// Whether it is to be encrypted. Its cells are then [packed](Packed) into the next two, and the link
    /// makes the datagrams from those.
    is_packed: bool,
    hidden: Vec<Body>,
    bits: Vec<u8>,
    /// The most cells that it can carry at the current size.
    capacity: usize,
    /// The number of the first cell of each lane in it, which decides the base for the rest.
    firsts: PerLane<Option<u64>>,
}

impl Burst {
    /// The most cells that a burst carries. A burst of jumbo frames could hold a few more. But the
    /// endpoint cuts its batches to this size, and a larger burst would split the next batch in two.
    pub const FULL_CELLS: usize = MAX_DATAGRAMS * ETHERNET_CELLS;

    pub fn new() -> Self {
        Self {
            buffer: bytemuck::zeroed_vec(BUFFER_CELLS),
            length: 0,
            datagram_end: 0,
            carried: 0,
            per_datagram: 1,
            link_cells: 0,
            header: Framing::data_header(0),
            is_packed: false,
            hidden: Vec::new(),
            bits: Vec::new(),
            capacity: 0,
            firsts: PerLane::default(),
        }
    }

    /// Empties the burst, for datagrams of `channel` that each carry up to `carried_per_datagram`
    /// cells.
    #[inline]
    pub fn restart(&mut self, framing: Framing, channel: u32, carried_per_datagram: usize) {
        debug_assert!((1..=MAX_CARRIED_CELLS).contains(&carried_per_datagram));
        (self.link_cells, self.header) = match framing {
            Framing::Framed => (1, Framing::data_header(channel)),
            Framing::Bare { outgoing, .. } => (0, outgoing),
        };
        self.per_datagram = carried_per_datagram + self.link_cells;
        self.length = self.link_cells;
        self.datagram_end = self.per_datagram;
        self.carried = 0;
        self.firsts = PerLane::default();
        let datagrams = MAX_DATAGRAMS.min(BUFFER_CELLS / self.per_datagram);
        self.capacity = Self::FULL_CELLS.min(datagrams * carried_per_datagram);
        self.is_packed = false;
    }

    /// Has an empty burst pack its cells for a cipher.
    #[inline]
    pub fn pack(&mut self) {
        debug_assert_eq!(self.carried, 0);
        self.is_packed = true;
        if self.bits.is_empty() {
            self.hidden = bytemuck::zeroed_vec(Self::FULL_CELLS);
            self.bits = vec![0; Self::FULL_CELLS];
        }
    }

    /// Claims so many `cells` of a packed burst.
    #[inline]
    fn claim_packed(&mut self, cells: usize) -> Packed<'_> {
        let range = self.carried..self.carried + cells;
        while self.carried < range.end {
            self.claim(range.end - self.carried);
        }
        Packed { hidden: &mut self.hidden[range.clone()], bits: &mut self.bits[range] }
    }

    #[inline(never)]
    fn push_packed(&mut self, piece: Piece<'_>, sequence: u16) {
        match piece {
            Piece::Cells(cells) => self.claim_packed(cells.len()).fill(cells, sequence),
            Piece::Fragment(fragment @ Fragment { kind, handler, .. }) => {
                let (continued, last) = fragment.payloads();
                let mut packed = self.claim_packed(continued.len());
                packed.fill_continued(continued, (kind, handler), sequence);
                if let Some(payload) = last {
                    let mut cell = Cell::zeroed();
                    cell.fill_last(kind, handler, payload);
                    let sequence = sequence.wrapping_add(continued.len() as u16);
                    self.claim_packed(1).fill(&[cell], sequence);
                }
            }
        }
    }

    /// Gives `seal` each datagram, with what has been packed for it, which may be nothing.
    #[inline(always)]
    pub fn for_each_datagram(&mut self, mut seal: impl FnMut(&mut [Cell], Packed<'_>)) {
        let mut start = 0;
        for datagram in self.buffer[..self.length].chunks_mut(self.per_datagram) {
            let end = if self.is_packed { start + datagram.len() - self.link_cells } else { 0 };
            let hidden = &mut self.hidden[start..end];
            let bits = &mut self.bits[start..end];
            seal(datagram, Packed { hidden, bits });
            start = end;
        }
    }

    /// How many cells have been pushed.
    #[inline]
    pub fn carried(&self) -> usize {
        self.carried
    }

    /// How many more cells can be pushed.
    #[inline]
    pub fn room(&self) -> usize {
        self.capacity - self.carried
    }

    /// The numbers that further cells of `lane` can have. Others need another base, and so another
    /// burst.
    #[inline]
    pub fn reach(&self, lane: Lane) -> Range<u64> {
        self.firsts[lane].map_or(0..u64::MAX, Base::reach)
    }

    #[inline]
    pub fn bases(&self) -> PerLane<Base> {
        PerLane::from_fn(|lane| Base::of(self.firsts[lane].unwrap_or(0)))
    }

    /// Appends and seals cells of `lane`, the first of which is number `first` there.
    #[inline]
    pub fn push_run(&mut self, lane: Lane, piece: Piece<'_>, first: u64) {
        self.firsts[lane].get_or_insert(first);
        debug_assert!(piece.cells() <= self.room() && self.reach(lane).start <= first);
        debug_assert!(first + piece.cells() as u64 <= self.reach(lane).end);
        let header = self.header;
        let sequence = first as u16;
        match piece {
            _ if self.is_packed => self.push_packed(piece, sequence),
            Piece::Cells(cells) => self.push_each(cells, sequence, |slots, cells, sequence| {
                copy_sealed(slots, cells, header, sequence)
            }),
            Piece::Fragment(fragment) => self.push_fragment(fragment, sequence),
        }
    }

    #[inline(never)]
    fn push_fragment(&mut self, fragment: Fragment<&[u8]>, sequence: u16) {
        let header = self.header;
        let Fragment { kind, handler, .. } = fragment;
        let (continued, last) = fragment.payloads();
        self.push_each(continued, sequence, |slots, payloads, sequence| {
            seal_continued(slots, payloads, (kind, handler), header, sequence)
        });
        if let Some(payload) = last {
            let mut cell = Cell::zeroed();
            cell.fill_last(kind, handler, payload);
            self.claim(1)[0].seal_from(
                &cell,
                header,
                sequence.wrapping_add(continued.len() as u16),
            );
        }
    }

    /// Has `seal` make a cell of each of `items`, for one datagram at a time.
    #[inline(always)]
    fn push_each<T>(
        &mut self,
        mut items: &[T],
        mut sequence: u16,
        seal: impl Fn(&mut [Cell], &[T], u16),
    ) {
        while !items.is_empty() {
            let slots = self.claim(items.len());
            let (now, later) = items.split_at(slots.len());
            seal(slots, now, sequence);
            items = later;
            sequence = sequence.wrapping_add(now.len() as u16);
        }
    }

    pub fn push_control(&mut self, cell: Cell) {
        if self.is_packed {
            self.claim_packed(1).fill(&[cell], 0);
        } else {
            self.claim(1)[0] = cell.sealed(self.header);
        }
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
