//! Settings, and binding an endpoint.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, io};

use super::assembly::Workshop;
use super::context::Context;
use super::deliver::Dispatcher;
use super::engine::Engine;
use super::error::{Error, Result};
use super::idle::{Idler, Waiting};
use super::state::States;
use super::table::Handlers;
use super::{Endpoint, resolve};
use crate::cell::{PAYLOAD_BYTES, VirtualCircuit};
use crate::circuit::{INITIAL_CREDIT, MAX_WINDOW};
use crate::link::{Framing, Gate, Key};
use crate::switchboard::{Limits, Switchboard};
use crate::time::nanos;
use crate::transport::sim::Network;
use crate::transport::{Transport, Udp, lock, on_host};

const MAX_MESSAGE_BYTES: usize = 1 << 30;
/// A busy peer is spoken for every 25 ms, so a much shorter timeout would condemn it.
const MIN_PEER_TIMEOUT: Duration = Duration::from_millis(200);

/// Collects an endpoint's state, handlers and settings. Mistakes are reported by `bind`.
///
/// Calls can be chained, binding included. A builder makes one endpoint, and is then spent.
#[must_use = "a builder does nothing before it is bound"]
pub struct Builder {
    pub(super) states: States,
    pub(super) handlers: Handlers,
    pub(super) mistake: Option<String>,
    key: Option<Key>,
    bare: Option<(VirtualCircuit, VirtualCircuit)>,
    shared_memory: bool,
    waiting: Waiting,
    window_cells: usize,
    post_queue_cells: usize,
    max_message_bytes: usize,
    max_reassembly_bytes: Option<usize>,
    max_peers: usize,
    receive_buffer_bytes: usize,
    peer_timeout: Option<Duration>,
    close_timeout: Duration,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            states: States::new(),
            handlers: Handlers::default(),
            mistake: None,
            key: None,
            bare: None,
            shared_memory: false,
            waiting: Waiting::default(),
            window_cells: MAX_WINDOW,
            post_queue_cells: 1 << 16,
            max_message_bytes: 16 << 20,
            max_reassembly_bytes: None,
            max_peers: 1 << 14,
            receive_buffer_bytes: 4 << 20,
            peer_timeout: Some(Duration::from_secs(30)),
            close_timeout: Duration::from_secs(10),
        }
    }
}

impl Builder {
    /// Authenticates set-up and every datagram with a key that the peers share. Payloads are
    /// **not encrypted**.
    pub fn key(&mut self, key: Key) -> &mut Self {
        self.key = Some(key);
        self
    }

    /// Uses SSAM's own wire: one cell to a datagram, sent on `outgoing` and expected on
    /// `incoming`. It is for paths that keep order, such as ATM switches, and takes no key.
    pub fn bare(&mut self, outgoing: VirtualCircuit, incoming: VirtualCircuit) -> &mut Self {
        self.bare = Some((outgoing, incoming));
        self
    }

    /// Whether to use shared memory in place of UDP with endpoints that are called at a loopback
    /// address, belong to the same user, and have this set too. It is off by default, and has no
    /// effect outside Linux. A [`Job`](crate::job::Job) decides for itself.
    pub fn shared_memory(&mut self, allowed: bool) -> &mut Self {
        self.shared_memory = allowed;
        self
    }

    /// Whether waits spin or sleep. The default is [`Waiting::SpinThenSleep`].
    pub fn waiting(&mut self, waiting: Waiting) -> &mut Self {
        self.waiting = waiting;
        self
    }

    /// How many cells may be unconfirmed, or waiting for their handlers, in each lane of each
    /// peer: 16 to 4,096, which is the default.
    pub fn window_cells(&mut self, cells: usize) -> &mut Self {
        self.window_cells = cells;
        self
    }

    /// How many cells [`Context::post`] may queue for one peer beyond its window. The default is
    /// 65,536.
    pub fn post_queue_cells(&mut self, cells: usize) -> &mut Self {
        self.post_queue_cells = cells;
        self
    }

    /// The longest message to send or accept: 40 bytes to 1 GiB. The default is 16 MiB.
    pub fn max_message_bytes(&mut self, bytes: usize) -> &mut Self {
        self.max_message_bytes = bytes;
        self
    }

    /// How many bytes of partly received messages to hold, for all peers together. The default
    /// is 256 MiB, or two of the longest messages if that is more.
    pub fn max_reassembly_bytes(&mut self, bytes: usize) -> &mut Self {
        self.max_reassembly_bytes = Some(bytes);
        self
    }

    /// How many connections to have at once. The default is 16,384.
    pub fn max_peers(&mut self, peers: usize) -> &mut Self {
        self.max_peers = peers;
        self
    }

    /// The socket receive buffer to ask for, 4 MiB by default. The system may give less, and
    /// senders are paced to fit what it gives.
    pub fn receive_buffer_bytes(&mut self, bytes: usize) -> &mut Self {
        self.receive_buffer_bytes = bytes;
        self
    }

    /// How long a peer may be silent before it is given up: at least 200 ms, 30 s by default, or
    /// `None` for never, which suits a debugger. A peer that is only busy is not silent.
    pub fn peer_timeout(&mut self, timeout: Option<Duration>) -> &mut Self {
        self.peer_timeout = timeout;
        self
    }

    /// How long [`Endpoint::close`] waits for the peer. The default is 10 s.
    pub fn close_timeout(&mut self, timeout: Duration) -> &mut Self {
        self.close_timeout = timeout;
        self
    }

    /// Binds a UDP socket at the first of the given addresses that works. Port 0 picks a free
    /// port, and `[::]` serves IPv4 as well.
    ///
    /// # Errors
    /// [`Error::Config`] for a bad setting, two handlers with one ID or a spent builder, and
    /// [`Error::Io`] if no address can be bound. After that the builder can try another.
    pub fn bind(&mut self, address: impl ToSocketAddrs) -> Result<Endpoint> {
        self.validate()?;
        let mut failure = None;
        for address in resolve(address)? {
            match Udp::bind(address, self.receive_buffer_bytes.min(1 << 30)) {
                Ok(udp) => {
                    let transport = on_host(udp, self.shared_memory);
                    return self.spend().assemble(transport);
                }
                Err(error) => failure = Some(cannot_bind(address, &error)),
            }
        }
        Err(failure.unwrap_or_else(|| io::ErrorKind::AddrNotAvailable.into()).into())
    }

    /// Binds a free port on every address, IPv4 and IPv6, as a client wants. Others can connect
    /// to that port too, unless there is a [`key`](Self::key).
    ///
    /// # Errors
    /// As for [`bind`](Self::bind).
    pub fn bind_any(&mut self) -> Result<Endpoint> {
        self.bind(
            &[(Ipv6Addr::UNSPECIFIED, 0).into(), SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0))][..],
        )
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
        let address = resolve(address)?[0];
        let transport = network.bind(address).map_err(|error| cannot_bind(address, &error))?;
        self.spend().assemble(transport)
    }

    fn spend(&mut self) -> Self {
        let mistake = Some("this builder has made its endpoint; use a new one for each".into());
        std::mem::replace(self, Self { mistake, ..Self::default() })
    }

    fn validate(&self) -> Result<()> {
        let within = |name, value, least, most| {
            (!(least..=most).contains(&value))
                .then(|| format!("{name} is {value}; it must be from {least} to {most}"))
        };
        let reserved =
            self.bare.into_iter().flat_map(<[_; 2]>::from).find(|circuit| circuit.vci < 32);
        let mistake = (self.mistake.clone())
            .or(within("window_cells", self.window_cells, INITIAL_CREDIT as usize, MAX_WINDOW))
            .or(within(
                "max_message_bytes",
                self.max_message_bytes,
                PAYLOAD_BYTES,
                MAX_MESSAGE_BYTES,
            ))
            .or(within("max_peers", self.max_peers, 1, u32::MAX as usize))
            .or(reserved
                .map(|circuit| format!("circuit {circuit} is reserved; use a VCI of 32 or more")))
            .or((self.bare.and(self.key.as_ref()))
                .map(|_| "a bare link has no room for a key's tag; use one or the other".into()))
            .or((self.peer_timeout.filter(|timeout| *timeout < MIN_PEER_TIMEOUT)).map(|timeout| {
                format!("peer_timeout is {timeout:?}; it must be at least {MIN_PEER_TIMEOUT:?}")
            }));
        mistake.map_or(Ok(()), |message| Err(Error::Config(message)))
    }

    fn assemble(self, mut transport: Box<dyn Transport>) -> Result<Endpoint> {
        let mut secret = [0_u64; 4];
        for word in &mut secret {
            *word = transport
                .random()
                .ok_or_else(|| io::Error::other("the system gives no random numbers"))?;
        }
        let framing = self
            .bare
            .map_or_else(Framing::framed, |(outgoing, incoming)| Framing::bare(outgoing, incoming));
        let gate = Gate::new(framing, self.key, Key::from_bytes(bytemuck::cast(secret)));
        let limits = Limits {
            window_cells: self.window_cells,
            max_message_bytes: self.max_message_bytes as u32,
            max_peers: self.max_peers,
            peer_timeout: self.peer_timeout.map(nanos),
        };
        let local_addr = transport.local_addr();
        let engine = Engine::new(Switchboard::new(gate, limits), transport);
        let (clock, waker) = (engine.clock.clone(), Arc::clone(&engine.signal).into());
        let idler = Idler::new(self.waiting, &clock);
        let max_reassembly_bytes =
            self.max_reassembly_bytes.unwrap_or((2 * self.max_message_bytes).max(256 << 20));
        let dispatcher = Dispatcher {
            context: Context::new(
                self.states,
                clock,
                waker,
                self.window_cells,
                self.post_queue_cells,
            ),
            handlers: self.handlers,
            workshop: Workshop::new(self.max_message_bytes, max_reassembly_bytes),
        };
        let (_release, engine) = (engine.release(), Arc::new(Mutex::new(engine)));
        let kept = Arc::downgrade(&engine);
        lock(&engine).transport.keep(kept)?;
        Ok(Endpoint {
            engine,
            _release,
            dispatcher,
            idler,
            local_addr,
            close_timeout: self.close_timeout,
        })
    }
}

fn cannot_bind(address: SocketAddr, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot bind {address}: {error}"))
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("key", &self.key)
            .field("waiting", &self.waiting)
            .finish_non_exhaustive()
    }
}
