//! Reading what the launcher and the other ranks say before the job is connected.
//!
//! This file uses only the standard library, so that the fuzzer can include it.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

/// The error says why the job cannot be joined.
pub(super) type Result<T> = std::result::Result<T, String>;

/// As many addresses as one connection attempt tries.
pub(super) const MAX_ADDRESSES: usize = 8;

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

/// The addresses at which to call a rank. A rank's word is its host, a slash, and then its port and addresses
/// with commas between.
pub(super) fn addresses(theirs: &str, ours: &str, own_ips: &[IpAddr]) -> Result<Vec<SocketAddr>> {
    let (host, offer) = theirs.split_once('/').unwrap_or_default();
    let port = offer.split(',').next().and_then(|port| port.parse().ok());
    let ips = if ours.split('/').next() == Some(host) {
        vec![Ipv4Addr::LOCALHOST.into()]
    } else {
        // An address that both hosts have, as docker0 does, leads back here.
        let ips = offer.split(',').filter_map(|part| part.parse().ok());
        ips.filter(|ip| !own_ips.contains(ip)).take(MAX_ADDRESSES).collect()
    };
    let port = port.filter(|_| !ips.is_empty());
    let port = port.ok_or("it has no address of its own; set AMCELL_INTERFACE")?;
    Ok(ips.into_iter().map(|ip| SocketAddr::new(ip, port)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_use_loopback_and_shared_addresses_are_skipped() {
        let own_ips = ["172.17.0.1", "10.0.0.1"].map(|ip| ip.parse().unwrap());
        let chosen =
            |theirs| format!("{:?}", addresses(theirs, "a/1,172.17.0.1,10.0.0.1", &own_ips));
        assert_eq!(chosen("a/2,172.17.0.1,10.0.0.1"), "Ok([127.0.0.1:2])");
        assert_eq!(chosen("b/3,172.17.0.1,10.0.0.2,fd00::2"), "Ok([10.0.0.2:3, [fd00::2]:3])");
        assert!(chosen("b/3,172.17.0.1").contains("AMCELL_INTERFACE"));
    }
}
