//! A server's settings, its tasks, and draining it.

use std::collections::HashSet;
use std::fmt;
use std::net::{SocketAddr, UdpSocket};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::runtime::RuntimeFlavor;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::YEARS;
use super::caller::DrainBy;
use super::dispatch::{Host, Service};
use super::driver::{Driver, Errands};
use super::layers::LayerList;
use super::spinner::DEFAULT_SPIN;
use super::status::PeerStatus;
use crate::logging::log_now;
use crate::rpc::intercept::Interceptors;
use crate::rpc::server::{DEFAULT_MAX_BYTES, DEFAULT_MAX_CALLS, Pending, PolledService};
use crate::rpc::turns::Places;
use crate::rpc::{Error, Interceptor, Result, Rpc};
use crate::{Builder, Endpoint};

/// Serves async procedures at one address, for as long as it is kept.
///
/// Dropping it ends the calls that are under way, and closes in the background, so its address is free
/// only a little later. [`drain`](Self::drain) lets the calls finish, and waits for the address.
#[must_use = "a dropped server stops"]
pub struct Server {
    local_addr: SocketAddr,
    drain_by: watch::Sender<DrainBy>,
    tasks: Vec<JoinHandle<Result<()>>>,
    errands: Vec<Errands>,
    /// Why the first of its endpoints has stopped before a drain.
    failure: watch::Receiver<Option<String>>,
}

impl Server {
    /// Starts describing a server.
    pub fn builder() -> ServerBuilder {
        ServerBuilder {
            services: Vec::new(),
            changes: Vec::new(),
            interceptors: Interceptors::default(),
            layers: LayerList::default(),
            offers_list: false,
            endpoints: 1,
            max_running: 1024,
            max_pending: DEFAULT_MAX_CALLS,
            max_pending_bytes: DEFAULT_MAX_BYTES,
            spin: DEFAULT_SPIN,
        }
    }

    /// The address that it is bound to, with its real port.
    pub fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }

    /// The clients that are connected, with what the server holds and does for each.
    pub async fn peers(&self) -> Vec<PeerStatus> {
        let mut all = Vec::new();
        for errands in &self.errands {
            all.extend(errands.run(PeerStatus::of_all).await.unwrap_or_default());
        }
        all
    }

    /// Disconnects the client at `address`, and cancels its calls. Returns whether there was one. Nothing keeps
    /// it from connecting again, as an async client does by itself.
    pub async fn disconnect(&self, address: SocketAddr) -> bool {
        let disconnect = move |endpoint: &mut Endpoint, _| {
            let is_there = |peer: &_| endpoint.peer_addr(*peer) == Some(address);
            let peers =
                endpoint.peers().filter(is_there).filter_map(|it| endpoint.connection_of(it));
            let connections = HashSet::<_>::from_iter(peers);
            connections.iter().for_each(|&connection| endpoint.disconnect(connection));
            !connections.is_empty()
        };
        let mut was_there = false;
        for errands in &self.errands {
            was_there |= errands.run(disconnect).await.unwrap_or(false);
        }
        was_there
    }

    /// Is ready if the server can no longer serve all its clients: a socket has broken, or its runtime has
    /// shut down. Await it beside the signal to [drain](Self::drain).
    pub fn failed(&self) -> impl Future<Output = Error> + Send + use<> {
        let mut failure = self.failure.clone();
        let drain_by = self.drain_by.subscribe();
        async move {
            match failure.wait_for(Option::is_some).await.map(|reason| reason.clone()) {
                Ok(reason) => return std::io::Error::other(reason.unwrap_or_default()).into(),
                // Its tasks have ended though nobody has drained or dropped it.
                Err(_) if drain_by.has_changed().is_ok() && drain_by.borrow().is_none() => {
                    return Error::Stopped;
                }
                Err(_) => {}
            }
            std::future::pending().await
        }
    }

    /// Shuts down: from now on it refuses calls with [`Error::Draining`], which clients take to
    /// another server or to this one's successor. It finishes the calls that are under way, and
    /// closes. When this returns, the address is free. A client that has stopped
    /// [does not hold that up](Endpoint::start_leaving).
    ///
    /// # Errors
    /// [`Error::NotDrained`] if calls were still under way after `grace`. They have then been ended
    /// with [`Error::Failed`]. [`Error::Endpoint`] if a socket had broken, or a client did not
    /// take all of its answers. The server has stopped all the same.
    pub async fn drain(mut self, grace: Duration) -> Result<()> {
        self.drain_by.send_replace(Some(Instant::now() + grace.min(YEARS)));
        let mut outcome = Ok(());
        let mut calls = 0;
        for task in &mut self.tasks {
            match task.await.unwrap_or(Err(Error::Stopped)) {
                Err(Error::NotDrained { calls: more }) => calls += more,
                other => outcome = outcome.and(other),
            }
        }
        if calls > 0 { Err(Error::NotDrained { calls }) } else { outcome }
    }
}

type Change = Box<dyn Fn(&mut Builder) -> &mut Builder + Send>;

/// The settings of a [`Server`].
#[must_use = "a builder does nothing before `bind`"]
pub struct ServerBuilder {
    services: Vec<Service>,
    changes: Vec<Change>,
    interceptors: Interceptors,
    pub(super) layers: LayerList,
    offers_list: bool,
    endpoints: usize,
    max_running: usize,
    max_pending: usize,
    max_pending_bytes: usize,
    spin: Duration,
}

impl ServerBuilder {
    /// Adds a service, from its `into_service`. There can be any number.
    pub fn serve(mut self, service: Service) -> Self {
        self.services.push(service);
        self
    }

    /// Changes each endpoint's own settings, as in
    /// `.configure(move |endpoint| endpoint.key(key.clone()))`. It can also add handlers, and polled
    /// services if the server has no tower layer.
    pub fn configure(
        mut self,
        change: impl (Fn(&mut Builder) -> &mut Builder) + Send + 'static,
    ) -> Self {
        self.changes.push(Box::new(change));
        self
    }

    /// Adds an interceptor.
    pub fn intercept(mut self, interceptor: impl Interceptor) -> Self {
        self.interceptors.add(interceptor);
        self
    }

    /// Tells any caller which procedures the server has, as `amcell call` asks. That is a call like any other,
    /// named `amcell.rpc.list`, so an interceptor or a layer can refuse it.
    pub fn offer_list(mut self) -> Self {
        self.offers_list = true;
        self
    }

    /// Serves the address with a [group](Endpoint::bind_group) of this many endpoints, each a task
    /// with a share of the clients. One for each of the runtime's threads lets them all receive and
    /// send. Procedures that take time use all threads even with the default of one.
    pub fn endpoints(mut self, count: usize) -> Self {
        self.endpoints = count;
        self
    }

    /// How many procedures may run at once: 1,024 by default. Further calls wait, and connections take
    /// turns. An eighth of the places are kept back, one to a connection, so that no client can take all.
    /// A stream counts only until its procedure has returned it.
    pub fn max_running(mut self, procedures: usize) -> Self {
        self.max_running = procedures;
        self
    }

    /// How many of one connection's calls may be running or waiting, as for
    /// [`Rpc::set_max_pending`]: 16,384 by default. Further calls get [`Error::Busy`].
    pub fn max_pending(mut self, calls: usize) -> Self {
        self.max_pending = calls;
        self
    }

    /// How many bytes the server may hold for one connection's calls, as for
    /// [`Rpc::set_max_pending_bytes`]: 256 MiB by default. Requests, unread uploaded items and unsent
    /// answers count. With half of that unsent, its procedures pause. At the limit its further calls get
    /// [`Error::Busy`], and at twice the limit an upload that sends another item ends with
    /// [`Error::Failed`].
    pub fn max_pending_bytes(mut self, bytes: usize) -> Self {
        self.max_pending_bytes = bytes;
        self
    }

    /// As [`ClientBuilder::spin`](super::ClientBuilder::spin).
    pub fn spin(mut self, time: Duration) -> Self {
        self.spin = time;
        self
    }

    /// Binds the address, and starts serving. Port 0 picks a free port.
    ///
    /// # Errors
    /// [`Error::Endpoint`] for a bad setting, no service, two procedures with one name, a polled
    /// service beside a tower layer, or an address that cannot be bound.
    pub async fn bind(self, address: impl tokio::net::ToSocketAddrs) -> Result<Server> {
        let explain = |error: std::io::Error| {
            let text = format!("cannot resolve the address ({error}); expected HOST:PORT");
            std::io::Error::new(error.kind(), text)
        };
        let addresses = Vec::from_iter(tokio::net::lookup_host(address).await.map_err(explain)?);
        self.start(|builders| Endpoint::bind_group(builders, &addresses[..]))
    }

    /// Starts serving on a socket that is [bound already](Builder::bind_socket), such as one from systemd.
    ///
    /// # Errors
    /// As for [`bind`](Self::bind), and for [`Endpoint::bind_group_socket`].
    pub async fn bind_socket(self, socket: UdpSocket) -> Result<Server> {
        self.start(|builders| Endpoint::bind_group_socket(builders, socket))
    }

    fn start(
        mut self,
        bind: impl FnOnce(&mut dyn Iterator<Item = Builder>) -> crate::Result<Vec<Endpoint>>,
    ) -> Result<Server> {
        self.check().map_err(crate::Error::Config)?;
        let runtime = tokio::runtime::Handle::current();
        let procedures = Arc::new(OnceLock::new());
        if self.offers_list {
            self.services.push(Service::listing(Arc::clone(&procedures)));
        }
        let (drain_by, watched) = watch::channel(None);
        let host = Arc::new(Host {
            places: Places::new(self.max_running),
            layers: self.layers.build(),
            drain_by: Arc::new(watched.clone()),
            begins_in_handler: runtime.runtime_flavor() == RuntimeFlavor::CurrentThread,
            starter: Arc::default(),
            runtime,
        });
        let mut rpcs = Vec::new();
        let mut builders = (0..self.endpoints).map(|_| {
            let mut builder = Endpoint::builder();
            let rpc = Rpc::install(&mut builder);
            self.changes.iter().for_each(|change| _ = change(&mut builder));
            self.services.iter().for_each(|service| service.install(&mut builder, rpc, &host));
            rpcs.push(rpc);
            builder
        });
        let endpoints = bind(&mut builders)?;
        procedures.get_or_init(|| endpoints[0][rpcs[0].pending].procedures.clone());
        let is_polled = |endpoint: &Endpoint| endpoint.find_state::<PolledService>().is_some();
        if !host.layers.is_empty() && endpoints.iter().any(is_polled) {
            let mistake = "a polled service would run without the server's tower layers, as it cannot wait for them; declare it with `aio::service!`, or use an interceptor";
            return Err(crate::Error::Config(mistake.into()).into());
        }
        let local_addr = endpoints[0].local_addr();
        let group = watch::Sender::new(());
        let mut tasks = Vec::new();
        let mut errands = Vec::new();
        let (report, failure) = watch::channel(None);
        for (mut endpoint, rpc) in endpoints.into_iter().zip(rpcs) {
            rpc.set_max_pending(&mut endpoint, self.max_pending)?;
            rpc.set_max_pending_bytes(&mut endpoint, self.max_pending_bytes)?;
            let driver = Driver::new(endpoint, rpc, self.spin, self.interceptors.clone())?;
            errands.push(driver.errands.clone());
            let member = (group.subscribe(), group.clone());
            tasks.push(tokio::spawn(serve(driver, watched.clone(), member, report.clone())));
        }
        Ok(Server { local_addr, drain_by, tasks, errands, failure })
    }

    fn check(&self) -> Result<(), String> {
        let mut names = HashSet::new();
        let twice = self.services.iter().flat_map(Service::names).find(|&name| !names.insert(name));
        if let Some(name) = twice {
            Err(format!("`{name}` is served twice; give each service to `serve` once"))
        } else if self.services.is_empty() && self.changes.is_empty() {
            Err("the server has no service; give it one with `serve`".into())
        } else if self.max_running == 0 {
            Err("max_running is 0; it must be at least 1".into())
        } else {
            Ok(())
        }
    }
}

/// The task of one endpoint. The `group` has a receiver for each endpoint that has neither drained nor stopped.
async fn serve(
    mut driver: Driver,
    mut drain_by: watch::Receiver<DrainBy>,
    (undrained, group): (watch::Receiver<()>, watch::Sender<()>),
    failure: watch::Sender<Option<String>>,
) -> Result<()> {
    let told = async { drain_by.wait_for(Option::is_some).await.ok().and_then(|time| *time) };
    let deadline = driver.run_during(told).await.inspect_err(|error| {
        log_now!(Warn, "an endpoint of the server has stopped: {error}");
        failure.send_replace(Some(format!("an endpoint of the server has stopped: {error}")));
    })?;
    let deadline = deadline.unwrap_or_else(Instant::now);
    let pending = driver.rpc.pending;
    driver.endpoint[pending].start_draining();
    let drained = async {
        driver.run_until(|endpoint| endpoint[pending].is_drained()).await?;
        // A new client can reach any endpoint of the group, so each refuses calls until all are done.
        drop(undrained);
        driver.run_during(group.closed()).await
    };
    let drained = tokio::time::timeout_at(deadline, drained).await;
    let calls = driver.endpoint.with_state(pending, Pending::cut_all_short)?;
    let closed = driver.close(deadline - Instant::now()).await;
    if calls > 0 { Err(Error::NotDrained { calls }) } else { drained.unwrap_or(Ok(())).and(closed) }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("local_addr", &self.local_addr).finish_non_exhaustive()
    }
}

impl fmt::Debug for ServerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerBuilder").field("services", &self.services).finish_non_exhaustive()
    }
}
