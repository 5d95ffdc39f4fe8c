//! `amcell bench rpc`.

use std::collections::VecDeque;
use std::time::Instant;

use amcell::rpc::Rpc;
use serde_json::json;

use super::Common;
use super::echo::{AmcellEcho, WRONG_ECHO};
use super::flood::{self, BATCH, MESSAGE_BYTES};
use super::measure::{self, Flood, Plan, Trip};
use super::report::{Report, latency_row};
use super::server::{Server, Way};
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
        let trips: Vec<(_, Box<dyn Trip>)> = vec![
            ("amcell-rpc", Box::new(blocking(&mut server)?)),
            ("amcell-udp", Box::new(AmcellEcho::new(&mut server, Way::Udp, MESSAGE_BYTES, false)?)),
        ];
        let times = measure::round_trips(
            "one at a time",
            trips,
            Plan::within(self.common.format.seconds(2.0)),
        )?;
        let floods = vec![
            ("amcell-rpc", pipelined(&mut server)?),
            ("amcell-udp", flood::amcell(&mut server, Way::Udp)?),
        ];
        let turns = self.common.format.turns(3.0, server.long_round_trip);
        let rates = measure::rates("pipelined", floods, turns)?;
        let rows = times.iter().zip(rates).map(|((name, times), (_, rate))| {
            let mut row = latency_row(name, MESSAGE_BYTES, times);
            row["per_second"] = json!(rate.round() as u64);
            row
        });
        let report = Report::beside_plain(
            "rpc",
            json!({ "window": flood::window(&server) }),
            rows.collect(),
        );
        report.print(&self.common.format, server.describe())
    }
}

fn blocking(server: &mut Server) -> Result<impl Trip + use<>> {
    let (mut endpoint, peer, rpc) = server.connect(Way::Udp, Rpc::install)?;
    let (calculator, mut number) = (CalculatorClient::new(rpc, peer), 0);
    Ok(move || {
        number += 1;
        if calculator.add(number, 7).call(&mut endpoint)? == number + 7 {
            Ok(())
        } else {
            Err(WRONG_ECHO.into())
        }
    })
}

fn pipelined(server: &mut Server) -> Result<Flood<'static>> {
    let (mut endpoint, peer, rpc) = server.connect(Way::Udp, Rpc::install)?;
    let (calculator, mut tickets) = (CalculatorClient::new(rpc, peer), VecDeque::new());
    let window = flood::window(server);
    Ok(Box::new(move |time| {
        let (started, mut sent, mut verified) = (Instant::now(), 0, 0);
        loop {
            let sending = started.elapsed() < time;
            for _ in 0..if sending { BATCH } else { 0 } {
                tickets.push_back(calculator.add(sent, 7).start(&mut endpoint)?);
                sent += 1;
            }
            let kept = if sending { (window - BATCH) as usize } else { 0 };
            for ticket in tickets.drain(..tickets.len().saturating_sub(kept)) {
                if ticket.wait(&mut endpoint)? != verified + 7 {
                    return Err(WRONG_ECHO.into());
                }
                verified += 1;
            }
            if !sending {
                return Ok(verified);
            }
        }
    }))
}
