//! Round trips while a bulk transfer fills the path.
//!
//! amcell has the transfer on a further channel, and TCP on a second connection. One thread drives
//! both, so that no row waits for this host's scheduler.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use amcell::{Peer, State};
use serde_json::{Value, json};

use super::echo::{Message, WRONG_ECHO};
use super::rows::{Row, Way};
use super::server::{Connection, Server};
use super::stream::{self, Batch};
use super::trips::{Plan, Timed, Trip, round_trips};
use crate::Result;
use crate::protocol::{ECHO, ECHOED, SINK, Side};
use crate::spin::{self, Spinning};

const BULK_MESSAGE_BYTES: usize = 16 << 10;

trait Loaded {
    /// One verified round trip.
    fn trip(&mut self) -> Result;

    fn bulk_messages(&self) -> u64;
}

/// Measures both rows in about `time`, and returns each with the JSON for it.
pub fn measure(server: &mut Server, size: usize, time: Duration) -> Result<Vec<(Timed, Value)>> {
    type Open = fn(&mut Server, usize) -> Result<Box<dyn Loaded>>;
    let mut rows = Vec::new();
    for (row, open) in [(Row::AmcellLoaded, amcell as Open), (Row::TcpLoaded, tcp)] {
        let name = row.name();
        let started = Instant::now();
        let Some(mut loaded) = server.attempt(row, size, |it| open(it, size)) else { continue };
        // Half of a row's time goes to filling the path's queue.
        while started.elapsed() < time / 4 {
            loaded.trip().map_err(|error| format!("{name}: {error}"))?;
        }
        let before = loaded.bulk_messages();
        let filled = Instant::now();
        let trip: Box<dyn Trip> = Box::new(|| loaded.trip());
        let timed =
            round_trips("under load", vec![(name, trip)], Plan::one_turn(time / 4), &mut || None)?;
        let bytes = (loaded.bulk_messages() - before) as f64 * BULK_MESSAGE_BYTES as f64;
        rows.extend(timed.into_iter().map(|timed| {
            let mut row = timed.row(size);
            // The CPU time is mostly the bulk transfer's, and says nothing of a round trip.
            row.as_object_mut().map(|row| row.remove("client_cpu_ns"));
            row["load_bytes_per_second"] =
                json!((bytes / filled.elapsed().as_secs_f64()).round() as u64);
            (timed, row)
        }));
    }
    Ok(rows)
}

struct Amcell {
    endpoint: Connection,
    peers: [Peer; 2],
    is_spoiled: State<bool>,
    echo: State<Vec<u8>>,
    message: Message,
    batch: Batch,
}

fn amcell(server: &mut Server, size: usize) -> Result<Box<dyn Loaded>> {
    let is_on_loopback = server.is_on_loopback();
    let (mut endpoint, peer, (is_spoiled, echo)) = server.connect(Way::Udp, |builder| {
        let echo = builder.state(Vec::new());
        builder.on_reply_with(ECHOED, echo, |echo, _, bytes| bytes.clone_into(echo));
        (stream::install(builder, is_on_loopback), echo)
    })?;
    let peers = [peer, endpoint.open_channel(peer)?];
    let batch = Batch::new(BULK_MESSAGE_BYTES);
    Ok(Box::new(Amcell { endpoint, peers, is_spoiled, echo, message: Message::new(size), batch }))
}

impl Loaded for Amcell {
    fn trip(&mut self) -> Result {
        let endpoint = &mut self.endpoint;
        let [calls, bulk] = self.peers;
        endpoint.try_request(calls, ECHO, &self.message.bytes)?;
        while endpoint.unconfirmed(calls) > 0 {
            if endpoint.has_room(bulk) {
                self.batch.next().try_for_each(|message| endpoint.post(bulk, SINK, message))?;
            }
            endpoint.poll()?;
            endpoint
                .wait()
                .on(calls)
                .until(|it| it.unconfirmed(calls) == 0 || it.has_room(bulk))?;
        }
        if endpoint[self.is_spoiled] {
            Err(WRONG_ECHO.into())
        } else {
            self.message.check(&endpoint[self.echo])
        }
    }

    fn bulk_messages(&self) -> u64 {
        self.batch.messages
    }
}

struct Tcp {
    calls: TcpStream,
    bulk: stream::Tcp,
    message: Message,
    echo: Vec<u8>,
}

fn tcp(server: &mut Server, size: usize) -> Result<Box<dyn Loaded>> {
    // The server answers the calls on a thread that blocks. If that thread spun, the scheduler would
    // make it wait longer behind the thread that reads the bulk.
    let calls = server.tcp(Side::TcpBlocking, size)?;
    let bulk = stream::Tcp::new(server, BULK_MESSAGE_BYTES)?;
    calls.set_nonblocking(true)?;
    Ok(Box::new(Tcp { calls, bulk, message: Message::new(size), echo: vec![0; size] }))
}

impl Loaded for Tcp {
    fn trip(&mut self) -> Result {
        Spinning(&self.calls).write_all(&self.message.bytes)?;
        let mut filled = 0;
        while filled < self.echo.len() {
            filled += spin::retry(spin::TIMEOUT, || {
                match self.bulk.write() {
                    Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                    _ => {}
                }
                match self.calls.read(&mut self.echo[filled..])? {
                    0 => Err(ErrorKind::UnexpectedEof.into()),
                    read => Ok(read),
                }
            })?;
        }
        self.message.check(&self.echo)
    }

    fn bulk_messages(&self) -> u64 {
        self.bulk.batch.messages
    }
}
