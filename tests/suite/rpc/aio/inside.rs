//! What a running server or client shows, and what an operator can do to it.

use amcell::rpc::aio::ClientState;
use amcell::rpc::{CallInfo, Error, Refusal};

use super::*;

#[tokio::test]
async fn both_ends_show_their_peers_with_their_calls_and_bytes() {
    let (builder, probe) = lab();
    let endpoints = if cfg!(target_os = "linux") { 2 } else { 1 };
    let server = builder.max_running(2).endpoints(endpoints).bind("127.0.0.1:0").await.unwrap();
    let client =
        Client::builder().address(server.local_addr()).configure(|it| it.shared_memory(false));
    let (client, _idle) = (client.connect().await.unwrap(), connect(server.local_addr()).await);
    let lab = LabClient::new(client.clone());
    let waits = [(); 5].map(|()| tokio::spawn(lab.wait()));
    probe.until_running(2).await;
    let long = tokio::spawn(lab.echo(vec![0; 100_000]));
    let busiest = async || server.peers().await.into_iter().max_by_key(|peer| peer.calls).unwrap();
    until_async(async || busiest().await.waiting_calls == 4).await;

    let (theirs, ours) = (busiest().await, client.peers().await.remove(0));
    assert_eq!((server.peers().await.len(), theirs.calls, ours.calls), (2, 6, 6));
    assert!((100_000..110_000).contains(&theirs.held_bytes), "{theirs:?}");
    assert!(
        ours.address == server.local_addr() && ours.round_trip.is_some() && ours.cells_sent > 2500,
        "{ours:?}"
    );
    probe.gate.add_permits(5);
    assert!(
        futures_util::future::join_all(waits).await.iter().all(Result::is_ok) && long.await.is_ok()
    );
    let is_at_rest = |peer: aio::PeerStatus| peer.calls + peer.waiting_calls + peer.held_bytes == 0;
    until_async(async || is_at_rest(busiest().await) && is_at_rest(client.peers().await.remove(0)))
        .await;
}

#[tokio::test]
async fn a_server_can_drop_a_client_whose_state_shows_that_and_all_else() {
    let (builder, probe) = lab();
    let server = builder.bind("127.0.0.1:0").await.unwrap();
    let client = Client::builder().address(server.local_addr()).start_connect().unwrap();
    let (mut state, connected) =
        (client.state(), ClientState::Connected(vec![server.local_addr()]));
    assert_eq!(*state.borrow(), ClientState::Connecting);
    let call = tokio::spawn(LabClient::new(client.clone()).wait());
    probe.until_running(1).await;
    assert_eq!(*state.borrow_and_update(), connected);

    assert!(!server.disconnect(server.local_addr()).await);
    assert!(server.disconnect(server.peers().await[0].address).await);
    assert!(matches!(call.await.unwrap(), Err(Error::PeerLost { .. })));
    probe.until_running(0).await;
    state.changed().await.unwrap();
    drop(state.wait_for(|state| *state == connected).await.unwrap());
    server.drain(PATIENCE).await.unwrap();
    drop(state.wait_for(|state| matches!(state, ClientState::Unavailable { .. })).await.unwrap());
    drop(client);
    drop(state.wait_for(|state| *state == ClientState::Stopped).await.unwrap());
}

#[tokio::test]
async fn a_servers_failure_can_be_awaited_and_a_drain_is_none() {
    let network = Arc::new(amcell::sim::Network::new(1, amcell::sim::Faults::none()));
    let simulated = Arc::clone(&network);
    let builder =
        lab().0.configure(move |it| it.simulate(Arc::clone(&simulated), [10, 0, 0, 1].into()));
    let broken = builder.bind("10.0.0.1:1").await.unwrap();
    network.kill(broken.local_addr());
    assert!(broken.failed().await.to_string().contains("has stopped"));

    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let orphan = runtime.spawn(lab().0.bind("127.0.0.1:0")).await.unwrap().unwrap();
    runtime.shutdown_background();
    assert!(matches!(orphan.failed().await, Error::Stopped));
    assert!(orphan.peers().await.is_empty());

    let (server, ..) = start(|it| it).await;
    let failed = server.failed();
    server.drain(PATIENCE).await.unwrap();
    assert!(tokio::time::timeout(millis(20), failed).await.is_err());
}

#[tokio::test]
async fn a_call_that_is_answered_at_once_is_over_for_the_tasks_that_it_has_spawned() {
    aio::service! { trait Starter for StarterClient { async fn start(); } }
    impl Starter for Arc<std::sync::Mutex<Option<Caller>>> {
        async fn start(&self, caller: Caller) {
            *self.lock().unwrap() = Some(caller);
        }
    }
    let kept = Arc::<std::sync::Mutex<Option<Caller>>>::default();
    let server = Server::builder().serve(Starter::into_service(Arc::clone(&kept)));
    let server = server.bind("127.0.0.1:0").await.unwrap();
    StarterClient::new(Client::connect(server.local_addr()).await.unwrap()).start().await.unwrap();
    assert!(kept.lock().unwrap().take().unwrap().is_cancelled());
}

#[tokio::test]
async fn a_client_that_is_frozen_does_not_hold_up_a_drain() {
    let (builder, _) = lab();
    let server = builder.configure(|it| it.close_timeout(PATIENCE).peer_timeout(None));
    let server = server.bind("127.0.0.1:0").await.unwrap();
    let relay = Arc::new(tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap());
    let (socket, address) = (Arc::clone(&relay), server.local_addr());
    let relaying = tokio::spawn(async move {
        let (mut buffer, mut client) = (vec![0; 65_536], address);
        while let Ok((length, from)) = socket.recv_from(&mut buffer).await {
            client = if from == address { client } else { from };
            _ = socket
                .send_to(&buffer[..length], if from == address { client } else { address })
                .await;
        }
    });
    let frozen = connect(relay.local_addr().unwrap()).await;
    frozen.zeros(1).await.unwrap();
    until_async(async || server.peers().await[0].held_bytes == 0).await;
    relaying.abort();
    tokio::time::timeout(PATIENCE / 3, server.drain(PATIENCE)).await.unwrap().unwrap();
    drop(lab().0.bind(address).await.unwrap());
}

#[tokio::test]
async fn a_server_that_is_replaced_through_its_socket_fails_no_call() {
    let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let client = Client::builder().address(socket.local_addr().unwrap()).timeout(PATIENCE);
    let client = LabClient::new(client.start_connect().unwrap());
    for _ in 0..3 {
        let ((builder, probe), call) = (lab(), tokio::spawn(client.echo(vec![1])));
        tokio::time::sleep(millis(20)).await;
        let server = builder.bind_socket(socket.try_clone().unwrap()).await.unwrap();
        assert_eq!((call.await.unwrap().unwrap(), probe.started.load(SeqCst)), (vec![1], 1));
        server.drain(PATIENCE).await.unwrap();
    }
}

#[tokio::test]
async fn a_refusal_has_its_kind_on_both_sides() {
    let check = |call: &mut CallInfo| match call.metadata().get("token") {
        None => Err(call.refuse(Refusal::Unauthenticated, "no token")),
        Some("guest") => Err(call.refuse(Refusal::Forbidden, "")),
        Some(_) => Err("plain".into()),
    };
    let (server, _, at_server) = start(|it| it.intercept(check)).await;
    let at_client = Client::builder().address(server.local_addr()).intercept(check);
    for lab in [at_server, LabClient::new(at_client.connect().await.unwrap())] {
        let calls = [
            lab.zeros(1),
            lab.zeros(1).metadata("token", "guest"),
            lab.zeros(1).metadata("token", ""),
        ];
        let expected = [
            (Refusal::Unauthenticated, "no token"),
            (Refusal::Forbidden, ""),
            (Refusal::Other, "plain"),
        ];
        for (call, expected) in calls.into_iter().zip(expected) {
            let Err(Error::Refused { kind, reason, .. }) = call.await else {
                panic!("it is not refused")
            };
            assert_eq!((kind, &*reason), expected);
        }
    }
}

#[cfg(feature = "metrics")]
#[tokio::test]
async fn metrics_count_calls_by_procedure_and_outcome_and_no_peer_adds_a_label() {
    use metrics_util::debugging::{DebugValue, DebuggingRecorder};

    let recorder = DebuggingRecorder::new();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let check = |call: &mut CallInfo| match call.metadata().get("no") {
        Some(text) => Err(text.into()),
        None => Ok(()),
    };
    let (server, probe, lab) =
        start(|it| it.intercept(check).intercept(amcell::rpc::Metrics::new())).await;
    aio::service! { trait Other for OtherClient { async fn unknown(); } }
    let other = OtherClient::new(Client::connect(server.local_addr()).await.unwrap());
    for round in 0..3 {
        lab.zeros(1).await.unwrap();
        lab.zeros(1).metadata("no", format!("reason {round}")).await.unwrap_err();
        other.unknown().await.unwrap_err();
    }
    let _waiting = tokio::spawn(lab.wait());
    probe.until_running(1).await;
    let all = recorder.snapshotter().snapshot().into_vec().into_iter().map(|(key, _, _, value)| {
        let labels = Vec::from_iter(key.key().labels().map(|label| label.value())).join(" ");
        let value = match value {
            DebugValue::Counter(count) => count as f64,
            DebugValue::Gauge(level) => level.0,
            DebugValue::Histogram(samples) => samples.len() as f64,
        };
        format!("{} {labels} {value}", key.key().name())
    });
    // A busy machine can make any procedure look blocked.
    let mut all = Vec::from_iter(all.filter(|line| !line.contains("blocked")));
    all.sort();
    assert_eq!(
        all,
        [
            "amcell_rpc_calls_total server Lab.zeros ok 3",
            "amcell_rpc_calls_total server Lab.zeros refused 3",
            "amcell_rpc_calls_under_way server Lab.wait 1",
            "amcell_rpc_calls_under_way server Lab.zeros 0",
            "amcell_rpc_duration_seconds server Lab.zeros ok 3",
            "amcell_rpc_duration_seconds server Lab.zeros refused 3",
        ]
    );
}

aio::service! {
    trait Odd for OddClient {
        async fn block(millis: u64);
        stream endless() -> u64;
        stream finite(count: u64) -> u64;
    }
}

impl Odd for () {
    async fn block(&self, _: Caller, time: u64) {
        std::thread::sleep(millis(time));
    }

    async fn endless(&self, caller: Caller) -> impl Stream<Item = u64> {
        stream::iter(0..).take_until(caller.draining())
    }

    async fn finite(&self, _: Caller, count: u64) -> impl Stream<Item = u64> {
        stream::iter(0..count)
    }
}

#[cfg(feature = "metrics")]
#[tokio::test]
async fn metrics_name_the_procedure_that_blocks_its_thread() {
    use metrics_util::debugging::{DebugValue, DebuggingRecorder};

    let recorder = DebuggingRecorder::new();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let server =
        Server::builder().serve(Odd::into_service(())).intercept(amcell::rpc::Metrics::new());
    let server = server.bind("127.0.0.1:0").await.unwrap();
    OddClient::new(Client::connect(server.local_addr()).await.unwrap()).block(50).await.unwrap();
    let all = recorder.snapshotter().snapshot().into_vec();
    let (key, .., value) = all.iter().find(|it| it.0.key().name().contains("blocked")).unwrap();
    assert_eq!(key.key().labels().next().unwrap().value(), "Odd.block");
    assert!(matches!(value, DebugValue::Counter(50..)), "{value:?}");
}

#[tokio::test]
async fn a_stream_that_ends_at_a_drain_does_so_unread_and_another_loses_no_item() {
    let server = Server::builder().serve(Odd::into_service(())).bind("127.0.0.1:0").await.unwrap();
    let odd = OddClient::new(Client::connect(server.local_addr()).await.unwrap());
    let (endless, finite) = (odd.endless().await.unwrap(), odd.finite(5000).await.unwrap());
    until_async(async || server.peers().await[0].cells_sent > 2048).await;
    let drain = tokio::spawn(server.drain(PATIENCE));
    tokio::time::sleep(millis(20)).await;
    assert!(finite.map(Result::unwrap).collect::<Vec<_>>().await == Vec::from_iter(0..5000));
    drain.await.unwrap().unwrap();
    assert!(endless.map(Result::unwrap).collect::<Vec<_>>().await == Vec::from_iter(0..1024));
}
