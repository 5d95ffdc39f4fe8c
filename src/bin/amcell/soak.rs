//! `amcell soak`.

use std::io::{self, Write};
use std::time::Instant;

use serde_json::json;

use crate::Result;
use crate::options::ClientOptions;
use crate::protocol::{GET_TALLY, SOAK, SOAKED, TALLY, Tally, fill_soak};
use crate::values::{count, size};

/// Send numbered, pipelined requests, and check at both ends that each ran once, in order.
#[derive(clap::Args)]
#[command(after_help = "Exits with 0 only if every request ran exactly once.

Examples:
  amcell soak 127.0.0.1:5348 --count 1000000
  amcell soak 127.0.0.1:5348 --count 1000 --size 64K --json")]
pub struct Soak {
    #[command(flatten)]
    client: ClientOptions,
    /// How many requests to send
    #[arg(long, value_name = "N", value_parser = count::<0, u64>)]
    count: u64,
    /// Bytes in each request and reply; the first 8 hold its number
    #[arg(long, value_name = "BYTES", default_value = "40", value_parser = soak_size)]
    size: usize,
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
}

fn soak_size(text: &str) -> Result<usize, String> {
    Some(size(text)?)
        .filter(|&size| size >= 8)
        .ok_or_else(|| "a request needs 8 bytes for its number".into())
}

impl Soak {
    pub fn run(self) -> Result {
        let mut builder = self.client.builder()?;
        let ours = builder.state(Tally::default());
        let theirs = builder.state(Tally::default());
        builder.on_reply_with(SOAKED, ours, |tally, _, message| tally.record(message));
        builder.on_reply_with(TALLY, theirs, |tally, _, reported| *tally = reported);
        let (mut endpoint, peer) = self.client.connect(builder)?;

        let started = Instant::now();
        let mut sent = 0;
        let mut message = vec![0; self.size];
        let mut exchange = || {
            while sent < self.count {
                fill_soak(&mut message, sent);
                endpoint.batch(peer, SOAK, &message)?;
                sent += 1;
            }
            endpoint.batch(peer, GET_TALLY, ())?;
            endpoint.wait_handled(peer)
        };
        let outcome = exchange();

        let ours = endpoint[ours];
        let theirs = endpoint[theirs];
        let faults = ours.faults_with(&theirs);
        let report = [
            ("sent", json!(sent)),
            // Without the server's own count, the replies are all that is known to have run.
            ("handled", json!(if outcome.is_ok() { theirs.seen } else { ours.seen })),
            ("replies", json!(ours.seen)),
            ("duplicates", json!(faults[0])),
            ("out_of_order", json!(faults[1])),
            ("corrupt", json!(faults[2])),
            ("retransmits", json!(endpoint.counters().cells_retransmitted)),
            ("seconds", json!((started.elapsed().as_secs_f64() * 1e6).round() / 1e6)),
        ];
        if self.json {
            writeln!(io::stdout(), "{}", serde_json::Value::from_iter(report))?;
        } else {
            for (name, value) in report {
                writeln!(io::stdout(), "{name:<13}{value}")?;
            }
        }
        outcome?;
        let is_exact = faults == [0; 3] && [ours.seen, theirs.seen] == [self.count; 2];
        if is_exact { Ok(()) } else { Err("not every request ran exactly once, in order".into()) }
    }
}
