//! What a poll does while memory for long messages is short: it resumes the channels that have waited,
//! and takes their shares from peers that have stopped.

use super::Dispatcher;
use crate::peer::{Cause, Peer};
use crate::proto::Channel;
use crate::runtime::Engine;
use crate::time::{Nanos, SECOND};

const TICK: Nanos = SECOND;
/// A peer has stalled after this many ticks with no progress. Counting ticks, and not time, keeps a
/// program that has not polled for long from blaming its peers.
const STALL_TICKS: u8 = 10;

/// Watches a count that should be going up.
#[derive(Default)]
pub(super) struct Stall {
    mark: u64,
    ticks: u8,
}

impl Stall {
    /// Returns whether `count` has long moved by less than `least`.
    pub fn on_tick(&mut self, count: u64, least: u64) -> bool {
        if count.abs_diff(self.mark) >= least {
            *self = Self { mark: count, ticks: 0 };
        } else {
            self.ticks = self.ticks.saturating_add(1);
        }
        self.ticks >= STALL_TICKS
    }
}

impl Dispatcher {
    /// Whether a lane may have to wait. Every message then takes a turn, where that is decided.
    #[inline(always)]
    pub(super) fn is_tight(&self) -> bool {
        self.reassembler.is_tight() || self.replies.is_tight()
    }

    pub fn accounted_bytes(&self) -> [usize; 2] {
        [self.reassembler.total_bytes(), self.replies.total_bytes()]
    }

    /// Ends a poll in which memory has been [tight](Self::is_tight).
    #[cold]
    pub(super) fn tend_load(&mut self, engine: &mut Engine) {
        if engine.now >= self.next_tick {
            self.next_tick = engine.now + TICK;
            self.on_tick(engine);
        }
        self.context.alarm = self.context.alarm.min(self.next_tick);
        for channel in
            self.reassembler.take_resumed().into_iter().chain(self.replies.take_resumed())
        {
            engine.protocol.resume(channel);
        }
    }

    fn on_tick(&mut self, engine: &mut Engine) {
        self.reassembler.on_tick();
        let protocol = &mut engine.protocol;
        let delivered = |connection: Peer| {
            let channels = protocol.with_channels(connection).into_iter();
            channels.filter_map(|peer| protocol.channel(peer)).map(Channel::cells_delivered).sum()
        };
        for connection in self.replies.on_tick(delivered) {
            if let Some(mut first) = protocol.channel_mut(connection) {
                first.abandon(Cause::Stalled);
            }
        }
        engine.transmit();
    }

    /// Has the long replies that handlers have just made for `peer` count against its connection.
    #[inline(always)]
    pub(super) fn charge_replies(&mut self, peer: Peer) {
        if self.context.answers.long_cells() >= super::replies::MIN_COUNTED_CELLS {
            self.charge_long_replies(peer);
        }
    }

    #[inline(never)]
    fn charge_long_replies(&mut self, peer: Peer) {
        let connection = self.context.connection_of(peer).expect("it has just had a turn");
        self.replies.charge(connection, self.context.answers.messages_mut());
    }
}
