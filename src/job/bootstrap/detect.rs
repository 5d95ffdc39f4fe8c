//! Which launcher has started this process, going by its environment.
//!
//! Variables outlive their meaning: a launcher inside another's job inherits the outer one's, and so
//! does a shell that a launcher has started.

use std::io::Write;

use super::{Result, number, variable};

#[derive(Clone, Copy)]
pub(super) struct Launcher {
    /// The variable that shows it.
    sign: &'static str,
    pub rank: &'static str,
    pub size: &'static str,
    /// The variables that tell its jobs apart. It has none if it speaks PMI-1.
    pub job: &'static [&'static str],
}

const LAUNCHERS: [Launcher; 3] = [
    Launcher { sign: "PMI_FD", rank: "PMI_RANK", size: "PMI_SIZE", job: &[] },
    Launcher {
        sign: "OMPI_COMM_WORLD_RANK",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        job: &[
            "PMIX_NAMESPACE",
            "OMPI_MCA_ess_base_jobid",
            "OMPI_MCA_orte_precondition_transports",
        ],
    },
    Launcher {
        sign: "SLURM_STEP_NUM_TASKS",
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        job: &["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"],
    },
];

fn is_set(name: &str) -> bool {
    variable(name).is_some()
}

/// The innermost launcher, or `None` for a job of one.
pub(super) fn launcher() -> Result<Option<Launcher>> {
    let found = LAUNCHERS.into_iter().filter(|launcher| is_set(launcher.sign));
    // `srun --mpi=pmi2` sets two kinds at once, and the first of equals is the better.
    match found.min_by_key(Launcher::generations) {
        launcher
            if is_set("PMI_PORT") && launcher.is_none_or(|it| it.sign.starts_with("SLURM")) =>
        {
            Err("the launcher offers PMI on a port; start it without -pmi-port".into())
        }
        Some(launcher) if launcher.has_started_our_shell() => match number(launcher.size)? {
            1 => Ok(None),
            size => Err(format!(
                "it was started from the shell of `srun --pty`, so the step's other {} tasks will not \
                 join; start it with `srun --overlap`, `mpiexec` or `amcell run`",
                size.saturating_sub(1)
            )),
        },
        Some(launcher) => Ok(Some(launcher)),
        None => check_none_is_meant().map(|()| None),
    }
}

fn check_none_is_meant() -> Result<()> {
    let hints = ["PMI_RANK", "PMI_SIZE", "PMIX_RANK", "PMI_ID", "OMPI_COMM_WORLD_SIZE"];
    if let Some(name) = hints.into_iter().find(|name| is_set(name)) {
        return Err(format!(
            "{name} is set, but the launcher gives no PMI_FD; use one that speaks PMI-1, or unset it"
        ));
    }
    if let (true, Ok(size @ 2..)) = (is_set("RANK"), number("WORLD_SIZE")) {
        let _ = writeln!(
            std::io::stderr(),
            "amcell: RANK and WORLD_SIZE are ignored, so this is a job of one; to make one job of \
             {size}, start it with `amcell run -n {size}`, `mpiexec` or `srun`"
        );
    }
    Ok(())
}

impl Launcher {
    /// Through how many of this process's ancestors its variables have come down.
    fn generations(&self) -> usize {
        let names = [self.sign, self.rank, self.size].into_iter().chain(self.job.iter().copied());
        let ours =
            Vec::from_iter(names.filter_map(|name| Some(format!("{name}={}", variable(name)?))));
        let has_them = |id: &u32| {
            let all = std::fs::read(format!("/proc/{id}/environ")).unwrap_or_default();
            ours.iter().all(|ours| all.split(|&byte| byte == 0).any(|it| it == ours.as_bytes()))
        };
        let parent = |&id: &u32| status_field(id, PARENT);
        std::iter::successors(parent(&std::process::id()), parent)
            .take(64)
            .take_while(has_them)
            .count()
    }

    /// Whether the task is an interactive shell, which runs each command in a group of its own.
    fn has_started_our_shell(&self) -> bool {
        let Ok(task) = number("SLURM_TASK_PID").map(|id| id as u32) else { return false };
        let theirs = |field| status_field(task, field);
        let is_ours = |field| theirs(field) == status_field(std::process::id(), field);
        let has_terminal = theirs(TERMINAL).is_some_and(|device| device != 0);
        // A launcher inside that shell has set its variables later than Slurm.
        let is_slurms = || self.generations() >= LAUNCHERS[2].generations();
        is_set("SLURM_PTY_PORT") && has_terminal && !is_ours(GROUP) && is_slurms()
    }
}

// Fields of /proc/PID/stat, counted from the one after the name.
const PARENT: usize = 1;
const GROUP: usize = 2;
const TERMINAL: usize = 4;

fn status_field(process: u32, field: usize) -> Option<u32> {
    let status = std::fs::read(format!("/proc/{process}/stat")).ok()?;
    String::from_utf8_lossy(&status).rsplit_once(") ")?.1.split(' ').nth(field)?.parse().ok()
}
