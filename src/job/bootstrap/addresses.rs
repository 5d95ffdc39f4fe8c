//! Which addresses of a rank the others should try.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use super::{Result, variable};

/// As many as one connection attempt tries.
const MAX_ADDRESSES: usize = 8;

/// The same for ranks that share a loopback interface: one kernel, one network namespace.
pub(super) fn host_id() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
    let namespace = std::fs::read_link("/proc/self/ns/net").ok();
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let mut ips: Vec<_> = interfaces.iter().map(if_addrs::Interface::ip).collect();
    ips.sort();
    // Without /proc, the host's addresses are the best sign of it.
    ips.truncate(if boot.is_some() && namespace.is_some() { 0 } else { usize::MAX });
    blake3::hash(format!("{boot:?}{namespace:?}{ips:?}").as_bytes()).to_hex()[..16].into()
}

/// The port and this host's addresses, with commas between.
pub(super) fn offer(bound: SocketAddr, is_one_host: bool) -> Result<String> {
    if is_one_host {
        return Ok(bound.port().to_string());
    }
    let interfaces = if_addrs::get_if_addrs()
        .map_err(|error| format!("cannot list the network interfaces: {error}"))?;
    let wanted = variable("AMCELL_INTERFACE");
    let is_wanted = |interface: &if_addrs::Interface| match &wanted {
        Some(list) => {
            list.split(',').any(|choice| matches(choice.trim(), &interface.name, interface.ip()))
        }
        None => !interface.is_loopback(),
    };
    let usable =
        interfaces.iter().filter(|interface| is_wanted(interface) && !interface.is_link_local());
    let mut ips: Vec<_> =
        usable.map(if_addrs::Interface::ip).filter(|ip| ip.is_ipv4() || bound.is_ipv6()).collect();
    if ips.is_empty() {
        let known: Vec<_> = interfaces
            .iter()
            .map(|interface| format!("{} ({})", interface.name, interface.ip()))
            .collect();
        return Err(format!(
            "no interface suits; set AMCELL_INTERFACE to a name or subnet among {}",
            known.join(", ")
        ));
    }
    ips.sort_by_key(IpAddr::is_ipv6);
    Ok(ips
        .iter()
        .take(2 * MAX_ADDRESSES)
        .fold(bound.port().to_string(), |word, ip| format!("{word},{ip}")))
}

/// Whether `choice` is the interface's name, its address, or a subnet that holds it.
fn matches(choice: &str, name: &str, ip: IpAddr) -> bool {
    let bits = |ip| match ip {
        IpAddr::V4(ip) => u128::from(ip.to_bits()) << 96,
        IpAddr::V6(ip) => ip.to_bits(),
    };
    let (network, prefix) = choice.split_once('/').unwrap_or((choice, "128"));
    let subnet = network.parse::<IpAddr>().ok().zip(prefix.parse::<u32>().ok());
    choice == name
        || subnet.is_some_and(|(network, prefix)| {
            network.is_ipv4() == ip.is_ipv4()
                && (bits(network) ^ bits(ip)).leading_zeros() >= prefix
        })
}

/// The addresses at which `own_rank` should call each rank.
pub(super) fn choose(
    hosts: &[&str],
    offers: &[String],
    own_rank: usize,
) -> Result<Vec<Vec<SocketAddr>>> {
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
        let chosen = choose(&["a", "a", "b"], &offers, 0).unwrap();
        assert_eq!(
            format!("{chosen:?}"),
            "[[127.0.0.1:1], [127.0.0.1:2], [10.0.0.2:3, [fd00::2]:3]]"
        );
        assert!(choose(&["a", "b"], &offers[..2], 0).unwrap_err().contains("rank 1"));
    }

    #[test]
    fn an_interface_is_chosen_by_name_address_or_subnet() {
        let is_chosen = |choice| matches(choice, "eth1", "10.2.3.4".parse().unwrap());
        assert!(["eth1", "10.2.3.4", "10.2.0.0/16"].into_iter().all(is_chosen));
        assert!(
            !["eth", "10.2.3.5", "10.3.0.0/16", "::/0", "10.2.0.0/x"].into_iter().any(is_chosen)
        );
    }
}
