//! Breadth-first search by handlers alone: one that lowers a vertex's depth posts visits to its
//! neighbours, and the search is over when the job is quiescent.

use std::collections::VecDeque;
use std::time::Instant;

use am_examples::{Outcome, conclude, noise};
use amcell::job::Job;
use amcell::{Endpoint, RequestId};

const VERTICES: usize = 100_000;
const DEGREE: usize = 4;

/// A vertex, and the length of a path to it.
const VISIT: RequestId<[usize; 2]> = RequestId::named("visit");

fn neighbours(vertex: usize) -> impl Iterator<Item = usize> {
    (0..DEGREE).map(move |edge| noise(vertex * DEGREE + edge) % VERTICES)
}

fn main() -> Outcome {
    let mut builder = Endpoint::builder();
    let depths = builder.state(vec![usize::MAX; VERTICES]);
    // A whole frontier can be queued at once. A visit that found the queue full would fail the job.
    builder.post_queue_cells(16 * VERTICES * DEGREE);
    builder.on_request_with(VISIT, depths, |depths, mut request, [vertex, depth]| {
        if depth < depths[vertex] {
            depths[vertex] = depth;
            let job = Job::of(&request).expect("handlers run after joining");
            for next in neighbours(vertex) {
                let owner = job.peer(&request, next % job.size()).expect("the rank exists");
                request.post(owner, VISIT, [next, depth + 1]).expect("the queue holds a frontier");
            }
        }
    });
    let (mut endpoint, job) = Job::join(builder)?;

    let started = Instant::now();
    if job.rank() == 0 {
        let own = job.peer(&endpoint, 0)?;
        endpoint.request(own, VISIT, [0, 0])?;
    }
    job.quiesce(&mut endpoint)?;
    let time = started.elapsed();

    let mut serial = vec![usize::MAX; VERTICES];
    let mut frontier = VecDeque::from([(0, 0)]);
    while let Some((vertex, depth)) = frontier.pop_front() {
        if depth < serial[vertex] {
            serial[vertex] = depth;
            frontier.extend(neighbours(vertex).map(|next| (next, depth + 1)));
        }
    }
    let is_right = (job.rank()..VERTICES)
        .step_by(job.size())
        .all(|vertex| endpoint[depths][vertex] == serial[vertex]);
    let edges = DEGREE * serial.iter().filter(|&&depth| depth != usize::MAX).count();
    conclude(endpoint, job, "bfs", is_right, (edges, "edges"), time)
}
