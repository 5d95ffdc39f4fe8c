//! The handshake: hello, challenge, join, welcome.
//!
//! The callee's half stores nothing until a join shows, by its cookie, that the caller receives at
//! its address. It responds to one cell with one cell. The caller's half is [`Dial`]. What
//! both sides have agreed on is a [`Link`].

mod cookie;
mod dial;
mod group;

pub(super) use cookie::Cookies;
pub(super) use dial::Dial;
pub(crate) use group::{Member, STEERING_BYTE};

use std::net::SocketAddr;

use super::link::Link;
use crate::counters::Counters;
use crate::key::Key;
use crate::peer::Cause;
use crate::route::{DatagramSink, Fault, Route};
use crate::time::Nanos;
use crate::wire::cell::Cell;
use crate::wire::{self, FORMAT_1, Format, Framing, Offer, Refusal, Setup, Tag};

/// What an endpoint needs for the handshakes of all its connections.
pub(super) struct Handshake {
    pub framing: Framing,
    /// The newest format that this endpoint offers.
    pub newest: &'static Format,
    key: Option<Key>,
    cookies: Cookies,
}

/// What a set-up cell comes to, once its tag and cookie have been checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    /// The cell needs only this response.
    Respond(Setup),
    /// The cell lacks the right key. A hello is told why.
    Unauthenticated(Option<Setup>),
    /// A caller that receives at its address asks for a connection.
    Join {
        offer: Offer,
        choice: u8,
    },
    // The rest are about this side's connection with the ID `to`.
    Challenge {
        to: u64,
        cookie: u64,
        choice: u8,
        format: u8,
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
    pub fn new(
        framing: Framing,
        newest: &'static Format,
        key: Option<Key>,
        cookies: Cookies,
    ) -> Self {
        // A bare link has no link cells, which are what later formats have changed.
        let newest = if framing.has_connection_ids() { newest } else { FORMAT_1 };
        Self { framing, newest, key, cookies }
    }

    /// The link for a connection to which the two sides have brought these offers.
    pub fn negotiate(&self, local: Offer, remote: Offer) -> Link {
        let format = Format::up_to(remote.version);
        Link::new(format, self.framing, self.key.as_ref(), [local.in_format(format), remote])
    }

    /// Judges `cell`, which came from `sender` and reads as `setup`.
    pub fn judge(&self, now: Nanos, sender: SocketAddr, cell: &Cell, setup: Setup) -> Verdict {
        let common = |theirs: u8| theirs.min(self.newest.version);
        let challenge = |to, choice, theirs| {
            let (cookie, newest) = (self.cookies.make(now, sender, to), common(theirs));
            Verdict::Respond(Setup::Challenge { to, cookie, choice, newest })
        };
        match (setup, self.authenticate(cell)) {
            (Setup::ForeignHello { from, choice }, _) => {
                let reason = Refusal::Version(FORMAT_1.version);
                Verdict::Respond(Setup::Refusal { to: from, reason, choice })
            }
            (Setup::Refusal { to, reason, .. }, _) => Verdict::Refused { to, cause: cause(reason) },
            (Setup::Reset { id }, _) => Verdict::Reset { id },
            (Setup::Hello { from, choice, .. }, Err(reason)) => {
                Verdict::Unauthenticated(Some(Setup::Refusal { to: from, reason, choice }))
            }
            (_, Err(_)) => Verdict::Unauthenticated(None),
            (Setup::Hello { from, choice, newest }, Ok(())) => challenge(from, choice, newest),
            // Only a challenge from a predecessor at this address can have offered such a format.
            (Setup::Join { offer, choice, .. }, Ok(())) if offer.version > self.newest.version => {
                challenge(offer.id, choice, offer.version)
            }
            (Setup::Welcome { offer, .. }, Ok(())) if offer.version > self.newest.version => {
                Verdict::Unauthenticated(None)
            }
            (Setup::Join { cookie, offer, choice }, Ok(())) => {
                if self.cookies.is_valid(now, sender, offer.id, cookie) {
                    Verdict::Join { offer, choice }
                } else {
                    // The cookie may only have expired, or be from before a restart. It may also be
                    // from an older endpoint, relayed to make the caller settle for its format.
                    challenge(offer.id, choice, self.newest.version)
                }
            }
            (Setup::Challenge { to, cookie, choice, newest }, Ok(())) => {
                Verdict::Challenge { to, cookie, choice, format: common(newest) }
            }
            (Setup::Welcome { to, offer }, Ok(())) => Verdict::Welcome { to, offer },
        }
    }

    pub fn send(
        &self,
        route: &Route,
        setup: Setup,
        sink: &mut dyn DatagramSink,
        counters: &mut Counters,
    ) -> Result<(), Fault> {
        counters.send_calls += 1;
        let cell = [self.seal(setup)];
        match sink.send(route, &cell, 1) {
            // Until a connection is open, whatever stops shared memory leaves it UDP.
            Err(Fault::PortClosed) if route.ring.is_some() => {
                sink.send(&Route { ring: None, ..*route }, &cell, 1)
            }
            outcome => outcome,
        }?;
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

fn setup_tag(key: &Key, cell: &Cell) -> Tag {
    key.derive(Setup::TAG_PURPOSE, Setup::signed_part(cell))
}

fn cause(reason: Refusal) -> Cause {
    match reason {
        Refusal::Version(theirs) => Cause::VersionMismatch { ours: FORMAT_1.version, theirs },
        Refusal::KeyRequired => Cause::KeyRequired,
        Refusal::KeyUnexpected => Cause::KeyUnexpected,
        Refusal::WrongKey => Cause::WrongKey,
        Refusal::Full => Cause::TooManyPeers,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::SECOND;

    const OFFER: Offer = Offer { id: 7, nonce: 8, max_message_bytes: 40, version: 2, credit: 99 };

    /// What a side with the key `ours` makes of `setup` from one with the key `theirs`.
    fn judge(now: Nanos, [ours, theirs]: [Option<u8>; 2], setup: Setup) -> Verdict {
        let [ours, theirs] = [ours, theirs].map(|key| {
            let key = key.map(|byte| Key::from_bytes([byte; 32]));
            Handshake::new(
                Framing::Framed,
                wire::FORMAT_2,
                key,
                Cookies::new(Key::from_bytes([9; 32]), None),
            )
        });
        let cell = theirs.seal(setup);
        ours.judge(now, "10.0.0.1:1".parse().unwrap(), &cell, Setup::decode(&cell).unwrap())
    }

    #[test]
    fn a_join_needs_a_fresh_cookie_and_is_given_one_if_it_has_none() {
        for keys in [[None; 2], [Some(1); 2]] {
            let answer = judge(0, keys, Setup::Hello { from: 7, choice: 3, newest: 9 });
            let Verdict::Respond(Setup::Challenge { to: 7, cookie, choice: 3, newest: 2 }) = answer
            else {
                panic!("{answer:?}")
            };
            let join = |cookie| Setup::Join { cookie, offer: OFFER, choice: 3 };
            assert_eq!(judge(0, keys, join(cookie)), Verdict::Join { offer: OFFER, choice: 3 });
            assert_eq!(judge(0, keys, join(!cookie)), answer);
            let misled =
                Setup::Join { cookie: !cookie, offer: OFFER.in_format(FORMAT_1), choice: 3 };
            assert_eq!(judge(0, keys, misled), answer, "it is offered the newest format again");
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
            let hello = Setup::Hello { from: 7, choice: 0, newest: 1 };
            assert_eq!(judge(0, keys, hello), Verdict::Unauthenticated(Some(refusal)));
            let welcome = Setup::Welcome { to: 1, offer: OFFER };
            assert_eq!(judge(0, keys, welcome), Verdict::Unauthenticated(None));
            assert_eq!(judge(0, keys, refusal), Verdict::Refused { to: 7, cause: cause(reason) });
        }
    }
}
