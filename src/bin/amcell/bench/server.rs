//! The server that a benchmark runs against, and the connections to it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use amcell::{Builder, Endpoint, Key, Peer, State};
use serde_json::json;
use socket2::{Domain, Socket, Type};

use super::interrupt::{is_interrupted, show_progress};
use super::machine::Cpus;
use super::path::Path;
use super::report::{Circumstances, Skipped};
use super::{Common, Format};
use crate::options::{bind_towards, resolve};
use crate::protocol::{
    ABOUT, About, ECHOED, GET_ABOUT, OPEN_SIDE, SIDE_PORT, SIDE_REFUSED, Side, SideRequest,
};
use crate::{Result, spin};

/// What a benchmark takes at most by default, but for its last turn and its goodbyes.
const TIME: Duration = Duration::from_secs(14);
/// Time for a connection whose first packet is lost.
const CONNECTING_TIME: Duration = Duration::from_millis(1500);

/// A way for amcell to reach the server. Each is a row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Udp,
    Xdp,
    Keyed,
    Encrypted,
    SharedMemory,
}

impl Way {
    pub fn name(self) -> &'static str {
        match self {
            Self::Udp => "amcell-udp",
            Self::Xdp => "amcell-xdp",
            Self::Keyed => "amcell-udp-keyed",
            Self::Encrypted => "amcell-udp-encrypted",
            Self::SharedMemory => "amcell-shm",
        }
    }
}

pub struct Server {
    /// Asks for the baselines. It is dropped before the child, so that it can say goodbye.
    control: Endpoint,
    peer: Peer,
    side: State<Result<u16, String>>,
    /// A server of the first release tells none of this.
    about: State<Option<About>>,
    options: Common,
    address: SocketAddr,
    pub path: Path,
    /// How long the baselines are to spin after a message, if that is longer than usual.
    pub spin_time: Duration,
    shares_memory: bool,
    has_further_ports: bool,
    /// Why no TCP connection can be made, once one has failed.
    tcp_failure: Option<String>,
    started: Instant,
    skipped: Vec<Skipped>,
    warnings: Vec<String>,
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
        let (cpus, started) = (Cpus::allowed(), Instant::now());
        let (child, addresses) = match &common.to {
            Some(address) => (None, resolve(address)?),
            None if common.security.is_authenticated() => {
                return Err("a key or an identity is for a server that --to names".into());
            }
            None => spawn(cpus.of(1)).map(|(child, address)| (Some(child), vec![address]))?,
        };
        if let Some(interface) = &common.xdp {
            // A row that was asked for by name is not just skipped.
            bind_towards(std::mem::take(common.builder()?.xdp(interface)), &addresses)?;
        }
        let mut builder = common.builder()?;
        let (side, about) = (builder.state(Err(String::new())), builder.state(None));
        builder.on_reply_with(SIDE_PORT, side, |side, _, port| *side = Ok(port));
        builder.on_reply_with(SIDE_REFUSED, side, |side, _, why| {
            *side = Err(why.escape_ascii().to_string())
        });
        builder.on_reply_with(ABOUT, about, |about, _, told| *about = Some(told));
        builder.on_reply(ECHOED, |_, _| {}).on_returned(|_, _| {});
        show_progress("connecting");
        let mut control = bind_towards(builder, &addresses)?;
        let peer = control.start_connect(&addresses[..])?;
        let asked = control.try_request(peer, GET_ABOUT, ());
        (asked.and_then(|()| control.wait().on(peer).timeout(TIME * 2 / 3).until_handled()))
            .and_then(|()| control.check_peer(peer))
            .map_err(|error| match error {
                amcell::Error::TimedOut => {
                    format!("no answer from {}; is its UDP port open?", addresses[0])
                }
                amcell::Error::Disconnected { cause, .. } => {
                    format!("cannot connect to {}: {cause}", addresses[0])
                }
                error => error.to_string(),
            })?;
        let address = control.peer_addr(peer).ok_or("the server has gone")?;
        let mut path = Path::probe(&mut control, peer)?;
        // Another server may be on this machine, on any CPU, so only with our own is there a plan.
        if child.is_some() {
            cpus.pin(0);
            path.is_quick = true;
        }
        let mut server = Self {
            control,
            peer,
            side,
            about,
            options: common.clone(),
            address,
            path,
            spin_time: Duration::ZERO,
            shares_memory: false,
            has_further_ports: true,
            tcp_failure: None,
            started,
            skipped: Vec::new(),
            warnings: Vec::new(),
            cpus,
            child,
        };
        if server.offers_baselines() {
            server.has_further_ports =
                server.child.is_some() || server.echoes_on_a_further_port()?;
            // It may be another user's, or at the far end of a tunnel.
            let shared = server.is_on_loopback().then(|| server.connect(Way::SharedMemory, |_| ()));
            server.shares_memory =
                matches!(shared, Some(Ok((it, peer, ()))) if it.uses_shared_memory(peer));
        }
        if common.xdp.is_some() && server.about().is_none_or(|about| about.uses_xdp == 0) {
            server
                .warn("the server has no --xdp, so only this end of amcell-xdp uses AF_XDP".into());
        }
        Ok(server)
    }

    fn echoes_on_a_further_port(&mut self) -> Result<bool> {
        let (RawUdp(socket), tries) = (&self.udp(Side::UdpRaw, 0)?, 8);
        socket.set_nonblocking(false)?;
        socket.set_read_timeout(Some(self.path.patience() / tries))?;
        Ok((0..tries).any(|_| socket.send(&[1]).and_then(|_| socket.recv(&mut [0])).is_ok()))
    }

    pub fn format(&self) -> &Format {
        &self.options.format
    }

    pub fn time_left(&self) -> Duration {
        TIME.saturating_sub(self.started.elapsed())
    }

    pub fn is_on_loopback(&self) -> bool {
        self.address.ip().is_loopback()
    }

    fn offers_baselines(&self) -> bool {
        !self.options.security.is_authenticated()
    }

    pub fn about(&self) -> Option<About> {
        self.control[self.about]
    }

    pub fn cpu_time(&mut self) -> Option<Duration> {
        self.about()?;
        self.control.request(self.peer, GET_ABOUT, ()).ok()?;
        self.control.wait().on(self.peer).timeout(self.path.patience()).until_handled().ok()?;
        self.control.prepare_to_sleep().ok()?;
        self.about().map(|about| Duration::from_nanos(about.cpu_nanos))
    }

    /// Whether the server's own port takes TCP too.
    fn has_tcp_port(&self) -> bool {
        self.about().is_some_and(|about| about.has_tcp_port != 0)
    }

    /// Whether the row `name` is worth trying. If it is not, the report will say why.
    pub fn offers(&mut self, name: &'static str, size: usize) -> bool {
        let is_current = self.about().is_some();
        let why = match name {
            "amcell-xdp" => return self.options.xdp.is_some(),
            "amcell-udp" | "amcell-udp-blocking" | "amcell-rpc" => return true,
            _ if !self.offers_baselines() => {
                "a server with a key or an identity offers no baselines"
            }
            "amcell-shm" | "shm-raw" if !self.shares_memory => {
                "the server shares no memory with this process"
            }
            "amcell-udp-encrypted" | "amcell-udp-loaded" if !is_current => {
                "the server is of the first release"
            }
            "amcell-shm" | "amcell-udp-loaded" => return true,
            _ if self.has_further_ports || name.starts_with("tcp") && self.has_tcp_port() => {
                return true;
            }
            _ => "it needs a further port of the server's, and a firewall seems to close those",
        };
        self.skip(name, size, why);
        false
    }

    /// What `open` gives for a row. If that fails, the report will say why.
    pub fn attempt<T>(
        &mut self,
        name: &'static str,
        size: usize,
        open: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Option<T> {
        (!is_interrupted() && self.offers(name, size)).then_some(())?;
        open(self).inspect_err(|error| self.skip(name, size, &error.to_string())).ok()
    }

    pub fn skip(&mut self, name: &'static str, size: usize, why: &str) {
        self.skipped.push(Skipped { name, size, why: why.into() });
    }

    pub fn warn(&mut self, warning: String) {
        self.warnings.push(warning);
    }

    /// Binds an endpoint with the handlers that `install` adds, and connects it.
    pub fn connect<T>(
        &mut self,
        way: Way,
        install: impl FnOnce(&mut Builder) -> T,
    ) -> Result<(Connection, Peer, T)> {
        let mut builder = self.options.builder()?;
        let installed = install(&mut builder);
        let address = match way {
            Way::Udp => self.address,
            Way::Xdp => {
                builder.xdp(self.options.xdp.as_deref().unwrap_or_default());
                self.address
            }
            Way::SharedMemory => {
                builder.shared_memory(true);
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
        (endpoint.wait().on(peer).timeout(CONNECTING_TIME + self.path.patience()))
            .until(|context| context.wire_format(peer).is_some())
            .map_err(|error| format!("cannot connect to {address}: {error}"))?;
        Ok((Connection(endpoint, peer), peer, installed))
    }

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
        let has_tcp_port = self.has_tcp_port();
        let address = if has_tcp_port { self.address } else { self.open(request)? };
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if side == Side::TcpSink && self.is_on_loopback() {
            socket.set_tcp_mss(spin::ETHERNET_MSS)?;
        }
        // What is still queued at the end of a row must not hold up the next.
        socket.set_linger(Some(Duration::ZERO))?;
        let patience = CONNECTING_TIME + self.path.patience();
        if let Err(error) = socket.connect_timeout(&address.into(), patience) {
            let why = format!("cannot reach {address} by TCP: {error}");
            return Err(self.tcp_failure.insert(why).clone().into());
        }
        let mut stream = TcpStream::from(socket);
        if has_tcp_port {
            stream.set_read_timeout(Some(patience))?;
            (stream
                .write_all(bytemuck::bytes_of(&request))
                .and_then(|()| stream.read_exact(&mut [0])))
            .map_err(|error| format!("the server has not taken the TCP connection: {error}"))?;
        }
        spin::tune(&stream, side != Side::TcpBlocking)?;
        Ok(stream)
    }

    fn open(&mut self, request: SideRequest) -> Result<SocketAddr> {
        self.control.request(self.peer, OPEN_SIDE, request)?;
        self.control.wait_handled(self.peer)?;
        let mut address = self.address;
        address.set_port(self.control[self.side].clone()?);
        Ok(address)
    }

    /// Where the benchmark ran, for the report.
    pub fn describe(self) -> Circumstances {
        let machine = self.cpus.describe(json!({
            "server": self.address.to_string(),
            "own_server": self.child.is_some(),
            "pinned_to": self.child.as_ref().map(|_| [self.cpus.of(0), self.cpus.of(1)]),
            "keyed": !self.offers_baselines(),
            "encrypted": self.control.is_encrypted(self.peer),
        }));
        let mut path = self.path.describe(self.address);
        path["server_socket_buffer_bytes"] = json!(self.about().map(|it| it.socket_buffer_bytes));
        Circumstances { machine, path, skipped: self.skipped, warnings: self.warnings }
    }
}

/// An endpoint for one row. What it has queued at the end is abandoned.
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

fn spawn(cpu: usize) -> Result<(OwnChild, SocketAddr)> {
    let mut command = Command::new(std::env::current_exe()?);
    // Ctrl-C must not reach it, or the last turn would wait for it in vain.
    command
        .args(["serve", "--listen", "127.0.0.1:0", "--child-on", &cpu.to_string()])
        .process_group(0);
    let mut child = OwnChild(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
    let mut line = String::new();
    BufReader::new(child.0.stdout.take().ok_or("the server has no stdout")?)
        .read_line(&mut line)?;
    let address =
        line.trim().strip_prefix("listening on ").ok_or("the server did not start")?.parse()?;
    Ok((child, address))
}
