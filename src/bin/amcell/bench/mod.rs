//! `amcell bench`.

mod echo;
mod latency;
mod measure;
mod report;
mod server;

use std::path::PathBuf;

use crate::Result;

/// Measure amcell beside plain UDP and TCP.
#[derive(clap::Subcommand)]
pub enum Bench {
    Latency(latency::Latency),
}

#[derive(clap::Args)]
struct Common {
    /// Measure against this `amcell serve`, instead of a second process on loopback
    #[arg(long, value_name = "ADDR")]
    to: Option<String>,
    /// The server's key; such a server offers no baselines
    #[arg(long, value_name = "FILE", requires = "to")]
    key_file: Option<PathBuf>,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
}

impl Bench {
    pub fn run(self) -> Result {
        match self {
            Self::Latency(latency) => latency.run(),
        }
    }
}
