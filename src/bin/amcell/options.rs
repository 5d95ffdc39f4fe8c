//! Options that several commands share.

use std::fmt::Display;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use amcell::cell::VirtualCircuit;
use amcell::{Builder, Endpoint, Peer};

use crate::Result;
use crate::security::{Security, ServerKey};
use crate::values::seconds;

const DEFAULT_PORT: u16 = 5348;

#[derive(clap::Args)]
pub struct LinkOptions {
    #[command(flatten)]
    pub security: Security,
    /// Use a bare link: one cell per datagram, on these circuits, as in 1/100:2/200
    #[arg(long, value_name = "TX_VPI/TX_VCI:RX_VPI/RX_VCI", value_parser = circuits, conflicts_with_all = ["key_file", "encrypt", "identity"])]
    pub bare: Option<(VirtualCircuit, VirtualCircuit)>,
    /// Give up on a peer that is silent for this long, or "never" [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = peer_timeout)]
    pub peer_timeout: Option<PeerTimeout>,
    /// Keep a connection for this long after ICMP says that the peer's port is closed [default: 0.6, or 0.2 on loopback]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub icmp_grace: Option<Duration>,
    /// Send and receive through AF_XDP on this interface; needs root, and bypasses the firewall
    #[arg(long, value_name = "IFACE")]
    pub xdp: Option<String>,
}

#[derive(Clone, Copy)]
pub struct PeerTimeout(Option<Duration>);

impl LinkOptions {
    pub fn builder(&self) -> Result<Builder> {
        let mut builder = self.security.builder()?;
        if let Some((outgoing, incoming)) = self.bare {
            builder.bare(outgoing, incoming);
        }
        if let Some(PeerTimeout(timeout)) = self.peer_timeout {
            builder.peer_timeout(timeout);
        }
        if let Some(grace) = self.icmp_grace {
            builder.icmp_grace(grace);
        }
        if let Some(interface) = &self.xdp {
            builder.xdp(interface);
        }
        Ok(builder)
    }
}

/// How a command reaches a server.
#[derive(clap::Args)]
pub struct ClientOptions {
    /// The server, as HOST:PORT, or HOST for port 5348
    #[arg(value_name = "ADDR")]
    pub server: String,
    /// Send from this address instead of a free port
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    #[command(flatten)]
    link: LinkOptions,
    #[command(flatten)]
    server_key: ServerKey,
}

impl ClientOptions {
    pub fn builder(&self) -> Result<Builder> {
        self.server_key.apply(&self.link.security, self.link.builder()?)
    }

    pub fn connect(&self, mut builder: Builder) -> Result<(Endpoint, Peer)> {
        let server = resolve(&self.server)?;
        let mut endpoint = match &self.listen {
            Some(address) => match port_alone(address) {
                Some(port) if !server.iter().all(|it| it.ip().is_loopback()) => builder.bind(
                    &[resolve(&format!("[::]:{port}"))?, resolve(&format!("0.0.0.0:{port}"))?]
                        .concat()[..],
                )?,
                _ => builder.bind(&resolve(address)?[..])?,
            },
            None => bind_towards(builder, &server)?,
        };
        let peer = endpoint.connect(&server[..])?;
        Ok((endpoint, peer))
    }
}

/// Binds a free port, and keeps it off the network if the server is on loopback.
pub fn bind_towards(mut builder: Builder, server: &[SocketAddr]) -> amcell::Result<Endpoint> {
    match server {
        [only] if only.ip().is_loopback() => builder.bind((only.ip(), 0)),
        _ => builder.bind_any(),
    }
}

/// The digits of `PORT` or `:PORT`. The resolver would take the first for an IPv4 address.
fn port_alone(text: &str) -> Option<&str> {
    let digits = text.strip_prefix(':').unwrap_or(text);
    Some(digits).filter(|it| !it.is_empty() && it.bytes().all(|byte| byte.is_ascii_digit()))
}

/// Resolves `HOST:PORT`, `HOST` with the default port, or `PORT` on loopback. An IPv6 address can name
/// its interface, as in `[fe80::1%eth0]:5348`.
pub fn resolve(text: &str) -> Result<Vec<SocketAddr>> {
    if let Some(port) = port_alone(text) {
        return resolve(&format!("127.0.0.1:{port}"));
    }
    let bracketed = text.strip_prefix('[').and_then(|rest| rest.split_once(']'));
    let is_ip = |host: &str| host.split('%').next().is_some_and(|ip| ip.parse::<IpAddr>().is_ok());
    let (host, port) = match bracketed {
        Some((host, "")) => (host, None),
        Some((host, rest)) => (host, Some(rest.strip_prefix(':').unwrap_or_default())),
        // An interface's name has no colon, so one after it starts the port.
        None if is_ip(text) && text.rfind('%').is_none_or(|at| !text[at..].contains(':')) => {
            (text, None)
        }
        None => text.rsplit_once(':').map_or((text, None), |(host, port)| (host, Some(port))),
    };
    let failure =
        |why: &dyn Display| format!("cannot resolve {text:?} ({why}); expected HOST:PORT");
    let port = port.map_or(Ok(DEFAULT_PORT), str::parse).map_err(|_| failure(&"invalid port"))?;
    let hint = if host.contains('%') { "; is there such an interface?" } else { "" };
    let addresses = (host, port).to_socket_addrs();
    Ok(addresses.map_err(|error| failure(&format_args!("{error}{hint}")))?.collect())
}

fn circuits(text: &str) -> Result<(VirtualCircuit, VirtualCircuit), String> {
    let circuit = |text: &str| {
        let (vpi, vci) = text.split_once('/')?;
        Some(VirtualCircuit::new(vpi.trim().parse().ok()?, vci.trim().parse().ok()?))
    };
    (text.split_once(':').and_then(|(outgoing, incoming)| circuit(outgoing).zip(circuit(incoming))))
        .ok_or_else(|| {
            "expected two circuits, as in 1/100:2/200, with VPIs to 255 and VCIs from 32 to 65535"
                .into()
        })
}

fn peer_timeout(text: &str) -> Result<PeerTimeout, String> {
    Ok(PeerTimeout(if text == "never" { None } else { Some(seconds(text)?) }))
}
