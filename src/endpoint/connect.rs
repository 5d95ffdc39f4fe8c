//! Opening and closing connections.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs, UdpSocket};
use std::time::Duration;

use super::error::{Error, Result};
use super::{Endpoint, resolve};
use crate::link::packet::MAX_CHOICES;
use crate::peer::{Cause, Peer};
use crate::switchboard::Connection;
use crate::time::{NEVER, Nanos, SECOND, nanos};
use crate::transport::lock;

/// How long a dropped endpoint keeps trying to deliver what it has sent.
const DROP_TIME: Nanos = SECOND;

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
        let is_open = |context: &mut super::Context| {
            context.peers.get(peer).is_some_and(|state| state.is_open)
        };
        match self.wait().on(peer).keep_returned().until(is_open) {
            Err(Error::Disconnected { cause, .. }) => Err(Error::Connect { address, cause }),
            outcome => outcome.map(|()| peer),
        }
    }

    /// Starts connecting, and returns without waiting for the peer. Requests queue until the
    /// connection opens, and come back if it cannot be made.
    ///
    /// # Errors
    /// [`Error::Connect`] at the limit of peers, or [`Error::Io`] for an address that cannot be used.
    pub fn start_connect(&mut self, address: impl ToSocketAddrs) -> Result<Peer> {
        let addresses = resolve(address)?;
        let engine = &mut *lock(&self.engine);
        let mut routes = Vec::new();
        for route in addresses.iter().filter_map(|&address| engine.transport.route_to(address)) {
            if routes.len() < MAX_CHOICES && !routes.contains(&route) {
                routes.push(route);
            }
        }
        let Some(address) = routes.first().map(|route| route.remote) else {
            let message = format!(
                "an endpoint bound to {} cannot reach {}; `bind_any` reaches both IPv4 and IPv6",
                self.local_addr, addresses[0]
            );
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message).into());
        };
        let now = engine.tick();
        let is_to_self = routes.iter().any(|route| is_own(self.local_addr, route.remote));
        let dialed = engine.switchboard.dial(now, routes, is_to_self, &mut *engine.transport);
        let peer = dialed.map_err(|cause| Error::Connect { address, cause })?;
        engine.transmit();
        let limit = self.dispatcher.workshop.max_message_bytes;
        self.dispatcher.context.peers.ensure(peer, address, limit);
        Ok(peer)
    }

    /// Closes a connection once both sides have handled all that the other has sent, polling
    /// meanwhile. At the [close timeout](crate::Builder::close_timeout) it disconnects instead.
    ///
    /// # Errors
    /// [`Error::Returned`] with any requests that were not confirmed, [`Error::Disconnected`] if
    /// the peer was lost, and [`Error::TimedOut`].
    pub fn close(&mut self, peer: Peer) -> Result<()> {
        let closed = self.close_each(&[peer]);
        self.report_returned(Some(peer))?;
        match self.check_peer(peer) {
            Err(Error::Disconnected { cause: Cause::Closed, .. }) => closed,
            lost => lost,
        }
    }

    /// [Closes](Self::close) every connection, all at once.
    ///
    /// # Errors
    /// [`Error::Returned`] with any requests that were not confirmed, and [`Error::TimedOut`].
    pub fn close_all(&mut self) -> Result<()> {
        let closed =
            self.close_each(&self.peers.iter().map(|state| state.peer).collect::<Vec<_>>());
        self.report_returned(None).and(closed)
    }

    /// Ends a connection at once, and runs no more of its requests. The next poll returns the
    /// unconfirmed requests, and announces the end.
    pub fn disconnect(&mut self, peer: Peer) {
        self.with_connections(&[peer], |connection| connection.abandon(Cause::Closed));
    }

    fn close_each(&mut self, peers: &[Peer]) -> Result<()> {
        self.with_connections(peers, Connection::begin_close);
        let mut left = peers.to_vec();
        let mut all_gone = |endpoint: &mut Self| {
            while left.pop_if(|peer| endpoint.peers.get(*peer).is_none()).is_some() {}
            Ok(left.is_empty())
        };
        let closed = self.drive(self.clock.now() + nanos(self.close_timeout), &mut all_gone);
        if let Err(Error::TimedOut) = closed {
            self.with_connections(peers, |connection| connection.abandon(Cause::Closed));
            self.drive(NEVER, all_gone)?;
        }
        closed
    }

    fn with_connections(&mut self, peers: &[Peer], change: impl Fn(&mut Connection)) {
        self.flush();
        let mut engine = lock(&self.engine);
        for &peer in peers {
            engine.switchboard.connection_mut(peer).map(&change);
        }
        engine.tick();
        engine.transmit();
    }

    /// Runs the protocol, and no handler, until the peers have all that was sent.
    fn linger(&mut self) -> io::Result<()> {
        let mut engine = lock(&self.engine);
        let deadline = engine.tick() + DROP_TIME;
        loop {
            let now = engine.tick();
            let received = engine.take_in(now)?;
            let timeout = engine.prepare_to_sleep(deadline);
            if now >= deadline || engine.switchboard.connections().all(Connection::is_drained) {
                return Ok(());
            }
            engine.transport.wait(if received { Some(Duration::ZERO) } else { timeout })?;
        }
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

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.flush();
        if let Err(error) = self.linger() {
            log::debug!("cannot finish sending: {error}");
        }
        let peers: Vec<_> = lock(&self.engine)
            .switchboard
            .connections()
            .map(|connection| connection.peer)
            .collect();
        self.with_connections(&peers, |connection| connection.abandon(Cause::Closed));
    }
}
