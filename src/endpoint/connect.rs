//! Opening connections, and further channels on them.

use std::net::{SocketAddr, ToSocketAddrs, UdpSocket};

use super::error::{Error, Result};
use super::{Endpoint, resolve};
use crate::key::PublicKey;
use crate::peer::Peer;
use crate::proto::MAX_CHANNELS;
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
        self.wait_open(peer)?;
        Ok(peer)
    }

    /// As [`connect`](Self::connect), to a server that must have the public key `server`.
    ///
    /// # Errors
    /// As for `connect`, and [`Error::Config`] if this endpoint has no
    /// [identity](crate::Builder::identity).
    pub fn connect_with_server_key(
        &mut self,
        address: impl ToSocketAddrs,
        server: PublicKey,
    ) -> Result<Peer> {
        let peer = self.start_connect_with_server_key(address, server)?;
        self.wait_open(peer)?;
        Ok(peer)
    }

    fn wait_open(&mut self, peer: Peer) -> Result<()> {
        let address = self.peer_addr(peer).ok_or_else(|| self.peers.gone(peer))?;
        match self.wait().on(peer).keep_returned().until(|context| context.is_open(peer)) {
            Err(Error::Disconnected { cause, .. }) => Err(Error::Connect { address, cause }),
            outcome => outcome,
        }
    }

    /// Starts connecting, and returns without waiting for the peer. Requests queue until the
    /// connection opens, and come back if it cannot be made.
    ///
    /// # Errors
    /// [`Error::Connect`] at the limit of peers, or [`Error::Io`] for an address that cannot be
    /// used.
    pub fn start_connect(&mut self, address: impl ToSocketAddrs) -> Result<Peer> {
        self.dial(address, self.server_key)
    }

    /// As [`start_connect`](Self::start_connect), to a server that must have the public key `server`.
    ///
    /// # Errors
    /// As for `start_connect`, and [`Error::Config`] if this endpoint has no
    /// [identity](crate::Builder::identity).
    pub fn start_connect_with_server_key(
        &mut self,
        address: impl ToSocketAddrs,
        server: PublicKey,
    ) -> Result<Peer> {
        self.dial(address, Some(server))
    }

    fn dial(&mut self, address: impl ToSocketAddrs, server: Option<PublicKey>) -> Result<Peer> {
        if self.has_identity != server.is_some() {
            return Err(Error::Config(String::from(match server {
                Some(_) => "only an endpoint that has an `identity` can name a server's public key",
                None => {
                    "an endpoint that has an identity must name the server's public key, by `server_key`, `connect_with_server_key` or an async client's `address_with_server_key`"
                }
            })));
        } else if self.is_in_group {
            // A peer takes a second connection from one address for a restart, and ends the first.
            return Err(Error::Config(
                "an endpoint of a group only accepts connections; connect from another".into(),
            ));
        }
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
        let is_to_self =
            routes.iter().any(|route| is_own(engine.transport.local_addr(), route.remote));
        let dialed = engine.protocol.dial(now, routes, is_to_self, server);
        let peer = dialed.map_err(|cause| Error::Connect { address, cause })?;
        engine.transmit();
        let limit = self.dispatcher.reassembler.max_message_bytes();
        self.dispatcher.context.peers.ensure(peer, address, limit);
        Ok(peer)
    }

    /// How many further channels each side can have open on one connection.
    pub const MAX_CHANNELS: usize = MAX_CHANNELS;

    /// Opens another channel on the connection that `peer` is or belongs to. That takes no round
    /// trip, and it waits only if the connection is still being made.
    ///
    /// A channel is a [`Peer`] of its own on both sides, with its own order, windows and
    /// [events](crate::Event). The channels of a connection take fair turns on its path, so a long
    /// message on one does not hold up a call on another. A channel can be [closed](Self::close)
    /// alone, and ends with its connection at the latest.
    ///
    /// ```
    /// # use amcell::{Endpoint, RequestId};
    /// # const STORE: RequestId<[u8]> = RequestId::named("store");
    /// # let mut endpoint = Endpoint::builder().on_request(STORE, |_, _| {}).bind("127.0.0.1:0")?;
    /// let server = endpoint.connect(endpoint.local_addr())?;
    /// let uploads = endpoint.open_channel(server)?;
    /// endpoint.post(uploads, STORE, &vec![0; 1 << 20])?;
    /// endpoint.request(server, STORE, b"this does not wait for the megabyte")?;
    /// endpoint.close(uploads)?;
    /// # Ok::<(), amcell::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Disconnected`] if `peer` has gone. Otherwise [`Error::Connect`], whose cause says
    /// whether this side is at [`MAX_CHANNELS`](Self::MAX_CHANNELS) or at its limit of peers, or
    /// the connection is closing or is a bare one. If the peer is at its
    /// own limit of peers, the channel ends with that cause, and its requests come back.
    pub fn open_channel(&mut self, peer: Peer) -> Result<Peer> {
        self.wait_open(peer)?;
        let peers = &mut self.dispatcher.context.peers;
        let state = peers.get(peer).ok_or_else(|| peers.gone(peer))?;
        let (connection, address, limit) =
            (state.connection, state.address, state.max_message_bytes);
        let is_encrypted = state.is_encrypted;
        let uses_shared_memory = state.uses_shared_memory;
        let engine = &mut *self.engine.lock();
        let now = engine.read_clock();
        let opened = engine.protocol.open_channel(now, peer);
        let channel = opened.map_err(|cause| Error::Connect { address, cause })?;
        engine.transmit();
        let state = peers.ensure(channel, address, limit);
        state.is_open = true;
        state.connection = connection;
        state.is_encrypted = is_encrypted;
        state.uses_shared_memory = uses_shared_memory;
        let identity = engine.protocol.identity(channel);
        self.dispatcher.context.identities.extend(identity.map(|identity| (channel, identity)));
        Ok(channel)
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
