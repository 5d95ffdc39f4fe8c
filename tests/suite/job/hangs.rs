//! What a job that is stuck says, and waits that nothing can end.

use std::sync::{Arc, Mutex};

use amcell::job::{Error, Job, Match};
use amcell::sim::{Faults, Network};
use amcell::splitc::{self, Lock, Memory};
use amcell::{Builder, Endpoint, RequestId};

use crate::rig::{idle, millis};

type Body = fn(&mut Endpoint, Job, Memory, &Network);

/// The reports of a job whose last rank is killed after a minute, which ends any deadlock.
fn reports(size: usize, body: Body) -> Vec<String> {
    let (network, reports) =
        (Arc::new(Network::new(1, Faults::none().loss(0.01))), Arc::new(Mutex::new(Vec::new())));
    let (shared, kept) = (Arc::clone(&network), Arc::clone(&reports));
    let ends = Job::simulate(&network, size, Memory::install, move |mut endpoint, job, memory| {
        let (kept, network, address) =
            (Arc::clone(&kept), Arc::clone(&shared), endpoint.local_addr());
        job.set_hang_timeout(&mut endpoint, Some(millis(5000))).unwrap();
        job.on_hang_report(&mut endpoint, move |text| kept.lock().unwrap().push(text.to_owned()))
            .unwrap();
        if job.rank() + 1 == size {
            shared.spawn(move || network.sleep(millis(60_000)).map(|()| network.kill(address)));
        }
        body(&mut endpoint, job, memory, &shared);
    });
    ends.unwrap();
    let reports = reports.lock().unwrap().clone();
    network.sleep(millis(60_000)).unwrap();
    reports
}

/// Fills in the place of each line of this file that has one of `marks` as its comment.
fn expected(lines: &str, marks: &[&str]) -> String {
    let place = |mark| {
        include_str!("hangs.rs").lines().position(|it| it.ends_with(&format!("// {mark}"))).unwrap()
            + 1
    };
    let lines = marks.iter().fold(lines.to_owned(), |it, mark| {
        it.replacen('@', &format!("at {}:{}", file!(), place(mark)), 1)
    });
    format!("no rank has moved on for 5s:\n{lines}")
}

#[test]
fn a_ring_of_long_sends_is_reported_once_and_folded() {
    let reports = reports(4, |it, job, _, _| {
        _ = job.send(it, (job.rank() + 1) % 4, 7, &[0_u8; 20_000]); // ring
    });
    assert_eq!(
        reports,
        [expected(
            "  ranks 0-3: in send with tag 7 @, for ranks 1, 2, 3, 0 respectively\n",
            &["ring"]
        )]
    );
}

#[test]
fn a_lock_that_is_held_across_a_barrier_is_reported() {
    let reports = reports(3, |it, job, memory, _| {
        idle(it, millis(100) * job.rank() as u32);
        if memory.lock(it, Lock::new(0, 0)).is_ok() {
            _ = memory.barrier(it); // holder
        }
    });
    let lock = "if memory.lock(it, Lock::new(0, 0)).is_ok() {";
    let line = include_str!("hangs.rs").lines().position(|it| it.trim() == lock).unwrap() + 1;
    let lines =
        format!("  rank 0: in barrier @, for rank 2\n  ranks 1-2: in lock at {}:{line}\n", file!());
    assert_eq!(reports, [expected(&lines, &["holder"])]);
}

#[test]
fn a_send_that_waits_for_its_window_is_reported_at_the_programs_line() {
    let reports = reports(2, |it, job, _, network| {
        if job.rank() == 1 {
            return drop(network.sleep(millis(30_000)));
        }
        let peer = job.peer(it, 1).unwrap();
        while it.batch(peer, RequestId::<u8>::named("note"), 0).is_ok() {} // window
    });
    assert_eq!(reports, [expected("  rank 0: in a poll @\n  rank 1: computing\n", &["window"])]);
}

#[test]
fn an_access_that_waits_for_a_rank_which_is_cut_off_is_reported_with_that() {
    let reports = reports(2, |it, job, memory, network| {
        let region = memory.allocate::<u64>(it, 1).unwrap();
        if job.rank() == 1 {
            idle(it, millis(100));
            network.set_isolated(it.local_addr(), true);
            return drop(network.sleep(millis(61_000)));
        }
        while memory.put(it, region.at(1, 0), 7).is_ok() {}
    });
    let lines = "  rank 0: in an access to another rank's memory\n  rank 1: silent; stopped, or UDP to it is dropped\n";
    assert_eq!(reports, [expected(lines, &[])]);
}

#[test]
fn a_rank_that_computes_is_told_from_those_that_wait() {
    let reports = reports(4, |it, job, _, network| match job.rank() {
        0 => network.sleep(millis(70_000)).unwrap(),
        1 => _ = it.poll_until(|cx| job.check_ranks(cx).is_err()), // polling
        _ => _ = job.receive::<u8>(it, Match::Any, Match::Any),    // receiving
    });
    let lines = "  rank 0: computing\n  rank 1: in a poll @\n  ranks 2-3: in receive @\n";
    assert_eq!(reports, [expected(lines, &["polling", "receiving"])]);
}

#[test]
fn a_threads_wait_is_still_reported_after_those_of_other_threads_have_ended() {
    let reports = reports(2, |it, job, _, _| {
        job.barrier(it).unwrap();
        job.start_waiting(it, "a long wait");
        job.start_waiting(it, "a short wait");
        job.stop_waiting(it, "a short wait");
        _ = it.poll_until(|context| job.check_ranks(context).is_err());
    });
    assert_eq!(reports, [expected("  ranks 0-1: in a long wait\n", &[])]);
}

#[test]
fn a_job_in_which_any_rank_moves_on_reports_nothing() {
    let reports = reports(3, |it, job, _, _| {
        for _ in 0..if job.rank() > 0 { 40 } else { 0 } {
            let other = 3 - job.rank();
            idle(it, millis(1000 * job.rank() as u64 - 1000));
            job.send_receive_into(it, 0, (other, &[0]), (other, &mut [0])).unwrap();
        }
        job.quiesce(it).unwrap();
    });
    assert!(reports.is_empty(), "{reports:?}");
}

#[test]
fn a_wait_fails_once_all_others_are_in_finish_and_no_request_is_left() {
    const HOP: RequestId<u32> = RequestId::named("hop");
    type Wait = fn(&mut Endpoint, Job, Memory, splitc::GlobalPtr<u8>) -> splitc::Result<()>;
    let waits: [Wait; 3] = [
        |it, _, memory, at| memory.wait_until(it, at, |value| value > 0).map(drop),
        |it, _, memory, _| memory.store_sync(it, 1),
        |it, job, _, _| Ok(job.receive_into(it, 0, 0, &mut [0]).map(drop)?),
    ];
    let install = |builder: &mut Builder| {
        let hops = builder.state(0);
        builder.on_request_with(HOP, hops, |hops, mut request, left| {
            let job = Job::of(&request).unwrap();
            let next =
                job.peer(&request, [1, 3, 0, 0][job.rank()] + usize::from(left == 1)).unwrap();
            *hops += 1;
            left.checked_sub(1).inspect(|&left| request.post(next, HOP, left).unwrap());
        });
        (Memory::install(builder), hops)
    };
    for wait in waits {
        let network = Network::new(1, Faults::none().latency(millis(10)));
        let outcomes =
            Job::simulate(&network, 4, install, move |mut endpoint, job, (memory, hops)| {
                let flag = memory.allocate(&mut endpoint, 1)?.here(0);
                if job.rank() == 2 {
                    // The others' handlers pass a request round for three seconds, and then to this rank.
                    let first = job.peer(&endpoint, 0)?;
                    endpoint.post(first, HOP, 301)?;
                    job.wait_until(&mut endpoint, "hops", None, |context| {
                        Ok::<_, Error>(context[hops] > 0)
                    })?;
                    let outcome = wait(&mut endpoint, job, memory, flag);
                    assert!(
                        matches!(outcome, Err(splitc::Error::Job(Error::Stranded))),
                        "{outcome:?}"
                    );
                }
                Ok::<_, splitc::Error>(job.finish(endpoint)?)
            });
        outcomes.unwrap().into_iter().for_each(Result::unwrap);
        assert!(network.elapsed() < millis(6000));
    }
}
