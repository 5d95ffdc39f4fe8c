//! What a channel does as time passes: probes, keep-alive, and fitting its memory to its traffic.

use super::{Channel, ChannelMut};
use crate::proto::connection::End;
use crate::proto::lanes::{ActivePeers, Budget};
use crate::route::DatagramSink;
use crate::time::{NEVER, Nanos, SECOND};

/// How often the buffers of a channel that is in use are trimmed.
pub(super) const TRIM_INTERVAL: Nanos = SECOND;
/// Fewer cells than this between two trims fit any window, so there is nothing to tune.
const TUNED_FROM_CELLS: u64 = 128;

impl Channel {
    /// How many cells have crossed since it was last trimmed.
    #[inline]
    fn recent_cells(&self) -> u64 {
        self.counters.cells_sent + self.counters.cells_received - self.trimmed_cells
    }

    /// When its memory needs another look. An idle channel has no timer.
    #[inline]
    pub(in crate::proto) fn trim_deadline(&self) -> Nanos {
        if self.recent_cells() > 0 || self.lanes.is_tuning() { self.trim_at } else { NEVER }
    }

    /// Whether an acknowledgement is being held back, for cells to carry it.
    #[inline]
    pub(in crate::proto) fn holds_ack(&self) -> bool {
        self.acks.due_at() != NEVER
    }

    /// Makes an acknowledgement that is being held back due now, if it would be by `horizon`.
    pub(in crate::proto) fn hasten_ack(&mut self, now: Nanos, horizon: Nanos) {
        self.acks.hasten(now, horizon);
    }

    /// Gives back what it has borrowed, before it is dropped.
    pub(in crate::proto) fn repay(&mut self, budget: &mut Budget) {
        self.lanes.repay(budget);
    }
}

impl ChannelMut<'_> {
    /// Fits the credit and the windows to the path, before the channel sends.
    #[inline]
    pub(in crate::proto) fn tune(
        &mut self,
        now: Nanos,
        active_peers: &ActivePeers,
        budget: &mut Budget,
    ) {
        let is_neighbour = self.connection.is_neighbour();
        let (channel, Some(path)) = (&mut *self.channel, self.connection.path_mut()) else {
            return;
        };
        if is_neighbour {
            // It sends into no socket's buffer, and has no wire to fill.
            return channel.lanes.share.set_bytes(None);
        }
        let part = active_peers.part_for(now, &channel.activity, path.pipe.shortest_round_trip());
        channel.lanes.share.set_bytes(Some(part));
        if channel.lanes.is_tuning()
            || path.pipe.is_long() && channel.recent_cells() >= TUNED_FROM_CELLS
        {
            channel.lanes.tune(now, path.pipe.load(active_peers.wait_in_buffer(now)), budget);
            if channel.lanes.is_peer_short_of_credit() {
                channel.acks.on_credit_changed(now);
            }
        }
    }

    /// Acts on whichever deadlines have passed.
    pub(in crate::proto) fn on_timer(
        &mut self,
        now: Nanos,
        sink: &dyn DatagramSink,
        budget: &mut Budget,
    ) {
        if self.channel.ended().is_some() {
            return;
        }
        self.apply_deferred();
        if self.arm_probe_timer(now) <= now {
            self.channel.recovery.on_probe_timeout(now, || sink.is_backed_up());
        }
        let is_quiet = self.channel.is_first() && self.connection.liveness.deadline() <= now;
        if is_quiet || now >= self.channel.trim_at {
            self.trim(now, budget);
        }
        if is_quiet {
            self.check_liveness(now, sink);
        }
    }

    fn trim(&mut self, now: Nanos, budget: &mut Budget) {
        let channel = &mut *self.channel;
        channel.trimmed_cells += channel.recent_cells();
        channel.trim_at = now + TRIM_INTERVAL;
        channel.lanes.trim(budget);
        channel.recovery.trim();
        if channel.lanes.is_overcommitted() {
            channel.acks.on_credit_changed(now);
        }
    }

    /// Gives a quiet peer up, or asks whether it is there.
    fn check_liveness(&mut self, now: Nanos, sink: &dyn DatagramSink) {
        self.connection.ask_host(sink);
        if let Err(cause) = self.connection.check_liveness(now) {
            return self.end(End::Lost(cause));
        }
        let must_hold_back = self.connection.liveness.is_overdue() && sink.is_backed_up();
        if self.connection.is_open() && !must_hold_back {
            self.channel.recovery.request_probe();
        }
    }
}
