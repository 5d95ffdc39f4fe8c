//! The key exchange of an encrypted connection: a Noise message with the join, and one with the
//! welcome.
//!
//! The caller's offer is in the prologue, and the callee's is the payload of the answer, so neither
//! can be changed on the way. A first message can be replayed, and so its connection opens only at
//! the caller's first datagram, as any other does.

use super::noise::{Noise, Start};
use crate::key::{Identity, Key, PublicKey, Secret};
use crate::proto::Random;
use crate::wire::Offer;

const PROLOGUE: &[u8] = b"amcell 2 handshake";
const PSK_PURPOSE: &str = "amcell 2 handshake key";
/// Each try of a welcome costs public-key operations, so a join that is sent allows only this many.
const TRIES_PER_JOIN: u8 = 4;

/// The long-lived secrets of one exchange.
#[derive(Clone, Copy)]
pub(in crate::proto) struct Credentials<'a> {
    pub key: Option<&'a Secret>,
    pub identity: Option<&'a Identity>,
}

/// What an exchange has given one side.
pub(in crate::proto) struct Session {
    /// The secrets of the direction to the peer, and of the one from it.
    pub secrets: [Secret; 2],
    pub identity: Option<PublicKey>,
}

impl Credentials<'_> {
    /// `joining` is the caller's offer.
    fn start(
        &self,
        is_initiator: bool,
        joining: Offer,
        server: Option<PublicKey>,
        random: &mut Random,
    ) -> Option<Noise> {
        // The shared key has other uses, so Noise gets one that is derived from it.
        let psk = self.key.map(|key| Key::from_bytes(key.derive(PSK_PURPOSE, &[])).into());
        Noise::new(Start {
            is_initiator,
            prologue: &[PROLOGUE, &joining.to_bytes()].concat(),
            psk: psk.as_ref(),
            identity: self.identity,
            server,
            ephemeral: Secret::random(random)?,
        })
    }

    /// Starts the caller's half. It fails if there is no randomness, or `server` is no real key.
    pub fn initiate(
        &self,
        ours: Offer,
        server: Option<PublicKey>,
        random: &mut Random,
    ) -> Option<Initiator> {
        let mut noise = self.start(true, ours, server, random)?;
        Some(Initiator { message: noise.write(&[])?, noise, tries: 0, answer: None })
    }

    /// Starts the callee's half, if `message` has been made for these credentials and `theirs`.
    pub fn respond(&self, theirs: Offer, message: &[u8], random: &mut Random) -> Option<Responder> {
        let mut noise = self.start(false, theirs, None, random)?;
        // Its payload is for later formats.
        noise.read(message).map(|_| Responder(noise))
    }
}

pub(in crate::proto) struct Initiator {
    noise: Noise,
    message: Vec<u8>,
    tries: u8,
    /// The authentic answer, and its payload. It is kept, as it may have come with an altered offer.
    answer: Option<[Vec<u8>; 2]>,
}

impl Initiator {
    /// The message for a join that is being sent.
    pub(super) fn message(&mut self) -> Vec<u8> {
        self.tries = TRIES_PER_JOIN;
        self.message.clone()
    }

    /// Finishes the exchange, if `message` is the callee's answer and `theirs` its offer.
    pub(super) fn finish(&mut self, theirs: Offer, message: &[u8]) -> Option<Session> {
        if self.answer.is_none() {
            self.tries = self.tries.checked_sub(1)?;
            self.answer = Some([message.to_vec(), self.noise.read(message)?]);
        }
        let [answer, payload] = self.answer.as_ref()?;
        (answer == message && payload.starts_with(&theirs.to_bytes())).then(|| Session {
            secrets: self.noise.split(),
            identity: self.noise.remote_identity(),
        })
    }
}

pub(in crate::proto) struct Responder(Noise);

impl Responder {
    /// Who the caller says that it is.
    pub fn identity(&self) -> Option<PublicKey> {
        self.0.remote_identity()
    }

    /// Finishes the exchange, and returns the message for the welcome.
    pub fn finish(mut self, ours: Offer) -> Option<(Session, Vec<u8>)> {
        let message = self.0.write(&ours.to_bytes())?;
        let [incoming, outgoing] = self.0.split();
        Some((Session { secrets: [outgoing, incoming], identity: self.identity() }, message))
    }
}
