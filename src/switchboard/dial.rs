//! The calling side of set-up: a hello to each of the host's addresses, then a join to the first
//! that answers.

use std::net::SocketAddr;

use crate::link::packet::{Offer, Setup};
use crate::route::Route;
use crate::time::{MILLISECOND, Nanos};

const FIRST_RETRY: Nanos = 5 * MILLISECOND;
const LAST_RETRY: Nanos = 500 * MILLISECOND;

pub(super) struct Dial {
    pub routes: Vec<Route>,
    /// One bit for each route that the network has turned down.
    rejected: u8,
    /// The route that answered, and its cookie.
    answer: Option<(u8, u64)>,
    pub retry_at: Nanos,
    interval: Nanos,
}

impl Dial {
    pub fn new(now: Nanos, routes: Vec<Route>) -> Self {
        Self { routes, rejected: 0, answer: None, retry_at: now, interval: FIRST_RETRY }
    }

    pub fn is_retry(&self) -> bool {
        self.interval > FIRST_RETRY
    }

    /// The cells to send now, each with its route.
    pub fn attempt(&mut self, now: Nanos, offer: Offer) -> Vec<(Route, Setup)> {
        self.retry_at = now + self.interval;
        self.interval = (2 * self.interval).min(LAST_RETRY);
        match self.answer {
            Some((choice, cookie)) => {
                vec![(self.routes[usize::from(choice)], Setup::Join { cookie, offer, choice })]
            }
            None => (self.routes.iter().zip(0..))
                .map(|(&route, choice)| (route, Setup::Hello { from: offer.id, choice }))
                .collect(),
        }
    }

    /// Returns whether the challenge was news.
    pub fn on_challenge(&mut self, now: Nanos, choice: u8, cookie: u64) -> bool {
        let is_news = usize::from(choice) < self.routes.len()
            && self.answer.is_none_or(|(chosen, known)| chosen == choice && known != cookie);
        if is_news {
            (self.answer, self.retry_at, self.interval) =
                (Some((choice, cookie)), now, FIRST_RETRY);
        }
        is_news
    }

    pub fn chosen(&self) -> Option<Route> {
        self.answer.map(|(choice, _)| self.routes[usize::from(choice)])
    }

    /// Notes that the network turned `remote` down, and returns whether no hope is left.
    pub fn on_rejected(&mut self, remote: SocketAddr) -> bool {
        if let Some(index) = self.routes.iter().position(|route| route.remote == remote) {
            self.rejected |= 1 << index;
        }
        let all = self.rejected.count_ones() as usize == self.routes.len();
        self.chosen().map_or(all, |route| route.remote == remote)
    }
}
