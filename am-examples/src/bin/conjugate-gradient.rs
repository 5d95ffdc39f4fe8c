//! Solves a Poisson problem on a grid by conjugate gradients, with a band of rows at each rank.
//!
//! Halo rows go as tagged messages, sums are reductions, and the solution is merged from a
//! replicated region, so that every rank can check it against the one that the problem was made from.

use std::time::Instant;

use am_examples::{Outcome, conclude, noise, share};
use amcell::Endpoint;
use amcell::job::{Job, Result, op};
use amcell::splitc::Memory;

const SIDE: usize = 192;
const UP: u32 = 0;
const DOWN: u32 = 1;

/// Applies the five-point stencil to a `band` with a halo row at each end.
fn apply(band: &[f64], product: &mut [f64]) {
    for (index, product) in product.iter_mut().enumerate() {
        let at = index + SIDE;
        let column = index % SIDE;
        let left = if column > 0 { band[at - 1] } else { 0.0 };
        let right = if column + 1 < SIDE { band[at + 1] } else { 0.0 };
        *product = 4.0 * band[at] - left - right - band[at - SIDE] - band[at + SIDE];
    }
}

fn fill_halos(endpoint: &mut Endpoint, job: Job, band: &mut [f64]) -> Result<()> {
    let rank = job.rank();
    let end = band.len() - SIDE;
    let above = rank.checked_sub(1).map(|other| (other, UP, SIDE, 0));
    let below = (rank + 1 < job.size()).then_some((rank + 1, DOWN, end - SIDE, end));
    let mut sends = Vec::new();
    for (other, tag, edge, _) in above.into_iter().chain(below) {
        sends.push(job.start_send(endpoint, other, tag, band[edge..][..SIDE].to_vec())?);
    }
    for (other, tag, _, halo) in above.into_iter().chain(below) {
        job.receive_into(endpoint, other, UP + DOWN - tag, &mut band[halo..][..SIDE])?;
    }
    sends.into_iter().try_for_each(|send| send.wait(endpoint).map(drop))
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn main() -> Outcome {
    let mut builder = Endpoint::builder();
    let memory = Memory::install(&mut builder);
    let (mut endpoint, job) = Job::join(builder)?;
    if job.size() > SIDE {
        return Err(format!("the grid has rows for {SIDE} ranks at most").into());
    }
    let mut solution = memory.allocate_replicated::<f64>(&mut endpoint, SIDE * SIDE)?;
    let counts = (0..job.size()).map(|rank| share(SIDE, rank, job.size()).len() * SIDE);
    solution.set_owners(&Vec::from_iter(counts))?;
    let own = solution.owned();
    let exact = |index| (noise(index) % 1000) as f64;
    let inner = SIDE..SIDE + own.len();

    let mut direction = vec![0.0; own.len() + 2 * SIDE];
    let mut residual = vec![0.0; own.len()];
    direction[inner.clone()].copy_from_slice(&Vec::from_iter(own.clone().map(exact)));
    fill_halos(&mut endpoint, job, &mut direction)?;
    apply(&direction, &mut residual);
    direction[inner.clone()].copy_from_slice(&residual);

    let started = Instant::now();
    let mut steps = 0;
    let mut product = residual.clone();
    let mut norm = job.all_reduce_one(&mut endpoint, dot(&residual, &residual), op::sum)?;
    while norm > 1e-14 && steps < 10 * SIDE {
        fill_halos(&mut endpoint, job, &mut direction)?;
        apply(&direction, &mut product);
        let direction = &mut direction[inner.clone()];
        let length = norm / job.all_reduce_one(&mut endpoint, dot(direction, &product), op::sum)?;
        residual.iter_mut().zip(&product).for_each(|(it, product)| *it -= length * product);

        // The solution is brought up to date while the new norm is on its way.
        let pending =
            job.start_all_reduce(&mut endpoint, vec![dot(&residual, &residual)], op::sum)?;
        solution[own.clone()]
            .iter_mut()
            .zip(&*direction)
            .for_each(|(it, step)| *it += length * step);
        let old_norm = std::mem::replace(&mut norm, pending.wait(&mut endpoint)?[0]);
        direction
            .iter_mut()
            .zip(&residual)
            .for_each(|(it, rest)| *it = rest + norm / old_norm * *it);
        steps += 1;
    }
    let time = started.elapsed();
    solution.merge_by_owner(&mut endpoint)?;
    let is_right = solution.iter().enumerate().all(|(index, it)| (it - exact(index)).abs() < 1e-4);
    conclude(endpoint, job, "conjugate-gradient", is_right, (steps * SIDE * SIDE, "points"), time)
}
