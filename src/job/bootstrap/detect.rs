//! Which launcher has started this process, going by its environment.
//!
//! Variables outlive their meaning: a launcher inside another's job inherits the outer one's, and so
//! does a shell that a launcher has started.

use std::io::Write;
use std::time::Instant;

use super::environment::{number, variable};
use super::exchange::Exchange;
use super::folder::Folder;
use super::parse::Result;
use super::pmi::Pmi;
use super::pmix::Pmix;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Launcher {
    Pmi,
    Pmix,
    /// An `srun` that speaks neither.
    Slurm,
}

/// The variables that tell Slurm's jobs apart.
const SLURM_JOB: [&str; 4] =
    ["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"];

fn is_set(name: &str) -> bool {
    variable(name).is_some()
}

/// The innermost launcher, or `None` for a job of one.
pub(super) fn launcher() -> Result<Option<Launcher>> {
    let found = [Launcher::Pmi, Launcher::Pmix, Launcher::Slurm].into_iter();
    let found = found.filter(|launcher| is_set(launcher.variables()[0]));
    // `srun --mpi=pmi2` sets two kinds at once, and the first of equals is the better.
    match found.min_by_key(Launcher::generations) {
        launcher if is_set("PMI_PORT") && launcher.is_none_or(|it| it == Launcher::Slurm) => {
            Err("the launcher offers PMI on a port; start it without -pmi-port".into())
        }
        Some(launcher) if launcher.has_started_our_shell() => match number("SLURM_STEP_NUM_TASKS")?
        {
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
    let hints = ["PMI_RANK", "PMI_SIZE", "PMI_ID", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"];
    if let Some(name) = hints.into_iter().find(|name| is_set(name)) {
        return Err(format!(
            "{name} is set, but the launcher gives no PMI_FD or PMIX_RANK; use one that speaks PMI-1 or PMIx, or unset it"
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
    pub fn open(self, deadline: Instant) -> Result<Box<dyn Exchange>> {
        Ok(match self {
            Self::Pmi => Box::new(Pmi::open(deadline)?),
            Self::Pmix => Box::new(Pmix::open(deadline)?),
            Self::Slurm => Box::new(Folder::open(&SLURM_JOB, deadline)?),
        })
    }

    /// Those that it sets for each rank. The first shows the launcher.
    fn variables(self) -> Vec<&'static str> {
        match self {
            Self::Pmi => vec!["PMI_FD", "PMI_RANK", "PMI_SIZE"],
            Self::Pmix => vec!["PMIX_RANK", "PMIX_NAMESPACE"],
            Self::Slurm => [&["SLURM_STEP_NUM_TASKS", "SLURM_PROCID"][..], &SLURM_JOB].concat(),
        }
    }

    /// Through how many of this process's ancestors its variables have come down.
    fn generations(&self) -> usize {
        let names = self.variables().into_iter();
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
        let is_slurms = || self.generations() >= Self::Slurm.generations();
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
