//! Global memory on the hostile simulated network.

use amcell::Endpoint;
use amcell::job::Job;
use amcell::sim::{Faults, Network};
use amcell::splitc::{self, Error, GlobalPtr, Layout, Lock, Memory, Stride};

use crate::rig::{idle, millis};

type Body = fn(&mut Endpoint, Job, Memory, u64) -> splitc::Result<()>;

fn run(seed: u64, size: usize, body: Body) {
    // A small limit makes most bulk accesses take several messages.
    let install = |builder: &mut amcell::Builder| {
        Memory::install(builder.max_message_bytes(if seed.is_multiple_of(2) {
            200
        } else {
            1 << 20
        }))
    };
    let ranks = Job::simulate(
        &Network::new(seed, Faults::hostile()),
        size,
        install,
        move |mut endpoint, job, memory| {
            body(&mut endpoint, job, memory, seed).unwrap();
            job.finish(endpoint).unwrap();
        },
    );
    ranks.unwrap();
}

/// Each rank has a zone of this many elements at every rank, so a sequential model predicts it.
const ZONE: usize = 200;

fn random_accesses(
    endpoint: &mut Endpoint,
    job: Job,
    memory: Memory,
    seed: u64,
) -> splitc::Result<()> {
    let (rank, size) = (job.rank(), job.size());
    let region = memory.allocate::<u64>(endpoint, ZONE * size)?;
    let landing = memory.allocate::<u64>(endpoint, 300 * ZONE)?;
    let (mut rng, mut model) =
        (fastrand::Rng::with_seed(seed << 8 | rank as u64), vec![vec![0_u64; ZONE]; size]);
    let (counted, mut expected) = (memory.with_counter(endpoint)?, Vec::new());
    for _ in 0..300 {
        let (owner, start) = (rng.usize(..size), rng.usize(..ZONE / 2));
        let (at, zone, into) = (
            region.at(owner, rank * ZONE + start),
            &mut model[owner][start..],
            landing.here(expected.len()),
        );
        let (value, old, handle) =
            (rng.u64(..), zone[0], if rng.bool() { memory } else { counted });
        let stride =
            Stride { blocks: rng.usize(..4), length: rng.usize(..25), step: rng.usize(..25) };
        let strided: Vec<_> = (0..stride.blocks)
            .flat_map(|block| (0..stride.length).map(move |i| block * stride.step + i))
            .collect();
        let offsets: Vec<_> = strided.iter().map(|_| rng.usize(..ZONE / 2)).collect();
        let values: Vec<_> = strided.iter().map(|_| rng.u64(..)).collect();
        let (count, mut fetched) = (values.len(), old);
        match rng.u8(..19) {
            0 => fetched = memory.read(endpoint, at)?,
            1 => {
                (fetched, zone[0]) =
                    (memory.fetch_add(endpoint, at, value)?, old.wrapping_add(value))
            }
            2 => (fetched, zone[0]) = (memory.swap(endpoint, at, value)?, value),
            3 => (fetched, zone[0]) = (memory.compare_and_swap(endpoint, at, old, value)?, value),
            4 => fetched = memory.compare_and_swap(endpoint, at, !old, value)?,
            5 => (fetched, zone[0]) = (memory.fetch_and(endpoint, at, value)?, old & value),
            6 => (fetched, zone[0]) = (memory.fetch_or(endpoint, at, value)?, old | value),
            7 => (fetched, zone[0]) = (memory.fetch_xor(endpoint, at, value)?, old ^ value),
            8 => {
                let mut found = vec![0; count];
                memory.read_slice(endpoint, at, &mut found)?;
                assert_eq!(found, zone[..count]);
            }
            9 => {
                [Memory::write, Memory::put, Memory::store][rng.usize(..3)](
                    handle, endpoint, at, value,
                )?;
                zone[0] = value;
            }
            10 => {
                [Memory::write_slice, Memory::put_slice, Memory::store_slice][rng.usize(..3)](
                    handle, endpoint, at, &values,
                )?;
                zone[..count].copy_from_slice(&values);
            }
            11 => {
                handle.put_strided(endpoint, at, stride, &values)?;
                strided.iter().zip(&values).for_each(|(&offset, &value)| zone[offset] = value);
            }
            12 => {
                handle.put_indexed(endpoint, at, &offsets, &values)?;
                offsets.iter().zip(&values).for_each(|(&offset, &value)| zone[offset] = value);
            }
            13 => {
                handle.accumulate_slice(endpoint, at, &values)?;
                zone.iter_mut()
                    .zip(&values)
                    .for_each(|(sum, &value)| *sum = sum.wrapping_add(value));
            }
            14 => handle.get(endpoint, into, at).map(|()| expected.push(old))?,
            15 => handle
                .get_slice(endpoint, into, at, count)
                .map(|()| expected.extend(&zone[..count]))?,
            16 => handle
                .get_strided(endpoint, into, at, stride)
                .map(|()| expected.extend(strided.iter().map(|&i| zone[i])))?,
            17 => handle
                .get_indexed(endpoint, into, at, &offsets)
                .map(|()| expected.extend(offsets.iter().map(|&i| zone[i])))?,
            _ => {
                let start = expected.len();
                counted.get_slice(endpoint, into, at, count)?;
                counted.sync(endpoint)?;
                expected.extend(&zone[..count]);
                assert_eq!(landing.local(endpoint)?[start..expected.len()], expected[start..]);
            }
        }
        assert_eq!(fetched, old);
    }
    memory.barrier(endpoint)?;
    assert_eq!(landing.local(endpoint)?[..expected.len()], expected);
    assert_eq!(region.local(endpoint)?.to_vec(), job.all_to_all(endpoint, &model)?.concat());
    Ok(())
}

#[test]
fn random_accesses_agree_with_a_sequential_model() {
    (0..40).for_each(|seed| run(seed, 1 + seed as usize % 5, random_accesses));
}

#[test]
fn contended_atomics_and_locks_lose_no_update() {
    run(1, 5, |endpoint, job, memory, _| {
        let (cells, lock) = (memory.allocate::<u64>(endpoint, 2)?, Lock::new(3, 0));
        let mut tickets = Vec::new();
        for _ in 0..20 {
            tickets.push(memory.fetch_add(endpoint, cells.at(0, 0), 1)?);
            memory.lock(endpoint, lock)?;
            let value = memory.read(endpoint, cells.at(1, 1))?;
            memory.put(endpoint, cells.at(1, 1), value + 1)?;
            memory.unlock(endpoint, lock)?;
        }
        assert!(matches!(memory.unlock(endpoint, lock), Err(Error::LockMisused)));
        let mut tickets = job.all_gather(endpoint, &tickets)?;
        tickets.sort_unstable();
        assert_eq!(
            (tickets, memory.read(endpoint, cells.at(1, 1))?),
            (Vec::from_iter(0..100), 100)
        );

        // The ranks ask a second apart in reverse order, while rank 4 holds the lock.
        idle(endpoint, millis(1000 * (4 - job.rank() as u64) + 1));
        memory.lock(endpoint, lock)?;
        idle(endpoint, millis(if job.rank() == 4 { 8000 } else { 1 }));
        assert_eq!(memory.fetch_add(endpoint, cells.at(0, 0), 1)?, 104 - job.rank() as u64);
        memory.unlock(endpoint, lock)
    });
}

#[test]
fn every_layout_deals_each_element_to_one_place() {
    run(1, 3, |endpoint, _, memory, _| {
        for layout in [
            Layout::Cyclic,
            Layout::Blocked,
            Layout::BlockCyclic(4),
            Layout::BlockCyclic(usize::MAX),
        ] {
            for length in [0, 1, 2, 12, 23] {
                let array = memory.spread::<usize>(endpoint, length, layout)?;
                array
                    .local_mut(endpoint)?
                    .iter_mut()
                    .enumerate()
                    .for_each(|(index, value)| *value = array.global_index(index));
                memory.barrier(endpoint)?;
                assert!(
                    (0..length)
                        .all(|index| memory.read(endpoint, array.at(index)).unwrap() == index)
                );
                assert!((length..length + 30).all(|index| matches!(
                    memory.read(endpoint, array.at(index)),
                    Err(Error::OutOfRange(_))
                )));
                memory.free(endpoint, array.region())?;
            }
        }
        Ok(())
    });
}

#[test]
fn stores_signals_and_spinning_on_local_memory_all_see_the_data() {
    run(2, 3, |endpoint, job, memory, _| {
        let (next, previous) = ((job.rank() + 1) % 3, (job.rank() as u32 + 2) % 3);
        let (data, flags) =
            (memory.allocate::<u32>(endpoint, 1000)?, memory.allocate::<u64>(endpoint, 2)?);
        memory.store_slice(endpoint, data.at(next, 0), &[job.rank() as u32; 500])?;
        memory.store_sync(endpoint, 2000)?;
        assert_eq!(data.local(endpoint)?[..500], [previous; 500]);
        memory.all_store_sync(endpoint)?;

        memory.put_with_signal(endpoint, data.at(next, 500), &[9; 500], flags.at(next, 0))?;
        memory.wait_until(endpoint, flags.here(0), |flag| flag == 1)?;
        assert_eq!(data.local(endpoint)?[500..], [9; 500]);

        memory.put(endpoint, flags.at(next, 1), 1)?;
        while memory.read(endpoint, flags.here(1))? == 0 {
            memory.sync(endpoint)?;
        }
        memory.barrier(endpoint)?;

        // Nothing is outstanding now, so no `sync` in this loop has to wait.
        if job.rank() == 0 {
            memory.write(endpoint, flags.at(1, 1), 2)?;
        }
        while job.rank() == 1 && memory.read(endpoint, flags.here(1))? == 1 {
            memory.sync(endpoint)?;
        }
        Ok(())
    });
}

#[test]
fn a_bad_access_is_an_error_and_changes_nothing() {
    run(2, 2, |endpoint, job, memory, _| {
        let (region, other) =
            (memory.allocate::<u64>(endpoint, 100 * (job.rank() + 1))?, 1 - job.rank());
        assert!(matches!(
            memory.put_slice(endpoint, region.at(0, 1), &[7; 100]),
            Err(Error::OutOfRange(_))
        ));
        assert!(matches!(
            memory.put_indexed(endpoint, region.at(other, 1), &[0, usize::MAX], &[7; 2]),
            Err(Error::OutOfRange(_))
        ));
        assert!(matches!(memory.write(endpoint, region.at(2, 0), 7), Err(Error::OutOfRange(_))));
        assert!(matches!(
            memory.write(endpoint, bytemuck::cast::<_, GlobalPtr<f64>>(region.at(other, 0)), 7.0),
            Err(Error::WrongType)
        ));
        assert!(matches!(
            memory.get(endpoint, region.at(other, 0), region.here(0)),
            Err(Error::NotLocal)
        ));
        assert!(
            memory
                .read(endpoint, region.at(0, 100))
                .unwrap_err()
                .to_string()
                .contains("index 100, where rank 0 has 100")
        );
        assert!(matches!(
            memory.put_from(endpoint, region.here(0), region.at(other, 0), 1),
            Err(Error::NotLocal)
        ));
        assert!(matches!(region.local_pair(endpoint, region), Err(Error::InvalidArgument(_))));
        assert_eq!(region.here(3) + 4 - 5, region.here(2));
        assert!(matches!(memory.read(endpoint, region.here(3) - 4 + 1), Err(Error::OutOfRange(_))));
        assert!(matches!(memory.allocate::<()>(endpoint, 1), Err(Error::UnsuitableElement)));
        memory.barrier(endpoint)?;
        assert!(region.local(endpoint)?.iter().all(|&value| value == 0));
        memory.free(endpoint, region)?;
        assert!(matches!(memory.read(endpoint, region.at(other, 0)), Err(Error::Freed)));
        assert!(matches!(
            memory.allocate::<u64>(endpoint, job.rank() * usize::MAX),
            Err(Error::CannotAllocate)
        ));
        let mismatch = if other == 0 {
            memory.allocate::<u8>(endpoint, 1).map(drop)
        } else {
            memory.allocate::<i8>(endpoint, 1).map(drop)
        };
        assert!(mismatch.unwrap_err().to_string().contains("different types"));
        Ok(())
    });
}

#[test]
fn a_lost_rank_fails_every_wait_that_depends_on_it() {
    let ranks = Job::simulate(
        &Network::new(1, Faults::hostile()),
        7,
        Memory::install,
        |mut endpoint, job, memory| {
            let (region, lock) =
                (memory.allocate::<u64>(&mut endpoint, 1).unwrap(), Lock::new(1, 0));
            if job.rank() == 0 {
                memory.lock(&mut endpoint, lock).unwrap();
            }
            memory.barrier(&mut endpoint).unwrap();
            let waits = &mut endpoint;
            let outcome = match job.rank() {
                0 => {
                    idle(waits, millis(1000));
                    return None;
                }
                1 => std::iter::repeat_with(|| memory.read(waits, region.at(0, 0)).map(drop))
                    .find(Result::is_err)?,
                2 => std::iter::repeat_with(|| {
                    memory.put(waits, region.at(0, 0), 1).and_then(|()| memory.sync(waits))
                })
                .find(Result::is_err)?,
                3 => memory.lock(waits, lock),
                4 => memory.store_sync(waits, 1),
                5 => memory.wait_until(waits, region.here(0), |value| value > 0).map(drop),
                _ => {
                    std::iter::repeat_with(|| memory.fetch_add(waits, region.at(0, 0), 1).map(drop))
                        .find(Result::is_err)?
                }
            };
            Some((outcome.unwrap_err().to_string(), endpoint))
        },
    );
    assert_eq!(
        ranks
            .unwrap()
            .into_iter()
            .flatten()
            .filter(|(message, _)| message.contains("rank 0 has gone"))
            .count(),
        6
    );
}

#[test]
fn requests_are_served_during_a_computation_that_opts_in() {
    let (mut builder, log) = crate::rig::logging();
    let memory = Memory::install(&mut builder);
    let mut endpoint = builder.bind("127.0.0.1:0").unwrap();
    let address = endpoint.local_addr();
    memory.serve_during(&mut endpoint, || {
        let mut client = Endpoint::builder().bind("127.0.0.1:0").unwrap();
        let peer = client.connect(address).unwrap();
        client.request(peer, crate::rig::NOTE, 1).and_then(|()| client.wait_handled(peer)).unwrap();
    });
    assert_eq!(endpoint[log].notes, [1]);
}

#[test]
fn a_signal_is_not_raised_for_values_that_were_refused() {
    assert_eq!(signalled_puts(50_000), 0);
}

#[test]
fn puts_that_the_owner_has_no_memory_for_at_once_wait_their_turn() {
    assert_eq!(signalled_puts(100_000), 4);
}

/// How many of four puts of 96 kB succeed, at an owner with so much memory for reassembly.
fn signalled_puts(reassembly_bytes: usize) -> usize {
    let install = |builder: &mut amcell::Builder| {
        Memory::install(builder.max_message_bytes(100_000).max_reassembly_bytes(reassembly_bytes))
    };
    let network = Network::new(1, Faults::none().latency(millis(1)));
    let outcomes = Job::simulate(&network, 5, install, |mut endpoint, job, memory| {
        // Elements of this size cannot land in place, and so take the owner's memory.
        let values = memory.allocate::<u128>(&mut endpoint, 5 * 6000)?;
        let signals = memory.allocate::<u64>(&mut endpoint, 5)?;
        let (rank, mut is_put) = (job.rank(), false);
        if rank > 0 {
            memory.put_with_signal(
                &mut endpoint,
                values.at(0, rank * 6000),
                &[1; 6000],
                signals.at(0, rank),
            )?;
            is_put = memory.sync(&mut endpoint).is_ok();
        }
        memory.barrier(&mut endpoint)?;
        assert_eq!(memory.read(&mut endpoint, signals.at(0, rank))?, u64::from(is_put));
        job.finish(endpoint)?;
        Ok::<_, Error>(is_put)
    });
    outcomes.unwrap().into_iter().map(Result::unwrap).filter(|&is_put| is_put).count()
}

#[test]
fn a_mapped_region_takes_every_access_at_any_offset() {
    for seed in 0..2 {
        run(seed, 2, |endpoint, job, memory, seed| {
            let region = memory.allocate_mapped::<u16>(endpoint, 2 * 41)?;
            let (mut rng, mut model) = (fastrand::Rng::with_seed(seed), [[0_u16; 41]; 2]);
            for _ in 0..300 {
                let (owner, start, value) = (rng.usize(..2), rng.usize(..41), rng.u16(..));
                let (at, zone) =
                    (region.at(owner, 41 * job.rank() + start), &mut model[owner][start..]);
                let mut values = Vec::from_iter((0..rng.usize(..=zone.len())).map(|_| rng.u16(..)));
                memory.put_slice(endpoint, at, &values)?;
                zone[..values.len()].copy_from_slice(&values);
                assert_eq!(memory.fetch_add(endpoint, at, value)?, zone[0]);
                zone[0] = zone[0].wrapping_add(value);
                assert_eq!(memory.compare_and_swap(endpoint, at, zone[0], value)?, zone[0]);
                zone[0] = value;
                values.resize(rng.usize(..=zone.len()), 0);
                memory.read_slice(endpoint, at, &mut values)?;
                assert_eq!(values, zone[..values.len()]);
            }
            memory.barrier(endpoint)?;
            let (other, own) = (1 - job.rank(), 41 * job.rank());
            memory.get_slice(endpoint, region.here(own + 1), region.at(other, own), 9)?;
            memory.sync(endpoint)?;
            memory.put_from(endpoint, region.at(other, own + 20), region.here(own + 1), 9)?;
            assert_eq!(memory.read(endpoint, region.at(other, own + 28))?, model[other][8]);
            assert!(matches!(memory.read(endpoint, region.here(82)), Err(Error::OutOfRange(_))));
            memory.free_mapped(endpoint, region)?;

            let wide = memory.allocate_mapped::<[u8; 3]>(endpoint, 4)?;
            memory.write(endpoint, wide.at(other, 2), [1, 2, 3])?;
            assert_eq!(memory.wait_until(endpoint, wide.here(2), |it| it[0] > 0)?, [1, 2, 3]);
            assert!(matches!(
                memory.swap(endpoint, wide.at(other, 2), [0; 3]),
                Err(Error::InvalidArgument(_))
            ));
            assert!(matches!(
                memory.allocate_mapped::<u8>(endpoint, 1 << 60),
                Err(Error::CannotAllocate)
            ));
            Ok(())
        });
    }
}

#[test]
fn copies_of_a_replicated_region_are_merged_by_owner_or_by_an_operation() {
    run(0, 4, |endpoint, job, memory, _| {
        let mut copy = memory.allocate_replicated::<usize>(endpoint, 6)?;
        copy.fill(job.rank());
        copy.merge_by_owner(endpoint)?;
        assert_eq!(copy[..], [0, 0, 1, 1, 2, 3]);
        assert!(copy.set_owners(&[6]).is_err() && copy.set_owners(&[1; 4]).is_err());
        copy.set_owners(&[1, 0, 5, 0])?;
        let own = copy.owned();
        copy[own].fill(10 + job.rank());
        copy.merge_by(endpoint, amcell::job::op::sum)?;
        assert_eq!(copy[..], [10, 12, 15, 15, 18, 21]);
        assert!(
            memory
                .allocate_replicated::<u8>(endpoint, job.rank())
                .unwrap_err()
                .to_string()
                .contains("disagree")
        );
        Ok(())
    });
}

#[test]
fn every_kind_of_barrier_completes_every_kind_of_access() {
    for seed in crate::rig::seeds(0..8) {
        run(seed, 4 + seed as usize % 3, |endpoint, job, memory, seed| {
            let region = memory.allocate::<u64>(endpoint, 5)?;
            let counted = memory.with_counter(endpoint)?;
            let team = job.split(endpoint, 0, -(job.rank() as i64))?;
            // No round of a barrier has a message for the rank before.
            let owner = (job.rank() + job.size() - 1) % job.size();
            let mut rng = fastrand::Rng::with_seed(seed << 8 | job.rank() as u64);
            for round in 1..=30 {
                memory.put(endpoint, region.at(owner, 0), round)?;
                counted.put(endpoint, region.at(owner, 1), round)?;
                memory.get(endpoint, region.here(2), region.at(owner, 0))?;
                memory.accumulate(endpoint, region.at(owner, 3), 1)?;
                memory.store(endpoint, region.at(owner, 4), round)?;
                let members = if round % 2 == 0 { *job } else { team };
                match rng.u8(..3) {
                    0 => members.start_barrier(endpoint)?.wait(endpoint)?,
                    1 if members == *job => memory.barrier(endpoint)?,
                    _ => members.barrier(endpoint)?,
                }
                assert_eq!(region.local(endpoint)?, [round; 5], "seed {seed}");
                job.barrier(endpoint)?;
            }
            Ok(())
        });
    }
}

#[test]
fn a_teams_barrier_completes_accesses_to_a_rank_outside_it() {
    for seed in crate::rig::seeds(0..8) {
        run(seed, 3, |endpoint, job, memory, _| {
            let region = memory.allocate::<u64>(endpoint, 1)?;
            let team = job.split(endpoint, u64::from(job.rank() == 2), 0)?;
            for round in 1..=30 {
                if job.rank() == 0 {
                    memory.put(endpoint, region.at(2, 0), round)?;
                }
                team.barrier(endpoint)?;
                if job.rank() == 1 {
                    assert_eq!(memory.read(endpoint, region.at(2, 0))?, round);
                }
                team.barrier(endpoint)?;
            }
            Ok(())
        });
    }
}

#[test]
fn a_started_barrier_moves_in_any_poll_and_waits_for_no_later_access() {
    let network = Network::new(1, Faults::none().latency(millis(1)));
    let ends = Job::simulate(&network, 4, Memory::install, |mut endpoint, job, memory| {
        let region = memory.allocate::<u64>(&mut endpoint, 1)?;
        let at = region.at((job.rank() + 3) % 4, 0);
        memory.put(&mut endpoint, at, 1)?;
        let entered = endpoint.now();
        let barrier = job.start_barrier(&mut endpoint)?;
        assert_eq!(endpoint.now(), entered);
        while !barrier.is_done(&endpoint) {
            assert!(endpoint.now() < entered + millis(20));
            memory.put(&mut endpoint, at, 1)?;
            endpoint.poll_for(millis(1) / 4)?;
        }
        barrier.wait(&mut endpoint)?;
        Ok::<_, Error>(job.finish(endpoint)?)
    });
    ends.unwrap().into_iter().for_each(Result::unwrap);
}

#[test]
fn a_barrier_sends_one_more_request_for_each_owner_with_an_open_access() {
    run(1, 4, |endpoint, job, memory, _| {
        let region = memory.allocate::<u64>(endpoint, 1)?;
        let next = (job.rank() + 1) % 4;
        let requests_of_barrier = |endpoint: &mut Endpoint| {
            let before = endpoint.requests_sent();
            job.barrier(endpoint).unwrap();
            endpoint.requests_sent() - before
        };
        // Four ranks need two rounds.
        assert_eq!(requests_of_barrier(endpoint), 2);
        memory.write(endpoint, region.at(next, 0), 1)?;
        assert_eq!(requests_of_barrier(endpoint), 2);
        memory.get(endpoint, region.here(0), region.at(next, 0))?;
        assert_eq!(requests_of_barrier(endpoint), 2);
        memory.put(endpoint, region.at(next, 0), 1)?;
        memory.put(endpoint, region.at(next, 0), 2)?;
        assert_eq!(requests_of_barrier(endpoint), 3);
        assert_eq!(requests_of_barrier(endpoint), 2);
        Ok(())
    });
}

#[test]
fn a_put_that_is_refused_fails_the_next_barrier_or_finish() {
    type Ending = fn(Endpoint, Job, Memory) -> bool;
    let endings: [Ending; 4] = [
        |mut endpoint, job, memory| {
            let outcome = memory.barrier(&mut endpoint);
            job.finish(endpoint).unwrap();
            outcome.is_ok()
        },
        |mut endpoint, job, _| {
            let outcome = job.barrier(&mut endpoint);
            job.finish(endpoint).unwrap();
            outcome.is_ok()
        },
        |mut endpoint, job, _| {
            let outcome = job.start_barrier(&mut endpoint).unwrap().wait(&mut endpoint);
            job.finish(endpoint).unwrap();
            outcome.is_ok()
        },
        |endpoint, job, _| job.finish(endpoint).is_ok(),
    ];
    // The owner has no memory for such a put, as its elements cannot land in place.
    let install = |builder: &mut amcell::Builder| {
        Memory::install(builder.max_message_bytes(100_000).max_reassembly_bytes(50_000))
    };
    for ending in endings {
        for is_counted in [false, true] {
            let network = Network::new(1, Faults::none().latency(millis(1)));
            let ends = Job::simulate(&network, 5, install, move |mut endpoint, job, memory| {
                let values = memory.allocate::<u128>(&mut endpoint, 5 * 6000)?;
                let at = values.at(0, job.rank() * 6000);
                let handle = if is_counted { memory.with_counter(&mut endpoint)? } else { memory };
                handle.put_slice(&mut endpoint, at, &[1; 6000])?;
                idle(&mut endpoint, millis(1000));
                let has_arrived = memory.read(&mut endpoint, at)? == 1;
                assert_eq!(ending(endpoint, job, memory), has_arrived);
                Ok::<_, Error>(has_arrived)
            });
            let arrivals = Vec::from_iter(ends.unwrap().into_iter().map(Result::unwrap));
            assert!(arrivals.contains(&false));
        }
    }
}

#[test]
fn a_get_may_overlap_its_own_destination() {
    for seed in 0..2 {
        run(seed, 1, |endpoint, _, memory, _| {
            const COUNT: usize = 100_000;
            let region = memory.allocate::<usize>(endpoint, COUNT + 1)?;
            region.local_mut(endpoint)?.copy_from_slice(&Vec::from_iter(0..=COUNT));
            memory.get_slice(endpoint, region.here(1), region.here(0), COUNT)?;
            memory.sync(endpoint)?;
            assert!(region.local(endpoint)?[1..].iter().copied().eq(0..COUNT));

            let backwards = Vec::from_iter((0..COUNT).rev());
            memory.get_indexed(endpoint, region.here(1), region.here(1), &backwards)?;
            memory.sync(endpoint)?;
            assert!(region.local(endpoint)?[1..] == backwards);
            Ok(())
        });
    }
}

#[test]
#[allow(unsafe_code)]
fn exposed_memory_is_accessed_as_a_region_and_a_constant_part_refuses_every_change() {
    use amcell::splitc::Atomic;

    let network = Network::new(1, Faults::hostile());
    let ranks = Job::simulate(&network, 2, Memory::install, |mut endpoint, job, memory| {
        let mut own = [vec![5_u64; 50_000], vec![9; 2]];
        let [open, constant] = own.each_mut().map(|part| &raw mut part[..]);
        // SAFETY: the vectors are not touched again until the endpoint has gone.
        let (open, constant) = unsafe {
            (
                memory.expose(&mut endpoint, open, true)?,
                memory.expose(&mut endpoint, constant, false)?,
            )
        };
        job.barrier(&mut endpoint)?;
        let (other, mut old, mut all) = (1 - job.rank(), 0, vec![0; 50_000]);
        memory.put_slice(&mut endpoint, open.at(other, 1), &[6; 49_999])?;
        // SAFETY: both outlast the wait below.
        unsafe {
            memory.start_atomic(
                &mut endpoint,
                open.at(other, 0),
                Atomic::CompareAndSwap([5, 4]),
                &raw mut old,
            )?;
            memory.start_get(&mut endpoint, &raw mut all[..], open.at(other, 0))?;
            memory.start_atomic(
                &mut endpoint,
                open.at(other, 0),
                Atomic::Or(3),
                std::ptr::null_mut(),
            )?;
        }
        let mark = memory.mark(&mut endpoint, other)?.unwrap();
        endpoint.poll_until(|context| mark.is_reached(context).unwrap())?;
        assert!(memory.mark(&mut endpoint, other)?.is_none());
        assert!((old, all[0]) == (5, 4) && all[1..] == [6; 49_999]);
        for rank in 0..2 {
            assert!(memory.write(&mut endpoint, constant.at(rank, 0), 1).is_err());
            assert!(memory.write_slice(&mut endpoint, constant.at(rank, 0), &[1, 1]).is_err());
            assert_eq!(memory.read(&mut endpoint, constant.at(rank, 1))?, 9);
        }
        job.finish(endpoint)?;
        assert!(own[0][..2] == [7, 6] && own[1] == [9, 9]);
        Ok::<(), amcell::splitc::Error>(())
    });
    ranks.unwrap().into_iter().for_each(Result::unwrap);
}
