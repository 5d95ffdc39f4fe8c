//! One side of a Noise handshake (noiseprotocol.org, revision 34), as `snow` runs it.

#[cfg(feature = "encryption")]
mod state;
#[cfg(feature = "encryption")]
mod wiping;

#[cfg(not(feature = "encryption"))]
pub(super) use absent::Noise;
#[cfg(feature = "encryption")]
pub(super) use state::Noise;

use crate::key::{Identity, PublicKey, Secret};

/// What a handshake starts from. With no `psk` and no `identity`, it is anonymous.
#[cfg_attr(not(feature = "encryption"), expect(dead_code))]
pub(super) struct Start<'a> {
    pub is_initiator: bool,
    pub prologue: &'a [u8],
    pub psk: Option<&'a Secret>,
    pub identity: Option<&'a Identity>,
    /// The responder's identity, for an initiator that has one itself.
    pub server: Option<PublicKey>,
    /// Random bytes, for the ephemeral key.
    pub ephemeral: Secret,
}

/// Without the feature there is no handshake, and none is offered.
#[cfg(not(feature = "encryption"))]
mod absent {
    use super::{PublicKey, Secret, Start};

    pub enum Noise {}

    impl Noise {
        pub(in super::super) fn new(_: Start<'_>) -> Option<Self> {
            None
        }

        pub fn write(&mut self, _: &[u8]) -> Option<Vec<u8>> {
            match *self {}
        }

        pub fn read(&mut self, _: &[u8]) -> Option<Vec<u8>> {
            match *self {}
        }

        pub fn remote_identity(&self) -> Option<PublicKey> {
            match *self {}
        }

        pub fn split(&mut self) -> [Secret; 2] {
            match *self {}
        }
    }
}
