//! What an endpoint needs from its surroundings besides a transport.

use std::io;
use std::sync::Weak;

use super::clock::Clock;
use super::keeper::{self, BackgroundProgress};

/// The operating system, or a simulation of it.
pub(crate) trait Host: Send + Sync {
    fn clock(&self) -> Clock;

    /// A number that others cannot guess, or `None` if there is none to give.
    fn random(&self) -> Option<u64>;

    /// Has `endpoint` visited every [`KEEPER_INTERVAL`](super::KEEPER_INTERVAL) for as long as it
    /// lives.
    fn keep(&self, endpoint: Weak<dyn BackgroundProgress>) -> io::Result<()>;
}

pub(crate) struct System(Clock);

impl System {
    pub fn new() -> Self {
        Self(Clock::real())
    }
}

impl Host for System {
    fn clock(&self) -> Clock {
        self.0.clone()
    }

    fn random(&self) -> Option<u64> {
        getrandom::u64().ok()
    }

    fn keep(&self, endpoint: Weak<dyn BackgroundProgress>) -> io::Result<()> {
        keeper::keep(endpoint)
    }
}
