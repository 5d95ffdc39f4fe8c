//! What a simulated network does to datagrams.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use crate::time::{Nanos, SECOND, nanos};

/// What IPv4 and UDP add to a datagram.
const HEADER_BYTES: usize = 28;

/// The faults of a simulated [`Network`](super::Network). Chances are from 0 to 1, per datagram.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Faults {
    latency: Duration,
    loss: f64,
    burst: (f64, u32),
    duplication: f64,
    corruption: f64,
    reordering: (f64, Duration),
    stragglers: (f64, Duration),
    max_datagram_bytes: usize,
    /// Bits a second, and the bytes of the queue.
    bottleneck: Option<(u64, usize)>,
}

impl Default for Faults {
    fn default() -> Self {
        Self::none()
    }
}

impl Faults {
    /// A perfect network with 10 µs of latency each way.
    pub const fn none() -> Self {
        Self {
            latency: Duration::from_micros(10),
            loss: 0.0,
            burst: (0.0, 0),
            duplication: 0.0,
            corruption: 0.0,
            reordering: (0.0, Duration::ZERO),
            stragglers: (0.0, Duration::ZERO),
            max_datagram_bytes: usize::MAX,
            bottleneck: None,
        }
    }

    /// Some of everything: 10% loss, bursts, duplicates, damage, reordering and stragglers.
    pub const fn hostile() -> Self {
        Self::none()
            .loss(0.1)
            .bursts(0.005, 10)
            .duplication(0.05)
            .corruption(0.02)
            .reordering(0.1, Duration::from_micros(100))
            .stragglers(0.01, Duration::from_millis(50))
    }

    /// How long a datagram takes, one way.
    pub const fn latency(mut self, latency: Duration) -> Self {
        self.latency = latency;
        self
    }

    /// Drops datagrams.
    pub const fn loss(mut self, chance: f64) -> Self {
        self.loss = chance;
        self
    }

    /// Drops up to `longest` datagrams in a row.
    pub const fn bursts(mut self, chance: f64, longest: u32) -> Self {
        self.burst = (chance, longest);
        self
    }

    /// Delivers datagrams twice.
    pub const fn duplication(mut self, chance: f64) -> Self {
        self.duplication = chance;
        self
    }

    /// Flips one bit of a datagram.
    pub const fn corruption(mut self, chance: f64) -> Self {
        self.corruption = chance;
        self
    }

    /// Delays datagrams by up to `longest`, so that others overtake them.
    pub const fn reordering(mut self, chance: f64, longest: Duration) -> Self {
        self.reordering = (chance, longest);
        self
    }

    /// Delivers an extra copy of a datagram up to `longest` later.
    pub const fn stragglers(mut self, chance: f64, longest: Duration) -> Self {
        self.stragglers = (chance, longest);
        self
    }

    pub(super) fn has_datagram_limit(&self) -> bool {
        self.max_datagram_bytes != usize::MAX
    }

    /// Silently drops datagrams with more than `bytes` of UDP payload. Endpoints that are bound
    /// under this limit search for it. Without one, they keep to Ethernet's size.
    pub const fn max_datagram_bytes(mut self, bytes: usize) -> Self {
        self.max_datagram_bytes = bytes;
        self
    }

    /// Limits what reaches each endpoint, from all senders together, to `bits_per_second` of IPv4
    /// packets. Up to `queue_bytes` wait for their turn, and any more are dropped.
    pub const fn bottleneck(mut self, bits_per_second: u64, queue_bytes: usize) -> Self {
        self.bottleneck = Some((bits_per_second, queue_bytes));
        self
    }
}

/// Applies [`Faults`] to datagrams, by seeded random choices.
pub(super) struct FaultInjector {
    pub faults: Faults,
    pub rng: fastrand::Rng,
    burst_left: u32,
    /// When the bottleneck before each address will have sent all that is in its queue.
    busy_until: BTreeMap<SocketAddr, Nanos>,
}

impl FaultInjector {
    pub fn new(seed: u64, faults: Faults) -> Self {
        let rng = fastrand::Rng::with_seed(seed);
        Self { faults, rng, burst_left: 0, busy_until: BTreeMap::new() }
    }

    /// Calls `deliver` with each copy of `datagram` that gets through, and its delay.
    pub fn carry(
        &mut self,
        now: Nanos,
        to: SocketAddr,
        datagram: &[u8],
        mut deliver: impl FnMut(Nanos, Vec<u8>),
    ) {
        let Faults {
            latency,
            loss,
            burst,
            duplication,
            corruption,
            reordering,
            stragglers,
            max_datagram_bytes,
            bottleneck: _,
        } = self.faults;
        if datagram.len() > max_datagram_bytes {
            return;
        }
        let Some(queued) = self.queue(now, to, datagram.len()) else { return };
        if self.burst_left == 0 && self.happens(burst.0) {
            self.burst_left = self.rng.u32(..=burst.1);
        }
        let lost = self.burst_left > 0 || self.happens(loss);
        self.burst_left = self.burst_left.saturating_sub(1);
        let copies = if lost { 0 } else { 1 + usize::from(self.happens(duplication)) };
        // Time must pass, or an endless exchange would never reach a deadline.
        let latency = queued + nanos(latency).max(1);
        for _ in 0..copies {
            let mut bytes = datagram.to_vec();
            if !bytes.is_empty() && self.happens(corruption) {
                bytes[self.rng.usize(..datagram.len())] ^= 1 << self.rng.u8(..8);
            }
            deliver(latency + self.delay(reordering).unwrap_or(0), bytes);
        }
        if let Some(delay) = self.delay(stragglers) {
            deliver(latency + delay, datagram.to_vec());
        }
    }

    /// How long a datagram takes to get through the bottleneck, or `None` if its queue is full.
    fn queue(&mut self, now: Nanos, to: SocketAddr, bytes: usize) -> Option<Nanos> {
        let Some((bits_per_second, queue_bytes)) = self.faults.bottleneck else { return Some(0) };
        let time = |bytes: usize| {
            let nanos =
                (bytes as u128 * u128::from(8 * SECOND)).checked_div(bits_per_second.into());
            nanos.map(|nanos| nanos.min(Nanos::MAX as u128 / 4) as Nanos)
        };
        let busy_until = self.busy_until.entry(to).or_default();
        let wait = busy_until.saturating_sub(now);
        let own = time(bytes + HEADER_BYTES)?;
        // An idle link takes any packet, however small its queue is.
        (wait == 0 || wait + own <= time(queue_bytes)?).then(|| {
            *busy_until = now + wait + own;
            wait + own
        })
    }

    fn happens(&mut self, chance: f64) -> bool {
        chance > 0.0 && self.rng.f64() < chance
    }

    fn delay(&mut self, (chance, longest): (f64, Duration)) -> Option<Nanos> {
        self.happens(chance).then(|| self.rng.u64(..=nanos(longest)))
    }
}
