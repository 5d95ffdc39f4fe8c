//! Proof that a caller receives at its address, with nothing stored: TCP's SYN cookie (RFC 4987).

use std::net::{IpAddr, SocketAddr};

use super::Member;
use crate::key::Secret;
use crate::time::{Nanos, SECOND};

/// A cookie is good during the period in which it was made, and the next.
const PERIOD: Nanos = 16 * SECOND;

/// Makes and checks an endpoint's cookies.
#[derive(Clone)]
pub(in crate::proto) struct Cookies {
    /// It never leaves the process.
    secret: Secret,
    member: Option<Member>,
}

impl Cookies {
    /// A `member` of a group uses the group's secret in place of its own.
    pub fn new(secret: Secret, member: Option<Member>) -> Self {
        Self { secret: member.as_ref().map_or(secret, Member::cookie_secret), member }
    }

    /// A value for the connection ID `caller` that only someone who receives at `address` learns.
    pub(super) fn make(&self, now: Nanos, address: SocketAddr, caller: u64) -> u64 {
        let cookie = self.derive(now, address, caller);
        self.member.as_ref().map_or(cookie, |member| member.deal(cookie))
    }

    fn derive(&self, now: Nanos, address: SocketAddr, caller: u64) -> u64 {
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let mut input = [0; 34];
        input[..16].copy_from_slice(&ip.octets());
        input[16..18].copy_from_slice(&address.port().to_be_bytes());
        input[18..26].copy_from_slice(&caller.to_be_bytes());
        input[26..].copy_from_slice(&(now / PERIOD).to_be_bytes());
        u128::from_be_bytes(self.secret.derive("cookie", &input)) as u64
    }

    pub(super) fn is_valid(
        &self,
        now: Nanos,
        address: SocketAddr,
        caller: u64,
        cookie: u64,
    ) -> bool {
        [now, now.saturating_sub(PERIOD)]
            .into_iter()
            .map(|time| self.derive(time, address, caller))
            .any(|made| self.member.as_ref().map_or(made, |member| member.own(made)) == cookie)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::key::Key;

    #[test]
    fn a_cookie_is_good_for_one_caller_at_one_address_for_two_periods() {
        let cookies = Cookies::new(Key::from_bytes([1; 32]).into(), None);
        let [here, other_port, other_host] =
            ["10.0.0.1:1", "10.0.0.1:2", "10.0.0.2:1"].map(|text| text.parse().unwrap());
        let cookie = cookies.make(PERIOD, here, 7);
        assert!(cookies.is_valid(3 * PERIOD - 1, here, 7, cookie));
        for (now, address, caller) in [
            (3 * PERIOD, here, 7),
            (PERIOD, other_port, 7),
            (PERIOD, other_host, 7),
            (PERIOD, here, 8),
        ] {
            assert!(!cookies.is_valid(now, address, caller, cookie));
        }
        assert!(
            !Cookies::new(Key::from_bytes([2; 32]).into(), None).is_valid(PERIOD, here, 7, cookie)
        );
    }
}
