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

#[cfg(test)]
mod tests {
    use amcell::RequestId;
    use amcell::sim::{Faults, Network};

    use super::*;

    const REST: RequestId<()> = RequestId::named("rest");
    const NOTE_CHOICE: RequestId<()> = RequestId::named("note-choice");

    #[test]
    fn a_rest_ends_by_itself_and_never_replaces_what_a_client_has_asked_for() -> Result {
        let network = Network::new(1, Faults::default());
        let mut builder = Endpoint::builder();
        let (waiting, noted) = (ChosenWaiting::install(&mut builder), builder.state(Vec::new()));
        builder.on_request(REST, move |mut request, ()| waiting.rest(&mut request));
        builder.on_request_with(NOTE_CHOICE, noted, move |noted, request, ()| {
            noted.push(request[waiting.0]);
        });
        let mut server = builder.bind_simulated(&network, "10.0.0.1:5348")?;
        let server = network.spawn(move || {
            let served = waiting.serve_until(&mut server, |server| server[noted].len() == 4);
            served.map(|()| server[noted].clone())
        });

        let mut client = Endpoint::builder().bind_simulated(&network, "10.0.0.2:0")?;
        let peer = client.connect("10.0.0.1:5348")?;
        client.request(peer, REST, ())?;
        for _ in 0..3 {
            client.request(peer, NOTE_CHOICE, ())?;
            client.poll_for(2 * LEAST_REST)?;
        }
        client.request(peer, SET_SLEEPING, 1)?;
        client.request(peer, REST, ())?;
        client.request(peer, NOTE_CHOICE, ())?;
        client.wait_handled(peer)?;

        // The second note may be what wakes the server, and so come before the end of the rest.
        let noted = server.join()?;
        assert!(matches!(
            noted[..],
            [Choice::Rest(_), _, Choice::Usual, Choice::Asked(_, Waiting::Sleep)]
        ));
        Ok(())
    }
}
