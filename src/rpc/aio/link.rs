//! What a client's calls share with its task: the connections that they can use, and how those have done.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::task::Wake;
use std::time::Duration;

use tokio::sync::Notify;

use crate::{Peer, PublicKey};

/// How much of the way to a new sample the mean time of calls moves.
const GAIN: f32 = 1.0 / 8.0;
/// Of two servers, neither is chosen more than 2 to this power times as often. So one that has been slow goes
/// on being measured.
const MAX_DOUBLINGS: f32 = 5.0;

/// Has the client's task look at its servers.
#[derive(Default)]
pub(super) struct Alert(pub Notify);

impl Wake for Alert {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

/// A connection whose server has said that it takes calls. Each attempt of a call holds a reference.
pub(super) struct Link {
    pub address: SocketAddr,
    pub identity: Option<PublicKey>,
    /// For short calls.
    pub first: Peer,
    /// For long values and streams. It is `first` if the server has no channels.
    pub bulk: Peer,
    /// It takes no new calls, as its server drains or is lost.
    pub is_retired: AtomicBool,
    /// The attempts that have had no answer yet.
    pub awaited: AtomicUsize,
    pub answers: AtomicU64,
    /// The attempts that have timed out since the last answer.
    pub timeouts: AtomicU32,
    /// Whether the client's task looks at those counts from time to time.
    pub is_watched: AtomicBool,
    /// The bits of the mean of the binary logarithms of its calls' seconds, which is NaN at first. One very slow
    /// call moves such a mean only a little.
    log_time: AtomicU32,
    alert: Arc<Alert>,
}

impl Link {
    pub fn new(
        address: SocketAddr,
        identity: Option<PublicKey>,
        [first, bulk]: [Peer; 2],
        alert: &Arc<Alert>,
    ) -> Self {
        Self {
            address,
            identity,
            first,
            bulk,
            is_retired: false.into(),
            awaited: 0.into(),
            answers: 0.into(),
            timeouts: 0.into(),
            is_watched: false.into(),
            log_time: f32::NAN.to_bits().into(),
            alert: Arc::clone(alert),
        }
    }

    pub fn retire(&self) {
        if !self.is_retired.swap(true, SeqCst) {
            self.alert.0.notify_one();
        }
    }

    pub fn on_start(&self) {
        self.awaited.fetch_add(1, SeqCst);
        if !self.is_watched.load(SeqCst) && !self.is_watched.swap(true, SeqCst) {
            self.alert.0.notify_one();
        }
    }

    pub fn on_answer(&self) {
        self.answers.fetch_add(1, Relaxed);
        self.timeouts.store(0, Relaxed);
    }

    fn log_time(&self) -> f32 {
        f32::from_bits(self.log_time.load(Relaxed))
    }

    /// Counts a call that `took` so long. Two threads may lose one of their samples, which does no harm.
    pub fn note_time(&self, took: Duration) {
        let mean = self.log_time();
        let sample = took.as_secs_f32().max(1e-6).log2();
        let mean = if mean.is_nan() { sample } else { mean + GAIN * (sample - mean) };
        self.log_time.store(mean.to_bits(), Relaxed);
    }

    /// Counts a call that it was too busy for. That was quick, but must not attract more.
    pub fn note_overload(&self) {
        // A server that is never measured otherwise counts as taking a millisecond.
        let mean = if self.log_time().is_nan() { -10.0 } else { self.log_time() };
        self.log_time.store((mean + 1.0).min(MAX_DOUBLINGS).to_bits(), Relaxed);
    }
}

/// Chooses among `links` by chance, and by how long a call would take at each: two are drawn, and each wins in
/// inverse proportion to its mean time and its calls under way. Always taking the best would have all clients
/// rush to one server.
pub(super) fn choose<'a>(links: &'a [Arc<Link>], passed_over: &[Peer]) -> Option<&'a Arc<Link>> {
    let is_usable =
        |link: &&Arc<Link>| !link.is_retired.load(SeqCst) && !passed_over.contains(&link.first);
    if let [only] = links {
        return Some(only).filter(is_usable);
    }
    let mut random = crate::random::rng();
    let (before, after) = links.split_at(random.usize(..=links.len().checked_sub(1)?));
    let one = after.iter().chain(before).find(is_usable)?;
    let others = || links.iter().filter(is_usable).filter(|link| !Arc::ptr_eq(link, one));
    let Some(other) = others().nth(random.usize(..others().count().max(1))) else {
        return Some(one);
    };
    let load = |link: &Link| ((link.awaited.load(Relaxed) + 1) as f32).log2();
    let slower_by = one.log_time() - other.log_time();
    let doublings = load(one) - load(other) + if slower_by.is_nan() { 0.0 } else { slower_by };
    let odds_against = doublings.clamp(-MAX_DOUBLINGS, MAX_DOUBLINGS).exp2();
    Some(if random.f32() * (1.0 + odds_against) < 1.0 { one } else { other })
}
