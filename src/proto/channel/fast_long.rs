//! The [fast path](super::fast_path) for a message of several cells.
//!
//! Coming in, all but its last cell take the [short cut](crate::proto::assembly), and the last is
//! then treated like a lone message. Going out, its first burst is on the wire before it is in its
//! lane.

use super::{Channel, ChannelMut};
use crate::proto::assembly::{Payloads, ShortCut};
use crate::proto::lanes::Messages;
use crate::route::DatagramSink;
use crate::time::Nanos;
use crate::wire::cell::{Cell, Kind, PAYLOAD_BYTES};
use crate::wire::{Base, Burst, Lane, PerLane, Piece, continued_run_length};

impl Channel {
    /// Whether the next cells of `lane` may take the short cut. A reply to no request is left for
    /// the dispatcher to find.
    #[inline(always)]
    pub(super) fn may_assemble(&self, lane: Lane, kind: Kind) -> bool {
        self.fast_path.is_on
            && kind != Kind::Receipt
            && self.lanes.receive[lane].is_drained()
            && (lane == Lane::Requests || self.lanes.send.requests.backlog() > 0)
    }

    /// Takes the part of a long message that starts the `cells` of a datagram, if it may. Returns
    /// how many cells that is.
    #[inline]
    pub(super) fn take_long(
        &mut self,
        cells: &[Cell],
        bases: PerLane<Base>,
        short_cut: &mut ShortCut<'_>,
    ) -> Option<usize> {
        let first = cells.first()?;
        let lane = Lane::of(first).filter(|&lane| self.may_assemble(lane, first.kind()))?;
        let receive =
            Some(&self.lanes.receive[lane]).filter(|it| it.is_next(first, bases[lane]))?;
        let continued = continued_run_length(cells).min(receive.room());
        let ends = cells.len() <= receive.room()
            && cells.get(continued).is_some_and(|last| last.flow() == first.flow_after(continued));
        let cells = if ends { cells } else { &cells[..continued] };
        Some(self.assemble_cells(lane, cells, continued, short_cut)).filter(|&taken| taken > 0)
    }

    /// Takes the `continued` ones at the start of `cells`, which are the next of `lane`, and their
    /// message's last if nothing follows that. Returns how many it has taken.
    #[inline(always)]
    pub(super) fn assemble_cells(
        &mut self,
        lane: Lane,
        cells: &[Cell],
        continued: usize,
        short_cut: &mut ShortCut<'_>,
    ) -> usize {
        let (middle, rest) = cells.split_at(continued);
        if let Some(first) = middle.first() {
            self.assemble(lane, first.handler(), Payloads::Cells(middle), short_cut);
        }
        continued + usize::from(matches!(rest, [last] if self.end_alone(lane, last, short_cut)))
    }

    #[inline(always)]
    pub(super) fn assemble(
        &mut self,
        lane: Lane,
        handler: u32,
        payloads: Payloads<'_>,
        short_cut: &mut ShortCut<'_>,
    ) {
        if payloads.len() > 0 {
            short_cut.assembly.extend(self.peer, lane, handler, payloads);
            self.lanes.receive[lane].pass_through(payloads.len() / PAYLOAD_BYTES);
        }
    }

    /// Takes `last`, the next cell of `lane`, if it ends a long message that can be handled at once.
    #[inline(always)]
    pub(super) fn end_alone(
        &mut self,
        lane: Lane,
        last: &Cell,
        short_cut: &mut ShortCut<'_>,
    ) -> bool {
        let is_lone = short_cut.may_end
            && last.kind() != Kind::Receipt
            && self.lanes.receive[lane].is_incomplete()
            && self.may_run_alone(lane, last);
        if is_lone {
            self.lanes.receive[lane].accept_as_lent();
            short_cut.may_end = false;
            short_cut.lone = Some((self.peer, *last));
        }
        is_lone
    }
}

impl ChannelMut<'_> {
    /// As [`Self::send_lone`], for `messages` that lie in one buffer. If their first burst can be
    /// sent, they all move to the lane, and the general path sends the rest.
    #[inline(never)]
    pub fn send_long(
        &mut self,
        lane: Lane,
        messages: &mut Messages,
        (burst, sink): (&mut Burst, &mut dyn DatagramSink),
        now: impl FnOnce() -> Nanos,
    ) -> bool {
        let Some(piece) = messages.only_piece().filter(|_| self.may_send_alone(lane)) else {
            return false;
        };
        let channel = &mut *self.channel;
        let Some((path, route)) = self.connection.outlet().filter(|(it, _)| it.waiting.is_empty())
        else {
            return false;
        };
        let number = channel.lanes.send[lane].next();
        let wanted = piece.cells();
        let piece = piece.slice(0..wanted.min(channel.lanes.send[lane].unused_credit()));
        if let Some(ring) = &path.ring {
            let written =
                ring.is_introduced.then(|| sink.write(ring.id, &channel.label(ring, lane), piece));
            return written.is_some_and(|written| {
                self.after_lone_write(now, lane, written, |queue| queue.append(messages))
            });
        }
        path.link.start(burst, channel.number, path.pipe.size.cells());
        let count = piece.cells().min(burst.room());
        let is_in_reach = number + count as u64 <= Base::reach(number).end;
        if !(is_in_reach && path.link.has_link_cells() && path.pipe.has_room_for(count)) {
            return false;
        }
        burst.push_run(lane, Piece::slice(piece, 0..count), number);
        path.link.seal(burst, channel.number, channel.lane_fields().acks);
        let datagrams = burst.datagrams() as u64;
        let per_datagram = burst.per_datagram();
        let outcome = sink.send(route, burst.cells(), per_datagram);

        let now = now();
        path.after_burst(now, count);
        self.after_lone_send(now, lane, [count, wanted], |queue| queue.append(messages));
        self.note_send(now, outcome, datagrams);
        true
    }
}
