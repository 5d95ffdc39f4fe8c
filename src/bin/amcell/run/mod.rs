//! `amcell run`.
//!
//! The command forks into a front, which the shell waits for, and a supervisor. The ranks stay in
//! the process group that the shell has made, so the terminal and job control treat them as any
//! command. Their parent is the supervisor, in a group of its own. It outlives the front however that
//! dies, and then kills them all.

mod family;
mod front;
mod output;
pub mod pmi;
mod supervisor;
mod sys;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::sync::mpsc::{self, Sender};
use std::thread::Builder as Thread;

use crate::{Result, warn};
use output::Output;
use supervisor::{Event, Supervisor};

/// Run a program as a job of several ranks on this machine.
#[derive(clap::Args)]
#[command(after_help = "Rank 0 gets stdin. If a rank fails, the job ends with that rank's status.
Signals are passed on to the ranks. A second Ctrl-C ends even ranks that ignore the first.
SIGUSR1 makes the job report what each rank is waiting for.

Examples:
  amcell run -n 4 -- target/release/histogram
  amcell run -n 2 --tag -- ./solver --steps 100")]
pub struct Run {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = crate::values::count::<1, u16>)]
    ranks: u16,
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

impl Run {
    #[allow(unsafe_code)]
    pub fn run(self) -> Result<ExitCode> {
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
                self.supervise(back).inspect_err(|_| family::kill_descendants(&[]))
            }
        }
    }

    fn supervise(self, front: UnixStream) -> Result<ExitCode> {
        let (group, ignores_ttou) = (sys::group_of(0), sys::is_ignored(libc::SIGTTOU));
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
        let (mut supervisor, mut output) = (Supervisor::new(group), Output::default());
        let notices = events.clone();
        let server =
            pmi::Server::new(self.ranks.into(), move |it| _ = notices.send(Event::Pmi(it)));
        for rank in 0..self.ranks.into() {
            let mut command = self.command(rank)?;
            sys::prepare_rank(command.process_group(group), ignores_ttou);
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

    fn command(&self, rank: usize) -> Result<Command> {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).stdin(if rank == 0 {
            Stdio::inherit()
        } else {
            Stdio::null()
        });
        command
            .env("PMI_RANK", rank.to_string())
            .env("PMI_SIZE", self.ranks.to_string())
            .envs(self.encrypt.then_some(("AMCELL_ENCRYPT", "1")))
            .envs(self.no_encrypt.then_some(("AMCELL_ENCRYPT", "0")));
        if let Some(folder) = &self.output {
            let create = |ending| {
                let path = folder.join(format!("rank-{rank}.{ending}"));
                let file = std::fs::create_dir_all(folder).and_then(|()| File::create(&path));
                file.map_err(|error| format!("cannot write {}: {error}", path.display()))
            };
            command.stdout(create("out")?).stderr(create("err")?);
        } else {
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
        let (ours, theirs) = UnixStream::pair()?;
        // Only this thread starts processes, so no other rank can inherit the socket.
        socket2::SockRef::from(&theirs).set_cloexec(false)?;
        let mut child = command.env("PMI_FD", theirs.as_raw_fd().to_string()).spawn()?;
        drop(theirs);
        output.forward(&mut child, rank, self.tag)?;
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
