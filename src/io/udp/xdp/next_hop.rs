//! Where the frames for a peer go. The kernel's own tables say, so routes, gateways and the path's MTU
//! count as they do for a socket, and no frame from outside can redirect anything.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};

use super::frame::Headers;
use super::netlink::{self, Netlink, number};
use crate::route::Route;

/// Routes beyond this many are left to the socket until the table is next emptied.
const MAX_ROUTES: usize = 4096;
const RTAX_MTU: u16 = 2;
// Rules and routes with several gateways can depend on these.
const RTA_IP_PROTO: u16 = 27;
const RTA_SPORT: u16 = 28;
const RTA_DPORT: u16 = 29;

#[derive(Clone, Copy)]
pub(super) struct NextHop {
    pub headers: Headers,
    pub mtu: usize,
}

#[derive(Clone, Copy)]
enum Entry {
    /// One datagram has gone through the socket. That has the kernel check its neighbour, and spares
    /// a lookup for a peer that is sent no other.
    Tried,
    Known(Option<NextHop>),
}

/// An Ethernet interface as it is now.
pub(super) struct Interface {
    pub index: u32,
    /// Such as `veth` or `bond`. A card has none.
    pub kind: Vec<u8>,
    /// How many receive queues it can have. Fewer may be in use.
    pub max_queues: u32,
    link_address: [u8; 6],
    mtu: u32,
}

pub(super) struct NextHops {
    netlink: Netlink,
    pub interface: Interface,
    bound: SocketAddr,
    table: HashMap<(SocketAddr, Option<IpAddr>), Entry>,
    latest: Option<(Route, NextHop)>,
}

impl NextHops {
    /// For an endpoint at the address `bound`, on the interface with this `name`.
    pub fn new(name: &str, bound: SocketAddr) -> io::Result<Self> {
        let netlink = Netlink::open()?;
        if name.is_empty() || name.len() >= libc::IFNAMSIZ || name.contains('\0') {
            return Err(io::Error::from_raw_os_error(libc::ENODEV));
        }
        let interface =
            interface(&netlink, 0, &[(libc::IFLA_IFNAME, format!("{name}\0").as_bytes())])?;
        Ok(Self { netlink, interface, bound, table: HashMap::new(), latest: None })
    }

    /// Has all be looked up afresh.
    pub fn forget(&mut self) {
        self.table.clear();
        self.latest = None;
    }

    /// The way to send on `route` by the interface, or `None` if this datagram is for the socket.
    #[inline(always)]
    pub fn find(&mut self, route: &Route) -> Option<&NextHop> {
        if self.latest.as_ref().is_none_or(|(known, _)| known != route) {
            self.latest = Some((*route, self.consult_table(route)?));
        }
        self.latest.as_ref().map(|(_, hop)| hop)
    }

    #[inline(never)]
    fn consult_table(&mut self, route: &Route) -> Option<NextHop> {
        let key = (route.remote, route.local);
        let entry = match self.table.get(&key) {
            Some(Entry::Known(hop)) => return *hop,
            Some(Entry::Tried) => Entry::Known(self.look_up(route)),
            None if self.table.len() < MAX_ROUTES => Entry::Tried,
            None => return None,
        };
        self.table.insert(key, entry);
        if let Entry::Known(hop) = entry { hop } else { None }
    }

    fn look_up(&mut self, &Route { remote, local, .. }: &Route) -> Option<NextHop> {
        let (family, bits) =
            if remote.is_ipv4() { (libc::AF_INET, 32) } else { (libc::AF_INET6, 128) };
        let local = local.or(Some(self.bound.ip()).filter(|ip| !ip.is_unspecified()));
        let to = octets(remote.ip());
        let from = local.map(octets);
        let index = self.interface.index;
        let scope = if let SocketAddr::V6(remote) = remote { remote.scope_id() } else { 0 };
        let mut header = [0; 12];
        let scope = scope.to_ne_bytes();
        header[..3].copy_from_slice(&[family as u8, bits, from.as_ref().map_or(0, |_| bits)]);
        let mut question = vec![(libc::RTA_DST, &to[..]), (libc::RTA_OIF, &scope)];
        let ports = [self.bound.port(), remote.port()].map(u16::to_be_bytes);
        question.extend([
            (RTA_IP_PROTO, &[libc::IPPROTO_UDP as u8][..]),
            (RTA_SPORT, &ports[0]),
            (RTA_DPORT, &ports[1]),
        ]);
        question.extend(from.as_deref().map(|from| (libc::RTA_SRC, from)));
        let route = self.netlink.ask(libc::RTM_GETROUTE, header, &question).ok()?;
        let is_plain = route.header[7] == libc::RTN_UNICAST
            && route.get(libc::RTA_OIF).and_then(number) == Some(index)
            && [libc::RTA_VIA, libc::RTA_ENCAP].iter().all(|&name| route.get(name).is_none());
        let local =
            local.or_else(|| address(route.get(libc::RTA_PREFSRC)?)).filter(|_| is_plain)?;

        let mut header = [0; 12];
        header[0] = family as u8;
        header[4..8].copy_from_slice(&index.to_ne_bytes());
        let question = [(libc::NDA_DST, route.get(libc::RTA_GATEWAY).unwrap_or(&to))];
        // The kernel gives an address only while it would use that itself.
        let neighbour = self.netlink.ask(libc::RTM_GETNEIGH, header, &question).ok()?;
        let theirs = neighbour.get(libc::NDA_LLADDR)?.try_into().ok()?;

        self.interface = interface(&self.netlink, index, &[]).ok()?;
        let learnt =
            route.get(libc::RTA_METRICS).and_then(|it| number(netlink::find(it, RTAX_MTU)?));
        let headers = Headers {
            link_addresses: [self.interface.link_address, theirs],
            addresses: [(local, self.bound.port()).into(), remote],
        };
        Some(NextHop { headers, mtu: self.interface.mtu.min(learnt.unwrap_or(u32::MAX)) as usize })
    }
}

/// The interface with this `index`, or with 0, the one that `attributes` name.
fn interface(netlink: &Netlink, index: u32, attributes: &[(u16, &[u8])]) -> io::Result<Interface> {
    let link =
        netlink.ask::<16>(libc::RTM_GETLINK, bytemuck::cast([0, index, 0, 0]), attributes)?;
    let kind = link.get(libc::IFLA_LINKINFO).and_then(|it| netlink::find(it, libc::IFLA_INFO_KIND));
    let describe = || {
        if link.header[2..4] != libc::ARPHRD_ETHER.to_ne_bytes() {
            return None;
        }
        Some(Interface {
            index: number(&link.header[4..8])?,
            kind: kind.map_or_else(Vec::new, |kind| kind.strip_suffix(&[0]).unwrap_or(kind).into()),
            max_queues: link.get(libc::IFLA_NUM_RX_QUEUES).and_then(number).unwrap_or(1),
            link_address: link.get(libc::IFLA_ADDRESS)?.try_into().ok()?,
            mtu: number(link.get(libc::IFLA_MTU)?)?,
        })
    };
    describe().ok_or_else(|| io::Error::new(io::ErrorKind::Unsupported, "it is not Ethernet"))
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

fn address(octets: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(octets)
        .map(IpAddr::from)
        .or(<[u8; 16]>::try_from(octets).map(IpAddr::from))
        .ok()
}
