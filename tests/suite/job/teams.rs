//! Collectives, teams and quiescence on the hostile simulated network.

use amcell::job::{Error, Job, Team, op};
use amcell::sim::{Faults, Network};
use amcell::{Endpoint, RequestId};

use crate::rig::{idle, millis};

pub fn run<R: Send + 'static>(
    seed: u64,
    size: usize,
    body: impl Fn(&mut Endpoint, Job) -> R + Send + Sync + 'static,
) -> Vec<R> {
    let network = Network::new(seed, Faults::hostile());
    let ranks = Job::simulate(
        &network,
        size,
        |builder| _ = builder.max_message_bytes(2000),
        move |mut endpoint, job, ()| (body(&mut endpoint, job), endpoint),
    );
    // The endpoints stay until all ranks are done, so that none is freed by another's leaving.
    ranks.unwrap().into_iter().map(|(result, _)| result).collect()
}

/// Multiplication of 2 x 2 matrices, which shows any change in the order of operands.
pub fn times([a, b, c, d]: [u32; 4], [e, f, g, h]: [u32; 4]) -> [u32; 4] {
    [(a, e, b, g), (a, f, b, h), (c, e, d, g), (c, f, d, h)]
        .map(|(w, x, y, z)| w.wrapping_mul(x).wrapping_add(y.wrapping_mul(z)))
}

fn every_collective(endpoint: &mut Endpoint, team: Team) {
    let (rank, size) = (team.rank(), team.size());
    let matrix = |rank: usize| [1, rank as u32 + 2, 3, rank as u32];
    let product = |ranks| (0..ranks).map(matrix).reduce(times).unwrap();
    let part =
        |from: usize, to: usize| vec![(from * 100 + to) as u16; (from * 700 + to * 3) % 1500];
    for root in [0, size / 2, size - 1] {
        let mut values = vec![rank; 600];
        team.broadcast(endpoint, root, &mut values).unwrap();
        assert_eq!(values, [root; 600]);
        let mut values = [matrix(rank)];
        team.reduce(endpoint, root, &mut values, times).unwrap();
        assert_eq!(values[0], if rank == root { product(size) } else { matrix(rank) });
        let expected =
            Vec::from_iter((0..size).filter(|_| rank == root).map(|from| part(from, root)));
        let gathered = team.gather(endpoint, root, &part(rank, root)).unwrap();
        assert_eq!(gathered.as_ref(), (rank == root).then_some(&expected));
        assert_eq!(team.scatter(endpoint, root, &expected).unwrap(), part(rank, root));
    }
    let mut values = [matrix(rank)];
    team.scan(endpoint, &mut values, times).unwrap();
    assert_eq!(values[0], product(rank + 1));
    for op in [op::sum, op::product, op::min, op::max, op::and, op::or, op::xor] {
        assert_eq!(
            team.all_reduce_one(endpoint, rank as i8 * 9 - 5, op).unwrap(),
            (0..size).map(|rank| rank as i8 * 9 - 5).reduce(op).unwrap()
        );
    }
    assert_eq!(
        team.all_gather(endpoint, &[rank, !rank]).unwrap(),
        Vec::from_iter((0..size).flat_map(|rank| [rank, !rank]))
    );
    let parts = Vec::from_iter((0..size).map(|to| part(rank, to)));
    assert_eq!(
        team.all_to_all(endpoint, &parts).unwrap(),
        Vec::from_iter((0..size).map(|from| part(from, rank)))
    );
}

#[test]
fn collectives_agree_with_a_serial_computation_in_jobs_and_teams() {
    for size in [1, 2, 3, 4, 7, 8, 13] {
        run(size as u64, size, |endpoint, job| {
            every_collective(endpoint, *job);
            let team = job.split(endpoint, job.rank() as u64 % 2, -(job.rank() as i64)).unwrap();
            assert_eq!(team.rank(), (job.size() - 1 - job.rank()) / 2);
            assert_eq!(
                team.rank_of(endpoint, job.peer(endpoint, job.rank()).unwrap()),
                Some(team.rank())
            );
            every_collective(endpoint, team);
            team.release(endpoint);
            assert!(matches!(team.barrier(endpoint), Err(Error::NotJoined)));
            job.quiesce(endpoint).unwrap();
        });
    }
}

#[test]
fn the_built_in_operations_do_what_they_say() {
    let results =
        [op::sum, op::product, op::min, op::max, op::and, op::or, op::xor].map(|op| op(12_u8, 250));
    assert_eq!(results, [6, 184, 12, 250, 8, 254, 246]);
    for (op, place) in [op::min, op::max].into_iter().flat_map(|op| (0..4).map(move |it| (op, it)))
    {
        let mut values = [5.0, 4.0, 3.0, 1.0];
        values[place] = f64::NAN;
        assert!(op(op(values[0], values[1]), op(values[2], values[3])).is_nan());
    }
}

#[test]
fn float_sums_have_the_same_bits_at_every_rank_in_every_run() {
    let sums = (0..5).flat_map(|seed| {
        run(seed, 7, |endpoint, job| {
            job.all_reduce_one(endpoint, (-37.1_f32).powi(job.rank() as i32 - 2), op::sum).unwrap()
        })
    });
    assert_eq!(std::collections::HashSet::<u32>::from_iter(sums.map(f32::to_bits)).len(), 1);
}

#[test]
fn a_split_barrier_completes_only_after_the_last_rank_and_moves_in_any_poll() {
    let times = run(1, 5, |endpoint, job| {
        idle(endpoint, millis(100 * job.rank() as u64 + 1));
        let (entered, barrier) = (endpoint.now(), job.start_barrier(endpoint).unwrap());
        if job.rank() == 1 {
            idle(endpoint, millis(20_000));
        }
        barrier.wait(endpoint).unwrap();
        (entered, endpoint.now())
    });
    assert!(times.iter().all(|(_, left)| *left >= times[4].0));
    assert!([0, 2, 3, 4].iter().all(|&rank| times[rank].1 < times[4].0 + millis(10_000)));
}

#[test]
fn ranks_that_disagree_all_get_an_error() {
    let odd_calls: [fn(&mut Endpoint, Job) -> amcell::job::Result<()>; 4] = [
        |endpoint, job| job.barrier(endpoint),
        |endpoint, job| job.broadcast(endpoint, 1, &mut [0_u32; 2]),
        |endpoint, job| job.broadcast(endpoint, 0, &mut [0_u32; 3]),
        |endpoint, job| job.gather(endpoint, 0, &[0_u32; 2]).map(drop),
    ];
    for (odd_rank, odd_call) in odd_calls.into_iter().enumerate() {
        let outcomes = run(odd_rank as u64, 6, move |endpoint, job| {
            let outcome = if job.rank() == odd_rank {
                odd_call(endpoint, job)
            } else {
                job.broadcast(endpoint, 0, &mut [0_u32; 2])
            };
            assert!(job.barrier(endpoint).is_err());
            outcome.unwrap_err().to_string()
        });
        assert!(
            outcomes
                .iter()
                .all(|message| message.contains("disagree") && message.contains("broadcast")),
            "{outcomes:?}"
        );
    }
}

#[test]
fn a_lost_rank_fails_the_collective_at_all_the_others() {
    let network = Network::new(1, Faults::hostile());
    let outcomes = Job::simulate(
        &network,
        8,
        |_| {},
        |mut endpoint, job, ()| (job.rank() != 5).then(|| (job.barrier(&mut endpoint), endpoint)),
    );
    assert!(
        outcomes
            .unwrap()
            .into_iter()
            .flatten()
            .all(|(outcome, _)| outcome.unwrap_err().to_string().contains("rank 5 has gone"))
    );
}

#[test]
fn quiescence_waits_for_chains_of_posted_requests() {
    const HOP: RequestId<u32> = RequestId::named("hop");
    for seed in 0..20 {
        let install = |builder: &mut amcell::Builder| {
            let hops = builder.state(0);
            builder.on_request_with(HOP, hops, |hops, mut request, left| {
                *hops += 1;
                let job = Job::of(&request).unwrap();
                let next = job.peer(&request, (job.rank() + left as usize) % job.size()).unwrap();
                left.checked_sub(1).inspect(|&left| request.post(next, HOP, left).unwrap());
            });
            hops
        };
        let hops = Job::simulate(
            &Network::new(seed, Faults::hostile()),
            5,
            install,
            |mut endpoint, job, hops| {
                let first = job.peer(&endpoint, 0).unwrap();
                endpoint.post(first, HOP, 20 * job.rank() as u32).unwrap();
                job.quiesce(&mut endpoint).unwrap();
                let count = endpoint[hops];
                job.finish(endpoint).unwrap();
                count
            },
        );
        assert_eq!(hops.unwrap().into_iter().sum::<u32>(), 205);
    }
}

#[test]
fn a_full_post_queue_holds_up_neither_a_split_barrier_nor_an_abort() {
    const FILL: RequestId<()> = RequestId::named("fill");
    let install = |builder: &mut amcell::Builder| {
        _ = builder.window_cells(16).post_queue_cells(0).on_request(FILL, |_, ()| {})
    };
    let outcomes =
        Job::simulate(&Network::new(1, Faults::none()), 2, install, |mut endpoint, job, ()| {
            let other = job.peer(&endpoint, 1 - job.rank()).unwrap();
            let fill = |endpoint: &mut Endpoint| {
                while job.rank() == 0 && endpoint.post(other, FILL, ()).is_ok() {}
            };
            idle(&mut endpoint, millis(if job.rank() == 0 { 10 } else { 1 }));
            fill(&mut endpoint);
            let (entered, barrier) = (endpoint.now(), job.start_barrier(&mut endpoint).unwrap());
            if job.rank() == 0 {
                idle(&mut endpoint, millis(5000));
            }
            barrier.wait(&mut endpoint).unwrap();
            assert!(job.rank() == 0 || endpoint.now() < entered + millis(1000));

            // Rank 1 waits for its part, which rank 0 finds that it cannot give.
            fill(&mut endpoint);
            let outcome = job.scatter::<u8>(&mut endpoint, 0, &[]);
            idle(&mut endpoint, millis(100));
            outcome.unwrap_err().to_string()
        });
    assert!(outcomes.unwrap().iter().all(|message| message.contains("0 parts")));
}
