//! Letting a benchmark say how the server waits, so that amcell and its baseline wait alike.

use amcell::{Builder, Context, Endpoint, Event, Peer, State, Waiting};

use crate::Result;
use crate::protocol::{SET_SLEEPING, SET_SPINNING};

/// The way of waiting that a client has asked for, which lasts while that client is connected.
#[derive(Clone, Copy)]
pub struct ChosenWaiting(State<Option<(Peer, Waiting)>>);

impl ChosenWaiting {
    pub fn install(builder: &mut Builder) -> Self {
        let key = builder.state(None);
        for (id, waiting) in [(SET_SLEEPING, Waiting::Sleep), (SET_SPINNING, Waiting::Spin)] {
            builder.on_request_with(id, key, move |chosen, request, is_on| {
                *chosen = (is_on != 0).then(|| (request.peer(), waiting));
            });
        }
        builder.on_event_with(key, |chosen, _, event| {
            chosen.take_if(
                |(peer, _)| matches!(event, Event::Disconnected(gone, _) if gone == *peer),
            );
        });
        Self(key)
    }

    pub fn serve_until(
        self,
        endpoint: &mut Endpoint,
        is_done: impl Fn(&Context) -> bool,
    ) -> Result {
        while !is_done(endpoint) {
            let chosen = endpoint[self.0];
            endpoint.set_waiting(chosen.map_or(Waiting::SpinThenSleep, |(_, waiting)| waiting));
            endpoint.poll_until(|context| context[self.0] != chosen || is_done(context))?;
        }
        Ok(())
    }
}
