//! A pair of rings to one neighbour, with the Unix socket that sets them up.
//!
//! The socket then serves as the doorbell, and closes when the neighbour dies.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;

use mio::net::{UnixListener, UnixStream};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use super::mapping::Mapping;
use super::ring::{RING_WORDS, Reader, Ring, Writer};
use crate::cell::Cell;
use crate::route::Fault;
use crate::transport::Arrival;

/// The name of the socket beside the UDP port `address`. Abstract names vanish with their
/// process, and belong to its network namespace, as the port does. The 1 is the rings' format.
fn name(address: SocketAddr) -> io::Result<std::os::unix::net::SocketAddr> {
    let host = if address.ip().is_unspecified() { "*".into() } else { address.ip().to_string() };
    std::os::unix::net::SocketAddr::from_abstract_name(format!(
        "amcell/1/{host}/{}",
        address.port()
    ))
}

pub(super) fn listen(address: SocketAddr) -> io::Result<UnixListener> {
    UnixListener::bind_addr(&name(address)?)
}

pub(super) fn is_same_user(socket: &UnixStream) -> bool {
    rustix::net::sockopt::socket_peercred(socket)
        .is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}

pub(super) struct Channel {
    pub socket: UnixStream,
    /// The neighbour's UDP address, by which the protocol knows it.
    pub remote: SocketAddr,
    pub is_closed: bool,
    mapping: Mapping,
    /// Which of the two rings we write.
    side: usize,
    writer: Writer,
    reader: Reader,
}

impl Channel {
    pub fn dial(own: SocketAddr, remote: SocketAddr) -> io::Result<Self> {
        let wildcard = SocketAddr::from(([0; 4], remote.port()));
        let socket = UnixStream::connect_addr(&name(remote)?)
            .or_else(|_| UnixStream::connect_addr(&name(wildcard)?))?;
        if !is_same_user(&socket) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let file = Mapping::create(2 * RING_WORDS)?;
        let (files, mut space) =
            ([file.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let greeting = format!("{own:64}");
        rustix::net::sendmsg(
            &socket,
            &[IoSlice::new(greeting.as_bytes())],
            &mut control,
            SendFlags::NOSIGNAL,
        )?;
        Ok(Self::new(socket, remote, Mapping::open(&file, 2 * RING_WORDS)?, 0))
    }

    /// Reads the caller's greeting: its address, and the memory.
    pub fn greeting(socket: &UnixStream) -> io::Result<(SocketAddr, Mapping)> {
        let (mut text, mut space) =
            ([0; 64], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        rustix::net::recvmsg(
            socket,
            &mut [IoSliceMut::new(&mut text)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        let remote = std::str::from_utf8(&text).ok().and_then(|text| text.trim().parse().ok());
        let (remote, file) = remote.zip(file).ok_or(io::ErrorKind::InvalidData)?;
        Ok((remote, Mapping::open(file, 2 * RING_WORDS)?))
    }

    pub fn new(socket: UnixStream, remote: SocketAddr, mapping: Mapping, side: usize) -> Self {
        Self {
            socket,
            remote,
            is_closed: false,
            mapping,
            side,
            writer: Writer::default(),
            reader: Reader::default(),
        }
    }

    #[inline]
    pub fn send(&mut self, cells: &[Cell]) -> Result<(), Fault> {
        let ring = ring(&self.mapping, self.side);
        let is_written = self.writer.write(ring, cells);
        if Writer::must_wake(ring) {
            // A full socket has rung already, and a closed one is noticed when it is read.
            let _ = rustix::net::send(&self.socket, &[0], SendFlags::NOSIGNAL);
        }
        if is_written { Ok(()) } else { Err(Fault::Dropped) }
    }

    #[inline]
    pub fn receive(&mut self, buffer: &mut [Cell]) -> Option<Arrival> {
        let ring = ring(&self.mapping, self.side ^ 1);
        self.reader.prefetch(ring);
        let count = Some(self.reader.peek(ring)).filter(|&count| count > 0)?;
        // Only a broken peer writes more, and the link's checks then drop what follows.
        let count = count.min(buffer.len());
        self.reader.read(ring, &mut buffer[..count]);
        Some(Arrival::Cells(count as u16))
    }

    pub fn may_sleep(&self) -> bool {
        self.reader.may_sleep(ring(&self.mapping, self.side ^ 1))
    }

    pub fn is_drained(&self) -> bool {
        self.reader.peek(ring(&self.mapping, self.side ^ 1)) == 0
    }

    /// Silences the doorbell, and notes whether the neighbour has gone.
    pub fn answer_door(&mut self, is_hung_up: bool) {
        let _ = self.socket.read(&mut [0; 256]);
        self.is_closed |= is_hung_up;
    }
}

#[inline]
fn ring(mapping: &Mapping, side: usize) -> &Ring {
    &mapping.words().as_chunks().0[side]
}
