//! Addresses as people type them on a command line.

use std::fmt::Display;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use amcell::{Builder, Endpoint};

use crate::Result;

const DEFAULT_PORT: u16 = 5348;

/// Binds a free port, and keeps it off the network if the server is on loopback.
pub fn bind_towards(mut builder: Builder, server: &[SocketAddr]) -> amcell::Result<Endpoint> {
    builder.accept_connections(false);
    match server {
        [only] if only.ip().is_loopback() => builder.bind((only.ip(), 0)),
        _ => builder.bind_any(),
    }
}

/// The digits of `PORT` or `:PORT`. The system's resolver would take `PORT` for an IPv4 address.
pub fn port_alone(text: &str) -> Option<&str> {
    let digits = text.strip_prefix(':').unwrap_or(text);
    Some(digits).filter(|it| !it.is_empty() && it.bytes().all(|byte| byte.is_ascii_digit()))
}

/// Splits `HOST:PORT`, `HOST` with the default port, or `PORT` on loopback. An IPv6 address can name
/// its interface, as in `[fe80::1%eth0]:5348`. Gives `None` if the port is invalid.
pub fn host_and_port(text: &str) -> Option<(&str, u16)> {
    if let Some(port) = port_alone(text) {
        return Some(("127.0.0.1", port.parse().ok()?));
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
    Some((host, port.map_or(Ok(DEFAULT_PORT), str::parse).ok()?))
}

pub fn resolve(text: &str) -> Result<Vec<SocketAddr>> {
    let failure =
        |why: &dyn Display| format!("cannot resolve {text:?} ({why}); expected HOST:PORT");
    let (host, port) = host_and_port(text).ok_or_else(|| failure(&"invalid port"))?;
    let hint = if host.contains('%') { "; is there such an interface?" } else { "" };
    let addresses = (host, port).to_socket_addrs();
    Ok(addresses.map_err(|error| failure(&format_args!("{error}{hint}")))?.collect())
}
