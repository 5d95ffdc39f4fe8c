//! The cells that set a connection up, or say why there is none.

use super::cell::{Cell, HEADER_BYTES};
use super::control::{
    CHALLENGE, FIRST_AT, HELLO, JOIN, REFUSAL, RESET, SECOND_AT, TAG_AT, THIRD_AT, WELCOME, word,
};
use super::format::FORMAT_1;

/// The version byte of every set-up cell.
const VERSION: u8 = FORMAT_1.version;

/// How many of a host's addresses one set-up can try, as a `choice` has three bits.
pub(crate) const MAX_CHOICES: usize = 8;

/// What each side brings to a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Offer {
    /// The ID that datagrams to this side must carry.
    pub id: u64,
    /// Makes the keys of this connection differ from those of any other.
    pub nonce: u64,
    pub max_message_bytes: u32,
}

impl Offer {
    /// What the keys of the direction from this side to `receiver` are derived from.
    pub fn direction_to(self, receiver: Self) -> [u8; 32] {
        bytemuck::cast([self.id, self.nonce, receiver.id, receiver.nonce].map(u64::to_be_bytes))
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
}

/// A set-up cell. `choice` tells the caller which of the addresses it tried has answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Setup {
    Hello {
        from: u64,
        choice: u8,
    },
    Challenge {
        to: u64,
        cookie: u64,
        choice: u8,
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

    /// The cell, still without its header, tag and checksums.
    pub fn encode(&self) -> Cell {
        let (code, choice, first, second) = match *self {
            Self::Hello { from, choice } | Self::ForeignHello { from, choice } => {
                (HELLO, choice, 0, from)
            }
            Self::Challenge { to, cookie, choice } => (CHALLENGE, choice, to, cookie),
            Self::Join { cookie, offer, choice } => (JOIN, choice, cookie, offer.id),
            Self::Welcome { to, offer } => (WELCOME, 0, to, offer.id),
            Self::Refusal { to, reason, choice } => (REFUSAL, choice, to, reason.code()),
            Self::Reset { id } => (RESET, 0, id, 0),
        };
        let mut cell = Cell::control(choice << 3 | code, VERSION);
        cell.put(FIRST_AT, first.to_be_bytes());
        cell.put(SECOND_AT, second.to_be_bytes());
        if let Self::Join { offer, .. } | Self::Welcome { offer, .. } = self {
            cell.put(THIRD_AT, offer.nonce.to_be_bytes());
            cell.put(THIRD_AT + 8, offer.max_message_bytes.to_be_bytes());
        }
        cell
    }

    pub fn decode(cell: &Cell) -> Option<Self> {
        let (code, version) = cell.control_fields()?;
        let choice = code >> 3;
        let (first, second) = (word(cell, FIRST_AT), word(cell, SECOND_AT));
        let offer = Offer {
            id: second,
            nonce: word(cell, THIRD_AT),
            max_message_bytes: u32::from_be_bytes(cell.field(THIRD_AT + 8)),
        };
        let refusal = |reason| Self::Refusal { to: first, reason, choice };
        Some(match (code & 7, version == VERSION) {
            (HELLO, true) => Self::Hello { from: second, choice },
            (HELLO, false) => Self::ForeignHello { from: second, choice },
            (CHALLENGE, true) => Self::Challenge { to: first, cookie: second, choice },
            (JOIN, true) => Self::Join { cookie: first, offer, choice },
            (WELCOME, true) => Self::Welcome { to: first, offer },
            (REFUSAL, true) => refusal(Refusal::from_code(second)?),
            (REFUSAL, false) => refusal(Refusal::Version(version)),
            (RESET, true) => Self::Reset { id: first },
            _ => return None,
        })
    }
}

impl Refusal {
    fn code(self) -> u64 {
        match self {
            Self::Version(_) => 0,
            Self::KeyRequired => 1,
            Self::KeyUnexpected => 2,
            Self::WrongKey => 3,
            Self::Full => 4,
        }
    }

    fn from_code(code: u64) -> Option<Self> {
        [Self::KeyRequired, Self::KeyUnexpected, Self::WrongKey, Self::Full]
            .into_iter()
            .find(|reason| reason.code() == code)
    }
}
