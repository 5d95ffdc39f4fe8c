//! Letting a benchmark say how the server waits, so that amcell and its baseline wait alike.

use std::time::{Duration, Instant};

use amcell::{Builder, Context, Endpoint, Event, Peer, State, Waiting};

use crate::Result;
use crate::protocol::{SET_SLEEPING, SET_SPINNING};

/// Long enough for a client on this host to acknowledge an answer, and within a row's warm-up.
const LEAST_REST: Duration = Duration::from_micros(300);

#[derive(Clone, Copy, PartialEq)]
enum Choice {
    Usual,
    /// What a client has asked for, which lasts while that client is connected.
    Asked(Peer, Waiting),
    /// No spinning, until something wakes the endpoint after this time.
    Rest(Instant),
}

/// The way that the server is to wait.
#[derive(Clone, Copy)]
pub struct ChosenWaiting(State<Choice>);

impl ChosenWaiting {
    pub fn install(builder: &mut Builder) -> Self {
        let key = builder.state(Choice::Usual);
        for (id, waiting) in [(SET_SLEEPING, Waiting::Sleep), (SET_SPINNING, Waiting::Spin)] {
            builder.on_request_with(id, key, move |choice, request, is_on| {
                *choice =
                    if is_on != 0 { Choice::Asked(request.peer(), waiting) } else { Choice::Usual };
            });
        }
        builder.on_event_with(key, |choice, _, event| {
            if matches!((*choice, event), (Choice::Asked(peer, _), Event::Disconnected(gone, _)) if gone == peer)
            {
                *choice = Choice::Usual;
            }
        });
        Self(key)
    }

    /// Has the endpoint sleep after this message, which comes just before some row's turn. If it
    /// spun, it would find that row's server on its core, and give up spinning well into its own turn.
    pub fn rest(self, context: &mut Context) {
        if !matches!(context[self.0], Choice::Asked(..)) {
            context[self.0] = Choice::Rest(context.now() + LEAST_REST);
        }
    }

    pub fn serve_until(
        self,
        endpoint: &mut Endpoint,
        is_done: impl Fn(&Context) -> bool,
    ) -> Result {
        while !is_done(endpoint) {
            let choice = endpoint[self.0];
            endpoint.set_waiting(match choice {
                Choice::Usual => Waiting::SpinThenSleep,
                Choice::Asked(_, waiting) => waiting,
                Choice::Rest(_) => Waiting::Sleep,
            });
            endpoint.poll_until(|context| {
                if matches!(context[self.0], Choice::Rest(until) if context.now() >= until) {
                    context[self.0] = Choice::Usual;
                }
                context[self.0] != choice || is_done(context)
            })?;
        }
        Ok(())
    }
}
