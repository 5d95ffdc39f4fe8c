//! One-way calls that are under way.
//!
//! A server confirms a request when it has queued the call, and may still refuse it, run out of time or
//! be killed. So the caller keeps each one until its final answer, and returns it to the program if it
//! has failed. Their number is limited, which makes the caller wait for a slow server.

use std::collections::HashMap;

use crate::rpc::error::Error;
use crate::{Cause, Failure, Outcome, Peer, RequestId, Returned};

/// A caller waits while it has this many calls or bytes under way to one peer. A handler cannot wait, and
/// may post as much again. With a server's default limits, none of those is refused as busy.
const WINDOW_CALLS: usize = 8192;
const WINDOW_BYTES: usize = 32 << 20;

#[derive(Default)]
pub(super) struct OneWayCalls(HashMap<Peer, PeerCalls>);

#[derive(Default)]
struct PeerCalls {
    calls: HashMap<u32, OneWayCall>,
    bytes: usize,
    /// How many of the procedures have begun.
    begun: usize,
}

struct OneWayCall {
    id: RequestId<[u8]>,
    /// Its number and its arguments.
    message: Vec<u8>,
    has_begun: bool,
}

impl OneWayCalls {
    /// Whether a caller that can wait need not.
    pub fn has_room(&self, peer: Peer) -> bool {
        self.is_within(peer, 1)
    }

    pub fn is_full(&self, peer: Peer) -> bool {
        !self.is_within(peer, 2)
    }

    fn is_within(&self, peer: Peer, windows: usize) -> bool {
        self.0.get(&peer).is_none_or(|of_peer| {
            of_peer.calls.len() < windows * WINDOW_CALLS && of_peer.bytes < windows * WINDOW_BYTES
        })
    }

    /// Whether no call to `peer` is still waiting to run.
    pub fn have_all_begun(&self, peer: Peer) -> bool {
        self.0.get(&peer).is_none_or(|of_peer| of_peer.begun == of_peer.calls.len())
    }

    pub fn add(&mut self, peer: Peer, number: u32, id: RequestId<[u8]>, arguments: &[u8]) {
        let message = [&number.to_be_bytes(), arguments].concat();
        let of_peer = self.0.entry(peer).or_default();
        of_peer.bytes += message.len();
        of_peer.calls.insert(number, OneWayCall { id, message, has_begun: false });
    }

    pub fn on_begun(&mut self, peer: Peer, number: u32) {
        if let Some(of_peer) = self.0.get_mut(&peer)
            && let Some(call) = of_peer.calls.get_mut(&number)
            && !call.has_begun
        {
            call.has_begun = true;
            of_peer.begun += 1;
        }
    }

    /// Forgets a call that has ended, with `error` if it has failed. Returns what the program must
    /// hear of it.
    pub fn end(
        &mut self,
        peer: Peer,
        number: u32,
        was_sent: bool,
        error: Option<&Error>,
    ) -> Option<Returned> {
        let of_peer = self.0.get_mut(&peer)?;
        let call = of_peer.calls.remove(&number)?;
        of_peer.bytes -= call.message.len();
        of_peer.begun -= usize::from(call.has_begun);
        if of_peer.calls.is_empty() {
            self.0.remove(&peer);
        }
        let error = error?;
        let failure = match *error {
            // The procedure has dropped a responder that nobody waits for, or outlives its caller.
            Error::Abandoned => return None,
            Error::PeerLost { cause: Cause::Closed, .. } if call.has_begun => return None,
            Error::PeerLost { cause, .. } => Failure::Disconnected(cause),
            Error::Panicked => Failure::Panicked,
            _ => Failure::Declined,
        };
        let outcome = if call.has_begun || failure == Failure::Panicked {
            Outcome::Ran
        } else if error.is_safe_to_retry() || !was_sent {
            Outcome::NotRun
        } else {
            Outcome::MayHaveRun
        };
        let returned = Returned::new(peer, call.id, call.message, failure, outcome);
        Some(if failure == Failure::Declined { returned.with_reason(error) } else { returned })
    }
}
