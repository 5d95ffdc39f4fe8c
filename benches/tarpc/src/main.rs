//! The same `add(u64, u64)` over amcell and over tarpc, in interleaved rounds:
//! `cargo run --release --manifest-path benches/tarpc/Cargo.toml`
//!
//! Each server has a thread on the second CPU, and both clients run on the first. tarpc uses
//! bincode, TCP_NODELAY and a single-threaded runtime, and spawns no task per call.

use std::error::Error;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use amcell::Endpoint;
use amcell::rpc::{Caller, Rpc};
use futures::StreamExt;
use hdrhistogram::Histogram;
use tarpc::context::{self, Context};
use tarpc::server::{BaseChannel, Channel};
use tarpc::tokio_serde::formats::Bincode;
use tokio::runtime::Runtime;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const ROUNDS: usize = 11;
const TRIPS: u64 = 2000;
const IN_FLIGHT: u64 = 1000;
const FLOOD_TIME: Duration = Duration::from_millis(100);

amcell::rpc::service! {
    trait Ours for OursClient {
        fn add(a: u64, b: u64) -> u64;
    }
}

#[tarpc::service]
trait Theirs {
    async fn add(a: u64, b: u64) -> u64;
}

#[derive(Clone)]
struct Adder;

impl Ours for Adder {
    fn add(&mut self, _: &mut Caller, a: u64, b: u64) -> u64 {
        a + b
    }
}

impl Theirs for Adder {
    async fn add(self, _: Context, a: u64, b: u64) -> u64 {
        a + b
    }
}

fn pin(index: usize) {
    let cores = core_affinity::get_core_ids().unwrap_or_default();
    cores.get(index).map(|&core| core_affinity::set_for_current(core));
}

fn runtime() -> Result<Runtime> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?)
}

fn start_servers() -> Result<[SocketAddr; 2]> {
    let mut builder = Endpoint::builder();
    Ours::serve(Adder, &mut builder);
    let (mut endpoint, listener) = (builder.bind("127.0.0.1:0")?, std::net::TcpListener::bind("127.0.0.1:0")?);
    let addresses = [endpoint.local_addr(), listener.local_addr()?];
    std::thread::spawn(move || {
        pin(1);
        endpoint.poll_until(|_| false)
    });
    std::thread::spawn(move || -> Result<()> {
        pin(1);
        let stream = listener.accept()?.0;
        runtime()?.block_on(async {
            let transport = tarpc::serde_transport::Transport::from((into_tokio(stream)?, Bincode::default()));
            BaseChannel::with_defaults(transport).execute(Theirs::serve(Adder)).for_each_concurrent(None, |call| call).await;
            Ok(())
        })
    });
    Ok(addresses)
}

fn into_tokio(stream: std::net::TcpStream) -> Result<tokio::net::TcpStream> {
    stream.set_nodelay(true)?;
    stream.set_nonblocking(true)?;
    Ok(tokio::net::TcpStream::from_std(stream)?)
}

struct Row {
    times: Histogram<u64>,
    rates: Vec<f64>,
}

impl Row {
    /// One round. `calls` makes that many calls at once, and checks them.
    async fn measure(&mut self, mut calls: impl AsyncFnMut(u64) -> Result<()>) -> Result<()> {
        std::thread::sleep(Duration::from_millis(3));
        for trip in 0..TRIPS + TRIPS / 10 {
            let started = Instant::now();
            calls(1).await?;
            self.times.record_n(started.elapsed().as_nanos() as u64, u64::from(trip >= TRIPS / 10))?;
        }
        let (started, mut done) = (Instant::now(), 0);
        while started.elapsed() < FLOOD_TIME {
            calls(10 * IN_FLIGHT).await?;
            done += 10 * IN_FLIGHT;
        }
        self.rates.push(done as f64 / started.elapsed().as_secs_f64());
        Ok(())
    }
}

fn main() -> Result<()> {
    let [our_address, their_address] = start_servers()?;
    std::thread::sleep(Duration::from_millis(100));
    pin(0);
    let mut builder = Endpoint::builder();
    let rpc = Rpc::install(&mut builder);
    let endpoint = &mut builder.bind("127.0.0.1:0")?;
    let ours = OursClient::new(rpc, endpoint.connect(our_address)?);
    let empty = Histogram::new(3)?;
    let mut rows = [(); 2].map(|()| Row { times: empty.clone(), rates: Vec::new() });
    runtime()?.block_on(async {
        let stream = into_tokio(std::net::TcpStream::connect(their_address)?)?;
        let transport = tarpc::serde_transport::Transport::from((stream, Bincode::default()));
        let theirs = &TheirsClient::new(Default::default(), transport).spawn();
        let mut tickets = std::collections::VecDeque::new();
        for _ in 0..ROUNDS {
            let our_calls = async |count| {
                for n in 0..count {
                    while tickets.len() as u64 <= IN_FLIGHT && n + (tickets.len() as u64) < count {
                        tickets.push_back(ours.add(n + tickets.len() as u64, 7).start(endpoint)?);
                    }
                    assert_eq!(tickets.pop_front().ok_or("no ticket")?.wait(endpoint)?, n + 7);
                }
                Ok(())
            };
            rows[0].measure(our_calls).await?;
            let their_calls = async |count| {
                let call = async |n| assert_eq!(theirs.add(context::current(), n, 7).await.ok(), Some(n + 7));
                futures::stream::iter(0..count).for_each_concurrent(IN_FLIGHT as usize, call).await;
                Ok(())
            };
            rows[1].measure(their_calls).await?;
        }
        Result::Ok(())
    })?;
    let [ours, theirs] = rows.map(|mut row| {
        row.rates.sort_by(f64::total_cmp);
        [row.times.value_at_quantile(0.5) as f64 / 1e3, row.times.value_at_quantile(0.99) as f64 / 1e3, row.rates[ROUNDS / 2] / 1e6]
    });
    println!("{:<12}{:>10}{:>10}{:>12}", "", "p50 us", "p99 us", "M calls/s");
    for (name, [p50, p99, rate]) in [("amcell-rpc", ours), ("tarpc", theirs), ("ratio", [0, 1, 2].map(|i| ours[i] / theirs[i]))] {
        println!("{name:<12}{p50:>10.2}{p99:>10.2}{rate:>12.2}");
    }
    Ok(())
}
