//! The ways that a connection ends: by agreement, by one side's word, by silence, or by being
//! replaced.
//!
//! A side that closes says `Closing`, with the end of its request lane, and the other answers in
//! kind. Each goes on until its own requests are confirmed and the other's are answered. The first
//! to get there says `Gone`. Nothing acknowledges that, so a side that has nothing outstanding
//! takes the loss of its peer for a lost `Gone`. Any other loss is reported with its cause.

use super::path::Path;
use super::{Connection, State};
use crate::peer::Cause;
use crate::proto::lanes::UnconfirmedRequests;
use crate::route::DatagramSink;
use crate::time::{Nanos, SECOND};
use crate::wire::{Burst, Farewell, PerLane, widen};

/// How long a closing side that has nothing outstanding waits for a silent peer, if peers have no
/// timeout.
const LINGER: Nanos = 30 * SECOND;

/// A peer whose windows hold further requests back has at least this many on their way. One that
/// lacks the answers to fewer had no more to send.
const STREAM_REQUESTS: u64 = 8;

pub(super) struct Ending {
    cause: Cause,
    /// From this cell on, the peer has said that our requests will not run.
    not_run_from: u64,
    /// Kept until the peer has been told, if it is to be.
    path: Option<Box<Path>>,
}

impl Connection {
    #[inline]
    pub fn ended(&self) -> Option<Cause> {
        if let State::Ended(ending) = &self.state { Some(ending.cause) } else { None }
    }

    /// Whether either side has begun to close it. That can be before it has opened.
    pub(in crate::proto) fn is_closing(&self) -> bool {
        self.lanes.send.requests.is_closed()
    }

    /// Sends no more requests. The connection ends once both sides have handled the rest.
    pub fn close(&mut self) {
        self.apply_deferred();
        self.lanes.send.requests.close();
        self.state = match self.state.take() {
            State::Open(path) => {
                let sent_before = self.lanes.send.requests.next() + self.lanes.send.replies.next();
                State::Closing {
                    path: Path { wants_status: true, ..path },
                    peer_end: None,
                    sent_before,
                }
            }
            other => other,
        };
    }

    /// What each status cell says while the connection is closing.
    #[inline]
    pub(super) fn closing_farewell(&self) -> Option<Farewell> {
        matches!(self.state, State::Closing { .. })
            .then(|| Farewell::Closing(self.lanes.send.requests.last() as u32))
    }

    #[cold]
    pub(super) fn on_farewell(&mut self, farewell: Farewell) {
        match farewell {
            Farewell::Closing(end) => {
                self.close();
                let State::Closing { path, peer_end, .. } = &mut self.state else {
                    unreachable!("only an established connection takes in datagrams")
                };
                let end = widen(end, self.lanes.receive.requests.consumed());
                // The peer may have missed our own `Closing`, so its first one gets an answer.
                path.wants_status |= peer_end.replace(end).is_none();
            }
            Farewell::Gone(from) => {
                let cause = if self.lacks_requests() { Cause::Abandoned } else { Cause::Closed };
                let not_run_from = widen(from, self.lanes.send.requests.front());
                self.end(cause, not_run_from, false);
            }
        }
    }

    /// Ends a closing connection once both sides have handled everything.
    #[cold]
    pub(super) fn advance_close(&mut self) {
        let State::Closing { peer_end: Some(end), .. } = self.state else { return };
        if !self.has_nothing_outstanding() {
            return;
        }
        if end == self.lanes.receive.requests.consumed() && self.lanes.send.replies.backlog() == 0 {
            self.end(Cause::Closed, u64::MAX, true);
        } else {
            self.liveness.ensure_timeout(LINGER);
        }
    }

    /// Whether the peer is known to have requests that have not arrived: it has said where they
    /// end, or some cells show that others are missing.
    fn lacks_requests(&self) -> bool {
        let lane = &self.lanes.receive.requests;
        lane.is_incomplete()
            || matches!(self.state, State::Closing { peer_end: Some(end), .. } if lane.received() < end)
    }

    /// Whether the connection is closing, and would lose no request if it ended now.
    fn has_nothing_outstanding(&self) -> bool {
        let State::Closing { peer_end, sent_before, .. } = self.state else { return false };
        let PerLane { requests, replies } = &self.lanes.send;
        // The peer's `Closing` can be lost together with its `Gone`. Without either, it has nothing
        // more to send if it was there to hear our `Closing`, or was not in the middle of a stream.
        let was_there = || requests.received() + replies.received() > sent_before;
        let theirs = &self.lanes.receive.requests;
        let unsettled = || replies.requests_answered() + theirs.received() - theirs.consumed();
        let seems_done = || was_there() || unsettled() < STREAM_REQUESTS;
        requests.is_finished() && !self.lacks_requests() && (peer_end.is_some() || seems_done())
    }

    /// Whether a close that has run out of time has still done its job, and lacks only its last
    /// word.
    pub fn is_all_but_closed(&self) -> bool {
        self.has_nothing_outstanding() && self.lanes.receive.requests.is_idle()
    }

    /// Ends the connection because the peer has been given up. Requests that have arrived still
    /// run.
    pub(super) fn on_peer_lost(&mut self, cause: Cause) {
        self.end(self.cause_unless_closed(cause), u64::MAX, true);
    }

    /// Ends the connection because the peer has made a new one. There is no farewell, which on a
    /// bare link the new one would take for its own.
    pub(in crate::proto) fn on_replaced(&mut self) {
        self.apply_deferred();
        self.end(self.cause_unless_closed(Cause::Restarted), u64::MAX, false);
    }

    fn cause_unless_closed(&self, cause: Cause) -> Cause {
        if self.has_nothing_outstanding() { Cause::Closed } else { cause }
    }

    /// Ends the connection now, and runs no more of the peer's requests.
    pub fn abandon(&mut self, cause: Cause) {
        self.apply_deferred();
        self.lanes.receive.requests.discard();
        if self.ended().is_none() {
            self.end(cause, u64::MAX, true);
        }
    }

    fn end(&mut self, cause: Cause, not_run_from: u64, tells_peer: bool) {
        debug_assert!(self.ended().is_none() && !self.fast_path.has_deferred());
        let path = match self.state.take() {
            State::Open(path) | State::Closing { path, .. } if tells_peer => Some(Box::new(path)),
            _ => None,
        };
        self.state = State::Ended(Ending { cause, not_run_from, path });
    }

    /// Tells the peer that the connection has ended, if that is still to do.
    #[cold]
    pub(super) fn say_farewell(
        &mut self,
        now: Nanos,
        burst: &mut Burst,
        sink: &mut dyn DatagramSink,
    ) {
        let State::Ended(ending) = &mut self.state else { return };
        let Some(mut path) = ending.path.take() else { return };
        let ours = &self.lanes.send.requests;
        // A peer that may lack some of our requests is first told where they end. It then knows
        // whether it has had them all, and so whether this is a clean close.
        let closing = (!ours.is_delivered()).then(|| Farewell::Closing(ours.last() as u32));
        let gone = Farewell::Gone(self.lanes.receive.requests.received() as u32);
        // Nothing acknowledges these, so each is said twice.
        for farewell in [closing, closing, Some(gone), Some(gone)].into_iter().flatten() {
            path.fill_farewell(now, &mut self.lanes, farewell, burst, &mut self.counters);
            self.send_burst(now, burst, sink);
        }
    }

    /// Takes the requests that were left unconfirmed. The farewell must have gone out before.
    pub fn take_unconfirmed(&mut self) -> UnconfirmedRequests {
        let State::Ended(Ending { not_run_from, path: None, .. }) = self.state else {
            unreachable!("the connection has not ended, or has not been transmitted since")
        };
        UnconfirmedRequests::take(&mut self.lanes.send.requests, not_run_from)
    }
}
