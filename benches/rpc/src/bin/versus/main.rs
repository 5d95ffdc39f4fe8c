//! The same calls over amcell, tarpc and tonic, beside a plain TCP echo, in interleaved rounds:
//! `cargo run --release [-- WORKERS]`
//!
//! The servers share one runtime, and so do the clients. By default each is single-threaded, on a
//! CPU of its own. With a number, each has that many worker threads, and nothing is pinned.

mod contenders;

use std::time::{Duration, Instant};

use amcell_rpc_benches::{Result, median, pin, runtime};
use futures::{StreamExt, TryStreamExt};
use hdrhistogram::Histogram;

use contenders::Contender;

const ROUNDS: usize = 11;
const IN_FLIGHT: usize = 1000;

/// A size of value, where 0 stands for `add(u64, u64)`, with the round trips and the calls in a flood
/// that a round has.
const CASES: [(usize, u64, u64); 2] = [(0, 1000, 20_000), (64 << 10, 200, 3000)];

struct Row {
    times: Histogram<u64>,
    rates: Vec<f64>,
}

impl Row {
    async fn measure(
        &mut self,
        contender: &Contender,
        (bytes, trips, flood): (usize, u64, u64),
    ) -> Result<()> {
        tokio::time::sleep(Duration::from_millis(3)).await;
        for trip in 0..trips + trips / 10 {
            let started = Instant::now();
            contender.call(trip, bytes).await?;
            self.times
                .record_n(started.elapsed().as_nanos() as u64, u64::from(trip >= trips / 10))?;
        }
        if !matches!(contender, Contender::Tcp(_)) {
            let started = Instant::now();
            let calls = futures::stream::iter(0..flood).map(Ok);
            calls
                .try_for_each_concurrent(IN_FLIGHT, |number| contender.call(number, bytes))
                .await?;
            self.rates.push(flood as f64 / started.elapsed().as_secs_f64());
        }
        Ok(())
    }
}

async fn compare(addresses: contenders::Addresses) -> Result<()> {
    let (all, empty) = (contenders::connect(addresses).await?, Histogram::new(3)?);
    for case in CASES {
        let mut rows = all.each_ref().map(|_| Row { times: empty.clone(), rates: Vec::new() });
        for _ in 0..ROUNDS {
            for ((_, contender), row) in all.iter().zip(&mut rows) {
                row.measure(contender, case).await?;
            }
        }
        let title = if case.0 == 0 {
            "add(u64, u64)".into()
        } else {
            format!("echo of {} KiB", case.0 >> 10)
        };
        println!(
            "{title:<18}{:>10}{:>10}{:>12}{:>24}",
            "p50 us", "p99 us", "p50 / tcp", "calls/s, 1000 in flight"
        );
        let micros = |row: &Row, quantile| row.times.value_at_quantile(quantile) as f64 / 1e3;
        let tcp = micros(&rows[0], 0.5);
        for ((name, _), row) in all.iter().zip(rows) {
            let (p50, p99) = (micros(&row, 0.5), micros(&row, 0.99));
            let rate =
                if row.rates.is_empty() { "-".into() } else { format!("{:.0}", median(row.rates)) };
            println!("{name:<18}{p50:>10.1}{p99:>10.1}{:>12.2}{rate:>24}", p50 / tcp);
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let workers = std::env::args().nth(1).map_or(Ok(0), |text| text.parse())?;
    let start = move |cpu| {
        (workers == 0).then(|| pin(cpu));
        runtime(workers)
    };
    let (report, addresses) = std::sync::mpsc::channel();
    std::thread::spawn(move || start(1)?.block_on(contenders::serve(report)));
    let (addresses, runtime) = (addresses.recv()?, start(0)?);
    runtime.block_on(runtime.spawn(compare(addresses)))?
}
