//! The server that a benchmark runs against, and the connections to it.

use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use amcell::{Builder, Endpoint, Key, Peer, State};
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use super::Common;
use super::machine::Cpus;
use crate::options::{bind_towards, resolve};
use crate::protocol::{ECHO, ECHOED, OPEN_SIDE, SIDE_PORT, SIDE_REFUSED, Side, SideRequest};
use crate::{Result, spin};

/// A path with a shorter round trip is filled by a fixed window, and within a short turn.
const LONG_ROUND_TRIP: Duration = Duration::from_micros(500);

/// A way for amcell to reach the server. Each is a row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Udp,
    Keyed,
    Encrypted,
    SharedMemory,
}

pub struct Server {
    /// Asks for the baselines. It is dropped before the child, so that it can say goodbye.
    control: Endpoint,
    peer: Peer,
    side: State<Result<u16, String>>,
    options: Common,
    address: SocketAddr,
    pub shares_memory: bool,
    /// The round trip, if the path is a long one.
    pub long_round_trip: Option<Duration>,
    cpus: Cpus,
    child: Option<OwnChild>,
}

struct OwnChild(Child);

impl Drop for OwnChild {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Server {
    /// Connects to the chosen server, or starts one on another of the allowed CPUs.
    pub fn start(common: &Common) -> Result<Self> {
        let cpus = Cpus::allowed();
        let (child, addresses) = match &common.to {
            Some(address) => (None, resolve(address)?),
            None if common.security.is_authenticated() => {
                return Err("a key or an identity is for a server that --to names".into());
            }
            None => spawn(cpus.of(1)).map(|(child, address)| (Some(child), vec![address]))?,
        };
        let mut builder = common.builder()?;
        let side = builder.state(Err(String::new()));
        builder.on_reply_with(SIDE_PORT, side, |side, _, port| *side = Ok(port));
        builder.on_reply_with(SIDE_REFUSED, side, |side, _, why| {
            *side = Err(why.escape_ascii().to_string())
        });
        builder.on_reply(ECHOED, |_, _| {});
        let mut control = bind_towards(builder, &addresses)?;
        let peer = control.connect(&addresses[..])?;
        let address = control.peer_addr(peer).ok_or("the server has gone")?;
        // Another server may be on this machine, on any CPU, so only with our own is there a plan.
        if child.is_some() {
            cpus.pin(0);
        }
        let round_trip =
            if child.is_some() { Duration::ZERO } else { shortest_echo(&mut control, peer)? };
        let long_round_trip = Some(round_trip).filter(|&time| time >= LONG_ROUND_TRIP);
        let mut server = Self {
            control,
            peer,
            side,
            options: common.clone(),
            address,
            shares_memory: false,
            long_round_trip,
            cpus,
            child,
        };
        if server.offers_baselines() && server.is_on_loopback() {
            // It may be another user's, or at the far end of a tunnel.
            let (endpoint, peer, ()) = server.connect(Way::SharedMemory, |_| ())?;
            server.shares_memory = endpoint.uses_shared_memory(peer);
        }
        Ok(server)
    }

    pub fn is_on_loopback(&self) -> bool {
        self.address.ip().is_loopback()
    }

    pub fn offers_baselines(&self) -> bool {
        !self.options.security.is_authenticated()
    }

    /// Those of `wanted` that this server can be reached by, with the names of their rows.
    pub fn ways(&self, wanted: &[Way]) -> Vec<(Way, &'static str)> {
        let named = wanted.iter().map(|&way| match way {
            Way::Udp => Some((way, "amcell-udp")),
            Way::SharedMemory => Some((way, "amcell-shm")).filter(|_| self.shares_memory),
            Way::Keyed => Some((way, "amcell-udp-keyed")).filter(|_| self.offers_baselines()),
            Way::Encrypted => Some((way, "amcell-udp-encrypted")).filter(|_| {
                self.offers_baselines() && self.control.wire_format(self.peer) > Some(1)
            }),
        });
        named.flatten().collect()
    }

    /// Binds an endpoint with the handlers that `install` adds, and connects it.
    pub fn connect<T>(
        &mut self,
        way: Way,
        install: impl FnOnce(&mut Builder) -> T,
    ) -> Result<(Endpoint, Peer, T)> {
        let mut builder = self.options.builder()?;
        let installed = install(&mut builder);
        let address = match way {
            Way::Udp => self.address,
            Way::SharedMemory => {
                builder.shared_memory(true);
                self.open(Side::SharedMemory, 0, [0; 32])?
            }
            Way::Keyed | Way::Encrypted => {
                let key = std::array::from_fn(|index| index as u8);
                builder.key(Key::from_bytes(key)).encrypt(way == Way::Encrypted);
                self.open(Side::Keyed, 0, key)?
            }
        };
        let mut endpoint = bind_towards(builder, &[address])?;
        let peer = endpoint.connect(address)?;
        Ok((endpoint, peer, installed))
    }

    pub fn udp(&mut self, side: Side, message_bytes: usize) -> Result<RawUdp> {
        let address = self.open(side, message_bytes, [0; 32])?;
        let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
        socket.connect(&address.into())?;
        socket.set_nonblocking(true)?;
        Ok(RawUdp(socket.into()))
    }

    pub fn tcp(&mut self, side: Side, message_bytes: usize) -> Result<TcpStream> {
        let address = self.open(side, message_bytes, [0; 32])?;
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if side == Side::TcpSink && self.is_on_loopback() {
            socket.set_tcp_mss(spin::ETHERNET_MSS)?;
        }
        (socket.connect_timeout(&address.into(), spin::PATIENCE))
            .map_err(|error| format!("cannot reach the TCP baseline at {address}: {error}"))?;
        let stream = socket.into();
        spin::tune(&stream, side != Side::TcpBlocking)?;
        Ok(stream)
    }

    fn open(&mut self, side: Side, message_bytes: usize, key: [u8; 32]) -> Result<SocketAddr> {
        self.control.request(
            self.peer,
            OPEN_SIDE,
            SideRequest { side: side as u32, message_bytes: message_bytes as u32, key },
        )?;
        self.control.wait_handled(self.peer)?;
        let mut address = self.address;
        address.set_port(self.control[self.side].clone()?);
        Ok(address)
    }

    /// Where the benchmark ran, for the report.
    pub fn describe(&self) -> Value {
        self.cpus.describe(json!({
            "server": self.address.to_string(),
            "own_server": self.child.is_some(),
            "pinned_to": self.child.as_ref().map(|_| [self.cpus.of(0), self.cpus.of(1)]),
            "keyed": !self.offers_baselines(),
            "encrypted": self.control.is_encrypted(self.peer),
        }))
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

fn shortest_echo(endpoint: &mut Endpoint, peer: Peer) -> Result<Duration> {
    (0..5).try_fold(Duration::MAX, |shortest, _| {
        let started = endpoint.now();
        endpoint.request(peer, ECHO, &[])?;
        endpoint.wait_handled(peer)?;
        Ok(shortest.min(endpoint.now() - started))
    })
}

fn spawn(cpu: usize) -> Result<(OwnChild, SocketAddr)> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["serve", "--listen", "127.0.0.1:0", "--child-on", &cpu.to_string()]);
    let mut child = OwnChild(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
    let mut line = String::new();
    BufReader::new(child.0.stdout.take().ok_or("the server has no stdout")?)
        .read_line(&mut line)?;
    let address =
        line.trim().strip_prefix("listening on ").ok_or("the server did not start")?.parse()?;
    Ok((child, address))
}
