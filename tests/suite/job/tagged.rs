//! Tagged messages on the hostile simulated network.

use amcell::job::{Error, Job, Match, Result};
use amcell::sim::{Faults, Network};
use amcell::{Builder, Endpoint};

use crate::rig::{idle, millis};

fn run(seed: u64, size: usize, body: fn(&mut Endpoint, Job) -> Result<()>) {
    let install = |builder: &mut Builder| {
        _ = builder.max_message_bytes([1 << 20, 300, 40][seed as usize % 3])
    };
    let outcomes = Job::simulate(
        &Network::new(seed, Faults::hostile()),
        size,
        install,
        move |mut endpoint, job, ()| {
            body(&mut endpoint, job).unwrap();
            job.finish(endpoint)
        },
    );
    outcomes.unwrap().into_iter().for_each(Result::unwrap);
}

/// The tag and the values of a rank's message with this number.
fn letter(rank: usize, number: usize) -> (u32, Vec<u32>) {
    let mut rng = fastrand::Rng::with_seed((rank * 1000 + number) as u64);
    (rng.u32(..3), vec![number as u32; [0, 1, 100, 5000][rng.usize(..4)]])
}

fn or_any<T>(only: Option<T>) -> Match<T> {
    only.map_or(Match::Any, Match::Only)
}

#[test]
fn a_receive_takes_the_first_message_that_matches_whatever_its_length() {
    const COUNT: usize = 40;
    for seed in 0..6 {
        run(seed, 3, |endpoint, job| {
            let mut sends = Vec::new();
            for (number, to) in (0..COUNT).flat_map(|number| (0..3).map(move |to| (number, to))) {
                let (tag, values) = letter(job.rank(), number);
                sends.push((number, job.start_send(endpoint, to, tag, values)?));
            }
            let mut left = Vec::from_iter(
                (0..3).map(|from| Vec::from_iter((0..COUNT).map(|it| letter(from, it)))),
            );
            let (mut rng, mut room) = (fastrand::Rng::with_seed(job.rank() as u64), vec![0; 5000]);
            while let Some(sender) =
                rng.choice(Vec::from_iter((0..3).filter(|&it| !left[it].is_empty())))
            {
                let tag = left[sender][rng.usize(..left[sender].len())].0;
                let (from, tag) = (rng.bool().then_some(sender), rng.bool().then_some(tag));
                let (sender, wanted) = (or_any(from), or_any(tag));
                let probed =
                    if rng.bool() { Some(job.probe(endpoint, sender, wanted)?) } else { None };
                let (values, envelope) = if rng.bool() {
                    job.receive(endpoint, sender, wanted)?
                } else {
                    job.receive_into(endpoint, sender, wanted, &mut room)
                        .map(|it| (room[..it.count].to_vec(), it))?
                };
                assert!(
                    probed.is_none_or(|it| it == envelope)
                        && from.is_none_or(|it| it == envelope.from)
                );
                let first =
                    left[envelope.from].iter().position(|it| tag.is_none_or(|tag| tag == it.0));
                assert!(left[envelope.from].remove(first.unwrap()) == (envelope.tag, values));
            }
            for (number, send) in sends {
                assert!(send.wait(endpoint)? == letter(job.rank(), number).1);
            }
            assert_eq!(job.try_probe(endpoint, Match::Any, Match::Any)?, None);
            Ok(())
        });
    }
}

#[test]
fn a_message_goes_to_the_first_receive_that_matches_in_its_own_team() {
    run(0, 4, |endpoint, job| {
        let team = job.split(endpoint, job.rank() as u64 % 2, -(job.rank() as i64))?;
        let other = 1 - team.rank();
        let in_job = job.start_receive::<u8>(endpoint, Match::Any, Match::Any, Vec::new())?;
        let patterns = [(Some(other), Some(9)), (None, None), (None, Some(1)), (Some(other), None)];
        let receives = patterns.map(|(from, tag)| {
            team.start_receive::<u8>(endpoint, or_any(from), or_any(tag), vec![0; 9]).unwrap()
        });
        job.barrier(endpoint)?;
        [1, 1, 1, 9]
            .into_iter()
            .zip(0_u8..)
            .try_for_each(|(tag, value)| team.send(endpoint, other, tag, &[value]))?;
        assert_eq!(receives.map(|it| it.wait(endpoint).unwrap().0), [[3], [0], [1], [2]]);
        assert!(!in_job.is_done(endpoint));
        job.send(endpoint, job.rank(), 0, &[7_u8])?;
        assert_eq!(in_job.wait(endpoint)?.1.from, job.rank());
        job.barrier(endpoint)?;

        let (next, previous, mut into) =
            ((job.rank() + 1) % 4, (job.rank() + 3) % 4, vec![0; 100_000]);
        job.send_receive_into(
            endpoint,
            5,
            (next, &vec![job.rank(); 100_000]),
            (previous, &mut into),
        )?;
        assert!(into.iter().all(|&it| it == previous));

        let (next, previous) =
            (Some(job.rank() + 1).filter(|&it| it < 4), job.rank().checked_sub(1));
        let got =
            job.send_receive_into(endpoint, 6, (next, &[job.rank()]), (previous, &mut into))?;
        assert_eq!(got.map(|it| (it.from, into[0])), previous.zip(previous));
        Ok(())
    });
}

#[test]
fn a_receive_that_does_not_fit_says_why_and_loses_nothing() {
    run(0, 2, |endpoint, job| {
        for count in [3, 30_000] {
            if job.rank() == 0 {
                idle(endpoint, millis(500));
                job.send(endpoint, 1, 4, &vec![1.5; count])?;
                continue;
            }
            let short = job.receive_into(endpoint, 0, 4, &mut [0.0; 2]).unwrap_err().to_string();
            assert!(short.contains(&format!(
                "rank 0 sent {count} x f64 with tag 4, and the receive has room for 2"
            )));
            assert!(
                job.receive::<u64>(endpoint, 0, 4).unwrap_err().to_string().contains("takes u64")
            );
            assert!(job.receive::<f64>(endpoint, 0, 4)?.0 == vec![1.5; count]);
        }
        assert!(matches!(job.send(endpoint, 2, 0, &[0]), Err(Error::NoSuchRank { .. })));
        Ok(())
    });
}

#[test]
fn only_a_bounded_amount_goes_before_its_receives() {
    run(0, 2, |endpoint, job| {
        for _ in 0..2 {
            if job.rank() == 1 {
                job.barrier(endpoint)?;
                (0..300).try_for_each(|_| {
                    job.receive_into(endpoint, 0, 0, &mut [0_u8; 10_000]).map(drop)
                })?;
                job.receive::<u8>(endpoint, 0, 1)?;
            } else {
                let long = job.start_send(endpoint, 1, 1, vec![0_u8; 20_000])?;
                let sends = Vec::from_iter(
                    (0..300).map(|_| job.start_send(endpoint, 1, 0, vec![0_u8; 10_000]).unwrap()),
                );
                idle(endpoint, millis(2000));
                let gone = sends.iter().filter(|send| send.is_done(endpoint)).count();
                assert!((70..105).contains(&gone) && !long.is_done(endpoint), "{gone}");
                job.barrier(endpoint)?;
                long.wait(endpoint)?;
            }
            job.quiesce(endpoint)?;
        }
        Ok(())
    });
}

#[test]
fn a_lost_rank_fails_the_calls_that_need_it_and_its_messages_stay() {
    let errors = Job::simulate(
        &Network::new(1, Faults::hostile()),
        5,
        |_| {},
        |mut endpoint, job, ()| {
            let it = &mut endpoint;
            let outcome = match job.rank() {
                0 => {
                    return job
                        .send(it, 4, 1, &[9_u8])
                        .map(|()| idle(it, millis(1000)))
                        .err()
                        .map(|it| (it.to_string(), None));
                }
                1 => job.send(it, 0, 0, &[0_u8; 20_000]),
                2 => job.receive_into(it, Match::Any, Match::Any, &mut [0]).map(drop),
                3 => job
                    .start_receive::<u8>(it, 0, 0, Vec::new())
                    .and_then(|receive| receive.wait(it))
                    .map(drop),
                _ => {
                    assert!(
                        job.probe(it, 0, 2).is_err()
                            && job.receive::<u8>(it, 0, Match::Any).unwrap().0 == [9]
                    );
                    job.receive::<u8>(it, 0, Match::Any).map(drop)
                }
            };
            Some((outcome.unwrap_err().to_string(), Some(endpoint)))
        },
    );
    assert_eq!(
        errors.unwrap().iter().flatten().filter(|it| it.0.contains("rank 0 has gone")).count(),
        4
    );
}

#[test]
fn finish_names_a_message_that_nobody_has_received() {
    for seed in crate::rig::seeds(0..12) {
        let body = move |mut endpoint: Endpoint, job: Job, ()| {
            // The team counts ranks backwards, and the error counts them as the job does.
            let team = job.split(&mut endpoint, 0, -(job.rank() as i64))?;
            if job.rank() == 3 {
                // The receiver is in `finish` already, or comes to it long after the message.
                idle(&mut endpoint, millis(seed % 3 * 1000));
                let length = if seed % 2 == 0 { 1 } else { 100_000 };
                drop(team.start_send(&mut endpoint, 2, 77, vec![0_u8; length])?);
            } else if job.rank() == 1 {
                idle(&mut endpoint, millis(1000));
            }
            job.finish(endpoint)
        };
        let outcomes = Job::simulate(&Network::new(seed, Faults::hostile()), 4, |_| {}, body);
        for outcome in outcomes.unwrap() {
            let error = outcome.unwrap_err().to_string();
            assert!(error.contains("rank 3 sent rank 1 a message with tag 77"), "{error}");
        }
    }
}

#[test]
fn a_long_send_fails_once_its_receiver_is_in_finish() {
    for delay in [0, 1000] {
        let body = move |mut endpoint: Endpoint, job: Job, ()| {
            if job.rank() == 0 {
                idle(&mut endpoint, millis(delay));
                return job.finish(endpoint);
            }
            idle(&mut endpoint, millis(500));
            job.send(&mut endpoint, 0, 77, &[0_u8; 100_000])
        };
        let outcomes = Job::simulate(&Network::new(1, Faults::hostile()), 2, |_| {}, body);
        for outcome in outcomes.unwrap() {
            let error = outcome.unwrap_err().to_string();
            assert!(error.contains("rank 1 sent rank 0 a message with tag 77"), "{error}");
        }
    }
}

#[test]
fn a_receive_that_was_started_before_finish_takes_its_message() {
    run(0, 2, |endpoint, job| {
        if job.rank() == 0 {
            drop(job.start_receive::<u8>(endpoint, 1, 5, Vec::new())?);
            return Ok(());
        }
        idle(endpoint, millis(1000));
        job.send(endpoint, 0, 5, &[0_u8; 100_000])
    });
}
