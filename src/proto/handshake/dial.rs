//! The caller's half of the handshake: a hello to each of the host's addresses, and then a join to
//! the first that answers.

use std::net::SocketAddr;

use super::{Initiator, Policy, Session};
use crate::route::Route;
use crate::time::{MILLISECOND, Nanos};
use crate::wire::{Features, MAX_CHOICES, Offer, Setup};

/// The wait for an answer starts at the first of these, and doubles up to the second.
const FIRST_RETRY: Nanos = 5 * MILLISECOND;
const LAST_RETRY: Nanos = 500 * MILLISECOND;

/// What a challenge has said.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::proto) struct Challenge {
    /// The index of the route whose hello it answers.
    pub choice: u8,
    pub cookie: u64,
    /// The callee's, until the caller replaces them by those that the two agree on.
    pub features: Features,
    pub door: u64,
}

impl Challenge {
    /// `offer` as the join has it.
    pub fn applied_to(self, offer: Offer) -> Offer {
        Offer { features: self.features, ..offer }
    }
}

pub(in crate::proto) struct Dial {
    routes: Vec<Route>,
    /// One bit for each route that the network has turned down.
    rejected: u8,
    challenge: Option<Challenge>,
    /// The key exchange, once the connection is known to be encrypted.
    pub initiator: Option<Box<Initiator>>,
    /// The callee's door, from the first challenge until it is called at.
    door: Option<u64>,
    retry_at: Nanos,
    interval: Nanos,
}

impl Dial {
    pub fn new(now: Nanos, routes: Vec<Route>) -> Self {
        debug_assert!((1..=MAX_CHOICES).contains(&routes.len()));
        Self {
            routes,
            rejected: 0,
            challenge: None,
            initiator: None,
            door: None,
            retry_at: now,
            interval: FIRST_RETRY,
        }
    }

    pub fn routes(&self) -> &[Route] {
        &self.routes
    }

    /// When the next [attempt](Self::attempt) is due.
    pub fn retry_at(&self) -> Nanos {
        self.retry_at
    }

    pub fn retry_now(&mut self, now: Nanos) {
        self.retry_at = now;
    }

    /// Whether the next attempt repeats one that has had no answer.
    pub fn is_retry(&self) -> bool {
        self.interval > FIRST_RETRY
    }

    /// The cells to send now, each with its route.
    pub fn attempt(&mut self, now: Nanos, offer: Offer, policy: Policy) -> Vec<(Route, Setup)> {
        self.retry_at = now + self.interval;
        self.interval = (2 * self.interval).min(LAST_RETRY);
        match self.challenge {
            Some(challenge @ Challenge { choice, cookie, .. }) => {
                let offer = challenge.applied_to(offer);
                vec![(self.routes[usize::from(choice)], Setup::Join { cookie, offer, choice })]
            }
            None => (self.routes.iter().zip(0..))
                .map(|(&route, choice)| {
                    (
                        route,
                        Setup::Hello {
                            from: offer.id,
                            choice,
                            newest: offer.version,
                            features: policy.towards(route.remote),
                        },
                    )
                })
                .collect(),
        }
    }

    /// The Noise message that goes with `setup`, which is about to be sent.
    pub fn message_for(&mut self, setup: Setup) -> Vec<u8> {
        let initiator = self.initiator.as_mut().filter(|_| setup.has_noise());
        initiator.map(|initiator| initiator.message()).unwrap_or_default()
    }

    /// Returns whether the challenge was news: the first, or a new cookie from the same address.
    pub fn on_challenge(&mut self, now: Nanos, challenge: Challenge) -> bool {
        // A group answers a repeated hello with another member in the cookie's low byte. The caller
        // stays with the first member, whose door it has called at.
        let is_fresh = |old: Challenge| old.cookie >> 8 != challenge.cookie >> 8;
        let is_news = self.route(challenge.choice).is_some()
            && self.challenge.is_none_or(|old| old.choice == challenge.choice && is_fresh(old));
        if is_news {
            if self.challenge.is_none() && challenge.door != 0 {
                self.door = Some(challenge.door);
            }
            self.challenge = Some(challenge);
            self.retry_at = now;
            self.interval = FIRST_RETRY;
        }
        is_news
    }

    /// The door to call at before the first join. There is one call at most, as a welcome does not
    /// say which door it speaks of.
    pub fn take_door(&mut self) -> Option<(u64, Route)> {
        self.door.take().zip(self.chosen())
    }

    pub fn route(&self, choice: u8) -> Option<Route> {
        self.routes.get(usize::from(choice)).copied()
    }

    /// The route that has answered.
    pub fn chosen(&self) -> Option<Route> {
        self.route(self.challenge?.choice)
    }

    /// Returns `None` unless this welcome answers the join. Otherwise it returns the session of an
    /// encrypted connection, from the Noise `message`.
    pub fn on_welcome(&mut self, theirs: Offer, message: &[u8]) -> Option<Option<Session>> {
        self.challenge
            .filter(|challenge| challenge.features == theirs.features.with_rings(false))?;
        match theirs.features.encrypts() {
            true => self.initiator.as_mut()?.finish(theirs, message).map(Some),
            false => Some(None),
        }
    }

    /// Notes that the network turned `remote` down, and returns whether no address is left to try.
    pub fn on_rejected(&mut self, remote: SocketAddr) -> bool {
        if let Some(index) = self.routes.iter().position(|route| route.remote == remote) {
            self.rejected |= 1 << index;
        }
        let all = self.rejected.count_ones() as usize == self.routes.len();
        self.chosen().map_or(all, |route| route.remote == remote)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OFFER: Offer = Offer {
        id: 7,
        nonce: 8,
        max_message_bytes: 40,
        version: 2,
        credit: 99,
        features: Features::NONE,
    };

    fn challenge(choice: u8, cookie: u64) -> Challenge {
        Challenge { choice, cookie, features: Features::NONE, door: 0 }
    }

    fn routes() -> [Route; 2] {
        ["10.0.0.1:1", "[fd00::1]:1"].map(|text| Route::to(text.parse().unwrap()))
    }

    #[test]
    fn every_address_is_tried_with_growing_pauses_until_one_answers() {
        let mut dial = Dial::new(0, routes().into());
        let pauses = [(); 9].map(|()| {
            let now = dial.retry_at();
            assert_eq!(dial.attempt(now, OFFER, Policy::Never).len(), 2);
            (dial.retry_at() - now) / MILLISECOND
        });
        assert_eq!(pauses, [5, 10, 20, 40, 80, 160, 320, 500, 500]);

        let challenges = [(2, 0x500), (1, 0x500), (1, 0x501), (0, 0x600), (1, 0x600)];
        let news =
            challenges.map(|(choice, cookie)| dial.on_challenge(9, challenge(choice, cookie)));
        assert_eq!((news, dial.retry_at()), ([false, true, false, false, true], 9));
        let join = Setup::Join { cookie: 0x600, offer: OFFER, choice: 1 };
        assert_eq!(dial.attempt(9, OFFER, Policy::Never), [(routes()[1], join)]);
    }

    #[test]
    fn hope_ends_when_all_addresses_or_the_chosen_one_are_rejected() {
        let [a, b] = routes().map(|route| route.remote);
        let mut dial = Dial::new(0, routes().into());
        assert_eq!([a, a, b].map(|remote| dial.on_rejected(remote)), [false, false, true]);
        dial.on_challenge(0, challenge(0, 5));
        assert_eq!([b, a].map(|remote| dial.on_rejected(remote)), [false, true]);
    }
}
