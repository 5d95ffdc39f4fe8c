//! `amcell bench latency`.

use std::path::PathBuf;

use serde_json::json;

use super::echo::{self, AmcellEcho};
use super::measure::{self, Plan, Trip};
use super::plot::{self, Chart};
use super::report::{Report, latency_row};
use super::server::{Server, Way};
use super::{Common, hgrm};
use crate::Result;
use crate::options::size;
use crate::protocol::Side;

const DEFAULT_COUNT: u64 = 50_000;
const MAX_UDP_BYTES: usize = 65_507;

/// Time full round trips, one at a time.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  amcell bench latency
  amcell bench latency --size 8,40,1K --json
  amcell bench latency --to server:5348 --rate 20000")]
pub struct Latency {
    #[command(flatten)]
    common: Common,
    /// Payload sizes
    #[arg(long, value_name = "BYTES,...", default_value = "40", value_delimiter = ',', value_parser = size)]
    size: Vec<usize>,
    /// Round trips for each row [default: 50000, or as many as fit in 8 s for all rows]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Offer N requests a second, each timed from when it was due, so that stalls show
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    rate: Option<u64>,
    /// Draw latency by percentile, and by size if there are several, in this SVG file
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Write each row's HdrHistogram percentiles to NAME-SIZE.hgrm in this folder
    #[arg(long, value_name = "DIR")]
    hgrm: Option<PathBuf>,
}

impl Latency {
    pub fn run(self) -> Result {
        let mut server = Server::start(&self.common)?;
        let plan = Plan {
            count: self.count.unwrap_or(DEFAULT_COUNT),
            time: self
                .count
                .is_none()
                .then(|| self.common.format.seconds(8.0) / self.size.len() as u32),
            per_second: self.rate,
        };
        let mut results = Vec::new();
        for &size in &self.size {
            let rows =
                measure::round_trips(&format!("{size} bytes"), trips(&mut server, size)?, plan)?;
            results.extend(rows.into_iter().map(|(name, times)| (name, size, times)));
        }
        let mut report = Report {
            benchmark: "latency",
            caption: "Full round trips in microseconds, and the p50 as a ratio to TCP's.",
            columns: &[
                ("bytes", "size", 1.0),
                ("min", "min_ns", 1e3),
                ("p50", "p50_ns", 1e3),
                ("p90", "p90_ns", 1e3),
                ("p99", "p99_ns", 1e3),
                ("p99.9", "p999_ns", 1e3),
                ("max", "max_ns", 1e3),
                ("mean", "mean_ns", 1e3),
                ("/tcp-spin", "p50_over_tcp_spin", 1.0),
                ("/tcp-blocking", "p50_over_tcp_blocking", 1.0),
            ],
            settings: json!({ "sizes": self.size, "count": plan.count, "rounds": measure::ROUNDS, "rate": self.rate }),
            rows: results
                .iter()
                .map(|(name, size, times)| latency_row(name, *size, times))
                .collect(),
        };
        report.compare("p50_ns", "tcp-spin", "p50_over_tcp_spin");
        report.compare("p50_ns", "tcp-blocking", "p50_over_tcp_blocking");
        report.print(&self.common.format, server.describe())?;

        if let Some(folder) = &self.hgrm {
            for (name, size, times) in &results {
                hgrm::save(&folder.join(format!("{name}-{size}.hgrm")), times)?;
            }
        }
        let first = results
            .iter()
            .filter(|(_, size, _)| *size == self.size[0])
            .map(|(name, _, times)| (*name, times));
        let mut charts = vec![Chart::by_percentile(self.size[0], first)];
        charts.extend(
            (self.size.len() > 1)
                .then(|| Chart::by_size("Median round trip (µs)", &report.rows, "p50_ns", 1e3)),
        );
        self.plot.map_or(Ok(()), |path| plot::save(&path, &charts))
    }
}

fn trips(server: &mut Server, size: usize) -> Result<Vec<(&'static str, Box<dyn Trip>)>> {
    let mut trips: Vec<(_, Box<dyn Trip>)> = Vec::new();
    for (way, name) in server.ways(&[Way::Udp, Way::Keyed, Way::SharedMemory]) {
        trips.push((name, Box::new(AmcellEcho::new(server, way, size, false)?)));
    }
    // A stream cannot carry an empty message.
    if server.offers_baselines() && size > 0 {
        if size <= MAX_UDP_BYTES {
            trips.push(("udp-raw", Box::new(echo::udp(server, size)?)));
        }
        trips.push(("tcp-spin", Box::new(echo::tcp(server, Side::TcpSpin, size)?)));
        trips.push(("tcp-blocking", Box::new(echo::tcp(server, Side::TcpBlocking, size)?)));
    }
    trips.push(("amcell-udp-blocking", Box::new(AmcellEcho::new(server, Way::Udp, size, true)?)));
    #[cfg(target_os = "linux")]
    if server.shares_memory {
        trips.push(("shm-raw", Box::new(echo::shared_memory(server, size)?)));
    }
    for (way, name) in server.ways(&[Way::Encrypted]) {
        trips.push((name, Box::new(AmcellEcho::new(server, way, size, false)?)));
    }
    Ok(trips)
}
