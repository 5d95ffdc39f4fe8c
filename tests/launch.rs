//! `amcell run`, and joining a job under each kind of launcher.
#![cfg(feature = "cli")]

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
fn the_rank_that_failed_first_is_blamed_even_if_it_ends_last() {
    // The launcher waits under a second for the rank that failed first.
    retry_if_held_up(|| {
        let output = playing("fail", "-n 3").output().unwrap();
        let first = text(&output.stderr).lines().find(|line| line.starts_with("amcell: "));
        let is_right =
            output.status.code() == Some(7) && first == Some("amcell: rank 1 exited with status 7");
        if is_right { Ok(()) } else { Err(format!("{output:?}")) }
    });
}

#[test]
fn a_ranks_child_cannot_join_and_an_outer_launcher_is_passed_over() {
    let output = playing("child", "-n 2").output().unwrap();
    assert!(output.status.success(), "{output:?}");

    let folder = format!("{}/nested-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let inner = r#"export SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=1
        SLURM_PROCID=1 "$0" "$@" & SLURM_PROCID=0 "$0" "$@" && wait $!"#;
    for part in ["child", "again", "none"] {
        let mut outer = run("-n 1", &["sh", "-c", inner]);
        outer.args(rank_command()).env("AMCELL_RENDEZVOUS", &folder).env("AMCELL_TEST_RANK", part);
        let output = outer.env("AMCELL_JOIN_TIMEOUT", "20").output().unwrap();
        assert!(output.status.success() && folder_was_used(&folder), "{output:?}");
    }
}

fn folder_was_used(folder: &str) -> bool {
    std::fs::remove_dir(folder).is_ok()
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
                && report[1].contains(": in receive with tag 3 at tests/launch.rs:");
            if is_right { Ok(()) } else { Err(format!("{report:?}")) }
        });
    }
}

#[test]
fn output_is_passed_on_byte_for_byte_without_waiting_for_a_newline_or_to_files() {
    let script =
        r#"trap 'printf "\377"; exit 4' TERM; printf '1\r2? '; while :; do sleep 0.05; done"#;
    let mut child = run("-n 1", &["sh", "-c", script]).spawn().unwrap();
    let mut prompt = [0; 5];
    child.stdout.as_mut().unwrap().read_exact(&mut prompt).unwrap();
    signal(&child, "TERM");
    let output = child.wait_with_output().unwrap();
    assert_eq!((&prompt, output.stdout, output.status.code()), (b"1\r2? ", vec![255], Some(4)));

    let folder = format!("{}/output-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let mut launcher = Command::new(env!("CARGO_BIN_EXE_amcell"));
    launcher.args([
        "run",
        "-n",
        "2",
        "--output",
        &folder,
        "sh",
        "-c",
        "printf $PMI_RANK; printf e >&2",
    ]);
    assert!(launcher.status().unwrap().success());
    let files = ["0.out", "1.out", "1.err"]
        .map(|it| std::fs::read_to_string(format!("{folder}/rank-{it}")).unwrap());
    assert_eq!(files, ["0", "1", "e"]);

    #[cfg(target_os = "linux")]
    {
        std::fs::remove_file(format!("{folder}/rank-1.out")).unwrap();
        std::os::unix::fs::symlink("/dev/full", format!("{folder}/rank-1.out")).unwrap();
        let output = launcher.output().unwrap();
        assert!(!output.status.success());
        assert!(String::from_utf8_lossy(&output.stderr).contains("No space left"));
    }
    std::fs::remove_dir_all(folder).unwrap();
}

#[test]
fn the_files_of_an_interrupted_rendezvous_do_not_disturb_the_next() {
    let folder = format!("{}/stale-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let rank = |rank: usize| {
        let place = [("SLURM_PROCID", rank), ("SLURM_STEP_NUM_TASKS", 3), ("SLURM_JOB_ID", 7)];
        [
            &place.map(|(name, number)| (name, number.to_string()))[..],
            &[("AMCELL_RENDEZVOUS", folder.clone())],
        ]
        .concat()
    };
    let [program, arguments @ ..] = rank_command();
    for number in [0, 2] {
        let mut child = Command::new(&program)
            .args(&arguments)
            .envs(rank(number))
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let has_written = || {
            let mut jobs = std::fs::read_dir(&folder).into_iter().flatten().flatten();
            jobs.any(|job| job.path().join(format!("host-{number}")).exists())
        };
        while !has_written() {
            assert_eq!(child.try_wait().unwrap(), None);
            std::thread::yield_now();
        }
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    let outputs = start_ranks(&[rank(1), rank(2), rank(0)]);
    assert!(
        outputs.iter().all(|it| it.status.success()) && folder_was_used(&folder),
        "{outputs:?}"
    );
}

#[test]
fn another_frameworks_rank_variables_get_a_warning() {
    let output = start_ranks(&[vec![("RANK", "1".into()), ("WORLD_SIZE", "4".into())]]).remove(0);
    assert!(
        output.status.success() && text(&output.stderr).contains("amcell run -n 4"),
        "{output:?}"
    );
}

#[test]
fn ranks_join_through_pmi() {
    let output = run("-n 3", &rank_command().each_ref().map(String::as_str)).output().unwrap();
    assert!(
        output.status.success()
            && (0..3).all(|rank| text(&output.stdout).contains(&format!("joined as {rank} of 3"))),
        "{output:?}"
    );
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

fn start_ranks(variables: &[Vec<(&str, String)>]) -> Vec<Output> {
    let [program, arguments @ ..] = rank_command();
    let start = |variables: &Vec<_>| {
        Command::new(&program)
            .args(&arguments)
            .envs(variables.clone())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    Vec::from_iter(variables.iter().map(start))
        .into_iter()
        .map(|child| child.wait_with_output().unwrap())
        .collect()
}

#[test]
fn ranks_join_through_a_folder_and_leave_it_empty() {
    let folder = format!("{}/rendezvous-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let rank = |rank: usize| {
        vec![
            ("SLURM_PROCID", rank.to_string()),
            ("SLURM_STEP_NUM_TASKS", "3".into()),
            ("SLURM_JOB_ID", "../7".into()),
            ("AMCELL_RENDEZVOUS", folder.clone()),
        ]
    };
    let outputs = start_ranks(&[rank(0), rank(1), rank(2)]);
    let has_joined =
        |output: &Output| output.status.success() && text(&output.stdout).contains("of 3");
    assert!(outputs.iter().all(has_joined), "{outputs:?}");
    let lonely = start_ranks(&[[rank(0), vec![("AMCELL_JOIN_TIMEOUT", "1".into())]].concat()]);
    assert!(text(&lonely[0].stderr).contains("rank 1 did not join"));
    std::fs::remove_dir(folder).unwrap();
}

#[test]
fn a_process_that_holds_its_launcher_can_join_again() {
    let output = playing("again", "-n 3").output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn ranks_that_all_call_each_other_at_once_are_connected() {
    for transport in ["auto", "udp"] {
        let output =
            playing("all-to-all", "-n 12").env("AMCELL_TRANSPORT", transport).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}

#[test]
fn one_rank_can_run_under_another_program() {
    let mut launcher = run("-n 2 --tag -x SHOWN=a=b", &["sh", "-c", "echo $SHOWN $WRAPPED"]);
    let arguments = Vec::from_iter(launcher.get_args().map(ToOwned::to_owned));
    let mut wrapped = Command::new(launcher.get_program());
    wrapped
        .args(["run", "--under", "1=env WRAPPED='x y'"])
        .args(&arguments[1..])
        .stdin(Stdio::null());
    let lines = |launcher: &mut Command| {
        let output = launcher.output().unwrap();
        std::collections::BTreeSet::from_iter(text(&output.stdout).lines().map(String::from))
    };
    assert_eq!(lines(&mut launcher), ["[0] a=b".into(), "[1] a=b".into()].into());
    assert_eq!(lines(&mut wrapped), ["[0] a=b".into(), "[1] a=b x y".into()].into());
}

#[test]
fn a_job_on_other_hosts_goes_to_an_installed_launcher_with_its_words_unchanged() {
    use std::os::unix::fs::PermissionsExt;
    let folder = format!("{}/hosts '{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    std::fs::create_dir(&folder).unwrap();
    std::fs::write(format!("{folder}/hosts"), "\u{FEFF}# two\r\nleft slots=2\r\nright:3 # big\r\n")
        .unwrap();
    let start = |options: &str| {
        let mut launcher = run(options, &["printf", "%s|", ":", "it's $HOME"]);
        launcher.current_dir(&folder).env_clear().env("PATH", &folder).env("SHMEM_DEBUG", "1");
        launcher.output().unwrap()
    };
    assert!(text(&start("--hostfile hosts").stderr).contains("install MPICH or Open MPI"));
    assert!(text(&start("--hostfile none").stderr).contains("cannot use the host file none"));

    for (name, version, options, expected) in [
        (
            "mpirun",
            "mpirun (Open MPI) 4.1",
            "--hostfile hosts -x A=b",
            "-n 5 --host left:2,right:3 --bind-to none -x SHMEM_DEBUG -x A",
        ),
        (
            "mpiexec",
            "HYDRA build details",
            "--hostfile hosts -n 3 --tag",
            "-n 3 -hosts left:2,right:1 -prepend-rank",
        ),
        ("mpiexec", "HYDRA build details", "--hostfile hosts --host right", "-n 3 -hosts right:3"),
    ] {
        // A shell writes it, as a file that this process has open cannot be run while another test forks.
        let script = format!(
            r#"#!/bin/sh
            [ "$1" = --version ] && echo "{version}" && exit
            while [ "$1" != sh ]; do printf '%s ' "$1"; shift; done
            cd / && exec /bin/sh -c "PATH=/usr/bin:/bin; $3""#
        );
        let path = format!("{folder}/{name}");
        let written =
            Command::new("sh").args(["-c", r#"printf %s "$1" >"$0""#, &path, &script]).status();
        assert!(written.unwrap().success());
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o755)).unwrap();
        let output = start(options);
        assert_eq!(text(&output.stdout), format!("{expected} :|it's $HOME|"), "{output:?}");
    }
    std::fs::remove_dir_all(folder).unwrap();
}

#[test]
fn the_folder_that_holds_a_jobs_key_is_private() {
    use std::os::unix::fs::PermissionsExt;
    let folder = format!("{}/private-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let rank = |rank: usize| {
        let place = [("SLURM_PROCID", rank), ("SLURM_STEP_NUM_TASKS", 2), ("SLURM_JOB_ID", 7)];
        let place = place.map(|(name, number)| (name, number.to_string()));
        [&place[..], &[("AMCELL_RENDEZVOUS", folder.clone())]].concat()
    };
    let inside = |folder: &std::path::Path| {
        Vec::from_iter(folder.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path()))
    };
    std::thread::scope(|scope| {
        let first = scope.spawn(|| start_ranks(&[rank(0)]));
        let (mut job, mut files) = (Vec::new(), Vec::new());
        while files.is_empty() && !first.is_finished() {
            job = inside(folder.as_ref());
            files = job.iter().flat_map(|job| inside(job)).collect();
        }
        // A file may be renamed meanwhile, but the job's folder stays until the other rank comes.
        let modes = Vec::from_iter(
            job.iter()
                .chain(&files)
                .filter_map(|path| Some(path.metadata().ok()?.permissions().mode())),
        );
        assert!(start_ranks(&[rank(1)])[0].status.success());
        assert!(!modes.is_empty() && modes.iter().all(|mode| mode & 0o077 == 0), "{modes:?}");
    });
    std::fs::remove_dir(folder).unwrap();
}

#[test]
fn a_launcher_that_cannot_be_used_is_an_error_and_not_a_job_of_one() {
    let cases: [(&[_], _); 5] = [
        (&[("PMI_FD", "987"), ("PMI_RANK", "0"), ("PMI_SIZE", "2")], "PMI_FD is 987"),
        (&[("PMI_RANK", "0")], "no PMI_FD"),
        (&[("PMIX_RANK", "0")], "PMIX_RANK"),
        (&[("OMPI_COMM_WORLD_RANK", "0")], "no PMI_FD or PMIX_RANK"),
        (&[("SLURM_PROCID", "5"), ("SLURM_STEP_NUM_TASKS", "2")], "SLURM_PROCID is 5"),
    ];
    for (variables, cause) in cases {
        let output =
            start_ranks(&[variables.iter().map(|&(name, value)| (name, value.into())).collect()])
                .remove(0);
        assert!(!output.status.success() && text(&output.stderr).contains(cause), "{output:?}");
    }
}

#[test]
fn arguments_pass_untouched_and_output_comes_in_whole_lines() {
    let script = r#"i=0; while [ $i -lt 500 ]; do printf %s "$1"; printf '%s\n' "$2"; i=$((i+1)); done; printf unfinished >&2"#;
    let output =
        run("-n 4 --tag", &["sh", "-c", script, "sh", "$HOME; * ", "--tag"]).output().unwrap();
    for rank in 0..4 {
        assert_eq!(
            text(&output.stdout)
                .lines()
                .filter(|line| *line == format!("[{rank}] $HOME; * --tag"))
                .count(),
            500
        );
        assert!(text(&output.stderr).contains(&format!("[{rank}] unfinished\n")));
    }
}

#[test]
fn a_failed_rank_ends_the_job_and_is_named() {
    let [program, test, _] = rank_command();
    for (odd, others, status, message) in [
        ("exit 7", "trap '' TERM; sleep 100", 7, "rank 1 exited with status 7"),
        ("kill -SEGV $$", "sleep 100", 139, "rank 1 was killed by SIGSEGV"),
        ("exit 0", r#"exec "$0" "$1""#, 1, "rank 1 ended without joining"),
    ] {
        let script = format!("if [ $PMI_RANK = 1 ]; then {odd}; fi; {others}");
        let output = run("-n 3", &["sh", "-c", &script, &program, &test]).output().unwrap();
        assert!(
            output.status.code() == Some(status) && text(&output.stderr).contains(message),
            "{output:?}"
        );
    }
    assert!(
        text(&run("-n 2", &["/no/such/program"]).output().unwrap().stderr)
            .contains("cannot start \"/no/such/program\"")
    );
}

#[test]
fn no_rank_or_child_of_one_outlives_a_killed_launcher() {
    // `timeout` moves to a process group of its own.
    ["env", "timeout 100"].into_iter().for_each(kill_the_launcher);
}

fn kill_the_launcher(wrapper: &str) {
    // All of them hold one end of a socket, so its other end reads the end only when all are gone.
    let (mut ours, theirs) = std::os::unix::net::UnixStream::pair().unwrap();
    let mut launcher = Command::new("sh");
    launcher.args([
        "-c",
        r#"exec "$0" run -n 2 -- $1 sh -c 'sleep 100 & echo up; wait' 9<&0"#,
        env!("CARGO_BIN_EXE_amcell"),
        wrapper,
    ]);
    let mut child =
        launcher.stdin(std::os::fd::OwnedFd::from(theirs)).stdout(Stdio::piped()).spawn().unwrap();
    drop(launcher);
    assert_eq!(BufReader::new(child.stdout.as_mut().unwrap()).lines().take(2).count(), 2);
    child.kill().and_then(|()| child.wait()).unwrap();
    ours.set_read_timeout(Some(std::time::Duration::from_secs(20))).unwrap();
    assert_eq!(ours.read(&mut [0]).unwrap(), 0);
}

#[test]
#[cfg(target_os = "linux")]
fn output_that_cannot_be_written_fails_the_job() {
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    let output = run("-n 1", &["echo", "lost"]).stdout(full).output().unwrap();
    assert!(!output.status.success() && text(&output.stderr).contains("cannot pass on"));
}
