//! `amcell bench rate`.

use serde_json::json;

use super::flood::{self, BATCH, MESSAGE_BYTES};
use super::report::Report;
use super::rows::{Row, Way};
use super::schedule::{self, Entry};
use super::server::Server;
use super::{Common, rates};
use crate::Result;

/// Count 40-byte requests a second, each answered and verified.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  amcell bench rate\n  amcell bench rate --to server:5348 --json"
)]
pub struct Rate {
    #[command(flatten)]
    common: Common,
}

impl Rate {
    pub fn run(self) -> Result {
        let mut server = Server::start(&self.common)?;
        let amcell = |way: Way, tier| {
            Entry::new(Row::Amcell(way), MESSAGE_BYTES, tier, move |it| flood::Amcell::new(it, way))
        };
        let tcp = |row, tier| {
            Entry::new(row, MESSAGE_BYTES, tier, move |it| {
                flood::Tcp::new(it, row == Row::TcpBatched)
            })
        };
        let rows = vec![
            amcell(Way::Udp, 0),
            amcell(Way::Xdp, 0),
            amcell(Way::Keyed, 3),
            amcell(Way::SharedMemory, 5),
            Entry::new(Row::UdpRaw, MESSAGE_BYTES, 4, flood::Udp::new),
            tcp(Row::Tcp, 1),
            tcp(Row::TcpBatched, 0),
            amcell(Way::Encrypted, 2),
        ];
        let rows = schedule::measure(&mut server, rows, 6.0)?;
        let rounds = if server.path.is_quick { rates::ROUNDS } else { 1 };
        let mut report = Report {
            benchmark: "rate",
            caption: "Millions of 40-byte requests a second, each answered and verified, and each end's CPU time for one in ns.",
            columns: &[
                ("M/s", "per_second", 1e6),
                ("/udp-raw", "rate_over_udp_raw", 1.0),
                ("/amcell-udp", "rate_over_amcell_udp", 1.0),
                ("client CPU", "client_cpu_ns", 1.0),
                ("server CPU", "server_cpu_ns", 1.0),
            ],
            settings: json!({ "rounds": rounds, "window": flood::window(&server), "batch": BATCH }),
            rows: rows.iter().map(|(size, rate)| rate.row(*size)).collect(),
        };
        report.compare("per_second", "udp-raw", "rate_over_udp_raw");
        report.compare("per_second", "amcell-udp", "rate_over_amcell_udp");
        report.print(&self.common.format, &server.describe())
    }
}
