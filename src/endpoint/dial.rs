//! Starting connections, which takes no more than a shared reference, and so works in handlers too.

use std::net::{SocketAddr, ToSocketAddrs, UdpSocket};

use bytemuck::{Pod, bytes_of};

use super::args::RequestId;
use super::builder::Builder;
use super::context::Context;
use super::error::{Error, Result};
use super::peers::Greeting;
use super::resolve;
use super::security::Security;
use crate::cell::PAYLOAD_BYTES;
use crate::key::{Key, PublicKey};
use crate::peer::Peer;
use crate::proto::Callee;
use crate::runtime::SharedEngine;
use crate::wire::MAX_CHOICES;

pub(super) struct Dialer {
    pub engine: SharedEngine,
    /// Whether the endpoint shares its address with others.
    pub is_in_group: bool,
    /// Who a server must be, unless a call says otherwise.
    pub server_key: Option<PublicKey>,
    pub max_message_bytes: usize,
    /// What a [sibling](Context::sibling) gets.
    pub security: Security,
    pub shares_memory: bool,
}

impl Context {
    /// A builder for a further endpoint of a layer's own. It has this one's key, and its settings for encryption
    /// and shared memory. If this one has an identity and no key, binding fails, as nothing would keep strangers out.
    pub fn sibling(&self) -> Builder {
        let mut security = self.dialer.security.clone();
        let is_unguarded = security.identity.take().is_some() && security.key.is_none();
        let mistake = is_unguarded.then(|| "a sibling has no identity, so it needs a `key`".into());
        Builder {
            security,
            mistake,
            shared_memory: self.dialer.shares_memory,
            ..Builder::default()
        }
    }

    /// Starts to [connect](crate::Endpoint::connect), and returns without waiting for the peer. Requests queue
    /// until the connection opens, and come back if it cannot be made.
    ///
    /// # Errors
    /// [`Error::Connect`] at the limit of peers, or [`Error::Io`] for an address that cannot be
    /// used.
    pub fn start_connect(&self, address: impl ToSocketAddrs) -> Result<Peer> {
        self.dial(address, self.dialer.server_key, None, None)
    }

    /// As [`start_connect`](Self::start_connect), to a server that must have the public key `server`.
    ///
    /// # Errors
    /// As for `start_connect`, and [`Error::Config`] if this endpoint has no
    /// [identity](crate::Builder::identity).
    pub fn start_connect_with_server_key(
        &self,
        address: impl ToSocketAddrs,
        server: PublicKey,
    ) -> Result<Peer> {
        self.dial(address, Some(server), None, None)
    }

    /// As [`start_connect`](Self::start_connect), with a request of one cell by which a layer says who is
    /// calling. That is a new connection's first request. On one that the endpoint has already, it goes ahead of all that is
    /// [enqueued](Self::enqueue) later. It never counts in [`requests_sent`](Self::requests_sent).
    ///
    /// Where each endpoint has a [key](crate::Builder::key) of its own, `key` is that of the one that is called.
    ///
    /// # Errors
    /// As for `start_connect`.
    pub fn start_connect_with_greeting<T: Pod>(
        &self,
        address: impl ToSocketAddrs,
        key: Option<Key>,
        id: RequestId<T>,
        args: T,
    ) -> Result<Peer> {
        const { assert!(size_of::<T>() <= PAYLOAD_BYTES, "a greeting has one cell") };
        self.dial(address, self.dialer.server_key, key, Some((id.number(), bytes_of(&args).into())))
    }

    fn dial(
        &self,
        address: impl ToSocketAddrs,
        server: Option<PublicKey>,
        key: Option<Key>,
        greeting: Option<Greeting>,
    ) -> Result<Peer> {
        if self.dialer.security.identity.is_some() != server.is_some() {
            return Err(Error::Config(String::from(match server {
                Some(_) => "only an endpoint that has an `identity` can name a server's public key",
                None => {
                    "an endpoint that has an identity must name the server's public key, by `server_key`, `connect_with_server_key` or an async client's `address_with_server_key`"
                }
            })));
        } else if self.dialer.is_in_group {
            // A peer takes a second connection from one address for a restart, and ends the first.
            return Err(Error::Config(
                "an endpoint of a group only accepts connections; connect from another".into(),
            ));
        }
        let addresses = resolve(address)?;
        let engine = &mut *self.dialer.engine.lock();
        let mut routes = Vec::new();
        let mut obstacle = None;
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
        let address = routes[0].remote;
        let now = engine.read_clock();
        let is_self =
            routes.iter().any(|route| is_own(engine.transport.local_addr(), route.remote));
        let callee = Callee { routes, is_self, identity: server, key: key.map(Key::into) };
        let ending = Vec::from_iter(self.disconnects.iter().map(|&(peer, _)| peer));
        let dialed = engine.protocol.dial(now, callee, &ending);
        let peer = dialed.map_err(|cause| Error::Connect { address, cause })?;
        engine.transmit();
        self.peers.note_dialed(peer, address, self.dialer.max_message_bytes, greeting);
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
