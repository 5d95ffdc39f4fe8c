//! Sharing the table of peers, so that no host can fill it.
//!
//! The last part of the table is a reserve. A host gets a slot of that only while it has fewer connections
//! than there are free slots, so each leaves about as much as it takes.

use std::net::{IpAddr, Ipv6Addr};

use crate::proto::Protocol;

const RESERVED_PART: usize = 16;
/// How many further channels a peer can open from the reserve. A client of a layer needs one or two.
const RESERVED_CHANNELS: usize = 2;

impl Protocol {
    /// Whether this side can have another channel or connection.
    pub(in crate::proto) fn has_room(&self) -> bool {
        self.table.len() < self.config.max_peers
    }

    fn is_down_to_reserve(&self) -> bool {
        self.config.max_peers - self.table.len() <= self.config.max_peers / RESERVED_PART
    }

    /// Whether a caller at `ip` can have another.
    pub(in crate::proto) fn has_room_for(&self, ip: IpAddr) -> bool {
        if !self.is_down_to_reserve() {
            return true;
        }
        let free = self.config.max_peers - self.table.len();
        let [first, last] = addresses_of_host(ip);
        self.table.slots_between(first, last).take(free).count() < free
    }

    /// Whether the peer of the connection in `first` can open another channel.
    pub(in crate::proto) fn has_room_for_channel(&self, first: usize) -> bool {
        !self.is_down_to_reserve()
            || self.table.further_channels(first).nth(RESERVED_CHANNELS - 1).is_none()
                && self.has_room_for(self.table.connection(first).route().remote.ip())
    }
}

/// The lowest and the highest address that one host can use. With IPv6 it can have a whole /64.
fn addresses_of_host(ip: IpAddr) -> [IpAddr; 2] {
    let IpAddr::V6(ip) = ip else { return [ip; 2] };
    let low = u128::from(u64::MAX);
    [ip.to_bits() & !low, ip.to_bits() | low].map(|bits| Ipv6Addr::from_bits(bits).into())
}
