//! The link gives back what ATM had and UDP lacks: a datagram belongs to one connection, comes
//! from its peer, and is never so late that its sequence numbers mislead.

mod burst;
mod framing;
mod gate;
mod key;
pub(crate) mod packet;

pub(crate) use burst::Burst;
pub(crate) use framing::{Flaw, Framing, MAX_DATAGRAM_CELLS};
pub(crate) use gate::Gate;
pub use key::Key;

use crate::cell::{Cell, fill_crcs};
use key::{DatagramKey, Tag, tags_match};
use packet::{AckBytes, Frame, Offer};

/// How far behind the newest datagram one may be. With windows of at most 4,096 cells this keeps
/// 14-bit sequence numbers unambiguous: 2 x 4,096 + 8,192 = 2^14.
const MAX_LATENESS_CELLS: u64 = 8192;

/// One side of a connection's framing.
pub(crate) struct Link {
    pub remote: Offer,
    local_id: u64,
    keys: Option<Keys>,
    cells_sent: u64,
    /// The position just past the newest datagram received.
    newest_end: u64,
}

struct Keys {
    outgoing: DatagramKey,
    incoming: DatagramKey,
}

impl Keys {
    #[inline(never)]
    fn sign(&self, position: u64, datagram: &mut [Cell]) {
        fill_crcs(&mut datagram[1..]);
        let tag = self.outgoing.tag(position, bytemuck::cast_slice(datagram));
        packet::set_tag(&mut datagram[0], tag);
        fill_crcs(&mut datagram[..1]);
    }

    #[inline(never)]
    fn vouch_for(&self, frame: &Frame, datagram: &mut [Cell]) -> bool {
        let claimed = packet::tag(&datagram[0]);
        packet::set_tag(&mut datagram[0], Tag::default());
        datagram[0].clear_crc();
        tags_match(&claimed, &self.incoming.tag(frame.position, bytemuck::cast_slice(datagram)))
    }
}

/// What the link makes of a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Admission {
    /// Newer than all before it, so no replay.
    Newest,
    /// Overtaken or repeated, but safe to read.
    Late,
    Stale,
    Unauthenticated,
}

impl Link {
    pub fn new(key: Option<&Key>, local: Offer, remote: Offer) -> Self {
        let keys = key.map(|key| Keys {
            outgoing: direction_key(key, local, remote),
            incoming: direction_key(key, remote, local),
        });
        Self { remote, local_id: local.id, keys, cells_sent: 0, newest_end: 0 }
    }

    /// Writes the link cell of each datagram in `burst`, and every checksum.
    #[inline]
    pub fn seal(&mut self, framing: &Framing, burst: &mut Burst, acks: AckBytes) {
        if framing.bare {
            return fill_crcs(burst.cells());
        }
        let per_datagram = burst.per_datagram();
        for datagram in burst.cells().chunks_mut(per_datagram) {
            self.seal_datagram(framing, datagram, acks);
        }
    }

    /// Writes the link cell at the head of `datagram`, and every checksum.
    #[inline(always)]
    pub fn seal_datagram(&mut self, framing: &Framing, datagram: &mut [Cell], acks: AckBytes) {
        let position = self.cells_sent;
        self.cells_sent += datagram.len() as u64;
        datagram[0] = Frame { to: self.remote.id, position, acks }.encode();
        datagram[0].set_header(framing.link_header);
        if let Some(keys) = &self.keys {
            keys.sign(position, datagram);
        } else {
            packet::set_tag(&mut datagram[0], sender_tag(self.local_id));
            fill_crcs(datagram);
        }
    }

    /// Judges a framed datagram whose checksums are right. This may spoil its link cell.
    #[inline]
    pub fn admit(&mut self, frame: &Frame, datagram: &mut [Cell]) -> Admission {
        let is_authentic = match &self.keys {
            Some(keys) => keys.vouch_for(frame, datagram),
            None => self.is_from_remote(datagram),
        };
        self.judge(frame, datagram.len(), is_authentic)
    }

    /// As [`Self::admit`], and leaves the datagram as it is.
    #[inline(always)]
    pub fn admit_pair(&mut self, frame: &Frame, datagram: &[Cell; 2]) -> Admission {
        let is_authentic = match &self.keys {
            Some(keys) => keys.vouch_for(frame, &mut { *datagram }),
            None => self.is_from_remote(datagram),
        };
        self.judge(frame, datagram.len(), is_authentic)
    }

    #[inline(always)]
    fn is_from_remote(&self, datagram: &[Cell]) -> bool {
        packet::tag(&datagram[0]) == sender_tag(self.remote.id)
    }

    #[inline(always)]
    fn judge(&mut self, frame: &Frame, cells: usize, is_authentic: bool) -> Admission {
        if !is_authentic {
            Admission::Unauthenticated
        } else if frame.position >= self.newest_end {
            self.newest_end = frame.position.saturating_add(cells as u64);
            Admission::Newest
        } else if self.newest_end - frame.position > MAX_LATENESS_CELLS {
            Admission::Stale
        } else {
            Admission::Late
        }
    }
}

/// Without a key, the tag field names the sender, so two set-ups that crossed cannot mix.
#[inline]
fn sender_tag(id: u64) -> Tag {
    u128::from(id).to_be_bytes()
}

fn direction_key(key: &Key, from: Offer, to: Offer) -> DatagramKey {
    let input = [from.id, from.nonce, to.id, to.nonce].map(u64::to_be_bytes);
    DatagramKey(key.derive("amcell 1 datagrams", input.as_flattened()))
}
