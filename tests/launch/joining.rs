//! Joining a job under each kind of launcher.

use super::*;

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
