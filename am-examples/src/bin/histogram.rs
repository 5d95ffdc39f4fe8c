//! The histogram kernel of the bale suite: every rank adds 1 to random counters all over the job.
//! The additions are split-phase, so thousands share each system call.

use std::time::Instant;

use am_examples::{Outcome, conclude, noise, share};
use amcell::Endpoint;
use amcell::job::Job;
use amcell::splitc::{Layout, Memory};

const COUNTERS: usize = 1 << 14;
const UPDATES: usize = 10_000_000;

fn main() -> Outcome {
    let mut builder = Endpoint::builder();
    let memory = Memory::install(&mut builder);
    let (mut endpoint, job) = Job::join(builder)?;
    let counts = memory.spread::<u64>(&mut endpoint, COUNTERS, Layout::Cyclic)?;

    let started = Instant::now();
    for update in share(UPDATES, job.rank(), job.size()) {
        memory.accumulate(&mut endpoint, counts.at(noise(update) % COUNTERS), 1)?;
    }
    memory.barrier(&mut endpoint)?;
    let time = started.elapsed();

    let mut expected = vec![0; COUNTERS];
    (0..UPDATES).for_each(|update| expected[noise(update) % COUNTERS] += 1);
    let mut local = counts.local(&endpoint)?.iter().enumerate();
    let is_right = local.all(|(index, &count)| count == expected[counts.global_index(index)]);
    conclude(endpoint, job, "histogram", is_right, (UPDATES, "updates"), time)
}
