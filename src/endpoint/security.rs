//! The settings for keys, encryption and identities.

use std::net::IpAddr;

use super::Builder;
use super::error::{Error, Result};
use crate::key::{Clients, Identity, Key, PublicKey, Secret};
use crate::proto::Policy;
use crate::wire::EPOCH_BITS;

/// All that the endpoints of a group must agree on.
#[derive(Clone, PartialEq)]
pub(super) struct Security {
    pub key: Option<Secret>,
    pub identity: Option<Identity>,
    pub epoch_bits: u32,
    /// What the program has said, if anything.
    pub encrypts: Option<bool>,
}

impl Default for Security {
    fn default() -> Self {
        Self { key: None, identity: None, epoch_bits: EPOCH_BITS, encrypts: None }
    }
}

/// What `AMCELL_ENCRYPT` says, if anything.
fn encrypts_by_environment() -> Result<Option<bool>> {
    let text = std::env::var_os("AMCELL_ENCRYPT").unwrap_or_default();
    match text.to_string_lossy().trim().to_lowercase().as_str() {
        "" => Ok(None),
        "0" | "false" | "no" | "off" => Ok(Some(false)),
        "1" | "true" | "yes" | "on" => Ok(Some(true)),
        _ => Err(Error::Config(format!("AMCELL_ENCRYPT is {text:?}; it can be 1 or 0"))),
    }
}

impl Builder {
    /// Authenticates set-up and every datagram with a key that the peers share. With it,
    /// [encryption](Self::encrypt) also stops an impostor.
    pub fn key(&mut self, key: Key) -> &mut Self {
        self.security.key = Some(key.into());
        self
    }

    /// Whether to encrypt always, or only when the peer asks for that. By default an endpoint encrypts
    /// all traffic that leaves its host. A peer that cannot encrypt is refused.
    ///
    /// With no [`key`](Self::key) and no [`identity`](Self::identity), encryption stops a listener,
    /// but not an impostor.
    ///
    /// The variable `AMCELL_ENCRYPT` does the same with 1 and 0. Where the two sides, their programs
    /// and their variables differ, the connection is encrypted.
    /// [Shared memory](Self::shared_memory) and [bare](Self::bare) links are never encrypted.
    pub fn encrypt(&mut self, is_required: bool) -> &mut Self {
        self.security.encrypts = Some(is_required);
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

    /// When an endpoint at the address `own` is to ask for encryption.
    pub(super) fn policy(&self, own: IpAddr) -> Result<Policy> {
        // `Some(true)` is the greatest, so nothing overrides it.
        Ok(match self.security.encrypts.max(encrypts_by_environment()?) {
            _ if self.bare.is_some() => Policy::Bare,
            _ if self.security.identity.is_some() => Policy::Identified,
            Some(true) => Policy::Always,
            Some(false) => Policy::Never,
            None => Policy::OffHost(own),
        })
    }

    pub(super) fn security_mistake(&self) -> Option<&'static str> {
        let Security { key, identity, encrypts, .. } = &self.security;
        let is_encrypted = identity.is_some() || *encrypts == Some(true);
        if is_encrypted && self.bare.is_some() {
            Some("a bare link has no room for a tag, so it cannot be encrypted")
        } else if key.is_some() && self.bare.is_some() {
            Some("a bare link has no room for a key's tag; use one or the other")
        } else if is_encrypted && !cfg!(feature = "encryption") {
            Some("`encrypt` needs amcell's feature `encryption`")
        } else if identity.is_none() && (self.clients.is_some() || self.server_key.is_some()) {
            Some("`clients` and `server_key` need an `identity`, which `Identity::generate` makes")
        } else {
            None
        }
    }
}
