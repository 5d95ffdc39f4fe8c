//! Handing a job on several hosts to MPICH's or Open MPI's launcher.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind::NotFound;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};

use super::Run;
use super::hosts::Hosts;
use crate::Result;

const LAUNCHERS: [&str; 2] = ["mpiexec", "mpirun"];
/// Variables whose names start so go to every rank.
const PREFIXES: [&str; 3] = ["AMCELL_", "SHMEM_", "SMA_"];

/// `word` as a shell reads it back.
fn quoted(word: impl AsRef<OsStr>) -> Vec<u8> {
    let parts = Vec::from_iter(word.as_ref().as_bytes().split(|&byte| byte == b'\''));
    [b"'", &parts.join(&b"'\\''"[..])[..], b"' "].concat()
}

impl Run {
    /// Becomes the launcher, which is to start on each of `hosts` as many ranks as it has slots.
    pub(super) fn hand_over(&self, hosts: &Hosts) -> Result<ExitCode> {
        let (launcher, is_open_mpi) = self.find_launcher()?;
        let list =
            Vec::from_iter(hosts.0.iter().map(|(name, ranks)| format!("{name}:{ranks}"))).join(",");
        let mut command = Command::new(&launcher);
        command.envs(self.variables()?).args(["-n", &hosts.slots().to_string()]);
        if is_open_mpi {
            // A rank has a thread besides the program's, so it should not be held to one core.
            command
                .args(["--host", &list, "--bind-to", "none"])
                .args(self.tag.then_some("--tag-output"));
            let is_ours = |name: &OsString| {
                PREFIXES.iter().any(|it| name.as_bytes().starts_with(it.as_bytes()))
            };
            let inherited = std::env::vars_os().map(|it| it.0).filter(is_ours);
            for name in inherited.chain(self.variables()?.into_iter().map(|it| it.0)) {
                command.arg("-x").arg(name);
            }
        } else {
            // This launcher passes all variables on.
            command.args(["-hosts", &list]).args(self.tag.then_some("-prepend-rank"));
        }
        let error = command.args(["sh", "-c"]).arg(self.script()?).exec();
        Err(format!("cannot start {launcher:?}: {error}").into())
    }

    /// The launcher, and whether it is Open MPI's.
    fn find_launcher(&self) -> Result<(OsString, bool)> {
        let names =
            self.launcher.clone().map_or(LAUNCHERS.map(OsString::from).into(), |it| vec![it]);
        for name in names {
            let version = match Command::new(&name).arg("--version").stdin(Stdio::null()).output() {
                Err(error) if error.kind() == NotFound && self.launcher.is_none() => continue,
                outcome => outcome.map_err(|error| format!("cannot start {name:?}: {error}"))?,
            };
            let version =
                String::from_utf8_lossy(&[version.stdout, version.stderr].concat()).to_lowercase();
            return match ["open-mpi", "open mpi", "openrte", "hydra", "intel"]
                .iter()
                .position(|it| version.contains(it))
            {
                Some(place) => Ok((name, place < 3)),
                None => Err(format!(
                    "{name:?} is neither MPICH's launcher nor Open MPI's; name one with --launcher"
                )
                .into()),
            };
        }
        Err("other hosts need `mpiexec` or `mpirun`; install MPICH or Open MPI on every host, such as Debian's package mpich or openmpi-bin".into())
    }

    /// What each rank's shell runs. The launchers would take a `:` among the program's arguments for their own,
    /// and Open MPI's would say nothing of a working folder that a host lacks.
    fn script(&self) -> Result<OsString> {
        let mut script = [&b"cd "[..], &quoted(std::env::current_dir()?), b"&& "].concat();
        if let Some(folder) = &self.output {
            script.extend([&b"folder="[..], &quoted(folder)].concat());
            script.extend(br#"&& file=$folder/rank-${PMIX_RANK:-$PMI_RANK} && mkdir -p -- "$folder" && exec >"$file.out" 2>"$file.err" && "#);
        }
        script.extend(b"exec ");
        script.extend(self.command.iter().flat_map(quoted));
        Ok(OsString::from_vec(script))
    }
}
