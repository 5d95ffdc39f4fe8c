//! The door: the Unix sockets through which neighbours offer their memory, wake us, and hang up.
//!
//! A caller names its socket after its join, and holds that name until it has the welcome. Only one
//! socket can have a name at a time. So if the callee finds that name at its door, the two are joined
//! directly, and nobody sits between them.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::time::Duration;

use mio::net::{UnixListener, UnixStream};
use mio::{Events, Poll, Token};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::{Resource, getrlimit};

use super::ring::MAX_RING_WORDS;
use super::{FEW_NEIGHBOURS, MAX_NEIGHBOURS};
use crate::io::readiness;
use crate::mapping::Mapping;
use crate::wire::Offer;

/// Every name begins so. The 2 is the version of all that is said through the sockets and the rings.
const PREFIX: &str = "amcell/2";
/// The words of a pair of rings.
const LARGE_RINGS: usize = 2 * MAX_RING_WORDS;
const SMALL_RINGS: usize = LARGE_RINGS / 4;
const USUAL_OVERFLOW_ID: u32 = 65534;

/// What a call leaves each side with.
pub(super) struct Meeting {
    pub socket: UnixStream,
    pub rings: Mapping,
    pub is_caller: bool,
}

pub(super) struct Door {
    /// Watches the socket of each caller and neighbour, with its descriptor as the token.
    poll: Poll,
    events: Events,
    /// It is looked at only when a join comes, as a caller is there before its join.
    listener: Option<UnixListener>,
    /// Callers whose joins have not come yet, each with the name of its socket.
    callers: Vec<(Vec<u8>, UnixStream)>,
    /// Names are unique only within one network namespace of one kernel. This says which that is.
    place: String,
}

impl Door {
    /// Opens the door with this `number`. With 0, the endpoint only calls at the doors of others.
    pub fn open(number: u64) -> io::Result<Self> {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let namespace = std::fs::read_link("/proc/thread-self/ns/net")?;
        let address = std::os::unix::net::SocketAddr::from_abstract_name(door_name(number))?;
        Ok(Self {
            poll: Poll::new()?,
            events: Events::with_capacity(2 * MAX_NEIGHBOURS),
            listener: (number != 0).then(|| UnixListener::bind_addr(&address)).transpose()?,
            callers: Vec::new(),
            place: format!("{boot}{}", namespace.display()),
        })
    }

    /// Forgets every socket but the listener, in a child of `fork`, and leaves the parent's watches alone.
    pub fn leave_parent(&mut self) -> io::Result<()> {
        self.callers.clear();
        self.poll = Poll::new()?;
        Ok(())
    }

    /// A descriptor that is readable while [`Self::events`] has something to tell.
    pub fn raw_fd(&self) -> RawFd {
        self.poll.as_raw_fd()
    }

    /// The descriptors of the sockets that have news, each with whether its other end has hung up.
    /// Callers that have hung up are forgotten.
    pub fn events(&mut self) -> impl Iterator<Item = (RawFd, bool)> {
        if self.poll.poll(&mut self.events, Some(Duration::ZERO)).is_err() {
            self.events.clear();
        }
        for event in self.events.iter().filter(|event| event.is_read_closed()) {
            let fd = event.token().0 as RawFd;
            if let Some(index) =
                self.callers.iter().position(|(_, socket)| socket.as_raw_fd() == fd)
            {
                readiness::unwatch(self.poll.registry(), fd);
                self.callers.swap_remove(index);
            }
        }
        self.events.iter().map(|event| (event.token().0 as RawFd, event.is_read_closed()))
    }

    pub fn unwatch(&self, fd: RawFd) {
        readiness::unwatch(self.poll.registry(), fd);
    }

    /// The name of the socket of a caller that joins from `port` with `offer`. It is a hash, because all
    /// users can list names, and a connection's ID is a secret. A relay changes the port, and so is not
    /// bypassed.
    fn caller_name(&self, port: u16, offer: Offer) -> String {
        let text = format!("{} {port} {} {}", self.place, offer.id, offer.nonce);
        format!("{PREFIX}/caller/{}", &blake3::hash(text.as_bytes()).to_hex()[..32])
    }

    /// Brings new rings to the door `number`, for the join from `port` with `offer`.
    pub fn call(
        &self,
        number: u64,
        port: u16,
        offer: Offer,
        neighbours: usize,
    ) -> io::Result<Meeting> {
        let address = |name: String| SocketAddrUnix::new_abstract_name(name.as_bytes());
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        rustix::net::bind(&socket, &address(self.caller_name(port, offer))?)?;
        rustix::net::connect(&socket, &address(door_name(number))?)?;
        let socket = UnixStream::from(socket);
        check(&socket)?;
        let words = if neighbours < FEW_NEIGHBOURS { LARGE_RINGS } else { SMALL_RINGS };
        let (file, rings) = Mapping::create(words)?;
        send(&socket, file.as_fd())?;
        watch(&self.poll, &socket)?;
        Ok(Meeting { socket, rings, is_caller: true })
    }

    /// Lets in the callers that wait. One that is turned away goes on by UDP. Returns whether any are in.
    pub fn accept(&mut self) -> bool {
        let Some(listener) = &self.listener else { return false };
        // The bound keeps a caller that calls in a loop from holding the endpoint here.
        for _ in 0..4 * MAX_NEIGHBOURS {
            // The address that mio gives here has lost its abstract name.
            let Ok((socket, _)) = listener.accept() else { break };
            if let Ok(address) = socket.peer_addr()
                && let Some(name) = address.as_abstract_name()
                && self.callers.len() < MAX_NEIGHBOURS
                && check(&socket).and_then(|()| watch(&self.poll, &socket)).is_ok()
            {
                self.callers.push((name.to_vec(), socket));
            }
        }
        !self.callers.is_empty()
    }

    /// Takes the caller that has joined from `port` with `offer`. One that has hung up may have left its
    /// name to another, so [`Self::events`] must have been asked since the join came.
    pub fn admit(&mut self, port: u16, offer: Offer) -> io::Result<Meeting> {
        let name = self.caller_name(port, offer);
        let index = self.callers.iter().position(|(other, _)| other == name.as_bytes());
        let (_, socket) = self.callers.swap_remove(index.ok_or(io::ErrorKind::NotFound)?);
        let file = receive(&socket).ok_or_else(|| io::ErrorKind::InvalidData.into());
        let rings = file.and_then(|file| Mapping::open(file, &[LARGE_RINGS, SMALL_RINGS]));
        let rings = rings.inspect_err(|_| self.unwatch(socket.as_raw_fd()))?;
        Ok(Meeting { socket, rings, is_caller: false })
    }
}

/// An abstract name vanishes with its process, and belongs to its network namespace.
fn door_name(number: u64) -> String {
    format!("{PREFIX}/door/{number:016x}")
}

fn watch(poll: &Poll, socket: &impl AsRawFd) -> io::Result<()> {
    readiness::watch(poll.registry(), socket.as_raw_fd(), Token(socket.as_raw_fd() as usize))
}

/// Checks that a new `socket` is worth keeping.
fn check(socket: &UnixStream) -> io::Result<()> {
    // A new descriptor is the lowest that is free, so this leaves half of them to the program.
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    if socket.as_raw_fd() as u64 >= limit / 2 {
        return Err(io::Error::other("half of the process's descriptors are in use"));
    }
    if !is_same_user(socket) {
        return Err(io::Error::other("it belongs to another user"));
    }
    Ok(())
}

/// rustix's call for this cannot hold the process ID 0, which a peer in another PID namespace has.
#[allow(unsafe_code)]
fn is_same_user(socket: &UnixStream) -> bool {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut length = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes to `peer`.
    let outcome = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut length,
        )
    };
    outcome == 0 && peer.uid == rustix::process::geteuid().as_raw() && is_one_user(peer.uid)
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

/// Sends `file` with one byte, which also rings the doorbell.
pub(super) fn send(socket: &UnixStream, file: BorrowedFd<'_>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let files = [file];
    control.push(SendAncillaryMessage::ScmRights(&files));
    rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Reads the bytes that wait, as far as the first file, and returns that file. The kernel leaves it out
/// if this process has no descriptor to spare.
pub(super) fn receive(socket: &UnixStream) -> Option<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut bytes = [0; 256];
    let flags = RecvFlags::CMSG_CLOEXEC;
    rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags).ok()?;
    control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_caller_that_still_holds_the_name_of_a_join_is_admitted() {
        let number = getrandom::u64().unwrap() | 1;
        let (mut door, caller) = (Door::open(number).unwrap(), Door::open(0).unwrap());
        let offer = Offer { id: number, nonce: 8, ..Offer::default() };
        let mut admit = |port, offer| {
            door.accept();
            door.events().for_each(drop);
            door.admit(port, offer).is_ok()
        };
        let meeting = caller.call(number, 1, offer, 0).unwrap();
        let second = caller.call(number, 1, offer, 0).err().unwrap();
        assert_eq!(second.kind(), io::ErrorKind::AddrInUse);
        assert!(!admit(2, offer) && !admit(1, Offer { nonce: 9, ..offer }));
        drop(meeting);
        assert!(!admit(1, offer));

        let abroad = Door { place: "another namespace".into(), ..Door::open(0).unwrap() };
        let _foreign = abroad.call(number, 1, offer, 0).unwrap();
        assert!(!admit(1, offer));
        let _meeting = caller.call(number, 1, offer, 0).unwrap();
        assert!(admit(1, offer) && !admit(1, offer));
    }
}
