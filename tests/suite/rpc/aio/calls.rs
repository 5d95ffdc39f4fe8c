//! Calls with one result: their errors, limits, deadlines and cancellation.

use amcell::rpc::{self, Error, Rpc};
use tokio::task::JoinSet;

use super::*;
use crate::rig::{Rig, builder};

#[tokio::test]
async fn results_and_errors_arrive_with_any_size_and_setting() {
    for (spin, endpoints) in [(0, 1), (1, if cfg!(target_os = "linux") { 3 } else { 1 })] {
        let (server, _, lab) = start(|it| it.spin(millis(spin)).endpoints(endpoints)).await;
        for size in [0, 31, 5000, 20_000, 3 << 20] {
            assert_eq!(lab.echo(vec![9; size]).await.unwrap(), vec![9; size]);
            assert_eq!(lab.zeros(size).await.unwrap().len(), size);
        }
        assert!(matches!(lab.zeros(16 << 20).await, Err(Error::ResultTooLarge)));
        assert!(matches!(lab.echo(vec![0; 16 << 20]).await, Err(Error::ArgumentsTooLarge)));
        assert!(matches!(lab.explode(false).await, Err(Error::Panicked)));
        assert!(matches!(lab.explode(true).await, Err(Error::Panicked)));

        aio::service! {
            trait Lab for OtherClient {
                async fn newer();
                async fn echo(bytes: u64);
                async fn zeros(count: usize) -> (u8, bool, char);
                async fn items(count: u64, bytes: usize);
                stream read(key: String) -> u8;
            }
        }
        let other = OtherClient::new(Client::connect(server.local_addr()).await.unwrap());
        assert!(matches!(other.newer().await, Err(Error::UnknownProcedure)));
        assert!(matches!(other.echo(5).await, Err(Error::InvalidArguments { .. })));
        assert!(matches!(other.zeros(0).await, Err(Error::InvalidResult { .. })));
        assert!(other.items(1, 1).await.unwrap_err().to_string().contains("stream"));
        assert!(other.read(String::new()).await.unwrap_err().to_string().contains("stream"));
        server.drain(PATIENCE).await.unwrap();
    }
}

#[tokio::test]
async fn procedures_run_at_once_up_to_the_limit_and_the_rest_wait() {
    aio::service! { trait Absent for AbsentClient { async fn nothing(); } }
    let (server, probe, _) = start(|it| it.max_running(10)).await;
    let client = Client::connect(server.local_addr()).await.unwrap();
    let lab = LabClient::new(client.clone());
    let calls = JoinSet::from_iter((0..100).map(|_| lab.wait()));
    probe.until_running(10).await;
    let expired = lab.echo(Vec::new()).timeout(millis(30)).await;
    assert!(matches!(expired, Err(Error::TimedOut)));
    // This call needs no permit to run, and its answer shows that the cancellation has arrived.
    AbsentClient::new(client).nothing().await.unwrap_err();
    assert_eq!(probe.started.load(SeqCst), 10);
    probe.gate.add_permits(100);
    let mut numbers = Vec::from_iter(calls.join_all().await.into_iter().map(Result::unwrap));
    numbers.sort();
    assert!(numbers.into_iter().eq(0..100));
    settles_at(&probe.started, 100, &lab).await;
}

#[tokio::test]
async fn a_call_is_busy_only_at_the_servers_limit_and_is_then_tried_again() {
    let (server, probe, lab) = start(|it| it.max_pending(5)).await;
    let impatient = Client::builder().address(server.local_addr()).retry_for(Duration::ZERO);
    let impatient = LabClient::new(impatient.connect().await.unwrap());
    let mut calls = JoinSet::from_iter((0..5).map(|_| impatient.wait()));
    probe.until_running(5).await;
    assert!(matches!(impatient.wait().await, Err(Error::Busy)));
    calls.extend((0..20).map(|_| lab.wait()));
    probe.until_running(10).await;
    probe.gate.add_permits(25);
    assert!(calls.join_all().await.iter().all(Result::is_ok));
    assert_eq!(probe.started.load(SeqCst), 25);
}

#[tokio::test]
async fn a_deadline_or_a_cancellation_stops_a_whole_chain_of_calls() {
    let (server, probe, lab) = start(|it| it).await;
    let address = server.local_addr();
    assert_eq!(lab.forward(address, 2, false).await.unwrap(), None);
    let left = lab.forward(address, 2, false).timeout(PATIENCE).await.unwrap().unwrap();
    assert!(left > PATIENCE / 2 && left < PATIENCE + millis(3));

    let call = tokio::spawn(lab.forward(address, 2, true));
    probe.until_running(3).await;
    call.abort();
    probe.until_running(0).await;
    let late = lab.forward(address, 2, true).timeout(millis(100)).await;
    assert!(matches!(late, Err(Error::TimedOut) | Ok(None)));
    probe.until_running(0).await;
}

#[tokio::test]
async fn a_blocking_procedure_holds_up_no_other_and_can_see_its_cancellation() {
    let (_server, probe, lab) = start(|it| it).await;
    let hogs = JoinSet::from_iter((0..3).map(|_| lab.hog()));
    probe.until_running(3).await;
    lab.zeros(1).await.unwrap();
    drop(hogs);
    probe.until_running(0).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn calls_that_are_dropped_at_any_point_disturb_no_other() {
    let (server, probe, lab) = start(|it| it).await;
    let tasks = JoinSet::from_iter((0..20).map(|seed| {
        let (lab, mut random) = (lab.clone(), fastrand::Rng::with_seed(seed));
        async move {
            for _ in 0..200 {
                let bytes = vec![random.u8(..); [1, 5000, 30_000][random.usize(..3)]];
                let turns = random.usize(..6);
                let later =
                    async { stream::iter(0..turns).for_each(|_| tokio::task::yield_now()).await };
                tokio::select! {
                    echoed = lab.echo(bytes.clone()) => assert_eq!(echoed.unwrap(), bytes),
                    _ = lab.wait() => unreachable!(),
                    _ = lab.measure(1, true, stream::repeat(vec![0; 100])) => unreachable!(),
                    () = later => {}
                }
                assert_eq!(lab.echo(bytes.clone()).await.unwrap(), bytes);
            }
        }
    }));
    tasks.join_all().await;
    probe.until_running(0).await;
    server.drain(PATIENCE).await.unwrap();
}

#[tokio::test]
async fn long_values_and_streams_do_not_hold_up_a_small_call() {
    let (_server, _, lab) = start(|it| it).await;
    for kind in 0..3 {
        let (lab, done) = (lab.clone(), Arc::new(AtomicU64::new(0)));
        let bulk = JoinSet::from_iter((0..2).map(|_| {
            let (lab, done) = (lab.clone(), Arc::clone(&done));
            async move {
                match kind {
                    0 => _ = lab.echo(vec![0; 15 << 20]).await.unwrap(),
                    1 => _ = lab.zeros(15 << 20).await.unwrap(),
                    _ => _ = lab.items(1, 15 << 20).await.unwrap().next().await.unwrap().unwrap(),
                }
                done.fetch_add(1, SeqCst);
            }
        }));
        // One thread runs both ends, so this counts turns and not time.
        for _ in 0..5 {
            lab.zeros(1).await.unwrap();
        }
        assert!(done.load(SeqCst) < 2, "kind {kind}");
        bulk.join_all().await;
    }
}

#[tokio::test]
async fn polled_and_async_ends_talk_to_each_other_in_both_formats() {
    rpc::service! {
        trait Lab for PolledClient {
            deferred echo(bytes: Vec<u8>) -> Vec<u8>;
            stream items(count: u64, bytes: usize) -> (u64, Vec<u8>);
        }
    }
    impl Lab for () {
        fn echo(
            &mut self,
            _: &mut rpc::Caller,
            bytes: Vec<u8>,
            responder: rpc::Responder<Vec<u8>>,
        ) {
            responder.respond(bytes);
        }
        fn items(
            &mut self,
            _: &mut rpc::Caller,
            count: u64,
            _: usize,
            sink: rpc::Sink<(u64, Vec<u8>)>,
        ) {
            sink.feed((0..count).map(|index| (index, Vec::new())));
        }
    }
    let polled = move || {
        let mut builder = builder();
        Lab::serve((), &mut builder);
        (Rpc::install(&mut builder), Rig::Udp.bind(builder))
    };
    let polled_server = Rig::Udp.serve(polled().1);
    let lab = connect(polled_server.address).await;
    assert_eq!(lab.echo(vec![1; 50_000]).await.unwrap(), [1; 50_000]);
    assert_eq!(lab.items(2000, 0).await.unwrap().map(Result::unwrap).count().await, 2000);

    let (server, ..) = start(|it| it).await;
    let address = server.local_addr();
    let polled_client = tokio::task::spawn_blocking(move || {
        let (rpc, mut endpoint) = polled();
        let lab = PolledClient::new(rpc, endpoint.connect(address).unwrap());
        assert_eq!(lab.echo(vec![1; 50_000]).call(&mut endpoint).unwrap(), [1; 50_000]);
        let mut items = lab.items(2000, 40_000).start(&mut endpoint).unwrap();
        assert_eq!(
            std::iter::from_fn(|| items.next(&mut endpoint).unwrap()).take(200).count(),
            200
        );
    });
    polled_client.await.unwrap();
}

#[test]
fn mistakes_in_setting_up_are_named() {
    let text = |error: Error| error.to_string();
    assert!(
        text(Client::builder().address("127.0.0.1:1").start_connect().unwrap_err())
            .contains("runtime")
    );
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let client = runtime.block_on(async {
        assert!(text(Client::builder().connect().await.unwrap_err()).contains("address"));
        assert!(text(Client::connect("127.0.0.1").await.unwrap_err()).contains("127.0.0.1"));
        assert!(text(Client::connect("http://[::1]:1").await.unwrap_err()).contains("a URL"));
        let bind =
            async |builder: ServerBuilder, address| text(builder.bind(address).await.unwrap_err());
        assert!(bind(lab().0, "127.0.0.1").await.contains("HOST:PORT"));
        assert!(bind(Server::builder(), "127.0.0.1:0").await.contains("no service"));
        assert!(bind(lab().0.endpoints(0), "127.0.0.1:0").await.contains("1 to 256"));
        assert!(bind(lab().0.max_running(0), "127.0.0.1:0").await.contains("max_running"));
        assert!(
            bind(lab().0.serve(lab().1.into_service()), "127.0.0.1:0").await.contains("Lab.echo")
        );
        start(|it| it).await.2
    });
    drop(runtime);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    assert!(matches!(runtime.block_on(client.zeros(1)), Err(Error::Stopped)));
}
