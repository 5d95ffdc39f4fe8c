//! What several of the example programs share.

pub mod calculator;

use std::time::Duration;

use amcell::Endpoint;
use amcell::job::{Job, op};

/// What the programs' `main` returns.
pub type Outcome = Result<(), Box<dyn std::error::Error>>;

/// Ends a parallel program: fails unless every rank's check passed, and prints the rate of the
/// slowest rank for `work` units.
pub fn conclude(
    mut endpoint: Endpoint,
    job: Job,
    name: &str,
    is_right: bool,
    (work, unit): (usize, &str),
    time: Duration,
) -> Outcome {
    let wrong = job.all_reduce_one(&mut endpoint, u32::from(!is_right), op::sum)?;
    let seconds = job.all_reduce_one(&mut endpoint, time.as_secs_f64(), op::max)?;
    job.finish(endpoint)?;
    if wrong > 0 {
        return Err(format!("{name}: {wrong} ranks disagree with the serial computation").into());
    }
    if job.rank() == 0 {
        println!(
            "{name}: ok on {} ranks, {:.2} million {unit} a second",
            job.size(),
            work as f64 / seconds / 1e6
        );
    }
    Ok(())
}

/// Rank `rank`'s part when `total` things are divided evenly.
pub fn share(total: usize, rank: usize, ranks: usize) -> std::ops::Range<usize> {
    total * rank / ranks..total * (rank + 1) / ranks
}

/// A number that looks random and follows from `seed`, so any rank can work out any input.
#[inline]
pub fn noise(seed: usize) -> usize {
    fastrand::Rng::with_seed((seed as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15)).u64(..) as usize
}
