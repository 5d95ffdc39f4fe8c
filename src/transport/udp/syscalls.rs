//! The Linux socket calls that neither `std` nor `socket2` wraps.
#![allow(unsafe_code)]

use std::io;
use std::mem::zeroed;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr;

use libc::c_int;
use socket2::SockAddr;

/// The most datagrams that one [`send_many`] takes.
pub(super) const MAX_BATCH: usize = 64;

/// Room for the control messages used here, aligned as their headers must be.
type Control = [u64; 24];

#[inline(always)]
fn check(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

pub(super) fn set_option(
    fd: BorrowedFd,
    level: c_int,
    name: c_int,
    value: c_int,
) -> io::Result<()> {
    let length = size_of::<c_int>() as libc::socklen_t;
    // SAFETY: the pointer and length describe `value`, which outlives the call.
    let result =
        unsafe { libc::setsockopt(fd.as_raw_fd(), level, name, (&raw const value).cast(), length) };
    check(result as isize).map(drop)
}

pub(super) fn unsent_bytes(fd: BorrowedFd) -> io::Result<usize> {
    let mut bytes: c_int = 0;
    // SAFETY: this request writes one int, to the pointer given.
    check(unsafe { libc::ioctl(fd.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) } as isize)?;
    Ok(bytes.max(0) as usize)
}

/// Where datagrams go, and from which of this host's addresses.
pub(super) struct Envelope {
    pub to: Option<SockAddr>,
    pub from: Option<IpAddr>,
}

impl Envelope {
    /// A header without data. It points into `self` and `control`, which must stay where they are.
    fn header(&self, control: &mut Control, segment: Option<u16>) -> libc::msghdr {
        // SAFETY: a `msghdr` is integers and pointers, for which zero is valid.
        let mut header: libc::msghdr = unsafe { zeroed() };
        if let Some(to) = &self.to {
            (header.msg_name, header.msg_namelen) = (to.as_ptr().cast_mut().cast(), to.len());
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
        (header.msg_control, header.msg_controllen) = (control.as_mut_ptr().cast(), used as _);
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
pub(super) fn send(
    fd: BorrowedFd,
    envelope: &Envelope,
    bytes: &[u8],
    segment: Option<u16>,
) -> io::Result<()> {
    let (mut control, mut data) = (Control::default(), vector(bytes));
    let mut header = envelope.header(&mut control, segment);
    (header.msg_iov, header.msg_iovlen) = (&raw mut data, 1);
    // SAFETY: all that the header points to is alive, and is only read.
    check(unsafe { libc::sendmsg(fd.as_raw_fd(), &raw const header, 0) }).map(drop)
}

/// Sends up to [`MAX_BATCH`] datagrams of `segment` bytes, and returns how many went.
pub(super) fn send_many(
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
        (header.msg_hdr.msg_iov, header.msg_hdr.msg_iovlen) = (ptr::from_mut(data), 1);
        count += 1;
    }
    // SAFETY: the first `count` headers are complete, and all that they point to is alive.
    check(unsafe { libc::sendmmsg(fd.as_raw_fd(), headers.as_mut_ptr(), count, 0) } as isize)
}

/// What a read tells besides the data.
#[derive(Default)]
pub(super) struct Receipt {
    pub bytes: usize,
    /// The sender or, from the error queue, where the failed datagram was going.
    pub remote: Option<SocketAddr>,
    pub local: Option<IpAddr>,
    pub error: Option<io::Error>,
}

// The next three are the calls of a round trip. They skip the C library's wrappers, whose support
// for cancelling threads costs four atomic operations a message.

/// Reads a datagram, and returns its length and its sender.
#[inline(always)]
pub(super) fn receive_plain(
    fd: BorrowedFd,
    buffer: &mut [u8],
    flags: c_int,
) -> io::Result<(usize, Option<SocketAddr>)> {
    // SAFETY: zero is a valid address, and the kernel writes within the two lengths given.
    unsafe {
        let mut name: libc::sockaddr_in6 = zeroed();
        let mut length = size_of_val(&name) as libc::socklen_t;
        let (fd, data, room) = (fd.as_raw_fd() as usize, buffer.as_mut_ptr(), buffer.len());
        let result = libc::syscall(
            libc::SYS_recvfrom,
            fd,
            data,
            room,
            flags as usize,
            &raw mut name,
            &raw mut length,
        );
        Ok((check(result as isize)?, address_of(&name)))
    }
}

/// Reads a datagram without asking who sent it.
#[inline(always)]
pub(super) fn receive_connected(
    fd: BorrowedFd,
    buffer: &mut [u8],
    flags: c_int,
) -> io::Result<usize> {
    let (fd, data, none) = (fd.as_raw_fd() as usize, buffer.as_mut_ptr(), 0_usize);
    // SAFETY: the pointer and length describe `buffer`, and there is no address.
    check(unsafe {
        libc::syscall(libc::SYS_recvfrom, fd, data, buffer.len(), flags as usize, none, none)
    } as isize)
}

/// Sends one datagram on a connected socket.
#[inline(always)]
pub(super) fn send_plain(fd: BorrowedFd, bytes: &[u8]) -> io::Result<()> {
    let (fd, data, none) = (fd.as_raw_fd() as usize, bytes.as_ptr(), 0_usize);
    // SAFETY: the pointer and length describe `bytes`, and there is no address.
    check(unsafe { libc::syscall(libc::SYS_sendto, fd, data, bytes.len(), none, none, none) }
        as isize)
    .map(drop)
}

/// Reads a datagram, or with `MSG_ERRQUEUE` an error report, with its control messages.
pub(super) fn receive(fd: BorrowedFd, buffer: &mut [u8], flags: c_int) -> io::Result<Receipt> {
    let mut control = Control::default();
    let mut data = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    // SAFETY: both are integers and pointers, for which zero is valid.
    let (mut header, mut name): (libc::msghdr, libc::sockaddr_in6) = unsafe { zeroed() };
    (header.msg_name, header.msg_namelen) = ((&raw mut name).cast(), size_of_val(&name) as _);
    (header.msg_iov, header.msg_iovlen) = (&raw mut data, 1);
    (header.msg_control, header.msg_controllen) =
        (control.as_mut_ptr().cast(), size_of::<Control>() as _);
    // SAFETY: the header describes three live buffers by their true lengths.
    let bytes = check(unsafe { libc::recvmsg(fd.as_raw_fd(), &raw mut header, flags) })?;
    let mut receipt = Receipt { bytes, remote: address_of(&name), ..Receipt::default() };
    if header.msg_flags & libc::MSG_CTRUNC != 0 {
        return Ok(receipt);
    }
    // SAFETY: the kernel wrote whole control messages, which the macros walk within the length it
    // reported, and each kind is read unaligned as the type that the kernel documents for it.
    unsafe {
        let mut message = libc::CMSG_FIRSTHDR(&raw const header);
        while !message.is_null() {
            let value = libc::CMSG_DATA(message);
            match ((*message).cmsg_level, (*message).cmsg_type) {
                (libc::IPPROTO_IP, libc::IP_PKTINFO) => {
                    let info = value.cast::<libc::in_pktinfo>().read_unaligned();
                    receipt.local = Some(info.ipi_addr.s_addr.to_ne_bytes().into());
                }
                (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                    let info = value.cast::<libc::in6_pktinfo>().read_unaligned();
                    receipt.local = Some(Ipv6Addr::from(info.ipi6_addr.s6_addr).to_canonical());
                }
                (libc::IPPROTO_IP, libc::IP_RECVERR) | (libc::IPPROTO_IPV6, libc::IPV6_RECVERR) => {
                    let report = value.cast::<libc::sock_extended_err>().read_unaligned();
                    receipt.error = Some(io::Error::from_raw_os_error(report.ee_errno as c_int));
                }
                _ => {}
            }
            message = libc::CMSG_NXTHDR(&raw const header, message);
        }
    }
    Ok(receipt)
}

/// Reads either kind of address. IPv4's lies where IPv6 has its flow label.
#[inline]
fn address_of(name: &libc::sockaddr_in6) -> Option<SocketAddr> {
    let port = u16::from_be(name.sin6_port);
    match c_int::from(name.sin6_family) {
        libc::AF_INET => Some((Ipv4Addr::from(name.sin6_flowinfo.to_ne_bytes()), port).into()),
        libc::AF_INET6 => Some(
            SocketAddrV6::new(name.sin6_addr.s6_addr.into(), port, 0, name.sin6_scope_id).into(),
        ),
        _ => None,
    }
}
