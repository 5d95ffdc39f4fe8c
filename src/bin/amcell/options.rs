//! Options that several commands share.

use std::net::SocketAddr;
use std::time::Duration;

use amcell::cell::VirtualCircuit;
use amcell::{Builder, Endpoint, Peer};

use crate::Result;
use crate::address::{bind_towards, port_alone, resolve};
use crate::security::{Security, ServerKey};
use crate::values::{circuits, seconds};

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

    pub fn connect(&self, builder: Builder) -> Result<(Endpoint, Peer)> {
        let (mut endpoint, server) = self.bind(builder)?;
        let peer = endpoint.connect(&server[..])?;
        Ok((endpoint, peer))
    }

    /// An endpoint that can reach the server, and the server's addresses.
    pub fn bind(&self, mut builder: Builder) -> Result<(Endpoint, Vec<SocketAddr>)> {
        let server = resolve(&self.server)?;
        builder.accept_connections(false);
        let endpoint = match &self.listen {
            // A port alone means loopback, from which a server on another host cannot be reached.
            Some(address) => match port_alone(address) {
                Some(port) if !server.iter().all(|it| it.ip().is_loopback()) => builder.bind(
                    &[resolve(&format!("[::]:{port}"))?, resolve(&format!("0.0.0.0:{port}"))?]
                        .concat()[..],
                )?,
                _ => builder.bind(&resolve(address)?[..])?,
            },
            None => bind_towards(builder, &server)?,
        };
        Ok((endpoint, server))
    }
}

fn peer_timeout(text: &str) -> Result<PeerTimeout, String> {
    Ok(PeerTimeout(if text == "never" { None } else { Some(seconds(text)?) }))
}
