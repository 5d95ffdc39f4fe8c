//! The path to the server: how quick it is, and what this host knows of it.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use amcell::{Endpoint, Peer};
use serde_json::{Value, json};

use crate::Result;
use crate::protocol::ECHO;

/// A path with a shorter round trip is filled by a fixed window, and within a short turn.
const LONG_ROUND_TRIP: Duration = Duration::from_micros(500);
/// At about 700 Mbit/s, an echo of this size takes `PROBE_DELAY` longer than an empty one.
const PROBE_BYTES: usize = 32 << 10;
const PROBE_DELAY: Duration = Duration::from_millis(1);
const PROBING_TIME: Duration = Duration::from_millis(200);

pub struct Path {
    pub round_trip: Duration,
    /// Whether it is both short and fast, so that a turn of some milliseconds shows a rate.
    pub is_quick: bool,
}

impl Path {
    pub fn probe(endpoint: &mut Endpoint, peer: Peer) -> Result<Self> {
        let round_trip = shortest_echo(endpoint, peer, &[])?;
        let is_quick = round_trip < LONG_ROUND_TRIP
            && shortest_echo(endpoint, peer, &vec![0; PROBE_BYTES])? < round_trip + PROBE_DELAY;
        Ok(Self { round_trip, is_quick })
    }

    /// How long to wait for an answer that a firewall may be dropping.
    pub fn answer_timeout(&self) -> Duration {
        Duration::from_millis(600) + 4 * self.round_trip
    }

    pub fn describe(&self, server: SocketAddr) -> Value {
        let mut facts = json!({
            "round_trip_ns": self.round_trip.as_nanos() as u64,
            "socket_buffer_bytes": crate::host::socket_buffer_bytes().ok(),
        });
        #[cfg(target_os = "linux")]
        if let Ok(interface) = super::interface::Interface::towards(server) {
            (facts["interface"], facts["mtu_bytes"]) =
                (json!(interface.name), json!(interface.mtu));
            facts["offloads"] = json!(interface.offloads);
        }
        facts
    }
}

fn shortest_echo(endpoint: &mut Endpoint, peer: Peer, message: &[u8]) -> Result<Duration> {
    let first = Instant::now();
    let mut tries = (0..10).take_while(|&done| done == 0 || first.elapsed() < PROBING_TIME);
    tries.try_fold(Duration::MAX, |shortest, _| {
        let started = Instant::now();
        endpoint.request(peer, ECHO, message)?;
        endpoint.wait_handled(peer)?;
        Ok(shortest.min(started.elapsed()))
    })
}
