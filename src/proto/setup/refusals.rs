//! Logging why callers are turned away, where the cause lies in versions, encryption or identities.

use std::net::SocketAddr;

use crate::key::PublicKey;
use crate::logging::log_later;
use crate::time::{Nanos, SECOND};
use crate::wire::Refusal;

/// Anyone can cause a refusal, so each kind gets at most one line a second.
#[derive(Default)]
pub(in crate::proto) struct RefusalLog {
    quiet_until: [Nanos; 7],
}

impl RefusalLog {
    pub fn note(
        &mut self,
        now: Nanos,
        caller: SocketAddr,
        reason: Refusal,
        key: Option<PublicKey>,
    ) {
        let (kind, why) = match reason {
            Refusal::EncryptionRequired => (
                0,
                "it cannot encrypt; give it amcell 0.3 with the feature `encryption`, or set AMCELL_ENCRYPT=0 on both sides",
            ),
            Refusal::CannotEncrypt => (
                1,
                "this side cannot encrypt; build it with amcell's feature `encryption`, or set AMCELL_ENCRYPT=0 on both sides",
            ),
            Refusal::IdentityRequired => {
                (2, "this side encrypts with an identity, and it has none")
            }
            Refusal::IdentityUnexpected => {
                (3, "it encrypts with an identity, and this side has none")
            }
            Refusal::WrongServer => (4, "it expects a server with another public key"),
            Refusal::UnknownClient => (5, "it is an unknown client, with the public key "),
            Refusal::Version(_) => (6, "it speaks another wire format; upgrade the older side"),
            _ => return,
        };
        if now >= self.quiet_until[kind] {
            self.quiet_until[kind] = now + SECOND;
            let key = key.map(|key| key.to_string()).unwrap_or_default();
            log_later!(Warn, "refused {caller}: {why}{key}");
        }
    }
}
