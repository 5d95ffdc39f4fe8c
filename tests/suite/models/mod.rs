//! Seeded runs of the layers on the simulated network, which plain models check.
//!
//! Each model can be told to misbehave in one way for each of its checks, to show that the check can fail.

mod job;
#[cfg(feature = "tokio")]
mod rpc;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use amcell::sim::Faults;
use fastrand::Rng;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Check {
    /// Every value arrives as it should.
    Value,
    /// What a call is said to have done is what it did.
    Outcome,
    /// Accounted memory stays within its limits.
    Limit,
    /// It returns to zero.
    Leak,
    /// A peer that behaves well gets on, and has nothing fail.
    Progress,
}

/// The first failure of each check in a run. A panic would not do, as the endpoint catches a handler's.
#[derive(Default)]
struct Findings(Mutex<BTreeMap<Check, String>>);

impl Findings {
    fn require(&self, check: Check, holds: bool, what: impl FnOnce() -> String) {
        if !holds {
            self.0.lock().unwrap().entry(check).or_insert_with(what);
        }
    }

    fn take(&self) -> BTreeMap<Check, String> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

type Run = fn(u64, Option<Check>) -> BTreeMap<Check, String>;

fn passes(run: Run, usual_seeds: u64) {
    let runs = crate::rig::seeds(0..usual_seeds).map(|seed| (seed, run(seed, None)));
    let failed = BTreeMap::from_iter(runs.filter(|(_, findings)| !findings.is_empty()).take(5));
    assert!(failed.is_empty(), "by seed: {failed:#?}");
}

fn each_check_can_fail(run: Run) {
    for check in [Check::Value, Check::Outcome, Check::Limit, Check::Leak, Check::Progress] {
        assert!((0..60).any(|seed| run(seed, Some(check)).contains_key(&check)), "{check:?}");
    }
}

fn faults(rng: &mut Rng) -> Faults {
    let far = Faults::none().latency(Duration::from_millis(2));
    [Faults::none(), Faults::none().loss(0.03), far.loss(0.01), Faults::hostile()][rng.usize(..4)]
}

/// A number up to `most`, of any order of magnitude.
fn size(rng: &mut Rng, most: usize) -> usize {
    rng.usize(..=most) >> (rng.u32(..=most.ilog2()) * rng.u32(..2))
}
