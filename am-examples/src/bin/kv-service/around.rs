//! What runs around every call: a check of its token, and metrics.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use amcell::rpc::{CallInfo, Error, Interceptor, Refusal};

pub fn send_token(token: &'static str) -> impl Interceptor {
    move |call: &mut CallInfo| {
        call.metadata_mut().insert("token", token);
        Ok(())
    }
}

pub fn require_token(token: &'static str) -> impl Interceptor {
    move |call: &mut CallInfo| match call.metadata().get("token") {
        Some(given) if constant_time_eq::constant_time_eq(given.as_bytes(), token.as_bytes()) => {
            Ok(())
        }
        _ => Err(call.refuse(Refusal::Unauthenticated, "wrong token")),
    }
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub served: u32,
    pub turned_away: u32,
    pub time: Duration,
}

/// A tally for each procedure. Clones share them.
#[derive(Clone, Default)]
pub struct Metrics(Arc<Mutex<BTreeMap<&'static str, Tally>>>);

impl Metrics {
    pub fn tallies(&self) -> MutexGuard<'_, BTreeMap<&'static str, Tally>> {
        self.0.lock().expect("nothing panics under it")
    }
}

impl Interceptor for Metrics {
    fn after(&self, call: &CallInfo, outcome: Result<(), &Error>, duration: Duration) {
        let mut tallies = self.tallies();
        let tally = tallies.entry(call.procedure()).or_default();
        match outcome {
            Err(error) if error.is_safe_to_retry() => tally.turned_away += 1,
            _ => (tally.served, tally.time) = (tally.served + 1, tally.time + duration),
        }
    }
}
