//! The layout of link cells: the one that heads each datagram, and those that set a link up.

use super::key::Tag;
use crate::cell::Cell;

/// The wire format that this build speaks.
pub(crate) const VERSION: u8 = 1;

// The low three bits of a control cell's code. The other three hold a set-up's `choice`.
const FRAME: u8 = 0;
const HELLO: u8 = 1;
const CHALLENGE: u8 = 2;
const JOIN: u8 = 3;
const WELCOME: u8 = 4;
const REFUSAL: u8 = 5;
const RESET: u8 = 6;
/// Taken by the circuit's status cell.
pub(crate) const STATUS: u8 = 7;

/// How many of a host's addresses one set-up can try.
pub(crate) const MAX_CHOICES: usize = 8;

const FIRST: usize = 7;
const SECOND: usize = 15;
const EXTRA: usize = 23;
const TAG: usize = 35;

/// The circuit's acknowledgements, which the link carries without reading them.
pub(crate) type AckBytes = [u8; 12];

/// The cell at the head of each framed datagram.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Frame {
    /// The connection ID that the receiver chose.
    pub to: u64,
    /// How many cells of any kind were sent before this one.
    pub position: u64,
    pub acks: AckBytes,
}

impl Frame {
    #[inline(always)]
    pub fn encode(&self, tag: Tag) -> Cell {
        let mut cell = Cell::control(FRAME, VERSION);
        cell.put(FIRST, self.to.to_be_bytes());
        cell.put(SECOND, self.position.to_be_bytes());
        cell.put(EXTRA, self.acks);
        set_tag(&mut cell, tag);
        cell
    }

    #[inline]
    pub fn decode(cell: &Cell) -> Option<Self> {
        (cell.control_fields()? == (FRAME, VERSION)).then(|| Self {
            to: word(cell, FIRST),
            position: word(cell, SECOND),
            acks: cell.field(EXTRA),
        })
    }
}

/// What each side brings to a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Offer {
    /// The ID that datagrams to this side must carry.
    pub id: u64,
    pub nonce: u64,
    pub max_message_bytes: u32,
}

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
        cell.put(FIRST, first.to_be_bytes());
        cell.put(SECOND, second.to_be_bytes());
        if let Self::Join { offer, .. } | Self::Welcome { offer, .. } = self {
            cell.put(EXTRA, offer.nonce.to_be_bytes());
            cell.put(EXTRA + 8, offer.max_message_bytes.to_be_bytes());
        }
        cell
    }

    pub fn decode(cell: &Cell) -> Option<Self> {
        let (code, version) = cell.control_fields()?;
        let choice = code >> 3;
        let (first, second) = (word(cell, FIRST), word(cell, SECOND));
        let offer = Offer {
            id: second,
            nonce: word(cell, EXTRA),
            max_message_bytes: u32::from_be_bytes(cell.field(EXTRA + 8)),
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

#[inline]
fn word(cell: &Cell, at: usize) -> u64 {
    u64::from_be_bytes(cell.field(at))
}

/// The bytes of a set-up cell that its tag covers.
pub(super) fn signed_part(cell: &Cell) -> &[u8] {
    &cell.0[crate::cell::HEADER_BYTES..TAG]
}

#[inline]
pub(super) fn tag(cell: &Cell) -> Tag {
    cell.field(TAG)
}

#[inline]
pub(super) fn set_tag(cell: &mut Cell, tag: Tag) {
    cell.put(TAG, tag);
}
