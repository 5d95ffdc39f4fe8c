//! Uses tagged messages: a token goes round the ranks, and then each floods its neighbour with
//! letters that are read out of order, by tag.

use std::time::Instant;

use am_examples::{Outcome, conclude, noise, share};
use amcell::Endpoint;
use amcell::job::{Job, Match};

const LETTERS: usize = 200_000;
const TOKEN: u32 = u32::MAX;

fn main() -> Outcome {
    let (mut endpoint, job) = Job::join(Endpoint::builder())?;
    let rank = job.rank();
    let size = job.size();
    let next = (rank + 1) % size;
    let previous = (rank + size - 1) % size;

    let mut token =
        if rank == 0 { Vec::new() } else { job.receive(&mut endpoint, Match::Any, TOKEN)?.0 };
    token.push(rank);
    job.send(&mut endpoint, next, TOKEN, &token)?;
    let mut is_right = rank != 0
        || job.receive::<usize>(&mut endpoint, Match::Any, TOKEN)?.0.into_iter().eq(0..size);

    let started = Instant::now();
    let mut sends = Vec::new();
    for number in share(LETTERS, rank, size) {
        sends.push(job.start_send(&mut endpoint, next, number as u32, vec![noise(number)])?);
    }
    let expected = Vec::from_iter(share(LETTERS, previous, size));
    let mut letter = [0];
    for &number in expected.chunks(4).flat_map(|few| few.iter().rev()) {
        job.receive_into(&mut endpoint, previous, number as u32, &mut letter)?;
        is_right &= letter == [noise(number)];
    }
    sends.into_iter().try_for_each(|send| send.wait(&mut endpoint).map(drop))?;
    job.quiesce(&mut endpoint)?;
    is_right &= job.try_probe(&mut endpoint, Match::Any, Match::Any)?.is_none();
    conclude(endpoint, job, "mailbox", is_right, (LETTERS, "letters"), started.elapsed())
}
