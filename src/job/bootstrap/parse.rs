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

/// Reads each rank's `HOST/SHARES_MEMORY/KEY`. Returns the hosts, whether all ranks offer shared memory,
/// and the key, which only rank 0 gives.
pub(super) fn hosts(words: &[String]) -> (Vec<&str>, bool, &str) {
    let fields = |index| words.iter().map(move |it| it.split('/').nth(index).unwrap_or_default());
    (fields(0).collect(), fields(1).all(|it| it == "true"), fields(2).next().unwrap_or_default())
}

/// The addresses at which `own_rank` should call each rank. An offer is a port and then addresses, with
/// commas between.
pub(super) fn addresses(
    hosts: &[&str],
    offers: &[String],
    own_rank: usize,
) -> Result<Vec<Vec<SocketAddr>>> {
    debug_assert!(hosts.len() == offers.len() && own_rank < hosts.len());
    let ips = |offer: &String| {
        Vec::from_iter(offer.split(',').filter_map(|part| part.parse::<IpAddr>().ok()))
    };
    // An address that several hosts have, as docker0 does, leads to none of them.
    let mut owners = HashMap::new();
    for (host, offer) in hosts.iter().zip(offers) {
        for ip in ips(offer) {
            let owner = owners.entry(ip).or_insert(Some(host));
            *owner = owner.filter(|&owner| owner == host);
        }
    }
    let addresses = |(rank, offer): (usize, &String)| {
        let port = offer.split(',').next().and_then(|port| port.parse().ok());
        let mut ips = if hosts[rank] == hosts[own_rank] {
            vec![Ipv4Addr::LOCALHOST.into()]
        } else {
            ips(offer)
        };
        ips.retain(|ip| hosts[rank] == hosts[own_rank] || owners[ip].is_some());
        let port = port.filter(|_| !ips.is_empty()).ok_or_else(|| {
            format!("rank {rank} has no address of its own; set AMCELL_INTERFACE")
        })?;
        Ok(ips.into_iter().take(MAX_ADDRESSES).map(|ip| SocketAddr::new(ip, port)).collect())
    };
    offers.iter().enumerate().map(addresses).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_use_loopback_and_shared_addresses_are_skipped() {
        let offers =
            ["1,172.17.0.1,10.0.0.1", "2,172.17.0.1,10.0.0.1", "3,172.17.0.1,10.0.0.2,fd00::2"]
                .map(String::from);
        let chosen = addresses(&["a", "a", "b"], &offers, 0).unwrap();
        assert_eq!(
            format!("{chosen:?}"),
            "[[127.0.0.1:1], [127.0.0.1:2], [10.0.0.2:3, [fd00::2]:3]]"
        );
        assert!(addresses(&["a", "b"], &offers[..2], 0).unwrap_err().contains("rank 1"));
    }
}
