//! The settings for keys, encryption and identities.

use super::Builder;
use crate::key::{Clients, Identity, Key, PublicKey, Secret};
use crate::wire::{EPOCH_BITS, Features};

/// All that the endpoints of a group must agree on.
#[derive(Clone, PartialEq)]
pub(super) struct Security {
    pub key: Option<Secret>,
    pub identity: Option<Identity>,
    pub epoch_bits: u32,
    encrypts: bool,
}

impl Default for Security {
    fn default() -> Self {
        Self { key: None, identity: None, epoch_bits: EPOCH_BITS, encrypts: false }
    }
}

impl Security {
    /// What the endpoint says of itself in a handshake.
    pub fn features(&self) -> Features {
        match (&self.identity, self.encrypts, &self.key) {
            (Some(_), ..) => Features::IDENTIFIES,
            (None, true, _) => Features::ENCRYPTS,
            (None, false, Some(_)) if cfg!(feature = "encryption") => Features::CAN_ENCRYPT,
            _ => Features::NONE,
        }
    }
}

impl Builder {
    /// Authenticates set-up and every datagram with a key that the peers share. Payloads are **not
    /// encrypted** unless one side also asks for [that](Self::encrypt).
    pub fn key(&mut self, key: Key) -> &mut Self {
        self.security.key = Some(key.into());
        self
    }

    /// Whether to talk only with encryption. That needs a [`key`](Self::key), and the feature
    /// `encryption`. A peer with the same key then encrypts too, or is refused if it cannot.
    ///
    /// [Shared memory](Self::shared_memory) is no wire, and is not encrypted.
    pub fn encrypt(&mut self, is_required: bool) -> &mut Self {
        self.security.encrypts = is_required;
        self
    }

    /// Gives the endpoint its own key pair. It then talks only with encryption, and only to peers that
    /// have identities too: to the [`clients`](Self::clients) that it admits, and to the servers that
    /// it [names](Self::server_key). If it also has a [`key`](Self::key), they need that as well.
    pub fn identity(&mut self, identity: Identity) -> &mut Self {
        self.security.identity = Some(identity);
        self
    }

    /// Who may connect to an endpoint that has an [`identity`](Self::identity). By default nobody may.
    pub fn clients(&mut self, clients: Clients) -> &mut Self {
        self.clients = Some(clients);
        self
    }

    /// The public key that [`connect`](crate::Endpoint::connect) expects of a server, for an endpoint
    /// that has an [`identity`](Self::identity). [`connect_with_server_key`](crate::Endpoint::connect_with_server_key) takes
    /// one for each server.
    pub fn server_key(&mut self, key: PublicKey) -> &mut Self {
        self.server_key = Some(key);
        self
    }

    /// Has keys renewed after 2 to the power of `bits` cells. It is for amcell's own tests, and both
    /// sides must have the same.
    #[doc(hidden)]
    pub fn epoch_bits(&mut self, bits: u32) -> &mut Self {
        self.security.epoch_bits = bits.min(EPOCH_BITS);
        self
    }

    pub(super) fn security_mistake(&self) -> Option<&'static str> {
        let Security { key, identity, encrypts, .. } = &self.security;
        let is_encrypted = self.security.features().encrypts();
        Some(if is_encrypted && self.bare.is_some() {
            "a bare link has no room for a tag, so it cannot be encrypted"
        } else if key.is_some() && self.bare.is_some() {
            "a bare link has no room for a key's tag; use one or the other"
        } else if is_encrypted && !cfg!(feature = "encryption") {
            "`encrypt` needs amcell's feature `encryption`"
        } else if identity.is_some() {
            return None;
        } else if self.clients.is_some() || self.server_key.is_some() {
            "`clients` and `server_key` need an `identity`, which `Identity::generate` makes"
        } else if *encrypts && key.is_none() {
            "`encrypt` needs a `key` or an `identity`"
        } else {
            return None;
        })
    }
}
