//! Which addresses a bound socket can reach.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::bind::Bound;
use crate::route::{Route, canonical};

impl Bound {
    /// The way to `remote`, or why this socket has none.
    pub fn route_to(&self, remote: SocketAddr) -> io::Result<Route> {
        let mut route = Route::to(reachable(remote));
        let bound = self.address;
        let refuse = |why| Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        if !self.is_dual_stack && canonical(bound).is_ipv6() != route.remote.is_ipv6() {
            return refuse(format!(
                "an endpoint bound to {bound} cannot reach {remote}; `bind_any` reaches both IPv4 and IPv6"
            ));
        }
        if let (SocketAddr::V6(remote), SocketAddr::V6(bound)) = (&mut route.remote, bound)
            && remote.ip().is_unicast_link_local()
            && remote.scope_id() == 0
        {
            // Every interface has such addresses, so only a socket that is bound to one can tell.
            if bound.scope_id() == 0 {
                let ip = remote.ip();
                return refuse(format!(
                    "{ip} is link-local, so it needs its interface, as in {ip}%eth0"
                ));
            }
            remote.set_scope_id(bound.scope_id());
        }
        Ok(route)
    }

    /// Where the socket can reach itself. A host can have IPv6 sockets and no IPv6 loopback.
    #[cold]
    pub fn own_address(&self) -> SocketAddr {
        let ipv4 = (Ipv4Addr::LOCALHOST, self.address.port()).into();
        if self.is_dual_stack { ipv4 } else { reachable(self.address) }
    }
}

/// To the kernel the wildcard address means this host, which then answers from loopback.
fn reachable(address: SocketAddr) -> SocketAddr {
    let mut address = canonical(address);
    match address.ip() {
        IpAddr::V4(ip) if ip.is_unspecified() => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        ip if ip.is_unspecified() => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    address
}
