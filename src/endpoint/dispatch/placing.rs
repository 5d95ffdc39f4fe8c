//! Landing a long message in the program's memory while the rest of it is still on its way.
//!
//! The program says where, and none of its code may run under the engine's lock. So the place of
//! the message that grew last is found before a poll's read, which then copies straight to it.

use std::collections::HashMap;

use super::reassembly::Reassembler;
use crate::endpoint::state::States;
use crate::peer::Peer;
use crate::proto::{Assembly, Payloads};
use crate::unwind::shielded;
use crate::wire::{Lane, PerLane};

type Find = Box<dyn for<'a> Fn(&'a mut States, Peer, &[u8]) -> Option<&'a mut [u8]> + Send>;

/// Finds the place for a message from its head.
pub(in crate::endpoint) struct Placer {
    head_bytes: usize,
    find: Find,
}

/// The placers of the handlers that have one, by their IDs.
pub(in crate::endpoint) type Placers = PerLane<HashMap<u32, Placer>>;

impl Placer {
    pub fn new(
        head_bytes: usize,
        find: impl for<'a> Fn(&'a mut States, Peer, &[u8]) -> Option<&'a mut [u8]> + Send + 'static,
    ) -> Self {
        Self { head_bytes, find: Box::new(find) }
    }
}

/// What takes the middle of long messages during one read.
pub(super) struct Assembler<'a> {
    pub reassembler: &'a mut Reassembler,
    pub place: Option<Place<'a>>,
}

/// The room that is left for the message that is under way in one lane.
pub(super) struct Place<'a> {
    owner: (Peer, Lane),
    room: &'a mut [u8],
}

impl Place<'_> {
    /// Finds the place of the message that grew last, and moves there what has arrived of it.
    pub fn of_latest<'a>(
        reassembler: &mut Reassembler,
        placers: &Placers,
        states: &'a mut States,
    ) -> Option<Place<'a>> {
        let (owner @ (peer, lane), message) = reassembler.take_latest()?;
        let Placer { head_bytes, find } = placers[lane].get(&message.handler)?;
        let (head, arrived) = message.bytes.split_at_checked(*head_bytes)?;
        // If this fails, so will the handler's own try, which returns the request.
        let place = shielded(|| find(states, peer, head))??;
        let (filled, room) =
            place.get_mut(message.landed..)?.split_at_mut_checked(arrived.len())?;
        filled.copy_from_slice(arrived);
        reassembler.on_landed(owner, *head_bytes);
        Some(Place { owner, room })
    }
}

impl Assembly for Assembler<'_> {
    fn extend(&mut self, peer: Peer, lane: Lane, handler: u32, payloads: Payloads<'_>) {
        // Once some bytes have not gone to the place, those after them cannot.
        if let Some(Place { owner, room }) = self.place.take_if(|it| it.owner == (peer, lane))
            && let Some((filled, room)) = room.split_at_mut_checked(payloads.len())
            && self.reassembler.count_landed(owner, payloads.len())
        {
            payloads.copy_to(filled);
            self.place = Some(Place { owner, room });
        } else {
            self.reassembler.extend((peer, lane), handler, payloads);
        }
    }
}
