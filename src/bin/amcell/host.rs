//! What each end of a benchmark reports about itself.

use std::time::Duration;

use cpu_time::ProcessTime;
use socket2::{Domain, Socket, Type};

/// The CPU time that this process has used.
pub fn cpu_time() -> Duration {
    ProcessTime::try_now().map_or(Duration::ZERO, |time| time.as_duration())
}

/// The receive buffer that the system gives an endpoint, which asks for 4 MiB.
pub fn socket_buffer_bytes() -> std::io::Result<usize> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    socket.set_recv_buffer_size(4 << 20)?;
    socket.recv_buffer_size()
}
