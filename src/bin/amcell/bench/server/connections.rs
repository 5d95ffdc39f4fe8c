//! Connecting a row to the server: by amcell, by plain UDP or by TCP.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use amcell::{Builder, Endpoint, Key, Peer};
use socket2::{Domain, Socket, Type};

use super::Server;
use crate::address::bind_towards;
use crate::bench::rows::Way;
use crate::protocol::{OPEN_SIDE, Side, SideRequest};
use crate::{Result, spin};

/// Time for a connection whose first packet is lost.
const CONNECTING_TIME: Duration = Duration::from_millis(1500);

impl Server {
    /// Binds an endpoint with the handlers that `install` adds, and connects it.
    pub fn connect<T>(
        &mut self,
        way: Way,
        install: impl FnOnce(&mut Builder) -> T,
    ) -> Result<(Connection, Peer, T)> {
        let mut builder = self.options.builder()?;
        let installed = install(&mut builder);
        builder.shared_memory(way == Way::SharedMemory);
        let address = match way {
            Way::Udp => self.address,
            Way::Xdp => {
                builder.xdp(self.options.xdp.as_deref().unwrap_or_default());
                self.address
            }
            Way::SharedMemory => {
                self.open(SideRequest::new(Side::SharedMemory, 0, Duration::ZERO))?
            }
            Way::Keyed | Way::Encrypted => {
                let key = std::array::from_fn(|index| index as u8);
                builder.key(Key::from_bytes(key)).encrypt(way == Way::Encrypted);
                self.open(SideRequest { key, ..SideRequest::new(Side::Keyed, 0, Duration::ZERO) })?
            }
        };
        let mut endpoint = bind_towards(builder, &[address])?;
        let peer = endpoint.start_connect(address)?;
        (endpoint.wait().on(peer).timeout(CONNECTING_TIME + self.path.answer_timeout()))
            .until(|context| context.is_open(peer))
            .map_err(|error| format!("cannot connect to {address}: {error}"))?;
        Ok((Connection(endpoint, peer), peer, installed))
    }

    /// Connects a non-blocking socket to a new baseline of the kind `side`.
    pub fn udp(&mut self, side: Side, message_bytes: usize) -> Result<RawUdp> {
        let address = self.open(SideRequest::new(side, message_bytes, self.spin_time))?;
        let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
        socket.connect(&address.into())?;
        socket.set_nonblocking(true)?;
        Ok(RawUdp(socket.into()))
    }

    /// Connects to the server's own port if that takes TCP, and to a further one if not.
    pub fn tcp(&mut self, side: Side, message_bytes: usize) -> Result<TcpStream> {
        self.tcp_failure.clone().map_or(Ok(()), Err)?;
        let request = SideRequest::new(side, message_bytes, self.spin_time);
        let has_tcp_port = self.abilities.has_tcp_port;
        let address = if has_tcp_port { self.address } else { self.open(request)? };
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if side == Side::TcpSink && self.is_on_loopback() {
            socket.set_tcp_mss(spin::ETHERNET_MSS)?;
        }
        // What is still queued at the end of a row must not hold up the next.
        socket.set_linger(Some(Duration::ZERO))?;
        let timeout = CONNECTING_TIME + self.path.answer_timeout();
        if let Err(error) = socket.connect_timeout(&address.into(), timeout) {
            let why = format!("cannot reach {address} by TCP: {error}");
            return Err(self.tcp_failure.insert(why).clone().into());
        }
        let mut stream = TcpStream::from(socket);
        if has_tcp_port {
            stream.set_read_timeout(Some(timeout))?;
            (stream
                .write_all(bytemuck::bytes_of(&request))
                .and_then(|()| stream.read_exact(&mut [0])))
            .map_err(|error| format!("the server has not taken the TCP connection: {error}"))?;
        }
        spin::tune(&stream, side != Side::TcpBlocking)?;
        Ok(stream)
    }

    /// Asks the server to start a side server, and returns its address.
    fn open(&mut self, request: SideRequest) -> Result<SocketAddr> {
        self.control.request(self.peer, OPEN_SIDE, request)?;
        self.control.wait_handled(self.peer)?;
        let mut address = self.address;
        address.set_port(self.control[self.side].take().ok_or("the server has opened no port")??);
        Ok(address)
    }

    /// Whether a datagram to a port other than the main one gets through, and back.
    pub(super) fn echoes_on_a_further_port(&mut self) -> Result<bool> {
        let RawUdp(socket) = &self.udp(Side::UdpRaw, 0)?;
        let tries = 8;
        socket.set_nonblocking(false)?;
        socket.set_read_timeout(Some(self.path.answer_timeout() / tries))?;
        Ok((0..tries).any(|_| socket.send(&[1]).and_then(|_| socket.recv(&mut [0])).is_ok()))
    }
}

/// An endpoint for one row. What it still has queued when it is dropped is abandoned.
pub struct Connection(Endpoint, Peer);

impl std::ops::Deref for Connection {
    type Target = Endpoint;

    #[inline]
    fn deref(&self) -> &Endpoint {
        &self.0
    }
}

impl std::ops::DerefMut for Connection {
    #[inline]
    fn deref_mut(&mut self) -> &mut Endpoint {
        &mut self.0
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.0.disconnect(self.1);
    }
}

/// A connected socket that tells its echo server when it is done.
pub struct RawUdp(pub UdpSocket);

impl Drop for RawUdp {
    fn drop(&mut self) {
        // If this is lost, the server times out.
        let _ = self.0.send(&[]);
    }
}
