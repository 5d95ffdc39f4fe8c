//! An endpoint's name: where it is, and the secret that lets its holder connect.

use std::net::IpAddr;
use std::{fmt, io};

use amcell::Key;
use bytemuck::{Pod, Zeroable};

/// It changes with the layout, and with the messages between endpoints.
const VERSION: u8 = 1;
const IP_BYTES: usize = 36;
/// What stands for the host of an endpoint that is bound to one address, at which even neighbours must call.
pub const NO_HOST: u64 = 0;

/// It has the 64 bytes that Open MPI has room for.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Name {
    version: u8,
    /// How many IPv4 addresses start `ips`, and 16 times the number of IPv6 addresses that follow.
    counts: u8,
    port: [u8; 2],
    host: [u8; 8],
    secret: [u8; 16],
    ips: [u8; IP_BYTES],
}

/// What tells endpoints apart, and gives no secret away.
pub type Id = [u8; 16];

impl Name {
    pub fn without_secret() -> Self {
        Self { version: VERSION, ..Self::zeroed() }
    }

    /// One with a new secret, and no place yet.
    pub fn generate() -> io::Result<Self> {
        let mut name = Self::without_secret();
        getrandom::fill(&mut name.secret).map_err(|error| io::Error::other(error.to_string()))?;
        Ok(name)
    }

    /// The same with a place, which has as many of `ips` as fit. IPv4 must come first.
    pub fn at(self, host: u64, port: u16, ips: &[IpAddr]) -> Self {
        let mut name = Self { port: port.to_le_bytes(), host: host.to_le_bytes(), ..self };
        let mut used = 0;
        for ip in ips {
            let (bytes, count) = match ip {
                IpAddr::V4(ip) => (ip.octets().to_vec(), 1),
                IpAddr::V6(ip) => (ip.octets().to_vec(), 16),
            };
            let Some(place) = name.ips.get_mut(used..used + bytes.len()) else { break };
            place.copy_from_slice(&bytes);
            used += bytes.len();
            name.counts += count;
        }
        name
    }

    fn split_ips(&self) -> Option<(&[u8], &[u8])> {
        let (old, rest) = self.ips.split_at_checked(4 * usize::from(self.counts % 16))?;
        Some((old, rest.get(..16 * usize::from(self.counts / 16))?))
    }

    pub fn is_valid(&self) -> bool {
        self.version == VERSION
            && self.port() != 0
            && self.secret != [0; 16]
            && self.split_ips().is_some()
    }

    pub fn host(&self) -> u64 {
        u64::from_le_bytes(self.host)
    }

    pub fn port(&self) -> u16 {
        u16::from_le_bytes(self.port)
    }

    pub fn ips(&self) -> Vec<IpAddr> {
        let (old, new) = self.split_ips().unwrap_or_default();
        let old = old.as_chunks::<4>().0.iter().map(|&bytes| IpAddr::from(bytes));
        old.chain(new.as_chunks::<16>().0.iter().map(|&bytes| IpAddr::from(bytes))).collect()
    }

    pub fn id(&self) -> Id {
        bytemuck::pod_read_unaligned(&blake3::derive_key("amcell fabric ID", &self.secret)[..16])
    }

    /// The key that the endpoint's callers need.
    pub fn key(&self) -> Key {
        Key::from_bytes(blake3::derive_key("amcell fabric key", &self.secret))
    }
}

/// The secret is left out, as the text is for logs.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "port {} of {:?}", self.port(), self.ips())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_the_addresses_that_fit_and_its_text_has_no_secret() {
        for (old, new, fitting) in [(0, 0, 0), (1, 3, 3), (2, 2, 3), (12, 1, 9)] {
            let ips = (1..=old)
                .map(|it| IpAddr::from([it; 4]))
                .chain((1..=new).map(|it| IpAddr::from([it; 16])));
            let ips = Vec::from_iter(ips);
            let [name, twin] = [(); 2].map(|()| Name::generate().unwrap().at(7, 99, &ips));
            assert!(name.is_valid() && (name.host(), name.port()) == (7, 99));
            assert_eq!(name.ips(), ips[..fitting]);
            assert_eq!(name.to_string(), twin.to_string());
            assert!(name.id() != twin.id() && name.key() != twin.key());
        }
    }

    #[test]
    fn any_bytes_are_a_name_or_are_refused() {
        let mut rng = fastrand::Rng::with_seed(1);
        let valid = (0..10_000).filter(|_| {
            let mut name = Name::zeroed();
            rng.fill(bytemuck::bytes_of_mut(&mut name));
            name.version = VERSION;
            assert!(name.ips().len() <= IP_BYTES / 4);
            name.is_valid()
        });
        assert!((100..5000).contains(&valid.count()));
    }
}
