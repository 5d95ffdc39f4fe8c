//! One address of a client's, from dialing it until its connection has ended.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Poll, Waker};
use std::time::Duration;

use tokio::time::Instant;

use super::backoff::Backoff;
use super::driver::Driver;
use super::health::Health;
use super::link::{Alert, Link};
use crate::rpc::client::update;
use crate::rpc::inbox::Inbox;
use crate::rpc::{Error, Result, wire};
use crate::{Cause, Peer, PublicKey};

/// A connection that has lasted this long has worked, so the pauses start afresh after it.
const STEADY: Duration = Duration::from_secs(1);

/// Why an address, or a name, has given no connection.
#[derive(Clone)]
pub(super) struct Setback {
    pub reason: String,
    /// Whether it will recur until a setting is changed.
    pub is_lasting: bool,
}

impl Setback {
    pub fn passing(reason: impl ToString) -> Self {
        Self { reason: reason.to_string(), is_lasting: false }
    }

    pub fn of(error: &Error) -> Self {
        use Cause::*;
        let is_lasting = match error {
            Error::PeerLost { cause, .. } => {
                matches!(cause, KeyRequired | KeyUnexpected | WrongKey | VersionMismatch { .. })
                    || matches!(
                        cause,
                        EncryptionRequired | CannotEncrypt | WrongServer | UnknownClient
                    )
                    || matches!(cause, IdentityRequired | IdentityUnexpected)
            }
            Error::UnknownProcedure | Error::Endpoint(crate::Error::Config(_)) => true,
            Error::Endpoint(crate::Error::Io(error)) => error.kind() == io::ErrorKind::InvalidInput,
            _ => false,
        };
        let reason = match error {
            Error::PeerLost { cause, .. } => cause.to_string(),
            other => other.to_string(),
        };
        Self { reason, is_lasting }
    }
}

pub(super) struct Candidate {
    pub address: SocketAddr,
    /// The first target that lists it, and its place there. It is `None` if none does any more.
    pub rank: Option<(usize, usize)>,
    pub state: State,
    /// When the state began.
    pub since: Instant,
    /// Its place among all attempts to connect, so that addresses take turns.
    pub last_turn: u64,
    pub setback: Option<Setback>,
    backoff: Backoff,
}

pub(super) enum State {
    /// It can be dialed from this time on.
    Idle(Instant),
    Dialing(Peer),
    /// No call is risked on a connection until its server has answered a ping on the second of these channels.
    Greeting([Peer; 2], Arc<Inbox>),
    Up(Arc<Link>, Health),
}

impl Candidate {
    pub fn new(address: SocketAddr, now: Instant) -> Self {
        let state = State::Idle(now);
        let backoff = Backoff::new();
        Self { address, rank: None, state, since: now, last_turn: 0, setback: None, backoff }
    }

    pub fn is_connecting(&self) -> bool {
        matches!(self.state, State::Dialing(_) | State::Greeting(..))
    }

    /// Its link, if that takes calls, and whether its server answers them.
    pub fn usable(&self) -> Option<(&Arc<Link>, bool)> {
        match &self.state {
            State::Up(link, health) if !link.is_retired.load(SeqCst) => {
                Some((link, health.is_good()))
            }
            _ => None,
        }
    }

    pub fn dial(&mut self, driver: &mut Driver, key: Option<PublicKey>, now: Instant) {
        let dialed = match key {
            Some(key) => driver.endpoint.start_connect_with_server_key(self.address, key),
            None => driver.endpoint.start_connect(self.address),
        };
        self.since = now;
        match dialed {
            Ok(first) => self.state = State::Dialing(first),
            Err(error) => self.fail(driver, Setback::of(&error.into()), now),
        }
    }

    /// Ends its connection, or its attempt at one.
    pub fn hang_up(&mut self, driver: &mut Driver, now: Instant) {
        match &self.state {
            State::Idle(_) => {}
            State::Dialing(first) | State::Greeting([first, _], _) => {
                driver.endpoint.disconnect(*first)
            }
            State::Up(link, _) => driver.endpoint.disconnect(link.first),
        }
        self.state = State::Idle(now + self.backoff.next());
    }

    fn fail(&mut self, driver: &mut Driver, setback: Setback, now: Instant) {
        self.hang_up(driver, now);
        self.setback = Some(setback);
    }

    /// Takes its connection further, and returns when that must next be done if nothing alerts the client.
    pub fn tend(
        &mut self,
        driver: &mut Driver,
        now: Instant,
        connect_timeout: Duration,
        alert: &Arc<Alert>,
    ) -> Option<Instant> {
        let waker = &Waker::from(Arc::clone(alert));
        if let Err(error) = self.connect(driver, now, alert, waker) {
            self.fail(driver, Setback::of(&error), now);
        }
        if self.is_connecting() && now >= self.since + connect_timeout {
            let why = match self.state {
                State::Greeting(..) => ", though it is there; its program does not poll",
                _ => "",
            };
            self.fail(
                driver,
                Setback::passing(format!("no answer in {connect_timeout:?}{why}")),
                now,
            );
        }
        let (link, health) = match &mut self.state {
            State::Idle(_) => return None,
            State::Dialing(_) | State::Greeting(..) => return Some(self.since + connect_timeout),
            State::Up(link, health) => (link, health),
        };
        if driver.endpoint.check_peer(link.first).is_err() {
            link.retire();
            if now >= self.since + STEADY {
                self.backoff = Backoff::new();
                self.state = State::Idle(now);
            } else {
                self.state = State::Idle(now + self.backoff.next());
            }
            return None;
        }
        // If only the second channel has ended, its long results would never come.
        if driver.endpoint.check_peer(link.bulk).is_err() {
            link.retire();
            driver.endpoint.start_close(link.first);
        }
        health.tend(driver, link, now, waker)
    }

    fn connect(
        &mut self,
        driver: &mut Driver,
        now: Instant,
        alert: &Arc<Alert>,
        waker: &Waker,
    ) -> Result<()> {
        if let State::Dialing(first) = self.state {
            driver.endpoint.check_peer(first).map_err(Error::of_unsent)?;
            if !driver.endpoint.is_open(first) {
                return Ok(());
            }
            let bulk = driver.endpoint.open_channel(first).unwrap_or(first);
            if bulk != first {
                driver.endpoint.post(bulk, wire::LONG_ANSWERS_HERE, &[])?;
            }
            self.greet(driver, [first, bulk])?;
        }
        while let State::Greeting(channels @ [first, bulk], ref inbox) = self.state {
            match inbox.poll_next(Some(waker)) {
                Poll::Pending => break,
                Poll::Ready(Err(Error::PeerLost { cause: Cause::TooManyPeers, .. }))
                    if bulk != first =>
                {
                    self.greet(driver, [first, first])?;
                }
                Poll::Ready(Err(error)) => return Err(error),
                Poll::Ready(Ok(_)) => {
                    let address = driver.endpoint.peer_addr(first).unwrap_or(self.address);
                    let link =
                        Link::new(address, driver.endpoint.peer_identity(first), channels, alert);
                    self.state = State::Up(Arc::new(link), Health::new());
                    self.since = now;
                    self.setback = None;
                }
            }
        }
        Ok(())
    }

    fn greet(
        &mut self,
        Driver { rpc, endpoint, .. }: &mut Driver,
        channels: [Peer; 2],
    ) -> Result<()> {
        let inbox = update(rpc.calls, endpoint, |calls, context| calls.ping(context, channels[1]))?;
        self.state = State::Greeting(channels, inbox);
        Ok(())
    }
}
