//! Opening connections.

use std::net::{SocketAddr, ToSocketAddrs, UdpSocket};

use super::context::Context;
use super::error::{Error, Result};
use super::{Endpoint, resolve};
use crate::peer::Peer;
use crate::wire::MAX_CHOICES;

impl Endpoint {
    /// Connects to the endpoint at `address`, which may be this one, polling meanwhile. All the
    /// addresses of a host name are tried at once. If there is a connection already, made by
    /// either side, that is the result.
    ///
    /// # Errors
    /// [`Error::Connect`] with the cause, or [`Error::Io`] for an address that cannot be used.
    pub fn connect(&mut self, address: impl ToSocketAddrs) -> Result<Peer> {
        let addresses = resolve(address)?;
        let peer = self.start_connect(&addresses[..])?;
        let address = self.peer_addr(peer).unwrap_or(addresses[0]);
        let is_open =
            |context: &mut Context| context.peers.get(peer).is_some_and(|state| state.is_open);
        match self.wait().on(peer).keep_returned().until(is_open) {
            Err(Error::Disconnected { cause, .. }) => Err(Error::Connect { address, cause }),
            outcome => outcome.map(|()| peer),
        }
    }

    /// Starts connecting, and returns without waiting for the peer. Requests queue until the
    /// connection opens, and come back if it cannot be made.
    ///
    /// # Errors
    /// [`Error::Connect`] at the limit of peers, or [`Error::Io`] for an address that cannot be
    /// used.
    pub fn start_connect(&mut self, address: impl ToSocketAddrs) -> Result<Peer> {
        let addresses = resolve(address)?;
        let engine = &mut *self.engine.lock();
        let (mut routes, mut obstacle) = (Vec::new(), None);
        for address in addresses {
            match engine.transport.route_to(address) {
                Ok(route) if routes.len() < MAX_CHOICES && !routes.contains(&route) => {
                    routes.push(route)
                }
                Ok(_) => {}
                Err(error) => obstacle = obstacle.or(Some(error)),
            }
        }
        if let Some(error) = obstacle.filter(|_| routes.is_empty()) {
            return Err(error.into());
        }
        let (address, now) = (routes[0].remote, engine.read_clock());
        let is_to_self = routes.iter().any(|route| is_own(self.local_addr, route.remote));
        let dialed = engine.protocol.dial(now, routes, is_to_self);
        let peer = dialed.map_err(|cause| Error::Connect { address, cause })?;
        engine.transmit();
        let limit = self.dispatcher.reassembler.max_message_bytes();
        self.dispatcher.context.peers.ensure(peer, address, limit);
        Ok(peer)
    }
}

/// Whether `remote` reaches the endpoint bound to `local`. Only this host's addresses can be bound.
fn is_own(local: SocketAddr, remote: SocketAddr) -> bool {
    let on_any_port = |mut address: SocketAddr| {
        address.set_port(0);
        address
    };
    local.port() == remote.port()
        && (local.ip().to_canonical() == remote.ip()
            || local.ip().is_unspecified() && UdpSocket::bind(on_any_port(remote)).is_ok())
}
