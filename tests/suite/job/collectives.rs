//! Each algorithm of each collective against a sequential model, and how collectives fail.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use amcell::job::{Job, Result, op};
use amcell::sim::{Faults, Network};
use amcell::splitc::Memory;
use amcell::{Builder, Endpoint};

use crate::job::teams::run;
use crate::rig::{idle, millis};

/// It is neither associative nor commutative, so its result shows how operands were grouped.
fn mix(a: u64, b: u64) -> u64 {
    (a ^ a >> 29).wrapping_mul(0x9E37_79B9_7F4A_7C15).wrapping_add(b)
}

fn input(rank: usize, count: usize) -> Vec<u64> {
    (0..count).map(|index| (rank << 32 | index) as u64).collect()
}

/// The grouping of every reduction: a binomial tree.
fn tree(ranks: std::ops::Range<usize>, index: usize) -> u64 {
    if ranks.len() == 1 {
        return (ranks.start << 32 | index) as u64;
    }
    let middle = ranks.start + ranks.len().next_power_of_two() / 2;
    mix(tree(ranks.start..middle, index), tree(middle..ranks.end, index))
}

/// That of a scan, whose tree leans the other way.
fn prefix(ranks: std::ops::Range<usize>, index: usize) -> u64 {
    if ranks.len() == 1 {
        return tree(ranks, index);
    }
    let middle = ranks.end - ranks.len().next_power_of_two() / 2;
    mix(prefix(ranks.start..middle, index), prefix(middle..ranks.end, index))
}

/// Each rank gives `count` values to a reduction, and about as many in all to the others.
fn check_all(endpoint: &mut Endpoint, job: Job, count: usize) -> Result<()> {
    let (rank, size) = (job.rank(), job.size());
    let (root, each, ours) = (count % size, count.div_ceil(size), || input(rank, count));
    let combined = Vec::from_iter((0..count).map(|index| tree(0..size, index)));
    let scanned = |end| Vec::from_iter((0..each).map(|index| prefix(0..end, index)));
    let changed = |mut values: Vec<u64>, call: &mut dyn FnMut(&mut [u64]) -> Result<()>| {
        call(&mut values).map(|()| values)
    };
    job.barrier(endpoint)?;
    assert!(changed(ours(), &mut |it| job.broadcast(endpoint, root, it))? == input(root, count));
    assert!(changed(ours(), &mut |it| job.all_reduce(endpoint, it, mix))? == combined);
    let reduced = changed(ours(), &mut |it| job.reduce(endpoint, root, it, mix))?;
    assert!(reduced == if rank == root { combined.clone() } else { ours() });
    assert!(
        changed(input(rank, each), &mut |it| job.scan(endpoint, it, mix))? == scanned(rank + 1)
    );
    let before = changed(input(rank, each), &mut |it| job.exclusive_scan(endpoint, it, 7, mix))?;
    assert!(before == if rank == 0 { vec![7; each] } else { scanned(rank) });

    let start = |rank: usize| count * rank * rank / (size * size);
    let counts = Vec::from_iter((0..size).map(|rank| start(rank + 1) - start(rank)));
    let own = start(rank)..start(rank + 1);
    assert!(job.reduce_scatter(endpoint, &ours(), &counts, mix)? == combined[own.clone()]);
    let mut all = vec![0; count];
    all[own.clone()].copy_from_slice(&combined[own]);
    assert!(changed(all, &mut |it| job.all_gather_parts_into(endpoint, it, &counts))? == combined);
    let unequal = Vec::from_iter((0..size).map(|rank| input(rank, counts[rank])));
    assert!(job.all_gather_parts(endpoint, &unequal[rank])? == unequal);
    assert!(
        job.gather(endpoint, root, &unequal[rank])?.as_ref() == (rank == root).then_some(&unequal)
    );
    assert!(job.scatter(endpoint, root, &unequal)? == unequal[rank]);
    assert!(job.all_to_all(endpoint, &vec![unequal[rank].clone(); size])? == unequal);

    let (part, blank) = (input(rank, each), || vec![0; each * size]);
    let all = Vec::from_iter((0..size).flat_map(|rank| input(rank, each)));
    assert!(job.all_gather(endpoint, &part)? == all);
    assert!(changed(blank(), &mut |it| job.all_gather_into(endpoint, &part, it))? == all);
    let gathered = changed(blank(), &mut |it| job.gather_into(endpoint, root, &part, it))?;
    assert!(gathered == if rank == root { all.clone() } else { blank() });
    assert!(changed(vec![0; each], &mut |it| job.scatter_into(endpoint, root, &all, it))? == part);
    assert!(
        changed(blank(), &mut |it| job.all_to_all_into(endpoint, &all, it))? == part.repeat(size)
    );
    Ok(())
}

#[test]
fn every_algorithm_agrees_with_a_sequential_model_for_any_size_and_hosts() {
    let layouts: [fn(usize) -> u16; 5] = [
        |_| 0,
        |rank| rank as u16,
        |rank| rank as u16 / 4,
        |rank| rank as u16 / 2 % 3,
        |rank| rank as u16 % 3,
    ];
    for (size, (number, layout)) in
        (1..=17).flat_map(|size| layouts.into_iter().enumerate().map(move |it| (size, it)))
    {
        let (hosts, faults) = (Vec::from_iter((0..size).map(layout)), Faults::none().loss(0.01));
        // The algorithms change at 16 KiB for each rank.
        let counts = if size % 5 == number || size == 7 {
            vec![0, 3, 2048 * size - 1, 2048 * size + 1]
        } else {
            vec![3]
        };
        let body = move |mut endpoint, job: Job, ()| {
            counts.iter().try_for_each(|&count| check_all(&mut endpoint, job, count))?;
            job.finish(endpoint)
        };
        let outcomes =
            Job::simulate_on_hosts(&Network::new(size as u64, faults), &hosts, |_| {}, body);
        outcomes.unwrap().into_iter().for_each(Result::unwrap);
    }
}

#[test]
fn elements_can_be_longer_than_a_message_or_empty() {
    let install = |builder: &mut Builder| _ = builder.max_message_bytes(40);
    let outcomes =
        Job::simulate(&Network::new(1, Faults::hostile()), 3, install, |mut endpoint, job, ()| {
            check_all(&mut endpoint, job, 50)?;
            let mut values = [[job.rank() as u8; 21]; 2];
            job.all_reduce(&mut endpoint, &mut values, |a, b| {
                std::array::from_fn(|at| a[at] + b[at])
            })?;
            assert_eq!(
                job.all_to_all(&mut endpoint, &vec![values.to_vec(); 3])?,
                [[[3; 21]; 2]; 3]
            );
            job.all_reduce(&mut endpoint, &mut [(); 5], |(), ()| ())?;
            job.finish(endpoint)
        });
    outcomes.unwrap().into_iter().for_each(Result::unwrap);
}

#[test]
fn a_small_all_reduce_of_two_takes_one_datagram_each_and_half_a_round_trip() {
    let network = Network::new(1, Faults::none().latency(millis(1)));
    let costs = Job::simulate(
        &network,
        2,
        |_| {},
        |mut endpoint, job, ()| {
            job.barrier(&mut endpoint).unwrap();
            let (started, sent) = (endpoint.now(), endpoint.counters().datagrams_sent);
            (0..100).for_each(|_| _ = job.all_reduce_one(&mut endpoint, 1.0, op::sum).unwrap());
            (
                (endpoint.now() - started).as_millis() / 10,
                (endpoint.counters().datagrams_sent - sent) / 10,
            )
        },
    );
    assert_eq!(costs.unwrap(), [(10, 10); 2]);
}

#[test]
fn non_blocking_collectives_run_in_order_in_any_poll_and_beside_blocking_ones() {
    run(1, 5, |endpoint, job| -> Result<()> {
        let (rank, ours) = (job.rank(), || input(job.rank(), 3000));
        let sum = job.start_all_reduce(endpoint, ours(), mix)?;
        drop(job.start_broadcast(endpoint, 1, ours())?);
        let copy = job.start_broadcast(endpoint, 2, ours())?;
        let reduced = job.start_reduce(endpoint, 0, ours(), mix)?;
        let part = job.start_reduce_scatter(endpoint, ours(), vec![600; 5], mix)?;
        let scanned = job.start_scan(endpoint, vec![1], op::sum)?;
        let before = job.start_exclusive_scan(endpoint, vec![1], 0, op::sum)?;
        let parts = job.start_all_gather_parts(endpoint, vec![0_u8; rank])?;
        let barrier = job.start_barrier(endpoint)?;
        let gathered = job.start_gather(endpoint, 3, vec![rank])?;
        let dealt = job.start_scatter(endpoint, 4, (0..5).map(|it| vec![it]).collect())?;
        let traded = job.start_all_to_all(endpoint, vec![vec![rank]; 5])?;
        let all = if rank == 2 {
            job.all_gather(endpoint, &[rank])?
        } else {
            let all = job.start_all_gather(endpoint, vec![rank])?;
            endpoint.poll_until(|context| all.is_done(context))?;
            all.wait(endpoint)?
        };
        assert!(all == [0, 1, 2, 3, 4] && sum.is_done(endpoint) && barrier.is_done(endpoint));
        assert!(
            before.wait(endpoint)? == [rank] && parts.wait(endpoint)?.iter().map(Vec::len).eq(0..5)
        );
        assert_eq!(
            (traded.wait(endpoint)?.concat(), dealt.wait(endpoint)?),
            (all.clone(), vec![rank])
        );
        assert_eq!(gathered.wait(endpoint)?.map(|it| it.concat()), (rank == 3).then_some(all));
        assert!(scanned.wait(endpoint)? == [rank + 1] && copy.wait(endpoint)? == input(2, 3000));
        let sum = sum.wait(endpoint)?;
        assert!(sum[9] == tree(0..5, 9) && part.wait(endpoint)? == sum[600 * rank..][..600]);
        assert!(reduced.wait(endpoint)? == if rank == 0 { sum } else { ours() });
        job.quiesce(endpoint)
    })
    .into_iter()
    .for_each(Result::unwrap);
}

#[test]
fn any_two_different_calls_fail_quickly_at_every_rank() {
    type Call = fn(&mut Endpoint, Job, Memory) -> bool;
    let calls: [Call; 15] = [
        |it, job, _| job.barrier(it).is_ok(),
        |it, job, _| job.quiesce(it).is_ok(),
        |it, job, _| job.all_reduce_one(it, 1_u64, op::sum).is_ok(),
        |it, job, _| job.all_reduce_one(it, 1_f64, op::sum).is_ok(),
        |it, job, _| {
            job.start_all_reduce(it, vec![1_u64; 9000], op::sum)
                .and_then(|sum| sum.wait(it))
                .is_ok()
        },
        |it, job, _| job.broadcast(it, 0, &mut [1]).is_ok(),
        |it, job, _| job.broadcast(it, 1, &mut [1]).is_ok(),
        |it, job, _| job.reduce(it, 0, &mut [1], op::sum).is_ok(),
        |it, job, _| job.scan(it, &mut [1], op::sum).is_ok(),
        |it, job, _| job.gather(it, 1, &[1_u8]).is_ok(),
        |it, job, _| job.gather(it, 1, &[1_i8]).is_ok(),
        |it, job, _| job.all_gather(it, &[[0_u64; 9]]).is_ok(),
        |it, _, memory| memory.allocate::<u8>(it, 1).is_ok(),
        |it, _, memory| memory.allocate_replicated::<u8>(it, 1).is_ok(),
        |it, _, memory| memory.all_store_sync(it).is_ok(),
    ];
    for (usual, odd) in (0..calls.len()).flat_map(|usual| (0..usual).map(move |odd| (usual, odd))) {
        let hosts = &[0, 0, 1, 1, 2][..[2, 3, 5][(usual + odd) % 3]];
        let network = Network::new(1, Faults::none());
        let outcomes = Job::simulate_on_hosts(
            &network,
            hosts,
            Memory::install,
            move |mut endpoint, job, memory| {
                let call = calls[if job.rank() == odd % job.size() { odd } else { usual }];
                (call(&mut endpoint, job, memory), endpoint)
            },
        );
        assert!(network.elapsed() < millis(100), "{usual} and {odd}");
        assert!(outcomes.unwrap().iter().all(|(is_ok, _)| !is_ok), "{usual} and {odd}");
    }
}

#[test]
fn an_error_names_the_types_lengths_or_panic_that_caused_it() {
    type Call = fn(&mut Endpoint, Job, bool) -> Result<()>;
    let cases: [(Call, _); 5] = [
        (
            |it, job, is_odd| match is_odd {
                true => job.all_reduce(it, &mut [1.0], op::sum),
                false => job.all_reduce(it, &mut [1_u64], op::sum),
            },
            "all_reduce (1 x f64)",
        ),
        (
            |it, job, is_odd| {
                job.all_gather_parts_into(
                    it,
                    &mut [0; 3],
                    if is_odd { &[0, 2, 1] } else { &[1; 3] },
                )
            },
            "parts of other lengths",
        ),
        (
            |it, job, is_odd| job.gather_into(it, 1, &[0], &mut vec![0; 3 - usize::from(is_odd)]),
            "2 places were given where 3",
        ),
        (
            |it, job, is_odd| {
                let op = |a: u8, _| if is_odd { resume_unwind(Box::new(())) } else { a };
                catch_unwind(AssertUnwindSafe(|| {
                    job.reduce(it, 1, &mut [0], op).and_then(|()| job.all_reduce(it, &mut [0], op))
                }))
                .unwrap_or(Ok(()))
                .and_then(|()| job.barrier(it))
            },
            "has panicked",
        ),
        (
            |it, job, is_odd| {
                let op = move |a: u8, _| if is_odd { resume_unwind(Box::new(())) } else { a };
                job.start_all_reduce(it, vec![0], op)?.wait(it).and_then(|_| job.barrier(it))
            },
            "has panicked",
        ),
    ];
    for (call, cause) in cases {
        let errors = run(1, 3, move |endpoint, job| {
            call(endpoint, job, job.rank() == 1).unwrap_err().to_string()
        });
        assert!(errors.iter().all(|error| error.contains(cause)), "{errors:?}");
    }
}

#[test]
fn what_a_collective_owes_has_left_before_its_rank_computes() {
    let network = std::sync::Arc::new(Network::new(1, Faults::none().latency(millis(1) / 20)));
    let clock = std::sync::Arc::clone(&network);
    let times = Job::simulate(
        &network,
        3,
        |_| {},
        move |mut endpoint, job, ()| {
            let (started, mut values) = (endpoint.now(), vec![0_u64; 32 << 10]);
            for _ in 0..10 {
                clock.sleep(millis(20)).unwrap();
                job.all_reduce(&mut endpoint, &mut values, op::sum).unwrap();
            }
            endpoint.now() - started
        },
    );
    let times = times.unwrap();
    assert!(times.iter().all(|&time| time < millis(220)), "{times:?}");
}

#[test]
fn an_outage_at_any_moment_of_finish_fails_no_rank() {
    for step in 0..40 {
        let network = std::sync::Arc::new(Network::new(1, Faults::none().latency(millis(1))));
        let weather = std::sync::Arc::clone(&network);
        let outcomes = Job::simulate(
            &network,
            3,
            |_| {},
            move |mut endpoint, job, ()| {
                idle(&mut endpoint, millis(1) / 3 * job.rank() as u32);
                if job.rank() == 0 {
                    let network = std::sync::Arc::clone(&weather);
                    weather.spawn(move || {
                        network.sleep(millis(1) / 5 * step).unwrap();
                        network.set_faults(Faults::none().loss(1.0));
                        let _ = network.sleep(millis(1500));
                        network.set_faults(Faults::none().latency(millis(1)));
                    });
                }
                job.finish(endpoint)
            },
        );
        network.sleep(millis(2000)).unwrap();
        outcomes.unwrap().into_iter().for_each(Result::unwrap);
    }
}

/// Makes the reduction with this `number`, of the eleven that there are.
fn reduce_in_way(
    number: usize,
    endpoint: &mut Endpoint,
    job: Job,
    op: impl Fn(u64, u64) -> u64 + Send + Sync + 'static,
) -> Result<()> {
    let mut values = vec![1; job.size()];
    let counts = vec![1; job.size()];
    match number {
        0 => job.reduce(endpoint, 1, &mut values, op),
        1 => job.all_reduce(endpoint, &mut values, op),
        2 => job.all_reduce_one(endpoint, 1, op).map(drop),
        3 => job.reduce_scatter(endpoint, &values, &counts, op).map(drop),
        4 => job.scan(endpoint, &mut values, op),
        5 => job.exclusive_scan(endpoint, &mut values, 0, op),
        6 => job.start_reduce(endpoint, 1, values, op)?.wait(endpoint).map(drop),
        7 => job.start_all_reduce(endpoint, values, op)?.wait(endpoint).map(drop),
        8 => job.start_reduce_scatter(endpoint, values, counts, op)?.wait(endpoint).map(drop),
        9 => job.start_scan(endpoint, values, op)?.wait(endpoint).map(drop),
        _ => job.start_exclusive_scan(endpoint, values, 0, op)?.wait(endpoint).map(drop),
    }
}

#[test]
fn ranks_that_reduce_with_different_operations_all_get_an_error() {
    for way in 0..11 {
        for size in [2, 4, 7] {
            // In the largest job, closures lie between the two ranks that differ.
            let errors = run(way as u64, size, move |endpoint, job| {
                let outcome = if job.rank() == way % size {
                    reduce_in_way(way, endpoint, job, op::max)
                } else if size < 7 || job.rank() == (way + 3) % size {
                    reduce_in_way(way, endpoint, job, op::sum)
                } else {
                    reduce_in_way(way, endpoint, job, |a, b| a + b)
                };
                outcome.unwrap_err().to_string()
            });
            for error in errors {
                assert!(error.contains("op::max") && error.contains("op::sum"), "{error}");
            }
        }
    }
}

#[test]
fn a_built_in_operation_is_known_behind_a_pointer_too() {
    let all: [fn(u64, u64) -> u64; 7] =
        [op::sum, op::product, op::min, op::max, op::and, op::or, op::xor];
    for first in 0..all.len() {
        for second in 0..all.len() {
            let outcomes = run(1, 2, move |endpoint, job| {
                if job.rank() == 0 {
                    return job.all_reduce_one(endpoint, 1, all[first]);
                }
                let boxed: Box<dyn Fn(u64, u64) -> u64> = Box::new(all[second]);
                job.all_reduce_one(endpoint, 1, &boxed)
            });
            for outcome in outcomes {
                assert_eq!(outcome.is_ok(), first == second, "{first} and {second}");
            }
        }
    }
}

#[test]
fn one_operation_in_different_forms_is_no_error() {
    let sums = run(1, 5, |endpoint, job| match job.rank() {
        0 => job.all_reduce_one(endpoint, 1.5, op::sum),
        1 => job.all_reduce_one(endpoint, 1.5, op::sum as fn(f64, f64) -> f64),
        2 => job.all_reduce_one(endpoint, 1.5, std::ops::Add::add),
        _ => job.all_reduce_one(endpoint, 1.5, |a, b| a + b),
    });
    assert_eq!(sums.into_iter().collect::<Result<Vec<_>>>().unwrap(), [7.5; 5]);
}
