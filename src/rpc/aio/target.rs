//! A name or a resolver that a client has been given, and what it has last stood for.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::backoff::Backoff;
use super::candidate::Setback;
use crate::PublicKey;

/// A look-up counts as failed after this long, which is what glibc allows three silent name servers. Its
/// answer is still used if it comes.
const LOOKUP_TIME: Duration = Duration::from_secs(30);

type Resolve = Arc<dyn Fn() -> io::Result<Vec<SocketAddr>> + Send + Sync>;

pub(super) struct Target {
    pub name: String,
    /// The public key that its servers must have, if that is not the endpoint's `server_key`.
    pub key: Option<PublicKey>,
    /// An address needs none.
    resolve: Option<Resolve>,
    /// The last answer. It outlasts look-ups that fail.
    pub addresses: Vec<SocketAddr>,
    /// Why the last look-up gave no address.
    pub setback: Option<Setback>,
    /// The look-up that is under way, and when it began.
    lookup: Option<(JoinHandle<io::Result<Vec<SocketAddr>>>, Instant)>,
    /// When the last one ended, and the pause after that while the client lacks a server.
    last: Option<(Instant, Duration)>,
    backoff: Backoff,
}

impl Target {
    pub fn of_name(name: String, key: Option<PublicKey>) -> Self {
        let mut target = Self { key, ..Self::new(name.clone(), None) };
        match name.parse() {
            Ok(address) => target.addresses.push(address),
            Err(_) => target.resolve = Some(Arc::new(move || crate::resolve::look_up(&name))),
        }
        target
    }

    pub fn new(name: String, resolve: Option<Resolve>) -> Self {
        let addresses = Vec::new();
        let backoff = Backoff::new();
        Self {
            name,
            key: None,
            resolve,
            addresses,
            setback: None,
            lookup: None,
            last: None,
            backoff,
        }
    }

    /// When its first look-up began, until that has ended.
    pub fn unknown_since(&self) -> Option<Instant> {
        self.lookup.as_ref().filter(|_| self.last.is_none()).map(|&(_, since)| since)
    }

    /// Takes the answer of a look-up, and returns whether its addresses have changed.
    pub fn take_answer(&mut self, now: Instant, alert: &Waker) -> bool {
        let Some((task, _)) = &mut self.lookup else { return false };
        let polled = Pin::new(&mut tokio::task::coop::unconstrained(task))
            .poll(&mut Context::from_waker(alert));
        let Poll::Ready(joined) = polled else { return false };
        self.lookup = None;
        self.last = Some((now, self.backoff.next()));
        match joined.unwrap_or_else(|_| Err(io::Error::other("it has panicked"))) {
            Ok(addresses) => {
                self.setback = addresses.is_empty().then(|| Setback::passing("it has no address"));
                std::mem::replace(&mut self.addresses, addresses) != self.addresses
            }
            Err(error) => {
                self.setback = Some(Setback::of(&error.into()));
                false
            }
        }
    }

    /// Starts a look-up if one is due, and returns when this must next be called. They come at this `interval`,
    /// and sooner while the client `is_short` of a server.
    pub fn tend(
        &mut self,
        now: Instant,
        is_short: bool,
        interval: Duration,
        alert: &Waker,
    ) -> Option<Instant> {
        let resolve = Arc::clone(self.resolve.as_ref()?);
        if let Some((_, since)) = self.lookup {
            if now < since + LOOKUP_TIME {
                return Some(since + LOOKUP_TIME);
            }
            self.setback = Some(Setback::passing("its look-up has not ended in 30 s"));
            return None;
        }
        if let Some((ended_at, pause)) = &mut self.last {
            if !is_short && now >= *ended_at + *pause {
                self.backoff = Backoff::new();
                *pause = Duration::ZERO;
            }
            let due_at = *ended_at + if is_short { interval.min(*pause) } else { interval };
            if now < due_at {
                return Some(due_at);
            }
        }
        self.lookup = Some((tokio::task::spawn_blocking(move || resolve()), now));
        // The next round takes the answer, or asks to be told of it.
        alert.wake_by_ref();
        None
    }
}
