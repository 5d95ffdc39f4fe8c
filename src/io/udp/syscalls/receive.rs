//! Reading datagrams and error reports.

use std::io;
use std::mem::zeroed;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::c_int;

use super::{Control, check};

/// What a read tells besides the data.
#[derive(Default)]
pub struct Details {
    pub bytes: usize,
    /// The sender or, from the error queue, where the failed datagram was going.
    pub remote: Option<SocketAddr>,
    pub local: Option<IpAddr>,
    pub error: Option<io::Error>,
}

/// Where the kernel puts the details of one datagram.
struct Room {
    name: libc::sockaddr_in6,
    data: libc::iovec,
    control: Control,
}

impl Room {
    fn new(buffer: &mut [u8]) -> Self {
        let data = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        // SAFETY: an address is integers, for which zero is valid.
        Self { name: unsafe { zeroed() }, data, control: Control::default() }
    }

    /// A header that points into `self`, which must stay where it is.
    fn header(&mut self) -> libc::msghdr {
        // SAFETY: a `msghdr` is integers and pointers, for which zero is valid.
        let mut header: libc::msghdr = unsafe { zeroed() };
        header.msg_name = (&raw mut self.name).cast();
        header.msg_namelen = size_of_val(&self.name) as _;
        header.msg_iov = &raw mut self.data;
        header.msg_iovlen = 1;
        header.msg_control = (&raw mut self.control).cast();
        header.msg_controllen = size_of::<Control>() as _;
        header
    }
}

/// Reads a datagram, or with `MSG_ERRQUEUE` an error report, with its control messages.
pub fn receive(fd: BorrowedFd, buffer: &mut [u8], flags: c_int) -> io::Result<Details> {
    let mut room = Room::new(buffer);
    let mut header = room.header();
    // SAFETY: the header describes three live buffers by their true lengths, and is then filled.
    unsafe {
        let bytes = check(libc::recvmsg(fd.as_raw_fd(), &raw mut header, flags))?;
        Ok(details_of(&header, bytes))
    }
}

/// Reads as many datagrams as are waiting and fit, one to a buffer, and gives `each` its details.
pub fn receive_many<const BYTES: usize, const COUNT: usize>(
    fd: BorrowedFd,
    buffers: &mut [[u8; BYTES]; COUNT],
    mut each: impl FnMut(Details),
) -> io::Result<()> {
    let mut rooms = buffers.each_mut().map(|buffer| Room::new(buffer));
    let mut headers =
        rooms.each_mut().map(|room| libc::mmsghdr { msg_hdr: room.header(), msg_len: 0 });
    // SAFETY: each header describes three live buffers by their true lengths, and the first
    // `count` are then filled.
    unsafe {
        let list = headers.as_mut_ptr();
        let no_timeout = std::ptr::null_mut();
        let count = check(libc::recvmmsg(
            fd.as_raw_fd(),
            list,
            COUNT as _,
            libc::MSG_DONTWAIT as _,
            no_timeout,
        ) as isize)?;
        for header in &headers[..count] {
            each(details_of(&header.msg_hdr, header.msg_len as usize));
        }
    }
    Ok(())
}

/// # Safety
/// The kernel must have filled `header`, which must come from a [`Room`] that is still in place.
unsafe fn details_of(header: &libc::msghdr, bytes: usize) -> Details {
    // SAFETY: the name is the room's.
    let remote = address_of(unsafe { &*header.msg_name.cast() });
    let mut details = Details { bytes, remote, ..Details::default() };
    if header.msg_flags & libc::MSG_CTRUNC != 0 {
        return details;
    }
    // SAFETY: the kernel wrote whole control messages, which the macros walk within the length it
    // reported, and each kind is read unaligned as the type that the kernel documents for it.
    unsafe {
        let mut message = libc::CMSG_FIRSTHDR(header);
        while !message.is_null() {
            let value = libc::CMSG_DATA(message);
            match ((*message).cmsg_level, (*message).cmsg_type) {
                (libc::IPPROTO_IP, libc::IP_PKTINFO) => {
                    let info = value.cast::<libc::in_pktinfo>().read_unaligned();
                    details.local = Some(info.ipi_addr.s_addr.to_ne_bytes().into());
                }
                (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                    let info = value.cast::<libc::in6_pktinfo>().read_unaligned();
                    details.local = Some(Ipv6Addr::from(info.ipi6_addr.s6_addr).to_canonical());
                }
                (libc::IPPROTO_IP, libc::IP_RECVERR) | (libc::IPPROTO_IPV6, libc::IPV6_RECVERR) => {
                    let report = value.cast::<libc::sock_extended_err>().read_unaligned();
                    details.error = Some(io::Error::from_raw_os_error(report.ee_errno as c_int));
                }
                _ => {}
            }
            message = libc::CMSG_NXTHDR(header, message);
        }
    }
    details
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
