//! Which connections are encrypted.

use std::net::{IpAddr, SocketAddr};

use crate::wire::{Features, Refusal};

/// When an endpoint asks for encryption. If it can, it also encrypts whenever its peer asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Policy {
    /// A bare link has no room even to say what a side can do.
    Bare,
    Never,
    /// Unless the peer is on loopback or at this address, which is the endpoint's own.
    OffHost(IpAddr),
    Always,
    /// Always, and with an identity.
    Identified,
}

impl Policy {
    /// What the endpoint says of itself to a peer at `remote`. It must not depend on who calls, or
    /// two calls that cross could agree on different things.
    pub fn towards(self, remote: SocketAddr) -> Features {
        let asks = match self {
            Self::Bare => return Features::NONE,
            Self::Identified => return Features::IDENTIFIES,
            Self::Never => false,
            Self::OffHost(own) => !(remote.ip().is_loopback() || remote.ip() == own.to_canonical()),
            Self::Always => true,
        };
        match (asks, cfg!(feature = "encryption")) {
            (true, true) => Features::ENCRYPTS,
            (true, false) => Features::NEEDS_BUT_CANNOT_ENCRYPT,
            (false, true) => Features::CAN_ENCRYPT,
            (false, false) => Features::NONE,
        }
    }
}

/// The features of a connection between two sides, or why there can be none. It is encrypted if
/// either side asks for that.
pub(super) fn agree(callee: Features, caller: Features) -> Result<Features, Refusal> {
    match (callee.identifies(), caller.identifies()) {
        (true, true) => Ok(Features::IDENTIFIES),
        (true, false) => Err(Refusal::IdentityRequired),
        (false, true) => Err(Refusal::IdentityUnexpected),
        _ if !(callee.encrypts() || caller.encrypts()) => Ok(Features::NONE),
        _ if !caller.can_encrypt() => Err(Refusal::EncryptionRequired),
        _ if !callee.can_encrypt() => Err(Refusal::CannotEncrypt),
        _ => Ok(Features::ENCRYPTS),
    }
}
