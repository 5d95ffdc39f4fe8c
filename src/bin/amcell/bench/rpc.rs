//! `amcell bench rpc`.

use std::collections::VecDeque;

use amcell::Waiting;
use amcell::rpc::{Rpc, Ticket};
use serde_json::json;

use super::Common;
use super::echo::{AmcellEcho, WRONG_ECHO};
use super::flood::{self, BATCH, MESSAGE_BYTES};
use super::rates::Flood;
use super::report::Report;
use super::rows::{Row, Way};
use super::schedule::{self, Entry};
use super::server::{Connection, Server};
use super::trips::{Plan, Trip, round_trips};
use crate::Result;
use crate::protocol::CalculatorClient;

/// Compare a small remote call, add(u64, u64), with a plain active message.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  amcell bench rpc --json")]
pub struct RpcBench {
    #[command(flatten)]
    common: Common,
}

impl RpcBench {
    pub fn run(self) -> Result {
        let mut server = Server::start(&self.common)?;
        let mut trips: Vec<(_, Box<dyn Trip>)> =
            vec![(Row::AmcellRpc.name(), Box::new(blocking(&mut server)?))];
        let mut floods = vec![Entry::new(Row::AmcellRpc, MESSAGE_BYTES, 0, Pipelined::new)];
        for way in [Way::Udp, Way::Xdp] {
            let row = Row::Amcell(way);
            let open =
                |it: &mut Server| AmcellEcho::new(it, way, MESSAGE_BYTES, Waiting::SpinThenSleep);
            if let Some(echo) = server.attempt(row, MESSAGE_BYTES, open) {
                trips.push((row.name(), Box::new(echo)));
                floods
                    .push(Entry::new(row, MESSAGE_BYTES, 0, move |it| flood::Amcell::new(it, way)));
            }
        }
        let plan = Plan::within(self.common.format.seconds(2.0), server.path.round_trip);
        let times = round_trips("one at a time", trips, plan, &mut || server.cpu_time())?;
        let rates = schedule::measure(&mut server, floods, 3.0)?;
        let rows = times.iter().map(|timed| {
            let mut row = timed.row(MESSAGE_BYTES);
            if let Some((_, rate)) = rates.iter().find(|(_, rate)| rate.name == timed.name) {
                row["per_second"] = json!(rate.per_second.round() as u64);
            }
            row
        });
        let report = Report::beside_plain(
            "rpc",
            json!({ "window": flood::window(&server) }),
            rows.collect(),
        );
        report.print(&self.common.format, &server.describe())
    }
}

fn blocking(server: &mut Server) -> Result<impl Trip + use<>> {
    let (mut endpoint, peer, rpc) = server.connect(Way::Udp, Rpc::install)?;
    let calculator = CalculatorClient::new(rpc, peer);
    let mut number = 0;
    Ok(move || {
        number += 1;
        if calculator.add(number, 7).call(&mut endpoint)? == number + 7 {
            Ok(())
        } else {
            Err(WRONG_ECHO.into())
        }
    })
}

struct Pipelined {
    tickets: VecDeque<Ticket<u64>>,
    endpoint: Connection,
    calculator: CalculatorClient,
    window: u64,
    verified: u64,
}

impl Pipelined {
    fn new(server: &mut Server) -> Result<Self> {
        let (endpoint, peer, rpc) = server.connect(Way::Udp, Rpc::install)?;
        let calculator = CalculatorClient::new(rpc, peer);
        let window = flood::window(server);
        Ok(Self { tickets: VecDeque::new(), endpoint, calculator, window, verified: 0 })
    }

    /// Waits for the first `count` answers.
    fn verify(&mut self, count: usize) -> Result<u64> {
        for ticket in self.tickets.drain(..count) {
            if ticket.wait(&mut self.endpoint)? != self.verified + 7 {
                return Err(WRONG_ECHO.into());
            }
            self.verified += 1;
        }
        Ok(self.verified)
    }
}

impl Flood for Pipelined {
    fn push(&mut self) -> Result {
        let sent = self.verified + self.tickets.len() as u64;
        for number in sent..sent + BATCH {
            self.tickets.push_back(self.calculator.add(number, 7).start(&mut self.endpoint)?);
        }
        self.verify(self.tickets.len().saturating_sub((self.window - BATCH) as usize)).map(drop)
    }

    fn drain(&mut self) -> Result<u64> {
        self.verify(self.tickets.len())
    }

    fn delivered(&mut self) -> Result<u64> {
        self.endpoint.poll()?;
        self.verify(self.tickets.iter().take_while(|it| it.is_ready(&self.endpoint)).count())
    }
}
