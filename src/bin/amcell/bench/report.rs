//! A benchmark's results, as a table or as JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use serde_json::{Value, json};

use super::Format;
use super::interrupt::{is_interrupted, show_progress};
use crate::Result;

/// A column of the table: its heading, the row's field, and what to divide that by.
pub type Column = (&'static str, &'static str, f64);

pub struct Report {
    pub benchmark: &'static str,
    /// Says what the table shows.
    pub caption: &'static str,
    pub columns: &'static [Column],
    pub settings: Value,
    pub rows: Vec<Value>,
}

pub const CLIENT_CPU: Column = ("client CPU", "client_cpu_ns", 1e3);
pub const SERVER_CPU: Column = ("server CPU", "server_cpu_ns", 1e3);

/// A row that was not measured.
pub struct Skipped {
    pub name: &'static str,
    pub size: usize,
    pub reason: String,
}

/// What a report says besides its rows.
#[derive(Default)]
pub struct Circumstances {
    pub machine: Value,
    pub path: Value,
    pub skipped: Vec<Skipped>,
    pub warnings: Vec<String>,
}

impl Circumstances {
    pub fn of_machine(machine: Value) -> Self {
        Self { machine, ..Self::default() }
    }

    fn print_path(&self, out: &mut impl Write) -> io::Result<()> {
        let path = &self.path;
        let Some(nanos) = path["round_trip_ns"].as_f64() else { return Ok(()) };
        write!(out, "Path: round trip {:.3} ms", nanos / 1e6)?;
        if let Some(interface) = path["interface"].as_str() {
            write!(out, ", MTU {} on the interface {interface}", path["mtu_bytes"])?;
        }
        for (whose, field) in [
            (", socket buffer", "socket_buffer_bytes"),
            (", the server's", "server_socket_buffer_bytes"),
        ] {
            path[field]
                .as_u64()
                .map_or(Ok(()), |bytes| write!(out, "{whose} {} KiB", bytes >> 10))?;
        }
        match path["offloads"]
            .as_array()
            .map(|all| Vec::from_iter(all.iter().filter_map(Value::as_str)))
        {
            Some(all) => writeln!(
                out,
                "\nOffloads: {}",
                if all.is_empty() { "none".into() } else { all.join(", ") }
            ),
            None => writeln!(out),
        }
    }

    /// Prints a line for each set of rows that were skipped at the same sizes for the same reason,
    /// and a line for each warning.
    fn print_notes(&self, out: &mut impl Write) -> io::Result<()> {
        let mut sizes = BTreeMap::<_, BTreeSet<_>>::new();
        let mut names = BTreeMap::<_, Vec<_>>::new();
        for Skipped { name, size, reason } in &self.skipped {
            sizes.entry((reason, *name)).or_default().insert(size);
        }
        for ((reason, name), sizes) in sizes {
            names
                .entry((reason, Vec::from_iter(sizes.iter().map(|it| it.to_string()))))
                .or_default()
                .push(name);
        }
        let mut notes = Vec::from_iter(names.iter().map(|((reason, sizes), names)| {
            format!("Skipped {} at {} bytes: {reason}.", names.join(", "), sizes.join(", "))
        }));
        notes.extend(self.warnings.iter().map(|warning| format!("Warning: {warning}.")));
        notes.extend(is_interrupted().then(|| "Interrupted: these are the rows so far.".into()));
        if notes.is_empty() { Ok(()) } else { writeln!(out, "\n{}", notes.join("\n")) }
    }
}

impl Report {
    /// A layer's round trips and rates, each as a ratio to those of the row `amcell-udp`.
    pub fn beside_plain(benchmark: &'static str, settings: Value, rows: Vec<Value>) -> Self {
        let caption = "Round trips in microseconds, and millions a second when pipelined.";
        let columns = &[
            ("p50", "p50_ns", 1e3),
            ("p99", "p99_ns", 1e3),
            ("/amcell-udp", "p50_over_amcell_udp", 1.0),
            ("M/s", "per_second", 1e6),
            ("/amcell-udp", "rate_over_amcell_udp", 1.0),
        ];
        let mut report = Self { benchmark, caption, columns, settings, rows };
        report.compare("p50_ns", "amcell-udp", "p50_over_amcell_udp");
        report.compare("per_second", "amcell-udp", "rate_over_amcell_udp");
        report
    }

    /// Adds `ratio` to each row: its `field` over that of the row named `base`, which in a
    /// sweep is the one of the same size.
    pub fn compare(&mut self, field: &str, base: &str, ratio: &str) {
        let bases: Vec<_> = self.rows.iter().filter(|row| row["name"] == base).cloned().collect();
        for row in &mut self.rows {
            let base = bases
                .iter()
                .find(|base| base["size"] == row["size"] || !self.settings["sizes"].is_array());
            if let Some((value, base)) =
                row[field].as_f64().zip(base.and_then(|base| base[field].as_f64()))
            {
                row[ratio] = json!((value / base * 1000.0).round() / 1000.0);
            }
        }
    }

    pub fn print(&self, format: &Format, circumstances: &Circumstances) -> Result {
        show_progress("");
        let mut out = io::stdout().lock();
        let Circumstances { machine, path, skipped, warnings } = circumstances;
        if let Some(first) = skipped.first().filter(|_| self.rows.is_empty() && !is_interrupted()) {
            return Err(
                format!("no row could be measured; {}: {}", first.name, first.reason).into()
            );
        } else if format.json {
            let skipped = skipped
                .iter()
                .map(|it| json!({ "name": it.name, "size": it.size, "reason": it.reason }));
            let report = json!({
                "benchmark": self.benchmark,
                "version": env!("CARGO_PKG_VERSION"),
                "machine": machine,
                "settings": self.settings,
                "path": path,
                "rows": self.rows,
                "skipped": Vec::from_iter(skipped),
                "warnings": warnings,
                "interrupted": is_interrupted(),
            });
            return Ok(writeln!(out, "{report}")?);
        }
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        writeln!(out, "{}", self.caption)?;
        let server = machine["server"].as_str().map(|server| format!(", server at {server}"));
        writeln!(
            out,
            "{}, {} CPUs allowed{}",
            text(&machine["cpu"]),
            machine["cpus_allowed"],
            server.unwrap_or_default()
        )?;
        circumstances.print_path(&mut out)?;
        let width = |heading: &str| heading.len().max(7) + 2;
        let headings: String = self
            .columns
            .iter()
            .map(|(heading, ..)| format!("{heading:>0$}", width(heading)))
            .collect();
        writeln!(out, "\n{:<21}{headings}", "")?;
        for row in &self.rows {
            write!(out, "{:<21}", text(&row["name"]))?;
            for &(heading, field, unit) in self.columns {
                let cell = match row[field].as_f64().map(|value| value / unit) {
                    None => "-".into(),
                    Some(value) if field == "size" || value >= 1000.0 => format!("{value:.0}"),
                    Some(value) if value < 0.1 && value > 0.0 => format!("{value:.3}"),
                    Some(value) => format!("{value:.2}"),
                };
                write!(out, "{cell:>0$}", width(heading))?;
            }
            writeln!(out)?;
        }
        Ok(circumstances.print_notes(&mut out)?)
    }
}
