//! The index-gather kernel of the bale suite: every rank reads random entries of a spread table.

use std::time::Instant;

use am_examples::{Outcome, conclude, noise, share};
use amcell::Endpoint;
use amcell::job::Job;
use amcell::splitc::{Layout, Memory};

const ENTRIES: usize = 1 << 16;
const READS: usize = 4_000_000;

fn main() -> Outcome {
    let mut builder = Endpoint::builder();
    let memory = Memory::install(&mut builder);
    let (mut endpoint, job) = Job::join(builder)?;
    let own_reads = share(READS, job.rank(), job.size());
    let table = memory.spread::<usize>(&mut endpoint, ENTRIES, Layout::Cyclic)?;
    let gathered = memory.allocate::<usize>(&mut endpoint, own_reads.len())?;
    for (index, entry) in table.local_mut(&mut endpoint)?.iter_mut().enumerate() {
        *entry = !table.global_index(index);
    }
    memory.barrier(&mut endpoint)?;

    let started = Instant::now();
    for (slot, read) in own_reads.clone().enumerate() {
        memory.get(&mut endpoint, gathered.here(slot), table.at(noise(read) % ENTRIES))?;
    }
    memory.barrier(&mut endpoint)?;
    let time = started.elapsed();

    let is_right = gathered
        .local(&endpoint)?
        .iter()
        .copied()
        .eq(own_reads.map(|read| !(noise(read) % ENTRIES)));
    conclude(endpoint, job, "index-gather", is_right, (READS, "reads"), time)
}
