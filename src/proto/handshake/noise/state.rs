//! Choosing the pattern, and passing messages through `snow`.

use snow::HandshakeState;

use super::Start;
use super::wiping::Resolver;
use crate::key::{Key, PublicKey, Secret};

/// More than any message or payload has.
const BUFFER_BYTES: usize = 256;

/// It is boxed, so that its secrets stay in the one place where they are wiped.
pub struct Noise(Box<HandshakeState>);

fn builder(pattern: &str, ephemeral: Option<Secret>) -> snow::Builder<'static> {
    let name = format!("Noise_{pattern}_25519_ChaChaPoly_BLAKE2s");
    let parameters = name.parse().expect("snow has all of these");
    snow::Builder::with_resolver(parameters, Box::new(Resolver { ephemeral }))
}

impl Noise {
    pub(in super::super) fn new(start: Start<'_>) -> Option<Self> {
        let (pattern, psk_at) = match (start.identity, start.psk) {
            (None, None) => ("NN", 0),
            (None, Some(_)) => ("NNpsk0", 0),
            (Some(_), None) => ("IK", 0),
            (Some(_), Some(_)) => ("IKpsk2", 2),
        };
        let mut builder = builder(pattern, Some(start.ephemeral)).prologue(start.prologue).ok()?;
        if let Some(psk) = start.psk {
            builder = builder.psk(psk_at, psk.bytes()).ok()?;
        }
        if let Some(identity) = start.identity {
            builder = builder.local_private_key(identity.secret.bytes()).ok()?;
        }
        if let Some(server) = &start.server {
            builder = builder.remote_public_key(server.as_bytes()).ok()?;
        }
        let state =
            if start.is_initiator { builder.build_initiator() } else { builder.build_responder() };
        Some(Self(Box::new(state.ok()?)))
    }

    /// The next message, which carries `payload`.
    pub fn write(&mut self, payload: &[u8]) -> Option<Vec<u8>> {
        let mut message = [0; BUFFER_BYTES];
        let length = self.0.write_message(payload, &mut message).ok()?;
        Some(message[..length].to_vec())
    }

    /// The payload of the peer's next message. One that is not authentic changes nothing.
    pub fn read(&mut self, message: &[u8]) -> Option<Vec<u8>> {
        let mut payload = [0; BUFFER_BYTES];
        let length = self.0.read_message(message, &mut payload).ok()?;
        Some(payload[..length].to_vec())
    }

    pub fn remote_identity(&self) -> Option<PublicKey> {
        Some(PublicKey::from_bytes(self.0.get_remote_static()?.try_into().ok()?))
    }

    /// The secrets of the direction from the initiator, and of the one to it.
    pub fn split(&mut self) -> [Secret; 2] {
        assert!(self.0.is_handshake_finished(), "the secrets would not be the handshake's");
        <[_; 2]>::from(self.0.dangerously_get_raw_split()).map(|it| Key::from_bytes(it).into())
    }
}

impl Drop for Noise {
    /// `snow` does not wipe its chaining key or the PSK, so a blank state is written over them.
    fn drop(&mut self) {
        // Writing `None` over a PSK need not touch its bytes.
        (0..=2).for_each(|at| _ = self.0.set_psk(at, &[0; 32]));
        std::hint::black_box(&mut self.0);
        if let Ok(blank) = builder("NN", None).build_initiator() {
            *self.0 = blank;
            std::hint::black_box(&mut self.0);
        }
    }
}
