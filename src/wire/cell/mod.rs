//! The 53-byte cell: its fields, its ATM header check and its AAL3/4 CRC-10.
//!
//! | bytes | field |
//! |---|---|
//! | 0-4 | ATM UNI [`Header`] with its HEC |
//! | 5-6 | flow control: 2 bits of [`Kind`], 14 of sequence number |
//! | 7-10 | handler ID |
//! | 11-50 | payload |
//! | 51-52 | 6-bit length indicator, then CRC-10 |
//!
//! ```
//! use amcell::cell::{Cell, Kind, VirtualCircuit};
//!
//! let cell = Cell::new(VirtualCircuit::new(1, 100), Kind::Request, 0, 7, b"hello")?;
//! assert_eq!(cell.as_bytes()[..5], [0x00, 0x10, 0x06, 0x40, 0x4E]);
//! assert_eq!(cell.payload(), b"hello");
//! cell.verify()?;
//! # Ok::<(), amcell::cell::CellError>(())
//! ```

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod clmul;
mod crc10;
mod header;

use std::fmt;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

pub use crc10::crc10;
pub(crate) use crc10::{
    copy_sealed, have_valid_crcs, open_bodies, seal_bodies, seal_continued, seal_pair,
};
pub use header::{Header, VirtualCircuit, hec};

/// Bytes in a cell.
pub const CELL_BYTES: usize = 53;
/// Bytes of a cell that are the user's. A message up to this size is one cell.
pub const PAYLOAD_BYTES: usize = 40;

/// Bytes in a cell's ATM header.
pub const HEADER_BYTES: usize = 5;

pub(crate) type HeaderBytes = [u8; HEADER_BYTES];
/// A cell's whole bytes between its header and its CRC-10.
pub(crate) type Body = [u8; TRAILER - HEADER_BYTES];
pub(super) const SEQUENCE_MASK: u16 = (1 << 14) - 1;

const FLOW: usize = 5;
const HANDLER: usize = 7;
const PAYLOAD: Range<usize> = 11..51;
const TRAILER: usize = 51;

/// The length indicator of a full cell whose message goes on in the next one.
const CONTINUED: u8 = 41;

/// What a cell is for: the top two bits of its flow-control field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// A request, or part of one.
    Request = 0,
    /// A reply, or part of one.
    Reply = 1,
    /// Stands in for replies: requests were handled without one, or one was refused.
    Receipt = 2,
    /// Connection set-up, framing and acknowledgement.
    Control = 3,
}

/// Why a cell cannot be made, or is not valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum CellError {
    /// The payload has this many bytes, which is more than [`PAYLOAD_BYTES`].
    #[error("a cell holds {PAYLOAD_BYTES} bytes, not {0}")]
    PayloadTooLong(usize),
    /// The header does not match its HEC.
    #[error("the header does not match its HEC")]
    BadHec,
    /// The 48 bytes after the header do not match their CRC-10.
    #[error("the contents do not match their CRC-10")]
    BadCrc,
}

/// One cell, as on the wire. Any 53 bytes are a `Cell`; [`verify`](Self::verify) checks them.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct Cell(pub(crate) [u8; CELL_BYTES]);

impl Cell {
    /// Makes a cell with both checksums. Only the low 14 bits of `sequence` are kept.
    ///
    /// # Errors
    /// [`CellError::PayloadTooLong`] for more than 40 bytes.
    pub fn new(
        circuit: VirtualCircuit,
        kind: Kind,
        sequence: u16,
        handler: u32,
        payload: &[u8],
    ) -> Result<Self, CellError> {
        if payload.len() > PAYLOAD_BYTES {
            return Err(CellError::PayloadTooLong(payload.len()));
        }
        let mut cell = Self::zeroed();
        cell.fill_last(kind, handler, payload);
        cell.set_flow(kind, sequence);
        Ok(cell.sealed(Header::new(circuit).to_bytes()))
    }

    /// Takes 53 bytes as they are.
    pub const fn from_bytes(bytes: [u8; CELL_BYTES]) -> Self {
        Self(bytes)
    }

    /// The 53 bytes.
    pub const fn as_bytes(&self) -> &[u8; CELL_BYTES] {
        &self.0
    }

    /// Checks the HEC, then the CRC-10.
    ///
    /// # Errors
    /// The first check that fails.
    pub fn verify(&self) -> Result<(), CellError> {
        if !self.has_valid_hec() {
            Err(CellError::BadHec)
        } else if !have_valid_crcs(std::slice::from_ref(self)) {
            Err(CellError::BadCrc)
        } else {
            Ok(())
        }
    }

    /// Recomputes both checksums from the other fields.
    pub fn seal(&mut self) {
        self.0[4] = hec(self.field(0));
        *self = self.sealed(self.field(0));
    }

    /// This cell with `header` and its CRC-10.
    #[inline(always)]
    pub(crate) fn sealed(&self, header: HeaderBytes) -> Self {
        let mut cell = Self::zeroed();
        cell.seal_from(self, header, 0);
        cell
    }

    /// [`copy_sealed`] for one cell.
    #[inline(always)]
    pub(crate) fn seal_from(&mut self, cell: &Self, header: HeaderBytes, sequence: u16) {
        copy_sealed(std::slice::from_mut(self), std::slice::from_ref(cell), header, sequence);
    }

    /// The ATM header's fields.
    pub fn header(&self) -> Header {
        Header::from_bytes(self.field(0))
    }

    /// What the cell is for.
    #[inline]
    pub fn kind(&self) -> Kind {
        match self.0[FLOW] >> 6 {
            0 => Kind::Request,
            1 => Kind::Reply,
            2 => Kind::Receipt,
            _ => Kind::Control,
        }
    }

    /// The cell's place in its lane, modulo 2<sup>14</sup>.
    #[inline]
    pub fn sequence(&self) -> u16 {
        self.flow() & SEQUENCE_MASK
    }

    /// The ID of the handler that the message names.
    #[inline]
    pub fn handler(&self) -> u32 {
        u32::from_be_bytes(self.field(HANDLER))
    }

    /// The 6-bit length indicator: the payload's length, or 41 when the message goes on.
    #[inline]
    pub fn length_indicator(&self) -> u8 {
        self.0[TRAILER] >> 2
    }

    /// Whether the message goes on in the next cell of the lane.
    #[inline]
    pub fn is_continued(&self) -> bool {
        self.length_indicator() == CONTINUED
    }

    /// It is 0 if the cell is continued, and has this [flow](Self::flow).
    #[inline(always)]
    pub(crate) fn departure_from_continued(&self, flow: u16) -> u16 {
        self.flow() ^ flow | u16::from(self.length_indicator() ^ CONTINUED)
    }

    /// The bytes of the payload that are in use.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        &self.0[PAYLOAD][..usize::from(self.length_indicator()).min(PAYLOAD_BYTES)]
    }

    /// Kind and sequence number together.
    #[inline]
    pub(crate) fn flow(&self) -> u16 {
        u16::from_be_bytes(self.field(FLOW))
    }

    /// The [flow](Self::flow) of a cell of the same kind that comes `places` later in the lane.
    #[inline(always)]
    pub(crate) fn flow_after(&self, places: usize) -> u16 {
        self.flow() & !SEQUENCE_MASK | self.flow().wrapping_add(places as u16) & SEQUENCE_MASK
    }

    /// All 40 bytes of the payload field. A fixed size copies faster than [`Self::payload`].
    #[inline]
    pub(crate) fn padded_payload(&self) -> [u8; PAYLOAD_BYTES] {
        self.field(PAYLOAD.start)
    }

    #[inline(always)]
    pub(crate) fn body(&self) -> Body {
        self.field(HEADER_BYTES)
    }

    /// Writes all that follows the header, with zero for the CRC-10.
    #[inline(always)]
    pub(crate) fn set_body(&mut self, body: &Body, length_indicator: u8) {
        self.put(HEADER_BYTES, *body);
        self.put(TRAILER, [length_indicator << 2, 0]);
    }

    /// A control cell whose flow-control field holds `code` and `detail` in place of a sequence.
    #[inline]
    pub(crate) fn control(code: u8, detail: u8) -> Self {
        let mut cell = Self::zeroed();
        cell.put(FLOW, [(Kind::Control as u8) << 6 | code, detail]);
        cell.0[TRAILER] = (PAYLOAD_BYTES as u8) << 2;
        cell
    }

    /// The arguments of [`Self::control`], if this is a control cell.
    #[inline]
    pub(crate) fn control_fields(&self) -> Option<(u8, u8)> {
        (self.kind() == Kind::Control).then(|| (self.0[FLOW] & 0x3F, self.0[FLOW + 1]))
    }

    /// Turns a zeroed cell into the last or only cell of a message.
    #[inline(always)]
    pub(crate) fn fill_last(&mut self, kind: Kind, handler: u32, payload: &[u8]) {
        self.0[FLOW] = (kind as u8) << 6;
        self.put(HANDLER, handler.to_be_bytes());
        copy_short(&mut self.0[PAYLOAD], payload);
        self.0[TRAILER] = (payload.len() as u8) << 2;
    }

    /// A cell with all 40 bytes in use, of which more of its message may follow.
    #[inline(always)]
    pub(crate) fn full(
        kind: Kind,
        handler: u32,
        part: &[u8; PAYLOAD_BYTES],
        is_last: bool,
    ) -> Self {
        let mut cell = Self::zeroed();
        let head = u64::from(kind as u8) << 46 | u64::from(handler);
        cell.put(PAYLOAD.start - 8, head.to_be_bytes());
        // Copied as words, the bytes stay in registers. As an array they would pass through the
        // stack.
        for (index, &word) in part.as_chunks().0.iter().enumerate() {
            cell.put(PAYLOAD.start + 8 * index, u64::from_ne_bytes(word).to_ne_bytes());
        }
        cell.put(TRAILER, [if is_last { PAYLOAD_BYTES as u8 } else { CONTINUED } << 2, 0]);
        cell
    }

    /// Whether this ends a message of `kind` for `handler`.
    #[inline(always)]
    pub(crate) fn ends(&self, kind: Kind, handler: u32) -> bool {
        self.handler() == handler
            && self.0[FLOW] >> 6 == kind as u8
            && self.length_indicator() < CONTINUED
    }

    #[inline(always)]
    pub(crate) fn has_header(&self, header: HeaderBytes) -> bool {
        Self::all_have_header(std::array::from_ref(self), header)
    }

    #[inline(always)]
    pub(crate) fn all_have_header<const N: usize>(cells: &[Self; N], header: HeaderBytes) -> bool {
        let expected = header_word(header).to_be();
        let mut differences = 0;
        for cell in cells {
            differences |= u64::from_ne_bytes(cell.field(0)) ^ expected;
        }
        u64::from_be(differences) >> 24 == 0
    }

    #[inline]
    pub(crate) fn set_flow(&mut self, kind: Kind, sequence: u16) {
        self.put(FLOW, ((kind as u16) << 14 | sequence & SEQUENCE_MASK).to_be_bytes());
    }

    pub(crate) fn has_valid_hec(&self) -> bool {
        hec(self.field(0)) == self.0[4]
    }

    #[inline]
    pub(crate) fn clear_crc(&mut self) {
        self.put(TRAILER, [self.0[TRAILER] & 0xFC, 0]);
    }

    #[inline]
    pub(crate) fn field<const N: usize>(&self, at: usize) -> [u8; N] {
        let mut bytes = [0; N];
        bytes.copy_from_slice(&self.0[at..at + N]);
        bytes
    }

    #[inline]
    pub(crate) fn put<const N: usize>(&mut self, at: usize, bytes: [u8; N]) {
        self.0[at..at + N].copy_from_slice(&bytes);
    }
}

/// Copies up to 40 bytes with no loop and no call.
///
/// The caller has often just written `from`, and a load that spans several recent stores must wait
/// for all of them. So no load here is wider than a word, and none that is unaligned reaches back
/// into the first word.
#[inline(always)]
fn copy_short(to: &mut [u8], from: &[u8]) {
    #[inline(always)]
    fn both_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
        let last = from.len() - N;
        to[..N].copy_from_slice(&from[..N]);
        to[last..from.len()].copy_from_slice(&from[last..]);
    }
    #[inline(always)]
    fn part_of_word(to: &mut [u8], from: &[u8]) {
        match from.len() {
            0 => {}
            4.. => both_ends::<4>(to, from),
            length => {
                to[length / 2] = from[length / 2];
                both_ends::<1>(to, from);
            }
        }
    }
    let to = &mut to[..from.len()];
    match from.len() {
        ..8 => part_of_word(to, from),
        8..16 => {
            to[..8].copy_from_slice(&from[..8]);
            part_of_word(&mut to[8..], &from[8..]);
        }
        _ => {
            both_ends::<8>(to, from);
            for at in [8, 16, 24] {
                if let Some(word) = from.get(at..at + 8) {
                    to[at..at + 8].copy_from_slice(word);
                }
            }
        }
    }
}

/// A header as the top of a cell's first eight bytes.
#[inline(always)]
fn header_word([a, b, c, d, hec]: HeaderBytes) -> u64 {
    u64::from_be_bytes([a, b, c, d, hec, 0, 0, 0])
}

impl fmt::Debug for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cell")
            .field("circuit", &self.header().circuit)
            .field("kind", &self.kind())
            .field("sequence", &self.sequence())
            .field("handler", &self.handler())
            .field("payload", &self.payload())
            .finish()
    }
}
