//! `amcell bench bandwidth`.

use std::path::PathBuf;

use serde_json::json;

use super::report::{CLIENT_CPU, Report, SERVER_CPU};
use super::schedule::{self, Row};
use super::server::{Server, Way};
use super::{Common, check_writable, plot, rates, stream};
use crate::Result;
use crate::values::size;

/// The sizes that are swept by default, with those first that a slow path keeps.
const USUAL_SIZES: [usize; 6] = [64 << 10, 40, 4 << 10, 1 << 20, 256, 16 << 20];

/// Stream messages one way, over a sweep of sizes.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  amcell bench bandwidth --plot bandwidth.svg\n  amcell bench bandwidth --size 1M --json"
)]
pub struct Bandwidth {
    #[command(flatten)]
    common: Common,
    /// Message sizes [default: 40,256,4K,64K,1M,16M, or as many of them as a slow path has time for]
    #[arg(long, value_name = "BYTES,...", value_delimiter = ',', value_parser = size)]
    size: Vec<usize>,
    /// Draw the sweep in this SVG file
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
}

impl Bandwidth {
    pub fn run(self) -> Result {
        if self.size.contains(&0) {
            return Err("a size of 0 has no bandwidth".into());
        }
        self.plot.iter().try_for_each(|path| check_writable(path))?;
        let (mut server, mut sizes, mut rows) =
            (Server::start(&self.common)?, self.size.clone(), Vec::new());
        if sizes.is_empty() {
            sizes.extend(std::collections::BTreeSet::from(USUAL_SIZES));
        }
        for &size in &sizes {
            // A size that was asked for is always measured. The lesser rows come after three sizes.
            let place =
                USUAL_SIZES.iter().position(|&it| it == size).filter(|_| self.size.is_empty());
            let [rank, lesser] = place.map_or([0, 1], |place| [2 * place, 2 * place + 5]);
            let amcell = |way: Way, rank| {
                Row::new((way.name(), size, rank), move |it| stream::Amcell::new(it, way, size))
            };
            rows.extend([
                amcell(Way::Udp, rank),
                amcell(Way::Xdp, rank),
                amcell(Way::SharedMemory, lesser),
                Row::new(("tcp", size, rank), move |it| stream::Tcp::new(it, size)),
                amcell(Way::Keyed, lesser),
                amcell(Way::Encrypted, lesser),
            ]);
        }
        let rows = schedule::measure(&mut server, rows, 7.0)?.into_iter().map(|(size, rate)| {
            let bytes = (rate.per_second * size as f64).round() as u64;
            rate.cpu.describe(json!({ "name": rate.name, "size": size, "bytes_per_second": bytes }))
        });
        let rounds = if server.path.is_quick { rates::ROUNDS } else { 1 };
        let mut report = Report {
            benchmark: "bandwidth",
            caption: if server.is_on_loopback() {
                "Payload one way, in millions of bytes a second, in packets for an MTU of 1500. CPU times are for a message, in microseconds."
            } else {
                "Payload one way, in millions of bytes a second. CPU times are for a message, in microseconds."
            },
            columns: &[
                ("bytes", "size", 1.0),
                ("MB/s", "bytes_per_second", 1e6),
                ("/tcp", "rate_over_tcp", 1.0),
                CLIENT_CPU,
                SERVER_CPU,
            ],
            settings: json!({ "sizes": sizes, "rounds": rounds }),
            rows: rows.collect(),
        };
        report.compare("bytes_per_second", "tcp", "rate_over_tcp");
        report.print(&self.common.format, &server.describe())?;
        let chart = plot::Chart::by_size("Bandwidth (MB/s)", &report.rows, "bytes_per_second", 1e6);
        self.plot
            .filter(|_| !report.rows.is_empty())
            .map_or(Ok(()), |path| plot::save(&path, &[chart]))
    }
}
