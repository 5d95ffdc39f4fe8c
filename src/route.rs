//! Where datagrams go: the words that the protocol and the transports have in common.

use std::net::{IpAddr, SocketAddr};

use crate::cell::Cell;

/// Both ends of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub remote: SocketAddr,
    /// Which of this host's addresses the peer talks to, if the socket has several.
    pub local: Option<IpAddr>,
}

impl Route {
    pub fn to(remote: SocketAddr) -> Self {
        Self { remote: canonical(remote), local: None }
    }
}

/// Undoes the `::ffff:a.b.c.d` of dual-stack sockets, so that a peer has one address.
pub(crate) fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip @ IpAddr::V4(_) => SocketAddr::new(ip, address.port()),
        IpAddr::V6(_) => address,
    }
}

/// What the network says of a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// The datagram was dropped before it left. To the protocol that is ordinary loss.
    Dropped,
    TooLarge,
    PortClosed,
    Unreachable,
}

/// What the protocol needs from the world.
pub(crate) trait Outlet {
    /// Sends `cells` as datagrams of `per_datagram` cells. The last may be shorter.
    fn send(&mut self, route: &Route, cells: &[Cell], per_datagram: usize) -> Result<(), Fault>;

    /// Whether sends are piling up, as they do for a neighbour that does not answer ARP.
    fn is_backed_up(&mut self) -> bool;

    /// How many bytes of datagrams, overhead included, can wait to be received.
    fn receive_capacity(&self, route: &Route) -> usize;

    /// A number that others cannot guess, or `None` if the system has none to give.
    fn random(&mut self) -> Option<u64>;
}
