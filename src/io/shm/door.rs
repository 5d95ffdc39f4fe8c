//! The door: the Unix sockets through which neighbours offer their memory, wake us, and hang up.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::time::Duration;

use mio::net::{UnixListener, UnixStream};
use mio::{Events, Poll, Token};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use super::MAX_NEIGHBOURS;
use super::mapping::Mapping;
use super::neighbour::Neighbour;
use super::ring::RING_WORDS;
use crate::io::readiness;
use crate::logging::log_later;

/// A caller's greeting is its UDP address as text, padded to this length, with its memory attached.
const GREETING_BYTES: usize = 64;

pub(super) struct Door {
    /// Watches every Unix socket, with its descriptor as the token.
    poll: Poll,
    events: Events,
    listener: UnixListener,
    /// Callers whose greetings have not come yet.
    callers: Vec<UnixStream>,
}

impl Door {
    /// Opens the door beside the UDP port at `address`.
    pub fn open(address: SocketAddr) -> io::Result<Self> {
        let (poll, listener) = (Poll::new()?, UnixListener::bind_addr(&name(address)?)?);
        watch(&poll, &listener)?;
        let events = Events::with_capacity(2 * MAX_NEIGHBOURS + 1);
        Ok(Self { poll, events, listener, callers: Vec::new() })
    }

    /// A descriptor that is readable while [`Self::events`] has something to tell.
    pub fn raw_fd(&self) -> RawFd {
        self.poll.as_raw_fd()
    }

    /// The descriptors of the sockets that have news, each with whether its other end has hung up.
    pub fn events(&mut self) -> impl Iterator<Item = (RawFd, bool)> {
        if self.poll.poll(&mut self.events, Some(Duration::ZERO)).is_err() {
            self.events.clear();
        }
        self.events.iter().map(|event| (event.token().0 as RawFd, event.is_read_closed()))
    }

    /// Offers new memory to the endpoint at `remote`, which will know this one as `own`.
    pub fn call(&self, own: SocketAddr, remote: SocketAddr) -> io::Result<Neighbour> {
        let wildcard = SocketAddr::from(([0; 4], remote.port()));
        let socket = UnixStream::connect_addr(&name(remote)?)
            .or_else(|_| UnixStream::connect_addr(&name(wildcard)?))?;
        if !is_same_user(&socket) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        // Whatever can fail on this side comes before the greeting, after which the other relies on
        // us.
        let file = Mapping::create(2 * RING_WORDS)?;
        let mapping = Mapping::open(&file, 2 * RING_WORDS)?;
        watch(&self.poll, &socket)?;
        let (files, mut space) =
            ([file.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let greeting = format!("{own:GREETING_BYTES$}");
        let text = [IoSlice::new(greeting.as_bytes())];
        rustix::net::sendmsg(&socket, &text, &mut control, SendFlags::NOSIGNAL)?;
        Ok(Neighbour::called(socket, remote, mapping))
    }

    /// Lets in up to `room` callers. One that cannot be served is hung up on, or left waiting if
    /// there is not even a descriptor for that. Either way it goes on by UDP.
    pub fn accept(&mut self, room: usize) -> Vec<Neighbour> {
        while let Ok((socket, _)) = self.listener.accept() {
            if self.callers.len() < room
                && is_same_user(&socket)
                && watch(&self.poll, &socket).is_ok()
            {
                self.callers.push(socket);
            }
        }
        let mut neighbours = Vec::new();
        for socket in std::mem::take(&mut self.callers) {
            // Watching afresh announces again a hang-up that came together with the greeting.
            let fd = socket.as_raw_fd();
            let greeting = read_greeting(&socket).and_then(|greeting| {
                readiness::watch_afresh(self.poll.registry(), fd, Token(fd as usize))
                    .map(|()| greeting)
            });
            match greeting {
                Ok((remote, mapping)) => {
                    neighbours.push(Neighbour::accepted(socket, remote, mapping))
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.callers.push(socket)
                }
                Err(error) => log_later!(Debug, "no shared memory with a caller: {error}"),
            }
        }
        neighbours
    }
}

/// The name of the socket beside the UDP port `address`. Abstract names vanish with their process,
/// and belong to its network namespace, as the port does. The 1 is the rings' format.
fn name(address: SocketAddr) -> io::Result<std::os::unix::net::SocketAddr> {
    let host = if address.ip().is_unspecified() { "*".into() } else { address.ip().to_string() };
    std::os::unix::net::SocketAddr::from_abstract_name(format!(
        "amcell/1/{host}/{}",
        address.port()
    ))
}

fn watch(poll: &Poll, socket: &impl AsRawFd) -> io::Result<()> {
    readiness::watch(poll.registry(), socket.as_raw_fd(), Token(socket.as_raw_fd() as usize))
}

fn is_same_user(socket: &UnixStream) -> bool {
    rustix::net::sockopt::socket_peercred(socket)
        .is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}

/// Returns the caller's address and its memory.
fn read_greeting(socket: &UnixStream) -> io::Result<(SocketAddr, Mapping)> {
    let (mut text, mut space) =
        ([0; GREETING_BYTES], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut text)],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    )?;
    // The kernel leaves the file out if this process has no descriptor to spare for it.
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    let remote = std::str::from_utf8(&text).ok().and_then(|text| text.trim().parse().ok());
    let (remote, file) = remote.zip(file).ok_or(io::ErrorKind::InvalidData)?;
    Ok((remote, Mapping::open(file, 2 * RING_WORDS)?))
}
