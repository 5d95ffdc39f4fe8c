//! `amcell bench`.

mod bandwidth;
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

use std::path::PathBuf;

use crate::Result;

/// Measure amcell beside plain UDP and TCP.
#[derive(clap::Subcommand)]
pub enum Bench {
    Latency(latency::Latency),
    Rate(rate::Rate),
    Bandwidth(bandwidth::Bandwidth),
    Rpc(rpc::RpcBench),
    Memory(memory::MemoryBench),
}

#[derive(clap::Args)]
struct Common {
    /// Measure against this `amcell serve`, instead of a second process on loopback
    #[arg(long, value_name = "ADDR")]
    to: Option<String>,
    /// The server's key; such a server offers no baselines
    #[arg(long, value_name = "FILE", requires = "to")]
    key_file: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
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
    fn seconds(&self, seconds: f64) -> std::time::Duration {
        std::time::Duration::from_secs_f64(if self.quick { seconds / 50.0 } else { seconds })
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
        }
    }
}

fn write_file(path: &std::path::Path, text: &str) -> Result {
    let folder = path.parent().map_or(Ok(()), std::fs::create_dir_all);
    folder
        .and_then(|()| std::fs::write(path, text))
        .map_err(|error| format!("cannot write {}: {error}", path.display()).into())
}
