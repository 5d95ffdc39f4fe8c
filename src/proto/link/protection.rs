//! The tag in a link cell, which shows that the datagram comes from the connection's peer, and the
//! encryption that can come with it.

use aegis::aegis128l::Aegis128LMac;
use aegis::aegis128x2::Aegis128X2Mac;
use zeroize::Zeroizing;

use super::cipher::Cipher;
use crate::key::Secret;
use crate::wire::cell::{Cell, seal_pair};
use crate::wire::{self, Framing, LinkCell, MAX_SHORT_MAC_BYTES, Offer, Packed, Tag};

/// The names under which the keys of the MACs for short and for long datagrams are derived.
const MAC_PURPOSES: [&str; 2] = ["amcell 2 short datagrams", "amcell 2 long datagrams"];

pub(super) enum Protection {
    /// The tag is the sender's connection ID, which someone off the path would have to guess.
    SenderId { local: u64, remote: u64 },
    /// The tag is a MAC of the whole datagram.
    Mac(Box<Macs>),
    /// The cells are encrypted, and the tag is the cipher's.
    Encrypted(Box<Ciphers>),
}

pub(super) struct Ciphers {
    outgoing: Cipher,
    incoming: Cipher,
}

/// What a link's protection is made from.
pub(in crate::proto) enum Keying<'a> {
    None,
    Shared(&'a Secret),
    /// The secrets of the directions to and from the peer, and the bits of an epoch.
    Exchanged([Secret; 2], u32),
}

pub(super) struct Macs {
    outgoing: DirectionMac,
    incoming: DirectionMac,
}

impl Protection {
    pub fn new(keying: Keying<'_>, local: Offer, remote: Offer) -> Self {
        let key = match keying {
            Keying::None => return Self::SenderId { local: local.id, remote: remote.id },
            Keying::Shared(key) => key,
            Keying::Exchanged(secrets, epoch_bits) => {
                let [outgoing, incoming] = secrets.map(|secret| Cipher::new(secret, epoch_bits));
                return Self::Encrypted(Box::new(Ciphers { outgoing, incoming }));
            }
        };
        Self::Mac(Box::new(Macs {
            outgoing: DirectionMac::new(key, &local.direction_to(remote)),
            incoming: DirectionMac::new(key, &remote.direction_to(local)),
        }))
    }

    /// Writes `link_cell` at the head of `datagram`, whose other cells are sealed, or else `packed`.
    #[inline(always)]
    pub fn seal(&mut self, link_cell: &LinkCell, datagram: &mut [Cell], packed: Packed<'_>) {
        match self {
            Self::SenderId { local, .. } => {
                let tagged = link_cell.encode(link_cell.plain_tag(*local));
                datagram[0].seal_from(&tagged, Framing::LINK_HEADER, 0);
            }
            Self::Mac(macs) => macs.outgoing.sign(link_cell, datagram),
            Self::Encrypted(ciphers) => ciphers.outgoing.seal(link_cell, datagram, packed),
        }
    }

    /// As [`Self::seal`], and seals `cell` as the datagram's only other one.
    #[inline(always)]
    pub fn seal_one(
        &mut self,
        link_cell: &LinkCell,
        datagram: &mut [Cell; 2],
        cell: &Cell,
        sequence: u16,
    ) {
        let header = Framing::data_header(link_cell.lanes.channel);
        match self {
            Self::SenderId { local, .. } => {
                // This tag does not depend on the other cell, so both CRCs can be computed at once.
                let tagged = link_cell.encode(link_cell.plain_tag(*local));
                seal_pair(datagram, [&tagged, cell], [Framing::LINK_HEADER, header], sequence);
            }
            Self::Mac(macs) => {
                datagram[1].seal_from(cell, header, sequence);
                macs.outgoing.sign(link_cell, datagram);
            }
            Self::Encrypted(ciphers) => {
                let mut packed = Packed { hidden: &mut [[0; _]], bits: &mut [0] };
                packed.fill(std::slice::from_ref(cell), sequence);
                ciphers.outgoing.seal(link_cell, datagram, packed);
            }
        }
    }

    /// Whether the tag is right. If so, an encrypted datagram is decrypted.
    #[inline(always)]
    pub fn is_authentic(&mut self, link_cell: &LinkCell, datagram: &mut [Cell]) -> bool {
        match self {
            Self::SenderId { remote, .. } => {
                wire::tag(&datagram[0]) == link_cell.plain_tag(*remote)
            }
            Self::Mac(macs) => macs.incoming.verify(link_cell.position, datagram),
            Self::Encrypted(ciphers) => ciphers.incoming.open(link_cell, datagram),
        }
    }

    /// Starts on the tags of short datagrams at these positions, to have less to do when they come.
    #[inline]
    pub fn prepare(&mut self, outgoing: u64, incoming: u64) {
        if let Self::Mac(macs) = self {
            macs.outgoing.prepare(outgoing);
            macs.incoming.prepare(incoming);
        }
    }
}

/// The AEGIS MACs of one direction of one connection.
struct DirectionMac {
    /// AEGIS-128L is for short datagrams. AEGIS-128X2 starts more slowly, and then runs twice as
    /// wide.
    short_key: Zeroizing<[u8; 16]>,
    long_key: Zeroizing<[u8; 16]>,
    /// A short datagram's MAC that has been started ahead of time, and the position that it is for.
    prepared: Option<(u64, Aegis128LMac<16>)>,
}

impl DirectionMac {
    fn new(key: &Secret, direction: &[u8]) -> Self {
        let [short_key, long_key] =
            MAC_PURPOSES.map(|name| Zeroizing::new(key.derive(name, direction)));
        Self { short_key, long_key, prepared: None }
    }

    /// The MAC covers the datagram with zeros in place of the tag and of the link cell's CRC-10.
    #[inline(never)]
    fn sign(&mut self, link_cell: &LinkCell, datagram: &mut [Cell]) {
        datagram[0] = link_cell.encode(Tag::default());
        datagram[0].put(0, Framing::LINK_HEADER);
        let tag = self.tag(link_cell.position, bytemuck::cast_slice(datagram));
        datagram[0].seal_from(&link_cell.encode(tag), Framing::LINK_HEADER, 0);
    }

    #[inline(never)]
    fn verify(&mut self, position: u64, datagram: &mut [Cell]) -> bool {
        let as_received = datagram[0];
        wire::set_tag(&mut datagram[0], Tag::default());
        datagram[0].clear_crc();
        let expected = self.tag(position, bytemuck::cast_slice(datagram));
        datagram[0] = as_received;
        constant_time_eq::constant_time_eq_16(&wire::tag(&as_received), &expected)
    }

    /// The nonce is the `position`, which no two datagrams under one key share.
    #[inline]
    fn tag(&mut self, position: u64, datagram: &[u8]) -> Tag {
        if datagram.len() > MAX_SHORT_MAC_BYTES {
            let mut mac = Aegis128X2Mac::<16>::new_with_nonce(&self.long_key, &nonce(position));
            mac.update(datagram);
            return mac.finalize();
        }
        if !self.is_prepared_for(position) {
            let mut mac = self.start(position);
            mac.update(datagram);
            return mac.finalize();
        }
        // The state is large, so it takes the datagram in before it is moved out.
        self.prepared.iter_mut().for_each(|(_, mac)| mac.update(datagram));
        self.prepared.take().map(|(_, mac)| mac.finalize()).expect("it was there just now")
    }

    /// Does the part of [`Self::tag`] that needs no datagram, which is a third of a short one's.
    fn prepare(&mut self, position: u64) {
        if !self.is_prepared_for(position) {
            self.prepared = Some((position, self.start(position)));
        }
    }

    #[inline(always)]
    fn is_prepared_for(&self, position: u64) -> bool {
        self.prepared.as_ref().is_some_and(|(expected, _)| *expected == position)
    }

    #[inline(always)]
    fn start(&self, position: u64) -> Aegis128LMac<16> {
        Aegis128LMac::new_with_nonce(&self.short_key, &nonce(position))
    }
}

impl Drop for DirectionMac {
    /// A started MAC gives its key away and does not wipe itself, so a blank one is written over it.
    fn drop(&mut self) {
        self.prepared = Some((0, Aegis128LMac::new(&[0; 16])));
        std::hint::black_box(&mut self.prepared);
    }
}

fn nonce(position: u64) -> [u8; 16] {
    u128::from(position).to_be_bytes()
}
