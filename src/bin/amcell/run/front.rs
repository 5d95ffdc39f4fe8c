//! The process that the shell sees. It passes signals on, and ends as the job does.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use libc::{SIGALRM, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use signal_hook::low_level::emulate_default_handler;

use super::{family, sys};
use crate::Result;

/// The signals that ask a job to end.
pub const ENDING: [i32; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];

/// The signals that are passed on. A signal that was ignored at the start stays ignored, in the ranks too.
pub fn passed_on() -> Vec<i32> {
    let others = [SIGUSR1, SIGUSR2, SIGALRM, SIGTSTP, SIGCONT];
    ENDING.into_iter().chain(others).filter(|&signal| !sys::is_ignored(signal)).collect()
}

/// Tells the `supervisor` of each signal: its number, and whether the terminal has sent it. The
/// `inherited` processes are not the job's.
pub fn stand_in_for(supervisor: i32, mut line: UnixStream, inherited: &[i32]) -> Result<ExitCode> {
    let mut signals = SignalsInfo::<WithRawSiginfo>::new(passed_on())?;
    let received = Arc::new(AtomicU64::new(0));
    let noted = Arc::clone(&received);
    std::thread::Builder::new().spawn(move || {
        for info in signals.forever() {
            let signal = info.si_signo;
            // A typed key signals the whole group, ranks included. Only the kernel gives codes above 0.
            let is_typed = matches!(signal, SIGINT | SIGQUIT | SIGTSTP) && info.si_code > 0;
            noted.fetch_or(1 << signal, SeqCst);
            let _ = line.write_all(&[signal as u8, is_typed.into()]);
            if signal == SIGTSTP {
                let _ = emulate_default_handler(signal);
            }
        }
    })?;
    let status = loop {
        match sys::wait_for_child()? {
            (id, status) if id == supervisor => break status,
            _ => {}
        }
    };
    if status.signal().is_some() {
        family::kill_descendants(inherited);
    }
    let code = status.code().unwrap_or(128 + status.signal().unwrap_or(0));
    // A shell goes on with its script after Ctrl-C, unless the command has died of it.
    if code == 128 + SIGINT && received.load(SeqCst) & 1 << SIGINT != 0 {
        emulate_default_handler(SIGINT)?;
    }
    Ok((code as u8).into())
}
