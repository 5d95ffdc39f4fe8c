//! An AF_XDP socket for one queue: frames and four rings that are shared with the kernel.
//!
//! The first frames go round between the fill and the receive ring, and the rest between the transmit
//! and the completion ring. A frame belongs to whoever has last taken its address from a ring.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use memmap2::{MmapOptions, MmapRaw};
use rustix::io::Errno;
use rustix::net::xdp::{self, SocketAddrXdp, SocketAddrXdpFlags, XdpRingOffset};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};

use crate::mapping::Mapping;

const CHUNK_BYTES: usize = 2048;
/// The kernel keeps the start of each chunk for itself.
const MAX_FRAME_BYTES: usize = CHUNK_BYTES - 256;
const RECEIVE_FRAMES: u32 = 512;
const TRANSMIT_FRAMES: u32 = 64;
const RECEIVE_BYTES: usize = RECEIVE_FRAMES as usize * CHUNK_BYTES;
/// The kernel frees a queue, and its locked memory, a little after its last socket has closed.
const RELEASE_TIME: Duration = Duration::from_secs(2);

/// Repeats `attempt` while it fails with the `error` that a socket which has just closed can cause.
fn once_released(error: Errno, attempt: impl Fn() -> Result<(), Errno>) -> Result<(), Errno> {
    let started = Instant::now();
    loop {
        let outcome = attempt();
        if outcome != Err(error) || started.elapsed() >= RELEASE_TIME {
            return outcome;
        }
        std::thread::sleep(RELEASE_TIME / 200);
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Descriptor {
    address: u64,
    length: u32,
    options: u32,
}

/// One ring, of which this side either produces or consumes the entries.
struct XdpRing<T> {
    memory: MmapRaw,
    offsets: XdpRingOffset,
    entries: u32,
    /// How many this side has produced or consumed.
    position: u32,
    entry: std::marker::PhantomData<T>,
}

impl<T: Pod> XdpRing<T> {
    fn map(fd: &OwnedFd, page: u64, offsets: XdpRingOffset, entries: u32) -> io::Result<Self> {
        let bytes = offsets.desc as usize + entries as usize * size_of::<T>();
        let memory = MmapOptions::new().offset(page).len(bytes).populate().map_raw(fd)?;
        Ok(Self { memory, offsets, entries, position: 0, entry: std::marker::PhantomData })
    }

    #[inline(always)]
    fn counter(&self, offset: u64) -> &AtomicU32 {
        // SAFETY: the kernel has given the offset of an aligned word in this mapping.
        unsafe { AtomicU32::from_ptr(self.memory.as_mut_ptr().add(offset as usize).cast()) }
    }

    /// The entry at this side's position.
    #[inline(always)]
    fn entry(&self) -> *mut T {
        let entries = self.memory.as_mut_ptr().wrapping_add(self.offsets.desc as usize);
        entries.cast::<T>().wrapping_add((self.position & (self.entries - 1)) as usize)
    }

    /// There is always room, as a ring has an entry for each of its frames.
    #[inline(always)]
    fn produce(&mut self, entry: T) {
        // SAFETY: it is within the mapping, and the kernel reads it only once the counter has moved.
        unsafe { self.entry().write(entry) };
        self.position = self.position.wrapping_add(1);
        self.counter(self.offsets.producer).store(self.position, Ordering::Release);
    }

    #[inline(always)]
    fn unconsumed(&self) -> u32 {
        self.position.wrapping_sub(self.counter(self.offsets.consumer).load(Ordering::Acquire))
    }

    /// The entry that the next one to be produced will replace.
    #[inline(always)]
    fn oldest(&self) -> T {
        // SAFETY: it is within the mapping, and only the producer writes it.
        unsafe { self.entry().read() }
    }

    #[inline(always)]
    fn is_ready(&self) -> bool {
        self.counter(self.offsets.producer).load(Ordering::Acquire) != self.position
    }

    #[inline(always)]
    fn peek(&self) -> Option<T> {
        // SAFETY: it is within the mapping, and the kernel leaves it alone until it is consumed.
        self.is_ready().then(|| unsafe { self.entry().read() })
    }

    #[inline(always)]
    fn consume(&mut self) {
        self.position = self.position.wrapping_add(1);
        self.counter(self.offsets.consumer).store(self.position, Ordering::Release);
    }
}

pub(super) struct XdpSocket {
    fd: OwnedFd,
    /// They are a shared mapping, or a child that takes the endpoint over after a fork would get copies.
    frames: Mapping,
    fill: XdpRing<u64>,
    receive: XdpRing<Descriptor>,
    transmit: XdpRing<Descriptor>,
    completion: XdpRing<u64>,
    /// The frames that can be written for sending.
    free: Vec<u64>,
}

impl XdpSocket {
    /// Returns `None` if the interface has no such `queue`.
    pub fn bind(interface: u32, queue: u32) -> io::Result<Option<Self>> {
        let fd = rustix::net::socket_with(
            AddressFamily::XDP,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            None,
        )?;
        let bytes = (RECEIVE_FRAMES + TRANSMIT_FRAMES) as usize * CHUNK_BYTES;
        let (_, frames) = Mapping::create(bytes / 8)?;
        let registration = xdp::XdpUmemReg {
            addr: frames.words().as_ptr().expose_provenance() as u64,
            len: bytes as u64,
            chunk_size: CHUNK_BYTES as u32,
            headroom: 0,
            flags: xdp::XdpUmemRegFlags::empty(),
            tx_metadata_len: 0,
        };
        once_released(Errno::NOBUFS, || sockopt::set_xdp_umem_reg(&fd, registration))?;
        sockopt::set_xdp_umem_fill_ring_size(&fd, RECEIVE_FRAMES)?;
        sockopt::set_xdp_rx_ring_size(&fd, RECEIVE_FRAMES)?;
        sockopt::set_xdp_tx_ring_size(&fd, TRANSMIT_FRAMES)?;
        sockopt::set_xdp_umem_completion_ring_size(&fd, TRANSMIT_FRAMES)?;
        sockopt::set_socket_send_buffer_size(&fd, bytes)?;
        let offsets = sockopt::xdp_mmap_offsets(&fd)?;
        let mut chunks = (0..bytes as u64).step_by(CHUNK_BYTES);
        let mut fill =
            XdpRing::map(&fd, xdp::XDP_UMEM_PGOFF_FILL_RING, offsets.fr, RECEIVE_FRAMES)?;
        chunks.by_ref().take(RECEIVE_FRAMES as usize).for_each(|chunk| fill.produce(chunk));
        let socket = Self {
            receive: XdpRing::map(&fd, xdp::XDP_PGOFF_RX_RING, offsets.rx, RECEIVE_FRAMES)?,
            transmit: XdpRing::map(&fd, xdp::XDP_PGOFF_TX_RING, offsets.tx, TRANSMIT_FRAMES)?,
            completion: XdpRing::map(
                &fd,
                xdp::XDP_UMEM_PGOFF_COMPLETION_RING,
                offsets.cr,
                TRANSMIT_FRAMES,
            )?,
            free: chunks.collect(),
            fd,
            frames,
            fill,
        };
        // Every driver can copy, and all of them behave alike when they do.
        let address = SocketAddrXdp::new(SocketAddrXdpFlags::XDP_COPY, interface, queue);
        match once_released(Errno::BUSY, || rustix::net::bind(&socket.fd, &address)) {
            Ok(()) => Ok(Some(socket)),
            Err(Errno::INVAL) if queue > 0 => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    #[inline(always)]
    fn frame(&self, address: u64) -> *mut u8 {
        self.frames.words().as_ptr().cast_mut().cast::<u8>().wrapping_add(address as usize)
    }

    /// Whether a frame has come. If so, this starts to fetch it from the core that wrote it, without
    /// waiting for the descriptor that says where it is. Frames usually come in the fill ring's order.
    #[inline(always)]
    pub fn has_input(&self) -> bool {
        let has_input = self.receive.is_ready();
        if has_input {
            let start = (self.fill.oldest() as usize / CHUNK_BYTES * CHUNK_BYTES + CHUNK_BYTES
                - MAX_FRAME_BYTES)
                / 8;
            let lines = self.frames.words().iter().skip(start).step_by(8).take(3);
            lines.for_each(|word| _ = std::hint::black_box(word.load(Ordering::Relaxed)));
        }
        has_input
    }

    /// The next frame that has come. It stays the next until it is [released](Self::release).
    #[inline(always)]
    pub fn peek(&self) -> Option<&[u8]> {
        let Descriptor { address, length, .. } = self.receive.peek()?;
        assert!(address as usize + length as usize <= RECEIVE_BYTES);
        // SAFETY: it is within the frames, and the kernel does not write it before it is released.
        Some(unsafe { std::slice::from_raw_parts(self.frame(address), length as usize) })
    }

    #[inline(always)]
    pub fn release(&mut self) {
        if let Some(Descriptor { address, .. }) = self.receive.peek() {
            self.receive.consume();
            self.fill.produce(address);
        }
    }

    /// Has `write` make a frame and return its length, and queues it. Returns false if it cannot.
    #[inline(always)]
    pub fn queue(&mut self, write: impl FnOnce(&mut [u8]) -> Option<usize>) -> bool {
        if self.free.is_empty() {
            self.reclaim();
        }
        let Some(&address) = self.free.last() else { return false };
        // SAFETY: a free frame is within the mapping, and nothing else refers to it.
        let room = unsafe { std::slice::from_raw_parts_mut(self.frame(address), MAX_FRAME_BYTES) };
        let Some(length) = write(room) else { return false };
        self.free.pop();
        self.transmit.produce(Descriptor { address, length: length as u32, options: 0 });
        true
    }

    #[inline(always)]
    pub fn has_queued(&self) -> bool {
        self.transmit.unconsumed() > 0
    }

    /// Has the kernel send what is queued, for as long as it takes any, and takes back the frames that
    /// it is done with. An error means that the interface is down or has gone.
    #[inline(always)]
    pub fn transmit(&mut self) -> Result<(), Errno> {
        let mut left = self.transmit.unconsumed();
        let mut outcome = Ok(());
        while left > 0 {
            match rustix::net::send(&self.fd, &[], SendFlags::DONTWAIT) {
                // A call takes a few dozen at most, and stops at one that the driver drops.
                Ok(_) | Err(Errno::AGAIN | Errno::BUSY | Errno::NOBUFS) => {}
                Err(error) => outcome = Err(error),
            }
            if std::mem::replace(&mut left, self.transmit.unconsumed()) == left {
                break;
            }
        }
        self.reclaim();
        outcome
    }

    #[inline(always)]
    fn reclaim(&mut self) {
        while let Some(address) = self.completion.peek() {
            self.completion.consume();
            self.free.push(address);
        }
    }
}
