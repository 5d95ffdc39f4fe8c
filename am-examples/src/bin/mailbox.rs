//! Uses the mailbox layer: a token goes round the ranks, and then each floods its neighbour with
//! letters that are read out of order, by tag.

use std::time::Instant;

use am_examples::mailbox::Mail;
use am_examples::{Outcome, conclude, noise, share};
use amcell::Endpoint;
use amcell::job::Job;

const LETTERS: usize = 200_000;

fn main() -> Outcome {
    let mut builder = Endpoint::builder();
    let mail = Mail::install(&mut builder);
    let (mut endpoint, job) = Job::join(builder)?;
    let (rank, size) = (job.rank(), job.size());
    let next = job.peer(&endpoint, (rank + 1) % size)?;

    let mut token =
        if rank == 0 { Vec::new() } else { mail.receive(&mut endpoint, "ring", None)?.bytes };
    token.push(rank as u8);
    mail.send(&mut endpoint, next, "ring", 0, &token)?;
    let mut is_right = rank != 0
        || mail
            .receive(&mut endpoint, "ring", None)?
            .bytes
            .into_iter()
            .eq((0..size).map(|rank| rank as u8));

    let started = Instant::now();
    for number in share(LETTERS, rank, size) {
        mail.start_send(&mut endpoint, next, "flood", number as u32, &noise(number).to_le_bytes())?;
    }
    mail.wait_sent(&mut endpoint, next)?;
    let expected = Vec::from_iter(share(LETTERS, (rank + size - 1) % size, size));
    for &number in expected.chunks(4).flat_map(|few| few.iter().rev()) {
        is_right &= mail.receive(&mut endpoint, "flood", Some(number as u32))?.bytes
            == noise(number).to_le_bytes();
    }
    is_right &= mail.try_receive(&mut endpoint, "flood", None).is_none();
    conclude(endpoint, job, "mailbox", is_right, (LETTERS, "letters"), started.elapsed())
}
