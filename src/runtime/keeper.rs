//! The keeper: the one background thread of a process. It acknowledges and answers probes for
//! endpoints whose programs are busy, which is how a peer tells busy from dead.
//!
//! `fork` copies only the calling thread, so a child has no keeper until it needs one. The fork
//! waits for the keeper to finish its round, so the child inherits no lock that is held.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::io;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, Weak};
use std::thread::Thread;
use std::time::{Duration, Instant};

use crate::unwind::{lock, shielded};

pub(crate) const KEEPER_INTERVAL: Duration = Duration::from_millis(25);
/// How often the keeper wakes, only to count a beat, while long runs of handlers ask for that.
const QUICK_BEAT: Duration = Duration::from_millis(2);

/// What the keeper does for an endpoint.
pub(crate) trait BackgroundProgress: Send + Sync {
    /// Acknowledges, retransmits and answers probes if the program has not. It must not wait, or
    /// run any of the program's code, as that would hold up every other endpoint.
    fn visit(&self);
}

struct Kept {
    /// The thread runs exactly while this is not empty.
    endpoints: Vec<Weak<dyn BackgroundProgress>>,
    thread: Option<Thread>,
    has_fork_handlers: bool,
}

static KEPT: Mutex<Kept> =
    Mutex::new(Kept { endpoints: Vec::new(), thread: None, has_fork_handlers: false });
/// Held for each round. It is apart from `KEPT` so that binding an endpoint need not wait for one.
static ROUND: Mutex<()> = Mutex::new(());
/// Counts the times that the keeper has woken.
pub(super) static BEATS: AtomicU64 = AtomicU64::new(0);
/// At 0 the keeper sleeps until its next round. Each time that it wakes, it counts this down.
static QUICK_BEATS_LEFT: AtomicU8 = AtomicU8::new(0);

thread_local! {
    /// Both locks, while this thread forks.
    static HELD: RefCell<Option<(MutexGuard<'static, ()>, MutexGuard<'static, Kept>)>> =
        const { RefCell::new(None) };
}

pub(super) fn keep(endpoint: Weak<dyn BackgroundProgress>) -> io::Result<()> {
    let mut kept = lock(&KEPT);
    if !kept.has_fork_handlers {
        crate::fork::count_forks()?;
        // SAFETY: the handlers are plain functions that do not unwind.
        match unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) } {
            0 => kept.has_fork_handlers = true,
            error => return Err(io::Error::from_raw_os_error(error)),
        }
    }
    if kept.endpoints.is_empty() {
        crate::thread::spawn_thread("amcell-keeper", run)?;
    }
    kept.endpoints.push(endpoint);
    Ok(())
}

fn run() {
    lock(&KEPT).thread = Some(std::thread::current());
    let mut round = Vec::new();
    loop {
        beat_until(Instant::now() + KEEPER_INTERVAL);
        let _in_round = lock(&ROUND);
        let mut kept = lock(&KEPT);
        kept.endpoints.retain(|endpoint| endpoint.strong_count() > 0);
        if kept.endpoints.is_empty() {
            return;
        }
        round.clone_from(&kept.endpoints);
        drop(kept);
        for endpoint in round.drain(..).filter_map(|endpoint| endpoint.upgrade()) {
            // A bug that one endpoint meets must not leave all the others without a keeper.
            shielded(|| endpoint.visit());
        }
    }
}

/// Has [`BEATS`] change within [`QUICK_BEAT`]. That takes a system call only after a pause.
#[inline]
pub(super) fn beat_quickly() {
    if QUICK_BEATS_LEFT.load(Ordering::Relaxed) < 2
        && QUICK_BEATS_LEFT.swap(2, Ordering::SeqCst) == 0
    {
        lock(&KEPT).thread.iter().for_each(Thread::unpark);
    }
}

fn beat_until(deadline: Instant) {
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        let counted =
            QUICK_BEATS_LEFT.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |n| n.checked_sub(1));
        std::thread::park_timeout(if counted == Ok(2) { left.min(QUICK_BEAT) } else { left });
        BEATS.fetch_add(1, Ordering::Relaxed);
    }
}

extern "C" fn before_fork() {
    let _ = HELD.try_with(|held| held.replace(Some((lock(&ROUND), lock(&KEPT)))));
}

extern "C" fn in_parent() {
    let _ = HELD.try_with(RefCell::take);
}

/// The parent's keeper goes on with the parent's endpoints, so the child's must leave them alone.
extern "C" fn in_child() {
    if let Ok(Some((_round, mut kept))) = HELD.try_with(RefCell::take) {
        kept.endpoints.clear();
    }
}
