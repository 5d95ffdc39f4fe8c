//! `amcell run`, and joining a job under each kind of launcher.
#![cfg(feature = "cli")]

mod joining;
mod launcher;

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Output, Stdio};

use amcell::Endpoint;
use amcell::job::{Job, LauncherHold, op};
use amcell::splitc::Memory;

fn run(options: &str, command: &[&str]) -> Command {
    let mut launcher = Command::new(env!("CARGO_BIN_EXE_amcell"));
    launcher.arg("run").args(options.split(' ')).arg("--").args(command);
    launcher.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    launcher
}

fn text(bytes: &[u8]) -> &str {
    std::str::from_utf8(bytes).unwrap()
}

/// The arguments that make this program run the test below, as a rank.
fn rank_command() -> [String; 3] {
    [
        std::env::current_exe().unwrap().to_str().unwrap(),
        "a_rank_joins_whatever_job_there_is",
        "--nocapture",
    ]
    .map(String::from)
}

#[test]
fn a_rank_joins_whatever_job_there_is() {
    let _hold =
        std::env::var("AMCELL_TEST_RANK").is_ok_and(|it| it == "again").then(LauncherHold::default);
    let mut builder = Endpoint::builder();
    let memory = Memory::install(&mut builder);
    let (mut endpoint, job) = Job::join(builder).unwrap_or_else(|error| panic!("{error}"));
    if let Ok(part) = std::env::var("AMCELL_TEST_RANK") {
        return play(&part, endpoint, job, memory);
    }
    assert_eq!(job.all_reduce_one(&mut endpoint, 1, op::sum).unwrap(), job.size());
    let wants_udp = std::env::var("AMCELL_TRANSPORT").is_ok_and(|name| name == "udp");
    let neighbour = job.peer(&endpoint, 0).unwrap();
    endpoint.poll_until(|context| context.is_open(neighbour)).unwrap();
    assert_eq!(endpoint.uses_shared_memory(neighbour), cfg!(target_os = "linux") && !wants_udp);
    let wants_encryption = std::env::var("AMCELL_ENCRYPT").is_ok_and(|value| value == "1");
    assert_eq!(endpoint.is_encrypted(neighbour), wants_encryption);
    println!("\njoined as {} of {}", job.rank(), job.size());
    job.finish(endpoint).unwrap();
}

/// What a rank does for the test that has named this `part`. `.ci/jobs` uses some of them.
fn play(part: &str, mut endpoint: Endpoint, job: Job, memory: Memory) {
    let pause = |millis| std::thread::sleep(std::time::Duration::from_millis(millis));
    match (part, job.rank()) {
        ("exit", 1) => std::process::exit(3),
        ("exit", _) => pause(100_000),
        ("leave", 1) => return,
        ("leave", _) => {
            pause(1000);
            return println!("stayed");
        }
        // The others learn of it, and fail, long before this process has ended.
        ("fail", 1) => {
            drop(endpoint);
            pause(300);
            std::process::exit(7)
        }
        ("child", _) => {
            let [program, arguments @ ..] = rank_command();
            let output = Command::new(program).args(arguments).output().unwrap();
            assert!(text(&output.stderr).contains("a program that a rank starts"), "{output:?}");
        }
        ("again", _) => {
            assert!(Job::join(Endpoint::builder()).unwrap_err().to_string().contains("already"));
            job.finish(endpoint).unwrap();
            let (mut endpoint, job) = Job::join(Endpoint::builder()).unwrap();
            assert_eq!(job.all_reduce_one(&mut endpoint, 1, op::sum).unwrap(), job.size());
            return job.finish(endpoint).unwrap();
        }
        ("all-to-all", rank) => {
            let parts = Vec::from_iter((0..job.size()).map(|to| vec![[rank, to]]));
            let found = job.all_to_all(&mut endpoint, &parts).unwrap().concat();
            assert_eq!(found, Vec::from_iter((0..job.size()).map(|from| [from, rank])));
        }
        // One rank stops, as at a breakpoint, until whoever runs this lets it go on. Some call it meanwhile.
        ("stop", rank) => {
            if rank == 1 {
                println!("\nstopping {}", std::process::id());
                signal_hook::low_level::raise(libc::SIGSTOP).unwrap();
            }
            pause(1000);
            job.all_to_all(&mut endpoint, &vec![vec![rank]; job.size()]).unwrap();
        }
        ("stuck", rank) => {
            println!("\nwaiting");
            job.receive::<u8>(&mut endpoint, 1 - rank, 3).unwrap();
        }
        #[cfg(target_os = "linux")]
        ("fork", _) => fork_and_compute_on(&mut endpoint, job, memory).unwrap(),
        ("strangers", rank) => {
            let other = job.peer(&endpoint, 1 - rank).unwrap();
            assert!(!endpoint.uses_shared_memory(other));
            let words = memory.allocate_mapped::<u64>(&mut endpoint, 1).unwrap();
            assert!(!words.is_direct(&endpoint, 1 - rank));
        }
        ("mapped", _) => add_in_mapped_memory(&mut endpoint, job, memory).unwrap(),
        #[cfg(target_os = "linux")]
        ("long" | "long-sandboxed", _) => {
            move_long_blocks(&mut endpoint, job, part != "long").unwrap()
        }
        _ => {}
    }
    job.finish(endpoint).unwrap();
}

/// Neighbours read each other's memory, unless a sandbox forbids that.
#[cfg(target_os = "linux")]
fn move_long_blocks(
    endpoint: &mut Endpoint,
    job: Job,
    is_sandboxed: bool,
) -> amcell::job::Result<()> {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

    const COUNT: usize = 600_001;
    if is_sandboxed {
        let (calls, refusal) =
            ([(libc::SYS_process_vm_readv, Vec::new())], SeccompAction::Errno(libc::EPERM as u32));
        let host = std::env::consts::ARCH.try_into().unwrap();
        let filter = SeccompFilter::new(calls.into(), SeccompAction::Allow, refusal, host).unwrap();
        seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter).unwrap()).unwrap();
    }
    let (rank, size) = (job.rank(), job.size());
    let of = |rank: usize| Vec::from_iter((0..COUNT).map(|index| index * (rank + 1)));
    let (mut values, mut theirs) = (of(rank), vec![0; COUNT]);
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    job.send_receive_into(endpoint, 0, (next, &values), (previous, &mut theirs))?;
    assert!(theirs == of(previous));
    assert!(job.all_gather(endpoint, &values)? == Vec::from_iter((0..size).flat_map(of)));
    job.all_reduce(endpoint, &mut values, op::sum)?;
    assert!(values == of(size * (size + 1) / 2 - 1));
    job.broadcast(endpoint, 1, &mut theirs)?;
    assert!(theirs == of(0));
    let has_crossed_as_cells = endpoint.counters().cells_received > COUNT as u64 / 5;
    assert!(has_crossed_as_cells || !is_sandboxed);
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn long_blocks_cross_one_host_whole_even_where_a_sandbox_forbids_reading_them() {
    for part in ["long", "long-sandboxed"] {
        let command = rank_command();
        let output = run("-n 4", &command.each_ref().map(String::as_str))
            .env("AMCELL_TEST_RANK", part)
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}

/// Rank 0 owns the counters, and rank 3 has no shared memory.
fn add_in_mapped_memory(
    endpoint: &mut Endpoint,
    job: Job,
    memory: Memory,
) -> amcell::splitc::Result<()> {
    let words = memory.allocate_mapped::<u64>(endpoint, 2)?;
    let halves = memory.allocate_mapped::<u32>(endpoint, 2)?;
    assert_eq!(words.is_direct(endpoint, 0), job.rank() < 3 && cfg!(target_os = "linux"));
    for _ in 0..if job.rank() < 3 { 300_000 } else { 1000 } {
        memory.fetch_add(endpoint, words.at(0, 0), 1)?;
        memory.fetch_add(endpoint, halves.at(0, job.rank() % 2), 1)?;
    }
    memory.barrier(endpoint)?;
    let mut sums = [0; 2];
    memory.read_slice(endpoint, halves.at(0, 0), &mut sums)?;
    assert_eq!((memory.read(endpoint, words.at(0, 0))?, sums), (901_000, [600_000, 301_000]));

    // Rank 0 does not poll while rank 1 writes to it. The file stands for the end of its computation.
    let done =
        format!("{}/mapped-{}", env!("CARGO_TARGET_TMPDIR"), std::os::unix::process::parent_id());
    job.barrier(endpoint)?;
    if job.rank() == 1 && words.is_direct(endpoint, 0) {
        memory.write(endpoint, words.at(0, 1), 5)?;
        std::fs::write(&done, "")?;
        memory.wait_until(endpoint, words.here(1), |value| value == 6)?;
    } else if job.rank() == 0 && words.is_direct(endpoint, 1) {
        while std::fs::remove_file(&done).is_err() {
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
        let next = memory.read(endpoint, words.here(1))? + 1;
        memory.write(endpoint, words.at(1, 1), next)?;
    }
    Ok(())
}

/// A child looks at global memory after its parent, and its parent's neighbour, have changed it.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn fork_and_compute_on(
    endpoint: &mut Endpoint,
    job: Job,
    memory: Memory,
) -> amcell::splitc::Result<()> {
    use rustix::process::{Pid, WaitOptions, waitpid};

    let plain = memory.allocate::<u64>(endpoint, 1)?;
    let mapped = memory.allocate_mapped::<u64>(endpoint, 1)?;
    let other = 1 - job.rank();
    assert!(mapped.is_direct(endpoint, other));
    let (mut reader, mut writer) = std::io::pipe()?;
    // SAFETY: the child takes no lock that another thread can hold.
    let child = unsafe { libc::fork() };
    assert!(child >= 0);
    if child == 0 {
        drop(writer);
        let has_waited = reader.read_exact(&mut [0]).is_ok();
        let outcomes = [
            memory.read(endpoint, mapped.here(0)).map(drop),
            memory.read(endpoint, mapped.at(other, 0)).map(drop),
            memory.write(endpoint, mapped.at(other, 0), 9),
            memory.put_slice(endpoint, mapped.here(0), &[9]),
        ];
        let is_refused = outcomes
            .iter()
            .all(|outcome| outcome.as_ref().is_err_and(|error| error.to_string().contains("fork")));
        let has_old_value = plain.local(endpoint).is_ok_and(|values| values == [0]);
        // SAFETY: it has no precondition.
        unsafe { libc::_exit(if has_waited && is_refused && has_old_value { 0 } else { 1 }) }
    }
    job.barrier(endpoint)?;
    memory.write(endpoint, plain.at(other, 0), 1)?;
    memory.write(endpoint, mapped.at(other, 0), 1)?;
    job.barrier(endpoint)?;
    std::io::Write::write_all(&mut writer, &[0])?;
    let (_, status) = waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
    job.barrier(endpoint)?;
    assert_eq!(memory.read(endpoint, mapped.here(0))?, 1);
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn a_forked_child_has_global_memory_as_it_was_or_not_at_all() {
    let output = playing("fork", "-n 2").output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

fn playing(part: &str, options: &str) -> Command {
    let mut launcher = run(options, &rank_command().each_ref().map(String::as_str));
    launcher.env("AMCELL_TEST_RANK", part);
    launcher
}

/// Tries a check up to four times, for a result that a busy machine can spoil by holding up a rank.
fn retry_if_held_up(check: impl Fn() -> Result<(), String>) {
    (0..3).fold(check(), |outcome, _| outcome.or_else(|_| check())).unwrap();
}

fn signal(child: &std::process::Child, name: &str) {
    let script = format!("kill -s {name} {}", child.id());
    assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
}

#[test]
fn atomics_on_a_mapped_region_agree_whether_direct_or_sent() {
    let script = r#"[ $PMI_RANK = 3 ] && export AMCELL_TRANSPORT=udp; exec "$0" "$@""#;
    let mut launcher = run("-n 4", &["sh", "-c", script]);
    let output = launcher.args(rank_command()).env("AMCELL_TEST_RANK", "mapped").output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn a_stuck_job_says_where_on_a_signal_or_after_a_time() {
    for (timeout, headline) in
        [("0", "where the job's ranks are"), ("0.5", "no rank has moved on for 500ms")]
    {
        // A rank may be held up between printing its line and entering the call.
        retry_if_held_up(|| {
            let mut child =
                playing("stuck", "-n 2").env("AMCELL_HANG_TIMEOUT", timeout).spawn().unwrap();
            let lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
            assert_eq!(lines.filter(|line| line.as_ref().unwrap() == "waiting").take(2).count(), 2);
            if timeout == "0" {
                signal(&child, "USR1");
            }
            let report = Vec::from_iter(
                BufReader::new(child.stderr.as_mut().unwrap()).lines().take(2).map(Result::unwrap),
            );
            signal(&child, "TERM");
            assert_eq!(child.wait().unwrap().code(), Some(143));
            let is_right = report[0].contains(headline)
                && report[1].contains(": in receive with tag 3 at tests/launch/main.rs:");
            if is_right { Ok(()) } else { Err(format!("{report:?}")) }
        });
    }
}

#[test]
fn a_job_can_be_encrypted() {
    let mut launcher = run("-n 3 --encrypt", &rank_command().each_ref().map(String::as_str));
    let output = launcher.env("AMCELL_TRANSPORT", "udp").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let output = run("-n 1 --encrypt", &["printenv", "AMCELL_ENCRYPT"]).output().unwrap();
    assert_eq!(text(&output.stdout), "1\n");
    let output = run("-n 1 --no-encrypt", &["printenv", "AMCELL_ENCRYPT"]).output().unwrap();
    assert_eq!(text(&output.stdout), "0\n");
}

#[test]
fn ranks_that_all_call_each_other_at_once_are_connected() {
    for transport in ["auto", "udp"] {
        let output =
            playing("all-to-all", "-n 12").env("AMCELL_TRANSPORT", transport).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}
