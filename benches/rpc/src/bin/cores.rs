//! How procedures that compute scale from one core to two: `cargo run --release --bin cores`
//!
//! A server on one core has it to itself. A server on two shares them with the clients.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use amcell::Endpoint;
use amcell::rpc::aio::{self, Client, Server};
use amcell_rpc_benches::{Result, median, pin, runtime};
use futures::{StreamExt, TryStreamExt};

const ROUNDS: usize = 11;
const CLIENTS: usize = 4;
const IN_FLIGHT: usize = 64;
const CALLS: u64 = 2000;
/// About 0.2 ms of work.
const STEPS: u64 = 120_000;

fn churn(seed: u64) -> u64 {
    (0..STEPS).fold(seed, |state, _| (state ^ state >> 31).wrapping_mul(0x9E37_79B9_7F4A_7C15))
}

aio::service! {
    trait Work for WorkClient {
        async fn as_task(seed: u64) -> u64;
        blocking fn on_pool(seed: u64) -> u64;
    }
}

impl Work for () {
    async fn as_task(&self, _: aio::Caller, seed: u64) -> u64 {
        churn(seed)
    }

    fn on_pool(&self, _: aio::Caller, seed: u64) -> u64 {
        churn(seed)
    }
}

mod polled {
    amcell::rpc::service! {
        pub trait Work for WorkClient {
            fn as_task(seed: u64) -> u64;
        }
    }

    impl Work for () {
        fn as_task(&mut self, _: &mut amcell::rpc::Caller, seed: u64) -> u64 {
            super::churn(seed)
        }
    }
}

/// Starts an async server and a polled one on this many cores, for as long as the program runs.
fn start_servers(cores: usize) -> Result<[SocketAddr; 2]> {
    let start = move || {
        (cores == 1).then(|| pin(1));
        let runtime = runtime(cores)?;
        let server = runtime.block_on(
            Server::builder().serve(().into_service()).endpoints(cores).bind("127.0.0.1:0"),
        )?;
        let builders = (0..cores).map(|_| {
            let mut builder = Endpoint::builder();
            polled::Work::serve((), &mut builder);
            builder
        });
        let group = Endpoint::bind_group(builders, "127.0.0.1:0")?;
        let addresses = [server.local_addr(), group[0].local_addr()];
        for mut endpoint in group {
            std::thread::spawn(move || endpoint.poll_until(|_| false));
        }
        std::mem::forget((server, runtime));
        Ok(addresses)
    };
    std::thread::spawn(start).join().map_err(|_| "a server's thread has panicked")?
}

async fn rate(clients: &[WorkClient], is_on_pool: bool) -> Result<f64> {
    tokio::time::sleep(Duration::from_millis(5)).await;
    let (expected, started) = (churn(7), Instant::now());
    let calls = futures::stream::iter(clients.iter().cycle().take(CALLS as usize)).map(Result::Ok);
    let call = async |client: &WorkClient| {
        assert_eq!(if is_on_pool { client.on_pool(7) } else { client.as_task(7) }.await?, expected);
        Ok(())
    };
    calls.try_for_each_concurrent(IN_FLIGHT, call).await?;
    Ok(CALLS as f64 / started.elapsed().as_secs_f64())
}

fn main() -> Result<()> {
    let servers = [start_servers(1)?, start_servers(2)?];
    runtime(0)?.block_on(async {
        println!("{:<24}{:>12}{:>12}{:>8}", "calls a second", "one core", "two cores", "ratio");
        for (name, index, is_on_pool) in
            [("async fn", 0, false), ("blocking fn", 0, true), ("polled, in a group", 1, false)]
        {
            let (mut clients, mut rates) = ([Vec::new(), Vec::new()], [Vec::new(), Vec::new()]);
            for (addresses, clients) in servers.iter().zip(&mut clients) {
                for _ in 0..CLIENTS {
                    clients.push(WorkClient::new(Client::connect(addresses[index]).await?));
                }
            }
            for _ in 0..ROUNDS {
                for (clients, rates) in clients.iter().zip(&mut rates) {
                    rates.push(rate(clients, is_on_pool).await?);
                }
            }
            let [one, two] = rates.map(median);
            println!("{name:<24}{one:>12.0}{two:>12.0}{:>8.2}", two / one);
        }
        Ok(())
    })
}
