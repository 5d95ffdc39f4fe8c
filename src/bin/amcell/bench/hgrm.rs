//! HdrHistogram's usual text format, which its plotting tools read.

use std::fmt::Write;
use std::path::Path;

use hdrhistogram::Histogram;

use crate::Result;

/// Writes the percentile distribution of `times`, in microseconds.
pub fn save(path: &Path, times: &Histogram<u64>) -> Result {
    let mut text = format!(
        "{:>12} {:>14} {:>10} {:>14}\n\n",
        "Value", "Percentile", "TotalCount", "1/(1-Percentile)"
    );
    let mut total = 0;
    for step in times.iter_quantiles(5) {
        total += step.count_since_last_iteration();
        let quantile = step.quantile_iterated_to();
        write!(text, "{:12.3} {quantile:2.12} {total:10}", step.value_iterated_to() as f64 / 1e3)?;
        if quantile < 1.0 {
            write!(text, " {:14.2}", 1.0 / (1.0 - quantile))?;
        }
        text.push('\n');
    }
    writeln!(
        text,
        "#[Mean    = {:12.3}, StdDeviation   = {:12.3}]",
        times.mean() / 1e3,
        times.stdev() / 1e3
    )?;
    writeln!(
        text,
        "#[Max     = {:12.3}, Total count    = {:12}]",
        times.max() as f64 / 1e3,
        times.len()
    )?;
    let sub_buckets = 2 * times.distinct_values() / (usize::from(times.buckets()) + 1);
    writeln!(text, "#[Buckets = {:12}, SubBuckets     = {sub_buckets:12}]", times.buckets())?;
    super::write_file(path, &text)
}
