//! `amcell run`, and joining a job under each kind of launcher.
#![cfg(feature = "cli")]

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Output, Stdio};

use amcell::Endpoint;
use amcell::job::{Job, op};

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
    let (mut endpoint, job) =
        Job::join(Endpoint::builder()).unwrap_or_else(|error| panic!("{error}"));
    assert_eq!(job.all_reduce_one(&mut endpoint, 1, op::sum).unwrap(), job.size());
    let wants_udp = std::env::var("AMCELL_TRANSPORT").is_ok_and(|name| name == "udp");
    let neighbour = job.peer(&endpoint, 0).unwrap();
    assert_eq!(endpoint.uses_shared_memory(neighbour), cfg!(target_os = "linux") && !wants_udp);
    let wants_encryption = std::env::var("AMCELL_ENCRYPT").is_ok_and(|value| value == "1");
    assert_eq!(endpoint.is_encrypted(neighbour), wants_encryption);
    println!("\njoined as {} of {}", job.rank(), job.size());
    job.finish(endpoint).unwrap();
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
    for [rank_name, size_name, job_name] in [
        ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"],
        ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_JOB_ID"],
    ] {
        let rank = |rank: usize| {
            vec![
                (rank_name, rank.to_string()),
                (size_name, "3".into()),
                (job_name, "../7".into()),
                ("AMCELL_RENDEZVOUS", folder.clone()),
            ]
        };
        let outputs = start_ranks(&[rank(0), rank(1), rank(2)]);
        assert!(
            outputs
                .iter()
                .all(|output| output.status.success() && text(&output.stdout).contains("of 3")),
            "{outputs:?}"
        );
        let lonely = start_ranks(&[[rank(0), vec![("AMCELL_JOIN_TIMEOUT", "1".into())]].concat()]);
        assert!(text(&lonely[0].stderr).contains("rank 1 did not join"));
    }
    std::fs::remove_dir(folder).unwrap();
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
        (&[("OMPI_COMM_WORLD_RANK", "0")], "OMPI_COMM_WORLD_SIZE"),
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
