//! Where datagrams go: the words that the protocol and the transports have in common.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use crate::record::{Label, RingId};
use crate::wire::cell::Cell;
use crate::wire::{Offer, Piece};

/// The addresses at both ends of a path. Routes are equal if those are, whatever carries them.
#[derive(Clone, Copy, Debug, Eq)]
pub(crate) struct Route {
    pub remote: SocketAddr,
    /// Which of this host's addresses the peer talks to, if the socket has several.
    pub local: Option<IpAddr>,
    /// Set if the path is through shared memory.
    pub ring: Option<RingId>,
}

impl Route {
    #[inline]
    pub fn to(remote: SocketAddr) -> Self {
        Self { remote: canonical(remote), local: None, ring: None }
    }
}

impl PartialEq for Route {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.remote == other.remote && self.local == other.local
    }
}

/// The one form of an address by which a peer is known, however it was typed or reported.
///
/// A dual-stack socket shows IPv4 as `::ffff:a.b.c.d`. The kernel reports no flow label, and an
/// interface only for a link-local address.
#[inline]
pub(crate) fn canonical(address: SocketAddr) -> SocketAddr {
    let SocketAddr::V6(v6) = address else { return address };
    if let Some(ip) = v6.ip().to_ipv4_mapped() {
        return (ip, v6.port()).into();
    }
    let scope = if v6.ip().is_unicast_link_local() { v6.scope_id() } else { 0 };
    SocketAddrV6::new(*v6.ip(), v6.port(), 0, scope).into()
}

/// What the system or the network says of a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// The datagram was dropped before it left. To the protocol that is ordinary loss.
    Dropped,
    TooLarge,
    PortClosed,
    /// There is no route, or a firewall has said that it rejects the datagram.
    Unreachable,
}

/// The sending half of a transport, which is all that the protocol sees of it.
pub(crate) trait DatagramSink {
    /// Sends `cells` as datagrams of `per_datagram` cells, of which the last may be shorter. It
    /// never waits. The datagrams may still be lost, repeated, damaged or reordered.
    fn send(&mut self, route: &Route, cells: &[Cell], per_datagram: usize) -> Result<(), Fault>;

    /// Brings new rings to the `door` of the endpoint at `route`, if that is on this host. Anyone may
    /// be behind the door, so nothing is written to them until a welcome says that the callee has them.
    fn call(&mut self, _door: u64, _: &Route, _ours: Offer) -> Option<RingId> {
        None
    }

    /// Takes the rings, if there are any, that the sender of a join has brought to our door.
    fn admit(&mut self, _: &Route, _theirs: Offer) -> Option<RingId> {
        None
    }

    /// Lets go of a pair of rings. The neighbour can still read what has been written.
    fn hang_up(&mut self, _: RingId) {}

    /// Writes one record with as many cells of `piece` as it can hold, and returns how many that
    /// is. It fails with [`Fault::Dropped`] if the ring is full, and then nothing is written. Only a
    /// transport that puts rings in its routes is asked to.
    fn write(&mut self, _: RingId, _: &Label, _: Piece<'_>) -> Result<usize, Fault> {
        Err(Fault::PortClosed)
    }

    /// Whether sends are piling up, as they do for a neighbour that does not answer ARP. The
    /// protocol then holds back its probes to silent peers, to leave room for the healthy ones.
    fn is_backed_up(&self) -> bool {
        false
    }

    /// Asks the host of `remote` whether it is there, in a way that its kernel answers. A transport does that
    /// only if it would hear of a closed port, so that an answer shows that the silent peer still exists.
    fn knock(&self, _remote: SocketAddr) -> Option<Knock> {
        None
    }
}

/// Tells whether a host has answered.
pub(crate) type Knock = Box<dyn Fn() -> bool + Send>;
