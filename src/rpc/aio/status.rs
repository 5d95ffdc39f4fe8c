//! What a running client or server tells of itself.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use crate::rpc::Rpc;
use crate::{Endpoint, PublicKey};

/// One connection of a [`Server`](super::Server::peers) or a [`Client`](super::Client::peers), with all of
/// its channels.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerStatus {
    /// The other side's address.
    pub address: SocketAddr,
    /// Who it has proved to be, if it has an [identity](crate::Builder::identity).
    pub identity: Option<PublicKey>,
    /// The network's smoothed round trip, once measured. Shared memory is measured only by keep-alives.
    pub round_trip: Option<Duration>,
    /// How many cells have come from it. A short call is one.
    pub cells_received: u64,
    /// How many cells have been sent to it.
    pub cells_sent: u64,
    /// How many of those were sent again, as they were taken for lost.
    pub cells_resent: u64,
    /// The calls and streams that are under way.
    pub calls: usize,
    /// How many of those wait at a server for one of its [running](super::ServerBuilder::max_running)
    /// procedures to end.
    pub waiting_calls: usize,
    /// About how many bytes are held for it: what it has yet to receive, and at a server its requests and
    /// unread uploads.
    pub held_bytes: usize,
}

impl PeerStatus {
    pub(super) fn of_all(endpoint: &mut Endpoint, rpc: Rpc) -> Vec<Self> {
        let mut all = BTreeMap::new();
        for peer in Vec::from_iter(endpoint.peers()) {
            let (Some(connection), Some(address), Some(counters)) = (
                endpoint.connection_of(peer),
                endpoint.peer_addr(peer),
                endpoint.peer_counters(peer),
            ) else {
                continue;
            };
            let status = all.entry(connection).or_insert_with(|| {
                let load = endpoint[rpc.pending].load_of(connection);
                let [calls, held_bytes] = load.map_or([0; 2], |load| load.calls_and_bytes());
                Self {
                    address,
                    identity: endpoint.peer_identity(connection),
                    round_trip: counters.round_trip,
                    cells_sent: 0,
                    cells_received: 0,
                    cells_resent: 0,
                    calls,
                    waiting_calls: load.map_or(0, |load| load.turns.waiting()),
                    held_bytes,
                }
            });
            status.cells_received += counters.cells_received;
            status.cells_sent += counters.cells_sent;
            status.cells_resent += counters.cells_retransmitted;
            // A server's load has counted the answers that lie beyond the window.
            let has_load = endpoint[rpc.pending].load_of(connection).is_some();
            let counted = if has_load { endpoint.excess_bytes(peer) } else { 0 };
            status.held_bytes += (counters.queued_bytes as usize).saturating_sub(counted);
            status.calls += endpoint[rpc.calls].under_way(peer);
        }
        all.into_values().collect()
    }
}

/// How a [`Client`](super::Client::state) stands with its servers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ClientState {
    /// It has no connection, and has not tried every address since it last had one.
    Connecting,
    /// New calls go to these servers.
    Connected(Vec<SocketAddr>),
    /// Every address has failed, and is being tried again.
    #[non_exhaustive]
    Unavailable {
        /// What went wrong at each.
        reason: String,
        /// Whether waiting cannot help, as each has met a wrong key, identity or setting.
        is_lasting: bool,
    },
    /// Its task has ended.
    Stopped,
}
