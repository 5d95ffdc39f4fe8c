//! Reading what the launcher and the other ranks say before the job is connected.
//!
//! This file uses only the standard library, so that the fuzzer can include it.

use std::collections::HashMap;
use std::net::IpAddr;

/// The error says why the job cannot be joined.
pub(super) type Result<T> = std::result::Result<T, String>;

/// The fields of the launcher's answer to the PMI command `name`, if it is a success of the `expected`
/// kind. Errors never quote a value, which may be the job's key.
pub(super) fn pmi_answer(
    line: &str,
    name: &str,
    expected: &str,
) -> Result<HashMap<String, String>> {
    if !line.ends_with('\n') {
        return Err(format!("the launcher's answer to PMI {name} is too long, or was cut short"));
    }
    let pairs = line.split_whitespace().filter_map(|pair| pair.split_once('='));
    let fields: HashMap<String, String> =
        pairs.map(|(key, value)| (key.into(), value.into())).collect();
    if fields.get("cmd").is_some_and(|cmd| cmd == expected)
        && fields.get("rc").is_none_or(|code| code == "0")
    {
        return Ok(fields);
    }
    let why = fields.get("msg").map_or("no reason given", String::as_str);
    Err(format!("the launcher refused PMI {name}: {why}"))
}

/// Whether the line for `rank` in a rendezvous file was written by the process with this `nonce`.
pub(super) fn has_own_line(file: &str, rank: usize, nonce: u64) -> bool {
    file.lines().nth(rank).is_some_and(|line| line.starts_with(&format!("{nonce} ")))
}

/// Each rank's word in a rendezvous file, which must have a line for each of `size` ranks.
pub(super) fn folder_words(file: &str, size: usize) -> Result<Vec<String>> {
    let words = file.lines().map(|line| Some(line.split_once(' ')?.1.into()));
    let words = words.collect::<Option<Vec<_>>>().filter(|words| words.len() == size);
    words.ok_or_else(|| {
        format!("the rendezvous folder does not hold one line for each of {size} ranks")
    })
}

/// A rank's host, port and addresses. Its word has the host in hex, a slash, and then the rest with commas
/// between.
pub(super) fn whereabouts(word: &str) -> Result<(u64, u16, Vec<IpAddr>)> {
    let read = || {
        let (host, rest) = word.split_once('/')?;
        let mut parts = rest.split(',');
        let port = parts.next()?.parse().ok()?;
        let ips = parts.map(|ip| ip.parse().ok()).collect::<Option<_>>()?;
        Some((u64::from_str_radix(host, 16).ok()?, port, ips))
    };
    read().ok_or_else(|| format!("{word:?} is no address"))
}
