//! One end of a timed transfer, by amcell or by TCP. `compare.py` runs one at each end of a path.
//!
//! Both ends are given the same start and end on the machine's clock. The caller connects at the
//! start, so set-up counts. Each end prints one JSON object with what it has received by the end.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant, SystemTime};

use amcell::{Endpoint, Error, ReplyId, RequestId};
use clap::Parser;
use serde_json::{Value, json};

const DATA: RequestId<[u8]> = RequestId::named("data");
const CALL: RequestId<()> = RequestId::named("call");
const RETURN: ReplyId<()> = ReplyId::named("return");

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Protocol {
    Amcell,
    Tcp,
}

#[derive(clap::Parser)]
struct Flow {
    protocol: Protocol,
    /// The listener's address
    address: SocketAddr,
    /// Wait for this many callers, instead of calling
    #[arg(long)]
    listen: Option<usize>,
    /// When to start, in seconds since 1970
    #[arg(long)]
    start: f64,
    #[arg(long)]
    seconds: f64,
    /// Send messages of this many bytes, as fast as they go
    #[arg(long)]
    send: Option<usize>,
    /// Send only one, and meanwhile make one small call after another on a channel of their own
    #[arg(long, requires = "send")]
    calls: bool,
}

fn main() -> Result<()> {
    // A plain `cargo bench` runs every benchmark with this one flag.
    if std::env::args().any(|argument| argument == "--bench") {
        println!("this program is run by benches/path/compare.py");
        return Ok(());
    }
    let flow = Flow::parse();
    let start = SystemTime::UNIX_EPOCH + Duration::from_secs_f64(flow.start);
    let start = Instant::now() + start.duration_since(SystemTime::now())?;
    let end = start + Duration::from_secs_f64(flow.seconds);
    if flow.listen.is_none() {
        std::thread::sleep(start - Instant::now());
    }
    let report = match flow.protocol {
        Protocol::Amcell => amcell(&flow, end)?,
        Protocol::Tcp => tcp(&flow, end)?,
    };
    println!("{report}");
    // Dropping the endpoint would go on sending, into the next transfer.
    std::process::exit(0)
}

fn amcell(flow: &Flow, end: Instant) -> Result<Value> {
    let mut builder = Endpoint::builder();
    // TCP, which it is compared with, is plain too.
    builder.encrypt(false);
    let received = builder.state(BTreeMap::new());
    builder.on_request_with(DATA, received, |received, request, bytes| {
        *received.entry(request.peer()).or_insert(0) += bytes.len();
    });
    // When the last call was made, and how many seconds each has taken.
    let calls = builder.state((Instant::now(), Vec::new()));
    builder.on_request(CALL, |request, ()| request.reply(RETURN, ()));
    builder.on_reply_with(RETURN, calls, |(called_at, waits), mut reply, ()| {
        waits.push(std::mem::replace(called_at, Instant::now()).elapsed().as_secs_f64());
        let channel = reply.peer();
        reply.post(channel, CALL, ()).expect("there is only one call at a time");
    });
    builder.on_returned(|_, _| {});
    let endpoint = Box::leak(Box::new(match flow.listen {
        Some(_) => builder.bind(flow.address)?,
        None => builder.bind_any()?,
    }));
    if flow.listen.is_none() {
        endpoint.connect(flow.address)?;
    }
    let mut exchange = || -> amcell::Result<()> {
        let left = || end.saturating_duration_since(Instant::now());
        let Some(message) = flow.send.map(|size| vec![0xA5; size]) else {
            return endpoint.poll_for(left());
        };
        endpoint.wait().timeout(left()).until(|context| context.peers().next().is_some())?;
        let peer = endpoint.peers().next().expect("the wait was for one");
        if flow.calls {
            let channel = endpoint.open_channel(peer)?;
            endpoint.batch(peer, DATA, &message)?;
            endpoint[calls].0 = Instant::now();
            endpoint.post(channel, CALL, ())?;
            return endpoint.wait_handled(peer);
        }
        while !left().is_zero() {
            endpoint.wait().timeout(left()).until(|context| context.has_room(peer))?;
            for _ in 0..((48 << 10) / message.len()).max(1) {
                if endpoint.has_room(peer) {
                    endpoint.batch(peer, DATA, &message)?;
                }
            }
        }
        Ok(())
    };
    match exchange() {
        Ok(()) | Err(Error::TimedOut) => {}
        Err(error) => return Err(error.into()),
    }
    let counters = endpoint.counters();
    Ok(json!({
        "received": Vec::from_iter(endpoint[received].values()),
        "waits": endpoint[calls].1,
        "cells_sent": counters.cells_sent,
        "cells_resent": counters.cells_retransmitted,
        "datagrams_sent": counters.datagrams_sent,
        "probes_sent": counters.probes_sent,
    }))
}

fn tcp(flow: &Flow, end: Instant) -> Result<Value> {
    let streams: io::Result<Vec<_>> = match flow.listen {
        Some(callers) => TcpListener::bind(flow.address)?.incoming().take(callers).collect(),
        None => TcpStream::connect(flow.address).map(|stream| vec![stream]),
    };
    let mut readers = Vec::new();
    for stream in streams? {
        if flow.send.is_some() {
            // A stream has no messages, so it is written in the size that suits it best.
            let (mut stream, block) = (stream.try_clone()?, vec![0xA5; 256 << 10]);
            std::thread::spawn(move || while stream.write_all(&block).is_ok() {});
        }
        readers.push(std::thread::spawn(move || read_until(stream, end)));
    }
    let received = readers.into_iter().map(|reader| reader.join().expect("it does not panic"));
    Ok(json!({ "received": received.collect::<io::Result<Vec<_>>>()? }))
}

fn read_until(mut stream: TcpStream, end: Instant) -> io::Result<usize> {
    let (mut buffer, mut total) = (vec![0; 256 << 10], 0);
    stream.set_read_timeout(Some(Duration::from_millis(20)))?;
    loop {
        let read = stream.read(&mut buffer);
        if Instant::now() >= end {
            return Ok(total);
        }
        match read {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            read => total += read?,
        }
    }
}
