//! Counts, sizes, times and circuits as people type them on a command line.

use std::time::Duration;

use amcell::cell::VirtualCircuit;

use crate::protocol::MAX_BYTES;

/// A number that is not negative, times the one of `units` that follows it.
fn scaled(text: &str, units: &[(&[&str], f64)]) -> Option<f64> {
    let text = text.trim().replace('_', "").to_lowercase();
    let digits = text.trim_end_matches(char::is_alphabetic);
    let (_, unit) = units.iter().find(|(names, _)| names.contains(&&text[digits.len()..]))?;
    digits.trim_end().parse().ok().filter(|number| *number >= 0.0).map(|number: f64| number * unit)
}

/// `number` if it is whole, but for the rounding of a decimal fraction.
fn whole(number: f64) -> Option<u64> {
    ((number - number.round()).abs() < 1e-4 && number < u64::MAX as f64)
        .then_some(number.round() as u64)
}

/// A count, such as `1000`, `1_000`, `1e6` or `10k`.
pub fn count<const LEAST: u64, T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let units: &[(&[_], _)] = &[(&[""], 1.0), (&["k"], 1e3), (&["m"], 1e6), (&["g"], 1e9)];
    let count = text.parse().ok().or_else(|| whole(scaled(text, units)?));
    let count = count.filter(|&count| count >= LEAST);
    let count =
        count.ok_or(format!("expected a whole number from {LEAST} up, such as 8, 10k or 1e6"))?;
    count.try_into().map_err(|_| "that is too many".into())
}

/// A message size. K and M are powers of two, however they are spelt.
pub fn size(text: &str) -> Result<usize, String> {
    let units: &[(&[_], _)] =
        &[(&["", "b"], 1.0), (&["k", "kb", "kib"], 1024.0), (&["m", "mb", "mib"], 1_048_576.0)];
    let bytes = scaled(text, units).and_then(whole).filter(|&bytes| bytes <= MAX_BYTES as u64);
    bytes
        .map(|it| it as usize)
        .ok_or_else(|| "expected a size from 0 to 16M, such as 40, 4K or 1M".into())
}

/// A time, in seconds unless it names a unit.
pub fn seconds(text: &str) -> Result<Duration, String> {
    let units: &[(&[_], _)] = &[
        (&["", "s", "sec"], 1.0),
        (&["ms"], 1e-3),
        (&["us", "µs"], 1e-6),
        (&["m", "min"], 60.0),
        (&["h"], 3600.0),
    ];
    let seconds = scaled(text, units).filter(|&seconds| seconds < 1e9);
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| "expected a number of seconds, such as 0.5, 5s or 200ms".into())
}

/// The outgoing and the incoming circuit of a bare link, such as `1/100:2/200`.
pub fn circuits(text: &str) -> Result<(VirtualCircuit, VirtualCircuit), String> {
    let circuit = |text: &str| {
        let (vpi, vci) = text.split_once('/')?;
        Some(VirtualCircuit::new(vpi.trim().parse().ok()?, vci.trim().parse().ok()?))
    };
    (text.split_once(':').and_then(|(outgoing, incoming)| circuit(outgoing).zip(circuit(incoming))))
        .ok_or_else(|| {
            "expected two circuits, as in 1/100:2/200, with VPIs to 255 and VCIs from 32 to 65535"
                .into()
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_read_as_people_type_them() {
        for (text, value) in
            [("1e6", 1_000_000), ("1_000", 1000), ("10k", 10_000), ("1.1M", 1_100_000)]
        {
            assert_eq!(count::<1, u64>(text), Ok(value));
        }
        assert_eq!(count::<0, u64>(&u64::MAX.to_string()), Ok(u64::MAX));
        assert!(
            ["0", "-1", "1.5", "nan", "inf", "1e30", "k", "", "1x"]
                .iter()
                .all(|it| count::<1, u64>(it).is_err())
        );
        assert!(count::<1, u16>("1e5").is_err());
        for (text, value) in
            [("4KB", 4096), ("4 kib", 4096), ("1.5K", 1536), ("1e6", 1_000_000), ("0", 0)]
        {
            assert_eq!(size(text), Ok(value));
        }
        assert!(["17M", "0.5", "4G", "-1"].iter().all(|it| size(it).is_err()));
        for (text, millis) in
            [("5s", 5000), ("0.5", 500), ("250ms", 250), ("2m", 120_000), ("1e1", 10_000)]
        {
            assert_eq!(seconds(text), Ok(Duration::from_millis(millis)));
        }
        assert!(["nan", "-1s", "1e9", "5 parsecs"].iter().all(|it| seconds(it).is_err()));
    }
}
