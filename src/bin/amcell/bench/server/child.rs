//! The `amcell serve` that a benchmark starts when it is given no server.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use crate::Result;

/// A server that is killed when this is dropped. It also exits by itself when its stdin closes.
pub struct OwnChild(Child);

impl Drop for OwnChild {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Starts a server on loopback, pinned to `cpu`, and returns its address.
pub fn spawn(cpu: usize) -> Result<(OwnChild, SocketAddr)> {
    let mut command = Command::new(std::env::current_exe()?);
    // Ctrl-C must not reach it, or the last turn would wait for it in vain.
    command
        .args(["serve", "--listen", "127.0.0.1:0", "--child-on", &cpu.to_string()])
        .process_group(0);
    let mut child = OwnChild(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
    let mut line = String::new();
    BufReader::new(child.0.stdout.take().ok_or("the server has no stdout")?)
        .read_line(&mut line)?;
    let address =
        line.trim().strip_prefix("listening on ").ok_or("the server did not start")?.parse()?;
    Ok((child, address))
}
