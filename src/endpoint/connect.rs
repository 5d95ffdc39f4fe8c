//! Opening connections, and further channels on them.

use std::net::ToSocketAddrs;

use super::Endpoint;
use super::error::{Error, Result};
use crate::key::PublicKey;
use crate::peer::Peer;
use crate::proto::MAX_CHANNELS;

impl Endpoint {
    /// Connects to the endpoint at `address`, which may be this one, polling meanwhile. All the
    /// addresses of a host name are tried at once. If there is a connection already, made by
    /// either side, that is the result.
    ///
    /// # Errors
    /// [`Error::Connect`] with the cause, or [`Error::Io`] for an address that cannot be used.
    #[track_caller]
    pub fn connect(&mut self, address: impl ToSocketAddrs) -> Result<Peer> {
        let peer = self.start_connect(address)?;
        self.wait_open(peer)?;
        Ok(peer)
    }

    /// As [`connect`](Self::connect), to a server that must have the public key `server`.
    ///
    /// # Errors
    /// As for `connect`, and [`Error::Config`] if this endpoint has no
    /// [identity](crate::Builder::identity).
    #[track_caller]
    pub fn connect_with_server_key(
        &mut self,
        address: impl ToSocketAddrs,
        server: PublicKey,
    ) -> Result<Peer> {
        let peer = self.start_connect_with_server_key(address, server)?;
        self.wait_open(peer)?;
        Ok(peer)
    }

    #[track_caller]
    fn wait_open(&mut self, peer: Peer) -> Result<()> {
        let address = self.peer_addr(peer).ok_or_else(|| self.peers.gone(peer))?;
        match self.wait().on(peer).keep_returned().until(|context| context.is_open(peer)) {
            Err(Error::Disconnected { cause, .. }) => Err(Error::Connect { address, cause }),
            outcome => outcome,
        }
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
    #[track_caller]
    pub fn open_channel(&mut self, peer: Peer) -> Result<Peer> {
        self.wait_open(peer)?;
        let peers = &mut self.dispatcher.context.peers;
        let state = peers.get(peer).ok_or_else(|| peers.gone(peer))?;
        let connection = state.connection;
        let address = state.address;
        let limit = state.max_message_bytes;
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
