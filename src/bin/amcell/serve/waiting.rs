//! Letting a benchmark say how the server waits, so that it does as the baseline beside it does.

use amcell::{Builder, Context, Endpoint, Event, Peer, State, Waiting};

use crate::Result;
use crate::protocol::{SET_SLEEPING, SET_SPINNING};

/// The way of waiting that a client has asked for, which lasts while that is connected.
#[derive(Clone, Copy)]
pub struct Wish(State<Option<(Peer, Waiting)>>);

impl Wish {
    pub fn install(builder: &mut Builder) -> Self {
        let key = builder.state(None);
        for (id, waiting) in [(SET_SLEEPING, Waiting::Sleep), (SET_SPINNING, Waiting::Spin)] {
            builder.on_request_with(id, key, move |wish, request, is_on| {
                *wish = (is_on != 0).then(|| (request.peer(), waiting));
            });
        }
        builder.on_event_with(key, |wish, _, event| {
            wish.take_if(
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
            let wish = endpoint[self.0];
            endpoint.set_waiting(wish.map_or(Waiting::SpinThenSleep, |(_, waiting)| waiting));
            endpoint.poll_until(|context| context[self.0] != wish || is_done(context))?;
        }
        Ok(())
    }
}
