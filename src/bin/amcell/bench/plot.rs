//! Line charts with logarithmic axes, as SVG.
//!
//! A picture has a white background of its own, so that it can stand on a light or a dark page. All
//! its text comes from this program's constants and numbers, so none needs escaping.

use std::fmt::{self, Write};
use std::path::Path;

use hdrhistogram::Histogram;
use serde_json::Value;

use super::rows::{Row, Way};
use crate::Result;

const WIDTH: f64 = 860.0;
const HEIGHT: f64 = 440.0;
// The edges of the area that the lines are drawn in.
const LEFT: f64 = 84.0;
const RIGHT: f64 = 590.0;
const TOP: f64 = 68.0;
const BOTTOM: f64 = 382.0;
/// About how wide a character of a tick's label is.
const CHARACTER_WIDTH: f64 = 8.5;

/// Each row's description and colour, in the legend's order. The first eight colours are Okabe and
/// Ito's and a grey, which stay distinct with colour blindness.
const STYLES: [(Row, &str, &str); 13] = [
    (Row::Amcell(Way::Udp), "amcell over UDP", "#0072B2"),
    (Row::Amcell(Way::Xdp), "amcell over AF_XDP", "#CC79A7"),
    (Row::Amcell(Way::Keyed), "amcell with a key", "#56B4E9"),
    (Row::TcpSpin, "TCP", "#D55E00"),
    (Row::Tcp, "TCP", "#D55E00"),
    (Row::UdpRaw, "plain UDP, unreliable", "#000000"),
    (Row::Amcell(Way::SharedMemory), "amcell over shared memory", "#009E73"),
    (Row::ShmRaw, "plain shared memory", "#888888"),
    (Row::TcpBlocking, "TCP, sleeping", "#E69F00"),
    (Row::AmcellBlocking, "amcell, sleeping", "#332288"),
    (Row::Amcell(Way::Encrypted), "amcell, encrypted", "#882255"),
    (Row::AmcellLoaded, "amcell beside a transfer", "#999933"),
    (Row::TcpLoaded, "TCP beside a transfer", "#CC6677"),
];

/// The units of a y axis, each with its size, from the smallest up.
type Units = &'static [(f64, &'static str)];
const NANOSECONDS: Units = &[(1.0, "ns"), (1e3, "µs"), (1e6, "ms"), (1e9, "s")];
const BYTES_PER_SECOND: Units = &[(1.0, "B/s"), (1e3, "kB/s"), (1e6, "MB/s"), (1e9, "GB/s")];

struct Line {
    row: Row,
    description: &'static str,
    colour: &'static str,
    points: Vec<(f64, f64)>,
}

/// A line for each row to whose name `points` gives any.
fn lines(points: impl Fn(&str) -> Vec<(f64, f64)>) -> Vec<Line> {
    let line = |(row, description, colour): (Row, _, _)| Line {
        row,
        description,
        colour,
        points: points(row.name()),
    };
    STYLES.into_iter().map(line).filter(|line| !line.points.is_empty()).collect()
}

pub struct Chart {
    title: String,
    hint: &'static str,
    x_label: &'static str,
    /// In rising order. The first and the last are the ends of the axis.
    x_ticks: Vec<(f64, String)>,
    units: Units,
    has_dots: bool,
    lines: Vec<Line>,
}

impl Chart {
    /// The x value is 1 / (1 - quantile), which spreads out the tail.
    pub fn round_trip_by_percentile(size: usize, rows: &[(&str, &Histogram<u64>)]) -> Self {
        let curve = |name: &str| {
            let Some((_, times)) = rows.iter().find(|row| row.0 == name) else { return Vec::new() };
            let xs = (1..=120).map(|step| 10_f64.powf(f64::from(step) / 40.0));
            xs.map(|x| (x, times.value_at_quantile(1.0 - 1.0 / x) as f64)).collect()
        };
        Self {
            title: format!("Round trip of {size} bytes, from the fastest to the slowest"),
            hint: "Lower is better. At 99, one round trip in a hundred takes longer.",
            x_label: "percentile",
            x_ticks: [(1.0, "0"), (2.0, "50"), (10.0, "90"), (100.0, "99"), (1000.0, "99.9")]
                .map(|(x, label)| (x, label.into()))
                .into(),
            units: NANOSECONDS,
            has_dots: false,
            lines: lines(curve),
        }
    }

    pub fn round_trip_by_size(rows: &[Value]) -> Self {
        let hint = "Lower is better. Both axes are logarithmic.";
        Self::by_size("Median round trip by message size", hint, rows, "p50_ns", NANOSECONDS)
    }

    pub fn bandwidth_by_size(rows: &[Value]) -> Self {
        let hint = "Higher is better. Both axes are logarithmic.";
        Self::by_size("Bandwidth by message size", hint, rows, "bytes_per_second", BYTES_PER_SECOND)
    }

    fn by_size(title: &str, hint: &'static str, rows: &[Value], field: &str, units: Units) -> Self {
        let mut rows = Vec::from_iter(rows.iter().filter_map(|row| {
            Some((row["size"].as_u64()?, row["name"].as_str()?, row[field].as_f64()?))
        }));
        rows.sort_by_key(|&(size, ..)| size);
        // A logarithmic axis has no place for 0.
        let x = |size: u64| (size as f64).max(0.5);
        let tick = |&(size, ..): &(u64, _, _)| {
            let (shift, suffix) = [(20, "M"), (10, "K")]
                .into_iter()
                .find(|&(shift, _)| size > 0 && size.trailing_zeros() >= shift)
                .unwrap_or((0, ""));
            (x(size), format!("{}{suffix}", size >> shift))
        };
        let mut x_ticks = Vec::from_iter(rows.iter().map(tick));
        x_ticks.dedup();
        let lines = lines(|name| {
            rows.iter().filter(|row| row.1 == name).map(|&(size, _, y)| (x(size), y)).collect()
        });
        let x_label = "message size in bytes";
        Self { title: title.into(), hint, x_label, x_ticks, units, has_dots: true, lines }
    }

    /// Leaves one line for each of amcell's transports, and for each spinning baseline. With their
    /// variants, a sweep has more lines than a reader can follow.
    pub fn keep_main_rows(&mut self) {
        self.lines.retain(|line| {
            matches!(line.row, Row::Amcell(Way::Udp | Way::Xdp | Way::SharedMemory))
                || matches!(line.row, Row::TcpSpin | Row::UdpRaw | Row::ShmRaw)
        });
    }

    fn x_at(&self, x: f64) -> f64 {
        let [low, high] =
            [self.x_ticks.first(), self.x_ticks.last()].map(|tick| tick.map_or(1.0, |tick| tick.0));
        LEFT + (RIGHT - LEFT) * scale(x, low, high)
    }

    /// The x ticks whose labels do not overlap. They are chosen from the right, so the last is kept.
    fn spaced_x_ticks(&self) -> Vec<(f64, &str)> {
        let mut ticks = Vec::new();
        let mut free_until = f64::MAX;
        for (x, label) in self.x_ticks.iter().rev() {
            let x = self.x_at(*x);
            let reach = (label.len() + 1) as f64 * CHARACTER_WIDTH / 2.0;
            if x + reach <= free_until {
                ticks.push((x, label.as_str()));
                free_until = x - reach;
            }
        }
        ticks
    }

    /// The run of 1, 2, 5, 10, 20 and so on that spans all points. It has two values at least.
    fn y_ticks(&self) -> Vec<f64> {
        let ys = || self.lines.iter().flat_map(|line| &line.points).map(|point| point.1);
        let steps = (0..14).flat_map(|power| [1.0, 2.0, 5.0].map(|it| it * 10_f64.powi(power)));
        let steps = Vec::from_iter(steps);
        let above = |y: f64| steps.partition_point(|&step| step <= y).clamp(1, steps.len() - 1);
        let highest = ys().fold(0.0, f64::max);
        steps[above(ys().fold(highest, f64::min)) - 1..=above(highest)].to_vec()
    }

    fn draw(&self, svg: &mut String) -> fmt::Result {
        let y_ticks = self.y_ticks();
        let low = y_ticks[0];
        let high = y_ticks[y_ticks.len() - 1];
        let y_at = |y: f64| BOTTOM + (TOP - BOTTOM) * scale(y.clamp(low, high), low, high);
        let centred = r#"text-anchor="middle""#;

        text(svg, LEFT, 30.0, r#"font-size="17" font-weight="bold""#, &self.title)?;
        text(svg, LEFT, 50.0, r##"fill="#555""##, self.hint)?;
        text(svg, (LEFT + RIGHT) / 2.0, BOTTOM + 42.0, centred, self.x_label)?;
        for &tick in &y_ticks {
            let (size, unit) = self.units.iter().rfind(|it| it.0 <= tick).unwrap_or(&self.units[0]);
            let y = y_at(tick);
            let label = format!("{} {unit}", tick / size);
            // A tall axis names only the powers of ten.
            let is_named = y_ticks.len() <= 8 || label.starts_with('1');
            let grey = if is_named { "#ddd" } else { "#f3f3f3" };
            writeln!(svg, r#"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="{grey}"/>"#)?;
            if is_named {
                text(svg, LEFT - 8.0, y + 4.0, r#"text-anchor="end""#, &label)?;
            }
        }
        for (x, label) in self.spaced_x_ticks() {
            writeln!(svg, r##"<path d="M{x:.1} {TOP}V{BOTTOM}" stroke="#ddd"/>"##)?;
            text(svg, x, BOTTOM + 20.0, centred, label)?;
        }
        let spacing = ((BOTTOM + 40.0 - TOP) / self.lines.len() as f64).min(40.0);
        // The legend's first lines are drawn last, and so lie on top.
        for (index, Line { row, description, colour, points }) in
            self.lines.iter().enumerate().rev()
        {
            let (width, dashes) =
                if row.name().starts_with("amcell") { (2.5, "none") } else { (1.75, "6 4") };
            let points = Vec::from_iter(points.iter().map(|&(x, y)| (self.x_at(x), y_at(y))));
            let path =
                Vec::from_iter(points.iter().map(|(x, y)| format!("{x:.1} {y:.1}"))).join("L");
            let x = RIGHT + 20.0;
            let y = TOP + 8.0 + spacing * index as f64;
            writeln!(
                svg,
                r#"<path d="M{path}M{x} {y:.1}h26" fill="none" stroke="{colour}" stroke-width="{width}" stroke-dasharray="{dashes}"/>"#
            )?;
            for (x, y) in points.iter().filter(|_| self.has_dots) {
                writeln!(svg, r#"<circle cx="{x:.1}" cy="{y:.1}" r="2.75" fill="{colour}"/>"#)?;
            }
            text(svg, x + 34.0, y + 4.0, "", description)?;
            text(svg, x + 34.0, y + 17.0, r##"font-size="11" fill="#666""##, row.name())?;
        }
        Ok(())
    }
}

/// Where `value` lies on a logarithmic axis, from 0 at `low` to 1 at `high`.
fn scale(value: f64, low: f64, high: f64) -> f64 {
    if high > low { (value / low).ln() / (high / low).ln() } else { 0.5 }
}

fn text(svg: &mut String, x: f64, y: f64, attributes: &str, words: &str) -> fmt::Result {
    writeln!(svg, r#"<text x="{x:.1}" y="{y:.1}" {attributes}>{words}</text>"#)
}

/// Writes the charts one above another.
pub fn save(path: &Path, charts: &[Chart]) -> Result {
    let height = HEIGHT * charts.len() as f64;
    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13">"#
    );
    writeln!(svg, "\n<rect width=\"100%\" height=\"100%\" rx=\"8\" fill=\"white\"/>")?;
    for (index, chart) in (0..).zip(charts) {
        writeln!(svg, r#"<g transform="translate(0 {})">"#, HEIGHT * f64::from(index))?;
        chart.draw(&mut svg)?;
        svg += "</g>\n";
    }
    super::write_file(path, &(svg + "</svg>\n"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn any_sweep_can_be_drawn_and_its_labels_do_not_overlap() {
        let dense = Vec::from_iter((0..=1024).map(|it| it << 10));
        for (sizes, nanos) in [(&[][..], 1), (&[0], 0), (&[40, 40], u64::MAX), (&dense, 7000)] {
            let row = |size| json!({ "name": "amcell-udp", "size": size, "p50_ns": nanos });
            let chart = Chart::round_trip_by_size(&Vec::from_iter(sizes.iter().map(row)));
            let mut svg = String::new();
            chart.draw(&mut svg).unwrap();
            assert!(!svg.contains("NaN") && !svg.contains("inf"), "{svg}");
            assert!(chart.spaced_x_ticks().windows(2).all(|it| it[0].0 - it[1].0 > 16.0));
            assert_eq!(svg.contains(">1M<"), sizes == dense);
        }
    }
}
