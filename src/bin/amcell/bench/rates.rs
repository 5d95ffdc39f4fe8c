//! Measuring how many messages a second get through.
//!
//! On a quick path, rows take short turns in many rounds, as round trips do. Elsewhere a window takes
//! many round trips to open, and a queue takes long to empty. So each row has one long turn, of which
//! the second half counts, and what is still queued then is abandoned.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::cpu::{CpuUse, ServerClock};
use super::interrupt::{is_interrupted, show_progress};
use super::trips::PAUSE;
use crate::Result;

pub const ROUNDS: u32 = 9;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(1);
/// Reading the server's clock is a short message, after which batches make way for this long. It
/// repeats a private constant of the library, in `proto/lanes/credit.rs`.
const YIELD_TIME: Duration = Duration::from_millis(2);
/// A rate that gains this much from one quarter of a turn to the next has not settled.
const RISING: f64 = 1.3;

/// Something that sends as fast as it can. Its methods count all messages since it was made.
pub trait Flood {
    /// Sends some more. It waits for room only for a moment, or for one batch.
    fn push(&mut self) -> Result;

    /// Waits until all messages have arrived, and returns their count.
    fn drain(&mut self) -> Result<u64>;

    /// How many messages are known to have arrived so far.
    fn delivered(&mut self) -> Result<u64> {
        self.drain()
    }
}

pub struct Rate {
    pub name: &'static str,
    pub per_second: f64,
    pub is_rising: bool,
    pub cpu: CpuUse,
}

impl Rate {
    pub fn row(&self, size: usize) -> Value {
        let per_second = self.per_second.round() as u64;
        self.cpu.describe(json!({ "name": self.name, "size": size, "per_second": per_second }))
    }
}

/// Each row's median rate over the rounds that fit `time`, after one to warm up.
pub fn in_rounds(
    label: &str,
    floods: Vec<(&'static str, Box<dyn Flood + '_>)>,
    time: Duration,
    server: ServerClock,
) -> Result<Vec<Rate>> {
    let turn = time / floods.len().max(1) as u32 / (ROUNDS + 1);
    let started = Instant::now();
    let new_row = |(name, flood)| (name, flood, 0, Vec::new(), CpuUse::default());
    let mut rows = Vec::from_iter(floods.into_iter().map(new_row));
    let limit = time * 3 / 2 + Duration::from_millis(500);
    for round in (0..=ROUNDS).take_while(|&round| round < 2 || started.elapsed() < limit) {
        for (name, flood, done, rates, cpu) in rows.iter_mut().take_while(|_| !is_interrupted()) {
            show_progress(&format!("{label}: round {round} of {ROUNDS}, {name}"));
            std::thread::sleep(PAUSE);
            let take_turn = || {
                std::thread::sleep(YIELD_TIME);
                let started = Instant::now();
                while flood.push().map(|()| started.elapsed() < turn)? {}
                let count = flood.drain()? - *done;
                rates.extend((round > 0).then(|| count as f64 / started.elapsed().as_secs_f64()));
                *done += count;
                Ok(count)
            };
            cpu.add(server, take_turn).map_err(|error| format!("{name}: {error}"))?;
        }
    }
    let median = |(name, _, _, mut rates, cpu): (_, _, _, Vec<f64>, _)| {
        rates.sort_by(f64::total_cmp);
        Some(Rate { name, per_second: *rates.get(rates.len() / 2)?, is_rising: false, cpu })
    };
    Ok(rows.into_iter().filter_map(median).collect())
}

/// The rate of one long turn that ends at `end`, unless too few messages arrive in it to tell.
pub fn sustained(
    name: &'static str,
    mut flood: Box<dyn Flood>,
    end: Instant,
    server: ServerClock,
) -> Result<Option<Rate>> {
    // Each moment at which more was found to have arrived, with the count.
    let mut marks = vec![(Instant::now(), 0)];
    let mut cpu = CpuUse::default();
    let take_turn = || {
        let mut now = marks[0].0;
        let mut sampled_at = marks[0].0;
        let mut count = 0;
        while now < end && !is_interrupted() {
            flood.push()?;
            now = Instant::now();
            if now - sampled_at >= SAMPLE_INTERVAL {
                let delivered = flood.delivered()?;
                marks.extend((delivered > count).then_some((now, delivered)));
                sampled_at = now;
                count = delivered;
            }
        }
        drop(flood);
        Ok(count)
    };
    cpu.add(server, take_turn).map_err(|error| format!("{name}: {error}"))?;
    let rate = |marks: &[(Instant, u64)]| match marks {
        [(start, first), .., (end, last)] => {
            Some((last - first) as f64 / (*end - *start).as_secs_f64())
        }
        _ => None,
    };
    let start = marks[0].0;
    let length = marks[marks.len() - 1].0 - marks[0].0;
    let [half, later, last_quarter] =
        [4, 5, 6].map(|it| marks.partition_point(|mark| mark.0 < start + length * it / 8));
    let quarters = rate(&marks[half..=last_quarter]).zip(rate(&marks[last_quarter..]));
    let is_rising = quarters.is_some_and(|(third, fourth)| fourth > RISING * third);
    // Messages that were held up by a loss at the first mark are counted after it, and would inflate
    // the rate. So several first marks are tried, and the lowest rate counts.
    let lowest = (half..=later).filter_map(|start| rate(&marks[start..])).min_by(f64::total_cmp);
    Ok(lowest.map(|per_second| Rate { name, per_second, is_rising, cpu }))
}
