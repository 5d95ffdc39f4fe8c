//! EM3D, Split-C's model of electromagnetic waves: electric and magnetic nodes take turns to be
//! updated from each other. Owners *store* new values into their readers' ghost nodes.

use std::time::Instant;

use am_examples::{Outcome, conclude, noise};
use amcell::Endpoint;
use amcell::job::Job;
use amcell::splitc::{GlobalPtr, Layout, Memory};

/// Even nodes are electric, and odd ones magnetic.
const NODES: usize = 20_000;
const DEGREE: usize = 5;
const HALF_STEPS: usize = 60;

/// A node of the other kind: mostly nearby, and one time in five anywhere.
fn neighbour(node: usize, edge: usize) -> usize {
    let random = noise(node * DEGREE + edge);
    let reach = if random.is_multiple_of(5) { NODES / 2 } else { 20 };
    (node + 1 + 2 * (random / 5 % reach)) % NODES
}

fn initial(node: usize) -> f64 {
    (noise(!node) % 1000) as f64
}

fn updated(value: f64, neighbours: impl Iterator<Item = f64>) -> f64 {
    neighbours.zip(1..).fold(value, |value, (other, edge)| value - other * 0.01 * f64::from(edge))
}

fn main() -> Outcome {
    let mut builder = Endpoint::builder();
    let memory = Memory::install(&mut builder);
    let (mut endpoint, job) = Job::join(builder)?;
    let field = memory.spread::<f64>(&mut endpoint, NODES, Layout::Blocked)?;
    let own: Vec<_> =
        (0..field.local(&endpoint)?.len()).map(|index| field.global_index(index)).collect();
    field
        .local_mut(&mut endpoint)?
        .iter_mut()
        .zip(&own)
        .for_each(|(value, &node)| *value = initial(node));

    // Each edge has a ghost at its reader. The pointer to it goes to the owner of the value.
    let ghosts = memory.allocate::<f64>(&mut endpoint, own.len() * DEGREE)?;
    let mut wanted = vec![Vec::new(); job.size()];
    for ghost in 0..own.len() * DEGREE {
        let source = field.at(neighbour(own[ghost / DEGREE], ghost % DEGREE));
        wanted[source.rank()].push([source, ghosts.here(ghost)]);
    }
    let subscriptions: Vec<[GlobalPtr<f64>; 2]> = job.all_to_all(&mut endpoint, &wanted)?.concat();

    let started = Instant::now();
    for kind in (0..HALF_STEPS).map(|step| step % 2) {
        for &[source, ghost] in
            subscriptions.iter().filter(|[source, _]| own[source.index()] % 2 != kind)
        {
            let value = field.local(&endpoint)?[source.index()];
            memory.store(&mut endpoint, ghost, value)?;
        }
        memory.all_store_sync(&mut endpoint)?;
        let inputs = ghosts.local(&endpoint)?.to_vec();
        for (index, value) in field.local_mut(&mut endpoint)?.iter_mut().enumerate() {
            if own[index] % 2 == kind {
                *value = updated(*value, inputs[index * DEGREE..][..DEGREE].iter().copied());
            }
        }
    }
    let time = started.elapsed();

    let mut serial: Vec<_> = (0..NODES).map(initial).collect();
    for node in (0..HALF_STEPS).flat_map(|step| (step % 2..NODES).step_by(2)) {
        serial[node] = updated(serial[node], (0..DEGREE).map(|edge| serial[neighbour(node, edge)]));
    }
    let is_right =
        field.local(&endpoint)?.iter().zip(&own).all(|(&value, &node)| value == serial[node]);
    conclude(endpoint, job, "em3d", is_right, (HALF_STEPS * NODES / 2 * DEGREE, "edges"), time)
}
