//! The sizes that the wire fixes.

use super::cell::{CELL_BYTES, SEQUENCE_MASK};

/// The cells that follow the link cell of a datagram that fits an MTU of 1500.
pub(crate) const ETHERNET_CELLS: usize = 26;
/// The same for a jumbo frame of 9,000 bytes. No datagram carries more, and buffers are sized by
/// this.
pub(crate) const MAX_CARRIED_CELLS: usize = 168;
/// The sizes that a connection steps down through when its datagrams do not get through. The first
/// three fit MTUs of 1500, 1280 and 576, and the last two are last resorts.
pub(crate) const FALLBACK_CELLS: [usize; 5] = [ETHERNET_CELLS, 22, 8, 3, 1];

/// The credit that a lane of a bare link starts with, and so the smallest window on any link.
pub(crate) const MIN_WINDOW_CELLS: usize = 16;

/// Datagrams up to this size use an AEGIS that is cheap to start, and longer ones a faster one.
pub(crate) const MAX_SHORT_MAC_BYTES: usize = 10 * CELL_BYTES;

/// An encrypted link has new keys after 2 to the power of this many cells, which is 57 GB.
pub(crate) const EPOCH_BITS: u32 = 30;

/// The sizes of a bare or a framed link. Its [`Framing`](super::Framing) says which it has.
#[derive(Debug)]
pub(crate) struct Format {
    /// The number in byte 6 of link cells, joins and welcomes.
    pub version: u8,
    /// The most cells of one lane that may be sent and not yet handled.
    pub max_window_cells: usize,
    /// How many cells behind the newest datagram another may be, and still be read.
    pub max_lateness_cells: u64,
    /// The bits of a cell's number that a datagram carries.
    pub number_mask: u32,
    /// The bits of a count of received cells that an acknowledgement carries.
    pub ack_mask: u32,
}

/// SSAM's own wire, on which a cell has only its own 14 bits of a number.
pub(crate) const BARE: &Format = &Format {
    version: 1,
    max_window_cells: 4096,
    max_lateness_cells: 8192,
    number_mask: SEQUENCE_MASK as u32,
    ack_mask: u32::MAX,
};

pub(crate) const FRAMED: &Format = &Format {
    version: 2,
    max_window_cells: 1 << 21,
    max_lateness_cells: 1 << 24,
    number_mask: (1 << 25) - 1,
    ack_mask: (1 << 24) - 1,
};

impl Format {
    /// A bare link has no link cells, and so no channels, tags or tests of its path.
    #[inline(always)]
    pub fn is_bare(&self) -> bool {
        self.version == BARE.version
    }

    /// A cell that is read lies within a window on either side of the one expected, or is further
    /// behind by at most the lateness. An acknowledgement that is used lies within a window on
    /// either side of what the sender knows. The bits on the wire must tell all of those apart.
    const fn is_unambiguous(&self) -> bool {
        let windows = 2 * self.max_window_cells as u64;
        windows + self.max_lateness_cells <= self.number_mask as u64 + 1
            && windows < self.ack_mask as u64
    }
}

const _: () = assert!(BARE.is_unambiguous() && FRAMED.is_unambiguous());
