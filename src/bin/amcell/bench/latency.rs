//! `amcell bench latency`.

use std::path::PathBuf;
use std::time::Duration;

use amcell::Waiting;
use serde_json::json;

use super::echo::{self, AmcellEcho};
use super::plot::{self, Chart};
use super::report::{CLIENT_CPU, Report, SERVER_CPU};
use super::rows::{Row, Way};
use super::server::Server;
use super::trips::{Plan, Trip, round_trips};
use super::{Common, check_writable, hgrm, loaded};
use crate::Result;
use crate::protocol::Side;
use crate::values::{count, size};

/// With a longer gap between messages, an endpoint could fall asleep where a baseline still spins.
const SHORT_GAP: Duration = Duration::from_micros(150);
/// The rows under load get this long, and on a long path this many round trips more.
const LOADED_SECONDS: f64 = 2.0;
const LOADED_ROUND_TRIPS: u32 = 50;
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
    #[arg(long, value_name = "N", value_parser = count::<1, u64>)]
    count: Option<u64>,
    /// Offer N requests a second, each timed from when it was due, so that stalls show
    #[arg(long, value_name = "N", value_parser = count::<1, u64>)]
    rate: Option<u64>,
    /// Draw the rows by percentile in this SVG file; with several sizes, draw the main rows by size too
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Write each row's HdrHistogram percentiles to NAME-SIZE.hgrm in this folder
    #[arg(long, value_name = "FOLDER")]
    hgrm: Option<PathBuf>,
}

impl Latency {
    pub fn run(self) -> Result {
        self.plot.iter().try_for_each(|path| check_writable(path))?;
        self.hgrm.iter().try_for_each(|folder| check_writable(&folder.join("amcell.hgrm")))?;
        let mut server = Server::start(&self.common)?;
        let format = &self.common.format;
        let round_trip = server.path.round_trip;
        let interval =
            self.rate.map_or(Duration::ZERO, |rate| Duration::from_secs(1).div_f64(rate as f64));
        let waiting = choose_waiting(&mut server, round_trip.max(interval));
        let loaded_time =
            format.seconds(LOADED_SECONDS + (round_trip * LOADED_ROUND_TRIPS).as_secs_f64());
        let loaded_time = loaded_time.min(server.time_left() / 3);
        let count = self.count.unwrap_or(DEFAULT_COUNT);
        let mut rounds = 0;
        let mut results = Vec::new();
        let mut rows = Vec::new();
        for (done, &size) in self.size.iter().enumerate() {
            let trips = trips(&mut server, size, waiting);
            let left =
                server.time_left().saturating_sub(loaded_time) / (self.size.len() - done) as u32;
            let time = self
                .count
                .is_none()
                .then(|| left.min(format.seconds(8.0) / self.size.len() as u32));
            let plan = Plan {
                count,
                time,
                plans: self.size.len() as u32,
                per_second: self.rate,
                round_trip: round_trip.max(interval),
                has_one_turn: false,
                spin_time: server.spin_time,
            };
            rounds = plan.rounds(trips.len());
            let label = format!("{size} bytes");
            for timed in round_trips(&label, trips, plan, &mut || server.cpu_time())? {
                rows.push(timed.row(size));
                results.push((timed.name, size, timed.times));
            }
        }
        if let Some(&size) = self.size.iter().filter(|&&size| size > 0).min() {
            for (timed, row) in loaded::measure(&mut server, size, loaded_time)? {
                rows.push(row);
                results.push((timed.name, size, timed.times));
            }
        }
        let mut report = Report {
            benchmark: "latency",
            caption: "Full round trips in microseconds, the p50 as a ratio to TCP's, and each end's CPU time for one.",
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
                CLIENT_CPU,
                SERVER_CPU,
            ],
            settings: json!({ "sizes": self.size, "count": count, "rounds": rounds, "rate": self.rate }),
            rows,
        };
        report.compare("p50_ns", "tcp-spin", "p50_over_tcp_spin");
        report.compare("p50_ns", "tcp-blocking", "p50_over_tcp_blocking");
        report.print(&self.common.format, &server.describe())?;

        if let Some(folder) = &self.hgrm {
            for (name, size, times) in &results {
                hgrm::save(&folder.join(format!("{name}-{size}.hgrm")), times)?;
            }
        }
        let first = Vec::from_iter(
            results.iter().filter(|it| it.1 == self.size[0]).map(|(name, _, times)| (*name, times)),
        );
        let mut charts = vec![Chart::round_trip_by_percentile(self.size[0], &first)];
        if self.size.len() > 1 {
            charts.insert(0, Chart::round_trip_by_size(&report.rows));
            charts.iter_mut().for_each(Chart::keep_main_rows);
        }
        self.plot.filter(|_| !results.is_empty()).map_or(Ok(()), |path| plot::save(&path, &charts))
    }
}

/// Chooses how amcell waits when messages are `gap` apart, and tells the baselines how long to spin.
/// For a fair comparison, every spinning row must spin through the whole gap, at both ends.
fn choose_waiting(server: &mut Server, gap: Duration) -> Waiting {
    if gap < SHORT_GAP {
        return Waiting::SpinThenSleep;
    }
    server.spin_time = gap * 5 / 4 + Duration::from_millis(1);
    Waiting::Spin
}

fn trips(server: &mut Server, size: usize, waiting: Waiting) -> Vec<(&'static str, Box<dyn Trip>)> {
    fn boxed(trip: Result<impl Trip + 'static>) -> Result<Box<dyn Trip>> {
        Ok(Box::new(trip?))
    }
    let mut trips = Vec::new();
    let mut add = |row: Row, open: &dyn Fn(&mut Server) -> Result<Box<dyn Trip>>| {
        trips.extend(server.attempt(row, size, open).map(|trip| (row.name(), trip)));
    };
    let amcell =
        |way, waiting| move |it: &mut Server| boxed(AmcellEcho::new(it, way, size, waiting));
    let check_size = |most| match size {
        0 => Err("a baseline cannot carry an empty message"),
        _ if size > most => Err("one datagram cannot hold that"),
        _ => Ok(()),
    };
    for way in [Way::Udp, Way::Xdp, Way::Keyed, Way::SharedMemory] {
        add(Row::Amcell(way), &amcell(way, waiting));
    }
    add(Row::UdpRaw, &|it| check_size(MAX_UDP_BYTES).map(|()| boxed(echo::udp(it, size)))?);
    for (row, side) in [(Row::TcpSpin, Side::TcpSpin), (Row::TcpBlocking, Side::TcpBlocking)] {
        add(row, &|it| check_size(usize::MAX).map(|()| boxed(echo::tcp(it, side, size)))?);
    }
    add(Row::AmcellBlocking, &amcell(Way::Udp, Waiting::Sleep));
    #[cfg(target_os = "linux")]
    add(Row::ShmRaw, &|it| boxed(echo::shared_memory(it, size)));
    add(Row::Amcell(Way::Encrypted), &amcell(Way::Encrypted, waiting));
    trips
}
