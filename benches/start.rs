//! What a real job pays to join, and for its first message to a rank. Run it as each rank of 8 or more:
//! `amcell run -n 32 -- PROGRAM`, where `cargo bench --bench start --no-run` names the program.

use std::time::{Duration, Instant};

use amcell::Endpoint;
use amcell::job::{Job, Result, op};

/// Joining connects rank 0 with neither of these, in a job of 8 or more.
const STRANGERS: [usize; 2] = [3, 5];

fn main() -> Result<()> {
    let started = Instant::now();
    let (mut endpoint, job) = Job::join(Endpoint::builder())?;
    let join_time = started.elapsed();
    // The other ranks fall asleep, and leave the cores to the two.
    endpoint.poll_for(Duration::from_millis(100))?;
    let mut trips = Vec::new();
    for other in STRANGERS.into_iter().filter(|&it| it < job.size()).flat_map(|it| [it; 2]) {
        let started = Instant::now();
        if job.rank() == 0 {
            job.send(&mut endpoint, other, 0, &[0_u64])?;
            job.receive::<u64>(&mut endpoint, other, 0)?;
            trips.push(started.elapsed().as_micros());
        } else if job.rank() == other {
            job.receive::<u64>(&mut endpoint, amcell::job::Match::Any, 0)?;
            job.send(&mut endpoint, 0, 0, &[0_u64])?;
        }
    }
    endpoint.poll_for(Duration::from_millis(100))?;
    // The rank that was started last has waited for no other to start.
    let join_us = job.all_reduce_one(&mut endpoint, join_time.as_micros() as u64, op::min)?;
    if let [.., first, second] = trips[..] {
        println!(
            r#"{{"join_us": {join_us}, "first_trip_us": {first}, "second_trip_us": {second}}}"#
        );
    }
    job.finish(endpoint)
}
