//! The only way from the library to the `log` facade.
//!
//! A logger is the program's code. It may block or panic, so it must not run under a lock of ours,
//! or on the keeper's thread. A line is therefore first noted in a list of the current thread's,
//! and that list is flushed where no lock is held.

use std::cell::{Cell, RefCell};

use crate::unwind::shielded;

/// Further lines are dropped until the list has been flushed.
const MAX_LINES: usize = 64;

thread_local! {
    static LINES: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) };
    /// Every poll looks at this, which costs less than a look at the list.
    static HAS_LINES: Cell<bool> = const { Cell::new(false) };
    static IS_POSTPONED: Cell<bool> = const { Cell::new(false) };
}

pub(crate) struct Line {
    pub level: log::Level,
    pub target: &'static str,
    pub text: String,
}

/// Notes a line for this thread's next [`flush`]. It can be used anywhere.
macro_rules! log_later {
    ($level:ident, $($text:tt)+) => {
        if log::Level::$level <= log::max_level() {
            let (level, text) = (log::Level::$level, format!($($text)+));
            $crate::logging::note($crate::logging::Line { level, target: module_path!(), text });
        }
    };
}

/// Logs a line at once. The caller must hold no lock.
macro_rules! log_now {
    ($($line:tt)+) => {{
        $crate::logging::log_later!($($line)+);
        $crate::logging::flush();
    }};
}

pub(crate) use {log_later, log_now};

#[cold]
pub(crate) fn note(line: Line) {
    // The list is gone only while its thread ends, and the line is then lost.
    let _ = LINES.try_with(|lines| keep(&mut lines.borrow_mut(), [line]));
    HAS_LINES.set(true);
}

/// Adds as many of `more` to `lines` as fit the limit.
pub(crate) fn keep(lines: &mut Vec<Line>, more: impl IntoIterator<Item = Line>) {
    lines.extend(more.into_iter().take(MAX_LINES.saturating_sub(lines.len())));
}

/// Takes the lines that this thread has noted, so that another thread can log them.
pub(crate) fn take() -> Vec<Line> {
    HAS_LINES.set(false);
    LINES.try_with(RefCell::take).unwrap_or_default()
}

/// Gives the logger the lines that this thread has noted. The caller must hold no lock.
#[inline(always)]
pub(crate) fn flush() {
    #[cold]
    fn write_all() {
        for Line { level, target, text } in take() {
            shielded(|| log::log!(target: target, level, "{text}"));
        }
    }
    if HAS_LINES.get() && !IS_POSTPONED.get() {
        write_all();
    }
}

/// Runs `body`, whose lines wait for a later flush. It is for polls that may have interrupted the logger itself.
#[cfg(target_os = "linux")]
pub(crate) fn postponed<R>(body: impl FnOnce() -> R) -> R {
    let before = IS_POSTPONED.replace(true);
    let outcome = body();
    IS_POSTPONED.set(before);
    outcome
}
