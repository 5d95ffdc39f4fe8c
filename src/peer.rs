//! Handles to connections, and why connections end.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

/// One connection of one endpoint, or a further [channel](crate::Endpoint::open_channel) on one.
///
/// A handle is never reused: after a reconnection the same remote program is a new `Peer`, and
/// calls with the old one fail.
#[derive(Clone, Copy, Eq, PartialOrd, Ord)]
pub struct Peer {
    serial: u64,
    slot: u32,
    owner: Owner,
}

/// Tells one endpoint's handles from another's. Each default value is a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Owner(u32);

impl Default for Owner {
    fn default() -> Self {
        static OWNERS: AtomicU32 = AtomicU32::new(0);
        Self(OWNERS.fetch_add(1, Ordering::Relaxed))
    }
}

/// No two handles share a serial number.
impl PartialEq for Peer {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.serial == other.serial
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Peer({})", self.serial)
    }
}

impl Hash for Peer {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.serial.hash(hasher);
    }
}

impl Peer {
    /// A handle that compares greater than all made before it.
    pub(crate) fn new(owner: Owner, slot: usize) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        Self { serial: SERIAL.fetch_add(1, Ordering::Relaxed), slot: slot as u32, owner }
    }

    pub(crate) fn owner(self) -> Owner {
        self.owner
    }

    /// A small number that no other current peer of the endpoint has, for indexing a table.
    /// It is reused after the peer has [disconnected](crate::Event::Disconnected).
    #[inline]
    pub fn index(self) -> usize {
        self.slot as usize
    }
}

/// Why a connection ended, or could not be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// One side closed the connection, or dropped its endpoint.
    #[error("the connection was closed")]
    Closed,
    /// Nothing listens on the peer's port.
    #[error("the peer's port is closed; is its program running, and listening on this address?")]
    PortClosed,
    /// The network has no way to the peer, or a firewall rejects its datagrams.
    #[error("the network has no way to the peer, or a firewall rejects it")]
    Unreachable,
    /// Nothing was heard for the [peer timeout](crate::Builder::peer_timeout).
    #[error(
        "the peer was silent for the whole peer timeout; is it stopped, or does a firewall drop UDP?"
    )]
    Silent,
    /// The program at the peer's address does not know this connection.
    #[error("the peer has restarted, or has given this connection up")]
    Restarted,
    /// The two sides speak different wire formats.
    #[error("the peer speaks wire format {theirs}, and this side {ours}; upgrade the older one")]
    #[non_exhaustive]
    VersionMismatch {
        /// This side's version.
        ours: u8,
        /// The peer's version.
        theirs: u8,
    },
    /// The peer has a key, and this side has none.
    #[error("the peer requires a key, and none was given")]
    KeyRequired,
    /// This side has a key, and the peer has none.
    #[error("a key was given, but the peer has none")]
    KeyUnexpected,
    /// The two sides have different keys.
    #[error("wrong key: the peer has a different one")]
    WrongKey,
    /// An endpoint is at its [limit of peers](crate::Builder::max_peers).
    #[error("the limit on peers has been reached")]
    TooManyPeers,
    /// The peer sent something that no correct endpoint sends.
    #[error("the peer broke the protocol")]
    ProtocolViolation,
    /// The handle is another endpoint's, or its connection ended long ago.
    #[error("the peer belongs to another endpoint, or is long gone")]
    Unknown,
    /// The peer ended the connection before all of its own requests had arrived here. It had
    /// disconnected, dropped its endpoint, or run out of time to close.
    #[error("the peer left before all of its requests had arrived")]
    Abandoned,
    /// The peer's address has changed, and the connection could not follow it. That needs an
    /// answer from the new address.
    #[error("the peer's address has changed, and the connection could not follow it")]
    AddressChanged,
    /// This side has as many [channels](crate::Endpoint::open_channel) open on the connection as it
    /// can.
    #[error("the limit on a connection's channels has been reached")]
    TooManyChannels,
    /// A [bare](crate::Builder::bare) link was asked for a further channel.
    #[error("a bare link has no room for further channels")]
    BareLink,
    /// The connection must be [encrypted](crate::Builder::encrypt), and this side was built without
    /// that feature.
    #[error(
        "the connection must be encrypted, and this side cannot; build it with amcell's feature `encryption`, or set AMCELL_ENCRYPT=0 on both sides"
    )]
    EncryptionRequired,
    /// The connection must be [encrypted](crate::Builder::encrypt), and the peer cannot do that.
    #[error(
        "the connection must be encrypted, and the peer cannot; give it amcell 0.3 with the feature `encryption`, or set AMCELL_ENCRYPT=0 on both sides"
    )]
    CannotEncrypt,
    /// The peer has an [identity](crate::Builder::identity), and this side has none.
    #[error("the peer requires an identity, and none was given")]
    IdentityRequired,
    /// This side has an identity, and the peer has none.
    #[error("an identity was given, but the peer has none to encrypt with")]
    IdentityUnexpected,
    /// The server does not have the public key that was named for it.
    #[error("wrong server: it has another public key than the one that was given")]
    WrongServer,
    /// The client is not among those that the server [admits](crate::Builder::clients), or no longer.
    #[error("unknown client: the server does not admit the client's public key")]
    UnknownClient,
    /// This process has the connection's endpoint from a `fork`.
    #[error("the connection belongs to the process that this one was forked from; connect again")]
    Forked,
    /// The peer only makes calls, and does not [accept](crate::Builder::accept_connections) any.
    #[error("the peer accepts no connections; it needs `bind`, or `accept_connections(true)`")]
    NotAccepting,
    /// The peer had taken none of its replies for 10 s, while the endpoint's
    /// [budget](crate::Builder::reply_budget_bytes) for those was used up.
    #[error("the peer took none of its replies for 10 s, while memory for them was short")]
    Stalled,
    /// The peer has taken this side for lost, as it does after its [timeout](crate::Builder::peer_timeout).
    #[error("the peer has given this side up; was this program stopped, or the network down?")]
    GivenUp,
    /// One side has ended the connection, as the other had fallen too far behind: as a
    /// [subscriber](crate::publish), or in taking its replies.
    #[error("the receiver had fallen too far behind, and was disconnected")]
    TooSlow,
    /// A [publisher](crate::publish) has ended the connection, as its subscriber could not handle a message.
    #[error(
        "the subscriber was disconnected, as a message failed there: its handler is missing, takes another size or panicked, or the message is over its limit"
    )]
    Unhandled,
    /// An async client has given a call up, to make it at another server. No connection ends for this.
    #[error("the peer's program has stopped polling")]
    NotPolling,
    /// The peer is of a later release, and has refused the connection for a reason that this release
    /// does not know.
    #[error("the peer refused the connection, for a reason that this release does not know")]
    Refused,
}
