//! The five-byte ATM UNI header.

use std::fmt;

use crc::{CRC_8_I_432_1, Crc};

use super::HEADER_BYTES;

static HEC: Crc<u8> = Crc::<u8>::new(&CRC_8_I_432_1);

/// The header error check of ITU-T I.432.1 over a header's first four bytes.
pub fn hec(header: [u8; 4]) -> u8 {
    HEC.checksum(&header)
}

/// The VPI and VCI that name an ATM virtual circuit. Shown as `VPI/VCI`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct VirtualCircuit {
    /// Virtual path identifier.
    pub vpi: u8,
    /// Virtual channel identifier. ATM reserves those below 32.
    pub vci: u16,
}

impl VirtualCircuit {
    /// The circuit `vpi/vci`.
    pub const fn new(vpi: u8, vci: u16) -> Self {
        Self { vpi, vci }
    }
}

impl fmt::Display for VirtualCircuit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.vpi, self.vci)
    }
}

/// The fields of an ATM UNI header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Header {
    /// Generic flow control, 4 bits. amcell sends 0.
    pub gfc: u8,
    /// The circuit that the cell travels on.
    pub circuit: VirtualCircuit,
    /// Payload type, 3 bits. Values from 4 up mark the network's own cells.
    pub pt: u8,
    /// Cell loss priority.
    pub clp: bool,
}

impl Header {
    /// The header of a user cell on `circuit`.
    pub const fn new(circuit: VirtualCircuit) -> Self {
        Self { gfc: 0, circuit, pt: 0, clp: false }
    }

    /// Reads a header, without checking its HEC.
    pub fn from_bytes([a, b, c, d, _]: [u8; HEADER_BYTES]) -> Self {
        let word = u32::from_be_bytes([a, b, c, d]);
        Self {
            gfc: (word >> 28) as u8,
            circuit: VirtualCircuit::new((word >> 20) as u8, (word >> 4) as u16),
            pt: (word >> 1) as u8 & 7,
            clp: word & 1 == 1,
        }
    }

    /// The five bytes, HEC included. Bits beyond a field's width are dropped.
    pub const fn to_bytes(self) -> [u8; HEADER_BYTES] {
        let word = ((self.gfc & 15) as u32) << 28
            | (self.circuit.vpi as u32) << 20
            | (self.circuit.vci as u32) << 4
            | ((self.pt & 7) as u32) << 1
            | self.clp as u32;
        let [a, b, c, d] = word.to_be_bytes();
        [a, b, c, d, HEC.checksum(&[a, b, c, d])]
    }
}
