//! Timing round trips fairly: every row gets a short turn in each of many rounds, so that
//! changes in the machine's speed affect all rows alike.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use serde_json::{Value, json};

use super::cpu::{CpuUse, ServerClock};
use super::interrupt::{is_interrupted, show_progress};
use crate::Result;
use crate::spin::SPIN_TIME;

const ROUNDS: u32 = 20;
/// A turn has room for this many round trips, as a few go to starting and ending it.
const TURN_ROUND_TRIPS: u32 = 12;

/// The pause before a turn. It outlasts a server's usual spin, so that the server of the row before
/// has let go of its core.
pub const PAUSE: Duration = SPIN_TIME.saturating_add(Duration::from_millis(1));
/// What pauses and warm-ups may add to a benchmark's time, before it leaves out rounds.
const OVERRUN: Duration = Duration::from_secs(1);
const WARM_UP_TRIPS: u64 = 200;
const WARM_UP_TIME: Duration = Duration::from_millis(10);

/// Something whose round trip is timed.
pub trait Trip {
    fn trip(&mut self) -> Result;

    /// Checks what has come back, if that takes long enough to be left out of the time.
    fn check(&mut self) -> Result {
        Ok(())
    }

    /// Called before (true) and after (false) each turn.
    fn set_active(&mut self, _active: bool) -> Result {
        Ok(())
    }
}

impl<F: FnMut() -> Result> Trip for F {
    fn trip(&mut self) -> Result {
        self()
    }
}

/// How long to time the rows.
#[derive(Clone, Copy)]
pub struct Plan {
    /// The most trips to time for each row.
    pub count: u64,
    /// The time for all rows together. There is no limit if the user has given a count.
    pub time: Option<Duration>,
    /// How many plans the benchmark has. They share [`OVERRUN`], so that time is left for the last.
    pub plans: u32,
    /// Starts trips on this schedule, and times each from when it was due.
    pub per_second: Option<u64>,
    /// About how long a trip takes at least.
    pub round_trip: Duration,
    pub has_one_turn: bool,
    /// How long a server goes on spinning after a turn, if that is longer than usual.
    pub spin_time: Duration,
}

impl Plan {
    /// As many trips as fit in `time`.
    pub fn within(time: Duration, round_trip: Duration) -> Self {
        Self {
            count: u64::MAX,
            time: Some(time),
            plans: 1,
            per_second: None,
            round_trip,
            has_one_turn: false,
            spin_time: Duration::ZERO,
        }
    }

    /// As many trips as fit in `time`, all in one turn.
    pub fn one_turn(time: Duration) -> Self {
        Self { has_one_turn: true, ..Self::within(time, Duration::ZERO) }
    }

    pub fn rounds(&self, rows: usize) -> u32 {
        let round = self.round_trip * TURN_ROUND_TRIPS * rows as u32;
        let fitting = self.time.map_or(ROUNDS, |time| time.div_duration_f64(round) as u32);
        self.count.min(fitting.clamp(1, if self.has_one_turn { 1 } else { ROUNDS }).into()) as u32
    }

    /// Whether another round fits, when those `done` have taken `elapsed`. Trips that are longer
    /// than their turns make for fewer rounds.
    fn has_time(&self, done: u32, elapsed: Duration) -> bool {
        let most = self.time.map(|time| time * 5 / 4 + OVERRUN / self.plans);
        done == 0 || most.is_none_or(|most| elapsed / done * (done + 1) < most)
    }
}

/// A row's round trips, in nanoseconds.
pub struct Timed {
    pub name: &'static str,
    pub times: Histogram<u64>,
    cpu: CpuUse,
}

impl Timed {
    pub fn row(&self, size: usize) -> Value {
        let Self { name, times, cpu } = self;
        cpu.describe(json!({
            "name": name,
            "size": size,
            "count": times.len(),
            "min_ns": times.min(),
            "p50_ns": times.value_at_quantile(0.5),
            "p90_ns": times.value_at_quantile(0.9),
            "p99_ns": times.value_at_quantile(0.99),
            "p999_ns": times.value_at_quantile(0.999),
            "max_ns": times.max(),
            "mean_ns": times.mean().round() as u64,
        }))
    }
}

/// Times each row. One that gets no turn before Ctrl-C is left out.
pub fn round_trips(
    label: &str,
    mut trips: Vec<(&'static str, Box<dyn Trip + '_>)>,
    plan: Plan,
    server: ServerClock,
) -> Result<Vec<Timed>> {
    let empty = Histogram::new_with_max(3_600_000_000_000, 3)?;
    let timed = |&(name, _): &(_, _)| Timed { name, times: empty.clone(), cpu: CpuUse::default() };
    let mut rows = Vec::from_iter(trips.iter().map(timed));
    let started = Instant::now();
    let rounds = plan.rounds(rows.len());
    let time = plan.time.map(|time| time / rounds / rows.len().max(1) as u32);
    // Starting and ending a turn take some of its time.
    let time = time.map(|time| time.saturating_sub(4 * plan.round_trip + plan.spin_time));
    for round in (0..rounds).take_while(|&done| plan.has_time(done, started.elapsed())) {
        let [round, rounds] = [round, rounds].map(u64::from);
        let count = plan.count / rounds + u64::from(round < plan.count % rounds);
        for ((name, trip), Timed { times, cpu, .. }) in trips.iter_mut().zip(&mut rows) {
            if is_interrupted() {
                break;
            }
            show_progress(&format!("{label}: round {} of {rounds}, {name}", round + 1));
            std::thread::sleep(PAUSE + plan.spin_time);
            let turn = || time_turn(trip.as_mut(), Plan { count, time, ..plan }, times);
            cpu.add(server, turn).map_err(|error| format!("{name}: {error}"))?;
        }
    }
    rows.retain(|row| !row.times.is_empty());
    Ok(rows)
}

/// Warms up, and times one turn. Returns how many trips it has made, the warm-up included.
fn time_turn(trip: &mut dyn Trip, plan: Plan, times: &mut Histogram<u64>) -> Result<u64> {
    let warming = Instant::now();
    let mut trips = 0;
    trip.set_active(true)?;
    while trips == 0 || trips < WARM_UP_TRIPS && warming.elapsed() < WARM_UP_TIME {
        trip.trip()?;
        trip.check()?;
        trips += 1;
    }
    let started = Instant::now();
    // On a long path the warm-up overruns, and is then counted in the time of the turn.
    let since = if started - warming > 2 * WARM_UP_TIME { warming } else { started };
    for index in 0..plan.count {
        let due = plan.per_second.map_or_else(Instant::now, |rate| {
            let due = started + Duration::from_secs_f64(index as f64 / rate as f64);
            while Instant::now() < due {
                std::hint::spin_loop();
            }
            due
        });
        trip.trip()?;
        let finished = Instant::now();
        trip.check()?;
        times.saturating_record((finished - due).as_nanos() as u64);
        trips += 1;
        if plan.time.is_some_and(|time| finished - since > time) || is_interrupted() {
            break;
        }
    }
    trip.set_active(false).map(|()| trips)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_plans_overrun_no_more_than_one() {
        let (time, round) = (Duration::from_secs(8), Duration::from_millis(100));
        for plans in [1, 8, 20] {
            let plan = Plan { plans, ..Plan::within(time / plans, Duration::ZERO) };
            let rounds = (0..).take_while(|&done| plan.has_time(done, round * done)).count();
            let taken = round * rounds as u32 * plans;
            assert!((time..time * 5 / 4 + OVERRUN).contains(&taken), "{plans} take {taken:?}");
        }
    }
}
