//! One transmission: for each channel that has changed, all that it and its connection can send.

use super::Protocol;
use super::channel::Outlet;
use super::lanes::{ActivePeers, Budget};
use super::table::Table;
use super::timers::Timers;
use crate::route::DatagramSink;
use crate::time::{NEVER, Nanos};

impl Protocol {
    /// Whether [`Self::transmit`] may have something to send. If not, it would only set timers, which
    /// can wait until a poll finds nothing to do. A steady exchange thus never pays for them.
    #[inline]
    pub fn must_transmit(&self, now: Nanos) -> bool {
        match *self.dirty {
            _ if self.joins.due_at() <= now => true,
            [] => false,
            [slot] => {
                let path = self.table.connection(slot).path();
                self.has_unset_timers
                    || !self.table[slot].channel.is_at_rest(now)
                    || path.is_none_or(|path| !path.waiting.is_empty() || path.is_being_tested())
            }
            _ => true,
        }
    }

    /// Sends all that can be sent.
    #[inline]
    pub fn transmit(&mut self, now: Nanos, sink: &mut dyn DatagramSink) {
        self.has_unset_timers = false;
        if self.joins.due_at() <= now {
            self.answer_joins(now, sink);
        }
        while let Some(slot) = self.dirty.pop() {
            self.transmit_channel(now, slot, sink);
        }
        while let Some(ring) = self.spare_rings.pop() {
            sink.hang_up(ring);
        }
    }

    #[inline(never)]
    fn transmit_channel(&mut self, now: Nanos, slot: usize, sink: &mut dyn DatagramSink) {
        let Self { table, timers, active_peers, budget, burst, handshake, .. } = self;
        table[slot].is_dirty = false;
        let outlet = &mut Outlet { now, burst, sink, handshake };
        let mut deadline = send_cells(table, timers, slot, outlet, active_peers, budget);
        if slot == table[slot].first {
            let (due_at, has_moved) = send_for_connection(table, slot, outlet);
            deadline = deadline.min(due_at);
            if has_moved {
                self.on_moved(slot);
            }
            if self.table.connection(slot).directory.is_some() {
                self.pass_to_further(slot);
            }
            if self.table.connection(slot).ended().is_some() {
                let Self { table, burst, handshake, .. } = self;
                let mut first = table.channel_mut(slot);
                first.say_farewell(&mut Outlet { now, burst, sink, handshake });
                first.connection.hang_up_rings(sink);
            }
        } else {
            self.pass_to_first(slot);
        }
        if cfg!(debug_assertions) {
            self.table.assert_invariants(slot);
        }
        let entry = &self.table[slot];
        if entry.channel.ended().is_none() {
            let set_for = self.timers.advance(slot, deadline);
            if set_for < deadline || entry.channel.holds_ack() {
                self.loose_timers.advance(slot, set_for);
            }
        } else if !entry.is_known {
            return self.forget(slot);
        }
        self.schedule(slot);
    }

    /// The first channel keeps the pacer's timer and sends the others' farewells, so it is
    /// transmitted after the further one in `slot`.
    #[inline(never)]
    fn pass_to_first(&mut self, slot: usize) {
        let has_ended = self.table[slot].channel.ended().is_some();
        let first = self.mark_dirty(self.table[slot].first);
        if has_ended && !first.connection.has_live_channels() {
            first.channel.repeat_closing();
        }
    }

    /// Has the further channels close or end with the first one, which is in `slot`.
    #[inline(never)]
    fn pass_to_further(&mut self, slot: usize) {
        let first = self.table.channel_mut(slot);
        let end = first.connection.ended();
        let is_closing = first.channel.is_closing();
        let Some(directory) = &mut first.connection.directory else { return };
        if end.is_some() || is_closing && !std::mem::replace(&mut directory.is_closing, true) {
            for slot in directory.live_slots() {
                let mut channel = self.mark_dirty(slot);
                match end {
                    Some(end) => channel.end(end),
                    None => channel.close(),
                }
            }
        }
    }
}

/// Sends what the channel in `slot` has, and what others have that wait for the same pipe. Returns
/// when it next needs its timer.
#[inline(always)]
fn send_cells(
    table: &mut Table,
    timers: &mut Timers,
    slot: usize,
    outlet: &mut Outlet<'_>,
    active_peers: &ActivePeers,
    budget: &mut Budget,
) -> Nanos {
    let now = outlet.now;
    let mut channel = table.channel_mut(slot);
    channel.apply_deferred();
    if !channel.connection.is_open() {
        return NEVER;
    }
    channel.advance_close();
    channel.tune(now, active_peers, budget);
    channel.connection.ring().into_iter().for_each(|ring| ring.is_full = false);
    channel.wait_for_turn();
    while let Some((sender, cells)) =
        channel.connection.path_mut().and_then(|path| path.next_sender(now))
    {
        if sender == slot {
            channel.send_in_turn(cells, outlet);
        } else {
            let mut other = table.channel_mut(sender);
            other.send_in_turn(cells, outlet);
            timers.advance(sender, other.arm_timers(now).min(other.channel.trim_deadline()));
            channel = table.channel_mut(slot);
        }
    }
    channel.send_control(outlet);
    channel.arm_timers(now).min(channel.channel.trim_deadline())
}

/// Sends what belongs to the connection of the first channel in `slot`. Returns when that next
/// needs the timer, and whether it has followed its peer to a new address.
#[inline(always)]
fn send_for_connection(table: &mut Table, slot: usize, outlet: &mut Outlet<'_>) -> (Nanos, bool) {
    let mut first = table.channel_mut(slot);
    let Some(path) = first.connection.path() else {
        let counters = &mut first.channel.counters;
        let retry_at = first.connection.redial(outlet.now, outlet.handshake, outlet.sink, counters);
        return (retry_at.min(first.connection.liveness.deadline()), false);
    };
    let mut deadline = path.next_turn_at().min(first.connection.liveness.deadline());
    let mut has_moved = false;
    if path.is_being_tested() {
        has_moved = first.test_path(outlet);
        deadline = deadline.min(first.connection.move_deadline());
    }
    if first.connection.directory.is_some() && first.connection.is_open() {
        first.send_farewells(outlet);
        deadline =
            first.connection.directory.iter().fold(deadline, |at, it| at.min(it.repeat_at()));
    }
    (deadline, has_moved)
}
