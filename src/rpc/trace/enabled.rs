//! Spans for calls, joined across hosts by the W3C's `traceparent`.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use tracing::Span;
use tracing::field::Empty;

use crate::rpc::{CallInfo, Error, Interceptor};

const KEY: &str = "traceparent";
const STATE_KEY: &str = "tracestate";
/// W3C Trace Context asks that 512 characters be passed on. Much more could crowd a call's own metadata out.
const MAX_STATE_BYTES: usize = 1024;
const TARGET: &str = "amcell::rpc";

/// An [`Interceptor`] that gives each call a [`tracing`] span, in a trace that continues across
/// hosts. Add it first, to clients and to servers.
///
/// The spans are `rpc.call` at a client and `rpc.serve` at a server, and a procedure runs inside the
/// second. Their fields are `procedure`, `peer`, `trace_id`, `span_id` and `parent_id`, and each ends
/// with an event that has the `duration` and any `error`. All have the target `amcell::rpc` and the level
/// info, but for a failure, which is a warning. Calls that a procedure makes stay in its trace.
///
/// The IDs travel as the metadata `traceparent`, in the form of W3C Trace Context. To continue a trace
/// from elsewhere, such as an HTTP request, give a call that metadata. A `tracestate` beside it is passed on
/// too, as far as its first entries fit in 1,024 bytes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Tracing {}

impl Tracing {
    /// The interceptor, to add to a client or a server.
    pub fn new() -> Self {
        Self {}
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Ids {
    trace: u128,
    span: u64,
    flags: u8,
}

/// What the calls of a procedure take from its own.
#[derive(Clone, Debug)]
struct Parent {
    ids: Ids,
    state: Option<Arc<str>>,
}

thread_local! {
    /// That of the procedure that is running on this thread.
    static CURRENT: RefCell<Option<Parent>> = const { RefCell::new(None) };
}

impl Ids {
    fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('-');
        let mut next = |digits| {
            let is_hex =
                |part: &&str| part.len() == digits && part.bytes().all(|it| it.is_ascii_hexdigit());
            u128::from_str_radix(parts.next().filter(is_hex)?, 16).ok()
        };
        let version = next(2)?;
        let trace = next(32)?;
        let span = next(16)? as u64;
        let flags = next(2)? as u8;
        (version != 0xFF && trace != 0 && span != 0).then_some(Self { trace, span, flags })
    }

    /// A new span under `parent`, or the first of a new trace.
    fn under(parent: Option<Self>) -> Self {
        let mut random = crate::random::rng();
        Self {
            span: random.u64(1..),
            ..parent.unwrap_or_else(|| Self { trace: random.u128(1..), span: 0, flags: 1 })
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(in crate::rpc) struct Trace(Option<(Parent, Span)>);

impl Trace {
    /// Runs `body` inside the call's span, and has the calls that it makes join the trace.
    pub fn in_scope<R>(&self, body: impl FnOnce() -> R) -> R {
        struct Restore(Option<Parent>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0.take());
            }
        }
        let Some((parent, span)) = &self.0 else { return body() };
        let _restore = Restore(CURRENT.replace(Some(parent.clone())));
        span.in_scope(body)
    }
}

/// As many whole entries of a `tracestate` as may be passed on.
fn first_entries(mut state: &str) -> Option<&str> {
    while state.len() > MAX_STATE_BYTES {
        state = state.rsplit_once(',')?.0;
    }
    Some(state)
}

impl Interceptor for Tracing {
    fn before(&self, call: &mut CallInfo) -> Result<(), String> {
        let given = call.metadata.get(KEY).and_then(Ids::parse);
        let current = CURRENT.with_borrow(Option::clone).filter(|_| !call.is_incoming);
        let state = match given {
            Some(_) => call.metadata.get(STATE_KEY).and_then(first_entries).map(Arc::from),
            None => current.as_ref().and_then(|current| current.state.clone()),
        };
        let parent = given.or(current.map(|current| current.ids));
        let ids = Ids::under(parent);
        macro_rules! span {
            ($($head:tt)*) => {
                tracing::info_span!(
                    target: TARGET,
                    $($head)*,
                    procedure = call.procedure,
                    peer = call.peer_addr.map(tracing::field::display),
                    trace_id = %format_args!("{:032x}", ids.trace),
                    span_id = %format_args!("{:016x}", ids.span),
                    parent_id = Empty,
                )
            };
        }
        let span =
            if call.is_incoming { span!(parent: None, "rpc.serve") } else { span!("rpc.call") };
        if let Some(parent) = parent {
            span.record("parent_id", format_args!("{:016x}", parent.span));
        }
        if !call.is_incoming {
            let Ids { trace, span, flags } = ids;
            call.metadata.insert(KEY, format!("00-{trace:032x}-{span:016x}-{flags:02x}"));
            if let Some(state) = state.as_deref().filter(|_| call.metadata.get(STATE_KEY).is_none())
            {
                call.metadata.insert(STATE_KEY, state);
            }
        }
        call.trace = Trace(Some((Parent { ids, state }, span)));
        Ok(())
    }

    fn after(&self, call: &CallInfo, outcome: Result<(), &Error>, duration: Duration) {
        let Some((_, span)) = &call.trace.0 else { return };
        match outcome {
            Ok(()) => tracing::info!(target: TARGET, parent: span, ?duration, "done"),
            Err(error) => {
                tracing::warn!(target: TARGET, parent: span, ?duration, error = error.to_string(), "failed")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_well_formed_parent_is_continued() {
        let good = format!("00-{:032x}-{:016x}-01", 0xAB, 7);
        assert_eq!(Ids::parse(&good), Some(Ids { trace: 0xAB, span: 7, flags: 1 }));
        for (from, to) in [("ab", "00"), ("7-", "0-"), ("-01", ""), ("-01", "-+1"), ("ab", "é")] {
            assert_eq!(Ids::parse(&good.replace(from, to)), None, "{from} as {to}");
        }
    }
}
