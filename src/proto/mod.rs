//! The protocol: all the connections of an endpoint, as one state machine.
//!
//! It does no I/O, reads no clock and runs none of the program's code. Datagrams, faults and the
//! time go in. Datagrams come out through a [`DatagramSink`], and cells for the handlers as
//! [`Turn`]s. [`Protocol`] says who may call what.

mod assembly;
mod channel;
mod connection;
mod further;
mod handshake;
mod lanes;
mod link;
mod receive;
mod recovery;
mod setup;
mod table;
#[cfg(test)]
mod tests;
mod timers;
mod transmit;
mod turn;
mod turn_queue;

use std::time::Duration;

pub(crate) use assembly::{Assembly, Payloads, ShortCut};
pub(crate) use channel::{Backlog, Channel, ChannelMut, Confirmation, Lone};
pub(crate) use connection::MAX_CHANNELS;
pub(crate) use handshake::{Member, Policy, STEERING_BYTE};
pub(crate) use lanes::{Messages, UnconfirmedRequest, UnconfirmedRequests};
pub(crate) use receive::SetupResponse;
pub(crate) use recovery::MAX_ACK_DELAY;
pub(crate) use setup::Callee;
pub(crate) use turn::{Opened, Turn, TurnInput};

use crate::counters::Counters;
use crate::key::{Clients, Identity, Secret};
use crate::peer::Peer;
use crate::record::RingId;
use crate::route::DatagramSink;
use crate::time::Nanos;
use crate::wire::{Burst, Framing};
use handshake::{Cookies, Handshake, JoinQueue};
use lanes::{ActivePeers, Budget};
use setup::{Applicant, RefusalLog};
use table::Table;
use timers::Timers;
use turn_queue::TurnQueue;

/// Bounds the work of one poll when many peers' timers are due together.
const MAX_TIMERS_AT_ONCE: usize = 128;

/// The builder's settings that the protocol needs.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub framing: Framing,
    pub key: Option<Secret>,
    pub identity: Option<Identity>,
    /// Who may connect, if there is an identity.
    pub clients: Option<Clients>,
    pub policy: Policy,
    /// An encrypted link has new keys after 2 to the power of this many cells. Only tests change it.
    pub epoch_bits: u32,
    /// Whether it answers callers that it is not calling itself.
    pub accepts_connections: bool,
    /// Where callers on this host can offer shared memory, or 0.
    pub door: u64,
    /// Set if the endpoint shares its address.
    pub member: Option<Member>,
    /// What each window has at least, and at most.
    pub window_cells: [usize; 2],
    /// What all windows together may have beyond the least.
    pub budget_cells: usize,
    /// How many bytes can wait to be read. All peers but neighbours send into that one buffer.
    pub buffer_bytes: usize,
    /// The most cells to put after a link cell.
    pub max_carried_cells: usize,
    pub max_message_bytes: u32,
    pub max_peers: usize,
    /// How many of those are a layer's own.
    pub extra_peers: usize,
    pub peer_timeout: Option<Nanos>,
    /// Whether a silent peer is waited for while its host answers.
    pub outlasts_stops: bool,
    /// `None` has it suit the path.
    pub icmp_grace: Option<Nanos>,
    /// Whether lone messages may skip the queues. Only tests turn this off.
    pub has_fast_path: bool,
}

/// Gives numbers that others cannot guess, or `None` if the system has none.
pub(crate) type Random = Box<dyn FnMut() -> Option<u64> + Send>;

/// # Who may call what
///
/// Every call is made under the lock of the engine that owns this, with a `now` that never goes
/// back. Two threads take that lock.
///
/// **Either the program's thread or the keeper** may run the protocol:
///
/// 1. [`on_read`](Self::on_read), [`on_record`](Self::on_record),
///    [`on_malformed`](Self::on_malformed), [`on_hang_up`](Self::on_hang_up) and
///    [`on_fault`](Self::on_fault) take in what the transport has found.
/// 2. [`on_timers`](Self::on_timers) acts on deadlines, at [`next_timer`](Self::next_timer) or
///    later.
/// 3. [`transmit`](Self::transmit) sends what is due, and sets the timers again. It must come
///    between any change and a sleep.
///
/// **Only the program's thread** may do the rest:
///
/// - [`dial`](Self::dial), [`open_channel`](Self::open_channel), and change a channel through
///   [`channel_mut`](Self::channel_mut).
/// - [`take_turn`](Self::take_turn) or [`take_lone`](Self::take_lone), and then unlock to run
///   handlers. There is one such loan at a time, and it is finished before the next.
/// - [`take_applicants`](Self::take_applicants), and then unlock to ask the program about them.
/// - Pass a [`ShortCut`] with what it reads, which consumes cells.
/// - [`remove`](Self::remove) a channel, in its [`Turn::End`].
///
/// # What the keeper may change
///
/// Between an unlock and the next lock by the program's thread, the keeper may have received more
/// cells, had cells acknowledged, sent queued ones, opened or ended connections and channels, and
/// followed peers to new addresses. It never consumes a cell, never confirms a request whose answer
/// has not been handled, and never removes a channel that the endpoint knows of. So a [`Peer`] that
/// the endpoint holds stays valid.
///
/// # Invariants
///
/// Debug builds assert these, most of them for each channel that is transmitted.
///
/// - A channel that has changed is dirty until the next `transmit`.
/// - The bookkeeping that the fast path has deferred is applied before a send lane is changed, or
///   read for anything that it could affect. Until then its channel is dirty.
/// - In each send lane, `front <= received <= next <= back`.
/// - The cells in flight are the sum of the sent ranges, which lie from `received` to `next`.
///   A pipe's cells in flight are those of its channels.
/// - In each receive lane, the cells from `consumed` to `received` are lent or wait for the
///   handlers, and no cell lies beyond the window or the credit that was given.
/// - The windows' loans are within the budget.
/// - The endpoint's count of a peer's unconfirmed cells is never below the request lane's.
/// - A link is given keys only before its first datagram, and keeps them, so no nonce repeats.
///   A child that takes the endpoint over ends all connections before it sends anything.
pub(crate) struct Protocol {
    config: Config,
    random: Random,
    handshake: Handshake,
    joins: JoinQueue,
    applicants: Vec<Applicant>,
    refusals: RefusalLog,
    table: Table,
    timers: Timers,
    /// Those of the timers that a sleep should not simply wait for: they are for an acknowledgement
    /// that is being held back, or are set earlier than is still needed.
    loose_timers: Timers,
    active_peers: ActivePeers,
    budget: Budget,
    burst: Burst,
    /// The slots of channels that may have something to send.
    dirty: Vec<usize>,
    /// The slots of channels that wait for a turn.
    ready: TurnQueue,
    /// Timers have fired, and only a transmission sets them again.
    has_unset_timers: bool,
    /// Rings that their connections have opened without. The next transmission hangs them up.
    spare_rings: Vec<RingId>,
    /// Counts that belong to no current channel.
    strays: Counters,
}

impl Protocol {
    /// Returns `None` if `random` has no numbers to give.
    pub fn new(config: Config, mut random: Random) -> Option<Self> {
        let cookies = Cookies::new(Secret::random(&mut random)?, config.member.clone());
        Some(Self {
            handshake: Handshake::new(&config, cookies),
            joins: JoinQueue::new(config.extra_peers),
            applicants: Vec::new(),
            refusals: RefusalLog::default(),
            active_peers: ActivePeers::new(config.buffer_bytes),
            budget: Budget::new(config.budget_cells),
            config,
            random,
            table: Table::default(),
            timers: Timers::default(),
            loose_timers: Timers::default(),
            burst: Burst::new(),
            dirty: Vec::new(),
            ready: TurnQueue::default(),
            has_unset_timers: false,
            spare_rings: Vec::new(),
            strays: Counters::default(),
        })
    }

    /// When [`Self::on_timers`] is next needed, as of the last transmission.
    #[inline]
    pub fn next_timer(&self) -> Nanos {
        self.timers.earliest().min(self.joins.due_at())
    }

    #[inline]
    pub fn on_timers(&mut self, now: Nanos, sink: &dyn DatagramSink) {
        for _ in 0..MAX_TIMERS_AT_ONCE {
            let Some(slot) = self.timers.pop_due(now) else { break };
            self.has_unset_timers = true;
            self.mark_dirty(slot);
            self.table.channel_mut(slot).on_timer(now, sink, &mut self.budget);
        }
    }

    /// Prepares for a sleep, which is too coarse to time acknowledgements by. Those that would fall
    /// due `within` this time become due now, and the next transmission corrects the timers that
    /// would end the sleep for nothing.
    ///
    /// Other timers are left alone. With many peers, both the sleeps and the timers that are about
    /// to fire are many, and a visit to each before each sleep would take quadratic time.
    pub fn hasten_acks(&mut self, now: Nanos, within: Nanos) {
        while let Some(slot) = self.loose_timers.pop_due(now + within) {
            self.timers.cancel(slot);
            self.has_unset_timers = true;
            self.mark_dirty(slot).channel.hasten_ack(now, now + within);
        }
    }

    /// Marks a channel for the next [`Self::transmit`].
    #[inline(always)]
    fn mark_dirty(&mut self, slot: usize) -> ChannelMut<'_> {
        if !std::mem::replace(&mut self.table[slot].is_dirty, true) {
            self.dirty.push(slot);
        }
        self.table.channel_mut(slot)
    }

    /// Takes a channel out of the table. It must be in no list that holds its slot.
    fn forget(&mut self, slot: usize) {
        self.timers.cancel(slot);
        self.loose_timers.cancel(slot);
        let entry = &mut self.table[slot];
        debug_assert!(
            !entry.is_dirty && !self.ready.contains(slot) && entry.channel.ended().is_some()
        );
        entry.channel.repay(&mut self.budget);
        self.strays.add(&entry.channel.counters);
        self.table.remove(slot);
    }

    /// The channel of `peer`, unless that has been removed or is another endpoint's.
    #[inline]
    pub fn channel(&self, peer: Peer) -> Option<&Channel> {
        Some(&self.table.get(peer.index())?.channel).filter(|known| known.peer() == peer)
    }

    /// As [`Self::channel`], to change. It is marked for the next [`Self::transmit`].
    #[inline]
    pub fn channel_mut(&mut self, peer: Peer) -> Option<ChannelMut<'_>> {
        self.channel(peer)?;
        Some(self.mark_dirty(peer.index()))
    }

    /// As [`Self::channel_mut`], for a peer that the endpoint has not seen the end of.
    #[inline(always)]
    pub fn known_channel(&mut self, peer: Peer) -> ChannelMut<'_> {
        debug_assert!(self.channel(peer).is_some());
        self.mark_dirty(peer.index())
    }

    /// As [`Self::known_channel`], with the buffer that the fast path lays long messages out in.
    #[inline(always)]
    pub fn known_channel_and_burst(&mut self, peer: Peer) -> (ChannelMut<'_>, &mut Burst) {
        self.known_channel(peer);
        (self.table.channel_mut(peer.index()), &mut self.burst)
    }

    pub fn channels(&self) -> impl Iterator<Item = &Channel> {
        self.table.channels()
    }

    /// The counters of one channel, with the round trip of its connection.
    pub fn peer_counters(&self, peer: Peer) -> Option<Counters> {
        let channel = self.channel(peer)?;
        let counters = Counters { queued_bytes: channel.queued_bytes(), ..channel.counters };
        let round_trip =
            self.table.connection(peer.index()).path().and_then(|path| path.pipe.round_trip());
        Some(Counters { round_trip: round_trip.map(Duration::from_nanos), ..counters })
    }

    /// Whether `peer` has let a check of its liveness go unanswered.
    pub fn is_overdue(&self, peer: Peer) -> bool {
        self.channel(peer).is_some() && self.table.connection(peer.index()).liveness.is_overdue()
    }

    /// How long `peer`, which is known, can take to answer a probe.
    pub fn time_to_answer(&self, peer: Peer) -> Nanos {
        self.table.connection(peer.index()).time_to_answer()
    }

    /// The counters of all channels, past and present.
    pub fn counters(&self) -> Counters {
        let mut total = self.strays;
        let mut sum = Duration::ZERO;
        let mut measured = 0;
        for counters in self.channels().filter_map(|channel| self.peer_counters(channel.peer())) {
            total.add(&counters);
            sum += counters.round_trip.unwrap_or_default();
            measured += u32::from(counters.round_trip.is_some());
        }
        total.round_trip = sum.checked_div(measured);
        total
    }
}
