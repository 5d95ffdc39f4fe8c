//! What a row's messages cost both ends in CPU time, spinning included.

use std::time::Duration;

use serde_json::{Value, json};

use crate::Result;
use crate::host::cpu_time;

/// Reads the server's CPU time. It gives `None` if the server does not say, or not in time.
pub type ServerClock<'a> = &'a mut dyn FnMut() -> Option<Duration>;

/// One end's CPU time, and how many messages that was for.
#[derive(Clone, Copy, Default)]
struct Cost {
    time: Duration,
    messages: u64,
}

impl Cost {
    fn add(&mut self, before: Duration, after: Duration, messages: u64) {
        self.time += after.saturating_sub(before);
        self.messages += messages;
    }
}

#[derive(Clone, Copy, Default)]
pub struct CpuUse {
    client: Cost,
    /// Only for the turns that had a reading of the server's clock before and after.
    server: Cost,
}

impl CpuUse {
    /// Adds the cost of `turn`, which returns how many messages it has had delivered.
    pub fn add(&mut self, server: ServerClock, turn: impl FnOnce() -> Result<u64>) -> Result {
        let theirs = server();
        let ours = cpu_time();
        let messages = turn()?;
        self.client.add(ours, cpu_time(), messages);
        if let Some((before, after)) = theirs.zip(server()) {
            self.server.add(before, after, messages);
        }
        Ok(())
    }

    /// Adds each end's time for one message to `row`, rounded to a tenth of a nanosecond.
    pub fn describe(&self, mut row: Value) -> Value {
        for (field, cost) in [("client_cpu_ns", self.client), ("server_cpu_ns", self.server)] {
            if cost.messages > 0 {
                row[field] =
                    json!((cost.time.as_secs_f64() * 1e10 / cost.messages as f64).round() / 10.0);
            }
        }
        row
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missed_reading_of_the_servers_clock_does_not_lower_its_cost() {
        let mut readings = [Some(0), Some(100), None, Some(200), Some(200), Some(300)].into_iter();
        let mut cpu = CpuUse::default();
        for _ in 0..3 {
            cpu.add(&mut || readings.next()?.map(Duration::from_nanos), || Ok(10)).unwrap();
        }
        assert_eq!(cpu.describe(json!({}))["server_cpu_ns"], 10.0);
    }
}
