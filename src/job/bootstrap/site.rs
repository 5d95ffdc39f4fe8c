//! Which addresses a process tells the others of, and at which it calls them.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use if_addrs::Interface;

use super::claim::claim;
use super::environment::variable;
use crate::Builder;

/// As many addresses as one connection attempt tries.
const MAX_ADDRESSES: usize = 8;

/// This process's place in the network. It is for a layer whose addresses are passed round by others, as
/// under MPI, and which is to choose them as a job does.
#[derive(Clone, Debug)]
pub struct Site {
    host: u64,
    ips: Vec<IpAddr>,
}

impl Site {
    /// Looks at the host's interfaces.
    pub fn here() -> Self {
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        let mut ips = Vec::from_iter(interfaces.iter().map(Interface::ip));
        ips.sort();
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
        let namespace = std::fs::read_link("/proc/self/ns/net").ok();
        // Without /proc, the host's addresses are the best sign of it.
        let sign = if boot.is_some() && namespace.is_some() { &[][..] } else { &ips };
        let hash = blake3::hash(format!("{boot:?}{namespace:?}{sign:?}").as_bytes());
        Self { host: bytemuck::pod_read_unaligned(&hash.as_bytes()[..8]), ips }
    }

    /// A number that is the same for processes that share a loopback interface: one kernel, one network
    /// namespace.
    pub fn host(&self) -> u64 {
        self.host
    }

    /// The addresses at which other hosts may reach an endpoint that is `bound` to all, with IPv4 first.
    ///
    /// # Errors
    /// If the interfaces cannot be listed, or `AMCELL_INTERFACE` matches none.
    pub fn offer(&self, bound: SocketAddr) -> io::Result<Vec<IpAddr>> {
        let interfaces = if_addrs::get_if_addrs().map_err(|error| {
            io::Error::new(error.kind(), format!("cannot list the network interfaces: {error}"))
        })?;
        let wanted = variable("AMCELL_INTERFACE");
        let is_wanted = |interface: &&Interface| match &wanted {
            _ if interface.is_link_local() || interface.ip().is_ipv6() && bound.is_ipv4() => false,
            Some(list) => {
                list.split(',').any(|it| matches(it.trim(), &interface.name, interface.ip()))
            }
            None => !interface.is_loopback(),
        };
        let mut ips = Vec::from_iter(interfaces.iter().filter(is_wanted).map(Interface::ip));
        if ips.is_empty() && wanted.is_some() {
            let known = interfaces.iter().map(|it| format!("{} ({})", it.name, it.ip()));
            return Err(io::Error::other(format!(
                "no interface suits; set AMCELL_INTERFACE to a name or subnet among {}",
                Vec::from_iter(known).join(", ")
            )));
        }
        ips.sort_by_key(IpAddr::is_ipv6);
        ips.truncate(2 * MAX_ADDRESSES);
        Ok(ips)
    }

    /// Where to call the endpoint at `port` of a [`host`](Self::host) that has [offered](Self::offer) `ips`.
    ///
    /// # Errors
    /// If none of them can lead there.
    pub fn addresses(&self, host: u64, port: u16, ips: &[IpAddr]) -> io::Result<Vec<SocketAddr>> {
        if host == self.host {
            return Ok(vec![(Ipv4Addr::LOCALHOST, port).into()]);
        }
        // An address that both hosts have, as docker0 does, leads back here.
        let foreign = ips.iter().filter(|ip| !self.ips.contains(ip)).take(MAX_ADDRESSES);
        let addresses = Vec::from_iter(foreign.map(|&ip| SocketAddr::new(ip, port)));
        if addresses.is_empty() {
            return Err(io::Error::other("it has no address of its own; set AMCELL_INTERFACE"));
        }
        Ok(addresses)
    }

    /// Gives `builder` the interface in `AMCELL_XDP`, if that is set. An interface serves one endpoint, so only
    /// the first on this host that asks under the `name` gets it.
    ///
    /// # Errors
    /// If it is set, and amcell lacks the feature `xdp`.
    #[doc(hidden)]
    pub fn use_xdp(&self, builder: &mut Builder, name: &str) -> io::Result<()> {
        let interface = variable("AMCELL_XDP").filter(|_| claim(name));
        interface.map_or(Ok(()), |interface| use_xdp(builder, interface.trim()))
    }
}

#[cfg(feature = "xdp")]
fn use_xdp(builder: &mut Builder, interface: &str) -> io::Result<()> {
    builder.xdp(interface);
    Ok(())
}

#[cfg(not(feature = "xdp"))]
fn use_xdp(_: &mut Builder, _: &str) -> io::Result<()> {
    let why = "AMCELL_XDP is set, and this program was built without amcell's feature `xdp`";
    Err(io::Error::other(why))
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
    fn neighbours_use_loopback_and_shared_addresses_are_skipped() {
        let parse = |text: &str| Vec::from_iter(text.split(',').map(|ip| ip.parse().unwrap()));
        let site = Site { host: 1, ips: parse("172.17.0.1,10.0.0.1") };
        let chosen = |host, ips| format!("{:?}", site.addresses(host, 3, &parse(ips)));
        assert_eq!(chosen(1, "172.17.0.1,10.0.0.1"), "Ok([127.0.0.1:3])");
        assert_eq!(chosen(2, "172.17.0.1,10.0.0.2,fd00::2"), "Ok([10.0.0.2:3, [fd00::2]:3])");
        assert!(chosen(2, "172.17.0.1").contains("AMCELL_INTERFACE"));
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
