//! The short cut for the middle of a long message: from what has been read straight to where the
//! message is put together, and not through its lane's inbox.
//!
//! It is taken only when nothing in the lane is ahead of those cells. A message's last cell goes
//! the way of a one-cell message, so its handler runs in the same order either way.

use crate::peer::Peer;
use crate::record::SharedBytes;
use crate::wire::Lane;
use crate::wire::cell::{Cell, PAYLOAD_BYTES};

/// Takes the bytes of long messages. It is called under the lock, so it runs no code of the
/// program's.
pub(crate) trait Assembly {
    /// Adds `payloads` to the message for `handler` that is under way in `lane`, or begins one.
    fn extend(&mut self, peer: Peer, lane: Lane, handler: u32, payloads: Payloads<'_>);
}

/// The short cut, as the program's thread offers it for the reads of one poll.
pub(crate) struct ShortCut<'a> {
    pub assembly: &'a mut dyn Assembly,
    /// Whether a message that ends may be [lone](super::channel::fast_path).
    pub may_end: bool,
    /// The last cell of one that is. It must be handled before any other.
    pub lone: Option<(Peer, Cell)>,
}

/// The payloads of consecutive cells that are all continued.
#[derive(Clone, Copy)]
pub(crate) enum Payloads<'a> {
    Cells(&'a [Cell]),
    Shared(SharedBytes<'a>),
}

impl Payloads<'_> {
    #[inline]
    pub fn len(self) -> usize {
        match self {
            Self::Cells(cells) => cells.len() * PAYLOAD_BYTES,
            Self::Shared(bytes) => bytes.len(),
        }
    }

    /// `to` must have room for them already.
    #[inline]
    pub fn append_to(self, to: &mut Vec<u8>) {
        match self {
            Self::Cells(cells) => to.extend(cells.iter().flat_map(Cell::padded_payload)),
            Self::Shared(bytes) => bytes.append_to(to),
        }
    }

    #[inline]
    pub fn copy_to(self, to: &mut [u8]) {
        match self {
            Self::Cells(cells) => {
                let places = to.as_chunks_mut().0.iter_mut();
                places.zip(cells).for_each(|(place, cell)| *place = cell.padded_payload());
            }
            Self::Shared(bytes) => bytes.copy_to(to),
        }
    }
}
