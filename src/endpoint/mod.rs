//! The endpoint: handlers, sending, polling and failures.

mod args;
mod bind;
mod builder;
mod clock;
mod close;
mod closing;
mod connect;
mod context;
mod departures;
mod dial;
mod dispatch;
mod error;
mod group;
mod handlers;
mod landing;
mod outgoing;
mod payload;
mod peers;
mod progress;
mod register;
mod returned;
mod security;
mod send;
mod shared;
mod sharing;
mod state;
mod wait;
mod waiter;

use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::{Deref, DerefMut};
use std::time::Duration;
use std::{fmt, io};

pub use args::{Args, ReplyId, RequestId};
pub use builder::Builder;
pub use clock::Clock;
pub use closing::Closing;
pub use context::Context;
pub use error::{Error, Result};
pub use handlers::{Event, Reply, Request};
pub use landing::Body;
pub use payload::Payload;
pub use returned::{Failure, Outcome, Returned};
pub use shared::{EndpointGuard, SharedEndpoint};
pub use state::State;
pub use wait::Wait;
pub use waiter::Waiter;

use crate::counters::Counters;
use crate::peer::Peer;
use crate::runtime::{Idler, SharedEngine, Waiting};

/// One UDP port with its handlers and their state: client and server at once, for any number of
/// peers.
///
/// Handlers run only inside calls that poll or wait. An endpoint dereferences to its [`Context`],
/// which has what handlers can do too, such as `endpoint[key]`. It can move to another thread.
///
/// Dropping it runs no handler of a message. It waits while the peers receive what was sent, and tells them that it
/// has gone. It gives up on a peer that has taken nothing for a second, and on all at the
/// [close timeout](Builder::close_timeout). [`close_all`](Self::close_all) also confirms that they
/// handled it.
///
/// After a `fork`, its connections are the parent's, and end in the child. The child can drop its copy
/// without harm to the parent. If it uses a copy from [`bind_any`](Builder::bind_any), that gets a port
/// of its own. If it uses any other, it takes the port over, as a daemon does whose parent exits.
pub struct Endpoint {
    engine: SharedEngine,
    dispatcher: dispatch::Dispatcher,
    idler: Idler,
    close_timeout: Duration,
    has_left: bool,
}

impl Endpoint {
    /// Starts describing an endpoint.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// The address that the endpoint is bound to, with its real port.
    pub fn local_addr(&self) -> SocketAddr {
        self.engine.inspect().transport.local_addr()
    }

    /// Changes whether waits [spin or sleep](Builder::waiting).
    pub fn set_waiting(&mut self, waiting: Waiting) {
        self.idler = Idler::new(waiting, &self.clock);
    }

    /// The bytes that count against the limits on partly received messages, and on long replies. It is for
    /// amcell's own tests.
    #[doc(hidden)]
    pub fn accounted_bytes(&self) -> [usize; 2] {
        self.dispatcher.accounted_bytes()
    }

    /// How many messages have come by the fast path. It is for amcell's own tests.
    #[doc(hidden)]
    pub fn fast_path_messages(&self) -> u64 {
        self.dispatcher.lone_messages
    }

    /// The traffic of all peers, past and present, and of strangers.
    pub fn counters(&self) -> Counters {
        Counters {
            requests_sent: self.peers.requests_sent(),
            ..self.engine.inspect().protocol.counters()
        }
    }

    /// The traffic of one peer, until it disconnects.
    pub fn peer_counters(&self, peer: Peer) -> Option<Counters> {
        let counters = self.engine.inspect().protocol.peer_counters(peer)?;
        let state = self.peers.get(peer)?;
        Some(Counters { requests_sent: state.requests_sent(), ..counters })
    }
}

impl Deref for Endpoint {
    type Target = Context;

    #[inline]
    fn deref(&self) -> &Context {
        &self.dispatcher.context
    }
}

impl DerefMut for Endpoint {
    #[inline]
    fn deref_mut(&mut self) -> &mut Context {
        &mut self.dispatcher.context
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("local_addr", &self.local_addr()).finish_non_exhaustive()
    }
}

/// Resolves to at least one address.
fn resolve(address: impl ToSocketAddrs) -> io::Result<Vec<SocketAddr>> {
    let explain = |error: io::Error| {
        io::Error::new(
            error.kind(),
            format!(
                "cannot resolve the address ({error}); expected HOST:PORT, or HOST%INTERFACE:PORT with no brackets for a link-local one"
            ),
        )
    };
    crate::resolve::look_up(address).map_err(explain)
}
