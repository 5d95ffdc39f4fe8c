//! Asking the kernel about one link, route or neighbour, as rtnetlink(7) describes.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const MESSAGE_HEADER_BYTES: usize = 16;

pub(super) struct Netlink(OwnedFd);

/// An answer's own header, and its attributes.
pub(super) struct Answer<const N: usize> {
    pub header: [u8; N],
    attributes: Vec<u8>,
}

impl Netlink {
    pub fn open() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        Ok(Self(rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?))
    }

    /// Sends a request of this `kind`, which the kernel answers before the call returns.
    pub fn ask<const N: usize>(
        &self,
        kind: u16,
        header: [u8; N],
        attributes: &[(u16, &[u8])],
    ) -> io::Result<Answer<N>> {
        let mut message = [&[0; MESSAGE_HEADER_BYTES][..], &header].concat();
        for (name, value) in attributes {
            message.extend([4 + value.len() as u16, *name].map(u16::to_ne_bytes).as_flattened());
            message.extend(*value);
            message.resize(message.len().next_multiple_of(4), 0);
        }
        let length = message.len() as u32;
        let flags = libc::NLM_F_REQUEST as u16;
        message[..4].copy_from_slice(&length.to_ne_bytes());
        message[4..8].copy_from_slice([kind, flags].map(u16::to_ne_bytes).as_flattened());
        rustix::net::send(&self.0, &message, SendFlags::empty())?;

        let mut buffer = [0; 8192];
        let (length, _) = rustix::net::recv(&self.0, &mut buffer, RecvFlags::empty())?;
        let body = buffer.get(MESSAGE_HEADER_BYTES..length).unwrap_or_default();
        if buffer[4..6] == (libc::NLMSG_ERROR as u16).to_ne_bytes() {
            let code = body.first_chunk().map_or(-libc::EIO, |it| i32::from_ne_bytes(*it));
            return Err(io::Error::from_raw_os_error(-code));
        }
        let (&header, attributes) = body.split_first_chunk().ok_or(io::ErrorKind::InvalidData)?;
        Ok(Answer { header, attributes: attributes.into() })
    }
}

impl<const N: usize> Answer<N> {
    pub fn get(&self, name: u16) -> Option<&[u8]> {
        find(&self.attributes, name)
    }
}

/// The value of one among `attributes`.
pub(super) fn find(mut attributes: &[u8], name: u16) -> Option<&[u8]> {
    loop {
        let [length, kind]: [u16; 2] = bytemuck::cast(*attributes.first_chunk::<4>()?);
        let value = attributes.get(4..length.into())?;
        if kind & libc::NLA_TYPE_MASK as u16 == name {
            return Some(value);
        }
        attributes = attributes.get(usize::from(length).next_multiple_of(4)..)?;
    }
}

pub(super) fn number(value: &[u8]) -> Option<u32> {
    value.try_into().ok().map(u32::from_ne_bytes)
}
