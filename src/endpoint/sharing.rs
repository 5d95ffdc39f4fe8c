//! The settings for shared memory.

use std::io;

use super::Builder;
use super::error::{Error, Result};
use crate::io::Sharing;

impl Builder {
    /// Whether to use shared memory in place of UDP with endpoints of the same user on this host. It is
    /// on by default. Either side can turn it off, here or with `AMCELL_TRANSPORT=udp`. It needs Linux,
    /// and a [bare](Self::bare) link never has it.
    pub fn shared_memory(&mut self, allowed: bool) -> &mut Self {
        self.shared_memory = allowed;
        self
    }

    /// Whether neither the program nor its environment has turned [shared memory](Self::shared_memory) off.
    ///
    /// # Errors
    /// [`Error::Config`] if `AMCELL_TRANSPORT` is neither `auto` nor `udp`.
    pub fn allows_shared_memory(&self) -> Result<bool> {
        let text = std::env::var_os("AMCELL_TRANSPORT").unwrap_or_default();
        match text.to_string_lossy().trim().to_lowercase().as_str() {
            "" | "auto" => Ok(self.shared_memory && self.bare.is_none()),
            "udp" => Ok(false),
            _ => Err(Error::Config(format!("AMCELL_TRANSPORT is {text:?}; it can be auto or udp"))),
        }
    }

    /// Lets all peers that share memory with the endpoint read the long messages that it sends to any of
    /// them. Those then take 1 MiB in all, and not up to half that for each peer. It suits the parts of
    /// one program, so a [`Job`](crate::job::Job) sets it.
    pub fn trust_neighbours(&mut self) -> &mut Self {
        self.trusts_neighbours = true;
        self
    }

    /// How an endpoint with this `door` is to share memory, if at all.
    pub(super) fn sharing(&self, door: u64) -> Result<Option<Sharing>> {
        let sharing = Sharing { door, trusts_neighbours: self.trusts_neighbours };
        Ok(self.allows_shared_memory()?.then_some(sharing))
    }
}

/// A number for a door, which nobody can have taken before. It is not 0, even with another low byte.
pub(super) fn new_door() -> Result<u64> {
    let random =
        getrandom::u64().map_err(|_| io::Error::other("the system gives no random numbers"))?;
    Ok(random | 1 << 63)
}
