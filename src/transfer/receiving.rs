//! The receiving end of transfers.

use super::{
    ACCEPTED, End, Memory, Offer, Outcome, PIECE_BYTES, Progress, TAKEN, Transfers, decline,
    direct, send_verdict,
};
use crate::{Context, Peer};

impl<O> Transfers<O> {
    /// Starts filling `memory` with the bytes that `peer` has offered, which must be at least as many.
    pub(crate) fn fetch(
        &mut self,
        context: &mut Context,
        peer: Peer,
        offer: Offer,
        memory: Memory,
        owner: O,
    ) {
        debug_assert!(memory.len() <= offer.bytes);
        let end = End { peer, memory, owner };
        if self.is_broken {
            self.finish_soon(context, end, Outcome::Failed);
        } else if end.memory.len() == 0 {
            send_verdict(context, peer, offer, TAKEN, 0);
            self.finish_soon(context, end, Outcome::Done);
        } else if offer.source.is_some()
            && context.uses_shared_memory(peer)
            && !self.unreadable.contains(&peer)
        {
            // A read takes long, so this endpoint's own offers go first. Two that exchange then read at once.
            self.to_read.push((end, offer));
            context.wake_at(context.now());
        } else {
            self.accept(context, end, offer);
        }
    }

    pub(super) fn read_directly(&mut self, context: &mut Context, mut end: End<O>, offer: Offer) {
        let source = offer.source.expect("only an offer with a source is read");
        match end.memory.place().map(|place| direct::read(source, place)) {
            Some(true) => {
                send_verdict(context, end.peer, offer, TAKEN, 0);
                end.finish(Outcome::Done, &mut self.ended);
            }
            Some(false) => {
                self.unreadable.insert(end.peer);
                self.accept(context, end, offer);
            }
            None => decline(context, end.peer, offer),
        }
    }

    fn accept(&mut self, context: &mut Context, end: End<O>, offer: Offer) {
        if context.check_peer(end.peer).is_err() {
            return self.finish_soon(context, end, Outcome::Failed);
        }
        let peer = end.peer;
        let bytes = end.memory.len();
        send_verdict(context, peer, offer, ACCEPTED, bytes);
        self.incoming.entry(peer).or_default().push_back(Progress {
            end: Some(end),
            moved: 0,
            bytes,
        });
    }

    /// Where the next piece from `peer` goes.
    #[inline]
    pub(super) fn place(&mut self, peer: Peer) -> Option<&mut [u8]> {
        let Progress { end, moved, .. } = self.incoming.get_mut(&peer)?.front_mut()?;
        let memory = &mut end.as_mut()?.memory;
        let left = memory.len() - *moved;
        if let Some(place) = memory.place() {
            return Some(&mut place[*moved..]);
        }
        // The piece must still land, or the later transfers would get the wrong bytes.
        self.waste.resize(left.min(PIECE_BYTES), 0);
        Some(&mut self.waste)
    }

    pub(super) fn on_landed(&mut self, peer: Peer, bytes: usize) {
        let Some(incoming) = self.incoming.get_mut(&peer) else { return };
        let Some(Progress { end, moved, .. }) = incoming.front_mut() else { return };
        *moved += bytes;
        let Some(end) = end.take_if(|end| bytes == 0 || *moved == end.memory.len()) else { return };
        end.finish(if bytes == 0 { Outcome::Failed } else { Outcome::Done }, &mut self.ended);
        incoming.pop_front();
        self.waste = Vec::new();
    }
}
