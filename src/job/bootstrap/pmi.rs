//! The client side of PMI-1, as Flux RFC 13 describes it.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::{Exchange, LATE, Place, Result};

const MAX_LINE_BYTES: u64 = 8192;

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
    // for one `dup`, which fails cleanly if it is not open.
    Ok(unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned()?.into())
}

impl Pmi {
    pub fn open(fd: usize, place: Place) -> Result<Self> {
        let socket = duplicate(fd).and_then(|socket| socket.r#type().map(|_| socket));
        let socket = socket.map_err(|error| format!("PMI_FD is {fd}, which is not the launcher's socket ({error}); did a wrapper close it?"))?;
        let mut pmi = Self { socket: BufReader::new(socket), place, store: String::new() };
        pmi.command("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        pmi.command("get_maxes", "maxes")?;
        pmi.store = pmi
            .command("get_my_kvsname", "my_kvsname")?
            .remove("kvsname")
            .ok_or("the launcher gave no kvsname")?;
        Ok(pmi)
    }

    /// Sends a command, and returns the fields of its answer. Errors never quote a value, which
    /// may be the key.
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
        let pairs = line.split_whitespace().filter_map(|pair| pair.split_once('='));
        let fields: HashMap<String, String> =
            pairs.map(|(key, value)| (key.into(), value.into())).collect();
        if fields.get("cmd").is_some_and(|cmd| cmd == expected)
            && fields.get("rc").is_none_or(|code| code == "0")
        {
            return Ok(fields);
        }
        Err(format!(
            "the launcher refused PMI {name}: {}",
            fields.get("msg").map_or("no reason given", String::as_str)
        ))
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

    fn finish(&mut self) -> Result<()> {
        self.command("barrier_in", "barrier_out")?;
        self.command("finalize", "finalize_ack").map(drop)
    }
}
