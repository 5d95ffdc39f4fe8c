//! Line charts with logarithmic axes, as SVG.

use std::fmt::Write;
use std::path::Path;

use hdrhistogram::Histogram;
use serde_json::Value;

use crate::Result;

const WIDTH: f64 = 820.0;
const HEIGHT: f64 = 400.0;
const LEFT: f64 = 60.0;
const RIGHT: f64 = 620.0;
const TOP: f64 = 44.0;
const BOTTOM: f64 = 350.0;

/// Okabe and Ito's colours, a grey and a wine red, which stay distinct with colour blindness.
const COLOURS: [&str; 9] = [
    "#0072B2", "#56B4E9", "#009E73", "#000000", "#E69F00", "#D55E00", "#CC79A7", "#999999",
    "#882255",
];

/// All text comes from this program's constants and numbers, so none needs escaping.
pub struct Chart {
    title: String,
    x_label: &'static str,
    x_ticks: Vec<(f64, String)>,
    series: Vec<(String, Vec<(f64, f64)>)>,
}

impl Chart {
    /// Round trips by percentile. The x value is 1 / (1 - quantile), which spreads out the tail.
    pub fn by_percentile<'a>(
        size: usize,
        rows: impl Iterator<Item = (&'a str, &'a Histogram<u64>)>,
    ) -> Self {
        let curve = |times: &Histogram<u64>| {
            let xs = (1..=120).map(|step| 10_f64.powf(f64::from(step) / 40.0));
            xs.map(|x| (x, times.value_at_quantile(1.0 - 1.0 / x) as f64 / 1e3)).collect()
        };
        Self {
            title: format!("Round trip of {size} bytes (µs)"),
            x_label: "percentile",
            x_ticks: [(1.0, "0"), (2.0, "50"), (10.0, "90"), (100.0, "99"), (1000.0, "99.9")]
                .map(|(x, label)| (x, label.into()))
                .into(),
            series: rows.map(|(name, times)| (name.into(), curve(times))).collect(),
        }
    }

    /// A report's `field`, divided by `unit`, against the size of each row.
    pub fn by_size(title: &str, rows: &[Value], field: &str, unit: f64) -> Self {
        let mut chart = Self {
            title: title.into(),
            x_label: "message size (bytes)",
            x_ticks: Vec::new(),
            series: Vec::new(),
        };
        let mut rows: Vec<_> = rows
            .iter()
            .filter_map(|row| {
                Some((row["name"].as_str()?, row["size"].as_u64()?, row[field].as_f64()?))
            })
            .collect();
        rows.sort_by_key(|&(_, size, _)| size);
        for (name, size, value) in rows {
            let point = (size.max(1) as f64, value / unit);
            match chart.series.iter_mut().find(|(known, _)| known == name) {
                Some((_, points)) => points.push(point),
                None => chart.series.push((name.into(), vec![point])),
            }
            let (shift, suffix) = [(20, "M"), (10, "K")]
                .into_iter()
                .find(|&(shift, _)| size > 0 && size.trailing_zeros() >= shift)
                .unwrap_or((0, ""));
            chart.x_ticks.push((point.0, format!("{}{suffix}", size >> shift)));
        }
        chart.x_ticks.dedup();
        chart
    }

    fn draw(&self, svg: &mut String) -> std::fmt::Result {
        let ys =
            || self.series.iter().flat_map(|(_, points)| points).map(|point| point.1.max(1e-3));
        let steps: Vec<_> = (-3..9)
            .flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10_f64.powi(power)))
            .collect();
        let first =
            steps.partition_point(|&step| step <= ys().fold(f64::MAX, f64::min)).saturating_sub(1);
        let last = steps
            .partition_point(|&step| step <= ys().fold(0.0, f64::max))
            .max(first + 1)
            .min(steps.len() - 1);
        let scale = |value: f64, low: f64, high: f64| {
            if high > low { (value / low).ln() / (high / low).ln() } else { 0.5 }
        };
        let [low, high] =
            [self.x_ticks.first(), self.x_ticks.last()].map(|tick| tick.map_or(1.0, |tick| tick.0));
        let x_at = |x| LEFT + (RIGHT - LEFT) * scale(x, low, high);
        let y_at = |y: f64| BOTTOM + (TOP - BOTTOM) * scale(y.max(1e-3), steps[first], steps[last]);

        writeln!(
            svg,
            r#"<text x="{LEFT}" y="26" font-size="16" font-weight="bold">{}</text>"#,
            self.title
        )?;
        writeln!(
            svg,
            r#"<text x="{}" y="{}" text-anchor="middle">{}</text>"#,
            (LEFT + RIGHT) / 2.0,
            BOTTOM + 38.0,
            self.x_label
        )?;
        for &step in &steps[first..=last] {
            let y = y_at(step);
            writeln!(svg, r##"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="#ddd"/>"##)?;
            writeln!(
                svg,
                r#"<text x="{}" y="{:.1}" text-anchor="end">{}</text>"#,
                LEFT - 6.0,
                y + 4.0,
                step as f32
            )?;
        }
        for (x, label) in self.x_ticks.iter().map(|(x, label)| (x_at(*x), label)) {
            writeln!(svg, r##"<path d="M{x:.1} {TOP}V{BOTTOM}" stroke="#ddd"/>"##)?;
            writeln!(
                svg,
                r#"<text x="{x:.1}" y="{}" text-anchor="middle">{label}</text>"#,
                BOTTOM + 18.0
            )?;
        }
        for ((index, (name, points)), colour) in (0..).zip(&self.series).zip(COLOURS.iter().cycle())
        {
            let dashes = if name.starts_with("amcell") { "none" } else { "6 4" };
            let pen = format!(
                r#"fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}""#
            );
            let path: Vec<_> =
                points.iter().map(|&(x, y)| format!("{:.1} {:.1}", x_at(x), y_at(y))).collect();
            let y = TOP + 10.0 + 22.0 * f64::from(index);
            writeln!(svg, r#"<path d="M{}h2M{} {y}h26" {pen}/>"#, path.join("L"), RIGHT + 16.0)?;
            writeln!(svg, r#"<text x="{}" y="{}">{name}</text>"#, RIGHT + 48.0, y + 4.0)?;
        }
        Ok(())
    }
}

/// Writes the charts one above another.
pub fn save(path: &Path, charts: &[Chart]) -> Result {
    let height = HEIGHT * charts.len() as f64;
    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13">"#
    );
    writeln!(svg, "\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>")?;
    for (index, chart) in (0..).zip(charts) {
        writeln!(svg, r#"<g transform="translate(0 {})">"#, HEIGHT * f64::from(index))?;
        chart.draw(&mut svg)?;
        svg += "</g>\n";
    }
    super::write_file(path, &(svg + "</svg>\n"))
}
