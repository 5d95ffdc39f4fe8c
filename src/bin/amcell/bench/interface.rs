//! The interface that leads to the server, as Linux describes it.
#![allow(unsafe_code)]

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use rustix::net::sockopt;
use socket2::{Domain, Socket, Type};

/// The offloads that affect a benchmark's results, by the kernel's names for them.
const OFFLOADS: [&str; 5] = [
    "tx-udp-segmentation",
    "tx-tcp-segmentation",
    "tx-generic-segmentation",
    "rx-gro",
    "rx-checksum",
];
// From linux/ethtool.h: ETHTOOL_GSTRINGS, ETHTOOL_GFEATURES and ETH_SS_FEATURES.
const GET_STRINGS: u32 = 0x1B;
const GET_FEATURES: u32 = 0x3A;
const FEATURE_NAMES: u32 = 4;
const MAX_FEATURE_WORDS: usize = 8;
const NAME_WORDS: usize = 8;

pub struct Interface {
    pub name: String,
    /// The MTU of the whole path, as far as the kernel has learnt it.
    pub mtu: u32,
    /// Which of [`OFFLOADS`] are on, if the interface says.
    pub offloads: Option<Vec<&'static str>>,
}

impl Interface {
    pub fn towards(server: SocketAddr) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(server), Type::DGRAM, None)?;
        socket.connect(&server.into())?;
        let mtu =
            if server.is_ipv4() { sockopt::ip_mtu(&socket) } else { sockopt::ipv6_mtu(&socket) }?;
        let own = socket.local_addr()?.as_socket().map(|it| it.ip());
        let found = if_addrs::get_if_addrs()?.into_iter().find(|it| Some(it.ip()) == own);
        let name = found.ok_or(io::ErrorKind::NotFound)?.name;
        Ok(Self { offloads: offloads(&socket, &name), name, mtu })
    }
}

fn offloads(socket: &Socket, interface: &str) -> Option<Vec<&'static str>> {
    let ask = |words: &mut [u32]| {
        // SAFETY: an `ifreq` is plain data.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        let name = request.ifr_name.iter_mut().take(libc::IFNAMSIZ - 1);
        name.zip(interface.bytes()).for_each(|(to, byte)| *to = byte as _);
        request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
        // SAFETY: each caller's words have room for all that the kernel writes.
        (unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) } >= 0)
            .then_some(())
    };
    // For each 32 features there are four words, of which the third has those that are on.
    let mut features = [0; 2 + 4 * MAX_FEATURE_WORDS];
    features[..2].copy_from_slice(&[GET_FEATURES, MAX_FEATURE_WORDS as u32]);
    ask(&mut features).filter(|()| features[1] as usize <= MAX_FEATURE_WORDS)?;
    let mut names = [0; 3 + NAME_WORDS * 32 * MAX_FEATURE_WORDS];
    names[..2].copy_from_slice(&[GET_STRINGS, FEATURE_NAMES]);
    ask(&mut names)?;
    let is_on = |wanted: &&str| {
        let wanted = [wanted.as_bytes(), &[0]].concat();
        let mut all = names[3..].chunks(NAME_WORDS).map(bytemuck::cast_slice::<_, u8>);
        let bit = all.position(|name| name.starts_with(&wanted));
        bit.is_some_and(|bit| features[2 + 4 * (bit / 32) + 2] >> (bit % 32) & 1 == 1)
    };
    Some(OFFLOADS.into_iter().filter(is_on).collect())
}
