//! Blocked matrix multiplication. Tiles are dealt to the ranks in turn, and while a rank multiplies
//! one pair, the next is on its way by split-phase gets.

use std::time::Instant;

use am_examples::{Outcome, conclude, noise};
use amcell::Endpoint;
use amcell::job::Job;
use amcell::splitc::{Layout, Memory};

const TILES: usize = 8;
const SIDE: usize = 48;
const TILE: usize = SIDE * SIDE;
const N: usize = TILES * SIDE;

/// Small whole numbers, so that every order of addition gives the same result.
fn entry(matrix: usize, row: usize, column: usize) -> f64 {
    (noise((matrix * N + row) * N + column) % 10) as f64
}

/// The row and column of an index. Matrices are stored tile by tile.
fn position(index: usize) -> (usize, usize) {
    let tile = index / TILE;
    let within = index % TILE;
    (tile / TILES * SIDE + within / SIDE, tile % TILES * SIDE + within % SIDE)
}

fn multiply_add(sum: &mut [f64], a: &[f64], b: &[f64]) {
    for (sum_row, a_row) in sum.chunks_mut(SIDE).zip(a.chunks(SIDE)) {
        for (factor, b_row) in a_row.iter().zip(b.chunks(SIDE)) {
            sum_row.iter_mut().zip(b_row).for_each(|(sum, b)| *sum += factor * b);
        }
    }
}

fn main() -> Outcome {
    let mut builder = Endpoint::builder();
    let memory = Memory::install(&mut builder);
    let (mut endpoint, job) = Job::join(builder)?;
    let a = memory.spread::<f64>(&mut endpoint, N * N, Layout::BlockCyclic(TILE))?;
    let b = memory.spread::<f64>(&mut endpoint, N * N, Layout::BlockCyclic(TILE))?;
    for (number, matrix) in [a, b].into_iter().enumerate() {
        for (index, value) in matrix.local_mut(&mut endpoint)?.iter_mut().enumerate() {
            let (row, column) = position(matrix.global_index(index));
            *value = entry(number, row, column);
        }
    }
    // Two buffers for a pair of tiles, each with a counter of its own.
    let buffers = memory.allocate::<f64>(&mut endpoint, 4 * TILE)?;
    let counters = [memory.with_counter(&mut endpoint)?, memory.with_counter(&mut endpoint)?];
    memory.barrier(&mut endpoint)?;

    let started = Instant::now();
    let own_tiles = (job.rank()..TILES * TILES).step_by(job.size());
    let steps: Vec<_> = own_tiles.flat_map(|tile| (0..TILES).map(move |k| (tile, k))).collect();
    let mut c = vec![0.0; steps.len() / TILES * TILE];
    let prefetch = |endpoint: &mut Endpoint, step: usize| {
        let Some(&(tile, k)) = steps.get(step) else { return Ok(()) };
        let counter = counters[step % 2];
        let into = buffers.here(step % 2 * 2 * TILE);
        counter.get_slice(endpoint, into, a.at((tile - tile % TILES + k) * TILE), TILE)?;
        counter.get_slice(endpoint, into + TILE, b.at((k * TILES + tile % TILES) * TILE), TILE)
    };
    prefetch(&mut endpoint, 0)?;
    for step in 0..steps.len() {
        prefetch(&mut endpoint, step + 1)?;
        counters[step % 2].sync(&mut endpoint)?;
        let (a_tile, b_tile) =
            buffers.local(&endpoint)?[step % 2 * 2 * TILE..][..2 * TILE].split_at(TILE);
        multiply_add(&mut c[step / TILES * TILE..][..TILE], a_tile, b_tile);
    }
    memory.barrier(&mut endpoint)?;
    let time = started.elapsed();

    let [rows, columns] = [0, 1].map(|matrix| {
        Vec::from_iter((0..N * N).map(|at| {
            if matrix == 0 { entry(0, at / N, at % N) } else { entry(1, at % N, at / N) }
        }))
    });
    let is_right = c.iter().enumerate().all(|(index, &found)| {
        let (row, column) = position(a.global_index(index));
        found
            == rows[row * N..][..N]
                .iter()
                .zip(&columns[column * N..])
                .map(|(a, b)| a * b)
                .sum::<f64>()
    });
    conclude(endpoint, job, "matmul", is_right, (2 * N * N * N, "floating-point operations"), time)
}
