//! `amcell run`.
//!
//! The command forks into a front, which the shell waits for, and a supervisor. The ranks stay in
//! the process group that the shell has made, so the terminal and job control treat them as any
//! command. Their parent is the supervisor, in a group of its own. It outlives the front however that
//! dies, and then kills them all.

mod family;
mod front;
pub mod hosts;
mod output;
pub mod pmi;
mod remote;
mod supervisor;
mod sys;

use std::ffi::OsString;
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::sync::mpsc::{self, Sender};
use std::thread::Builder as Thread;

use crate::{Result, warn};
use hosts::Hosts;
use output::Output;
use supervisor::{Event, Supervisor};

/// Run a program as a job of several ranks.
#[derive(clap::Args)]
#[command(after_help = "Rank 0 gets stdin. If a rank fails, the job ends with that rank's status.
Signals are passed on to the ranks. A second Ctrl-C ends even ranks that ignore the first.
SIGUSR1 makes the job report what each rank is waiting for.
A job on other hosts is handed to `mpiexec` or `mpirun`, which must be installed on all of them.

Examples:
  amcell run -n 4 -- target/release/histogram
  amcell run -n 2 --tag -- ./solver --steps 100
  amcell run -n 4 --under 2='gdb --args' -- ./solver
  amcell run --host left:8,right:8 -- ./solver")]
pub struct Run {
    /// How many ranks to start [default: as many as the hosts have slots]
    #[arg(short = 'n', long, value_name = "N", value_parser = crate::values::count::<1, u32>)]
    #[arg(required_unless_present_any = ["host", "hostfile"], overrides_with = "ranks")]
    ranks: Option<u32>,
    /// The hosts to run on, as in a,b:4, where b has four slots for ranks
    #[arg(short = 'H', long, value_name = "HOSTS", alias = "hosts")]
    host: Vec<String>,
    /// A file with a line for each host: HOST, HOST:4 or HOST slots=4
    #[arg(long, value_name = "FILE", alias = "machinefile")]
    hostfile: Option<PathBuf>,
    /// MPICH's or Open MPI's launcher, for other hosts [default: mpiexec, or else mpirun]
    #[arg(long, value_name = "PROGRAM")]
    launcher: Option<OsString>,
    /// Give every rank this variable; those of amcell and OpenSHMEM go to all anyway
    #[arg(short = 'x', long, value_name = "NAME[=VALUE]")]
    export: Vec<String>,
    /// Run one rank under a debugger or a checker, which gets the terminal; the others wait for it
    #[arg(long, value_name = "RANK=COMMAND", value_parser = wrapper)]
    under: Option<(usize, String)>,
    /// Start each line of output with its rank
    #[arg(long)]
    tag: bool,
    /// Write each rank's output to rank-N.out and rank-N.err in this folder
    #[arg(long, value_name = "FOLDER", conflicts_with = "tag")]
    output: Option<PathBuf>,
    /// Encrypt what the ranks send over UDP, on loopback too, as AMCELL_ENCRYPT=1 does
    #[arg(long)]
    encrypt: bool,
    /// Do not encrypt what the ranks send to other hosts, as with AMCELL_ENCRYPT=0
    #[arg(long, conflicts_with = "encrypt")]
    no_encrypt: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// The most ranks on this machine.
const MAX_LOCAL_RANKS: u64 = u16::MAX as u64;

fn wrapper(text: &str) -> Result<(usize, String), &'static str> {
    let parts = text.split_once('=').filter(|(_, command)| !command.trim().is_empty());
    let parts = parts.and_then(|(rank, command)| Some((rank.trim().parse().ok()?, command.into())));
    parts.ok_or("expected RANK=COMMAND, as in 0=valgrind")
}

impl Run {
    pub fn run(self) -> Result<ExitCode> {
        let list = (!self.host.is_empty()).then(|| Hosts::of_list(&self.host.join(",")));
        let list = list.transpose().map_err(|why| format!("cannot use --host: {why}"))?;
        let hosts = match (self.hostfile.as_deref().map(Hosts::of_file).transpose()?, list) {
            (Some(all), Some(chosen)) => Some(all.only(&chosen)?),
            (file, list) => file.or(list),
        };
        let ranks = self.ranks.map(u64::from).or(hosts.as_ref().map(Hosts::slots)).unwrap_or(1);
        match (hosts.map(|it| it.deal(ranks)).filter(|it| !it.are_all_local()), &self.under) {
            (Some(hosts), None) => self.hand_over(&hosts),
            (Some(_), Some(_)) => {
                Err("--under is for a job on this machine; elsewhere, attach with `gdb -p`".into())
            }
            (None, Some((rank, _))) if *rank as u64 >= ranks => {
                Err(format!("there is no rank {rank} among {ranks}").into())
            }
            _ if ranks > MAX_LOCAL_RANKS => {
                Err(format!("one machine runs at most {MAX_LOCAL_RANKS} ranks").into())
            }
            _ => self.run_here(ranks as usize),
        }
    }

    /// The variables that the options give the ranks.
    fn variables(&self) -> Result<Vec<(OsString, OsString)>> {
        let mut all = Vec::new();
        for text in &self.export {
            let (name, value) =
                text.split_once('=').map_or((&**text, None), |it| (it.0, Some(it.1.into())));
            let value = value.or_else(|| std::env::var_os(name)).filter(|_| !name.is_empty());
            all.push((
                name.into(),
                value.ok_or(format!("-x {text} names no variable that is set"))?,
            ));
        }
        let encrypt = self.encrypt.then_some("1").or(self.no_encrypt.then_some("0"));
        all.extend(encrypt.map(|value| ("AMCELL_ENCRYPT".into(), value.into())));
        // A debugger starts its rank only when it is told to.
        if self.under.is_some() && std::env::var_os("AMCELL_JOIN_TIMEOUT").is_none() {
            all.insert(0, ("AMCELL_JOIN_TIMEOUT".into(), "1e9".into()));
        }
        Ok(all)
    }

    #[allow(unsafe_code)]
    fn run_here(self, ranks: usize) -> Result<ExitCode> {
        let (front, back) = UnixStream::pair()?;
        // A process that ignores SIGCHLD cannot wait for its children.
        sys::set_ignored(libc::SIGCHLD, false);
        sys::adopt_orphans();
        // With `> >(tee log)`, the shell leaves us a child that is not the job's.
        let inherited = family::descendants();
        // SAFETY: the command has started no thread yet.
        match unsafe { sys::fork() }? {
            Some(supervisor) => {
                drop(back);
                front::stand_in_for(supervisor, front, &inherited)
            }
            None => {
                drop(front);
                self.supervise(ranks, back).inspect_err(|_| family::kill_descendants(&[]))
            }
        }
    }

    fn supervise(self, ranks: usize, front: UnixStream) -> Result<ExitCode> {
        let group = sys::group_of(0);
        let ignores_ttou = sys::is_ignored(libc::SIGTTOU);
        // A signal may be sent to every process at once. The supervisor must survive it, and must not
        // pass it on as well as the front does, so it gets handlers that do nothing.
        for signal in front::passed_on() {
            signal_hook::flag::register(signal, std::sync::Arc::default())?;
        }
        // A process outside the terminal's foreground group may write there only if it ignores this.
        sys::set_ignored(libc::SIGTTOU, true);
        sys::leave_group()?;
        sys::adopt_orphans();

        let (events, inbox) = mpsc::channel();
        let mut supervisor = Supervisor::new(group);
        let mut output = Output::default();
        let notices = events.clone();
        let server = pmi::Server::new(ranks, move |it| _ = notices.send(Event::Pmi(it)));
        // Each rank takes three descriptors here, or five with its files.
        let descriptors = sys::set_descriptor_limit(libc::RLIM_INFINITY);
        for rank in 0..ranks {
            let mut command = self.command(rank, ranks)?;
            sys::prepare_rank(command.process_group(group), ignores_ttou, descriptors);
            let started = self.start(command, rank, &server, &mut output);
            let id = started.map_err(|error| {
                format!("cannot start {:?} as rank {rank}: {error}", self.command[0])
            })?;
            supervisor.ranks.insert(id, rank);
        }
        listen(front, events)?;
        let failures = supervisor.run(inbox);
        let forwarded = output.finish();
        for why in failures.iter().filter_map(|failure| failure.why.as_ref()) {
            warn(format_args!("{why}"));
        }
        forwarded.map_err(|error| format!("cannot pass on the ranks' output: {error}"))?;
        Ok(failures.first().map_or(ExitCode::SUCCESS, |failure| failure.status.into()))
    }

    fn wrapper_of(&self, rank: usize) -> Option<&str> {
        self.under.as_ref().filter(|it| it.0 == rank).map(|it| &*it.1)
    }

    /// Whether a user may type at the rank, which then has the terminal itself.
    fn is_interactive(&self, rank: usize) -> bool {
        self.wrapper_of(rank).is_some() && io::stdin().is_terminal()
    }

    fn command(&self, rank: usize, ranks: usize) -> Result<Command> {
        let mut command = Command::new(&self.command[0]);
        if let Some(wrapper) = self.wrapper_of(rank) {
            command = Command::new("sh");
            command.args(["-c", &format!("exec {wrapper} \"$@\""), "sh"]).arg(&self.command[0]);
        }
        let has_stdin = rank == 0 || self.is_interactive(rank);
        command.args(&self.command[1..]).stdin(if has_stdin {
            Stdio::inherit()
        } else {
            Stdio::null()
        });
        command
            .envs(self.variables()?)
            .env("PMI_RANK", rank.to_string())
            .env("PMI_SIZE", ranks.to_string());
        if !self.is_interactive(rank) {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        Ok(command)
    }

    /// Returns the rank's process ID.
    fn start(
        &self,
        mut command: Command,
        rank: usize,
        server: &pmi::Server,
        output: &mut Output,
    ) -> io::Result<i32> {
        let folder = self.output.as_deref().filter(|_| !self.is_interactive(rank));
        let files = folder.map(|folder| output::create_files(folder, rank)).transpose()?;
        let (ours, theirs) = UnixStream::pair()?;
        // Only this thread starts processes, so no other rank can inherit the socket.
        socket2::SockRef::from(&theirs).set_cloexec(false)?;
        // C's stdout is buffered by lines only on a terminal, and what is still buffered is lost at a crash.
        let is_piped = self.output.is_none() && !self.is_interactive(rank);
        let terminal = is_piped.then(sys::terminal_like_stdout).flatten().map(|[ours, theirs]| {
            command.stdout(theirs);
            ours
        });
        let mut child = command.env("PMI_FD", theirs.as_raw_fd().to_string()).spawn()?;
        drop((theirs, command));
        if let Some(streams) =
            terminal.or(child.stdout.take().map(Into::into)).zip(child.stderr.take())
        {
            let streams = [streams.0, streams.1.into()];
            match files {
                Some(files) => output.save(streams, rank, files)?,
                None => output.forward(streams, rank, self.tag)?,
            }
        }
        server.serve(rank, ours).map(|()| child.id() as i32)
    }
}

/// Turns the ends of children, and the signals that the `front` passes on, into events.
fn listen(mut front: UnixStream, events: Sender<Event>) -> io::Result<()> {
    let exits = events.clone();
    Thread::new().spawn(move || {
        while let Ok((id, status)) = sys::wait_for_child() {
            let _ = exits.send(Event::Exited(id, status));
        }
    })?;
    Thread::new().spawn(move || {
        let mut message = [0; 2];
        while front.read_exact(&mut message).is_ok() {
            let signal = message[0].into();
            // The send fails once the ranks have ended. By then we are only waiting for a slow reader
            // of their output, and a signal may cut that short.
            if events.send(Event::Signal(signal, message[1] == 1)).is_err()
                && front::ENDING.contains(&signal)
            {
                std::process::exit(128 + signal);
            }
        }
        // The front has died, and the job must not outlive it.
        family::kill_descendants(&[]);
        std::process::exit(1);
    })?;
    Ok(())
}
