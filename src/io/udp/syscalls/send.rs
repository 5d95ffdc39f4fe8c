//! Sending datagrams.

use std::io;
use std::mem::zeroed;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr;

use libc::c_int;
use socket2::SockAddr;

use super::{Control, check};

/// The most datagrams that one [`send_many`] takes.
pub const MAX_BATCH: usize = 64;

/// Where datagrams go, and from which of this host's addresses.
pub struct Envelope {
    pub to: Option<SockAddr>,
    pub from: Option<IpAddr>,
}

impl Envelope {
    /// A header without data. It points into `self` and `control`, which must stay where they are.
    fn header(&self, control: &mut Control, segment: Option<u16>) -> libc::msghdr {
        // SAFETY: a `msghdr` is integers and pointers, for which zero is valid.
        let mut header: libc::msghdr = unsafe { zeroed() };
        if let Some(to) = &self.to {
            header.msg_name = to.as_ptr().cast_mut().cast();
            header.msg_namelen = to.len();
        }
        let mut used = 0;
        match self.from {
            Some(IpAddr::V4(ip)) => {
                let address = libc::in_addr { s_addr: u32::from_ne_bytes(ip.octets()) };
                let info =
                    libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: address, ipi_addr: address };
                put(control, &mut used, (libc::IPPROTO_IP, libc::IP_PKTINFO), info);
            }
            Some(IpAddr::V6(ip)) => {
                let info = libc::in6_pktinfo {
                    ipi6_addr: libc::in6_addr { s6_addr: ip.octets() },
                    ipi6_ifindex: 0,
                };
                put(control, &mut used, (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO), info);
            }
            None => {}
        }
        if let Some(segment) = segment {
            put(control, &mut used, (libc::SOL_UDP, libc::UDP_SEGMENT), segment);
        }
        header.msg_control = control.as_mut_ptr().cast();
        header.msg_controllen = used as _;
        header
    }
}

/// Appends a control message at byte `used`, which it moves on.
fn put<T>(control: &mut Control, used: &mut usize, (level, kind): (c_int, c_int), value: T) {
    // SAFETY: the assertion keeps the message inside `control`; `used` is a sum of `CMSG_SPACE`s,
    // so the header is aligned; and the value is written unaligned.
    unsafe {
        let space = libc::CMSG_SPACE(size_of::<T>() as u32) as usize;
        assert!(*used + space <= size_of::<Control>());
        let message = control.as_mut_ptr().byte_add(*used).cast::<libc::cmsghdr>();
        (*message).cmsg_len = libc::CMSG_LEN(size_of::<T>() as u32) as _;
        ((*message).cmsg_level, (*message).cmsg_type) = (level, kind);
        libc::CMSG_DATA(message).cast::<T>().write_unaligned(value);
        *used += space;
    }
}

fn vector(bytes: &[u8]) -> libc::iovec {
    libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() }
}

/// Sends one datagram, or with a `segment` size, a batch for the kernel to cut up.
pub fn send(
    fd: BorrowedFd,
    envelope: &Envelope,
    bytes: &[u8],
    segment: Option<u16>,
) -> io::Result<()> {
    let mut control = Control::default();
    let mut data = vector(bytes);
    let mut header = envelope.header(&mut control, segment);
    header.msg_iov = &raw mut data;
    header.msg_iovlen = 1;
    // SAFETY: all that the header points to is alive, and is only read.
    check(unsafe { libc::sendmsg(fd.as_raw_fd(), &raw const header, libc::MSG_DONTWAIT) }).map(drop)
}

/// Sends up to [`MAX_BATCH`] datagrams of `segment` bytes, and returns how many went.
pub fn send_many(
    fd: BorrowedFd,
    envelope: &Envelope,
    bytes: &[u8],
    segment: usize,
) -> io::Result<usize> {
    let mut control = Control::default();
    let mut vectors = [vector(&[]); MAX_BATCH];
    let mut headers =
        [libc::mmsghdr { msg_hdr: envelope.header(&mut control, None), msg_len: 0 }; MAX_BATCH];
    let mut count = 0;
    for ((header, data), datagram) in
        headers.iter_mut().zip(&mut vectors).zip(bytes.chunks(segment))
    {
        *data = vector(datagram);
        header.msg_hdr.msg_iov = ptr::from_mut(data);
        header.msg_hdr.msg_iovlen = 1;
        count += 1;
    }
    // SAFETY: the first `count` headers are complete, and all that they point to is alive.
    check(unsafe {
        libc::sendmmsg(fd.as_raw_fd(), headers.as_mut_ptr(), count, libc::MSG_DONTWAIT as _)
    } as isize)
}
