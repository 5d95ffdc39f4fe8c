//! Watching the ranks, and ending the job when one fails.

use std::collections::{HashMap, HashSet};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use libc::{SIGCONT, SIGKILL, SIGPIPE, SIGTERM, SIGTSTP};

use super::front::ENDING;
use super::pmi::Notice;
use super::{family, sys};

/// A rank's failure soon makes others fail, and the cause may not be the first to exit. So failures
/// are collected for this long after the first.
const SETTLE_TIME: Duration = Duration::from_millis(100);
/// The same, while all ranks that have failed are bystanders, so that the cause is still to come.
const BYSTANDER_SETTLE_TIME: Duration = Duration::from_millis(900);
/// A rank that is dumping core is waited for, as its dump would be cut short, and it may be the cause.
const DUMP_TIME: Duration = Duration::from_secs(120);
/// How long ranks have between SIGTERM and SIGKILL.
const GRACE_TIME: Duration = Duration::from_millis(900);
/// A signal that comes again sooner than this is the same one, sent to us and to our group.
const REPEAT_TIME: Duration = Duration::from_millis(250);

pub enum Event {
    Exited(i32, ExitStatus),
    Pmi(Notice),
    /// A signal, and whether the terminal has sent it to the ranks' group.
    Signal(i32, bool),
}

pub struct Failure {
    /// What to tell the user, unless it goes without saying.
    pub why: Option<String>,
    pub status: u8,
    rank: Option<usize>,
}

pub struct Supervisor {
    /// The ranks that are running, by process ID.
    pub ranks: HashMap<i32, usize>,
    /// The process group that they were started in.
    group: i32,
    failures: Vec<Failure>,
    bystanders: HashSet<usize>,
    /// The first signal that has asked the job to end, and when.
    interrupted: Option<(i32, Instant)>,
}

impl Supervisor {
    pub fn new(group: i32) -> Self {
        Self {
            ranks: HashMap::new(),
            group,
            failures: Vec::new(),
            bystanders: HashSet::new(),
            interrupted: None,
        }
    }

    /// Waits for the ranks, and leaves none of their processes. Returns the failures, the likely cause
    /// first.
    pub fn run(mut self, events: Receiver<Event>) -> Vec<Failure> {
        let mut failed_at = None;
        self.wait(&events, |supervisor| {
            supervisor.failures.first()?;
            let lacks_cause = supervisor.failures.iter().all(|it| supervisor.is_bystander(it));
            let settle_time = if lacks_cause { BYSTANDER_SETTLE_TIME } else { SETTLE_TIME };
            Some(*failed_at.get_or_insert_with(Instant::now) + settle_time)
        });
        let mut failures = std::mem::take(&mut self.failures);
        let dying =
            Vec::from_iter(self.ranks.iter().filter(|it| family::is_dying(*it.0)).map(|it| *it.1));
        for signal in [SIGTERM, SIGCONT] {
            self.everyone().for_each(|id| sys::kill(id, signal));
        }
        let since = Instant::now();
        self.wait(&events, |_| Some(since + GRACE_TIME));
        while self.ranks.values().any(|rank| dying.contains(rank))
            && since.elapsed() < DUMP_TIME
            && self.failures.iter().all(|it| it.rank.is_some())
        {
            let deadline = Instant::now() + SETTLE_TIME;
            self.wait(&events, |_| Some(deadline));
        }
        // Those ranks have failed by themselves, and not for our signals.
        failures.extend(
            self.failures.extract_if(.., |it| it.rank.is_some_and(|rank| dying.contains(&rank))),
        );
        self.everyone().for_each(|id| sys::kill(id, SIGKILL));
        family::kill_descendants(&[]);
        // The likeliest cause is a rank that a signal has killed, then one that has exited, then a
        // complaint of the PMI server's. Bystanders come last.
        failures.sort_by_key(|it| (self.is_bystander(it), it.status < 128, it.rank.is_none()));
        failures
    }

    fn is_bystander(&self, failure: &Failure) -> bool {
        failure.rank.is_some_and(|rank| self.bystanders.contains(&rank))
    }

    fn everyone(&self) -> impl Iterator<Item = i32> {
        HashSet::<_>::from_iter(family::descendants().into_iter().chain(self.ranks.keys().copied()))
            .into_iter()
    }

    /// Takes events in until no rank runs, or until the `deadline` if there is one.
    fn wait(
        &mut self,
        events: &Receiver<Event>,
        mut deadline: impl FnMut(&Self) -> Option<Instant>,
    ) {
        while !self.ranks.is_empty() {
            let left = deadline(self)
                .map_or(Duration::MAX, |it| it.saturating_duration_since(Instant::now()));
            match events.recv_timeout(left) {
                Ok(Event::Exited(id, status)) => self.on_exit(id, status),
                Ok(Event::Pmi(Notice::Failed(why))) => {
                    self.failures.push(Failure { why: Some(why), status: 1, rank: None })
                }
                Ok(Event::Pmi(Notice::Bystander(rank))) => _ = self.bystanders.insert(rank),
                Ok(Event::Signal(signal, is_typed)) => self.on_signal(signal, is_typed),
                Err(_) => return,
            }
        }
    }

    fn on_exit(&mut self, id: i32, status: ExitStatus) {
        let Some(rank) = self.ranks.remove(&id).filter(|_| !status.success()) else { return };
        let (why, status) = match (status.code(), status.signal().unwrap_or(0)) {
            (Some(code), _) => (Some(format!("rank {rank} exited with status {code}")), code),
            // A shell says nothing of these either.
            (None, signal @ (libc::SIGINT | SIGPIPE)) => (None, 128 + signal),
            (None, signal) if self.interrupted.is_some_and(|it| it.0 == signal) => {
                (None, 128 + signal)
            }
            (None, signal) => {
                (Some(format!("rank {rank} was killed by {}", name(signal))), 128 + signal)
            }
        };
        self.failures.push(Failure { why, status: status as u8, rank: Some(rank) });
    }

    fn on_signal(&mut self, signal: i32, is_typed: bool) {
        // A rank may have made a group of its own, as `timeout` does, which the terminal misses.
        let is_missed = |&id: &i32| !is_typed || sys::group_of(id) != self.group;
        let all = match signal {
            SIGTSTP | SIGCONT => Vec::from_iter(self.everyone()),
            _ => self.ranks.keys().copied().collect(),
        };
        all.into_iter().filter(is_missed).for_each(|id| sys::kill(id, signal));
        // The ranks may handle the first such signal as they like. A second one ends the job.
        if ENDING.contains(&signal)
            && self.interrupted.get_or_insert((signal, Instant::now())).1.elapsed() > REPEAT_TIME
        {
            let why = Some(format!("interrupted by {}", name(signal)));
            self.failures.push(Failure { why, status: 128 + signal as u8, rank: None });
        }
    }
}

fn name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal)
        .map_or_else(|| format!("signal {signal}"), String::from)
}
