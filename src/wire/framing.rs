//! How cells are grouped into datagrams, and the ATM headers that they carry.

use super::cell::{Cell, Header, HeaderBytes, VirtualCircuit, have_valid_crcs};
use super::format::{BARE, ETHERNET_CELLS, FRAMED, Format};
use super::lane::{Base, Lane};
use super::link_cell::LinkCell;
use super::setup::Setup;

/// ATM reserves the circuits below this.
const FIRST_VCI: u16 = 32;

/// The two ways to put cells into datagrams. All connections of an endpoint use the same one.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Framing {
    /// A link cell, and then as many cells as fit.
    Framed,
    /// One cell to a datagram, as on SSAM's own wire.
    Bare { outgoing: HeaderBytes, incoming: VirtualCircuit },
}

/// Whom a datagram says that it is for. Nothing has been checked yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Addressee {
    /// The connection with this ID.
    Id(u64),
    /// The connection with the sender's address, as a bare cell names none.
    Address,
    /// The handshake.
    Setup(Setup),
    Nobody,
}

/// One datagram of a read. Its checksums have not been looked at yet.
pub(crate) struct Datagram<'a> {
    pub cells: &'a mut [Cell],
    has_right_headers: bool,
}

/// What is wrong with the bytes of a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    /// This many cells fail a checksum.
    Damaged(usize),
    Malformed,
}

impl Framing {
    /// The header of a framed link's link cells and set-up cells.
    pub const LINK_HEADER: HeaderBytes = Header::new(VirtualCircuit::new(0, 0)).to_bytes();
    /// The header of the cells that follow a link cell on a connection's first channel.
    const FIRST_HEADER: HeaderBytes = Header::new(VirtualCircuit::new(0, FIRST_VCI)).to_bytes();

    /// The header of the cells that follow a link cell on `channel`.
    #[inline(always)]
    pub fn data_header(channel: u32) -> HeaderBytes {
        if channel == 0 { Self::FIRST_HEADER } else { further_header(channel) }
    }

    pub fn bare(outgoing: VirtualCircuit, incoming: VirtualCircuit) -> Self {
        Self::Bare { outgoing: Header::new(outgoing).to_bytes(), incoming }
    }

    pub fn format(&self) -> &'static Format {
        match self {
            Self::Framed => FRAMED,
            Self::Bare { .. } => BARE,
        }
    }

    pub fn setup_header(&self) -> HeaderBytes {
        match *self {
            Self::Framed => Self::LINK_HEADER,
            Self::Bare { outgoing, .. } => outgoing,
        }
    }

    /// Whether datagrams name their connection. If not, an address can have only one at a time.
    #[inline(always)]
    pub fn has_connection_ids(&self) -> bool {
        matches!(self, Self::Framed)
    }

    /// Takes the first datagram off `read`, which holds any number of them end to end.
    #[inline]
    pub fn next_datagram<'a>(&self, read: &mut &'a mut [Cell]) -> Option<Datagram<'a>> {
        let (first, rest) = read.split_first()?;
        let (length, has_right_headers) = match *self {
            Self::Bare { incoming, .. } => (1, is_on_circuit(first, incoming)),
            Self::Framed => {
                // The next link cell shows where this datagram ends.
                let data = count_data_cells(rest, Self::data_header(LinkCell::channel_of(first)));
                let is_other = |cell: &&Cell| !cell.has_header(Self::LINK_HEADER);
                let others = rest[data..].iter().take_while(is_other).count();
                (1 + data + others, first.has_header(Self::LINK_HEADER) && others == 0)
            }
        };
        Some(Datagram { cells: read.split_off_mut(..length)?, has_right_headers })
    }

    #[inline(always)]
    pub fn addressee(&self, datagram: &Datagram<'_>) -> Addressee {
        let first = &datagram.cells[0];
        if let (Self::Framed, Some(link_cell)) = (self, LinkCell::decode(first)) {
            return Addressee::Id(link_cell.to);
        }
        let is_whole = |setup: &Setup| setup.has_noise() == (datagram.cells.len() > 1);
        match (Setup::decode(first).filter(is_whole), self) {
            (Some(setup), _) => Addressee::Setup(setup),
            (None, Self::Bare { .. }) => Addressee::Address,
            (None, Self::Framed) => Addressee::Nobody,
        }
    }
}

/// Channels take the VCIs in turn, and start again after the last.
#[inline(never)]
fn further_header(channel: u32) -> HeaderBytes {
    let vci = FIRST_VCI + (channel % (u32::from(u16::MAX - FIRST_VCI) + 1)) as u16;
    Header::new(VirtualCircuit::new(0, vci)).to_bytes()
}

/// How many cells at the start of `cells` have `header`.
#[inline]
fn count_data_cells(cells: &[Cell], header: HeaderBytes) -> usize {
    // Most datagrams of a stream are full, which a loop of fixed length shows without branching.
    let mut count = 0;
    while let Some(full) = cells[count..].first_chunk::<ETHERNET_CELLS>()
        && full[0].has_header(header)
        && Cell::all_have_header(full, header)
    {
        count += full.len();
    }
    count + cells[count..].iter().take_while(|cell| cell.has_header(header)).count()
}

/// A switch may mark congestion and loss priority, so those bits are not compared.
fn is_on_circuit(cell: &Cell, circuit: VirtualCircuit) -> bool {
    let header = cell.header();
    cell.has_valid_hec() && header.gfc == 0 && header.circuit == circuit && header.pt < 4
}

impl<'a> Datagram<'a> {
    /// The whole of `read` as one datagram, if it is a link cell and one cell after it.
    #[inline(always)]
    pub fn of_one_cell(read: &'a mut [Cell]) -> Option<Self> {
        matches!(read, [link, cell]
            if link.has_header(Framing::LINK_HEADER) && cell.has_header(Framing::data_header(LinkCell::channel_of(link))))
        .then_some(Self { cells: read, has_right_headers: true })
    }

    /// The channel that it says that it is on.
    #[inline(always)]
    pub fn channel(&self) -> u32 {
        LinkCell::channel_of(&self.cells[0])
    }

    /// What it says that the numbers of its cells in `lane` are counted from.
    #[inline(always)]
    pub fn base(&self, lane: Lane) -> Base {
        LinkCell::base_of(&self.cells[0], lane)
    }

    /// Checks every header, and the CRC-10 of the first cell.
    #[inline(always)]
    pub fn check_link_cell(&self) -> Result<(), Flaw> {
        if self.has_right_headers && have_valid_crcs(&self.cells[..1]) {
            Ok(())
        } else {
            Err(flaw_of(self.cells))
        }
    }

    /// Checks every header and CRC-10.
    #[inline(always)]
    pub fn check(&self) -> Result<(), Flaw> {
        if self.has_right_headers && have_valid_crcs(self.cells) {
            Ok(())
        } else {
            Err(flaw_of(self.cells))
        }
    }
}

#[cold]
fn flaw_of(cells: &[Cell]) -> Flaw {
    match cells.iter().filter(|cell| cell.verify().is_err()).count() {
        0 => Flaw::Malformed,
        damaged => Flaw::Damaged(damaged),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::cell::Kind;

    fn framed(carried: usize) -> Vec<Cell> {
        let link =
            LinkCell { version: 2, to: 9, position: 0, lanes: Default::default() }.encode([0; 16]);
        let cell = Cell::new(VirtualCircuit::new(0, 32), Kind::Request, 0, 7, b"x").unwrap();
        [vec![link.sealed(Framing::LINK_HEADER)], vec![cell; carried]].concat()
    }

    #[test]
    fn a_read_is_cut_at_its_link_cells_and_a_flaw_costs_only_its_own_datagram() {
        let mut cells = [framed(26), framed(3), framed(2), framed(26), framed(0)].concat();
        cells[29].0[20] ^= 1;
        cells[32] = Cell::new(VirtualCircuit::new(1, 33), Kind::Request, 0, 7, b"x").unwrap();
        let mut read = &mut cells[..];
        let found = Vec::from_iter(std::iter::from_fn(|| {
            let datagram = Framing::Framed.next_datagram(&mut read)?;
            assert_eq!(Framing::Framed.addressee(&datagram), Addressee::Id(9));
            Some((datagram.cells.len(), datagram.check().err()))
        }));
        let (damaged, malformed) = (Some(Flaw::Damaged(1)), Some(Flaw::Malformed));
        assert_eq!(found, [(27, None), (4, damaged), (3, malformed), (27, None), (1, None)]);
    }
}
