//! An RPC callback is a handler: it runs by itself, in its answer's turn.

use std::sync::Arc;

use amcell::rpc::{Caller, Rpc, service};
use amcell::{Builder, Endpoint, Event, Peer, RequestId};

use crate::rig::{Rig, millis};

service! {
    trait Nothing for NothingClient {
        fn nothing();
    }
}

struct Idler;

impl Nothing for Idler {
    fn nothing(&mut self, _: &mut Caller) {}
}

/// Polls once, after time enough for all that was sent to have arrived.
fn poll_later(rig: &Rig, endpoint: &mut Endpoint) {
    rig.network().sleep(millis(60)).unwrap();
    endpoint.poll().unwrap();
}

/// A server and a client that poll only when the test says.
fn pair(rig: &Rig, client: Builder) -> (Endpoint, Endpoint, Peer) {
    let mut server = Endpoint::builder();
    Idler.serve(&mut server);
    let (server, client, peer) = rig.pair(server, client);
    (server.stop(), client, peer)
}

#[test]
fn a_callback_does_not_run_inside_a_handler_that_makes_a_call() {
    const POKE: RequestId<()> = RequestId::named("poke");
    let (rig, mut builder) = (Rig::perfect(), Endpoint::builder());
    let (rpc, log) = (Rpc::install(&mut builder), builder.state(Vec::new()));
    builder.on_request_with(POKE, log, move |log, mut request, ()| {
        NothingClient::new(rpc, request.peer())
            .nothing()
            .post(&mut request)
            .unwrap()
            .cancel(&mut request);
        log.push("poked");
    });
    let (mut server, mut client, peer) = pair(&rig, builder);
    NothingClient::new(rpc, peer)
        .nothing()
        .then(&mut client, move |context, _| context[log].push("answered"));
    client.flush();
    poll_later(&rig, &mut server);
    let caller = server.peers().next().unwrap();
    server.request(caller, POKE, ()).unwrap();
    poll_later(&rig, &mut client);
    assert_eq!(client[log], ["answered", "poked"]);
}

#[test]
fn a_callback_runs_before_its_peer_is_said_to_have_gone() {
    let (rig, mut builder) = (Rig::perfect(), Endpoint::builder());
    let log = builder.state(Vec::new());
    builder.on_event_with(log, |log, _, event| {
        log.extend(matches!(event, Event::Disconnected(..)).then_some("gone"))
    });
    let rpc = Rpc::install(&mut builder);
    let (mut server, mut client, peer) = pair(&rig, builder);
    NothingClient::new(rpc, peer)
        .nothing()
        .then(&mut client, move |context, result| context[log].extend(result.map(|()| "answered")));
    client.flush();
    poll_later(&rig, &mut server);
    drop(server);
    poll_later(&rig, &mut client);
    assert_eq!(client[log], ["answered", "gone"]);
}

#[test]
fn a_poll_stops_after_one_slow_callback() {
    let (rig, mut builder) = (Arc::new(Rig::perfect()), Endpoint::builder());
    let (rpc, ran) = (Rpc::install(&mut builder), builder.state(0));
    let (mut server, mut client, peer) = pair(&rig, builder);
    for rig in std::iter::repeat_n(Arc::downgrade(&rig), 10) {
        NothingClient::new(rpc, peer).nothing().then(&mut client, move |context, _| {
            rig.upgrade().unwrap().network().sleep(millis(2)).unwrap();
            context[ran] += 1;
        });
    }
    client.flush();
    poll_later(&rig, &mut server);
    poll_later(&rig, &mut client);
    assert_eq!(client[ran], 1);
}
