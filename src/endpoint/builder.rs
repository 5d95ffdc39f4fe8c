//! An endpoint's settings, and the checks on them.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::dispatch::Handlers;
use super::error::{Error, Result};
use super::security::Security;
use super::state::States;
use crate::key::{Clients, PublicKey};
use crate::runtime::Waiting;
use crate::wire::cell::{CELL_BYTES, PAYLOAD_BYTES, VirtualCircuit};
use crate::wire::{BARE, MIN_WINDOW_CELLS};

const MAX_MESSAGE_BYTES: usize = 1 << 30;
/// What a window has on a short path, and the most that one can be fixed at.
pub(super) const BASE_WINDOW_CELLS: usize = BARE.max_window_cells;
/// The keeper answers for a busy peer only every 25 ms, so a much shorter timeout would take such a
/// peer for dead.
const MIN_PEER_TIMEOUT: Duration = Duration::from_millis(200);

/// Collects an endpoint's state, handlers and settings. Mistakes are reported by `bind`.
///
/// Calls can be chained, binding included. A builder makes one endpoint, and is then spent.
#[must_use = "a builder does nothing before it is bound"]
pub struct Builder {
    pub(super) states: States,
    pub(super) handlers: Handlers,
    pub(super) mistake: Option<String>,
    pub(super) security: Security,
    pub(super) clients: Option<Clients>,
    pub(super) server_key: Option<PublicKey>,
    pub(super) bare: Option<(VirtualCircuit, VirtualCircuit)>,
    pub(super) accepts_connections: Option<bool>,
    pub(super) shared_memory: bool,
    pub(super) trusts_neighbours: bool,
    pub(super) xdp: Option<String>,
    pub(super) waiting: Waiting,
    pub(super) window_cells: Option<usize>,
    pub(super) window_budget_bytes: usize,
    pub(super) max_datagram_bytes: usize,
    pub(super) post_queue_cells: usize,
    pub(super) max_message_bytes: usize,
    pub(super) max_reassembly_bytes: Option<usize>,
    pub(super) reply_budget_bytes: usize,
    pub(super) max_peers: usize,
    pub(super) extra_peers: usize,
    pub(super) receive_buffer_bytes: usize,
    /// `None` if the program has not set it.
    pub(super) peer_timeout: Option<Option<Duration>>,
    pub(super) outlasts_stops: bool,
    pub(super) close_timeout: Duration,
    pub(super) icmp_grace: Option<Duration>,
    pub(super) has_fast_path: bool,
    pub(super) simulation: Option<(std::sync::Arc<crate::sim::Network>, std::net::IpAddr)>,
}

pub(super) const DEFAULT_PEER_TIMEOUT: Duration = Duration::from_secs(30);

impl Default for Builder {
    fn default() -> Self {
        Self {
            states: States::new(),
            handlers: Handlers::default(),
            mistake: None,
            security: Security::default(),
            clients: None,
            server_key: None,
            bare: None,
            accepts_connections: None,
            shared_memory: true,
            trusts_neighbours: false,
            xdp: None,
            waiting: Waiting::default(),
            window_cells: None,
            window_budget_bytes: 256 << 20,
            max_datagram_bytes: usize::MAX,
            post_queue_cells: 1 << 16,
            max_message_bytes: 16 << 20,
            max_reassembly_bytes: None,
            reply_budget_bytes: 256 << 20,
            max_peers: 1 << 14,
            extra_peers: 0,
            receive_buffer_bytes: 4 << 20,
            peer_timeout: None,
            outlasts_stops: false,
            close_timeout: Duration::from_secs(10),
            icmp_grace: None,
            has_fast_path: true,
            simulation: None,
        }
    }
}

impl Builder {
    /// Uses SSAM's own wire: one cell to a datagram, sent on `outgoing` and expected on
    /// `incoming`. It is for paths that keep order, such as ATM switches, and takes no key or
    /// encryption.
    pub fn bare(&mut self, outgoing: VirtualCircuit, incoming: VirtualCircuit) -> &mut Self {
        self.bare = Some((outgoing, incoming));
        self
    }

    /// Whether others can connect to the endpoint. They can by default, unless it is bound by
    /// [`bind_any`](Self::bind_any) and has no [`clients`](Self::clients). A peer that the endpoint has
    /// called can send it requests in any case.
    pub fn accept_connections(&mut self, accepts: bool) -> &mut Self {
        self.accepts_connections = Some(accepts);
        self
    }

    /// Sends and receives short datagrams on this Ethernet interface through AF_XDP, around most of the
    /// kernel. Peers see ordinary UDP, and all else still goes through the socket. A driver that has no
    /// XDP needs a name like `eth0:generic`, which turns GRO off for all of that interface's traffic.
    ///
    /// It needs Linux 5.9, and root or the capabilities that the manual lists. **These datagrams
    /// bypass the host's firewall.** An interface serves one such endpoint, and `bind` fails if it
    /// has any XDP program already.
    #[cfg(feature = "xdp")]
    pub fn xdp(&mut self, interface: &str) -> &mut Self {
        self.xdp = Some(interface.into());
        self
    }

    /// Whether waits spin or sleep. The default is [`Waiting::SpinThenSleep`].
    pub fn waiting(&mut self, waiting: Waiting) -> &mut Self {
        self.waiting = waiting;
        self
    }

    /// Fixes how many cells may be unconfirmed, or waiting for their handlers, in each lane of each
    /// peer: 16 to 4,096. Without this, a window has 4,096, and grows as far as its path needs.
    pub fn window_cells(&mut self, cells: usize) -> &mut Self {
        self.window_cells = Some(cells);
        self
    }

    /// The memory that all windows together may grow into, beyond their first 4,096 cells. Those
    /// that need it get equal shares. A cell takes 53 bytes, and one window has at most 2,097,152.
    /// The default is 256 MiB.
    pub fn window_budget_bytes(&mut self, bytes: usize) -> &mut Self {
        self.window_budget_bytes = bytes;
        self
    }

    /// The most UDP payload to put in a datagram, which is at least 106 bytes. Peers then stay
    /// within this too, or within 1,431 bytes if that is more. Without it, a connection finds the
    /// largest size that its path carries, up to 8,957 bytes. Setting up an encrypted connection takes
    /// 212 bytes in any case.
    pub fn max_datagram_bytes(&mut self, bytes: usize) -> &mut Self {
        self.max_datagram_bytes = bytes;
        self
    }

    /// How many cells [`Context::post`](crate::Context::post) may queue for one peer beyond its window. The default is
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

    /// How many bytes of partly received messages to hold, for all peers together. The default is
    /// 256 MiB, or two of the longest messages if that is more. When that runs short, the senders that
    /// hold most wait. A message is refused only if it is longer than this by itself, or if it stops for
    /// 10 s while others wait.
    pub fn max_reassembly_bytes(&mut self, bytes: usize) -> &mut Self {
        self.max_reassembly_bytes = Some(bytes);
        self
    }

    /// How many bytes of long replies to hold for peers that have not received them yet. The default is
    /// 256 MiB. A connection's requests wait while it holds a quarter of that, or a 256th if all is in use.
    /// While all is in use, one that takes nothing for 10 s ends with
    /// [`Cause::Stalled`](crate::Cause::Stalled).
    pub fn reply_budget_bytes(&mut self, bytes: usize) -> &mut Self {
        self.reply_budget_bytes = bytes;
        self
    }

    /// How many connections and further channels to have at once. The default is 16,384. The last
    /// sixteenth is kept for hosts that have few.
    pub fn max_peers(&mut self, peers: usize) -> &mut Self {
        self.max_peers = peers;
        self
    }

    /// Allows so many connections on top of [`max_peers`](Self::max_peers), for a layer that makes its own.
    /// More of their encrypted handshakes are then answered at once.
    pub fn allow_more_peers(&mut self, peers: u32) -> &mut Self {
        self.extra_peers += peers as usize;
        self
    }

    /// The socket receive buffer to ask for, 4 MiB by default. The system may give less, and
    /// senders on a short path are held to what it gives. Windows do not depend on it.
    pub fn receive_buffer_bytes(&mut self, bytes: usize) -> &mut Self {
        self.receive_buffer_bytes = bytes.min(1 << 30);
        self
    }

    /// How long a peer may be silent before it is given up: at least 200 ms, 30 s by default, or
    /// `None` for never, which suits a debugger. A peer that is only busy is not silent.
    pub fn peer_timeout(&mut self, timeout: Option<Duration>) -> &mut Self {
        self.peer_timeout = Some(timeout);
        self
    }

    /// Waits for a silent peer for as long as its host answers, so that a debugger can stop it. A peer that has
    /// died, or whose host has, is still noticed. The host is asked by a TCP call to the peer's port, for which
    /// a refusal is answer enough. This needs Linux, and does nothing if the
    /// [`peer_timeout`](Self::peer_timeout) is set. A [`Job`](crate::job::Job) uses it.
    pub fn outlast_stops(&mut self) -> &mut Self {
        self.outlasts_stops = true;
        self
    }

    /// How long a connection outlasts ICMP's word that the peer's port is closed. A firewall or a
    /// NAT can say that for a moment, but so does the host of a peer that has died. The default is
    /// 0.6 s, or 0.2 s on loopback, and about two round trips more.
    pub fn icmp_grace(&mut self, grace: Duration) -> &mut Self {
        self.icmp_grace = Some(grace);
        self
    }

    /// How long a [close](crate::Endpoint::close) or a drop waits for its peers. The default is 10 s.
    pub fn close_timeout(&mut self, timeout: Duration) -> &mut Self {
        self.close_timeout = timeout;
        self
    }

    /// Whether one-cell messages that travel alone may skip the queues. It is for amcell's own
    /// tests, which show that nothing else depends on it.
    #[doc(hidden)]
    pub fn fast_path(&mut self, is_on: bool) -> &mut Self {
        self.has_fast_path = is_on;
        self
    }

    pub(super) fn validate(&self) -> Result<()> {
        let refuse = |why: String| Err(Error::Config(why));
        if let Some(mistake) = &self.mistake {
            return refuse(mistake.clone());
        }
        if let Some(cells) = self.window_cells {
            check_range("window_cells", cells, MIN_WINDOW_CELLS..=BASE_WINDOW_CELLS)
                .or_else(|why| refuse(why + ", or be left unset to grow with the path"))?;
        }
        let bytes = self.max_datagram_bytes;
        if bytes < 2 * CELL_BYTES {
            return refuse(format!("max_datagram_bytes is {bytes}; it must be at least 106"));
        }
        check_range("max_message_bytes", self.max_message_bytes, PAYLOAD_BYTES..=MAX_MESSAGE_BYTES)
            .or_else(refuse)?;
        check_range("max_peers", self.max_peers, 1..=u32::MAX as usize).or_else(refuse)?;
        for circuit in self.bare.into_iter().flat_map(<[_; 2]>::from) {
            if circuit.vci < 32 {
                return refuse(format!("circuit {circuit} is reserved; use a VCI of 32 or more"));
            }
        }
        if let Some(mistake) = self.security_mistake() {
            return refuse(mistake.into());
        }
        match self.peer_timeout {
            Some(Some(timeout)) if timeout < MIN_PEER_TIMEOUT => refuse(format!(
                "peer_timeout is {timeout:?}; it must be at least {MIN_PEER_TIMEOUT:?}"
            )),
            _ => Ok(()),
        }
    }
}

fn check_range(name: &str, value: usize, range: RangeInclusive<usize>) -> Result<(), String> {
    if range.contains(&value) {
        return Ok(());
    }
    Err(format!("{name} is {value}; it must be from {} to {}", range.start(), range.end()))
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("key", &self.security.key.as_deref())
            .field("identity", &self.security.identity)
            .field("waiting", &self.waiting)
            .finish_non_exhaustive()
    }
}
