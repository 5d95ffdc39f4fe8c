//! The sending end of transfers.

use std::collections::VecDeque;

use super::{
    ACCEPTED, DATA, End, MIN_SWEEP, Memory, Offer, Outcome, PIECE_BYTES, Progress, TAKEN,
    Transfers, Verdict,
};
use crate::{Context, Error, Peer};

/// The accepted transfers to one peer.
pub(super) struct Outgoing<O> {
    pub unsent: VecDeque<Progress<O>>,
    /// Those whose last bytes are on their way.
    pub unconfirmed: VecDeque<End<O>>,
}

impl<O> Transfers<O> {
    /// Starts a transfer from `memory`. The caller must get the offer to `peer`.
    pub(crate) fn offer(
        &mut self,
        context: &mut Context,
        peer: Peer,
        memory: Memory,
        owner: O,
    ) -> Offer {
        if self.offered.len() >= self.sweep_at {
            self.offered.retain(|_, end| !end.memory.is_cancelled());
            self.sweep_at = MIN_SWEEP.max(2 * self.offered.len());
        }
        self.last_id = self.last_id.wrapping_add(1);
        while self.offered.contains_key(&self.last_id) {
            self.last_id = self.last_id.wrapping_add(1);
        }
        let has_room = context.max_message_bytes(peer) >= Offer::MIN_MESSAGE_BYTES_FOR_SOURCE;
        let source = (has_room && context.uses_shared_memory(peer)).then(|| memory.source());
        let offer = Offer { id: self.last_id, bytes: memory.len(), source };
        let end = End { peer, memory, owner };
        if self.is_broken {
            self.finish_soon(context, end, Outcome::Failed);
        } else {
            self.offered.insert(offer.id, end);
        }
        offer
    }

    pub(super) fn on_verdict(&mut self, context: &mut Context, peer: Peer, verdict: Verdict) {
        let id = verdict.id;
        let is_theirs = self.offered.get(&id).is_some_and(|end| end.peer == peer);
        let end = if is_theirs { self.offered.remove(&id) } else { None };
        match (verdict.kind, end) {
            (ACCEPTED, end) => {
                let empty = || Outgoing { unsent: VecDeque::new(), unconfirmed: VecDeque::new() };
                let outgoing = self.outgoing.entry(peer).or_insert_with(empty);
                let offered = end.as_ref().map_or(0, |end| end.memory.len());
                let bytes = verdict.bytes.min(offered as u64) as usize;
                outgoing.unsent.push_back(Progress { end, moved: 0, bytes });
                outgoing.advance(context, peer, &mut self.ended);
            }
            (TAKEN, Some(end)) => end.finish(Outcome::Done, &mut self.ended),
            (_, Some(end)) => end.finish(Outcome::Declined, &mut self.ended),
            (_, None) => {}
        }
    }
}

impl<O> Outgoing<O> {
    /// Sends what there is room for, and ends what has been confirmed. Returns whether anything is left.
    pub(super) fn advance(
        &mut self,
        context: &mut Context,
        peer: Peer,
        ended: &mut Vec<O>,
    ) -> bool {
        while let Some(Progress { end, moved, bytes }) = self.unsent.front_mut() {
            let most = PIECE_BYTES.min(context.max_message_bytes(peer)).min(*bytes - *moved);
            let posted = end.as_ref().and_then(|end| {
                end.memory.send(*moved, most, |piece| context.post_from(peer, DATA, piece))
            });
            match posted {
                Some(Err(Error::Full)) => break,
                // The peer has gone, which has its own event.
                Some(Err(_)) => return true,
                Some(Ok(posted)) => *moved += posted,
                None => {
                    _ = context.enqueue(peer, DATA, [&[][..]]);
                    self.unsent.pop_front();
                    continue;
                }
            }
            if let Some(end) = end.take_if(|_| moved == bytes) {
                self.unconfirmed.push_back(end);
                self.unsent.pop_front();
            }
        }
        self.end_confirmed(ended);
        let has_more = !self.unsent.is_empty() || !self.unconfirmed.is_empty();
        if has_more {
            context.wake_on_room(peer);
        }
        has_more
    }

    pub(super) fn end_confirmed(&mut self, ended: &mut Vec<O>) {
        while self.unconfirmed.front().is_some_and(|end| end.memory.is_free()) {
            let end = self.unconfirmed.pop_front().expect("it has just been looked at");
            end.finish(Outcome::Done, ended);
        }
    }
}
