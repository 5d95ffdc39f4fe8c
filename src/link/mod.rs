//! The link gives back what ATM had and UDP lacks: a datagram belongs to one connection, comes
//! from its peer, and is never so late that its sequence numbers mislead.

mod burst;
mod framing;
mod gate;
mod key;
pub(crate) mod packet;

pub(crate) use burst::Burst;
pub(crate) use framing::{Flaw, Framing, MAX_CARRIED_CELLS};
pub(crate) use gate::Gate;
pub use key::{Key, ParseKeyError};

use crate::cell::{Cell, HeaderBytes, seal_pair};
use key::{DatagramKey, Tag, tags_match};
use packet::{AckBytes, Frame, Offer};

/// How far behind the newest datagram one may be. With windows of at most 4,096 cells this keeps
/// 14-bit sequence numbers unambiguous: 2 x 4,096 + 8,192 = 2^14.
const MAX_LATENESS_CELLS: u64 = 8192;

/// One side of a connection's framing.
pub(crate) struct Link {
    pub remote: Offer,
    local_id: u64,
    keys: Option<Box<Keys>>,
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
    fn sign(&mut self, frame: &Frame, header: HeaderBytes, datagram: &mut [Cell]) {
        datagram[0] = frame.encode(Tag::default());
        datagram[0].put(0, header);
        let tag = self.outgoing.tag(frame.position, bytemuck::cast_slice(datagram));
        datagram[0].seal_from(&frame.encode(tag), header, 0);
    }

    #[inline(never)]
    fn vouch_for(&mut self, frame: &Frame, datagram: &mut [Cell]) -> bool {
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
        let keys = key.map(|key| {
            Box::new(Keys {
                outgoing: direction_key(key, local, remote),
                incoming: direction_key(key, remote, local),
            })
        });
        Self { remote, local_id: local.id, keys, cells_sent: 0, newest_end: 0 }
    }

    /// Writes the link cell of each datagram in `burst`.
    #[inline]
    pub fn seal(&mut self, framing: &Framing, burst: &mut Burst, acks: AckBytes) {
        if framing.bare {
            return;
        }
        let per_datagram = burst.per_datagram();
        for datagram in burst.cells().chunks_mut(per_datagram) {
            self.seal_datagram(framing, datagram, acks);
        }
    }

    /// Makes `datagram` one that carries only `cell`, as number `sequence` of its lane.
    #[inline(always)]
    pub fn seal_lone(
        &mut self,
        framing: &Framing,
        datagram: &mut [Cell; 2],
        cell: &Cell,
        sequence: u16,
        acks: AckBytes,
    ) {
        if self.keys.is_some() {
            datagram[1].seal_from(cell, framing.data_header, sequence);
            return self.seal_datagram(framing, datagram, acks);
        }
        let link = self.next_frame(datagram.len(), acks).encode(sender_tag(self.local_id));
        seal_pair(datagram, [&link, cell], [framing.link_header, framing.data_header], sequence);
    }

    #[inline(always)]
    fn next_frame(&mut self, cells: usize, acks: AckBytes) -> Frame {
        let position = self.cells_sent;
        self.cells_sent += cells as u64;
        Frame { to: self.remote.id, position, acks }
    }

    /// Writes the link cell at the head of `datagram`, whose other cells are sealed.
    #[inline(always)]
    fn seal_datagram(&mut self, framing: &Framing, datagram: &mut [Cell], acks: AckBytes) {
        let frame = self.next_frame(datagram.len(), acks);
        match &mut self.keys {
            Some(keys) => keys.sign(&frame, framing.link_header, datagram),
            None => datagram[0].seal_from(
                &frame.encode(sender_tag(self.local_id)),
                framing.link_header,
                0,
            ),
        }
    }

    /// Uses a moment's wait to start on the tags of the next datagram each way.
    #[inline]
    pub fn prepare(&mut self) {
        if let Some(keys) = &mut self.keys {
            keys.outgoing.prepare(self.cells_sent);
            keys.incoming.prepare(self.newest_end);
        }
    }

    /// Judges a framed datagram whose checksums are right. This may spoil its link cell.
    #[inline]
    pub fn admit(&mut self, frame: &Frame, datagram: &mut [Cell]) -> Admission {
        let is_authentic = match &mut self.keys {
            Some(keys) => keys.vouch_for(frame, datagram),
            None => self.is_from_remote(datagram),
        };
        self.judge(frame, datagram.len(), is_authentic)
    }

    /// As [`Self::admit`], and leaves the datagram as it is.
    #[inline(always)]
    pub fn admit_pair(&mut self, frame: &Frame, datagram: &[Cell; 2]) -> Admission {
        let is_authentic = match &mut self.keys {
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
    DatagramKey::new(key, input.as_flattened())
}
