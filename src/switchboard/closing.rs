//! The ways that a connection ends: by agreement, by one side's word, or by being replaced.

use super::connection::{Connection, Phase};
use crate::circuit::status::{Farewell, widen};
use crate::circuit::{REPLIES, REQUESTS};
use crate::peer::Cause;
use crate::time::{Nanos, SECOND};

/// How long a closing side whose own requests are all confirmed waits for a silent peer.
const LINGER: Nanos = 2 * SECOND;

impl Connection {
    /// Ends without a farewell, which on a bare link the peer's successor would take for its own.
    pub(super) fn on_superseded(&mut self) {
        let closed = self.circuit.sender.lanes[REQUESTS].is_finished();
        self.mark_ended(if closed { Cause::Closed } else { Cause::Restarted });
    }

    #[cold]
    pub(super) fn on_farewell(&mut self, farewell: Farewell) {
        match farewell {
            Farewell::Closing(end) => {
                let end = widen(end, self.circuit.receiver.lanes[REQUESTS].consumed);
                self.circuit.wants_status |= self.peer_requests_end.replace(end).is_none();
                self.begin_close();
            }
            Farewell::Gone(from) => {
                self.not_run_from = widen(from, self.circuit.sender.lanes[REQUESTS].front);
                self.mark_ended(Cause::Closed);
            }
        }
    }

    /// Sends no more requests. The connection ends once both sides have handled the rest.
    pub fn begin_close(&mut self) {
        if self.circuit.farewell.is_none() {
            let requests = &mut self.circuit.sender.lanes[REQUESTS];
            requests.end = requests.back();
            self.circuit.farewell = Some(Farewell::Closing(requests.end as u32));
            self.circuit.wants_status = true;
        }
    }

    /// Ends the connection now. Requests that have arrived still run.
    pub fn end(&mut self, cause: Cause) {
        if self.is_open() {
            let received = self.circuit.receiver.lanes[REQUESTS].received;
            self.circuit.farewell = Some(Farewell::Gone(received as u32));
        }
        self.mark_ended(cause);
    }

    /// Ends the connection now, and runs no more of the peer's requests.
    pub fn abandon(&mut self, cause: Cause) {
        let requests = &mut self.circuit.receiver.lanes[REQUESTS];
        requests.inbox.clear();
        requests.received = requests.consumed;
        self.end(cause);
    }

    fn mark_ended(&mut self, cause: Cause) {
        if self.ended().is_none() {
            let level = if cause == Cause::Closed { log::Level::Info } else { log::Level::Warn };
            log::log!(level, "disconnected from {}: {cause}", self.route.remote);
            self.phase = Phase::Ended(cause);
        }
    }

    #[cold]
    pub(super) fn advance_close(&mut self) {
        if !self.circuit.sender.lanes[REQUESTS].is_finished() {
            return;
        }
        self.liveness.tighten(LINGER);
        let handled = self.circuit.receiver.lanes[REQUESTS].consumed;
        if self.peer_requests_end == Some(handled)
            && self.circuit.sender.lanes[REPLIES].backlog() == 0
        {
            self.end(Cause::Closed);
        }
    }
}
