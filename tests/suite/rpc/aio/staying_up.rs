//! Draining, reconnecting, and what is tried again.

use std::sync::Mutex;

use amcell::rpc::Error;
use amcell::{Key, Outcome};
use tokio::task::JoinSet;

use super::*;

/// A port that nothing answers on, and that no other test can be given.
fn silent() -> (std::net::UdpSocket, SocketAddr) {
    let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn servers_that_drain_under_load_fail_no_call_and_run_none_twice() {
    let (builder, probe) = lab();
    let mut server = builder.bind("127.0.0.1:0").await.unwrap();
    let (address, is_over) =
        (Arc::new(Mutex::new(server.local_addr())), Arc::new(AtomicU64::new(0)));
    let mut tasks = JoinSet::new();
    for _ in 0..3 {
        let address = Arc::clone(&address);
        let client = Client::builder().resolver(move || Ok(vec![*address.lock().unwrap()]));
        let lab = LabClient::new(client.retry_for(PATIENCE).connect().await.unwrap());
        for task in 0..9 {
            let (lab, is_over) = (lab.clone(), Arc::clone(&is_over));
            tasks.spawn(async move {
                let mut calls = 0;
                while is_over.load(SeqCst) == 0 {
                    match task % 3 {
                        0 => {
                            _ = lab
                                .measure(9, false, stream::iter([vec![1]]))
                                .await
                                .unwrap()
                                .unwrap()
                        }
                        1 => _ = lab.echo(vec![0; 20_000]).await.unwrap(),
                        _ => _ = lab.echo(Vec::new()).await.unwrap(),
                    }
                    calls += 1;
                }
                calls
            });
        }
    }
    for round in 0..12 {
        let goal = probe.started.load(SeqCst) + 50 * round;
        until(|| probe.started.load(SeqCst) >= goal).await;
        let endpoints = if cfg!(target_os = "linux") { 1 + round as usize % 2 } else { 1 };
        let next = Server::builder().serve(Arc::clone(&probe).into_service()).endpoints(endpoints);
        let next = next.bind("127.0.0.1:0").await.unwrap();
        *address.lock().unwrap() = next.local_addr();
        std::mem::replace(&mut server, next).drain(PATIENCE).await.unwrap();
    }
    is_over.store(1, SeqCst);
    assert_eq!(tasks.join_all().await.into_iter().sum::<u64>(), probe.started.load(SeqCst));
}

#[tokio::test]
async fn a_drain_lets_calls_finish_while_new_ones_go_to_the_next_address() {
    let ((first, old, _), (second, new, _)) = (start(|it| it).await, start(|it| it).await);
    let client = Client::builder().address(first.local_addr()).address(second.local_addr());
    let lab = LabClient::new(client.connect().await.unwrap());
    let (slow, endless) = (tokio::spawn(lab.wait()), lab.items(u64::MAX, 1).await.unwrap());
    old.until_running(2).await;
    let drain = tokio::spawn(first.drain(PATIENCE));
    assert!(endless.all(async |item| item.is_ok()).await);
    lab.echo(Vec::new()).await.unwrap();
    assert_eq!((new.started.load(SeqCst), drain.is_finished()), (1, false));
    old.gate.add_permits(1);
    slow.await.unwrap().unwrap();
    drain.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_drain_that_runs_out_of_time_ends_its_calls_and_says_so() {
    let (server, probe, lab) = start(|it| it).await;
    let call = tokio::spawn(lab.wait());
    probe.until_running(1).await;
    assert!(matches!(server.drain(millis(20)).await, Err(Error::NotDrained { calls: 1, .. })));
    assert!(matches!(call.await.unwrap(), Err(Error::Failed { .. })));
    probe.until_running(0).await;
}

#[tokio::test]
async fn a_lost_server_has_only_idempotent_calls_repeated() {
    // A runtime that is shut down gives its server no chance to answer.
    let doomed =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let (builder, old) = lab();
    let first = doomed.spawn(builder.bind("127.0.0.1:0")).await.unwrap().unwrap();
    let (second, new, _) = start(|it| it).await;
    let client = Client::builder().address(first.local_addr()).address(second.local_addr());
    let lab = LabClient::new(client.connect().await.unwrap());
    let calls = [lab.wait(), lab.wait_again(), lab.wait().idempotent()].map(tokio::spawn);
    old.until_running(3).await;
    new.gate.add_permits(3);
    doomed.shutdown_background();
    let [once, again, marked] = calls;
    let lost = once.await.unwrap().unwrap_err();
    assert!(matches!(lost, Error::PeerLost { outcome: Outcome::MayHaveRun, .. }), "{lost}");
    assert!(again.await.unwrap().is_ok() && marked.await.unwrap().is_ok());
    assert_eq!(new.started.load(SeqCst), 2);
}

#[tokio::test]
async fn a_client_can_start_before_its_server_and_says_why_it_has_none() {
    let (_socket, address) = silent();
    let client = || Client::builder().address(address).connect_timeout(millis(50));
    let error = client().connect().await.unwrap_err();
    assert!(
        error.to_string().contains(&format!("{address}: no answer")) && error.is_safe_to_retry()
    );
    let impatient = LabClient::new(client().retry_for(millis(20)).start_connect().unwrap());
    assert!(matches!(impatient.zeros(1).await, Err(Error::Unavailable { .. })));
    let found = Arc::new(Mutex::new(Vec::new()));
    let addresses = Arc::clone(&found);
    let patient = client().resolver(move || Ok(addresses.lock().unwrap().clone()));
    let patient = LabClient::new(patient.retry_for(Duration::MAX).start_connect().unwrap());
    let late = patient.zeros(1).timeout(millis(200)).await;
    assert!(matches!(late, Err(Error::Unavailable { is_lasting: false, .. })), "{late:?}");
    let timed = LabClient::new(client().timeout(millis(20)).start_connect().unwrap());
    assert!(matches!(timed.items(1, 1).await, Err(Error::Unavailable { .. })));
    let upload = timed.measure(1, false, stream::empty()).await;
    assert!(matches!(upload, Err(Error::Unavailable { .. })));

    let call = tokio::spawn(patient.zeros(1));
    let server = lab().0.bind("127.0.0.1:0").await.unwrap();
    found.lock().unwrap().push(server.local_addr());
    assert_eq!(call.await.unwrap().unwrap(), [0]);
}

#[tokio::test]
async fn a_silent_address_is_passed_over_and_a_wrong_key_fails_at_once() {
    let ((_socket, dead), key) = (silent(), Key::generate().unwrap());
    let (server_key, builder) = (key.clone(), lab().0);
    let server =
        builder.configure(move |it| it.key(server_key.clone())).bind("127.0.0.1:0").await.unwrap();
    let client =
        Client::builder().address(dead).address(server.local_addr()).connect_timeout(millis(500));
    let client = client.configure(|it| it.key(key)).start_connect().unwrap();
    LabClient::new(client.clone()).zeros(1).timeout(PATIENCE).await.unwrap();
    assert_eq!(client.peer_addr(), Some(server.local_addr()));

    let keyless = Client::builder().address(server.local_addr()).retry_for(Duration::MAX);
    let error = LabClient::new(keyless.start_connect().unwrap()).zeros(1).await.unwrap_err();
    assert!(
        matches!(error, Error::Unavailable { is_lasting: true, .. })
            && error.to_string().contains("key"),
        "{error}"
    );
}

#[tokio::test]
async fn a_client_connects_again_if_the_server_ends_only_its_second_channel() {
    amcell::rpc::service! { trait Lab for Unused { fn echo(bytes: Vec<u8>) -> Vec<u8>; } }
    impl Lab for () {
        fn echo(&mut self, _: &mut amcell::rpc::Caller, bytes: Vec<u8>) -> Vec<u8> {
            bytes
        }
    }
    let mut builder = crate::rig::builder();
    Lab::serve((), &mut builder);
    let endpoint = crate::rig::Rig::Udp.bind(builder);
    let (address, server) = (endpoint.local_addr(), amcell::rpc::Handle::spawn(endpoint).unwrap());
    let lab = connect(address).await;
    let end_channel = |server: &mut amcell::Endpoint| {
        let second = server.peers().find(|&peer| server.connection_of(peer) != Some(peer));
        server.disconnect(second.unwrap());
    };
    server.run(end_channel).await.unwrap();
    let echo = lab.echo(vec![1; 50_000]).idempotent().timeout(PATIENCE / 3);
    assert_eq!(echo.await.unwrap(), [1; 50_000]);
}

#[tokio::test]
async fn a_client_closes_when_its_last_call_is_gone() {
    let gone = Arc::new(AtomicU64::new(0));
    let count = Arc::clone(&gone);
    let watch = move |_: &mut amcell::Context, event| {
        let is_clean = matches!(event, amcell::Event::Disconnected(_, amcell::Cause::Closed));
        count.fetch_add(is_clean.into(), SeqCst);
    };
    let (_server, _, lab) = start(|it| it.configure(move |it| it.on_event(watch.clone()))).await;
    let items = lab.items(5000, 1).await.unwrap();
    drop(lab);
    assert_eq!(items.map(Result::unwrap).count().await, 5000);
    until(|| gone.load(SeqCst) == 2).await;
}

#[tokio::test(start_paused = true)]
async fn a_call_waits_for_a_server_until_its_deadline_or_for_ten_seconds() {
    let client = Client::builder().resolver(|| Err(std::io::ErrorKind::NotFound.into()));
    let lab = LabClient::new(client.start_connect().unwrap());
    for (call, seconds) in [(lab.zeros(1).timeout(millis(60_000)), 59..70), (lab.zeros(1), 10..20)]
    {
        let start = tokio::time::Instant::now();
        assert!(matches!(call.await, Err(Error::Unavailable { .. })));
        assert!(seconds.contains(&start.elapsed().as_secs()), "{:?}", start.elapsed());
    }
}
