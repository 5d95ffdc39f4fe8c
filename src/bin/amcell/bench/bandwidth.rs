//! `amcell bench bandwidth`.

use std::io::{Read, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::json;

use super::measure::{self, Flood};
use super::report::Report;
use super::server::{Server, Way};
use super::{Common, plot};
use crate::Result;
use crate::options::size;
use crate::protocol::{SINK, SPOILED, Side, stamp};
use crate::spin::{ETHERNET_DATAGRAM_BYTES, Spinning};

/// Both amcell and TCP are given small messages in batches of about this size.
const BATCH_BYTES: usize = 48 << 10;

/// Stream messages one way, over a sweep of sizes.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  amcell bench bandwidth --plot bandwidth.svg\n  amcell bench bandwidth --size 1M --json"
)]
pub struct Bandwidth {
    #[command(flatten)]
    common: Common,
    /// Message sizes
    #[arg(long, value_name = "BYTES,...", default_value = "40,256,4K,64K,1M,16M", value_delimiter = ',', value_parser = size)]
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
        let (mut server, mut rows) = (Server::start(&self.common)?, Vec::new());
        let turns = self.common.format.turns(7.0 / self.size.len() as f64, server.long_round_trip);
        for &size in &self.size {
            let mut floods = Vec::new();
            for (way, name) in server.ways(&[Way::Udp, Way::SharedMemory]) {
                floods.push((name, amcell(&mut server, way, size)?));
            }
            if server.offers_baselines() {
                floods.push(("tcp", tcp(&mut server, size)?));
            }
            for (way, name) in server.ways(&[Way::Keyed, Way::Encrypted]) {
                floods.push((name, amcell(&mut server, way, size)?));
            }
            let rates = measure::rates(&format!("{size} bytes"), floods, turns)?;
            rows.extend(rates.into_iter().map(|(name, rate)| json!({ "name": name, "size": size, "bytes_per_second": rate.round() as u64 })));
        }
        let mut report = Report {
            benchmark: "bandwidth",
            caption: if server.is_on_loopback() {
                "Payload one way, in millions of bytes a second, in packets for an MTU of 1500."
            } else {
                "Payload one way, in millions of bytes a second."
            },
            columns: &[
                ("bytes", "size", 1.0),
                ("MB/s", "bytes_per_second", 1e6),
                ("/tcp", "rate_over_tcp", 1.0),
            ],
            settings: json!({ "sizes": self.size, "rounds": turns.rounds() }),
            rows,
        };
        report.compare("bytes_per_second", "tcp", "rate_over_tcp");
        report.print(&self.common.format, server.describe())?;
        let chart = plot::Chart::by_size("Bandwidth (MB/s)", &report.rows, "bytes_per_second", 1e6);
        self.plot.map_or(Ok(()), |path| plot::save(&path, &[chart]))
    }
}

/// Calls `send` with numbered batches until `time` is up, and returns how many there were.
fn repeat_for(time: Duration, mut send: impl FnMut(u64) -> Result) -> Result<u64> {
    let (started, mut batches) = (Instant::now(), 0);
    while batches == 0 || started.elapsed() < time {
        batches += 1;
        send(batches)?;
    }
    Ok(batches)
}

/// Stamps never leave a message all zero, which would end a TCP turn.
fn stamp_all(batch: &mut [u8], size: usize, number: u64) {
    batch.chunks_mut(size).for_each(|message| stamp(message, number << 1 | 1));
}

fn amcell(server: &mut Server, way: Way, size: usize) -> Result<Flood<'static>> {
    let is_on_loopback = server.is_on_loopback();
    let (mut endpoint, peer, is_spoiled) = server.connect(way, |builder| {
        if is_on_loopback {
            builder.max_datagram_bytes(ETHERNET_DATAGRAM_BYTES);
        }
        let is_spoiled = builder.state(false);
        builder.on_reply_with(SPOILED, is_spoiled, |is_spoiled, _, ()| *is_spoiled = true);
        is_spoiled
    })?;
    let mut batch = vec![0xA5; size * (BATCH_BYTES / size).max(1)];
    Ok(Box::new(move |time| {
        let batches = repeat_for(time, |number| {
            stamp_all(&mut batch, size, number);
            Ok(batch.chunks(size).try_for_each(|message| endpoint.batch(peer, SINK, message))?)
        })?;
        endpoint.wait_handled(peer)?;
        endpoint.prepare_to_sleep()?;
        if endpoint[is_spoiled] {
            Err("a message arrived spoiled".into())
        } else {
            Ok(batches * batch.len() as u64)
        }
    }))
}

fn tcp(server: &mut Server, size: usize) -> Result<Flood<'static>> {
    let stream = server.tcp(Side::TcpSink, size)?;
    let (mut batch, last) = (vec![0xA5; size * (BATCH_BYTES / size).max(1)], vec![0; size]);
    Ok(Box::new(move |time| {
        let batches = repeat_for(time, |number| {
            stamp_all(&mut batch, size, number);
            Ok(Spinning(&stream).write_all(&batch)?)
        })?;
        Spinning(&stream).write_all(&last)?;
        Spinning(&stream).read_exact(&mut [0])?;
        Ok(batches * batch.len() as u64 + size as u64)
    }))
}
