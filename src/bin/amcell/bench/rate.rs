//! `amcell bench rate`.

use serde_json::json;

use super::flood::{self, BATCH, MESSAGE_BYTES};
use super::report::Report;
use super::server::{Server, Way};
use super::{Common, measure};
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
        let mut floods = Vec::new();
        for (way, name) in server.ways(&[Way::Udp, Way::Keyed, Way::SharedMemory]) {
            floods.push((name, flood::amcell(&mut server, way)?));
        }
        if server.offers_baselines() {
            floods.push(("udp-raw", flood::udp(&mut server)?));
            floods.push(("tcp", flood::tcp(&mut server, false)?));
            floods.push(("tcp-batched", flood::tcp(&mut server, true)?));
        }
        for (way, name) in server.ways(&[Way::Encrypted]) {
            floods.push((name, flood::amcell(&mut server, way)?));
        }
        let turns = self.common.format.turns(6.0, server.long_round_trip);
        let rates = measure::rates("rate", floods, turns)?;
        let row = |(name, rate): (_, f64)| json!({ "name": name, "size": MESSAGE_BYTES, "per_second": rate.round() as u64 });
        let mut report = Report {
            benchmark: "rate",
            caption: "Millions of 40-byte requests a second, each answered and verified.",
            columns: &[
                ("M/s", "per_second", 1e6),
                ("/udp-raw", "rate_over_udp_raw", 1.0),
                ("/amcell-udp", "rate_over_amcell_udp", 1.0),
            ],
            settings: json!({ "rounds": turns.rounds(), "window": flood::window(&server), "batch": BATCH }),
            rows: rates.into_iter().map(row).collect(),
        };
        report.compare("per_second", "udp-raw", "rate_over_udp_raw");
        report.compare("per_second", "amcell-udp", "rate_over_amcell_udp");
        report.print(&self.common.format, server.describe())
    }
}
