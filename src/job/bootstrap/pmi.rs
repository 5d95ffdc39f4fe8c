//! The client side of PMI-1, as Flux RFC 13 describes it.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::environment::{number, place};
use super::exchange::{CHILD, Exchange, LATE};
use super::parse::{self, Result};

const MAX_LINE_BYTES: u64 = 8192;
/// How long the launcher has to take a rank's last words.
const PARTING_TIME: Duration = Duration::from_secs(2);

pub(super) struct Pmi {
    /// Launchers use a Unix or a TCP socket.
    socket: BufReader<Socket>,
    place: (usize, usize),
    deadline: Instant,
    store: String,
}

#[allow(unsafe_code)]
fn duplicate(fd: usize) -> io::Result<Socket> {
    let fd = i32::try_from(fd).map_err(|_| io::ErrorKind::InvalidInput)?;
    // SAFETY: the launcher gave this descriptor to the process for this use. It is only borrowed
    // for calls that fail cleanly if it is not open.
    let given = unsafe { BorrowedFd::borrow_raw(fd) };
    let socket = Socket::from(given.try_clone_to_owned()?);
    socket.r#type()?;
    // A program that this one starts must not speak for it.
    socket2::SockRef::from(&given).set_cloexec(true).map(|()| socket)
}

impl Pmi {
    pub fn open(deadline: Instant) -> Result<Self> {
        let place = place("PMI_RANK", "PMI_SIZE")?;
        let fd = number("PMI_FD")?;
        let socket = duplicate(fd).map_err(|error| match error.raw_os_error() {
            Some(libc::EMFILE) => format!("cannot talk to the launcher: {error}"),
            _ => format!(
                "PMI_FD is {fd}, which is not the launcher's socket ({error}); a wrapper may have closed it, and {CHILD}"
            ),
        })?;
        let mut pmi =
            Self { socket: BufReader::new(socket), place, deadline, store: String::new() };
        pmi.command("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        pmi.command("get_maxes", "maxes")?;
        pmi.store = pmi
            .command("get_my_kvsname", "my_kvsname")?
            .remove("kvsname")
            .ok_or("the launcher gave no kvsname")?;
        Ok(pmi)
    }

    /// Sends a command, and returns the fields of its answer.
    fn command(&mut self, command: &str, expected: &str) -> Result<HashMap<String, String>> {
        let name = command.split(' ').next().unwrap_or_default();
        let mut line = String::new();
        let mut converse = || {
            let left = self.deadline.saturating_duration_since(Instant::now());
            self.socket.get_ref().set_read_timeout(Some(left.max(Duration::from_millis(1))))?;
            // Slurm needs each command in one write.
            self.socket.get_mut().write_all(format!("cmd={command}\n").as_bytes())?;
            self.socket.by_ref().take(MAX_LINE_BYTES).read_line(&mut line)
        };
        match converse() {
            Ok(0) => return Err(format!("the launcher hung up during PMI {name}")),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                return Err(format!("not every rank joined {LATE}"));
            }
            Err(error) => return Err(format!("PMI {name} failed: {error}")),
            Ok(_) => {}
        }
        parse::pmi_answer(&line, name, expected)
    }
}

impl Exchange for Pmi {
    fn place(&self) -> (usize, usize) {
        self.place
    }

    fn share(&mut self, round: &str, word: &str, deadline: Instant) -> Result<()> {
        self.deadline = deadline;
        if !word.is_empty() {
            let store = &self.store;
            let rank = self.place.0;
            self.command(
                &format!("put kvsname={store} key=amcell-{round}-{rank} value={word}"),
                "put_result",
            )?;
        }
        self.command("barrier_in", "barrier_out").map(drop)
    }

    fn get(&mut self, round: &str, rank: usize, deadline: Instant) -> Result<String> {
        self.deadline = deadline;
        let question = format!("get kvsname={} key=amcell-{round}-{rank}", self.store);
        let value = self.command(&question, "get_result")?.remove("value");
        value.ok_or_else(|| format!("the launcher has no {round} for rank {rank}"))
    }

    /// Only `amcell run` understands this.
    fn excuse(&mut self) {
        self.deadline = Instant::now() + PARTING_TIME;
        if self.store == "amcell" {
            _ = self.command("put kvsname=amcell key=amcell-bystander value=1", "put_result");
        }
    }

    fn finalize(&mut self) {
        self.deadline = Instant::now() + PARTING_TIME;
        _ = self.command("finalize", "finalize_ack");
    }
}
