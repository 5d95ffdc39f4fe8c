//! A benchmark's results, as a table or as JSON.

use std::io::{self, Write};

use hdrhistogram::Histogram;
use serde_json::{Value, json};

use super::Format;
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

/// A row of round-trip times.
pub fn latency_row(name: &str, size: usize, times: &Histogram<u64>) -> Value {
    json!({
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
    })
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

    pub fn print(&self, format: &Format, machine: Value) -> Result {
        let mut out = io::stdout().lock();
        if format.json {
            let report = json!({
                "benchmark": self.benchmark,
                "version": env!("CARGO_PKG_VERSION"),
                "machine": machine,
                "settings": self.settings,
                "rows": self.rows,
            });
            return Ok(writeln!(out, "{report}")?);
        }
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        writeln!(out, "{}", self.caption)?;
        let server = machine["server"].as_str().map(|server| format!(", server at {server}"));
        writeln!(
            out,
            "{}, {} CPUs allowed{}\n",
            text(&machine["cpu"]),
            machine["cpus_allowed"],
            server.unwrap_or_default()
        )?;
        let width = |heading: &str| heading.len().max(7) + 2;
        let headings: String = self
            .columns
            .iter()
            .map(|(heading, ..)| format!("{heading:>0$}", width(heading)))
            .collect();
        writeln!(out, "{:<21}{headings}", "")?;
        for row in &self.rows {
            write!(out, "{:<21}", text(&row["name"]))?;
            for &(heading, field, unit) in self.columns {
                let cell = match row[field].as_f64().map(|value| value / unit) {
                    None => "-".into(),
                    Some(value) if field == "size" || value >= 1000.0 => format!("{value:.0}"),
                    Some(value) => format!("{value:.2}"),
                };
                write!(out, "{cell:>0$}", width(heading))?;
            }
            writeln!(out)?;
        }
        Ok(())
    }
}
