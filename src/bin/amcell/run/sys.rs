//! The calls on processes and signals that the standard library lacks.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;

fn check(result: i32) -> io::Result<i32> {
    if result == -1 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Returns the child's ID, or `None` in the child.
///
/// # Safety
/// The process must have only one thread.
pub unsafe fn fork() -> io::Result<Option<i32>> {
    // SAFETY: with no other thread, the child inherits no lock that is held.
    check(unsafe { libc::fork() }).map(|id| Some(id).filter(|&id| id != 0))
}

/// Whether `signal` is ignored, as SIGHUP is under `nohup`.
pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and this only reads the current one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Ignores `signal`, or gives it its default action.
pub fn set_ignored(signal: i32, is_ignored: bool) {
    // SAFETY: neither of these is a handler.
    unsafe { libc::signal(signal, if is_ignored { libc::SIG_IGN } else { libc::SIG_DFL }) };
}

pub fn kill(process: i32, signal: i32) {
    // SAFETY: it touches no memory.
    unsafe { libc::kill(process, signal) };
}

/// The process group of a process, or with 0 of this one.
pub fn group_of(process: i32) -> i32 {
    // SAFETY: it touches no memory.
    unsafe { libc::getpgid(process) }
}

pub fn leave_group() -> io::Result<()> {
    // SAFETY: it touches no memory.
    check(unsafe { libc::setpgid(0, 0) }).map(drop)
}

/// Waits until any child has ended. It fails if there is none.
pub fn wait_for_child() -> io::Result<(i32, ExitStatus)> {
    let mut status = 0;
    loop {
        // SAFETY: it writes only to `status`.
        match check(unsafe { libc::wait(&mut status) }) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => return outcome.map(|id| (id, ExitStatus::from_raw(status))),
        }
    }
}

/// Whether `file` has input or has ended within `timeout`.
pub fn is_readable(file: impl AsFd, timeout: Duration) -> bool {
    let mut entry = libc::pollfd { fd: file.as_fd().as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: it is given one entry.
    unsafe { libc::poll(&mut entry, 1, timeout.as_millis() as i32) > 0 }
}

/// Our end and a rank's of a new terminal, if stdout is one and the system has another. It passes bytes on
/// unchanged.
pub fn terminal_like_stdout() -> Option<[OwnedFd; 2]> {
    // SAFETY: all zeros is valid for both structures, and the two descriptors are new.
    unsafe {
        let (mut modes, mut size): (libc::termios, libc::winsize) = std::mem::zeroed();
        check(libc::tcgetattr(libc::STDOUT_FILENO, &mut modes)).ok()?;
        libc::ioctl(libc::STDOUT_FILENO, libc::TIOCGWINSZ, &mut size);
        modes.c_oflag &= !libc::OPOST;
        let [mut ours, mut theirs] = [0; 2];
        check(libc::openpty(
            &mut ours,
            &mut theirs,
            std::ptr::null_mut(),
            &raw mut modes,
            &raw mut size,
        ))
        .ok()?;
        Some([ours, theirs].map(|end| {
            libc::fcntl(end, libc::F_SETFD, libc::FD_CLOEXEC);
            OwnedFd::from_raw_fd(end)
        }))
    }
}

/// Sets the limit on descriptors as near to `limit` as is allowed, and returns the old one.
pub fn set_descriptor_limit(limit: libc::rlim_t) -> libc::rlim_t {
    let mut old = libc::rlimit { rlim_cur: limit, rlim_max: limit };
    // SAFETY: each is given one structure.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut old);
        libc::setrlimit(
            libc::RLIMIT_NOFILE,
            &libc::rlimit { rlim_cur: limit.min(old.rlim_max), ..old },
        );
    }
    old.rlim_cur
}

/// Makes this process the parent of each of its descendants that loses its own.
pub fn adopt_orphans() {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_child_subreaper(Some(rustix::process::getpid()));
}

/// Makes the rank die when the calling thread does. It also restores the rank's action for SIGTTOU,
/// and its limit on `descriptors`, which the supervisor has changed.
pub fn prepare_rank(command: &mut Command, ignores_ttou: bool, descriptors: libc::rlim_t) {
    let prepare = move || {
        set_ignored(libc::SIGTTOU, ignores_ttou);
        set_descriptor_limit(descriptors);
        #[cfg(target_os = "linux")]
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
        Ok(())
    };
    // SAFETY: between fork and exec the closure makes only system calls.
    unsafe { command.pre_exec(prepare) };
}
