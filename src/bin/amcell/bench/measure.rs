//! Taking measurements fairly: every row gets a short turn in each of many rounds, so that the
//! machine's changing moods fall on all alike.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use crate::Result;

pub const ROUNDS: u32 = 20;
const RATE_ROUNDS: u32 = 9;

/// Longer than any server spins, so the last row's has let go of the core.
const PAUSE: Duration = Duration::from_millis(3);
const WARM_UP_TRIPS: u32 = 200;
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

/// How long to time each row.
#[derive(Clone, Copy)]
pub struct Plan {
    pub count: u64,
    /// Cuts slow rows short, unless the count was asked for.
    pub time: Option<Duration>,
    /// Starts trips on this schedule, and times each from when it was due.
    pub per_second: Option<u64>,
}

impl Plan {
    /// As many trips as fit in `time`, for all rows together.
    pub fn within(time: Duration) -> Self {
        Self { count: u64::MAX, time: Some(time), per_second: None }
    }
}

/// Works flat out for about the time given, finishes, and returns how much it did.
pub type Flood<'a> = Box<dyn FnMut(Duration) -> Result<u64> + 'a>;

/// How the rows of a rate take turns.
#[derive(Clone, Copy)]
pub struct Turns {
    /// For all rows together.
    pub time: Duration,
    /// On a long path, the least time for each row. A window takes many round trips to open there,
    /// and shuts again in a pause. So each row has one long turn, straight after its warm-up.
    pub sustained: Option<Duration>,
}

impl Turns {
    pub fn rounds(self) -> u32 {
        if self.sustained.is_some() { 1 } else { RATE_ROUNDS }
    }
}

/// Each row's median rate over the rounds, after a warm-up.
pub fn rates(
    label: &str,
    floods: Vec<(&'static str, Flood)>,
    turns: Turns,
) -> Result<Vec<(&'static str, f64)>> {
    let mut rows: Vec<_> =
        floods.into_iter().map(|(name, flood)| (name, flood, Vec::new())).collect();
    let each = turns.time / rows.len() as u32;
    let rate = |name: &str, flood: &mut Flood, time| -> Result<f64> {
        let started = Instant::now();
        let done = flood(time).map_err(|error| format!("{name}: {error}"))?;
        Ok(done as f64 / started.elapsed().as_secs_f64())
    };
    match turns.sustained.map(|least| each.max(least)) {
        Some(each) => interleave(label, &mut rows, 1, |(name, flood, rates), _| {
            rate(name, flood, each / 4)?;
            rate(name, flood, each * 3 / 4).map(|rate| rates.push(rate))
        }),
        None => interleave(label, &mut rows, RATE_ROUNDS + 1, |(name, flood, rates), round| {
            let rate = rate(name, flood, each / (RATE_ROUNDS + 1))?;
            rates.extend((round > 0).then_some(rate));
            Ok(())
        }),
    }?;
    let median = |(name, _, mut rates): (_, _, Vec<f64>)| {
        rates.sort_by(f64::total_cmp);
        (name, rates[rates.len() / 2])
    };
    Ok(rows.into_iter().map(median).collect())
}

/// Gives each of `rows` a turn in each round.
pub fn interleave<R>(
    label: &str,
    rows: &mut [R],
    rounds: u32,
    mut turn: impl FnMut(&mut R, u32) -> Result,
) -> Result {
    let progress = |text: &str| {
        if io::stderr().is_terminal() {
            let _ = write!(io::stderr(), "\r\x1b[K{text}");
        }
    };
    let outcome = (0..rounds).try_for_each(|round| {
        progress(&format!("{label}: round {} of {rounds}", round + 1));
        rows.iter_mut().try_for_each(|row| {
            std::thread::sleep(PAUSE);
            turn(row, round)
        })
    });
    progress("");
    outcome
}

/// Times each row's round trips, in nanoseconds.
pub fn round_trips(
    label: &str,
    trips: Vec<(&'static str, Box<dyn Trip + '_>)>,
    plan: Plan,
) -> Result<Vec<(&'static str, Histogram<u64>)>> {
    let empty = Histogram::new_with_max(3_600_000_000_000, 3)?;
    let mut rows: Vec<_> =
        trips.into_iter().map(|(name, trip)| (name, trip, empty.clone())).collect();
    let rounds = plan.count.min(ROUNDS.into());
    let time = plan.time.map(|time| time / ROUNDS / rows.len() as u32);
    interleave(label, &mut rows, rounds as u32, |(name, trip, histogram), round| {
        let count = plan.count / rounds + u64::from(u64::from(round) < plan.count % rounds);
        let turn = Plan { count, time, ..plan };
        time_turn(trip.as_mut(), turn, histogram).map_err(|error| format!("{name}: {error}").into())
    })?;
    Ok(rows.into_iter().map(|(name, _, histogram)| (name, histogram)).collect())
}

fn time_turn(trip: &mut dyn Trip, plan: Plan, histogram: &mut Histogram<u64>) -> Result {
    trip.set_active(true)?;
    let warming = Instant::now();
    for _ in (0..WARM_UP_TRIPS).take_while(|&done| done == 0 || warming.elapsed() < WARM_UP_TIME) {
        trip.trip()?;
        trip.check()?;
    }
    let started = Instant::now();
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
        histogram.saturating_record((finished - due).as_nanos() as u64);
        if plan.time.is_some_and(|time| finished - started > time) {
            break;
        }
    }
    trip.set_active(false)
}
