//! Sample sort: the ranks agree on splitters from a sample, trade keys, and sort what they get.

use std::time::Instant;

use am_examples::{Outcome, conclude, noise, share};
use amcell::Endpoint;
use amcell::job::Job;

const KEYS: usize = 2_000_000;
const SAMPLES_PER_RANK: usize = 32;

fn main() -> Outcome {
    let (mut endpoint, job) = Job::join(Endpoint::builder())?;
    let keys: Vec<_> = share(KEYS, job.rank(), job.size()).map(noise).collect();

    let started = Instant::now();
    let own_samples: [usize; SAMPLES_PER_RANK] =
        std::array::from_fn(|index| keys.get(index).copied().unwrap_or(0));
    let mut samples = job.all_gather(&mut endpoint, &own_samples)?;
    samples.sort_unstable();
    let splitters: Vec<_> = samples.into_iter().step_by(SAMPLES_PER_RANK).skip(1).collect();
    let mut buckets = vec![Vec::new(); job.size()];
    for key in keys {
        buckets[splitters.partition_point(|&splitter| splitter <= key)].push(key);
    }
    let mut sorted = job.all_to_all(&mut endpoint, &buckets)?.concat();
    sorted.sort_unstable();
    job.barrier(&mut endpoint)?;
    let time = started.elapsed();

    let all = job.gather(&mut endpoint, 0, &sorted)?.unwrap_or_default().concat();
    let is_right = job.rank() != 0 || {
        let mut expected: Vec<_> = (0..KEYS).map(noise).collect();
        expected.sort_unstable();
        all == expected
    };
    conclude(endpoint, job, "sample-sort", is_right, (KEYS, "keys"), time)
}
