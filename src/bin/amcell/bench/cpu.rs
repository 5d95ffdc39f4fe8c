//! What a row's messages cost both ends in CPU time, spinning included.

use std::time::Duration;

use serde_json::{Value, json};

use crate::Result;
use crate::host::cpu_time;

/// Reads the server's CPU time, if that tells it.
pub type ServerClock<'a> = &'a mut dyn FnMut() -> Option<Duration>;

#[derive(Clone, Copy, Default)]
pub struct CpuUse {
    messages: u64,
    client: Duration,
    server: Option<Duration>,
}

impl CpuUse {
    /// Adds the cost of `turn`, which returns how many messages it has had delivered.
    pub fn add(&mut self, server: ServerClock, turn: impl FnOnce() -> Result<u64>) -> Result {
        let (theirs, ours) = (server(), cpu_time());
        self.messages += turn()?;
        self.client += cpu_time() - ours;
        let used = theirs.zip(server()).map(|(before, after)| after.saturating_sub(before));
        self.server = used.map(|used| used + self.server.unwrap_or_default());
        Ok(())
    }

    /// Adds the time for each message to `row`.
    pub fn describe(&self, mut row: Value) -> Value {
        for (field, time) in [("client_cpu_ns", Some(self.client)), ("server_cpu_ns", self.server)]
        {
            if let Some(time) = time.filter(|_| self.messages > 0) {
                row[field] =
                    json!((time.as_secs_f64() * 1e10 / self.messages as f64).round() / 10.0);
            }
        }
        row
    }
}
