//! Telling the program that a connection has ended: first its unconfirmed requests, then the event.
//!
//! There can be tens of thousands of those, and a handler for each, so this may take many turns.
//! Once it has begun, calls treat the peer as disconnected. Waits that name it end only after the
//! event.

use std::net::SocketAddr;

use super::Dispatcher;
use super::pace::Pace;
use crate::endpoint::handlers::Event;
use crate::endpoint::returned::{Failure, Outcome, Returned};
use crate::logging::log_now;
use crate::peer::{Cause, Peer};
use crate::proto::UnconfirmedRequests;
use crate::runtime::{Engine, Locked, SharedEngine};
use crate::time::{NEVER, Nanos};

/// An ended connection whose requests are being returned.
pub(super) struct Returning {
    address: SocketAddr,
    was_open: bool,
    /// It is not a further channel.
    is_connection: bool,
    requests: UnconfirmedRequests,
    /// How many requests the endpoint counts as unconfirmed.
    unconfirmed: usize,
    /// Those that no handler has taken. They are reported together, as one error.
    unclaimed: Vec<Returned>,
}

impl Dispatcher {
    /// Runs a [`Turn::End`](crate::proto::Turn::End) until `stop_at`.
    #[cold]
    pub(super) fn run_end<'a>(
        &mut self,
        shared: &'a SharedEngine,
        mut engine: Locked<'a>,
        peer: Peer,
        cause: Cause,
        stop_at: Nanos,
    ) -> Locked<'a> {
        // Without handlers for them, returning requests is quick, and one poll reports them all.
        let stop_at =
            if self.handlers.handles_returned() { self.deadline_for(peer, stop_at) } else { NEVER };
        let returning = self.returning.remove(&peer);
        let mut returning = returning.unwrap_or_else(|| self.begin_end(&mut engine, peer, cause));
        drop(engine);

        let mut pace = Pace::new(&self.context.clock, stop_at);
        let is_finished = loop {
            if pace.allowance().is_none() {
                break false;
            }
            let Some(request) = returning.requests.next() else { break true };
            // After a fork, the parent goes on to send what had not left.
            let may_have_run = request.may_have_run || cause == Cause::Forked;
            let outcome = if may_have_run { Outcome::MayHaveRun } else { Outcome::NotRun };
            returning.unclaimed.extend(self.offer_back(
                peer,
                request,
                Failure::Disconnected(cause),
                outcome,
            ));
            pace.count(1);
        };
        if is_finished {
            self.finish_end(peer, cause, returning);
        } else {
            self.returning.insert(peer, returning);
        }

        let mut engine = shared.lock();
        self.flush(&mut engine);
        if is_finished {
            engine.protocol.remove(peer)
        } else {
            engine.protocol.defer_end(peer)
        }
        engine
    }

    fn begin_end(&mut self, engine: &mut Engine, peer: Peer, cause: Cause) -> Returning {
        self.context.peers.adopt_dialed();
        // This puts the peer's staged requests with the rest, and sends its farewell.
        self.flush(engine);
        let mut channel = engine.protocol.known_channel(peer);
        let state = self.context.peers.remove(peer, cause);
        let state = state.expect("the endpoint has dialed the peer, or has announced it");
        self.reassembler.forget(peer);
        self.replies.forget(state.connection, peer);
        let requests = channel.take_unconfirmed();
        Returning {
            address: state.address,
            was_open: state.is_open,
            is_connection: state.connection == peer,
            requests,
            unconfirmed: state.unconfirmed,
            unclaimed: Vec::new(),
        }
    }

    fn finish_end(&mut self, peer: Peer, cause: Cause, returning: Returning) {
        let Returning { address, was_open, is_connection, unconfirmed, unclaimed, .. } = returning;
        unclaimed.into_iter().for_each(|returned| self.context.keep_returned(returned));
        self.context.peers.requests_settled += unconfirmed as u64;
        match cause {
            _ if !is_connection => log_now!(Debug, "a channel to {address} has ended: {cause}"),
            Cause::Closed => log_now!(Info, "disconnected from {address}: {cause}"),
            _ if was_open => log_now!(Warn, "disconnected from {address}: {cause}"),
            _ => log_now!(Warn, "cannot connect to {address}: {cause}"),
        }
        self.handlers.announce(&mut self.context, Event::Disconnected(peer, cause));
        self.context.peers.departures.finish(peer);
        self.context.identities.remove(&peer);
    }
}
