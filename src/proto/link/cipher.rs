//! The encryption of one direction of one connection, with AEGIS (draft-irtf-cfrg-aegis-aead).

use aegis::aegis128l::Aegis128L;
use aegis::aegis128x2::Aegis128X2;
use zeroize::Zeroizing;

use crate::key::Secret;
use crate::wire::cell::{Cell, seal_bodies};
use crate::wire::{
    self, Framing, LinkCell, MAX_CARRIED_CELLS, MAX_SHORT_MAC_BYTES, Packed, Readable, Tag,
};

const PURPOSE: &str = "amcell 2 encrypted datagrams";

pub(super) struct Cipher {
    /// What the handshake has given this direction. The keys of each epoch are derived from it.
    secret: Secret,
    /// An epoch has 2 to the power of this many positions.
    epoch_bits: u32,
    keys: Keys,
}

struct Keys {
    epoch: u64,
    /// A key for short datagrams, one for long ones, and 8 bytes that start each nonce. Those keep
    /// an attack on many connections at once from being easier than one on a single connection.
    bytes: Zeroizing<[u8; 40]>,
}

impl Keys {
    #[cold]
    fn of(secret: &Secret, epoch: u64) -> Self {
        Self { epoch, bytes: Zeroizing::new(secret.derive(PURPOSE, &epoch.to_be_bytes())) }
    }

    /// The key and the nonce of a datagram, and whether it is long. AEGIS-128X2 starts more slowly
    /// than AEGIS-128L, and then runs twice as wide.
    #[inline(always)]
    fn for_datagram(&self, position: u64, datagram: &[Cell]) -> (&[u8; 16], [u8; 16], bool) {
        let is_long = size_of_val(datagram) > MAX_SHORT_MAC_BYTES;
        let (keys, salt) = self.bytes.as_chunks();
        let salt = bytemuck::pod_read_unaligned(salt);
        (&keys[usize::from(is_long)], bytemuck::cast([salt, position.to_be_bytes()]), is_long)
    }
}

impl Cipher {
    pub fn new(secret: Secret, epoch_bits: u32) -> Self {
        Self { keys: Keys::of(&secret, 0), secret, epoch_bits }
    }

    /// Makes `datagram` of `link_cell` and the `packed` cells, encrypted. Its position is the nonce,
    /// which no two datagrams share.
    #[inline(never)]
    pub fn seal(&mut self, link_cell: &LinkCell, datagram: &mut [Cell], packed: Packed<'_>) {
        let epoch = link_cell.position >> self.epoch_bits;
        if epoch != self.keys.epoch {
            self.keys = Keys::of(&self.secret, epoch);
        }
        let (key, nonce, is_long) = self.keys.for_datagram(link_cell.position, datagram);
        let Packed { hidden, bits } = packed;
        let mut readable = Readable::new(&link_cell.encode(Tag::default()));
        readable.bits(bits.len()).copy_from_slice(bits);
        let bytes = hidden.as_flattened_mut();
        let readable = readable.bytes(bits.len());
        let tag = match is_long {
            true => Aegis128X2::<16>::new(key, &nonce).encrypt_in_place(bytes, readable),
            false => Aegis128L::<16>::new(key, &nonce).encrypt_in_place(bytes, readable),
        };
        let header = Framing::data_header(link_cell.lanes.channel);
        seal_bodies(&mut datagram[1..], hidden, bits, header);
        datagram[0].seal_from(&link_cell.encode(tag), Framing::LINK_HEADER, 0);
    }

    /// Decrypts the cells after the first, which says `link_cell`. If the datagram is damaged or not
    /// authentic, this returns false, and the cells stay as they are.
    #[inline(never)]
    pub fn open(&mut self, link_cell: &LinkCell, datagram: &mut [Cell]) -> bool {
        if datagram.len() > 1 + MAX_CARRIED_CELLS {
            return false;
        }
        let epoch = link_cell.position >> self.epoch_bits;
        let other = (epoch != self.keys.epoch).then(|| Keys::of(&self.secret, epoch));
        let keys = other.as_ref().unwrap_or(&self.keys);
        let (key, nonce, is_long) = keys.for_datagram(link_cell.position, datagram);
        let (first, cells) = datagram.split_first_mut().expect("it has a link cell");
        let tag = &wire::tag(first);
        let is_authentic = wire::decrypt_cells(first, cells, |hidden, readable| {
            match is_long {
                true => Aegis128X2::<16>::new(key, &nonce).decrypt_in_place(hidden, tag, readable),
                false => Aegis128L::<16>::new(key, &nonce).decrypt_in_place(hidden, tag, readable),
            }
            .is_ok()
        });
        if let Some(newer) = other.filter(|it| is_authentic && it.epoch > self.keys.epoch) {
            self.keys = newer;
        }
        is_authentic
    }
}
