//! A process group that cannot outlive this process.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

/// Passes on each signal named on its stdin, and kills the group when that closes, as it does
/// however we die.
const WATCHDOG: &str =
    "trap '' HUP INT TERM; while read -r signal; do kill -s \"$signal\" 0; done; kill -s KILL 0";

/// The watchdog leads the group. Dropping this kills all that is left in it.
pub struct Group(Child);

impl Group {
    pub fn new() -> io::Result<Self> {
        let mut command = Command::new("/bin/sh");
        command
            .args(["-c", WATCHDOG])
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        command.spawn().map(Self)
    }

    pub fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        #[cfg(target_os = "linux")]
        die_with_parent(command);
        command.process_group(self.0.id() as i32).spawn()
    }

    pub fn terminate(&mut self) {
        // If the watchdog has gone, so has its group.
        let _ = self.0.stdin.as_mut().map(|stdin| stdin.write_all(b"TERM\n"));
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // Waiting closes the watchdog's stdin first.
        let _ = self.0.wait();
    }
}

/// Covers a rank that leaves the group.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn die_with_parent(command: &mut Command) {
    // SAFETY: between fork and exec the closure makes one system call, and touches no memory.
    unsafe {
        command.pre_exec(|| {
            match libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            }
        });
    }
}
