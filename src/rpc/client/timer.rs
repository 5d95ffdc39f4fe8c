//! Wakes tasks at their calls' deadlines, even while the endpoint's thread is kept busy.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::Waker;
use std::time::Instant;

use crate::Clock;
use crate::logging::log_now;
use crate::unwind::{lock, shielded};

/// A deadline, and a number that tells equal ones apart.
pub(super) type Alarm = (Instant, u64);

/// Its thread starts with the first alarm, and ends when it is dropped.
pub(super) struct Timer(Arc<Shared>);

struct Shared {
    clock: Clock,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    alarms: BTreeMap<Alarm, Waker>,
    count: u64,
    /// When the thread next looks by itself. Only an earlier alarm has to wake it.
    wakes_at: Option<Instant>,
    has_started: bool,
    is_dropped: bool,
}

impl Timer {
    pub fn new(clock: Clock) -> Self {
        Self(Arc::new(Shared { clock, state: Mutex::default(), changed: Condvar::new() }))
    }

    pub fn now(&self) -> Instant {
        self.0.clock.now()
    }

    /// Has `waker` woken at `deadline`, in place of the one that `alarm` has.
    pub fn set(&self, alarm: &mut Option<Alarm>, deadline: Instant, waker: &Waker) {
        let mut state = lock(&self.0.state);
        state.count += 1;
        let alarm = *alarm.get_or_insert((deadline, state.count));
        // A waker's drop can drop a task, and with it a promise that comes back here.
        let earlier = state.alarms.insert(alarm, waker.clone());
        if state.wakes_at.is_none_or(|time| deadline < time) {
            state.wakes_at = Some(deadline);
            self.0.changed.notify_one();
        }
        let has_started = std::mem::replace(&mut state.has_started, true);
        drop((state, earlier));
        if !has_started {
            let shared = Arc::clone(&self.0);
            if let Err(error) = crate::spawn_thread("amcell-timer", move || shared.run()) {
                log_now!(Warn, "timeouts will wait for the endpoint's thread: {error}");
            }
        }
    }

    pub fn clear(&self, alarm: Alarm) {
        let waker = lock(&self.0.state).alarms.remove(&alarm);
        drop(waker);
    }
}

impl Shared {
    fn run(&self) {
        let mut state = lock(&self.state);
        while !state.is_dropped {
            let now = self.clock.now();
            if let Some(due) = state.alarms.first_entry().filter(|first| first.key().0 <= now) {
                let waker = due.remove();
                drop(state);
                shielded(|| waker.wake());
                state = lock(&self.state);
                continue;
            }
            let first = state.alarms.first_key_value().map(|(&(time, _), _)| time);
            state.wakes_at = first.or(state.wakes_at.filter(|&time| time > now));
            state = match state.wakes_at {
                Some(time) => {
                    self.changed
                        .wait_timeout(state, time - now)
                        .unwrap_or_else(PoisonError::into_inner)
                        .0
                }
                None => self.changed.wait(state).unwrap_or_else(PoisonError::into_inner),
            };
        }
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        lock(&self.0.state).is_dropped = true;
        self.0.changed.notify_one();
    }
}
