//! The door: the Unix sockets through which neighbours offer their memory, wake us, and hang up.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::time::Duration;

use mio::net::{UnixListener, UnixStream};
use mio::{Events, Poll, Token};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use super::ring::MAX_RING_WORDS;
use super::{FEW_NEIGHBOURS, MAX_NEIGHBOURS};
use crate::io::readiness;
use crate::logging::log_later;
use crate::mapping::Mapping;

/// A caller's greeting is its UDP address as text, padded to this length, with its memory attached.
const GREETING_BYTES: usize = 64;
/// The words of a pair of rings.
const LARGE_RINGS: usize = 2 * MAX_RING_WORDS;
const SMALL_RINGS: usize = LARGE_RINGS / 4;
const USUAL_OVERFLOW_ID: u32 = 65534;

/// What a call leaves each side with.
pub(super) struct Meeting {
    pub socket: UnixStream,
    pub remote: SocketAddr,
    pub rings: Mapping,
    /// The other side's blocks. The caller gets those later, through the socket.
    pub blocks: Option<OwnedFd>,
    pub is_caller: bool,
}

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

    /// Offers new rings and our `blocks` to the endpoint at `remote`, which will know this one as
    /// `own`.
    pub fn call(
        &self,
        [own, remote]: [SocketAddr; 2],
        neighbours: usize,
        blocks: Option<BorrowedFd<'_>>,
    ) -> io::Result<Meeting> {
        let wildcard = SocketAddr::from(([0; 4], remote.port()));
        let socket = UnixStream::connect_addr(&name(remote)?)
            .or_else(|_| UnixStream::connect_addr(&name(wildcard)?))?;
        if !is_same_user(&socket) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        // Whatever can fail on this side comes before the greeting, after which the other relies on
        // us.
        let words = if neighbours < FEW_NEIGHBOURS { LARGE_RINGS } else { SMALL_RINGS };
        let (file, rings) = Mapping::create(words)?;
        watch(&self.poll, &socket)?;
        let files = Vec::from_iter([file.as_fd()].into_iter().chain(blocks));
        send(&socket, format!("{own:GREETING_BYTES$}").as_bytes(), &files)?;
        Ok(Meeting { socket, remote, rings, blocks: None, is_caller: true })
    }

    /// Lets in up to `room` callers, gives them our `blocks`, and passes each to `add`. One that
    /// cannot be served is hung up on, or left waiting if there is not even a descriptor for that.
    /// Either way it goes on by UDP.
    pub fn accept(
        &mut self,
        room: usize,
        blocks: Option<BorrowedFd<'_>>,
        mut add: impl FnMut(Meeting),
    ) {
        while let Ok((socket, _)) = self.listener.accept() {
            if self.callers.len() < room
                && is_same_user(&socket)
                && watch(&self.poll, &socket).is_ok()
            {
                self.callers.push(socket);
            }
        }
        for socket in std::mem::take(&mut self.callers) {
            // Watching afresh announces again a hang-up that came together with the greeting.
            let fd = socket.as_raw_fd();
            let greeting = read_greeting(&socket).and_then(|greeting| {
                readiness::watch_afresh(self.poll.registry(), fd, Token(fd as usize))
                    .map(|()| greeting)
            });
            match greeting {
                Ok((remote, rings, theirs)) => {
                    // Without our blocks, the caller is sent everything through its ring.
                    let _ = send(&socket, &[0], blocks.as_slice());
                    add(Meeting { socket, remote, rings, blocks: theirs, is_caller: false })
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.callers.push(socket)
                }
                Err(error) => log_later!(Debug, "no shared memory with a caller: {error}"),
            }
        }
    }
}

/// The name of the socket beside the UDP port `address`. Abstract names vanish with their process,
/// and belong to its network namespace, as the port does. The 1 is the greeting's format.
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
    let own = rustix::process::geteuid();
    rustix::net::sockopt::socket_peercred(socket).is_ok_and(|peer| peer.uid == own)
        && is_one_user(own.as_raw())
}

/// Whether `id` stands for just one user. A user namespace shows every user that it does not map as the
/// overflow ID, which is usually that of `nobody`. See user_namespaces(7).
fn is_one_user(id: u32) -> bool {
    let overflow = std::fs::read_to_string("/proc/sys/kernel/overflowuid").ok();
    if id != overflow.and_then(|text| text.trim().parse().ok()).unwrap_or(USUAL_OVERFLOW_ID) {
        return true;
    }
    // The initial namespace maps every user, and so has no use for the overflow ID.
    let map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    map.split_whitespace().eq(["0", "0", "4294967295"])
}

/// Returns the caller's address, the rings and its blocks.
fn read_greeting(socket: &UnixStream) -> io::Result<(SocketAddr, Mapping, Option<OwnedFd>)> {
    let mut text = [0; GREETING_BYTES];
    let [rings, blocks] = receive(socket, &mut text)?;
    let remote = std::str::from_utf8(&text).ok().and_then(|text| text.trim().parse().ok());
    let (remote, rings) = remote.zip(rings).ok_or(io::ErrorKind::InvalidData)?;
    Ok((remote, Mapping::open(rings, &[LARGE_RINGS, SMALL_RINGS])?, blocks))
}

fn send(socket: &UnixStream, bytes: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(files));
    rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Reads into `bytes`, and returns the files that came with them. The kernel leaves out those that
/// this process has no descriptors to spare for.
pub(super) fn receive(socket: &UnixStream, bytes: &mut [u8]) -> io::Result<[Option<OwnedFd>; 2]> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC;
    rustix::net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, flags)?;
    let files = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => Some([files.next(), files.next()]),
        _ => None,
    });
    Ok(files.unwrap_or_default())
}
