//! A connection that looks after itself, and its settings.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{fmt, io};

use tokio::sync::{Semaphore, watch};
use tokio::time::Instant;

use super::YEARS;
use super::dialer::{Dialer, Settings, Status, Switchboard};
use super::driver::{Driver, Errands};
use super::layers::{LayerList, Layers};
use super::link::{Link, choose};
use super::spinner::DEFAULT_SPIN;
use super::status::{ClientState, PeerStatus};
use super::target::Target;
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

/// A connection to one of a service's servers, or to [all](ClientBuilder::balance), which is made again
/// whenever it ends.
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
    pub balances: bool,
    board: Arc<Switchboard>,
    errands: Errands,
    forks: u64,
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
            settings: Settings {
                balances: false,
                connect_timeout: Duration::from_secs(3),
                resolve_interval: Duration::from_secs(10),
            },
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

    /// The address of a server that calls now go to, if there is one.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.0.current_link(&[]).map(|link| link.address)
    }

    /// Whether it is connected, and to whom. The receiver sees each change.
    pub fn state(&self) -> watch::Receiver<ClientState> {
        self.0.board.state.subscribe()
    }

    /// The servers that it is connected to, among which are those that it is leaving.
    pub async fn peers(&self) -> Vec<PeerStatus> {
        if Error::check_process(self.0.forks).is_err() {
            return Vec::new();
        }
        self.0.errands.run(PeerStatus::of_all).await.unwrap_or_default()
    }
}

impl Shared {
    /// A link to call on, other than those whose first channels are to be `passed_over`.
    pub fn current_link(&self, passed_over: &[Peer]) -> Option<Arc<Link>> {
        Error::check_process(self.forks).ok()?;
        choose(&self.board.status.borrow().links, passed_over).cloned()
    }

    /// A link to call on, which is waited for if need be.
    pub async fn link(&self, retry_limit: &mut RetryLimit) -> Result<Arc<Link>> {
        Error::check_process(self.forks)?;
        match self.current_link(&[]) {
            Some(link) => Ok(link),
            None => Box::pin(self.wait_for_link(self.give_up_at(retry_limit))).await,
        }
    }

    async fn wait_for_link(&self, give_up_at: Instant) -> Result<Arc<Link>> {
        let mut status = self.board.status.subscribe();
        let mut outcome = None;
        let is_settled = |status: &Status| {
            let found = outcome.insert(outcome_of(status));
            !matches!(found, Err(Error::Unavailable { is_lasting: false, .. }))
        };
        _ = tokio::time::timeout_at(give_up_at, status.wait_for(is_settled)).await;
        outcome.unwrap_or_else(|| outcome_of(&status.borrow()))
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
}

fn outcome_of(status: &Status) -> Result<Arc<Link>> {
    choose(&status.links, &[]).cloned().ok_or_else(|| match status.state {
        ClientState::Unavailable { ref reason, is_lasting } => {
            Error::Unavailable { reason: reason.clone(), is_lasting }
        }
        ClientState::Stopped => Error::Stopped,
        _ => Error::Unavailable { reason: "still connecting".into(), is_lasting: false },
    })
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.board.is_dropped.store(true, Ordering::SeqCst);
        self.board.alert.0.notify_one();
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
    settings: Settings,
    retry_for: Option<Duration>,
    spin: Duration,
}

impl ClientBuilder {
    /// Adds a server, as `HOST:PORT`. Each address of a name is a server, and the name is
    /// [resolved again](Self::resolve_every) from time to time.
    ///
    /// Unless it [balances](Self::balance), the client uses one server at a time: the first that answers, and
    /// then the next when that one drains, hangs or is lost.
    pub fn address(mut self, address: impl ToString) -> Self {
        self.targets.push(Target::of_name(address.to_string(), None));
        self
    }

    /// As [`address`](Self::address), for a server that must have the public key `key`. The client
    /// then needs an [identity](Builder::identity).
    pub fn address_with_server_key(mut self, address: impl ToString, key: PublicKey) -> Self {
        self.targets.push(Target::of_name(address.to_string(), Some(key)));
        self
    }

    /// Adds the servers that `resolve` gives, which is asked as a name is resolved. It may block.
    pub fn resolver(
        mut self,
        resolve: impl Fn() -> io::Result<Vec<SocketAddr>> + Send + Sync + 'static,
    ) -> Self {
        self.targets.push(Target::new("the resolver".into(), Some(Arc::new(resolve))));
        self
    }

    /// Connects to all of the servers, and spreads calls over them. A server gets fewer while it is slower or
    /// has more of them under way, and a call that one is too busy for goes to another.
    pub fn balance(mut self) -> Self {
        self.settings.balances = true;
        self
    }

    /// How often names are resolved again: every 10 s by default, and within 2 s while a server is missing.
    /// A server that is no longer listed gets no new calls once a listed one is connected.
    pub fn resolve_every(mut self, interval: Duration) -> Self {
        self.settings.resolve_interval = interval.clamp(Duration::from_millis(10), YEARS);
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
    /// Streams and uploads can rightly last for any time. So they have this long to begin.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// How long to try one server before the next. The default is 3 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.settings.connect_timeout = timeout.min(YEARS);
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
        let mut status = client.0.board.status.subscribe();
        let settled = status.wait_for(|status| status.state != ClientState::Connecting).await;
        if let Some(status) = settled.ok().filter(|status| status.links.is_empty()) {
            outcome_of(&status)?;
        }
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
        if let Some(url) = self.targets.iter().map(|it| &it.name).find(|name| name.contains("://"))
        {
            return Err(mistake(&format!("the address {url:?} is a URL; expected HOST:PORT")));
        }
        let rpc = Rpc::install(&mut self.endpoint);
        let board = Arc::new(Switchboard::new());
        let alert = Arc::clone(&board.alert);
        self.endpoint.on_event(move |_, _| alert.0.notify_one());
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
            balances: self.settings.balances,
            board: Arc::clone(&board),
            errands: driver.errands.clone(),
            forks: crate::fork::forks(),
        };
        runtime.spawn(Dialer::new(driver, board, self.settings, self.targets).run());
        Ok(Client(Arc::new(shared)))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&*self.0.board.state.borrow()).finish()
    }
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBuilder").field("endpoint", &self.endpoint).finish_non_exhaustive()
    }
}
