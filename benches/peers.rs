//! What each of up to 100,000 peers costs a server, on the simulated network:
//! `cargo bench --bench peers`.
//!
//! Only the server's own polls are timed. The benchmark fails if any cost for one peer grows over
//! four times from 10,000 peers to 100,000. Caches alone can double it, and work that grows with the
//! square would make it ten times.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use amcell::sim::{Faults, Network};
use amcell::{Endpoint, Peer, ReplyId, RequestId, Result};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<std::alloc::System> = &INSTRUMENTED_SYSTEM;

const ECHO: RequestId<u64> = RequestId::named("echo");
const ECHOED: ReplyId<u64> = ReplyId::named("echoed");
const COUNTS: [u32; 3] = [1000, 10_000, 100_000];
const COSTS: [&str; 6] = [
    "ns to admit it and answer a request",
    "ns to answer it, when all ask at once",
    "ns to answer one, while the others are idle",
    "ns for its first two idle seconds",
    "ns to notice that it has died",
    "bytes of heap",
];
const MAX_GROWTH: f64 = 4.0;
const LATENCY: Duration = Duration::from_micros(1);

struct Crowd {
    server: Endpoint,
    clients: Vec<(Endpoint, Peer)>,
    network: Network,
}

impl Crowd {
    /// A server, and clients that have begun to call it.
    fn new(count: u32) -> Result<Self> {
        let network = Network::new(1, Faults::none().latency(LATENCY));
        let bind = |host: u32| {
            let mut builder = Endpoint::builder();
            builder.encrypt(false).max_peers(count as usize).on_reply(ECHOED, |_, _| {});
            builder.on_request(ECHO, |request, n| request.reply(ECHOED, n));
            builder.bind_simulated(&network, (std::net::Ipv4Addr::from(10 << 24 | host), 1))
        };
        let server = bind(0)?;
        let call = |host| {
            let client = bind(host)?;
            client.start_connect(server.local_addr()).map(|peer| (client, peer))
        };
        let clients = (1..=count).map(call).collect::<Result<_>>()?;
        Ok(Self { server, clients, network })
    }

    /// Lets `time` pass, and returns how long the server then takes to do all that is due.
    fn serve_after(&mut self, time: Duration) -> Result<Duration> {
        self.network.sleep(time)?;
        let started = Instant::now();
        while self.server.poll().and_then(|_| self.server.prepare_to_sleep())?
            == Some(Duration::ZERO)
        {}
        Ok(started.elapsed())
    }

    /// The server's time to answer a request from each of the first `count` clients.
    fn answer(&mut self, count: usize) -> Result<Duration> {
        let mut busy = Duration::ZERO;
        for (client, peer) in &mut self.clients[..count] {
            client.try_request(*peer, ECHO, 1)?;
        }
        while self.clients[..count].iter().any(|(client, peer)| client.unconfirmed(*peer) > 0) {
            busy += self.serve_after(LATENCY)?;
            self.network.sleep(LATENCY)?;
            for (client, _) in &mut self.clients[..count] {
                client.poll().and_then(|_| client.prepare_to_sleep())?;
            }
        }
        // The clients' last acknowledgements belong to this round, and not to the next.
        Ok(busy + self.serve_after(LATENCY)?)
    }

    fn kill_clients(&mut self) {
        for (client, _) in self.clients.drain(..) {
            self.network.kill(client.local_addr());
        }
    }
}

/// The [`COSTS`] for each of `count` peers.
fn measure(count: u32) -> Result<[f64; 6]> {
    const TICK: Duration = Duration::from_millis(5);
    let (mut crowd, all) = (Crowd::new(count)?, count as usize);
    let (admit, together) = (crowd.answer(all)?, crowd.answer(all)?);
    let alone: Duration = (0..1000).map(|_| crowd.answer(1)).sum::<Result<_>>()?;
    let idle: Duration = (0..400).map(|_| crowd.serve_after(TICK)).sum::<Result<_>>()?;
    assert_eq!(crowd.server.peers().count(), all);
    crowd.kill_clients();
    let mut lose = Duration::ZERO;
    while crowd.server.peers().next().is_some() {
        lose += crowd.serve_after(TICK)?;
    }

    let mut crowd = Crowd::new(count)?;
    crowd.answer(all).and_then(|_| crowd.serve_after(TICK))?;
    crowd.kill_clients();
    crowd.network.kill(crowd.server.local_addr());
    let heap = Region::new(ALLOCATOR);
    drop(crowd.server);
    let freed = heap.change().bytes_deallocated - heap.change().bytes_allocated;

    let each = |time: Duration| time.as_nanos() as f64 / f64::from(count);
    let alone = alone.as_nanos() as f64 / 1000.0;
    Ok([
        each(admit),
        each(together),
        alone,
        each(idle),
        each(lose),
        freed as f64 / f64::from(count),
    ])
}

fn main() -> Result<ExitCode> {
    // Whatever else the machine does can only add time, so the best of three runs counts.
    let mut best = [[f64::MAX; 6]; 3];
    for _ in 0..3 {
        for (best, count) in best.iter_mut().zip(COUNTS) {
            best.iter_mut().zip(measure(count)?).for_each(|(best, cost)| *best = best.min(cost));
        }
    }
    println!("{:>8}{:>8}{:>8}  peers, each of which takes", COUNTS[0], COUNTS[1], COUNTS[2]);
    let mut code = ExitCode::SUCCESS;
    for (index, name) in COSTS.into_iter().enumerate() {
        let [few, more, most] = best.map(|costs| costs[index]);
        println!("{few:>8.0}{more:>8.0}{most:>8.0}  {name}");
        if most > MAX_GROWTH * more {
            code = ExitCode::FAILURE;
        }
    }
    Ok(code)
}
