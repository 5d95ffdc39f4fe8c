//! What a rank tells the others of its host and its addresses.

use std::net::{IpAddr, SocketAddr};

use super::environment::variable;
use super::parse::{MAX_ADDRESSES, Result};

/// The same for ranks that share a loopback interface: one kernel, one network namespace.
pub(super) fn host_id() -> u64 {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
    let namespace = std::fs::read_link("/proc/self/ns/net").ok();
    let mut ips = own_ips();
    // Without /proc, the host's addresses are the best sign of it.
    ips.truncate(if boot.is_some() && namespace.is_some() { 0 } else { usize::MAX });
    let hash = blake3::hash(format!("{boot:?}{namespace:?}{ips:?}").as_bytes());
    bytemuck::pod_read_unaligned(&hash.as_bytes()[..8])
}

pub(super) fn own_ips() -> Vec<IpAddr> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let mut ips: Vec<_> = interfaces.iter().map(if_addrs::Interface::ip).collect();
    ips.sort();
    ips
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_is_chosen_by_name_address_or_subnet() {
        let is_chosen = |choice| matches(choice, "eth1", "10.2.3.4".parse().unwrap());
        assert!(["eth1", "10.2.3.4", "10.2.0.0/16"].into_iter().all(is_chosen));
        assert!(
            !["eth", "10.2.3.5", "10.3.0.0/16", "::/0", "10.2.0.0/x"].into_iter().any(is_chosen)
        );
    }
}
