//! UDP datagrams as Ethernet frames.
//!
//! Each header is handled by itself. The types that `etherparse` has for a whole packet take kilobytes,
//! and copying those would be a fifth of a round trip.

use std::io::Write;
use std::net::{IpAddr, SocketAddr};

use etherparse::checksum::Sum16BitWords;
use etherparse::{
    EtherType, Ethernet2Header, Ethernet2HeaderSlice, IpNumber, Ipv4Header, Ipv4HeaderSlice,
    Ipv6Header, Ipv6HeaderSlice, UdpHeader, UdpSlice,
};

const HOP_LIMIT: u8 = 64;
const ETHERNET_HEADER_BYTES: usize = 14;

/// What a frame to one peer starts with. Each pair is ours, and then theirs.
#[derive(Clone, Copy)]
pub(super) struct Headers {
    pub link_addresses: [[u8; 6]; 2],
    /// Both are of one family.
    pub addresses: [SocketAddr; 2],
}

impl Headers {
    /// The bytes of the IP and UDP headers.
    pub fn packet_bytes(&self) -> usize {
        if self.addresses[0].is_ipv4() { 28 } else { 48 }
    }

    /// Writes the frame for `payload`, and returns its length. `None` means that it does not fit.
    #[inline]
    pub fn write(&self, payload: &[u8], mut room: &mut [u8]) -> Option<usize> {
        let [source, destination] = self.link_addresses;
        let [from, to] = self.addresses;
        let ether_type = if from.is_ipv4() { EtherType::IPV4 } else { EtherType::IPV6 };
        let before = room.len();
        let length = u16::try_from(UdpHeader::LEN + payload.len()).ok()?;
        room.write_all(&Ethernet2Header { source, destination, ether_type }.to_bytes()).ok()?;
        let udp = match (from.ip(), to.ip()) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                let [source, destination] = [source, destination].map(|it| it.octets());
                let ip =
                    Ipv4Header::new(length, HOP_LIMIT, IpNumber::UDP, source, destination).ok()?;
                ip.write(&mut room).ok()?;
                UdpHeader::with_ipv4_checksum(from.port(), to.port(), &ip, payload)
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                let ip = Ipv6Header {
                    payload_length: length,
                    next_header: IpNumber::UDP,
                    hop_limit: HOP_LIMIT,
                    source: source.octets(),
                    destination: destination.octets(),
                    ..Ipv6Header::default()
                };
                ip.write(&mut room).ok()?;
                UdpHeader::with_ipv6_checksum(from.port(), to.port(), &ip, payload)
            }
            _ => return None,
        };
        room.write_all(&udp.ok()?.to_bytes()).and_then(|()| room.write_all(payload)).ok()?;
        Some(before - room.len())
    }
}

/// The source, the destination and the payload of `frame`, if the kernel would accept it as a datagram.
#[inline]
pub(super) fn parse(frame: &[u8]) -> Option<([SocketAddr; 2], &[u8])> {
    let link = Ethernet2HeaderSlice::from_slice(frame).ok()?;
    let packet = &frame[ETHERNET_HEADER_BYTES..];
    let (from, to, addresses, body): (IpAddr, IpAddr, _, _) = match link.ether_type() {
        EtherType::IPV4 => {
            let ip = Ipv4HeaderSlice::from_slice(packet).ok()?;
            let is_sound = Sum16BitWords::new().add_slice(ip.slice()).ones_complement() == 0
                && ip.protocol() == IpNumber::UDP
                && !(ip.is_fragmenting_payload() || ip.source_addr().is_broadcast());
            let body = packet.get(ip.slice().len()..ip.total_len().into()).filter(|_| is_sound)?;
            (ip.source().into(), ip.destination().into(), &packet[12..20], body)
        }
        EtherType::IPV6 => {
            let ip = Ipv6HeaderSlice::from_slice(packet)
                .ok()
                .filter(|it| it.next_header() == IpNumber::UDP)?;
            let body = packet[Ipv6Header::LEN..].get(..ip.payload_length().into())?;
            (ip.source().into(), ip.destination().into(), &packet[8..40], body)
        }
        _ => return None,
    };
    let udp = UdpSlice::from_slice(body).ok()?;
    let sum = Sum16BitWords::new().add_2bytes([0, IpNumber::UDP.0]).add_slice(addresses);
    let pseudo_header = sum.add_2bytes(udp.length().to_be_bytes());
    // A sender on this host leaves the sum to a network card, with only the pseudo-header's in its place.
    let is_intact = udp.checksum() == !pseudo_header.ones_complement().to_be()
        || udp.checksum() == 0 && from.is_ipv4()
        || udp.checksum() != 0 && pseudo_header.add_slice(udp.slice()).ones_complement() == 0;
    // The endpoint trusts loopback addresses more than others, so none may come from a wire.
    let is_martian = from.is_loopback()
        || from.is_multicast()
        || from.is_unspecified()
        || from != from.to_canonical()
        || udp.source_port() == 0;
    let addresses = [(from, udp.source_port()).into(), (to, udp.destination_port()).into()];
    (is_intact && !is_martian).then(|| (addresses, udp.payload()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(from: &str, to: &str, payload: &[u8]) -> Vec<u8> {
        let addresses = [from, to].map(|text| text.parse().unwrap());
        let (headers, mut room) = (Headers { link_addresses: [[2; 6]; 2], addresses }, [0; 2000]);
        let length = headers.write(payload, &mut room).unwrap();
        assert_eq!(length, ETHERNET_HEADER_BYTES + headers.packet_bytes() + payload.len());
        assert_eq!(headers.write(payload, &mut [0; 2000][..length - 1]), None);
        room[..length].to_vec()
    }

    #[test]
    fn a_frame_is_read_as_it_was_written_unless_it_is_damaged() {
        let (mut rng, mut unnoticed) = (fastrand::Rng::with_seed(1), 0);
        for [from, to] in [["10.0.0.1:7", "10.0.0.2:8"], ["[fd00::1]:7", "[fd00::2]:8"]] {
            for _ in 0..20_000 {
                let payload = Vec::from_iter((0..53 * rng.usize(1..4)).map(|_| rng.u8(..)));
                let mut frame = frame(from, to, &payload);
                let sent = Some(([from, to].map(|it| it.parse().unwrap()), &payload[..]));
                assert_eq!(parse(&frame), sent);
                assert_eq!(parse(&frame[..rng.usize(..frame.len())]), None);
                let at = rng.usize(..frame.len());
                frame[at] ^= 1 << rng.u8(..8);
                unnoticed += usize::from(![None, sent].contains(&parse(&frame)));
                for _ in 0..8 {
                    frame[rng.usize(12..62)] = rng.u8(..) >> rng.u8(..8);
                    assert!(parse(&frame).is_none_or(|(_, it)| it.len() < frame.len()));
                }
            }
        }
        // One checksum in 65,536 looks unfinished. The cells' own still guard such a datagram.
        assert!(unnoticed < 4, "{unnoticed}");
    }

    #[test]
    fn no_frame_comes_from_an_address_that_no_wire_carries() {
        for from in ["127.0.0.1:7", "0.0.0.0:7", "224.0.0.1:7", "255.255.255.255:7", "10.0.0.1:0"] {
            assert_eq!(parse(&frame(from, "10.0.0.2:8", &[0; 53])), None, "{from}");
        }
        for from in ["[::1]:7", "[::ffff:127.0.0.1]:7", "[::ffff:10.0.0.1]:7", "[ff02::1]:7"] {
            assert_eq!(parse(&frame(from, "[fd00::2]:8", &[0; 53])), None, "{from}");
        }
    }
}
