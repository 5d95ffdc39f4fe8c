//! The protocol: all the connections of an endpoint, as one state machine.
//!
//! It does no I/O, reads no clock and runs none of the program's code. Datagrams, faults and the
//! time go in. Datagrams come out through a [`DatagramSink`], and cells for the handlers as
//! [`Turn`]s. [`Protocol`] says who may call what.

mod connection;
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
mod turn;
mod turn_queue;

use std::time::Duration;

pub(crate) use connection::{Confirmation, Connection, Lone};
pub(crate) use lanes::{UnconfirmedRequest, UnconfirmedRequests};
pub(crate) use receive::SetupResponse;
pub(crate) use turn::{Turn, TurnInput};

use crate::counters::Counters;
use crate::key::Key;
use crate::peer::Peer;
use crate::route::DatagramSink;
use crate::time::Nanos;
use crate::wire::{Burst, Framing};
use handshake::Handshake;
use lanes::ActivePeers;
use recovery::ACK_DELAY;
use table::ConnectionTable;
use timers::Timers;
use turn_queue::TurnQueue;

/// Bounds the work of one poll when many peers' timers are due together.
const MAX_TIMERS_AT_ONCE: usize = 128;

/// The builder's settings that the protocol needs.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub framing: Framing,
    pub key: Option<Key>,
    pub window_cells: usize,
    pub max_message_bytes: u32,
    pub max_peers: usize,
    pub peer_timeout: Option<Nanos>,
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
/// 1. [`on_read`](Self::on_read), [`on_malformed`](Self::on_malformed) and
///    [`on_fault`](Self::on_fault) take in what the transport has found.
/// 2. [`on_timers`](Self::on_timers) acts on deadlines, at [`next_timer`](Self::next_timer) or later.
/// 3. [`transmit`](Self::transmit) sends what is due, and sets the timers again. It must come
///    between any change and a sleep.
///
/// **Only the program's thread** may do the rest:
///
/// - [`dial`](Self::dial), and change a connection through [`connection_mut`](Self::connection_mut).
/// - [`take_turn`](Self::take_turn) or [`take_lone`](Self::take_lone), and then unlock to run
///   handlers. There is one such loan at a time, and it is finished before the next.
/// - [`remove`](Self::remove) a connection, in its [`Turn::End`].
///
/// # What the keeper may change
///
/// Between an unlock and the next lock by the program's thread, the keeper may have received more
/// cells, had cells acknowledged, sent queued ones, and opened or ended connections. It never
/// consumes a cell, never confirms a request whose answer has not been handled, and never removes a
/// connection that the endpoint knows of. So a [`Peer`] that the endpoint holds stays valid.
///
/// # Invariants
///
/// Debug builds assert these, most of them for each connection that is transmitted.
///
/// - A connection that has changed is dirty until the next `transmit`.
/// - The bookkeeping that the fast path has deferred is applied before a send lane is changed, or
///   read for anything that it could affect. Until then its connection is dirty.
/// - In each send lane, `front <= received <= next <= back`.
/// - The cells in flight are the sum of the sent ranges, which lie from `received` to `next`.
/// - In each receive lane, the cells from `consumed` to `received` are lent or in the inbox, and no
///   cell lies beyond the window.
/// - The endpoint's count of a peer's unconfirmed cells is never below the request lane's.
/// - A link is given keys only before its first datagram, and keeps them, so no nonce repeats.
pub(crate) struct Protocol {
    config: Config,
    random: Random,
    handshake: Handshake,
    table: ConnectionTable,
    timers: Timers,
    active_peers: ActivePeers,
    burst: Burst,
    /// The slots of connections that may have something to send.
    dirty: Vec<usize>,
    /// The slots of connections that wait for a turn.
    ready: TurnQueue,
    /// Timers have fired, and only a transmission sets them again.
    has_unset_timers: bool,
    /// Counts that belong to no current connection.
    strays: Counters,
}

impl Protocol {
    /// Returns `None` if `random` has no numbers to give.
    pub fn new(config: Config, mut random: Random) -> Option<Self> {
        let cookie_secret = [random()?, random()?, random()?, random()?];
        let cookie_secret = Key::from_bytes(bytemuck::cast(cookie_secret));
        Some(Self {
            handshake: Handshake::new(config.framing, config.key.clone(), cookie_secret),
            config,
            random,
            table: ConnectionTable::default(),
            timers: Timers::default(),
            active_peers: ActivePeers::default(),
            burst: Burst::new(),
            dirty: Vec::new(),
            ready: TurnQueue::default(),
            has_unset_timers: false,
            strays: Counters::default(),
        })
    }

    /// When [`Self::on_timers`] is next needed, as of the last transmission.
    #[inline]
    pub fn next_timer(&self) -> Nanos {
        self.timers.earliest()
    }

    #[inline]
    pub fn on_timers(&mut self, now: Nanos, sink: &dyn DatagramSink) {
        for _ in 0..MAX_TIMERS_AT_ONCE {
            let Some(slot) = self.timers.pop_due(now) else { break };
            self.has_unset_timers = true;
            self.mark_dirty(slot).on_timer(now, sink);
        }
    }

    /// Makes the acknowledgements that are being held back due now. A sleep is too coarse to time
    /// them by.
    pub fn hasten_acks(&mut self, now: Nanos) {
        while let Some(slot) = self.timers.pop_due(now + ACK_DELAY) {
            self.has_unset_timers = true;
            self.mark_dirty(slot).hasten_ack(now);
        }
    }

    /// Whether [`Self::transmit`] may have something to send. If not, it can wait for the next poll
    /// or request, and the program gets its reply that much sooner.
    #[inline]
    pub fn must_transmit(&self, now: Nanos) -> bool {
        match *self.dirty {
            [] => false,
            [slot] => self.has_unset_timers || !self.table[slot].connection.is_at_rest(now),
            _ => true,
        }
    }

    /// Sends all that can be sent.
    #[inline]
    pub fn transmit(&mut self, now: Nanos, sink: &mut dyn DatagramSink) {
        self.has_unset_timers = false;
        while let Some(slot) = self.dirty.pop() {
            let entry = &mut self.table[slot];
            entry.is_dirty = false;
            let connection = &mut entry.connection;
            let buffer = sink.capabilities(connection.route()).shared_buffer_bytes;
            connection.set_buffer_share(buffer.map(|bytes| self.active_peers.part_of(bytes)));
            let deadline = connection.transmit(now, &self.handshake, &mut self.burst, sink);
            if cfg!(debug_assertions) {
                connection.assert_invariants();
            }
            if connection.ended().is_some() && !entry.is_known {
                self.forget(slot);
            } else {
                self.timers.advance(slot, deadline);
                self.schedule(slot);
            }
        }
    }

    /// Marks a connection for the next [`Self::transmit`].
    #[inline]
    fn mark_dirty(&mut self, slot: usize) -> &mut Connection {
        let entry = &mut self.table[slot];
        if !std::mem::replace(&mut entry.is_dirty, true) {
            self.dirty.push(slot);
        }
        &mut entry.connection
    }

    /// Takes a connection out of the table. It must be in no list that holds its slot.
    fn forget(&mut self, slot: usize) {
        self.timers.cancel(slot);
        let entry = self.table.remove(slot);
        debug_assert!(
            !entry.is_dirty && !self.ready.contains(slot) && entry.connection.ended().is_some()
        );
        self.strays.add(&entry.connection.counters());
    }

    /// The connection of `peer`, unless that has been removed or is another endpoint's.
    #[inline]
    pub fn connection(&self, peer: Peer) -> Option<&Connection> {
        Some(&self.table.get(peer.index())?.connection).filter(|known| known.peer() == peer)
    }

    /// As [`Self::connection`], to change. It is marked for the next [`Self::transmit`].
    #[inline]
    pub fn connection_mut(&mut self, peer: Peer) -> Option<&mut Connection> {
        self.connection(peer)?;
        Some(self.mark_dirty(peer.index()))
    }

    /// As [`Self::connection_mut`], for a peer that the endpoint has not seen the end of.
    #[inline]
    pub fn known_connection(&mut self, peer: Peer) -> &mut Connection {
        let connection = self.mark_dirty(peer.index());
        debug_assert_eq!(connection.peer(), peer);
        connection
    }

    pub fn connections(&self) -> impl Iterator<Item = &Connection> {
        self.table.connections()
    }

    /// The counters of all connections, past and present.
    pub fn counters(&self) -> Counters {
        let mut total = self.strays;
        let (mut sum, mut measured) = (Duration::ZERO, 0);
        for counters in self.connections().map(Connection::counters) {
            total.add(&counters);
            sum += counters.round_trip.unwrap_or_default();
            measured += u32::from(counters.round_trip.is_some());
        }
        total.round_trip = sum.checked_div(measured);
        total
    }
}
