//! Fitting the rows of a rate into the time that a benchmark has, on whatever path it finds.

use std::time::{Duration, Instant};

use super::interrupt::{is_interrupted, show_progress};
use super::rates::{self, Flood, Rate};
use super::server::Server;
use crate::Result;

/// A long turn has at least this time, and these round trips, of which a few go to connecting.
const LEAST_TURN: Duration = Duration::from_millis(400);
const TURN_ROUND_TRIPS: u32 = 30;
/// With `--quick`, the least turn is this many times shorter, and the whole is shorter by its square.
const QUICKER: u32 = 3;

type Open = Box<dyn FnOnce(&mut Server) -> Result<Box<dyn Flood>>>;

/// A row that is yet to be measured.
pub struct Row {
    pub name: &'static str,
    pub size: usize,
    /// When there is no time for all, the highest of these go first. One of 0 is always measured.
    pub rank: usize,
    pub open: Open,
}

impl Row {
    pub fn new<F: Flood + 'static>(
        (name, size, rank): (&'static str, usize, usize),
        open: impl FnOnce(&mut Server) -> Result<F> + 'static,
    ) -> Self {
        Self { name, size, rank, open: Box::new(|server| Ok(Box::new(open(server)?))) }
    }
}

/// Measures `rows`, and returns each with its size, in their order. On a quick path that takes
/// `seconds`, and on another the rest of the benchmark's time.
pub fn measure(server: &mut Server, rows: Vec<Row>, seconds: f64) -> Result<Vec<(usize, Rate)>> {
    let rows = Vec::from_iter(rows.into_iter().filter(|row| server.offers(row.name, row.size)));
    if server.path.is_quick {
        in_rounds(server, rows, seconds)
    } else {
        in_long_turns(server, rows)
    }
}

fn in_rounds(server: &mut Server, mut rows: Vec<Row>, seconds: f64) -> Result<Vec<(usize, Rate)>> {
    let (each, mut measured) =
        (server.format().seconds(seconds / rows.len().max(1) as f64), Vec::new());
    while let Some(&Row { size, .. }) = rows.first().filter(|_| !is_interrupted()) {
        let alike = rows.drain(..rows.iter().take_while(|row| row.size == size).count());
        let open = |Row { name, open, .. }| Some((name, server.attempt(name, size, open)?));
        let floods = Vec::from_iter(alike.filter_map(open));
        let (label, time) = (format!("{size} bytes"), each * floods.len() as u32);
        let rates = rates::in_rounds(&label, floods, time, &mut || server.cpu_time())?;
        measured.extend(rates.into_iter().map(|rate| (size, rate)));
    }
    Ok(measured)
}

fn in_long_turns(server: &mut Server, rows: Vec<Row>) -> Result<Vec<(usize, Rate)>> {
    let quicker = if server.format().quick { QUICKER } else { 1 };
    let (round_trip, time) = (server.path.round_trip, server.time_left() / quicker / quicker);
    let (least, end) =
        (LEAST_TURN.max(round_trip * TURN_ROUND_TRIPS) / quicker, Instant::now() + time);
    let mut rows = Vec::from_iter(rows.into_iter().enumerate());
    rows.sort_by_key(|(_, row)| row.rank);
    // Rows of one rank are compared with each other, so they stay or go together.
    let cut = rows.get(time.div_duration_f64(least) as usize).map(|(_, row)| row.rank.max(1));
    for (_, row) in rows.extract_if(.., |(_, row)| cut.is_some_and(|cut| row.rank >= cut)) {
        server.skip(row.name, row.size, "this path leaves no time for it");
    }
    let (count, mut measured) = (rows.len(), Vec::new());
    for (done, (place, Row { name, size, open, .. })) in rows.into_iter().enumerate() {
        if is_interrupted() {
            break;
        }
        show_progress(&format!("row {} of {count}: {name}, {size} bytes", done + 1));
        let share = end.saturating_duration_since(Instant::now()) / (count - done) as u32;
        let (turn, started) = (share.max(least / 2).min(least * 10), Instant::now());
        let Some(flood) = server.attempt(name, size, open) else { continue };
        let end = (started + turn)
            .saturating_duration_since(Instant::now())
            .saturating_sub(2 * round_trip);
        let end = Instant::now() + end.max(turn / 2);
        match rates::sustained(name, flood, end, &mut || server.cpu_time())? {
            Some(rate) => {
                if rate.is_rising || turn < round_trip * TURN_ROUND_TRIPS * 3 / 4 {
                    server
                        .warn(format!("{name} at {size} bytes may not have reached its full rate"));
                }
                measured.push((place, (size, rate)));
            }
            None if is_interrupted() => {}
            None => server.skip(name, size, "too few such messages cross this path in a turn"),
        }
    }
    measured.sort_by_key(|(place, _)| *place);
    Ok(measured.into_iter().map(|(_, row)| row).collect())
}
