//! Handles to connections, and why connections end.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering};

/// One connection of one endpoint.
///
/// A handle is never reused: after a reconnection the same remote program is a new `Peer`, and
/// calls with the old one fail.
#[derive(Clone, Copy, Debug, Eq, PartialOrd, Ord)]
pub struct Peer {
    serial: u64,
    slot: u32,
}

/// No two handles share a serial number.
impl PartialEq for Peer {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.serial == other.serial
    }
}

impl Hash for Peer {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.serial.hash(hasher);
    }
}

impl Peer {
    pub(crate) fn new(slot: usize) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        Self { serial: SERIAL.fetch_add(1, Ordering::Relaxed), slot: slot as u32 }
    }

    /// A small number that no other current peer of the endpoint has, for indexing a table.
    /// It is reused after the peer has [disconnected](crate::Event::Disconnected).
    #[inline]
    pub fn index(self) -> usize {
        self.slot as usize
    }
}

/// Why a connection ended, or could not be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cause {
    /// One side closed the connection, or dropped its endpoint.
    Closed,
    /// Nothing listens on the peer's port.
    PortClosed,
    /// The network has no way to the peer.
    Unreachable,
    /// Nothing was heard for the [peer timeout](crate::Builder::peer_timeout).
    Silent,
    /// The program at the peer's address does not know this connection.
    Restarted,
    /// The two sides speak different wire formats.
    #[non_exhaustive]
    VersionMismatch {
        /// This side's version.
        ours: u8,
        /// The peer's version.
        theirs: u8,
    },
    /// The peer has a key, and this side has none.
    KeyRequired,
    /// This side has a key, and the peer has none.
    KeyUnexpected,
    /// The two sides have different keys.
    WrongKey,
    /// An endpoint is at its [limit of peers](crate::Builder::max_peers).
    TooManyPeers,
    /// The peer sent something that no correct endpoint sends.
    ProtocolViolation,
    /// The handle is another endpoint's, or its connection ended long ago.
    Unknown,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Closed => "the connection was closed",
            Self::PortClosed => "the peer's port is closed; is its program running?",
            Self::Unreachable => "the network has no way to the peer",
            Self::Silent => "the peer was silent for the whole peer timeout",
            Self::Restarted => "the peer has restarted, or has given this connection up",
            Self::VersionMismatch { ours, theirs } => {
                return write!(f, "the peer speaks wire format {theirs}, and this side {ours}");
            }
            Self::KeyRequired => "the peer requires a key, and none was given",
            Self::KeyUnexpected => "a key was given, but the peer has none",
            Self::WrongKey => "wrong key: the peer has a different one",
            Self::TooManyPeers => "the limit on peers has been reached",
            Self::ProtocolViolation => "the peer broke the protocol",
            Self::Unknown => "the peer belongs to another endpoint, or is long gone",
        })
    }
}

impl std::error::Error for Cause {}
