//! The server that a benchmark runs against: what it can do, and which rows had to be skipped.

mod child;
mod connections;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use amcell::{Endpoint, Peer, State};
use serde_json::json;

use super::interrupt::{is_interrupted, show_progress};
use super::machine::Cpus;
use super::path::Path;
use super::report::{Circumstances, Skipped};
use super::rows::{Abilities, Row, Way};
use super::{Common, Format};
use crate::Result;
use crate::address::{bind_towards, resolve};
use crate::protocol::{ABOUT, About, ECHOED, GET_ABOUT, SIDE_PORT, SIDE_REFUSED};
use child::{OwnChild, spawn};
pub use connections::{Connection, RawUdp};

/// A server's reason for refusing a row is cut to this length.
const MAX_REASON_BYTES: usize = 200;
/// How long a benchmark may take by default. Its last turn and its disconnecting come on top.
const TIME: Duration = Duration::from_secs(14);

pub struct Server {
    /// Asks the server for side servers and CPU times. It comes before `child`, so that it is dropped
    /// while that can still hear it disconnect.
    control: Endpoint,
    peer: Peer,
    /// The answer to the latest request for a side server: its port, or why it was refused.
    side: State<Option<Result<u16, String>>>,
    /// What the server last said of itself.
    about: State<About>,
    options: Common,
    address: SocketAddr,
    pub path: Path,
    /// How long the baselines are to spin after a message, if that is longer than usual.
    pub spin_time: Duration,
    pub abilities: Abilities,
    /// Why no TCP connection can be made, once one has failed.
    tcp_failure: Option<String>,
    started: Instant,
    skipped: Vec<Skipped>,
    warnings: Vec<String>,
    cpus: Cpus,
    child: Option<OwnChild>,
}

impl Server {
    /// Connects to the chosen server, or starts one on another of the allowed CPUs.
    pub fn start(common: &Common) -> Result<Self> {
        let cpus = Cpus::allowed();
        let started = Instant::now();
        let (child, addresses) = match &common.to {
            Some(address) => (None, resolve(address)?),
            None if common.security.is_authenticated() => {
                return Err("a key or an identity is for a server that --to names".into());
            }
            None => spawn(cpus.of(1)).map(|(child, address)| (Some(child), vec![address]))?,
        };
        if let Some(interface) = &common.xdp {
            // The user has asked for this row, so a failure to attach is an error and not a skipped row.
            bind_towards(std::mem::take(common.builder()?.xdp(interface)), &addresses)?;
        }
        let mut builder = common.builder()?;
        let side = builder.state(None);
        let about = builder.state(About::default());
        builder.on_reply_with(SIDE_PORT, side, |side, _, port| *side = Some(Ok(port)));
        builder.on_reply_with(SIDE_REFUSED, side, |side, _, reason| {
            *side =
                Some(Err(reason[..reason.len().min(MAX_REASON_BYTES)].escape_ascii().to_string()))
        });
        builder.on_reply_with(ABOUT, about, |about, _, told| *about = told);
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
        // A server that --to names may be running on any CPU here, so we pin only beside our own.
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
            abilities: Abilities::default(),
            tcp_failure: None,
            started,
            skipped: Vec::new(),
            warnings: Vec::new(),
            cpus,
            child,
        };
        server.find_abilities()?;
        if common.xdp.is_some() && server.control[about].uses_xdp == 0 {
            server
                .warn("the server has no --xdp, so only this end of amcell-xdp uses AF_XDP".into());
        }
        Ok(server)
    }

    fn find_abilities(&mut self) -> Result {
        self.abilities.has_tcp_port = self.control[self.about].has_tcp_port != 0;
        self.abilities.is_protected =
            self.options.security.is_protected() || self.control.is_encrypted(self.peer);
        if !self.abilities.is_protected {
            self.abilities.has_further_ports =
                self.child.is_some() || self.echoes_on_a_further_port()?;
            // A server on loopback may be another user's, or be at the far end of a tunnel.
            let shared = self.is_on_loopback().then(|| self.connect(Way::SharedMemory, |_| ()));
            self.abilities.shares_memory =
                matches!(shared, Some(Ok((it, peer, ()))) if it.uses_shared_memory(peer));
        }
        Ok(())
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

    /// Asks how much CPU time the server has used.
    pub fn cpu_time(&mut self) -> Option<Duration> {
        self.control.request(self.peer, GET_ABOUT, ()).ok()?;
        self.control
            .wait()
            .on(self.peer)
            .timeout(self.path.answer_timeout())
            .until_handled()
            .ok()?;
        self.control.prepare_to_sleep().ok()?;
        Some(Duration::from_nanos(self.control[self.about].cpu_ns))
    }

    /// Whether `row` is worth trying. If the server cannot serve it, the report will say why.
    pub fn offers(&mut self, row: Row, size: usize) -> bool {
        if row == Row::Amcell(Way::Xdp) && self.options.xdp.is_none() {
            return false;
        }
        self.abilities.obstacle(row).inspect(|reason| self.skip(row, size, reason)).is_none()
    }

    /// Sets up a row that is on offer, by calling `open`. If that fails, the report will say why.
    pub fn set_up<T>(
        &mut self,
        row: Row,
        size: usize,
        open: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Option<T> {
        if is_interrupted() {
            return None;
        }
        open(self).inspect_err(|error| self.skip(row, size, &error.to_string())).ok()
    }

    /// Sets up a row if it is on offer.
    pub fn attempt<T>(
        &mut self,
        row: Row,
        size: usize,
        open: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Option<T> {
        if self.offers(row, size) { self.set_up(row, size, open) } else { None }
    }

    pub fn skip(&mut self, row: Row, size: usize, reason: &str) {
        self.skipped.push(Skipped { name: row.name(), size, reason: reason.into() });
    }

    pub fn warn(&mut self, warning: String) {
        self.warnings.push(warning);
    }

    /// Where the benchmark ran, for the report.
    pub fn describe(self) -> Circumstances {
        let machine = self.cpus.describe(json!({
            "server": self.address.to_string(),
            "own_server": self.child.is_some(),
            "pinned_to": self.child.as_ref().map(|_| [self.cpus.of(0), self.cpus.of(1)]),
            "keyed": self.abilities.is_protected,
            "encrypted": self.control.is_encrypted(self.peer),
        }));
        let mut path = self.path.describe(self.address);
        path["server_socket_buffer_bytes"] = json!(self.control[self.about].socket_buffer_bytes);
        Circumstances { machine, path, skipped: self.skipped, warnings: self.warnings }
    }
}
