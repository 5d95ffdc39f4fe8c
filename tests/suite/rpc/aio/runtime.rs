//! Living with tokio: its clock, its budget, and threads that block.

use amcell::rpc::Error;

use super::*;

#[tokio::test]
async fn timeouts_follow_tokios_clock() {
    let (server, probe, lab) = start(|it| it).await;
    tokio::time::pause();
    tokio::time::advance(millis(600_000)).await;
    tokio::time::resume();
    let left = lab.forward(server.local_addr(), 1, false).timeout(PATIENCE).await.unwrap().unwrap();
    assert!(PATIENCE / 2 < left && left <= PATIENCE + millis(2), "{left:?}");

    let call = tokio::spawn(lab.wait().timeout(10 * PATIENCE));
    let mut items = lab.double(stream::pending()).timeout(10 * PATIENCE).await.unwrap();
    probe.until_running(1).await;
    tokio::time::pause();
    tokio::time::advance(11 * PATIENCE).await;
    tokio::time::resume();
    assert!(matches!(call.await.unwrap(), Err(Error::TimedOut)));
    let next = tokio::time::timeout(PATIENCE, items.next()).await;
    assert!(matches!(next, Ok(Some(Err(Error::TimedOut)))), "{next:?}");
}

#[tokio::test]
async fn a_clients_timeout_ends_an_upload_that_has_not_begun_and_no_other() {
    with_enough_time(async |timeout| {
        let (server, probe, _) = start(|it| it.max_running(1)).await;
        let client = Client::builder().address(server.local_addr()).timeout(timeout);
        let lab = LabClient::new(client.connect().await.unwrap());
        let begun = tokio::spawn(lab.measure(1, true, stream::iter([vec![0; 3]])));
        until(|| probe.running.load(SeqCst) == 1 || begun.is_finished()).await;
        if begun.is_finished() {
            return false;
        }
        let waiting = tokio::time::timeout(PATIENCE, lab.measure(1, false, stream::empty())).await;
        assert!(matches!(waiting, Ok(Err(Error::TimedOut))), "{waiting:?}");
        probe.gate.add_permits(1);
        matches!(begun.await.unwrap(), Ok(Ok(3)))
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_procedure_that_blocks_in_place_holds_up_no_other() {
    aio::service! { trait Gate for GateClient { async fn pass(blocks: bool) -> bool; } }
    impl Gate for Arc<Probe> {
        async fn pass(&self, _: Caller, blocks: bool) -> bool {
            let (_running, since) = (self.enter(), Instant::now());
            let is_open = || self.gate.available_permits() > 0;
            if blocks {
                tokio::task::block_in_place(|| {
                    while !is_open() && since.elapsed() < PATIENCE / 3 {
                        std::thread::sleep(millis(1));
                    }
                });
            }
            is_open()
        }
    }
    let (builder, probe) = lab();
    let server =
        builder.serve(Gate::into_service(Arc::clone(&probe))).bind("127.0.0.1:0").await.unwrap();
    let gate = GateClient::new(Client::connect(server.local_addr()).await.unwrap());
    for _ in 0..20 {
        gate.pass(false).await.unwrap();
    }
    // These come in one batch, so those behind the first wait for the task that it blocks.
    let batch =
        tokio::spawn(futures_util::future::join_all([true, false, false].map(|it| gate.pass(it))));
    super::until(|| probe.started.load(std::sync::atomic::Ordering::SeqCst) == 23).await;
    probe.until_running(1).await;
    connect(server.local_addr()).await.zeros(1).await.unwrap();
    probe.gate.add_permits(1);
    assert!(batch.await.unwrap().remove(0).unwrap());
}

#[cfg(feature = "tower")]
#[tokio::test]
async fn calls_that_share_a_task_are_not_shed_for_its_budget() {
    let limits = || {
        tower::ServiceBuilder::new().load_shed().buffer(1_000_000).rate_limit(1 << 40, millis(1000))
    };
    let (server, ..) = start(|it| it.layer(limits())).await;
    let client = Client::builder().address(server.local_addr()).layer(limits());
    let lab = LabClient::new(client.connect().await.unwrap());
    for _ in 0..3 {
        let outcomes = futures_util::future::join_all((0..2000).map(|_| lab.zeros(1))).await;
        assert_eq!(outcomes.iter().filter(|outcome| outcome.is_err()).count(), 0);
    }
}
