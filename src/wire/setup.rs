//! The cells that set a connection up, or say why there is none.

use super::cell::{Cell, HEADER_BYTES};
use super::control::{
    CHALLENGE, FIRST_AT, HELLO, JOIN, REFUSAL, RESET, SECOND_AT, TAG_AT, THIRD_AT, WELCOME, word,
};
use super::format::{BARE, FRAMED, MIN_WINDOW_CELLS};

/// The version byte of every set-up cell but a join, a welcome and the refusal of a version.
const VERSION: u8 = 1;

const DOOR_AT: usize = 27;

/// How many of a host's addresses one set-up can try, as a `choice` has three bits.
pub(crate) const MAX_CHOICES: usize = 8;

/// In a hello or a challenge, what a side can do and asks for. In a join or a welcome, what the
/// connection has. Unknown bits are kept, and the handshake never agrees to them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Features(u16);

impl Features {
    pub const NONE: Self = Self(0);
    pub const CAN_ENCRYPT: Self = Self(0b001);
    /// A build without encryption says this where traffic would have to be encrypted.
    pub const NEEDS_BUT_CANNOT_ENCRYPT: Self = Self(0b010);
    pub const ENCRYPTS: Self = Self(0b011);
    pub const IDENTIFIES: Self = Self(0b111);
    /// Only a welcome has this. It is news for the caller, and no term of the connection.
    const HAS_RINGS: u16 = 0b1000;

    /// With or without the news that the callee has the rings which the caller has brought to its door.
    pub fn with_rings(self, has_rings: bool) -> Self {
        Self(self.0 & !Self::HAS_RINGS | if has_rings { Self::HAS_RINGS } else { 0 })
    }

    pub fn has_rings(self) -> bool {
        self.0 & Self::HAS_RINGS != 0
    }

    pub fn can_encrypt(self) -> bool {
        self.0 & 0b001 != 0
    }

    pub fn encrypts(self) -> bool {
        self.0 & 0b010 != 0
    }

    pub fn identifies(self) -> bool {
        self.0 & 0b100 != 0
    }
}

/// What each side brings to a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Offer {
    /// The ID that datagrams to this side must carry.
    pub id: u64,
    /// Makes the keys of this connection differ from those of any other.
    pub nonce: u64,
    pub max_message_bytes: u32,
    /// The version of the connection's format.
    pub version: u8,
    /// The credit that each lane to this side starts with.
    pub credit: u16,
    pub features: Features,
}

impl Offer {
    /// The offer as the wire carries it. A bare link has a fixed credit and no features, and a framed
    /// one takes the room for those from the nonce.
    pub fn as_sent(self) -> Self {
        Self::from_terms(self.id, self.version, self.terms(), self.max_message_bytes)
    }

    /// The offer with the features that `theirs` has.
    pub fn answering(self, theirs: Self) -> Self {
        Self { features: theirs.features, ..self }
    }

    /// As [`Features::with_rings`].
    pub fn with_rings(self, has_rings: bool) -> Self {
        Self { features: self.features.with_rings(has_rings), ..self }
    }

    /// The eight bytes after the ID.
    fn terms(self) -> u64 {
        if self.version == BARE.version {
            return self.nonce;
        }
        u64::from(self.features.0) << 48
            | u64::from(self.credit) << 32
            | u64::from(self.nonce as u32)
    }

    fn from_terms(id: u64, version: u8, terms: u64, max_message_bytes: u32) -> Self {
        let (nonce, credit, features) = if version == BARE.version {
            (terms, MIN_WINDOW_CELLS as u16, Features::NONE)
        } else {
            (u64::from(terms as u32), (terms >> 32) as u16, Features((terms >> 48) as u16))
        };
        Self { id, nonce, max_message_bytes, version, credit, features }
    }

    /// Bytes 6 and 15-34 of the join or the welcome that has this offer.
    pub fn to_bytes(self) -> Vec<u8> {
        let id = self.id.to_be_bytes();
        let terms = self.terms().to_be_bytes();
        [&[self.version][..], &id, &terms, &self.max_message_bytes.to_be_bytes()].concat()
    }

    /// What the keys of the direction from this side to `receiver` are derived from.
    pub fn direction_to(self, receiver: Self) -> [u8; 32] {
        bytemuck::cast([self, receiver].map(|side| [side.id, side.terms()].map(u64::to_be_bytes)))
    }
}

/// Why a caller is turned away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// The refusing side speaks this version.
    Version(u8),
    KeyRequired,
    KeyUnexpected,
    WrongKey,
    Full,
    EncryptionRequired,
    CannotEncrypt,
    IdentityRequired,
    IdentityUnexpected,
    WrongServer,
    UnknownClient,
    NotAccepting,
    /// A reason of a later release, with its code.
    Other(u64),
}

/// A set-up cell. `choice` tells the caller which of the addresses it tried has answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Setup {
    Hello {
        from: u64,
        choice: u8,
        /// The version of the newest format that the caller speaks.
        newest: u8,
        features: Features,
    },
    Challenge {
        to: u64,
        cookie: u64,
        choice: u8,
        /// The version of the format that the callee would use.
        newest: u8,
        features: Features,
        /// Where a caller on the same host can offer shared memory, or 0.
        door: u64,
    },
    Join {
        cookie: u64,
        offer: Offer,
        choice: u8,
    },
    Welcome {
        to: u64,
        offer: Offer,
    },
    Refusal {
        to: u64,
        reason: Refusal,
        choice: u8,
    },
    /// The sender has no connection `id`.
    Reset {
        id: u64,
    },
    /// A hello in another version, whose first fields all versions share.
    ForeignHello {
        from: u64,
        choice: u8,
    },
}

impl Setup {
    /// The name under which the tag of a set-up cell is derived from the key.
    pub const TAG_PURPOSE: &str = "amcell 1 set-up";

    /// The bytes of a set-up cell that its tag covers.
    pub fn signed_part(cell: &Cell) -> &[u8] {
        &cell.0[HEADER_BYTES..TAG_AT]
    }

    /// Whether the cells of a Noise message follow it.
    pub fn has_noise(&self) -> bool {
        matches!(self, Self::Join { offer, .. } | Self::Welcome { offer, .. } if offer.features.encrypts())
    }

    /// The cell, still without its header, tag and checksums.
    pub fn encode(&self) -> Cell {
        let (code, choice, first, second) = match *self {
            Self::Hello { from, choice, .. } | Self::ForeignHello { from, choice } => {
                (HELLO, choice, 0, from)
            }
            Self::Challenge { to, cookie, choice, .. } => (CHALLENGE, choice, to, cookie),
            Self::Join { cookie, offer, choice } => (JOIN, choice, cookie, offer.id),
            Self::Welcome { to, offer } => (WELCOME, 0, to, offer.id),
            Self::Refusal { to, reason, choice } => (REFUSAL, choice, to, reason.code()),
            Self::Reset { id } => (RESET, 0, id, 0),
        };
        let version = match self {
            Self::Join { offer, .. } | Self::Welcome { offer, .. } => offer.version,
            Self::Refusal { reason: Refusal::Version(version), .. } => *version,
            _ => VERSION,
        };
        let mut cell = Cell::control(choice << 3 | code, version);
        cell.put(FIRST_AT, first.to_be_bytes());
        cell.put(SECOND_AT, second.to_be_bytes());
        match *self {
            Self::Join { offer, .. } | Self::Welcome { offer, .. } => {
                cell.put(THIRD_AT, offer.terms().to_be_bytes());
                cell.put(THIRD_AT + 8, offer.max_message_bytes.to_be_bytes());
            }
            // A bare link sends zero here.
            Self::Hello { newest, features, .. } | Self::Challenge { newest, features, .. }
                if newest > VERSION =>
            {
                cell.put(THIRD_AT, [newest]);
                cell.put(THIRD_AT + 1, features.0.to_be_bytes());
            }
            _ => {}
        }
        if let Self::Challenge { door, .. } = *self {
            cell.put(DOOR_AT, door.to_be_bytes());
        }
        cell
    }

    pub fn decode(cell: &Cell) -> Option<Self> {
        let (code, version) = cell.control_fields()?;
        let choice = code >> 3;
        let first = word(cell, FIRST_AT);
        let second = word(cell, SECOND_AT);
        let max_message_bytes = u32::from_be_bytes(cell.field(THIRD_AT + 8));
        let offer = Offer::from_terms(second, version, word(cell, THIRD_AT), max_message_bytes);
        let is_known = (VERSION..=FRAMED.version).contains(&version);
        let newest = cell.0[THIRD_AT].max(VERSION);
        let bits = if newest > VERSION { u16::from_be_bytes(cell.field(THIRD_AT + 1)) } else { 0 };
        let features = Features(bits);
        let refusal = |reason| Self::Refusal { to: first, reason, choice };
        Some(match (code & 7, version == VERSION) {
            (HELLO, true) => Self::Hello { from: second, choice, newest, features },
            (HELLO, false) => Self::ForeignHello { from: second, choice },
            (CHALLENGE, true) => {
                let door = word(cell, DOOR_AT);
                Self::Challenge { to: first, cookie: second, choice, newest, features, door }
            }
            (JOIN, _) if is_known => Self::Join { cookie: first, offer, choice },
            (WELCOME, _) if is_known => Self::Welcome { to: first, offer },
            (REFUSAL, true) => refusal(Refusal::from_code(second)),
            (REFUSAL, false) => refusal(Refusal::Version(version)),
            (RESET, true) => Self::Reset { id: first },
            _ => return None,
        })
    }
}

impl Refusal {
    /// In the order of their codes, from 1.
    const CODED: [Self; 11] = [
        Self::KeyRequired,
        Self::KeyUnexpected,
        Self::WrongKey,
        Self::Full,
        Self::EncryptionRequired,
        Self::CannotEncrypt,
        Self::IdentityRequired,
        Self::IdentityUnexpected,
        Self::WrongServer,
        Self::UnknownClient,
        Self::NotAccepting,
    ];

    fn code(self) -> u64 {
        match self {
            Self::Version(_) => 0,
            Self::Other(code) => code,
            _ => 1 + Self::CODED.iter().position(|&it| it == self).expect("it has a code") as u64,
        }
    }

    /// The reason in a refusal whose version byte is 1.
    fn from_code(code: u64) -> Self {
        let mut known = [Self::Version(VERSION)].into_iter().chain(Self::CODED);
        known.find(|reason| reason.code() == code).unwrap_or(Self::Other(code))
    }
}
