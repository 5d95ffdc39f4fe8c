//! The ways that a channel ends: by agreement, by one side's word, or with its connection.
//!
//! A side that closes says `Closing`, with the end of its request lane, and the other answers in
//! kind. Each goes on until its own requests are confirmed and the other's are answered. The first
//! to get there says `Gone`.
//!
//! The first channel's end is the connection's, so it says `Closing` only when it is the last.
//! Nothing acknowledges its `Gone`, so a side that has nothing outstanding takes the loss of its
//! peer for a lost `Gone`. Any other loss is reported with its cause.

use super::sending::Outlet;
use super::{Channel, ChannelMut, State};
use crate::peer::Cause;
use crate::proto::connection::{Directory, End};
use crate::proto::lanes::UnconfirmedRequests;
use crate::time::{Nanos, SECOND};
use crate::wire::{Farewell, PerLane, widen};

/// How long a closing side that has nothing outstanding waits for a silent peer, if peers have no
/// timeout.
const LINGER: Nanos = 30 * SECOND;

/// A peer that is held back by its windows has at least this many requests unanswered. So a peer
/// with fewer unanswered has sent all that it had.
const STREAM_REQUESTS: u64 = 8;

impl Channel {
    #[inline]
    pub fn ended(&self) -> Option<Cause> {
        if let State::Ended { cause, .. } = self.state { Some(cause) } else { None }
    }

    /// Whether either side has begun to close it. That can be before its connection has opened.
    #[inline]
    pub(in crate::proto) fn is_closing(&self) -> bool {
        self.lanes.send.requests.is_closed()
    }

    /// Makes a closing channel send another status. A first channel needs this when the last further
    /// channel ends, as it may not say `Closing` before.
    pub(in crate::proto) fn repeat_closing(&mut self) {
        self.wants_status |= matches!(self.state, State::Closing { .. });
    }

    /// Whether the peer is known to have requests that have not arrived: it has said where they
    /// end, or some cells show that others are missing.
    fn lacks_requests(&self) -> bool {
        let lane = &self.lanes.receive.requests;
        lane.is_incomplete()
            || matches!(self.state, State::Closing { peer_end: Some(end), .. } if lane.received() < end)
    }

    fn gone(&self, has_cut_others: bool) -> Farewell {
        let not_run_from = self.lanes.receive.requests.received() as u32;
        Farewell::Gone {
            not_run_from,
            end: Some(self.lanes.send.requests.last() as u32),
            has_cut_others,
            cause: match self.ended() {
                Some(Cause::Stalled) => Cause::TooSlow,
                cause => cause.unwrap_or(Cause::Closed),
            },
        }
    }
}

impl ChannelMut<'_> {
    /// Sends no more requests. The channel ends once both sides have handled the rest.
    pub fn close(&mut self) {
        self.apply_deferred();
        let channel = &mut *self.channel;
        channel.lanes.send.requests.close();
        if matches!(channel.state, State::Open) && self.connection.is_open() {
            let sent_before =
                channel.lanes.send.requests.next() + channel.lanes.send.replies.next();
            channel.state = State::Closing { peer_end: None, sent_before };
            channel.wants_status = true;
        }
    }

    /// Whether this is a first channel, which must wait for further ones to end.
    fn outlives_others(&self) -> bool {
        self.channel.is_first() && self.connection.has_live_channels()
    }

    /// What each status says while the channel is closing.
    #[inline]
    pub(super) fn closing_farewell(&self) -> Option<Farewell> {
        (matches!(self.channel.state, State::Closing { .. }) && !self.outlives_others())
            .then(|| Farewell::Closing(self.channel.lanes.send.requests.last() as u32))
    }

    /// `is_first_word` says that nothing else has come from the peer on a channel that we opened.
    #[cold]
    pub(super) fn on_farewell(&mut self, farewell: Farewell, is_first_word: bool) {
        match farewell {
            Farewell::Closing(end) => self.on_closing(end),
            Farewell::Gone { not_run_from, end, has_cut_others, cause } => {
                end.into_iter().for_each(|end| self.on_closing(end));
                let front = self.channel.lanes.send.requests.front();
                let cause =
                    if has_cut_others && cause == Cause::Closed { Cause::Abandoned } else { cause };
                self.end_at(End::PeerLeft(cause), widen(not_run_from, front, u32::MAX));
            }
            Farewell::NoChannel if is_first_word => self.end_at(End::Refused, 0),
            // The keeper may be here while a handler has some of the cells, so none are discarded.
            Farewell::NoChannel => self.end(End::Lost(Cause::ProtocolViolation)),
        }
    }

    fn on_closing(&mut self, end: u32) {
        self.close();
        let channel = &mut *self.channel;
        let State::Closing { peer_end, .. } = &mut channel.state else {
            unreachable!("only a live channel of an open connection takes in datagrams")
        };
        let end = widen(end, channel.lanes.receive.requests.consumed(), u32::MAX);
        // The peer may have missed our own `Closing`, so its first one gets an answer.
        channel.wants_status |= peer_end.replace(end).is_none();
    }

    /// Ends a closing channel once both sides have handled everything.
    #[inline]
    pub(in crate::proto) fn advance_close(&mut self) {
        let State::Closing { peer_end: Some(end), .. } = self.channel.state else { return };
        if !self.has_nothing_outstanding() {
            return;
        }
        let lanes = &self.channel.lanes;
        if end == lanes.receive.requests.consumed() && lanes.send.replies.backlog() == 0 {
            self.end(End::Agreed);
        } else if self.channel.is_first() {
            self.connection.liveness.ensure_timeout(LINGER);
        }
    }

    /// Whether the channel is closing, and would lose no request if it ended now.
    #[cold]
    fn has_nothing_outstanding(&self) -> bool {
        let State::Closing { peer_end, sent_before } = self.channel.state else { return false };
        let PerLane { requests, replies } = &self.channel.lanes.send;
        // The peer's `Closing` can be lost together with its `Gone`. Without either, it has nothing
        // more to send if it was there to hear our `Closing`, or was not in the middle of a stream.
        let was_there = || requests.received() + replies.received() > sent_before;
        let theirs = &self.channel.lanes.receive.requests;
        let unsettled = || replies.requests_answered() + theirs.received() - theirs.consumed();
        let seems_done = || was_there() || unsettled() < STREAM_REQUESTS;
        requests.is_finished()
            && !(self.channel.lacks_requests() || self.outlives_others())
            && (peer_end.is_some() || seems_done())
    }

    /// Whether both sides' requests have all been handled, so that a close which has run out of time
    /// lacks only the final `Gone`.
    pub fn is_all_but_closed(&self) -> bool {
        self.has_nothing_outstanding() && self.channel.lanes.receive.requests.is_idle()
    }

    /// Whether the peer has received all that it ever will.
    pub fn has_delivered(&mut self) -> bool {
        self.apply_deferred();
        self.channel.is_delivered()
    }

    /// Ends the channel now, and runs no more of the peer's requests.
    pub fn abandon(&mut self, cause: Cause) {
        self.end(End::Abandoned(cause));
    }

    /// Ends the channel with no farewell, even if it has ended already and still owes one.
    pub(in crate::proto) fn end_in_child(&mut self) {
        self.end(End::Forked);
        if let State::Ended { cause, .. } = &mut self.channel.state {
            *cause = Cause::Forked;
        }
        if self.connection.ended() != Some(End::Forked) {
            self.connection.hang_up();
        }
    }

    pub(in crate::proto) fn end(&mut self, end: End) {
        self.end_at(end, u64::MAX);
    }

    fn end_at(&mut self, end: End, not_run_from: u64) {
        self.apply_deferred();
        if let End::Abandoned(_) | End::Forked = end {
            self.channel.lanes.receive.requests.discard();
        }
        if self.channel.ended().is_some() {
            return;
        }
        let unless_closed =
            |cause| if self.has_nothing_outstanding() { Cause::Closed } else { cause };
        let cause = match end {
            End::PeerLeft(Cause::Closed) if self.channel.lacks_requests() => Cause::Abandoned,
            End::Agreed => Cause::Closed,
            End::Refused => Cause::TooManyPeers,
            End::Lost(cause) => unless_closed(cause),
            End::Replaced => unless_closed(Cause::Restarted),
            End::Forked => Cause::Forked,
            End::PeerLeft(cause) | End::Abandoned(cause) => cause,
        };
        let channel = &mut *self.channel;
        let connection = &mut *self.connection;
        channel.state = State::Ended { cause, not_run_from };
        if let Some((path, _)) = connection.outlet() {
            channel.recovery.give_up(&mut path.pipe);
            if std::mem::take(&mut channel.is_waiting) {
                path.waiting.retain(|&slot| slot != channel.peer.index());
            }
        }
        if channel.is_first() {
            return connection.end(end);
        }
        // When the whole connection ends, its own farewell is enough for a channel that is idle.
        let is_idle = channel.lanes.send.all(|lane| lane.backlog() == 0)
            && channel.lanes.receive.requests.is_idle();
        let farewell = match end {
            _ if connection.ended().is_some() => (!is_idle).then(|| channel.gone(false)),
            End::PeerLeft(_) => Some(Farewell::NoChannel),
            End::Refused => None,
            _ => Some(channel.gone(false)),
        };
        let is_cut = connection.ended().is_some() && !channel.lanes.send.requests.is_delivered();
        let directory = connection.directory();
        directory.has_cut_requests |= is_cut;
        directory.on_ended(channel.number, farewell);
    }

    /// Tells the peer that the connection has ended, if that is still to do.
    #[cold]
    pub(in crate::proto) fn say_farewell(&mut self, outlet: &mut Outlet<'_>) {
        let is_news = !matches!(
            self.connection.ended(),
            Some(End::PeerLeft(_) | End::Replaced | End::Forked)
        );
        if let Some((path, _)) = self.connection.outlet().filter(|_| is_news) {
            // The `Gone` of a bare link does not say where our requests end. A peer that may lack some
            // is told that first, so that it knows whether this is a clean close.
            let ours = &self.channel.lanes.send.requests;
            let closing = (path.link.format().is_bare() && !ours.is_delivered())
                .then(|| Farewell::Closing(ours.last() as u32));
            let directory = self.connection.directory.as_deref();
            let gone = Some(self.channel.gone(directory.is_some_and(|it| it.has_cut_requests)));
            // Nothing acknowledges these, so each is said twice.
            let others = directory.map(Directory::unanswered).unwrap_or_default();
            for &(number, farewell) in others.iter().chain(&others) {
                self.send_farewell(number, farewell, outlet);
            }
            for farewell in [closing, closing, gone, gone].into_iter().flatten() {
                self.send_farewell(0, farewell, outlet);
            }
        }
        self.connection.hang_up();
    }

    /// Takes the requests that were left unconfirmed. The farewell must have gone out before.
    pub fn take_unconfirmed(&mut self) -> UnconfirmedRequests {
        let State::Ended { not_run_from, .. } = self.channel.state else {
            unreachable!("the channel has not ended")
        };
        debug_assert!(!self.channel.is_first() || self.connection.outlet().is_none());
        UnconfirmedRequests::take(&mut self.channel.lanes.send.requests, not_run_from)
    }
}
