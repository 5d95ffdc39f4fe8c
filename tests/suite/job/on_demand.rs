//! Jobs that are too large for every rank to be connected to every other.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use amcell::job::{Error, Job, Match, op};
use amcell::sim::{Faults, Network};
use amcell::{Builder, Endpoint};

use crate::rig::{idle, millis, seeds};

/// Runs `body` at each rank. No endpoint is dropped before all have returned, so no rank is lost by leaving.
fn run<R: Send + 'static>(
    network: &Arc<Network>,
    size: usize,
    body: impl Fn(&mut Endpoint, Job, &Network) -> R + Send + Sync + 'static,
) -> Vec<R> {
    let (hosts, shared) =
        (Vec::from_iter((0..size).map(|rank| rank as u16 / 3)), Arc::clone(network));
    let install = |builder: &mut Builder| _ = builder.encrypt(false);
    let body = move |mut endpoint, job, ()| (body(&mut endpoint, job, &shared), endpoint);
    let ends = Job::simulate_on_hosts(network, &hosts, install, body).unwrap();
    ends.iter().for_each(|(_, endpoint)| network.kill(endpoint.local_addr()));
    ends.into_iter().map(|(outcome, _)| outcome).collect()
}

fn lossy(seed: u64) -> Arc<Network> {
    Arc::new(Network::new(seed, Faults::none().loss(0.01)))
}

#[test]
fn a_rank_connects_only_to_those_that_it_talks_to() {
    let counts = run(&lossy(1), 200, |endpoint, job, _| {
        let (joined, [rank, size]) = (endpoint.peers().count(), [job.rank(), job.size()]);
        let (ours, mut theirs) = ([rank], [0]);
        let [to, from] = [(rank + 77) % size, (rank + size - 77) % size];
        job.send_receive_into(endpoint, 0, (to, &ours[..]), (from, &mut theirs[..])).unwrap();
        assert_eq!(theirs, [from]);
        assert_eq!(job.all_reduce_one(endpoint, 1, op::sum).unwrap(), size);
        // Ranks that wait while others are in `quiesce` look whether they are stranded.
        idle(endpoint, millis(if rank % 50 == 0 { 3000 } else { 0 }));
        job.barrier(endpoint).unwrap();
        job.quiesce(endpoint).unwrap();
        (joined, endpoint.peers().count())
    });
    assert!(counts.iter().all(|&(joined, last)| joined <= 12 && last <= 22), "{counts:?}");
}

#[test]
fn a_loss_reaches_ranks_that_never_talked_to_the_lost_one_past_those_that_compute() {
    for seed in seeds(0..4) {
        let victim = [0, 63, 32, 17][seed as usize % 4];
        let heard = run(&lossy(seed), 64, move |endpoint, job, network| {
            if job.rank() == victim {
                network.sleep(millis(100)).unwrap();
                network.kill(endpoint.local_addr());
            } else if job.rank() % 4 == 2 {
                network.sleep(millis(20_000)).unwrap();
            } else {
                let error = job.receive::<u8>(endpoint, Match::Any, 0).unwrap_err();
                assert!(matches!(error, Error::RankLost { rank, .. } if rank == victim), "{error}");
                let at = network.elapsed();
                idle(endpoint, millis(3000));
                return Some(at);
            }
            None
        });
        let [first, last] = [heard.iter().flatten().min(), heard.iter().flatten().max()];
        assert!(*last.unwrap() - *first.unwrap() < millis(2000), "seed {seed}: {heard:?}");
    }
}

#[test]
fn a_message_that_a_rank_has_sent_before_it_left_is_received_whatever_is_said_of_it() {
    let network = lossy(1);
    let shared = Arc::clone(&network);
    let body = move |mut endpoint: Endpoint, job: Job, ()| match job.rank() {
        5 => (0..3000).for_each(|number| job.send(&mut endpoint, 10, 0, &[number]).unwrap()),
        10 => {
            shared.sleep(millis(500)).unwrap();
            (0..3000).for_each(|number| {
                assert_eq!(job.receive::<i32>(&mut endpoint, 5, 0).unwrap().0, [number])
            });
            let last = job.receive::<i32>(&mut endpoint, 5, 0);
            assert!(matches!(last, Err(Error::RankLost { rank: 5, .. })));
        }
        _ => idle(&mut endpoint, millis(5000)),
    };
    Job::simulate(&network, 12, |_| {}, body).unwrap();
}

#[test]
fn one_ranks_mistake_fails_a_collective_at_all() {
    let errors = run(&lossy(1), 70, |endpoint, job, network| {
        if job.rank() % 9 == 4 {
            network.sleep(millis(1000)).unwrap();
        }
        let error = job.broadcast(endpoint, usize::from(job.rank() == 41), &mut [0]).unwrap_err();
        error.to_string()
    });
    assert!(
        errors.iter().all(|error| error.contains("rank 41 called broadcast (root 1")),
        "{errors:?}"
    );
}

#[test]
fn a_hang_is_reported_once_and_only_one_rank_connects_to_all() {
    const SIZE: usize = 300;
    // The ranks that would ask first may all be computing.
    for computing in [0, 128] {
        let reports = Arc::new(Mutex::new(Vec::new()));
        let kept = Arc::clone(&reports);
        let counts = run(&lossy(2), SIZE, move |endpoint, job, network| {
            let kept = Arc::clone(&kept);
            job.set_hang_timeout(endpoint, Some(millis(10_000))).unwrap();
            job.on_hang_report(endpoint, move |text| kept.lock().unwrap().push(text.to_owned()))
                .unwrap();
            if job.rank() < computing {
                network.sleep(millis(19_500)).unwrap();
            } else {
                let end = endpoint.now() + millis(19_500);
                endpoint.wake_at(end);
                job.wait_until(endpoint, "a test", None, |it| Ok::<_, Error>(it.now() >= end))
                    .unwrap();
            }
            endpoint.peers().count()
        });
        let reports = reports.lock().unwrap();
        assert_eq!(reports.len(), 1, "{reports:?}");
        assert!(reports[0].contains(&format!("ranks {computing}-299: in a test")), "{reports:?}");
        assert_eq!(counts.iter().filter(|&&count| count > SIZE / 2).count(), 1, "{counts:?}");
    }
}

#[test]
fn a_wait_that_nothing_can_end_is_found_in_a_large_job() {
    let network = lossy(3);
    let body = |mut endpoint: Endpoint, job: Job, ()| match job.rank() {
        40 => job.receive::<u8>(&mut endpoint, 7, 0).map(drop),
        _ => job.finish(endpoint),
    };
    let ends = Job::simulate(&network, 80, |_| {}, body).unwrap();
    assert!(matches!(ends[40], Err(Error::Stranded)) && ends.iter().all(Result::is_err));
    assert!(network.elapsed() < Duration::from_secs(30));
}

#[test]
fn a_job_has_room_for_all_its_ranks_whatever_the_limit_on_peers() {
    let install = |builder: &mut Builder| _ = builder.max_peers(2);
    let ends = Job::simulate(&lossy(4), 20, install, |mut endpoint, job, ()| {
        assert_eq!(
            job.all_to_all(&mut endpoint, &vec![vec![job.rank()]; 20])?.concat(),
            Vec::from_iter(0..20)
        );
        job.finish(endpoint)
    });
    ends.unwrap().into_iter().for_each(Result::unwrap);
}

#[test]
fn a_connection_that_the_program_has_made_carries_the_jobs_messages_both_ways() {
    let addresses = Mutex::new([None; 2]);
    run(&lossy(5), 12, move |endpoint, job, _| {
        let place = [5, 10].iter().position(|&rank| rank == job.rank());
        place.inspect(|&place| addresses.lock().unwrap()[place] = Some(endpoint.local_addr()));
        idle(endpoint, millis(10));
        let [first, second] = *addresses.lock().unwrap();
        if job.rank() == 5 {
            endpoint.connect(second.unwrap()).unwrap();
            job.send(endpoint, 10, 0, &[1_u8]).unwrap();
        } else if job.rank() == 10 {
            assert_eq!(job.receive::<u8>(endpoint, Match::Any, 0).unwrap().1.from, 5);
            assert_eq!(endpoint.peer_addr(job.peer(endpoint, 5).unwrap()), first);
        }
        job.quiesce(endpoint).unwrap();
    });
}

#[test]
fn an_access_to_a_lost_rank_disturbs_none_to_the_rank_that_has_its_peers_place() {
    use amcell::splitc::Memory;
    let network = lossy(6);
    let shared = Arc::clone(&network);
    let body = move |mut endpoint: Endpoint, job: Job, memory: Memory| {
        let region = memory.allocate::<u64>(&mut endpoint, 1).unwrap();
        job.quiesce(&mut endpoint).unwrap();
        match job.rank() {
            0 => {
                endpoint.poll_until(|context| job.check_ranks(context).is_err()).unwrap();
                idle(&mut endpoint, millis(2000));
                for _ in 0..2 {
                    assert_eq!(memory.read(&mut endpoint, region.at(11, 0)).unwrap(), 0);
                    assert!(memory.read(&mut endpoint, region.at(1, 0)).is_err());
                }
            }
            1 => shared.sleep(millis(100)).map(|()| shared.kill(endpoint.local_addr())).unwrap(),
            _ => idle(&mut endpoint, millis(10_000)),
        }
    };
    Job::simulate(&network, 32, Memory::install, body).unwrap();
}

#[test]
fn a_probe_notices_the_loss_of_its_sender_while_all_others_compute() {
    run(&lossy(7), 12, |endpoint, job, network| match job.rank() {
        5 => network.kill(endpoint.local_addr()),
        10 => {
            assert!(matches!(job.probe(endpoint, 5, 0), Err(Error::RankLost { rank: 5, .. })));
            assert!(network.elapsed() < millis(5000));
        }
        _ => network.sleep(millis(20_000)).unwrap(),
    });
}
