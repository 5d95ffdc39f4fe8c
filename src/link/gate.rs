//! The stateless half of set-up: who may connect, and proof that an address receives.

use std::net::{IpAddr, SocketAddr};

use super::framing::Framing;
use super::key::{Key, Tag, tags_match};
use super::packet::{self, Refusal, Setup};
use crate::cell::Cell;
use crate::time::{Nanos, SECOND};

/// A cookie is good during the period in which it was made, and the next.
const COOKIE_PERIOD: Nanos = 16 * SECOND;

pub(crate) struct Gate {
    pub framing: Framing,
    pub key: Option<Key>,
    cookie_secret: Key,
}

impl Gate {
    pub fn new(framing: Framing, key: Option<Key>, cookie_secret: Key) -> Self {
        Self { framing, key, cookie_secret }
    }

    /// Makes `setup` ready to send.
    pub fn seal(&self, setup: Setup) -> Cell {
        let mut cell = setup.encode();
        // Refusals and resets go to those who may lack the key, so they prove nothing.
        let signed = !matches!(setup, Setup::Refusal { .. } | Setup::Reset { .. });
        if let Some(key) = self.key.as_ref().filter(|_| signed) {
            let tag = setup_tag(key, &cell);
            packet::set_tag(&mut cell, tag);
        }
        cell.sealed(self.framing.link_header)
    }

    /// Checks that a set-up cell was made with this endpoint's key, or with none if it has none.
    pub fn authenticate(&self, cell: &Cell) -> Result<(), Refusal> {
        let tag = packet::tag(cell);
        match (&self.key, tag != Tag::default()) {
            (None, false) => Ok(()),
            (None, true) => Err(Refusal::KeyUnexpected),
            (Some(_), false) => Err(Refusal::KeyRequired),
            (Some(key), true) if tags_match(&tag, &setup_tag(key, cell)) => Ok(()),
            (Some(_), true) => Err(Refusal::WrongKey),
        }
    }

    /// A value that only someone who receives at `address` can learn.
    pub fn cookie(&self, now: Nanos, address: SocketAddr, caller: u64) -> u64 {
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let mut input = [0; 34];
        input[..16].copy_from_slice(&ip.octets());
        input[16..18].copy_from_slice(&address.port().to_be_bytes());
        input[18..26].copy_from_slice(&caller.to_be_bytes());
        input[26..].copy_from_slice(&(now / COOKIE_PERIOD).to_be_bytes());
        u128::from_be_bytes(self.cookie_secret.derive("cookie", &input)) as u64
    }

    pub fn accepts(&self, now: Nanos, address: SocketAddr, caller: u64, cookie: u64) -> bool {
        [now, now.saturating_sub(COOKIE_PERIOD)]
            .into_iter()
            .any(|time| self.cookie(time, address, caller) == cookie)
    }
}

fn setup_tag(key: &Key, cell: &Cell) -> Tag {
    key.derive("amcell 1 set-up", packet::signed_part(cell))
}
