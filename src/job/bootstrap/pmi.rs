//! The client side of PMI-1, as Flux RFC 13 describes it.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::BorrowedFd;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::{CHILD, Exchange, LATE, Place, Result, parse};

const MAX_LINE_BYTES: u64 = 8192;

/// The ID of the process that has joined, and its connection to the launcher. That stays open, so that the
/// launcher ends the job if this rank fails.
static JOINED: Mutex<Option<(u32, Pmi)>> = Mutex::new(None);

/// Lets `talk` go on with the conversation, unless this is a child of the process that has it.
fn resume(talk: impl FnOnce(&mut Option<(u32, Pmi)>)) {
    if let Ok(mut joined) = JOINED.try_lock()
        && let Some((_, pmi)) = joined.as_mut().filter(|it| it.0 == std::process::id())
    {
        pmi.place.deadline = Instant::now() + Duration::from_secs(2);
        talk(&mut joined);
    }
}

/// Tells the launcher that this rank may now leave.
pub(in crate::job) fn finalize() {
    resume(|joined| _ = joined.take().map(|(_, mut pmi)| pmi.command("finalize", "finalize_ack")));
}

/// Tells `amcell run` that if this rank fails now, another has failed first.
pub(in crate::job) fn excuse() {
    resume(|joined| {
        if let Some((_, pmi)) = joined.as_mut().filter(|it| it.1.store == "amcell") {
            let _ = pmi.command("put kvsname=amcell key=amcell-bystander value=1", "put_result");
        }
    });
}

/// A program may also end well without `finish`.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
fn finalize_at_a_good_exit() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(i32, *mut libc::c_void), data: *mut libc::c_void) -> i32;
    }
    extern "C" fn handler(status: i32, _: *mut libc::c_void) {
        if status == 0 {
            finalize();
        }
    }
    // SAFETY: this is glibc's signature, and the handler does not unwind.
    unsafe { on_exit(handler, std::ptr::null_mut()) };
}

/// Only glibc tells an exit handler the status, so elsewhere every exit must pass for a good one.
#[cfg(not(target_env = "gnu"))]
fn finalize_at_a_good_exit() {
    finalize();
}

pub(super) struct Pmi {
    /// Launchers use a Unix or a TCP socket.
    socket: BufReader<Socket>,
    place: Place,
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
    pub fn open(fd: usize, place: Place) -> Result<Self> {
        let socket = duplicate(fd).map_err(|error| format!("PMI_FD is {fd}, which is not the launcher's socket ({error}); a wrapper may have closed it, and {CHILD}"))?;
        let mut pmi = Self { socket: BufReader::new(socket), place, store: String::new() };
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
            let left = self.place.deadline.saturating_duration_since(Instant::now());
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
    fn trade(&mut self, round: &str, word: &str) -> Result<Vec<String>> {
        let (store, size) = (self.store.clone(), self.place.size);
        self.command(
            &format!("put kvsname={store} key=amcell-{round}-{} value={word}", self.place.rank),
            "put_result",
        )?;
        self.command("barrier_in", "barrier_out")?;
        let get = |rank| {
            let mut fields = self
                .command(&format!("get kvsname={store} key=amcell-{round}-{rank}"), "get_result")?;
            fields
                .remove("value")
                .ok_or_else(|| format!("the launcher has no {round} for rank {rank}"))
        };
        (0..size).map(get).collect()
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.command("barrier_in", "barrier_out")?;
        *crate::unwind::lock(&JOINED) = Some((std::process::id(), *self));
        finalize_at_a_good_exit();
        Ok(())
    }
}
