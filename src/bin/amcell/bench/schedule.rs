//! Fitting the rows of a rate into the time that a benchmark has, on whatever path it finds.

use std::time::{Duration, Instant};

use super::interrupt::{is_interrupted, show_progress};
use super::rates::{self, Flood, Rate};
use super::rows::Row;
use super::server::Server;
use crate::Result;

/// On a long or slow path, a row's turn should last at least this long, and at least this many round
/// trips. A few of those go to connecting.
const LEAST_TURN: Duration = Duration::from_millis(400);
const TURN_ROUND_TRIPS: u32 = 30;
/// `--quick` divides the least turn by this, and the whole time by its square.
const QUICKER: u32 = 3;

type Open = Box<dyn FnOnce(&mut Server) -> Result<Box<dyn Flood>>>;

/// A row that is yet to be measured.
pub struct Entry {
    row: Row,
    size: usize,
    /// When there is no time for all rows, the highest tiers are left out. Tier 0 is always measured.
    tier: usize,
    open: Open,
}

impl Entry {
    pub fn new<F: Flood + 'static>(
        row: Row,
        size: usize,
        tier: usize,
        open: impl FnOnce(&mut Server) -> Result<F> + 'static,
    ) -> Self {
        Self { row, size, tier, open: Box::new(|server| Ok(Box::new(open(server)?))) }
    }
}

/// Measures `rows`, and returns each with its size, in their order. On a quick path that takes
/// `seconds`. On a long or slow path it takes the rest of the benchmark's time.
pub fn measure(server: &mut Server, rows: Vec<Entry>, seconds: f64) -> Result<Vec<(usize, Rate)>> {
    let rows = Vec::from_iter(rows.into_iter().filter(|it| server.offers(it.row, it.size)));
    if server.path.is_quick {
        in_rounds(server, rows, seconds)
    } else {
        in_long_turns(server, rows)
    }
}

fn in_rounds(
    server: &mut Server,
    mut rows: Vec<Entry>,
    seconds: f64,
) -> Result<Vec<(usize, Rate)>> {
    let each = server.format().seconds(seconds / rows.len().max(1) as f64);
    let mut measured = Vec::new();
    while let Some(&Entry { size, .. }) = rows.first().filter(|_| !is_interrupted()) {
        let alike = rows.drain(..rows.iter().take_while(|row| row.size == size).count());
        let open = |Entry { row, open, .. }| Some((row.name(), server.set_up(row, size, open)?));
        let floods = Vec::from_iter(alike.filter_map(open));
        let label = format!("{size} bytes");
        let time = each * floods.len() as u32;
        let rates = rates::in_rounds(&label, floods, time, &mut || server.cpu_time())?;
        measured.extend(rates.into_iter().map(|rate| (size, rate)));
    }
    Ok(measured)
}

fn in_long_turns(server: &mut Server, rows: Vec<Entry>) -> Result<Vec<(usize, Rate)>> {
    let quicker = if server.format().quick { QUICKER } else { 1 };
    let round_trip = server.path.round_trip;
    let time = server.time_left() / quicker / quicker;
    let least = LEAST_TURN.max(round_trip * TURN_ROUND_TRIPS) / quicker;
    let end = Instant::now() + time;
    let mut rows = Vec::from_iter(rows.into_iter().enumerate());
    rows.sort_by_key(|(_, it)| it.tier);
    // Rows of one tier are compared with each other, so they stay or go together.
    let cut = rows.get(time.div_duration_f64(least) as usize).map(|(_, it)| it.tier.max(1));
    for (_, entry) in rows.extract_if(.., |(_, it)| cut.is_some_and(|cut| it.tier >= cut)) {
        server.skip(entry.row, entry.size, "this path leaves no time for it");
    }
    let count = rows.len();
    let mut measured = Vec::new();
    for (done, (place, Entry { row, size, open, .. })) in rows.into_iter().enumerate() {
        if is_interrupted() {
            break;
        }
        let name = row.name();
        show_progress(&format!("row {} of {count}: {name}, {size} bytes", done + 1));
        let share = end.saturating_duration_since(Instant::now()) / (count - done) as u32;
        let turn = share.max(least / 2).min(least * 10);
        let started = Instant::now();
        let Some(flood) = server.set_up(row, size, open) else { continue };
        // Connecting has used some of the turn, and disconnecting will, but half of it is kept.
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
            None => server.skip(row, size, "too few such messages cross this path in a turn"),
        }
    }
    measured.sort_by_key(|(place, _)| *place);
    Ok(measured.into_iter().map(|(_, row)| row).collect())
}
