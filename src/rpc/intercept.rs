//! Code that runs around every call, at the client or the server.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::error::{Error, Refusal};
use super::metadata::Metadata;
use crate::unwind::shielded;
use crate::{Clock, Context, Peer, PublicKey};

/// A timeout travels in whole milliseconds, rounded up. So a caller gives up, and cancels, a little
/// before the deadline that its server has.
const DEADLINE_MARGIN: Duration = Duration::from_millis(3);

/// Code that runs around every call of a client or a server, for example to check a token.
///
/// Both methods hold up the call and its thread, so they must be quick and must not wait. A closure that takes
/// `&mut CallInfo` is an interceptor that has only [`before`](Self::before).
///
/// ```
/// use amcell::rpc::{CallInfo, Interceptor, Refusal};
///
/// fn require_token(token: String) -> impl Interceptor {
///     move |call: &mut CallInfo| match call.metadata().get("token") {
///         Some(given) if given == token => Ok(()),
///         _ => Err(call.refuse(Refusal::Unauthenticated, "wrong token")),
///     }
/// }
/// ```
pub trait Interceptor: Send + Sync + 'static {
    /// Runs before the call is sent, or before its arguments are decoded, in the order in which the
    /// interceptors were added. It can change the metadata.
    ///
    /// # Errors
    /// A reason refuses the call, which then ends with [`Error::Refused`]. So does a panic.
    /// [`CallInfo::refuse`] gives the reason a kind.
    fn before(&self, call: &mut CallInfo) -> Result<(), String> {
        let _ = call;
        Ok(())
    }

    /// Runs once when the call or its stream has ended, in the opposite order, also if the call was
    /// refused before it reached this interceptor. On a server, `duration` counts from its arrival,
    /// and a call that ends at its deadline is [`Error::TimedOut`], whichever side noticed first.
    fn after(&self, call: &CallInfo, outcome: Result<(), &Error>, duration: Duration) {
        let _ = (call, outcome, duration);
    }
}

impl<F: Fn(&mut CallInfo) -> Result<(), String> + Send + Sync + 'static> Interceptor for F {
    fn before(&self, call: &mut CallInfo) -> Result<(), String> {
        self(call)
    }
}

/// What an [`Interceptor`] knows of a call.
#[derive(Clone, Debug)]
pub struct CallInfo {
    pub(super) procedure: &'static str,
    pub(super) is_incoming: bool,
    pub(super) peer: Option<Peer>,
    pub(super) peer_addr: Option<SocketAddr>,
    pub(super) peer_identity: Option<PublicKey>,
    pub(super) deadline: Option<Instant>,
    pub(super) metadata: Metadata,
    pub(super) trace: super::trace::Trace,
    refusal: Refusal,
    /// Whether it is in the gauge of calls that are under way.
    #[cfg(feature = "metrics")]
    pub(super) is_gauged: bool,
}

impl CallInfo {
    /// A call whose peer is not known yet, and that has no deadline.
    #[inline]
    pub(super) fn new(procedure: &'static str, is_incoming: bool, metadata: Metadata) -> Self {
        Self {
            procedure,
            is_incoming,
            peer: None,
            peer_addr: None,
            peer_identity: None,
            deadline: None,
            metadata,
            trace: Default::default(),
            refusal: Refusal::Other,
            #[cfg(feature = "metrics")]
            is_gauged: false,
        }
    }

    #[inline]
    pub(super) fn set_peer(&mut self, context: &Context, peer: Peer) {
        self.peer = Some(peer);
        self.peer_addr = context.peer_addr(peer);
        self.peer_identity = context.peer_identity(peer);
    }

    /// The error with which an interceptor refuses this call for a reason of this `kind`.
    #[must_use = "the call is refused only if `before` returns this"]
    pub fn refuse(&mut self, kind: Refusal, reason: impl Into<String>) -> String {
        self.refusal = kind;
        reason.into()
    }

    /// The procedure, as `Trait.name`.
    pub fn procedure(&self) -> &'static str {
        self.procedure
    }

    /// Whether this side serves the call.
    pub fn is_incoming(&self) -> bool {
        self.is_incoming
    }

    /// The other side. For an async client, it is the server that the call is first sent to, or
    /// `None` if none could be reached.
    pub fn peer(&self) -> Option<Peer> {
        self.peer
    }

    /// The other side's address, if it is connected.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.peer_addr
    }

    /// Who the other side has proved to be, if it has an [identity](crate::Builder::identity).
    pub fn peer_identity(&self) -> Option<PublicKey> {
        self.peer_identity
    }

    /// When the call times out, by this side's clock.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// The call's metadata.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The call's metadata, to change. On a server, the procedure sees the changes.
    pub fn metadata_mut(&mut self) -> &mut Metadata {
        &mut self.metadata
    }
}

/// The interceptors of one client or server.
#[derive(Clone, Default)]
pub(super) struct Interceptors(Option<Arc<[Arc<dyn Interceptor>]>>);

impl Interceptors {
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn add(&mut self, interceptor: impl Interceptor) {
        let earlier = self.0.iter().flat_map(|all| all.iter().cloned());
        self.0 = Some(earlier.chain([Arc::new(interceptor) as _]).collect());
    }

    /// Runs each `before`, and returns the observation that will run each `after`. If an interceptor
    /// refuses the call, each `after` runs at once.
    pub fn begin(
        &self,
        call: &mut CallInfo,
        start: impl FnOnce() -> (Time, Instant),
    ) -> Result<Observation, Error> {
        let Some(all) = &self.0 else { return Ok(Observation(None)) };
        let (clock, started_at) = start();
        let verdict = shielded(|| all.iter().try_for_each(|each| each.before(call)));
        let observed = Observed { all: Arc::clone(all), call: call.clone(), clock, started_at };
        let mut observation = Observation(Some(Box::new(observed)));
        match verdict.unwrap_or_else(|| Err("an interceptor panicked".into())) {
            Ok(()) => Ok(observation),
            Err(reason) => {
                let error = Error::Refused { kind: call.refusal, reason };
                observation.finish_with(Some(&error));
                Err(error)
            }
        }
    }
}

/// The clock that a call's times are by.
pub(super) enum Time {
    Endpoint(Clock),
    #[cfg(feature = "tokio")]
    Tokio,
}

impl Time {
    fn now(&self) -> Instant {
        match self {
            Self::Endpoint(clock) => clock.now(),
            #[cfg(feature = "tokio")]
            Self::Tokio => tokio::time::Instant::now().into_std(),
        }
    }
}

/// Runs the interceptors' `after` once for a call. Dropping it unfinished reports a cancellation.
#[derive(Default)]
pub(super) struct Observation(Option<Box<Observed>>);

struct Observed {
    all: Arc<[Arc<dyn Interceptor>]>,
    call: CallInfo,
    clock: Time,
    started_at: Instant,
}

impl Observation {
    /// As [`Self::finish_with`], for an error that is only made if someone wants it.
    pub fn finish(&mut self, error: impl FnOnce() -> Option<Error>) {
        if self.0.is_some() {
            self.finish_with(error().as_ref());
        }
    }

    /// Only the first call has an effect.
    pub fn finish_with(&mut self, error: Option<&Error>) {
        let Some(observed) = self.0.take() else { return };
        let now = observed.clock.now();
        let is_late = |margin| observed.call.deadline.is_some_and(|at| now + margin >= at);
        let error = match error {
            Some(Error::Cancelled) if is_late(DEADLINE_MARGIN) => Some(&Error::TimedOut),
            None if observed.call.is_incoming && is_late(Duration::ZERO) => Some(&Error::TimedOut),
            other => other,
        };
        let duration = now.saturating_duration_since(observed.started_at);
        for each in observed.all.iter().rev() {
            shielded(|| each.after(&observed.call, error.map_or(Ok(()), Err), duration));
        }
    }
}

impl Drop for Observation {
    fn drop(&mut self) {
        let is_panic = std::thread::panicking;
        self.finish(|| Some(if is_panic() { Error::Panicked } else { Error::Cancelled }));
    }
}
