//! How cells are grouped into datagrams, and the headers that they carry.

use crate::cell::{Cell, Header, HeaderBytes, VirtualCircuit, have_valid_crcs};

const LINK_CIRCUIT: VirtualCircuit = VirtualCircuit::new(0, 0);
const DATA_CIRCUIT: VirtualCircuit = VirtualCircuit::new(0, 32);

/// Cells in a datagram on a path with an MTU of 1500, the link cell included.
pub(crate) const MAX_DATAGRAM_CELLS: usize = 27;
pub(crate) const MAX_CARRIED_CELLS: usize = MAX_DATAGRAM_CELLS - 1;

/// Framed (a link cell, then as many cells as fit) or bare (one cell to a datagram).
#[derive(Clone, Copy, Debug)]
pub(crate) struct Framing {
    pub bare: bool,
    pub link_header: HeaderBytes,
    pub data_header: HeaderBytes,
    incoming_header: HeaderBytes,
    incoming: VirtualCircuit,
}

/// What is wrong with a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    /// This many cells fail a checksum.
    Damaged(usize),
    Malformed,
}

impl Framing {
    pub fn framed() -> Self {
        let link_header = Header::new(LINK_CIRCUIT).to_bytes();
        Self { bare: false, link_header, ..Self::bare(DATA_CIRCUIT, DATA_CIRCUIT) }
    }

    pub fn bare(outgoing: VirtualCircuit, incoming: VirtualCircuit) -> Self {
        let header = Header::new(outgoing).to_bytes();
        let incoming_header = Header::new(incoming).to_bytes();
        Self { bare: true, link_header: header, data_header: header, incoming_header, incoming }
    }

    /// Whether `datagram` is a sound link cell and one sound cell after it.
    #[inline(always)]
    pub fn is_sound_pair(&self, datagram: &[Cell; 2]) -> bool {
        !self.bare
            && datagram[0].has_header(self.link_header)
            && datagram[1].has_header(self.incoming_header)
            && have_valid_crcs(datagram)
    }

    /// Checks the first datagram of `cells`, and returns its length with the verdict.
    ///
    /// One read can hold many datagrams end to end. Link cells show where each begins.
    #[inline]
    pub fn check_first(&self, cells: &[Cell]) -> (usize, Result<(), Flaw>) {
        let (length, headers_fit) = if self.bare {
            (1, self.is_on_bare_circuit(&cells[0]))
        } else {
            let (link, incoming, rest) = (self.link_header, self.incoming_header, &cells[1..]);
            let data = match rest.split_first_chunk::<MAX_CARRIED_CELLS>() {
                Some((full, after))
                    if Cell::all_have_header(full, incoming)
                        && after.first().is_none_or(|next| next.has_header(link)) =>
                {
                    full.len()
                }
                _ => rest.iter().position(|cell| !cell.has_header(incoming)).unwrap_or(rest.len()),
            };
            let rest = &rest[data..];
            let strays = rest.iter().position(|cell| cell.has_header(link)).unwrap_or(rest.len());
            (1 + data + strays, cells[0].has_header(link) && strays == 0)
        };
        let datagram = &cells[..length];
        if headers_fit && have_valid_crcs(datagram) {
            return (length, Ok(()));
        }
        let damaged = datagram.iter().filter(|cell| cell.verify().is_err()).count();
        (length, Err(if damaged > 0 { Flaw::Damaged(damaged) } else { Flaw::Malformed }))
    }

    /// A switch may mark congestion and loss priority, so those bits are not compared.
    fn is_on_bare_circuit(&self, cell: &Cell) -> bool {
        let header = cell.header();
        cell.has_valid_hec() && header.gfc == 0 && header.circuit == self.incoming && header.pt < 4
    }
}
