//! Counts and durations of calls, for the `metrics` crate.

use std::time::Duration;

use super::{CallInfo, Error, Interceptor, Refusal};

/// An [`Interceptor`] that reports each call to the recorder of the [`metrics`] crate. Add it first, to
/// clients or to servers.
///
/// | name | kind | labels |
/// |---|---|---|
/// | `amcell_rpc_calls_total` | counter | `side`, `procedure`, `outcome` |
/// | `amcell_rpc_duration_seconds` | histogram | the same |
/// | `amcell_rpc_calls_under_way` | gauge | `side`, `procedure` |
/// | `amcell_rpc_blocked_milliseconds_total` | counter | `procedure` |
///
/// `side` is `client` or `server`. `outcome` is `ok`, or the name of the [`Error`], as in `timed_out`, with
/// a refusal's kind, as in `refused_overloaded`. All labels come from this program, so no peer can add one.
/// The last counts each time of over 10 ms for which an async procedure has kept its thread.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Metrics {}

impl Metrics {
    /// The interceptor, to add to a client or a server.
    pub fn new() -> Self {
        Self {}
    }
}

fn side(call: &CallInfo) -> &'static str {
    if call.is_incoming { "server" } else { "client" }
}

fn under_way(call: &CallInfo) -> metrics::Gauge {
    metrics::gauge!("amcell_rpc_calls_under_way", "side" => side(call), "procedure" => call.procedure)
}

impl Interceptor for Metrics {
    fn before(&self, call: &mut CallInfo) -> Result<(), String> {
        under_way(call).increment(1);
        call.is_gauged = true;
        Ok(())
    }

    fn after(&self, call: &CallInfo, outcome: Result<(), &Error>, duration: Duration) {
        // An earlier interceptor may have refused the call before this one saw it.
        if call.is_gauged {
            under_way(call).decrement(1);
        }
        let outcome = outcome.map_or_else(label, |()| "ok");
        let labels = [("side", side(call)), ("procedure", call.procedure), ("outcome", outcome)];
        metrics::counter!("amcell_rpc_calls_total", &labels).increment(1);
        metrics::histogram!("amcell_rpc_duration_seconds", &labels).record(duration);
    }
}

/// Times one poll of an async procedure, until it is dropped.
#[cfg(feature = "tokio")]
pub(super) struct PollTimer(&'static str, std::time::Instant);

#[cfg(feature = "tokio")]
impl PollTimer {
    /// A shorter time may only be that of other threads on its core.
    const BLOCKED: Duration = Duration::from_millis(10);

    pub fn start(procedure: &'static str) -> Self {
        Self(procedure, std::time::Instant::now())
    }
}

#[cfg(feature = "tokio")]
impl Drop for PollTimer {
    fn drop(&mut self) {
        let time = self.1.elapsed();
        if time > Self::BLOCKED {
            metrics::counter!("amcell_rpc_blocked_milliseconds_total", "procedure" => self.0)
                .increment(time.as_millis() as u64);
        }
    }
}

fn label(error: &Error) -> &'static str {
    match error {
        Error::UnknownProcedure => "unknown_procedure",
        Error::Panicked => "panicked",
        Error::Abandoned => "abandoned",
        Error::Busy => "busy",
        Error::TimedOut => "timed_out",
        Error::Cancelled => "cancelled",
        Error::ArgumentsTooLarge => "arguments_too_large",
        Error::ResultTooLarge => "result_too_large",
        Error::PeerLost { .. } => "peer_lost",
        Error::Stopped => "stopped",
        Error::Endpoint(_) => "endpoint",
        Error::InvalidArguments { .. } => "invalid_arguments",
        Error::InvalidResult { .. } => "invalid_result",
        Error::Refused { kind: Refusal::Other, .. } => "refused",
        Error::Refused { kind: Refusal::Overloaded, .. } => "refused_overloaded",
        Error::Refused { kind: Refusal::Unauthenticated, .. } => "refused_unauthenticated",
        Error::Refused { kind: Refusal::Forbidden, .. } => "refused_forbidden",
        Error::Draining => "draining",
        Error::Unavailable { .. } => "unavailable",
        Error::Failed { .. } | Error::NotDrained { .. } => "failed",
    }
}
