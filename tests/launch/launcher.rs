//! `amcell run`: its options, its output, and how it ends.

use super::*;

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
        assert!(String::from_utf8_lossy(&output.stderr).contains("rank-1.out: No space left"));
    }
    std::fs::remove_dir_all(folder).unwrap();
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
