//! Ctrl-C, and the line that shows progress on a terminal.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};

/// The status of a command that Ctrl-C has ended.
pub const STATUS: u8 = 130;
/// A benchmark that is stuck in a wait gets this long to print what it has.
const GRACE: Duration = Duration::from_secs(4);

static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub fn watch() -> io::Result<()> {
    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?;
    std::thread::Builder::new().spawn(move || {
        signals.forever().next();
        IS_INTERRUPTED.store(true, Ordering::Relaxed);
        std::thread::sleep(GRACE);
        std::process::exit(STATUS.into());
    })?;
    Ok(())
}

#[inline]
pub fn is_interrupted() -> bool {
    IS_INTERRUPTED.load(Ordering::Relaxed)
}

/// Replaces the line that says what is being measured.
pub fn show_progress(text: &str) {
    if io::stderr().is_terminal() {
        let _ = write!(io::stderr(), "\r\x1b[K{text}");
    }
}
