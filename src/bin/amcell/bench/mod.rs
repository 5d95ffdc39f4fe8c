//! `amcell bench`.

mod bandwidth;
mod collectives;
mod cpu;
mod echo;
mod flood;
mod hgrm;
#[cfg(target_os = "linux")]
mod interface;
mod interrupt;
mod latency;
mod loaded;
mod machine;
mod memory;
mod path;
mod plot;
mod rate;
mod rates;
mod report;
mod rows;
mod rpc;
mod schedule;
mod server;
mod stream;
mod trips;

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use crate::Result;
use crate::security::{Security, ServerKey};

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
    /// Measure against this `amcell serve`, instead of a second process on loopback; a server with a key, an identity or --encrypt offers no baselines
    #[arg(long, value_name = "ADDR")]
    to: Option<String>,
    /// Add the row amcell-xdp, which uses AF_XDP on this interface; needs root and --to
    #[arg(long, value_name = "IFACE", requires = "to")]
    xdp: Option<String>,
    #[command(flatten)]
    security: Security,
    #[command(flatten)]
    server_key: ServerKey,
    #[command(flatten)]
    format: Format,
}

impl Common {
    fn builder(&self) -> Result<amcell::Builder> {
        let mut security = self.security.clone();
        security.leave_plain();
        let mut builder = self.server_key.apply(&security, security.builder()?)?;
        // Only the row that is named for it shares memory.
        builder.shared_memory(false);
        Ok(builder)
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
}

impl Bench {
    pub fn run(self) -> Result<ExitCode> {
        interrupt::watch()?;
        let outcome = match self {
            Self::Latency(latency) => latency.run(),
            Self::Rate(rate) => rate.run(),
            Self::Bandwidth(bandwidth) => bandwidth.run(),
            Self::Rpc(rpc) => rpc.run(),
            Self::Memory(memory) => memory.run(),
            Self::Collectives(collectives) => collectives.run(),
        };
        interrupt::show_progress("");
        outcome.map(|()| if interrupt::is_interrupted() { interrupt::STATUS } else { 0 }.into())
    }
}

/// Becomes the launcher of a job that runs this command again, with `--as-rank` added.
fn run_as_job(ranks: u16, transport: Option<&str>) -> Result {
    let program = std::env::current_exe()?;
    let mut launcher = std::process::Command::new(&program);
    launcher.args(["run", "-n", &ranks.to_string(), "--"]).arg(&program);
    launcher.args(std::env::args_os().skip(1)).arg("--as-rank");
    launcher.envs(transport.map(|name| ("AMCELL_TRANSPORT", name)));
    Err(launcher.stdin(std::process::Stdio::null()).exec().into())
}

fn write_file(path: &Path, text: &str) -> Result {
    with_file(path, |path| std::fs::write(path, text))
}

/// Fails now if `path` could not be written after the run, and leaves it as it is.
fn check_writable(path: &Path) -> Result {
    with_file(path, |path| {
        let is_new = std::fs::symlink_metadata(path).is_err();
        std::fs::File::options().append(true).create(true).open(path)?;
        if is_new { std::fs::remove_file(path) } else { Ok(()) }
    })
}

fn with_file(path: &Path, act: impl FnOnce(&Path) -> std::io::Result<()>) -> Result {
    let folder = path.parent().map_or(Ok(()), std::fs::create_dir_all);
    Ok(folder
        .and_then(|()| act(path))
        .map_err(|it| format!("cannot write {}: {it}", path.display()))?)
}
