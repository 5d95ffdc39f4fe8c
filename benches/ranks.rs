//! What it costs to start a large job, on the simulated network: `cargo bench --bench ranks [-- RANKS]`.
//!
//! It fails if a rank's cost grows faster than the manual says, or if word of a loss is slow to reach all.

use std::alloc::System;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use amcell::Endpoint;
use amcell::job::{Job, Result, op};
use amcell::sim::{Faults, Network};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const LATENCY: Duration = Duration::from_micros(50);
const RANKS_PER_HOST: usize = 16;
const BYTES_PER_RANK: usize = 16;
static HALO: [u8; 10_000] = [7; _];

fn heap_bytes() -> usize {
    HEAP.stats().bytes_allocated - HEAP.stats().bytes_deallocated
}

fn simulate<R: Send + 'static>(
    size: usize,
    body: impl Fn(Endpoint, Job, &Network) -> Result<R> + Send + Sync + 'static,
) -> Result<Vec<R>> {
    let network = Arc::new(Network::new(1, Faults::none().latency(LATENCY)));
    let (hosts, shared) =
        (Vec::from_iter((0..size).map(|it| (it / RANKS_PER_HOST) as u16)), Arc::clone(&network));
    let body = move |endpoint, job, ()| body(endpoint, job, &shared);
    Job::simulate_on_hosts(&network, &hosts, |_| {}, body)?.into_iter().collect()
}

/// A rank's cost, up to the end of a halo exchange and an all-reduce.
struct Cost {
    join_time: Duration,
    heap_bytes: usize,
    most_connections: usize,
}

fn measure(size: usize) -> Result<Cost> {
    let (before, started, heap) = (heap_bytes(), Instant::now(), Arc::new(AtomicUsize::new(0)));
    let most_heap = Arc::clone(&heap);
    let ends = simulate(size, move |mut endpoint, job, network| {
        let (join_time, mut theirs) = (network.elapsed(), vec![0; HALO.len()]);
        for step in [1, size - 1] {
            let [to, from] = [job.rank() + step, job.rank() + size - step].map(|it| it % size);
            job.send_receive_into(&mut endpoint, 0, (to, &HALO[..]), (from, &mut theirs[..]))?;
            assert!(theirs == HALO);
        }
        drop(theirs);
        assert_eq!(job.all_reduce_one(&mut endpoint, 1, op::sum)?, size);
        most_heap.fetch_max(heap_bytes() - before, SeqCst);
        let connections = endpoint.peers().count();
        job.finish(endpoint).map(|()| (join_time, connections))
    })?;
    let counts = || ends.iter().map(|end| end.1);
    let cost = Cost {
        join_time: ends.iter().map(|end| end.0).max().unwrap_or_default(),
        heap_bytes: heap.load(SeqCst) / size,
        most_connections: counts().max().unwrap_or(0),
    };
    println!(
        "{size} ranks: joined in {:.2?}; a rank has {} kB, and {:.1} connections or {} at most; CPU time {:.2?} each",
        cost.join_time,
        cost.heap_bytes / 1000,
        counts().sum::<usize>() as f64 / size as f64,
        cost.most_connections,
        started.elapsed() / size as u32,
    );
    Ok(cost)
}

/// The time from the first rank's noticing a killed one until the last knows.
fn spread_a_loss(size: usize) -> Result<Duration> {
    let times = Arc::new(Mutex::new(Vec::new()));
    let noted = Arc::clone(&times);
    simulate(size, move |mut endpoint, job, network| {
        if job.rank() != size / 3 {
            endpoint.poll_until(|context| job.check_ranks(context).is_err())?;
            assert_eq!(job.lost_ranks(&endpoint)[0].0, size / 3);
            noted.lock().unwrap().push(network.elapsed());
            // A rank that left would be another loss.
            while noted.lock().unwrap().len() < size - 1 {
                endpoint.poll_for(Duration::from_millis(20))?;
            }
        }
        network.kill(endpoint.local_addr());
        Ok(())
    })?;
    let times = times.lock().unwrap();
    Ok(times[size - 2] - times[0])
}

fn main() -> Result<()> {
    let size = std::env::args().find_map(|it| it.parse().ok()).unwrap_or(10_000);
    let (small, large) = (measure(100)?, measure(size)?);
    assert!(large.join_time <= 2 * small.join_time);
    assert!(large.most_connections <= 2 * small.most_connections);
    assert!(large.heap_bytes <= 2 * small.heap_bytes + BYTES_PER_RANK * size);
    let time = spread_a_loss(size)?;
    println!("a killed rank is known to all {time:.2?} after the first has noticed");
    assert!(time < Duration::from_secs(2));
    Ok(())
}
