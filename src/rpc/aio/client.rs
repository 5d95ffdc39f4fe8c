//! A connection that looks after itself, and its settings.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fmt, io};

use tokio::sync::{Semaphore, watch};
use tokio::time::Instant;

use super::YEARS;
use super::dialer::{Connection, DialState, Dialer, Target};
use super::driver::Driver;
use super::layers::{LayerList, Layers};
use super::spinner::DEFAULT_SPIN;
use crate::rpc::client::{Calls, Remote};
use crate::rpc::intercept::Interceptors;
use crate::rpc::{Error, Interceptor, Result, Rpc};
use crate::{Builder, Clock, Peer, PublicKey};

/// Limits the calls that a client has under way. A call takes a unit for each 4 KiB of its arguments,
/// and at least one. Short calls share this many units, and long calls share as many more.
pub(super) const UNITS: usize = 8192;
pub(super) const UNIT_BYTES: usize = 4 << 10;

/// How long a call that has no deadline is tried, unless the client says otherwise.
const RETRY_FOR: Duration = Duration::from_secs(10);

/// When a call stops waiting for a server, and being tried again.
#[derive(Clone, Copy)]
pub(super) enum RetryLimit {
    /// The call has not had to wait or been repeated yet. This holds its deadline.
    Untried(Option<std::time::Instant>),
    Until(Instant),
}

/// A connection to one of a service's servers, which is made again whenever it ends.
///
/// It is cheap to clone, and any number of tasks and of [services'](super::service!) clients can
/// share it. When the last clone, call and stream are gone, it closes.
#[derive(Clone)]
pub struct Client(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub remote: Arc<Remote>,
    pub clock: Clock,
    pub interceptors: Interceptors,
    pub layers: Layers,
    pub timeout: Option<Duration>,
    retry_for: Option<Duration>,
    pub short_calls: Arc<Semaphore>,
    pub long_calls: Arc<Semaphore>,
    status: Arc<watch::Sender<DialState>>,
    is_dropped: Arc<AtomicBool>,
}

impl Client {
    /// Starts describing a client.
    pub fn builder() -> ClientBuilder {
        ClientBuilder {
            endpoint: Builder::default(),
            targets: Vec::new(),
            interceptors: Interceptors::default(),
            layers: LayerList::default(),
            timeout: None,
            connect_timeout: Duration::from_secs(3),
            retry_for: None,
            spin: DEFAULT_SPIN,
        }
    }

    /// Connects to `address`, which is `HOST:PORT`, with the default settings.
    ///
    /// # Errors
    /// As for [`ClientBuilder::connect`].
    pub async fn connect(address: impl ToString) -> Result<Self> {
        Self::builder().address(address).connect().await
    }

    /// The address of the server that calls now go to, if there is one.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.0.current_connection().map(|connection| connection.address)
    }
}

impl Shared {
    pub fn current_connection(&self) -> Option<Connection> {
        if let DialState::Up(connection) = *self.status.borrow() { Some(connection) } else { None }
    }

    /// The connection to call on, which is waited for if need be.
    pub async fn connection(&self, retry_limit: &mut RetryLimit) -> Result<Connection> {
        match self.current_connection() {
            Some(connection) => Ok(connection),
            None => Box::pin(self.wait_for_connection(self.give_up_at(retry_limit))).await,
        }
    }

    async fn wait_for_connection(&self, give_up_at: Instant) -> Result<Connection> {
        let is_settled = |status: &DialState| {
            !matches!(status, DialState::Connecting | DialState::Down { is_lasting: false, .. })
        };
        let mut status = self.status.subscribe();
        _ = tokio::time::timeout_at(give_up_at, status.wait_for(is_settled)).await;
        self.outcome()
    }

    /// When a call stops waiting and trying again. The time counts from the first use of this.
    pub fn give_up_at(&self, retry_limit: &mut RetryLimit) -> Instant {
        /// A call gives up one tick of tokio's timer before its deadline, so that it fails with the
        /// cause and not with `TimedOut`.
        const TICK: Duration = Duration::from_millis(1);
        let deadline = match *retry_limit {
            RetryLimit::Until(time) => return time,
            RetryLimit::Untried(deadline) => deadline.map(|at| Instant::from_std(at) - TICK),
        };
        let limit = self.retry_for.unwrap_or(if deadline.is_some() { YEARS } else { RETRY_FOR });
        let limit = Instant::now() + limit.min(YEARS);
        let time = deadline.map_or(limit, |deadline| deadline.min(limit));
        *retry_limit = RetryLimit::Until(time);
        time
    }

    fn outcome(&self) -> Result<Connection> {
        match &*self.status.borrow() {
            DialState::Up(connection) => Ok(*connection),
            DialState::Connecting => {
                Err(Error::Unavailable { reason: "still connecting".into(), is_lasting: false })
            }
            &DialState::Down { ref reason, is_lasting } => {
                Err(Error::Unavailable { reason: reason.clone(), is_lasting })
            }
            DialState::Stopped => Err(Error::Stopped),
        }
    }

    /// Keeps further calls off the connection whose `first` channel that is, and has the dialer look for another server.
    pub fn retire(&self, first: Peer) {
        self.status.send_if_modified(|status| {
            let is_current = matches!(status, DialState::Up(current) if current.first == first);
            if is_current {
                *status = DialState::Connecting;
            }
            is_current
        });
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.is_dropped.store(true, Ordering::SeqCst);
        self.status.send_modify(|_| {});
    }
}

/// The settings of a [`Client`].
#[must_use = "a builder does nothing before `connect` or `start_connect`"]
pub struct ClientBuilder {
    endpoint: Builder,
    targets: Vec<Target>,
    interceptors: Interceptors,
    pub(super) layers: LayerList,
    timeout: Option<Duration>,
    connect_timeout: Duration,
    retry_for: Option<Duration>,
    spin: Duration,
}

impl ClientBuilder {
    /// Adds a server, as `HOST:PORT`. A name is resolved again for each attempt to connect.
    ///
    /// The client uses one server at a time: the first that answers, and then the next when that one
    /// drains or is lost.
    pub fn address(mut self, address: impl ToString) -> Self {
        self.targets.push(Target::Name(address.to_string(), None));
        self
    }

    /// As [`address`](Self::address), for a server that must have the public key `key`. The client
    /// then needs an [identity](Builder::identity).
    pub fn address_with_server_key(mut self, address: impl ToString, key: PublicKey) -> Self {
        self.targets.push(Target::Name(address.to_string(), Some(key)));
        self
    }

    /// Adds the servers that `resolve` gives, which is asked again for each attempt to connect. It
    /// may block. Its addresses are tried at once, as those of one name are.
    pub fn resolver(
        mut self,
        resolve: impl Fn() -> io::Result<Vec<SocketAddr>> + Send + Sync + 'static,
    ) -> Self {
        self.targets.push(Target::Resolver(Arc::new(resolve)));
        self
    }

    /// Changes the endpoint's own settings, as in `.configure(|endpoint| endpoint.key(key))`.
    pub fn configure(mut self, change: impl FnOnce(&mut Builder) -> &mut Builder) -> Self {
        change(&mut self.endpoint);
        self
    }

    /// Adds an interceptor. It sees each call once, however often the call is tried.
    pub fn intercept(mut self, interceptor: impl Interceptor) -> Self {
        self.interceptors.add(interceptor);
        self
    }

    /// The timeout of calls that are [given none](super::Call::timeout). By default there is none.
    ///
    /// Streams and uploads can rightly last for any time. So a stream has this long to begin, and a
    /// call with an upload has this long to find a server.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// How long to try one server before the next. The default is 3 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// How long a call may wait for a server and be tried again, counted from when it first has to.
    /// With zero, such a call fails at once. By default a call is tried until its deadline, or for
    /// 10 s if it has none.
    pub fn retry_for(mut self, time: Duration) -> Self {
        self.retry_for = Some(time);
        self
    }

    /// How long the endpoint's task goes on polling after any work, in turns with the other tasks,
    /// before it sleeps. That spends CPU to save a wake-up, and is done only while it succeeds. The
    /// default is 100 µs, and zero turns it off.
    pub fn spin(mut self, time: Duration) -> Self {
        self.spin = time;
        self
    }

    /// Makes the client, and waits until it is connected.
    ///
    /// # Errors
    /// [`Error::Unavailable`] once each server has been tried, and otherwise as for
    /// [`start_connect`](Self::start_connect).
    pub async fn connect(self) -> Result<Client> {
        let client = self.start_connect()?;
        let mut status = client.0.status.subscribe();
        _ = status.wait_for(|status| !matches!(status, DialState::Connecting)).await;
        client.0.outcome()?;
        Ok(client)
    }

    /// Makes the client at once and connects in the background, so that a program can start before
    /// its servers. Calls wait for the connection.
    ///
    /// # Errors
    /// [`Error::Endpoint`] if there is no address or no runtime, an address is a URL, or the endpoint
    /// cannot be bound.
    pub fn start_connect(mut self) -> Result<Client> {
        let mistake = |text: &str| Error::from(crate::Error::Config(text.into()));
        let runtime = tokio::runtime::Handle::try_current();
        let runtime =
            runtime.map_err(|_| mistake("an async client must be made in a tokio runtime"))?;
        if self.targets.is_empty() {
            return Err(mistake("the client has no server; give it one with `address`"));
        }
        if let Some(url) = self.targets.iter().map(Target::name).find(|name| name.contains("://")) {
            return Err(mistake(&format!("the address {url:?} is a URL; expected HOST:PORT")));
        }
        let rpc = Rpc::install(&mut self.endpoint);
        let driver =
            Driver::new(self.endpoint.bind_any()?, rpc, self.spin, Interceptors::default())?;
        let shared = Shared {
            remote: Calls::remote(rpc.calls, &driver.endpoint),
            clock: driver.endpoint.clock(),
            interceptors: self.interceptors,
            layers: self.layers.build(),
            timeout: self.timeout,
            retry_for: self.retry_for,
            short_calls: Arc::new(Semaphore::new(UNITS)),
            long_calls: Arc::new(Semaphore::new(UNITS)),
            status: Arc::new(watch::Sender::new(DialState::Connecting)),
            is_dropped: Arc::default(),
        };
        let dialer = Dialer {
            driver,
            targets: self.targets,
            connect_timeout: self.connect_timeout,
            status: Arc::clone(&shared.status),
            is_dropped: Arc::clone(&shared.is_dropped),
            draining: Vec::new(),
            dialing: None,
        };
        runtime.spawn(dialer.run());
        Ok(Client(Arc::new(shared)))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&*self.0.status.borrow()).finish()
    }
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBuilder").field("endpoint", &self.endpoint).finish_non_exhaustive()
    }
}
