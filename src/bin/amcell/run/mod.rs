//! `amcell run`.

mod group;
mod output;
mod pmi;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::Builder as Thread;
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::{Result, warn};
use group::Group;

/// A rank's failure soon makes others fail. This long is allowed to learn of all that were first.
const SETTLE_TIME: Duration = Duration::from_millis(100);
/// How long ranks have between SIGTERM and SIGKILL.
const GRACE_TIME: Duration = Duration::from_millis(900);

/// Run a program as a job of several ranks on this machine.
#[derive(clap::Args)]
#[command(after_help = "Rank 0 gets stdin. If a rank fails, the job ends with that rank's status.

Examples:
  amcell run -n 4 -- target/release/histogram
  amcell run -n 2 --tag -- ./solver --steps 100")]
pub struct Run {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    ranks: u16,
    /// Start each line of output with its rank
    #[arg(long)]
    tag: bool,
    /// Encrypt what the ranks send over UDP, as AMCELL_ENCRYPT=1 does
    #[arg(long)]
    encrypt: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

enum Event {
    Exited(usize, io::Result<ExitStatus>),
    /// Why the job cannot go on, and the status to exit with.
    Failed(String, u8),
}

impl Run {
    pub fn run(self) -> Result<ExitCode> {
        let (events, inbox) = mpsc::channel();
        let mut signals = signal_hook::iterator::Signals::new([SIGHUP, SIGINT, SIGTERM])?;
        let interrupts = events.clone();
        Thread::new().spawn(move || {
            for signal in signals.forever() {
                let why = format!("interrupted by {}", signal_name(signal));
                // Once the ranks have gone, only a slow reader of their output keeps us.
                if interrupts.send(Event::Failed(why, 128 + signal as u8)).is_err() {
                    std::process::exit(128 + signal);
                }
            }
        })?;

        let (mut group, mut output) = (Group::new()?, output::Output::default());
        let server = pmi::Server::new(self.ranks.into(), events.clone());
        let started = (0..self.ranks.into()).try_for_each(|rank| {
            (self.start(rank, &mut group, &server, &mut output, events.clone())).map_err(|error| {
                format!("cannot start {:?} as rank {rank}: {error}", self.command[0])
            })
        });
        let failures = if started.is_ok() {
            supervise(self.ranks.into(), &inbox, &mut group)
        } else {
            Vec::new()
        };
        drop((group, inbox));
        let forwarded = output.finish();
        started?;
        failures.iter().for_each(|(why, _)| warn(format_args!("{why}")));
        forwarded.map_err(|error| format!("cannot pass on the ranks' output: {error}"))?;
        Ok(failures.first().map_or(ExitCode::SUCCESS, |&(_, status)| status.into()))
    }

    fn start(
        &self,
        rank: usize,
        group: &mut Group,
        server: &pmi::Server,
        output: &mut output::Output,
        events: Sender<Event>,
    ) -> io::Result<()> {
        let (ours, theirs) = UnixStream::pair()?;
        // Only this thread starts processes, so no other rank can inherit the socket.
        socket2::SockRef::from(&theirs).set_cloexec(false)?;
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
            .env("PMI_FD", theirs.as_raw_fd().to_string())
            .env("PMI_RANK", rank.to_string())
            .env("PMI_SIZE", self.ranks.to_string())
            .envs(self.encrypt.then_some(("AMCELL_ENCRYPT", "1")));
        // Ranks are not in the terminal's foreground group, so they cannot read it themselves.
        command.stdin(match rank {
            0 if io::stdin().is_terminal() => Stdio::piped(),
            0 => Stdio::inherit(),
            _ => Stdio::null(),
        });
        let mut child = group.spawn(&mut command)?;
        drop(theirs);
        if let Some(mut stdin) = child.stdin.take() {
            Thread::new().spawn(move || io::copy(&mut io::stdin(), &mut stdin))?;
        }
        output.forward(&mut child, if self.tag { format!("[{rank}] ") } else { String::new() })?;
        server.serve(rank, ours)?;
        Thread::new().spawn(move || events.send(Event::Exited(rank, child.wait())))?;
        Ok(())
    }
}

/// Waits for the ranks, and ends the job if one fails. Returns the failures, the likely cause
/// first.
fn supervise(mut running: usize, inbox: &Receiver<Event>, group: &mut Group) -> Vec<(String, u8)> {
    let (mut failures, mut deadline, mut is_ending) = (Vec::new(), None::<Instant>, false);
    while running > 0 {
        let left = deadline
            .map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        match inbox.recv_timeout(left) {
            Ok(Event::Exited(rank, status)) => {
                running -= 1;
                group.on_exit(rank);
                failures.extend(
                    failure_of(rank, status).filter(|_| !is_ending).map(|failure| (false, failure)),
                );
            }
            Ok(Event::Failed(why, status)) => {
                failures.extend((!is_ending).then_some((true, (why, status))))
            }
            Err(_) if is_ending => break,
            Err(_) => {
                group.terminate();
                (deadline, is_ending) = (Some(Instant::now() + GRACE_TIME), true);
            }
        }
        deadline = deadline.or((!failures.is_empty()).then(|| Instant::now() + SETTLE_TIME));
    }
    // A rank that was killed tells more than those that noticed, and than its missing PMI.
    failures.sort_by_key(|&(is_indirect, (_, status))| (status < 128, is_indirect));
    failures.into_iter().map(|(_, failure)| failure).collect()
}

fn failure_of(rank: usize, status: io::Result<ExitStatus>) -> Option<(String, u8)> {
    match status.map(|status| (status.code(), status.signal().unwrap_or(0))) {
        Ok((Some(0), _)) => None,
        Ok((Some(code), _)) => Some((format!("rank {rank} exited with status {code}"), code as u8)),
        Ok((None, signal)) => {
            Some((format!("rank {rank} was killed by {}", signal_name(signal)), 128 + signal as u8))
        }
        Err(error) => Some((format!("rank {rank} cannot be waited for: {error}"), 1)),
    }
}

fn signal_name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal)
        .map_or_else(|| format!("signal {signal}"), String::from)
}
