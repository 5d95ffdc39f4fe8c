//! The one background thread of a process, which speaks for endpoints whose programs are busy.

use std::io;
use std::sync::{Mutex, Weak};
use std::time::Duration;

use super::lock;

pub(super) const INTERVAL: Duration = Duration::from_millis(25);

pub(crate) trait Tend: Send + Sync {
    /// Acknowledges, retransmits and answers probes if the program has not. Runs no handler.
    fn tend(&self);
}

/// The thread runs exactly while this is not empty.
static KEPT: Mutex<Vec<Weak<dyn Tend>>> = Mutex::new(Vec::new());

pub(super) fn keep(endpoint: Weak<dyn Tend>) -> io::Result<()> {
    let mut kept = lock(&KEPT);
    if kept.is_empty() {
        std::thread::Builder::new().name("amcell-keeper".into()).spawn(run)?;
    }
    kept.push(endpoint);
    Ok(())
}

fn run() {
    let mut round = Vec::new();
    loop {
        std::thread::sleep(INTERVAL);
        let mut kept = lock(&KEPT);
        kept.retain(|endpoint| endpoint.strong_count() > 0);
        if kept.is_empty() {
            return;
        }
        round.clone_from(&kept);
        drop(kept);
        round
            .drain(..)
            .filter_map(|endpoint| endpoint.upgrade())
            .for_each(|endpoint| endpoint.tend());
    }
}
