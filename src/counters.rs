//! What an endpoint counts.

use std::time::Duration;

use crate::wire::Flaw;

/// Traffic so far, of one peer or of a whole endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Requests accepted for sending, posted ones included.
    pub requests_sent: u64,
    /// Request, reply and receipt cells sent, retransmissions included.
    pub cells_sent: u64,
    /// Request, reply and receipt cells received intact, duplicates included.
    pub cells_received: u64,
    /// Cells sent again because they were taken for lost.
    pub cells_retransmitted: u64,
    /// Datagrams sent, of any kind.
    pub datagrams_sent: u64,
    /// Datagrams received and accepted.
    pub datagrams_received: u64,
    /// Batches of datagrams handed to the transport.
    pub send_calls: u64,
    /// Times that a peer was asked what it has received, or whether it is alive.
    pub probes_sent: u64,
    /// Bytes of requests and replies that are queued or on their way now, counted in whole cells.
    pub queued_bytes: u64,
    /// What was thrown away, by cause.
    pub drops: Drops,
    /// The smoothed round trip, once measured. For an endpoint, the mean over its peers.
    pub round_trip: Option<Duration>,
}

/// What was thrown away, by cause. Retransmission makes up for all of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Drops {
    /// Cells with a wrong HEC or CRC-10. The rest of their datagram is dropped with them.
    pub damaged: u64,
    /// Datagrams that are not amcell's, or that are on another circuit.
    pub malformed: u64,
    /// Datagrams so late that their sequence numbers would be ambiguous.
    pub stale: u64,
    /// Cells that had arrived before, or that lie outside the window.
    pub duplicate: u64,
    /// Datagrams for a connection that this endpoint does not have.
    pub unknown_connection: u64,
    /// Datagrams that lack the right key or connection ID.
    pub unauthenticated: u64,
    /// Datagrams that the operating system would not send.
    pub unsent: u64,
}

impl Drops {
    pub(crate) fn count(&mut self, flaw: Flaw) {
        match flaw {
            Flaw::Damaged(cells) => self.damaged += cells as u64,
            Flaw::Malformed => self.malformed += 1,
        }
    }
}

impl Counters {
    /// Adds the counts that the protocol keeps.
    pub(crate) fn add(&mut self, other: &Self) {
        self.cells_sent += other.cells_sent;
        self.cells_received += other.cells_received;
        self.cells_retransmitted += other.cells_retransmitted;
        self.datagrams_sent += other.datagrams_sent;
        self.datagrams_received += other.datagrams_received;
        self.send_calls += other.send_calls;
        self.probes_sent += other.probes_sent;
        self.queued_bytes += other.queued_bytes;
        self.drops.damaged += other.drops.damaged;
        self.drops.malformed += other.drops.malformed;
        self.drops.stale += other.drops.stale;
        self.drops.duplicate += other.drops.duplicate;
        self.drops.unknown_connection += other.drops.unknown_connection;
        self.drops.unauthenticated += other.drops.unauthenticated;
        self.drops.unsent += other.drops.unsent;
    }
}
