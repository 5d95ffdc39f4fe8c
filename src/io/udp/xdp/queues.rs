//! The sockets of all of an interface's receive queues. A card chooses the queue by the sender's address.

use std::io;
use std::os::fd::AsRawFd;

use mio::Registry;

use super::next_hop::Interface;
use super::program::Program;
use super::socket::XdpSocket;
use crate::io::readiness::WatchForSleep;
use crate::io::udp::WAKER;

pub(super) struct Queues {
    all: Vec<Queue>,
    /// The one in which a frame was last found.
    current: usize,
}

struct Queue {
    socket: XdpSocket,
    watch: WatchForSleep,
}

impl Queues {
    /// Binds a socket to each queue, and gives it to the `program`.
    pub fn bind(interface: &Interface, program: &Program) -> io::Result<Self> {
        let mut all = Vec::new();
        for queue in 0..interface.max_queues {
            let Some(socket) = XdpSocket::bind(interface.index, queue)? else { break };
            program.set_socket(queue, socket.fd())?;
            all.push(Queue { socket, watch: WatchForSleep::default() });
        }
        Ok(Self { all, current: 0 })
    }

    /// The socket that all frames leave by, which keeps them in order.
    #[inline(always)]
    pub fn outgoing(&mut self) -> &mut XdpSocket {
        &mut self.all[0].socket
    }

    /// Looks at the rings in turn, about so many times and at each at least once. Returns whether one has
    /// a frame, which is then the [current](Self::read) one.
    #[inline(always)]
    pub fn await_frame(&mut self, looks: usize) -> bool {
        let mut index = self.current;
        for _ in 0..looks.max(self.all.len()) {
            index = if index + 1 < self.all.len() { index + 1 } else { 0 };
            if self.all[index].socket.has_input() {
                self.current = index;
                return true;
            }
        }
        false
    }

    /// The socket to read now.
    #[inline(always)]
    pub fn read(&mut self, registry: &Registry) -> &mut XdpSocket {
        let Queue { socket, watch } = &mut self.all[self.current];
        watch.before_read(registry, socket.fd().as_raw_fd());
        watch.after_read();
        socket
    }

    /// Has epoll watch every socket. If that fails, [`Self::are_watched`] says so.
    pub fn watch(&mut self, registry: &Registry) {
        for Queue { socket, watch } in &mut self.all {
            let _ = watch.before_sleep(registry, socket.fd().as_raw_fd(), WAKER);
        }
    }

    pub fn are_watched(&self) -> bool {
        self.all.iter().all(|queue| queue.watch.is_on())
    }
}
