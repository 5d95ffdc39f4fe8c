//! A process group that cannot outlive this process.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

/// Each line of its stdin is a signal to pass on (or `-`), and the live ranks. When stdin closes,
/// as it does however we die, it kills them all. A rank may have made a group of its own, as
/// `timeout` does, so those groups are signalled besides ours.
const WATCHDOG: &str = r#"trap '' HUP INT TERM
while read -r signal listed; do
    groups=$listed
    [ "$signal" = - ] || kill -s "$signal" -- $groups 0
done
kill -s KILL -- $groups 0"#;

/// The watchdog leads the group. Dropping this kills all that is left in it.
pub struct Group {
    watchdog: Child,
    /// Process IDs by rank, until they have been waited for and could be another's.
    ranks: Vec<Option<u32>>,
}

impl Group {
    pub fn new() -> io::Result<Self> {
        let mut command = Command::new("/bin/sh");
        command
            .args(["-c", WATCHDOG])
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        Ok(Self { watchdog: command.spawn()?, ranks: Vec::new() })
    }

    /// Starts the next rank.
    pub fn spawn(&mut self, command: &mut Command) -> io::Result<Child> {
        #[cfg(target_os = "linux")]
        die_with_parent(command);
        let child = command.process_group(self.watchdog.id() as i32).spawn()?;
        self.ranks.push(Some(child.id()));
        self.tell("-");
        Ok(child)
    }

    pub fn on_exit(&mut self, rank: usize) {
        self.ranks[rank] = None;
        self.tell("-");
    }

    pub fn terminate(&mut self) {
        self.tell("TERM");
    }

    fn tell(&mut self, signal: &str) {
        let groups: String = self.ranks.iter().flatten().map(|id| format!(" -{id}")).collect();
        // If the watchdog has gone, so has its group.
        let _ = self
            .watchdog
            .stdin
            .as_mut()
            .map(|stdin| stdin.write_all(format!("{signal}{groups}\n").as_bytes()));
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // Waiting closes the watchdog's stdin first.
        let _ = self.watchdog.wait();
    }
}

/// Covers the moment before the watchdog hears of a rank.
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
