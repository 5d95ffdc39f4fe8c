//! The sizes that a wire format fixes.

use super::cell::{CELL_BYTES, SEQUENCE_MASK};

/// The most cells that follow the link cell of a datagram, in any format. With the link cell they
/// fit an MTU of 1500. Buffers are sized by this.
pub(crate) const MAX_CARRIED_CELLS: usize = 26;

/// What one version of the wire format allows. The handshake gives each connection its format, and
/// the protocol takes these sizes from there.
#[derive(Debug)]
pub(crate) struct Format {
    /// The number in byte 6 of link and set-up cells.
    pub version: u8,
    /// The most cells of one lane that may be sent and not yet handled.
    pub max_window_cells: usize,
    /// The credit that a lane has before its first acknowledgement, and so the smallest window.
    pub initial_credit: usize,
    /// How many cells behind the newest datagram another may be, and still be read.
    pub max_lateness_cells: u64,
    /// How many cells a datagram may carry after its link cell. The first is tried first, and each
    /// later one is for a path that has lost the one before.
    pub datagram_sizes: &'static [usize],
    /// Datagrams up to this size use a MAC that is cheap to start, and longer ones a faster one.
    pub max_short_mac_bytes: usize,
    /// The names under which the keys of those two MACs are derived.
    pub mac_purposes: [&'static str; 2],
}

pub(crate) const FORMAT_1: &Format = &Format {
    version: 1,
    max_window_cells: 4096,
    initial_credit: 16,
    max_lateness_cells: 8192,
    // These fit MTUs of 1500, 1280 and 576. The last two are last resorts.
    datagram_sizes: &[MAX_CARRIED_CELLS, 22, 8, 3, 1],
    max_short_mac_bytes: 10 * CELL_BYTES,
    mac_purposes: ["amcell 1 short datagrams", "amcell 1 long datagrams"],
};

// A cell that is read lies within a window on either side of the one expected, or is further behind
// by at most the lateness. Its sequence number must tell all of those apart.
const _: () = assert!(
    2 * FORMAT_1.max_window_cells as u64 + FORMAT_1.max_lateness_cells <= SEQUENCE_MASK as u64 + 1
);
