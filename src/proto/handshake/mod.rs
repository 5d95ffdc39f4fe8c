//! The handshake: hello, challenge, join, welcome.
//!
//! The callee's half stores nothing until a join shows, by its cookie, that the caller receives at
//! its address. Until then it responds to one cell with one cell. The caller's half is [`Dial`].
//! What both sides have agreed on is a [`Link`], whose secrets come from a key [`exchange`] if it is
//! encrypted.

mod cookie;
mod dial;
mod exchange;
mod group;
mod join_queue;
mod noise;
mod policy;

pub(super) use cookie::Cookies;
pub(super) use dial::{Challenge, Dial};
pub(super) use exchange::{Initiator, Responder, Session};
pub(crate) use group::{Member, STEERING_BYTE};
pub(super) use join_queue::{Join, JoinQueue};
pub(crate) use policy::Policy;

use std::net::SocketAddr;

use super::Config;
use super::link::{Keying, Link};
use crate::counters::Counters;
use crate::key::{Identity, Secret};
use crate::peer::Cause;
use crate::route::{DatagramSink, Fault, Route};
use crate::time::Nanos;
use crate::wire::cell::Cell;
use crate::wire::{self, Features, Framing, Offer, Refusal, Setup, Tag};
use exchange::Credentials;
use policy::agree;

/// What an endpoint needs for the handshakes of all its connections.
#[derive(Clone)]
pub(super) struct Handshake {
    pub framing: Framing,
    pub policy: Policy,
    key: Option<Secret>,
    identity: Option<Identity>,
    epoch_bits: u32,
    cookies: Cookies,
    door: u64,
    is_in_group: bool,
}

/// What a set-up cell comes to, once its tag and cookie have been checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    /// The cell needs only this response.
    Respond(Setup),
    /// The cell lacks the right key. A hello is told why.
    Unauthenticated(Option<Setup>),
    /// The two sides differ in their format, in encryption or in identities. The response says so.
    Unfit(Refusal, Setup),
    /// A caller that receives at its address asks for a connection.
    Join {
        offer: Offer,
        choice: u8,
    },
    // The rest are about this side's connection with the ID `to`.
    Challenge {
        to: u64,
        challenge: Challenge,
    },
    Welcome {
        to: u64,
        offer: Offer,
    },
    Refused {
        to: u64,
        cause: Cause,
    },
    /// The sender says that it has no connection `id`.
    Reset {
        id: u64,
    },
}

impl Handshake {
    pub fn new(config: &Config, cookies: Cookies) -> Self {
        let Config { framing, policy, epoch_bits, door, .. } = *config;
        let identity = config.identity.clone();
        let key = config.key.clone();
        let is_in_group = config.member.is_some();
        Self { framing, policy, key, identity, epoch_bits, cookies, door, is_in_group }
    }

    /// The handshake for a call to an endpoint whose key is not this one's.
    pub fn with_key(&self, key: Secret) -> Self {
        Self { key: Some(key), ..self.clone() }
    }

    pub fn has_key(&self, key: &Secret) -> bool {
        self.key.as_ref() == Some(key)
    }

    pub fn credentials(&self) -> Credentials<'_> {
        Credentials { key: self.key.as_ref(), identity: self.identity.as_ref() }
    }

    /// The link for a connection to which the two sides have brought these offers. An encrypted one
    /// has the `secrets` of its directions.
    pub fn negotiate(&self, local: Offer, remote: Offer, secrets: Option<[Secret; 2]>) -> Link {
        let keying = match (secrets, &self.key) {
            (Some(secrets), _) => Keying::Exchanged(secrets, self.epoch_bits),
            (None, key) => key.as_ref().map_or(Keying::None, Keying::Shared),
        };
        Link::new(self.framing, keying, [local.answering(remote), remote])
    }

    /// Judges `cell`, which came from `sender` and reads as `setup`.
    pub fn judge(&self, now: Nanos, sender: SocketAddr, cell: &Cell, setup: Setup) -> Verdict {
        let ours = self.framing.format().version;
        let cause = |reason| cause(reason, ours);
        let our_features = self.policy.towards(sender);
        let challenge = |to, choice| {
            let cookie = self.cookies.make(now, sender, to);
            let features = our_features;
            let is_dealt = self.is_in_group && self.door != 0;
            let door = if is_dealt { Member::door_for(cookie, self.door) } else { self.door };
            Verdict::Respond(Setup::Challenge { to, cookie, choice, newest: ours, features, door })
        };
        let unfit =
            |to, choice, reason| Verdict::Unfit(reason, Setup::Refusal { to, reason, choice });
        match (setup, self.authenticate(cell)) {
            (Setup::ForeignHello { from, choice }, _) => {
                unfit(from, choice, Refusal::Version(ours))
            }
            (Setup::Refusal { to, reason, .. }, _) => Verdict::Refused { to, cause: cause(reason) },
            (Setup::Reset { id }, _) => Verdict::Reset { id },
            (Setup::Hello { from, choice, .. }, Err(reason)) => {
                Verdict::Unauthenticated(Some(Setup::Refusal { to: from, reason, choice }))
            }
            (_, Err(_)) => Verdict::Unauthenticated(None),
            (Setup::Hello { from, choice, newest, .. }, Ok(())) if newest < ours => {
                unfit(from, choice, Refusal::Version(ours))
            }
            (Setup::Challenge { to, newest, .. }, Ok(())) if newest < ours => {
                Verdict::Refused { to, cause: cause(Refusal::Version(newest)) }
            }
            (Setup::Join { offer, .. } | Setup::Welcome { offer, .. }, Ok(()))
                if offer.version != ours =>
            {
                Verdict::Unauthenticated(None)
            }
            (Setup::Hello { from, choice, features, .. }, Ok(())) => {
                match agree(our_features, features) {
                    Ok(_) => challenge(from, choice),
                    Err(reason) => unfit(from, choice, reason),
                }
            }
            (Setup::Join { cookie, offer, choice }, Ok(())) => {
                let agreed = agree(our_features, offer.features);
                if let Err(reason) = agreed {
                    unfit(offer.id, choice, reason)
                } else if agreed == Ok(offer.features)
                    && self.cookies.is_valid(now, sender, offer.id, cookie)
                {
                    Verdict::Join { offer, choice }
                } else {
                    // The cookie may only have expired, or be from before a restart.
                    challenge(offer.id, choice)
                }
            }
            (Setup::Challenge { to, cookie, choice, features, door, .. }, Ok(())) => {
                Verdict::Challenge { to, challenge: Challenge { choice, cookie, features, door } }
            }
            (Setup::Welcome { to, offer }, Ok(())) => Verdict::Welcome { to, offer },
        }
    }

    /// The features of a connection to the callee at `remote`, whose challenge has `theirs`.
    pub fn agree(&self, remote: SocketAddr, theirs: Features) -> Result<Features, Cause> {
        agree(theirs, self.policy.towards(remote))
            .map_err(|reason| cause(reason, self.framing.format().version))
    }

    /// Sends `setup`, with the Noise `message` that belongs to it, if any.
    pub fn send(
        &self,
        route: &Route,
        setup: Setup,
        message: &[u8],
        sink: &mut dyn DatagramSink,
        counters: &mut Counters,
    ) -> Result<(), Fault> {
        counters.send_calls += 1;
        debug_assert_eq!(setup.has_noise(), !message.is_empty());
        let cells =
            &Vec::from_iter([self.seal(setup)].into_iter().chain(wire::cells_of_noise(message)));
        debug_assert!(route.ring.is_none(), "set-up proves an address, so it goes by UDP");
        sink.send(route, cells, cells.len())?;
        counters.datagrams_sent += 1;
        Ok(())
    }

    fn seal(&self, setup: Setup) -> Cell {
        let mut cell = setup.encode();
        // Refusals and resets go to those who may lack the key, so they carry no tag.
        let is_signed = !matches!(setup, Setup::Refusal { .. } | Setup::Reset { .. });
        if let Some(key) = self.key.as_ref().filter(|_| is_signed) {
            let tag = setup_tag(key, &cell);
            wire::set_tag(&mut cell, tag);
        }
        cell.sealed(self.framing.setup_header())
    }

    /// Checks that a set-up cell was made with this endpoint's key, or with none if it has none.
    fn authenticate(&self, cell: &Cell) -> Result<(), Refusal> {
        let tag = wire::tag(cell);
        let is_right = |key| constant_time_eq::constant_time_eq_16(&tag, &setup_tag(key, cell));
        match (&self.key, tag != Tag::default()) {
            (None, false) => Ok(()),
            (None, true) => Err(Refusal::KeyUnexpected),
            (Some(_), false) => Err(Refusal::KeyRequired),
            (Some(key), true) if is_right(key) => Ok(()),
            (Some(_), true) => Err(Refusal::WrongKey),
        }
    }
}

fn setup_tag(key: &Secret, cell: &Cell) -> Tag {
    key.derive(Setup::TAG_PURPOSE, Setup::signed_part(cell))
}

/// What a refusal means to a side whose format has the version `ours`.
fn cause(reason: Refusal, ours: u8) -> Cause {
    match reason {
        Refusal::Version(theirs) => Cause::VersionMismatch { ours, theirs },
        Refusal::KeyRequired => Cause::KeyRequired,
        Refusal::KeyUnexpected => Cause::KeyUnexpected,
        Refusal::WrongKey => Cause::WrongKey,
        Refusal::Full => Cause::TooManyPeers,
        Refusal::EncryptionRequired => Cause::EncryptionRequired,
        Refusal::CannotEncrypt => Cause::CannotEncrypt,
        Refusal::IdentityRequired => Cause::IdentityRequired,
        Refusal::IdentityUnexpected => Cause::IdentityUnexpected,
        Refusal::WrongServer => Cause::WrongServer,
        Refusal::UnknownClient => Cause::UnknownClient,
        Refusal::NotAccepting => Cause::NotAccepting,
        Refusal::Other(_) => Cause::Refused,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::key::Key;
    use crate::time::SECOND;

    const OFFER: Offer = Offer {
        id: 7,
        nonce: 8,
        max_message_bytes: 40,
        version: 2,
        credit: 99,
        features: Features::NONE,
    };

    /// What a side with the key `ours` makes of `setup` from one with the key `theirs`.
    fn judge(now: Nanos, [ours, theirs]: [Option<u8>; 2], setup: Setup) -> Verdict {
        let [ours, theirs] = [ours, theirs].map(|key| {
            let secret = |byte| Key::from_bytes([byte; 32]).into();
            let config = Config { key: key.map(secret), ..crate::proto::tests::config() };
            Handshake::new(&config, Cookies::new(secret(9), None))
        });
        let cell = theirs.seal(setup);
        ours.judge(now, "10.0.0.1:1".parse().unwrap(), &cell, Setup::decode(&cell).unwrap())
    }

    #[test]
    fn a_join_needs_a_fresh_cookie_and_is_given_one_if_it_has_none() {
        for keys in [[None; 2], [Some(1); 2]] {
            let answer = judge(
                0,
                keys,
                Setup::Hello { from: 7, choice: 3, newest: 9, features: Features::NONE },
            );
            let Verdict::Respond(Setup::Challenge { to: 7, cookie, choice: 3, newest: 2, .. }) =
                answer
            else {
                panic!("{answer:?}")
            };
            let join = |cookie| Setup::Join { cookie, offer: OFFER, choice: 3 };
            assert_eq!(judge(0, keys, join(cookie)), Verdict::Join { offer: OFFER, choice: 3 });
            assert_eq!(judge(0, keys, join(!cookie)), answer);
            assert!(matches!(judge(60 * SECOND, keys, join(cookie)), Verdict::Respond(_)));
        }
    }

    #[test]
    fn only_a_hello_is_told_what_is_wrong_with_its_key() {
        for (keys, reason) in [
            ([Some(1), Some(2)], Refusal::WrongKey),
            ([Some(1), None], Refusal::KeyRequired),
            ([None, Some(1)], Refusal::KeyUnexpected),
        ] {
            let refusal = Setup::Refusal { to: 7, reason, choice: 0 };
            let hello = Setup::Hello { from: 7, choice: 0, newest: 2, features: Features::NONE };
            assert_eq!(judge(0, keys, hello), Verdict::Unauthenticated(Some(refusal)));
            let welcome = Setup::Welcome { to: 1, offer: OFFER };
            assert_eq!(judge(0, keys, welcome), Verdict::Unauthenticated(None));
            assert_eq!(
                judge(0, keys, refusal),
                Verdict::Refused { to: 7, cause: cause(reason, 2) }
            );
        }
    }
}
