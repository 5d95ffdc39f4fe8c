//! A nap is a short sleep in the read itself, which wakes sooner than one in epoll.
//!
//! A read's timeout counts the kernel's ticks, so a nap that no datagram ends lasts up to two of
//! them. It is taken only in a steady exchange, where that is rare and a timer can bear to be late.

use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Wake;

use crate::logging::log_later;
use crate::unwind::lock;

/// Sleeps in a row that a datagram must have ended. Loss, pacing and wakers all break such a run.
pub(super) const STEADY_SLEEPS: u32 = 100;

/// Lets other threads end a nap, with an empty datagram from the socket to itself.
#[derive(Default)]
pub(super) struct Bell {
    /// A copy of the socket, and its address. It is there from the first nap until the port closes.
    socket: Mutex<Option<(UdpSocket, SocketAddr)>>,
    is_napping: AtomicBool,
    was_rung: AtomicBool,
}

impl Bell {
    pub fn attach(&self, socket: Option<(UdpSocket, SocketAddr)>) {
        *lock(&self.socket) = socket;
    }

    pub fn ring(&self) {
        self.was_rung.store(true, Ordering::SeqCst);
        // Whoever has the lock is ringing too, or closing the port.
        if self.is_napping.swap(false, Ordering::SeqCst)
            && let Ok(socket) = self.socket.try_lock()
            && let Some((socket, address)) = &*socket
        {
            // If the datagram is lost, the nap still ends by itself.
            let _ = socket2::SockRef::from(socket).send_to_with_flags(
                &[],
                &(*address).into(),
                libc::MSG_DONTWAIT,
            );
        }
    }

    /// Whether it has been rung since this was last asked.
    pub fn take_ring(&self) -> bool {
        self.was_rung.load(Ordering::SeqCst) && self.was_rung.swap(false, Ordering::SeqCst)
    }

    #[cfg(all(test, target_os = "linux"))]
    pub fn is_napping(&self) -> bool {
        self.is_napping.load(Ordering::SeqCst)
    }

    /// Runs `read`, unless the bell has been rung already.
    pub fn nap<T>(&self, read: impl FnOnce() -> T) -> Option<T> {
        self.is_napping.store(true, Ordering::SeqCst);
        let outcome = (!self.take_ring()).then(read);
        self.is_napping.store(false, Ordering::Relaxed);
        outcome
    }
}

/// Ends a nap, or a sleep in epoll.
pub(super) struct SleepWaker {
    pub poll: mio::Waker,
    pub bell: Bell,
}

impl Wake for SleepWaker {
    fn wake(self: Arc<Self>) {
        self.bell.ring();
        if let Err(error) = self.poll.wake() {
            log_later!(Warn, "cannot wake the endpoint: {error}");
        }
    }
}
