//! Long blocks wait at their senders, and a transfer that is given up disturbs no other.

use amcell::job::{Error, Job, op};
use amcell::sim::{Faults, Network};

use crate::rig::{idle, millis};

#[test]
fn a_root_that_polls_before_it_gathers_holds_none_of_the_long_parts() {
    let network = Network::new(1, Faults::none());
    let ranks = Job::simulate(
        &network,
        6,
        |_| (),
        |mut endpoint, job, ()| {
            if job.rank() == 0 {
                idle(&mut endpoint, millis(2000));
                assert!((1..1000).contains(&job.waiting_bytes(&endpoint)));
                assert!(endpoint.counters().cells_received < 1000);
            }
            let parts = job.gather(&mut endpoint, 0, &vec![job.rank() as u8; 1 << 20])?;
            for (rank, part) in parts.into_iter().flatten().enumerate() {
                assert!(part == vec![rank as u8; 1 << 20]);
            }
            job.finish(endpoint)
        },
    );
    ranks.unwrap().into_iter().for_each(Result::unwrap);
}

#[test]
fn a_transfer_that_is_given_up_at_any_point_leaves_the_next_one_whole() {
    const BYTES: usize = 600_000;
    let mut failures = 0;
    for (step, quitter) in (0..12).flat_map(|step| [(step, 0), (step, 1)]) {
        let network = Network::new(1, Faults::none().latency(millis(1)));
        let ranks = Job::simulate(
            &network,
            2,
            |_| (),
            move |mut endpoint, job, ()| {
                let team = job.split(&mut endpoint, 0, 0)?;
                let started =
                    team.start_broadcast(&mut endpoint, 0, vec![job.rank() as u8 + 1; BYTES])?;
                idle(&mut endpoint, millis(2 * step));
                let has_ended = started.is_done(&endpoint);
                // This frees the buffer, whatever is being sent from it or is landing in it.
                if job.rank() == quitter {
                    team.release(&mut endpoint);
                }
                let mut values = vec![job.rank() as u8 + 7; BYTES];
                job.broadcast(&mut endpoint, 0, &mut values)?;
                assert!(values == vec![7; BYTES]);
                if job.rank() != quitter && started.is_done(&endpoint) {
                    match started.wait(&mut endpoint) {
                        Ok(values) => assert!(values == vec![1; BYTES]),
                        Err(error) => assert!(matches!(error, Error::Aborted(_)), "{error}"),
                    }
                }
                let unfinished =
                    job.all_reduce_one(&mut endpoint, u8::from(!has_ended), op::max)?;
                job.finish(endpoint).map(|()| unfinished)
            },
        );
        failures += ranks.unwrap().into_iter().map(Result::unwrap).max().unwrap();
    }
    assert!(failures > 10);
}
