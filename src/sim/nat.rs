//! Address translation: endpoints that the others see at another address than they are bound to.

use std::collections::BTreeMap;
use std::net::SocketAddr;

#[derive(Default)]
pub(super) struct Nat {
    public_of: BTreeMap<SocketAddr, SocketAddr>,
    private_of: BTreeMap<SocketAddr, SocketAddr>,
}

impl Nat {
    /// Makes `public` the only way to `private`.
    pub fn map(&mut self, private: SocketAddr, public: SocketAddr) {
        if let Some(old) = self.public_of.insert(private, public) {
            self.private_of.remove(&old);
        }
        self.private_of.insert(public, private);
    }

    /// Where datagrams from `private` seem to come from.
    pub fn public(&self, private: SocketAddr) -> SocketAddr {
        self.public_of.get(&private).copied().unwrap_or(private)
    }

    /// Where datagrams to `public` go, if anywhere.
    pub fn private(&self, public: SocketAddr) -> Option<SocketAddr> {
        let is_hidden = self.public_of.contains_key(&public);
        self.private_of.get(&public).copied().or((!is_hidden).then_some(public))
    }
}
