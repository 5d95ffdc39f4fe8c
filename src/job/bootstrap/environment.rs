//! Reading the variables that launchers and users set.

use std::time::Duration;

use super::parse::Result;

pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var_os(name)
        .map(|value| value.to_string_lossy().into())
        .filter(|value: &String| !value.is_empty())
}

pub(super) fn number(name: &str) -> Result<usize> {
    let text = variable(name)
        .ok_or_else(|| format!("a launcher was detected, but it did not set {name}"))?;
    text.trim().parse().map_err(|_| format!("{name} is {text:?}, not a number"))
}

/// The rank and the size that two variables give.
pub(super) fn place(rank_name: &str, size_name: &str) -> Result<(usize, usize)> {
    let rank = number(rank_name)?;
    let size = number(size_name)?;
    if rank >= size {
        Err(format!("{rank_name} is {rank} and {size_name} is {size}"))
    } else {
        Ok((rank, size))
    }
}

/// The time that a variable gives in seconds, if it is set.
pub(in crate::job) fn seconds(name: &str) -> Result<Option<Duration>> {
    let read = |text: String| {
        let seconds = text.trim().trim_end_matches('s').trim_end().parse::<f64>().ok();
        let time = seconds.filter(|it| *it >= 0.0).map(|it| Duration::from_secs_f64(it.min(1e9)));
        time.ok_or_else(|| format!("{name} is {text:?}, not a number of seconds"))
    };
    variable(name).map(read).transpose()
}
