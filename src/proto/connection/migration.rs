//! Following a peer to a new address (RFC 9000, section 9).
//!
//! A datagram from elsewhere may only be a copy that someone has raced ahead of the original. So
//! nothing but a small challenge goes to that address until two things hold. Whoever is there has
//! answered the challenge, which takes the connection's keys. And the old address, though probed,
//! has stayed silent.
//!
//! The RFC sends to a new address before it is checked, and takes a response from anywhere. Waiting
//! costs a few round trips, and is stricter.

use super::Connection;
use crate::proto::Random;
use crate::proto::link::Checked;
use crate::route::Route;
use crate::time::{MILLISECOND, NEVER, Nanos};
use crate::wire::PathCell;

/// The least time that the old address gets to speak up, however short the path is.
const MIN_WAIT: Nanos = 10 * MILLISECOND;
/// How much longer than that a new address has to answer. Its path may be far longer than the old
/// one (section 8.2.4).
const ANSWER_TIME: Nanos = 3000 * MILLISECOND;
/// The pause between challenges doubles up to this.
const MAX_CHALLENGE_PAUSE: Nanos = 100 * MILLISECOND;

pub(super) struct Candidate {
    route: Route,
    /// The position of the first datagram from there.
    position: u64,
    /// Until then, the old address may still speak up.
    wait_until: Nanos,
    give_up_at: Nanos,
    token: u64,
    /// When a challenge is next due, and how many have been sent.
    challenge_at: Nanos,
    challenges: u32,
    /// How many more may be. Each cell from there pays for one, which has two cells, so an address
    /// gets at most twice the bytes that it has sent (section 8.1).
    allowance: usize,
    has_answered: bool,
}

impl Candidate {
    fn decide_at(&self) -> Nanos {
        if self.has_answered { self.wait_until } else { self.give_up_at }
    }

    fn next_challenge_at(&self) -> Nanos {
        if self.allowance > 0 && !self.has_answered { self.challenge_at } else { NEVER }
    }
}

/// What to do next about a new address.
pub(in crate::proto) enum Move {
    Challenge(Route, PathCell),
    /// The connection has followed the peer.
    Followed,
}

impl Connection {
    /// Whether a datagram `from` here is no news about the peer's address.
    #[inline(always)]
    pub fn is_settled_at(&self, from: &Route) -> bool {
        self.source == *from && !self.has_candidate()
    }

    #[inline(always)]
    pub fn has_candidate(&self) -> bool {
        self.path().is_some_and(|path| path.candidate.is_some())
    }

    /// Takes in where an authentic datagram has come from. Returns whether that is a new candidate,
    /// so that the old address is to be probed (section 9.3.3). `must_encrypt` says that nothing may be
    /// sent there in the clear.
    #[cold]
    pub fn on_source(
        &mut self,
        now: Nanos,
        from: Route,
        must_encrypt: bool,
        checked: &Checked<'_>,
        random: &mut Random,
    ) -> bool {
        let is_usual = from.remote == self.source.remote;
        let wait = self.time_to_answer();
        if is_usual && checked.is_newest {
            // The peer may have begun to call another of this host's addresses.
            self.source.local = from.local;
            self.route.local = from.local;
        }
        // Records that are in a ring could not be sent again by another way.
        let can_move = !self.is_neighbour() && self.route.ring.or(from.ring).is_none();
        let is_exposed =
            must_encrypt && !self.remote_offer.is_some_and(|it| it.features.encrypts());
        let (Some(path), Some(position), true) = (self.path_mut(), checked.position, can_move)
        else {
            return false;
        };
        if is_usual {
            // After a true move, all that still comes from the old address was sent before it.
            path.candidate.take_if(|candidate| position >= candidate.position);
            return false;
        }
        if is_exposed {
            return false;
        }
        let cells = 1 + checked.cells.len();
        if let Some(known) = path.candidate.as_mut().filter(|it| it.route.remote == from.remote) {
            known.allowance =
                known.allowance.saturating_add(usize::from(checked.is_newest) * cells);
            return false;
        }
        // A replay is never the newest (section 9.3).
        let Some(token) = checked.is_newest.then(random).flatten() else { return false };
        let wait_until = now + wait.max(MIN_WAIT);
        path.candidate = Some(Box::new(Candidate {
            route: from,
            position,
            wait_until,
            give_up_at: wait_until + ANSWER_TIME,
            token,
            challenge_at: now,
            challenges: 0,
            allowance: cells,
            has_answered: false,
        }));
        true
    }

    /// Takes in a datagram of `count` cells that starts with `cell`.
    #[cold]
    pub fn on_path_cell(&mut self, now: Nanos, from: Route, cell: PathCell, count: usize) {
        let Some(path) = self.path_mut() else { return };
        path.on_path_cell(now, cell, count);
        if let Some(candidate) = path.candidate.as_mut().filter(|it| it.route.remote == from.remote)
        {
            candidate.has_answered |= cell == PathCell::Response(candidate.token);
        }
    }

    /// When [`Self::next_move`] has something to decide.
    #[inline]
    pub fn move_deadline(&self) -> Nanos {
        let candidate = self.path().and_then(|path| path.candidate.as_ref());
        candidate.map_or(NEVER, |it| it.decide_at().min(it.next_challenge_at()))
    }

    #[cold]
    pub fn next_move(&mut self, now: Nanos) -> Option<Move> {
        let old = self.route.remote;
        let path = self.path_mut()?;
        let candidate = path.candidate.as_mut()?;
        if now < candidate.decide_at() {
            return (now >= candidate.next_challenge_at()).then(|| {
                let pause = path.pipe.probe_timeout() << candidate.challenges.min(16);
                candidate.challenge_at = now + pause.min(MAX_CHALLENGE_PAUSE);
                candidate.challenges += 1;
                candidate.allowance -= 1;
                Move::Challenge(candidate.route, PathCell::Challenge(candidate.token))
            });
        }
        let Candidate { route, has_answered, .. } = *path.candidate.take()?;
        if !has_answered {
            // If the challenges were only lost, the peer's next datagram starts another check.
            return None;
        }
        path.pipe.on_moved(now, route.remote.ip() == old.ip());
        self.route = route;
        self.source = route;
        self.liveness.on_heard(now);
        Some(Move::Followed)
    }

    /// Lets the system choose the source address, as the one in use may have left this host.
    pub fn forget_local_address(&mut self) {
        self.route.local = None;
        self.source.local = None;
    }
}
