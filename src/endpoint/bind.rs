//! Making an endpoint out of a builder.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::Arc;

use super::builder::DEFAULT_PEER_TIMEOUT;
use super::builder::{BASE_WINDOW_CELLS, Builder};
use super::context::Context;
use super::dial::Dialer;
use super::dispatch::{Admitter, Dispatcher, Reassembler, ReplyBudget};
use super::error::Result;
use super::outgoing::Answers;
use super::peers::Peers;
use super::sharing::new_door;
use super::{Endpoint, resolve};
use crate::io::{Port, Transport, Udp, on_host};
use crate::logging;
use crate::pool::Pool;
use crate::proto::{Config, Member, Protocol};
use crate::runtime::{Engine, Host, Idler, SharedEngine, System};
use crate::sim::Network;
use crate::time::nanos;
use crate::wire::Framing;
use crate::wire::cell::CELL_BYTES;

impl Builder {
    /// Binds a UDP socket at the first of the given addresses that works. Port 0 picks a free
    /// port, and `[::]` serves IPv4 as well.
    ///
    /// # Errors
    /// [`Error::Config`](crate::Error::Config) for a bad setting, two handlers with one ID or a spent builder, and
    /// [`Error::Io`](crate::Error::Io) if no address can be bound, or the system refuses a thread or AF_XDP. After that the
    /// builder can try again.
    pub fn bind(&mut self, address: impl ToSocketAddrs) -> Result<Endpoint> {
        if let Some((network, _)) = self.simulation.take() {
            return self.bind_simulated(&network, address);
        }
        let udp = self.bind_udp(address)?;
        self.assemble_alone(udp, self.accepts_connections.unwrap_or(true))
    }

    /// Takes a socket that is bound already, such as one from systemd. Its owner can keep it open from one
    /// server to the next, and what arrives between the two then waits in it. Only one server at a time may
    /// use the socket.
    ///
    /// # Errors
    /// As for [`bind`](Self::bind), and [`Error::Io`](crate::Error::Io) if it is no UDP socket, is not bound or
    /// is connected.
    pub fn bind_socket(&mut self, socket: UdpSocket) -> Result<Endpoint> {
        self.validate()?;
        let udp = self.add_xdp(Udp::bind(Port::Socket(socket), self.receive_buffer_bytes)?)?;
        self.assemble_alone(udp, self.accepts_connections.unwrap_or(true))
    }

    /// Makes an endpoint that is in no group.
    fn assemble_alone(&mut self, udp: Udp, accepts: bool) -> Result<Endpoint> {
        let door = if accepts { new_door()? } else { 0 };
        self.assemble_on_host(udp, door, Arc::new(System::new()), None, accepts)
    }

    /// Binds a free port on every address, IPv4 and IPv6, as a client wants. Nobody can connect to
    /// that port, unless the builder [accepts connections](Self::accept_connections).
    ///
    /// # Errors
    /// As for [`bind`](Self::bind).
    pub fn bind_any(&mut self) -> Result<Endpoint> {
        let accepts = self.accepts_connections.unwrap_or(self.clients.is_some());
        if let Some((network, host)) = self.simulation.take() {
            return self.accept_connections(accepts).bind_simulated(&network, (host, 0));
        }
        let any = [Ipv6Addr::UNSPECIFIED.into(), IpAddr::from(Ipv4Addr::UNSPECIFIED)];
        let mut udp = self.bind_udp(&any.map(|ip| SocketAddr::new(ip, 0))[..])?;
        udp.is_movable = !accepts && self.xdp.is_none();
        self.assemble_alone(udp, accepts)
    }

    fn bind_udp(&self, address: impl ToSocketAddrs) -> Result<Udp> {
        self.validate()?;
        let bind = |address| Udp::bind(Port::Address(address), self.receive_buffer_bytes);
        self.add_xdp(bind_first(address, bind)?)
    }

    #[cfg_attr(not(feature = "xdp"), expect(unused_mut))]
    fn add_xdp(&self, mut udp: Udp) -> Result<Udp> {
        #[cfg(feature = "xdp")]
        self.xdp.iter().try_for_each(|interface| udp.use_xdp(interface))?;
        Ok(udp)
    }

    /// Binds any address on a [simulated network](crate::sim).
    ///
    /// # Errors
    /// As for [`bind`](Self::bind).
    pub fn bind_simulated(
        &mut self,
        network: &Network,
        address: impl ToSocketAddrs,
    ) -> Result<Endpoint> {
        self.validate()?;
        let transport = bind_first(address, |address| network.bind(address))?;
        if !cfg!(feature = "encryption") {
            // Nothing leaves the process, so a test needs no feature that its program may lack.
            self.security.encrypts.get_or_insert(false);
        }
        self.assemble(transport, 0, network.host(), None, self.accepts_connections.unwrap_or(true))
    }

    /// Has `bind` and `bind_any` use a `host` of a simulated network. It is for amcell's own tests of async
    /// calls, which must keep tokio's clock in step with the network's.
    #[doc(hidden)]
    pub fn simulate(&mut self, network: Arc<Network>, host: IpAddr) -> &mut Self {
        self.simulation = Some((network, host));
        self
    }

    fn spend(&mut self) -> Self {
        let mistake = Some("this builder has made its endpoint; use a new one for each".into());
        std::mem::replace(self, Self { mistake, ..Self::default() })
    }

    /// As [`Self::assemble`], with shared memory around `udp` if that is allowed.
    pub(super) fn assemble_on_host(
        &mut self,
        udp: Udp,
        door: u64,
        host: Arc<dyn Host>,
        member: Option<Member>,
        accepts: bool,
    ) -> Result<Endpoint> {
        let sharing = self.sharing(door)?;
        let door = sharing.map_or(0, |sharing| sharing.door);
        self.assemble(on_host(udp, sharing), door, host, member, accepts)
    }

    /// Makes the endpoint. The builder is spent only once nothing can fail any more.
    fn assemble(
        &mut self,
        transport: Box<dyn Transport>,
        door: u64,
        host: Arc<dyn Host>,
        member: Option<Member>,
        accepts: bool,
    ) -> Result<Endpoint> {
        let is_in_group = member.is_some();
        let window_cells =
            self.window_cells.map_or([BASE_WINDOW_CELLS, usize::MAX], |cells| [cells; 2]);
        let config = Config {
            framing: self
                .bare
                .map_or(Framing::Framed, |(outgoing, incoming)| Framing::bare(outgoing, incoming)),
            key: self.security.key.clone(),
            identity: self.security.identity.clone(),
            clients: self.clients.clone(),
            policy: self.policy(transport.local_addr().ip())?,
            epoch_bits: self.security.epoch_bits,
            member,
            door,
            accepts_connections: accepts,
            window_cells,
            buffer_bytes: transport.buffer_bytes(),
            budget_cells: self.window_budget_bytes / CELL_BYTES,
            max_carried_cells: (self.max_datagram_bytes / CELL_BYTES - 1)
                .min(transport.max_carried_cells()),
            icmp_grace: self.icmp_grace.map(nanos),
            max_message_bytes: self.max_message_bytes as u32,
            max_peers: self.max_peers + self.extra_peers,
            extra_peers: self.extra_peers,
            peer_timeout: self.peer_timeout.unwrap_or(Some(DEFAULT_PEER_TIMEOUT)).map(nanos),
            outlasts_stops: self.outlasts_stops && self.peer_timeout.is_none(),
            has_fast_path: self.has_fast_path,
        };
        let source = Arc::clone(&host);
        let clock = host.clock();
        let pool = Pool::default();
        let protocol = Protocol::new(config, Box::new(move || source.random()))
            .ok_or_else(|| io::Error::other("the system gives no random numbers"))?;
        let engine = Engine::new(protocol, transport, clock.clone());
        let waker = engine.waker();
        let stops = Arc::clone(&engine.stops);
        let engine = SharedEngine::new(engine, pool.clone(), host)?;
        logging::flush();

        let spent = self.spend();
        let Self { max_message_bytes, post_queue_cells, close_timeout, .. } = spent;
        let idler = Idler::new(spent.waiting, &clock);
        let peers = Peers::new(pool.clone(), spent.max_peers + spent.extra_peers, window_cells[0]);
        let answers = Answers::new(pool.clone());
        let admitter =
            spent.clients.map(|clients| Admitter { watch: clients.watch(waker.clone()), clients });
        let replies = ReplyBudget::new(spent.reply_budget_bytes, waker.clone());
        let dialer = Dialer {
            engine: engine.clone(),
            is_in_group,
            security: spent.security,
            shares_memory: spent.shared_memory,
            server_key: spent.server_key,
            max_message_bytes,
        };
        let context =
            Context::new(dialer, spent.states, peers, answers, stops, waker, post_queue_cells);
        let max_total_bytes =
            spent.max_reassembly_bytes.unwrap_or((2 * max_message_bytes).max(256 << 20));
        let reassembler = Reassembler::new(max_message_bytes, max_total_bytes, pool);
        let dispatcher = Dispatcher::new(context, spent.handlers, reassembler, replies, admitter);
        Ok(Endpoint { engine, dispatcher, idler, close_timeout, has_left: false })
    }
}

/// What `bind` gives for the first of the addresses for which it works, or else the last error.
pub(super) fn bind_first<T>(
    address: impl ToSocketAddrs,
    mut bind: impl FnMut(SocketAddr) -> io::Result<T>,
) -> io::Result<T> {
    let mut failure = io::ErrorKind::AddrNotAvailable.into();
    for address in resolve(address)? {
        failure = match bind(address) {
            Ok(bound) => return Ok(bound),
            Err(error) => io::Error::new(error.kind(), format!("cannot bind {address}: {error}")),
        };
    }
    Err(failure)
}
