//! What it costs to start a large job, on the simulated network: `cargo bench --bench ranks`.

use std::alloc::System;
use std::time::{Duration, Instant};

use amcell::Endpoint;
use amcell::job::{Job, Result, op};
use amcell::sim::{Faults, Network};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const LATENCY: Duration = Duration::from_micros(50);
static HALO: [u8; 100_000] = [7; _];

fn heap_bytes() -> usize {
    HEAP.stats().bytes_allocated - HEAP.stats().bytes_deallocated
}

fn measure(size: usize) -> Result<()> {
    let (before, started) = (heap_bytes(), Instant::now());
    let network = Network::new(1, Faults::none().latency(LATENCY));
    let epoch = Endpoint::builder().bind_simulated(&network, "10.1.0.1:1")?.now();
    let rank = move |mut endpoint: Endpoint, job: Job, ()| -> Result<()> {
        let report = |stage: &str, now: Instant| {
            let (bytes, work, now) = (heap_bytes() - before, started.elapsed(), now - epoch);
            let (kilobytes, work) = (bytes / size / 1000, work / size as u32);
            if job.rank() == 0 {
                println!("{size:>5} ranks {stage:<8} {kilobytes:>6} kB {work:>10.2?} {now:>10.2?}");
            }
        };
        report("joined", endpoint.now());
        let (next, previous) = ((job.rank() + 1) % size, (job.rank() + size - 1) % size);
        let sent = job.start_send(&mut endpoint, next, 0, HALO.to_vec())?;
        assert!(job.receive::<u8>(&mut endpoint, previous, 0)?.0 == HALO);
        sent.wait(&mut endpoint)?;
        assert_eq!(job.all_reduce_one(&mut endpoint, 1, op::sum)?, size);
        report("worked", endpoint.now());
        job.finish(endpoint)
    };
    Job::simulate(&network, size, |_| {}, rank)?.into_iter().collect()
}

fn main() -> Result<()> {
    println!("A rank's heap and real time, and the simulated time, once all have joined, and once");
    println!("each has passed 100 kB to the next and taken part in an all-reduce:");
    [100, 1000].into_iter().try_for_each(measure)
}
