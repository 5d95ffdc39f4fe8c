//! The sizes that a wire format fixes.

use super::cell::{CELL_BYTES, SEQUENCE_MASK};

/// The cells that follow the link cell of a datagram that fits an MTU of 1500.
pub(crate) const ETHERNET_CELLS: usize = 26;
/// The same for a jumbo frame of 9,000 bytes. No datagram carries more, and buffers are sized by
/// this.
pub(crate) const MAX_CARRIED_CELLS: usize = 168;
/// The sizes that a connection steps down through when its datagrams do not get through. The first
/// three fit MTUs of 1500, 1280 and 576, and the last two are last resorts.
pub(crate) const FALLBACK_CELLS: [usize; 5] = [ETHERNET_CELLS, 22, 8, 3, 1];

/// The credit that a lane of format 1 starts with, and so the smallest window in any format.
pub(crate) const MIN_WINDOW_CELLS: usize = 16;

/// Datagrams up to this size use an AEGIS that is cheap to start, and longer ones a faster one.
pub(crate) const MAX_SHORT_MAC_BYTES: usize = 10 * CELL_BYTES;

/// An encrypted link has new keys after 2 to the power of this many cells, which is 57 GB.
pub(crate) const EPOCH_BITS: u32 = 30;

/// What one version of the wire format allows. The handshake gives each connection its format, and
/// the protocol takes these sizes from there.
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
    /// Whether a connection can have more channels than its first.
    pub has_channels: bool,
    /// Whether its handshake can agree on [features](super::Features).
    pub has_features: bool,
    /// Whether it has the [cells](super::PathCell) that test a new address or a larger size.
    pub has_path_cells: bool,
    /// Whether senders allow for acknowledgements that are held back longer on a long path.
    pub delays_acks: bool,
    /// The names under which the keys of the MACs for short and long datagrams are derived.
    pub mac_purposes: [&'static str; 2],
}

pub(crate) const FORMAT_1: &Format = &Format {
    version: 1,
    max_window_cells: 4096,
    max_lateness_cells: 8192,
    number_mask: SEQUENCE_MASK as u32,
    ack_mask: u32::MAX,
    has_channels: false,
    has_features: false,
    has_path_cells: false,
    delays_acks: false,
    mac_purposes: ["amcell 1 short datagrams", "amcell 1 long datagrams"],
};

pub(crate) const FORMAT_2: &Format = &Format {
    version: 2,
    max_window_cells: 1 << 21,
    max_lateness_cells: 1 << 24,
    number_mask: (1 << 25) - 1,
    ack_mask: (1 << 24) - 1,
    has_channels: true,
    has_features: true,
    has_path_cells: true,
    delays_acks: true,
    mac_purposes: ["amcell 2 short datagrams", "amcell 2 long datagrams"],
};

impl Format {
    /// The newest format whose version is at most `version`.
    pub fn up_to(version: u8) -> &'static Self {
        if version >= FORMAT_2.version { FORMAT_2 } else { FORMAT_1 }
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

const _: () = assert!(FORMAT_1.is_unambiguous() && FORMAT_2.is_unambiguous());
