//! `amcell bench`.

mod bandwidth;
mod collectives;
mod echo;
mod flood;
mod hgrm;
mod latency;
mod machine;
mod measure;
mod memory;
mod plot;
mod rate;
mod report;
mod rpc;
mod server;

use std::time::Duration;

use crate::Result;
use crate::security::{Security, ServerKey};

/// A quarter of these is enough for slow start to reach any rate.
const SUSTAINED_ROUND_TRIPS: f64 = 80.0;

/// Measure amcell beside plain UDP and TCP.
#[derive(clap::Subcommand)]
pub enum Bench {
    Latency(latency::Latency),
    Rate(rate::Rate),
    Bandwidth(bandwidth::Bandwidth),
    Rpc(rpc::RpcBench),
    Memory(memory::MemoryBench),
    Collectives(collectives::Collectives),
}

#[derive(clap::Args, Clone)]
struct Common {
    /// Measure against this `amcell serve`, instead of a second process on loopback; one that has a key or an identity offers no baselines
    #[arg(long, value_name = "ADDR")]
    to: Option<String>,
    #[command(flatten)]
    security: Security,
    #[command(flatten)]
    server_key: ServerKey,
    #[command(flatten)]
    format: Format,
}

impl Common {
    fn builder(&self) -> Result<amcell::Builder> {
        self.server_key.apply(&self.security, self.security.builder()?)
    }
}

#[derive(clap::Args, Clone)]
struct Format {
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
    /// Measure for a fiftieth of the time, to see that it works
    #[arg(long)]
    quick: bool,
}

impl Format {
    /// The time for a part of a benchmark that usually takes `seconds`.
    fn seconds(&self, seconds: f64) -> Duration {
        Duration::from_secs_f64(if self.quick { seconds / 50.0 } else { seconds })
    }

    /// The turns for rates that usually take `seconds` in all, on a path that may be long.
    fn turns(&self, seconds: f64, long_round_trip: Option<Duration>) -> measure::Turns {
        let sustained =
            long_round_trip.map(|time| self.seconds(SUSTAINED_ROUND_TRIPS * time.as_secs_f64()));
        measure::Turns { time: self.seconds(seconds), sustained }
    }
}

impl Bench {
    pub fn run(self) -> Result {
        match self {
            Self::Latency(latency) => latency.run(),
            Self::Rate(rate) => rate.run(),
            Self::Bandwidth(bandwidth) => bandwidth.run(),
            Self::Rpc(rpc) => rpc.run(),
            Self::Memory(memory) => memory.run(),
            Self::Collectives(collectives) => collectives.run(),
        }
    }
}

/// Runs this command again as a job, with `--as-rank` added.
fn run_as_job(ranks: u16, transport: Option<&str>) -> Result {
    let program = std::env::current_exe()?;
    let mut launcher = std::process::Command::new(&program);
    launcher.args(["run", "-n", &ranks.to_string(), "--"]).arg(&program);
    launcher.args(std::env::args_os().skip(1)).arg("--as-rank");
    launcher.envs(transport.map(|name| ("AMCELL_TRANSPORT", name)));
    let status = launcher.stdin(std::process::Stdio::null()).status()?;
    if status.success() { Ok(()) } else { Err("the benchmark's job failed".into()) }
}

fn write_file(path: &std::path::Path, text: &str) -> Result {
    let folder = path.parent().map_or(Ok(()), std::fs::create_dir_all);
    folder
        .and_then(|()| std::fs::write(path, text))
        .map_err(|error| format!("cannot write {}: {error}", path.display()).into())
}
