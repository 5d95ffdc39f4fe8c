//! `amcell bench bandwidth`.

use std::path::PathBuf;

use serde_json::json;

use super::report::{CLIENT_CPU, Report, SERVER_CPU};
use super::rows::{Row, Way};
use super::schedule::{self, Entry};
use super::server::Server;
use super::{Common, check_writable, plot, rates, stream};
use crate::Result;
use crate::values::size;

/// The sizes that are swept by default, in the order in which a slow path keeps them.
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
        let mut server = Server::start(&self.common)?;
        let mut sizes = self.size.clone();
        let mut rows = Vec::new();
        if sizes.is_empty() {
            sizes.extend(std::collections::BTreeSet::from(USUAL_SIZES));
        }
        for &size in &sizes {
            // A size that was asked for is always measured. Otherwise a slow path first gets the main
            // rows of three sizes, and only then the lesser rows of the first.
            let place =
                USUAL_SIZES.iter().position(|&it| it == size).filter(|_| self.size.is_empty());
            let [tier, lesser] = place.map_or([0, 1], |place| [2 * place, 2 * place + 5]);
            let amcell = |way: Way, tier| {
                Entry::new(Row::Amcell(way), size, tier, move |it| {
                    stream::Amcell::new(it, way, size)
                })
            };
            rows.extend([
                amcell(Way::Udp, tier),
                amcell(Way::Xdp, tier),
                amcell(Way::SharedMemory, lesser),
                Entry::new(Row::Tcp, size, tier, move |it| stream::Tcp::new(it, size)),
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
        let chart = plot::Chart::bandwidth_by_size(&report.rows);
        self.plot
            .filter(|_| !report.rows.is_empty())
            .map_or(Ok(()), |path| plot::save(&path, &[chart]))
    }
}
