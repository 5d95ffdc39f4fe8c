//! What a sender says of the bytes that it holds ready.

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned, try_pod_read_unaligned};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Offer {
    pub(super) id: u32,
    pub bytes: usize,
    pub(super) source: Option<Source>,
}

/// Where a neighbour finds the bytes.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Source {
    pub process: u64,
    pub address: u64,
    /// The word at `ticket_address` has this random value for as long as the bytes may be read.
    pub ticket: u64,
    pub ticket_address: u64,
}

impl Offer {
    /// Without a source, an offer fits in one cell beside a header of 28 bytes. It has one only if messages
    /// can be this long.
    pub(super) const MIN_MESSAGE_BYTES_FOR_SOURCE: usize = 40 + size_of::<Source>();

    pub fn encode(self) -> Vec<u8> {
        let source = self.source.as_ref().map_or(&[][..], bytes_of);
        [&self.id.to_ne_bytes()[..], &(self.bytes as u64).to_ne_bytes(), source].concat()
    }

    pub fn decode(encoded: &[u8]) -> Option<Self> {
        let (id, rest) = encoded.split_at_checked(4)?;
        let (bytes, source) = rest.split_at_checked(8)?;
        Some(Self {
            id: pod_read_unaligned(id),
            bytes: pod_read_unaligned::<u64>(bytes).try_into().ok()?,
            source: try_pod_read_unaligned(source).ok(),
        })
    }
}
