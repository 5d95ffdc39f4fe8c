//! The task of a client: it runs the endpoint, and keeps it connected to one of its servers.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::backoff::Backoff;
use super::driver::Driver;
use crate::rpc::client::update;
use crate::rpc::wire;
use crate::rpc::{Error, Result};
use crate::{Cause, Peer, PublicKey};

/// A connection that has lasted this long has worked, so the pauses start afresh after it.
const STEADY: Duration = Duration::from_secs(1);

/// A connection whose server has said that it takes calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Connection {
    pub address: SocketAddr,
    pub identity: Option<PublicKey>,
    /// For short calls.
    pub first: Peer,
    /// For long values and streams. It is `first` if the server has no channels.
    pub bulk: Peer,
}

#[derive(Clone, Debug)]
pub(super) enum DialState {
    Connecting,
    Up(Connection),
    /// Every address has been tried, and is being tried again.
    Down {
        reason: String,
        is_lasting: bool,
    },
    Stopped,
}

type Resolve = Arc<dyn Fn() -> io::Result<Vec<SocketAddr>> + Send + Sync>;

/// One of a client's servers.
#[derive(Clone)]
pub(super) enum Target {
    /// With the public key that it must have, if that is not the endpoint's `server_key`.
    Name(String, Option<PublicKey>),
    Resolver(Resolve),
}

impl Target {
    async fn resolve(self) -> io::Result<Vec<SocketAddr>> {
        let resolve = match self {
            Self::Name(name, _) => match name.parse() {
                Ok(address) => return Ok(vec![address]),
                Err(_) => Arc::new(move || name.to_socket_addrs().map(Vec::from_iter)),
            },
            Self::Resolver(resolve) => resolve,
        };
        tokio::task::spawn_blocking(move || resolve()).await?
    }

    pub fn name(&self) -> &str {
        if let Self::Name(name, _) = self { name } else { "the resolver" }
    }
}

pub(super) struct Dialer {
    pub driver: Driver,
    pub targets: Vec<Target>,
    pub connect_timeout: Duration,
    pub status: Arc<watch::Sender<DialState>>,
    pub is_dropped: Arc<AtomicBool>,
    /// Connections to draining servers, which still bring answers. Another connection to the same
    /// address would end such a one.
    pub draining: Vec<(Peer, SocketAddr)>,
    /// The connection that is being made.
    pub dialing: Option<Peer>,
}

impl Dialer {
    pub async fn run(mut self) {
        /// Tells waiting calls that the client has stopped, also if the runtime drops this task.
        struct Stop(Arc<watch::Sender<DialState>>);
        impl Drop for Stop {
            fn drop(&mut self) {
                self.0.send_replace(DialState::Stopped);
            }
        }
        let stop = Stop(Arc::clone(&self.status));
        let (mut status, is_dropped) = (self.status.subscribe(), Arc::clone(&self.is_dropped));
        let outcome = tokio::select! {
            biased;
            _ = status.wait_for(|_| is_dropped.load(Ordering::SeqCst)) => Ok(()),
            outcome = self.stay_connected() => outcome,
        };
        drop(stop);
        self.dialing.inspect(|&peer| self.driver.endpoint.disconnect(peer));
        if let Err(error) = outcome.and(self.driver.close().await) {
            crate::rpc::warn(format_args!("a client has stopped: {error}"));
        }
    }

    /// Returns only if the endpoint breaks.
    async fn stay_connected(&mut self) -> Result<()> {
        let mut backoff = Backoff::new();
        loop {
            if let Some(connection) = self.try_each().await? {
                let since = Instant::now();
                self.use_connection(connection).await?;
                if since.elapsed() >= STEADY {
                    backoff = Backoff::new();
                    continue;
                }
            }
            self.driver.run_during(tokio::time::sleep(backoff.next())).await?;
        }
    }

    /// Lets calls use `connection` until it ends, or until one of them finds its server draining.
    async fn use_connection(&mut self, connection: Connection) -> Result<()> {
        let Self { driver, status, .. } = self;
        status.send_replace(DialState::Up(connection));
        let mut changes = status.subscribe();
        let has_ended = |endpoint: &mut crate::Endpoint| {
            [connection.first, connection.bulk]
                .iter()
                .any(|&peer| endpoint.check_peer(peer).is_err())
        };
        tokio::select! {
            biased;
            _ = changes.wait_for(|status| !matches!(status, DialState::Up(_))) => {}
            outcome = driver.run_until(has_ended) => {
                outcome?;
                // If only the second channel has ended, the first would keep the client from
                // connecting to this address again, and its long results would never come.
                if driver.endpoint.check_peer(connection.first).is_ok() {
                    driver.endpoint.start_close(connection.first);
                }
            }
        }
        status.send_replace(DialState::Connecting);
        self.draining.push((connection.first, connection.address));
        Ok(())
    }

    /// Tries each target once. The one that is tried goes to the end of the list.
    async fn try_each(&mut self) -> Result<Option<Connection>> {
        let (mut reasons, mut is_lasting) = (Vec::new(), true);
        for _ in 0..self.targets.len() {
            let target = self.targets[0].clone();
            self.targets.rotate_left(1);
            let dialed = timeout(self.connect_timeout, self.dial(target.clone())).await;
            let error = match dialed.unwrap_or(Err(Error::TimedOut)) {
                Ok(connection) => return Ok(Some(connection)),
                Err(error) => error,
            };
            self.dialing.take().inspect(|&peer| self.driver.endpoint.disconnect(peer));
            is_lasting &= will_recur(&error);
            reasons.push(match error {
                Error::PeerLost { cause, .. } => format!("{}: {cause}", target.name()),
                Error::TimedOut => {
                    format!("{}: no answer in {:?}", target.name(), self.connect_timeout)
                }
                other => format!("{}: {other}", target.name()),
            });
        }
        self.status.send_replace(DialState::Down { reason: reasons.join("; "), is_lasting });
        Ok(None)
    }

    async fn dial(&mut self, target: Target) -> Result<Connection> {
        let key = if let Target::Name(_, key) = target { key } else { None };
        let mut addresses = self.driver.run_during(target.resolve()).await??;
        let (endpoint, count) = (&mut self.driver.endpoint, addresses.len());
        self.draining.retain(|&(peer, _)| endpoint.check_peer(peer).is_ok());
        addresses.retain(|address| self.draining.iter().all(|(_, old)| !is_same(*old, *address)));
        if addresses.is_empty() && count > 0 {
            return Err(Error::Draining);
        }
        let first = *self.dialing.insert(match key {
            Some(key) => endpoint.start_connect_with_server_key(&addresses[..], key)?,
            None => endpoint.start_connect(&addresses[..])?,
        });
        let is_settled =
            |it: &mut crate::Endpoint| it.is_open(first) || it.check_peer(first).is_err();
        self.driver.run_until(is_settled).await?;

        let endpoint = &mut self.driver.endpoint;
        endpoint.check_peer(first).map_err(Error::of_unsent)?;
        let address = endpoint.peer_addr(first).expect("it is connected");
        let mut connection = Connection {
            address,
            identity: endpoint.peer_identity(first),
            first,
            bulk: endpoint.open_channel(first).unwrap_or(first),
        };
        if connection.bulk != first {
            endpoint.post(connection.bulk, wire::LONG_ANSWERS_HERE, &[])?;
        }
        // No call is risked on a connection until its server is known to close it properly.
        let mut greeted = self.ping(connection.bulk).await;
        if let Err(Error::PeerLost { cause: Cause::TooManyPeers, .. }) = greeted {
            (connection.bulk, greeted) = (first, self.ping(first).await);
        }
        greeted?;
        self.dialing = None;
        Ok(connection)
    }

    async fn ping(&mut self, peer: Peer) -> Result<()> {
        let Driver { rpc, endpoint, .. } = &mut self.driver;
        let inbox = update(rpc.calls, endpoint, |calls, context| calls.ping(context, peer))?;
        self.driver.run_until(|_| inbox.has_ended()).await?;
        match inbox.poll_next(None) {
            Poll::Ready(Err(error)) => Err(error),
            _ => Ok(()),
        }
    }
}

/// Whether connecting to `called` would reach `known`. A wildcard address stands for this host.
fn is_same(known: SocketAddr, called: SocketAddr) -> bool {
    let is_own = called.ip().is_unspecified() && known.ip().is_loopback();
    known.port() == called.port()
        && (is_own || known.ip().to_canonical() == called.ip().to_canonical())
}

/// Whether an attempt to connect will fail in the same way until a setting is changed.
fn will_recur(error: &Error) -> bool {
    use Cause::*;
    match error {
        Error::PeerLost { cause, .. } => {
            matches!(cause, KeyRequired | KeyUnexpected | WrongKey | VersionMismatch { .. })
                || matches!(cause, EncryptionRequired | CannotEncrypt | WrongServer | UnknownClient)
                || matches!(cause, IdentityRequired | IdentityUnexpected)
        }
        Error::UnknownProcedure | Error::Endpoint(crate::Error::Config(_)) => true,
        Error::Endpoint(crate::Error::Io(error)) => error.kind() == io::ErrorKind::InvalidInput,
        _ => false,
    }
}
